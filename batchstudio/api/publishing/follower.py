"""Follows a run, and gives its curves, videos and findings to some boards, each thing once."""

import bisect
import hashlib
import pathlib
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from batchstudio import errors
from batchstudio.analysis.checks.examination import RunExamination
from batchstudio.analysis.checks.registry import NOT_EXAMINED
from batchstudio.api import rendering
from batchstudio.api.runs import Clip, Run
from batchstudio.history import run_folder
from batchstudio.history.run_folder import Dip, Point
from batchstudio.history.run_index import ClipFiles, RunIndex
from batchstudio.rendering import video

PREFIX = "batchstudio"
VIDEO_SIZE = 480, 360

_POLL_SECONDS = 2.0
_FRAME_SECONDS = 0.06


class Board(Protocol):
    """A place where people look at training. Its steps are those of `_Axis`.

    Attributes:
        published: A key for each thing that it has.
        video_suffix: The kind of file in which it takes a video.
    """

    published: set[str]
    video_suffix: str

    def begin(self, keys: Set[str]) -> None:
        """Is called before anything is added, with some keys that no other run has."""

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def add_video(self, step: int, name: str, path: pathlib.Path, caption: str) -> None: ...

    def add_text(self, step: int, name: str, text: str) -> None: ...

    def commit(self, key: str) -> None:
        """Stores what has been added, and adds its key to `published`."""

    def close(self) -> None: ...


class _Place(NamedTuple):
    """Where one of the trainer's steps is on a board.

    Attributes:
        train_step: The trainer's step.
        step: The board's step.
        stride: The most that the trainer's step has grown from one point to the next, so far.
    """

    train_step: int = 0
    step: int = 0
    stride: int = 0

    def then(self, train_step: int) -> "_Place":
        """Returns the place of a step that comes after this one, and not after the next point."""
        growth = train_step - self.train_step
        if growth < 0:
            # A trainer that counts from 0 again has made all of its steps since. One that has gone
            # back to a checkpoint has made about as many as between any two points.
            growth = min(train_step, self.stride)
        return _Place(train_step, self.step + growth, max(self.stride, growth))


class _Axis:
    """The boards' x axis. It is the trainer's step, except that it goes on when that goes back."""

    def __init__(self, points: Sequence[Point]) -> None:
        self._steps = [point.step for point in points]
        self._places = [_Place()]
        for point in points:
            self._places.append(self._places[-1].then(_train_step(point)))

    def step_of(self, entry: Point | Dip | ClipFiles) -> int:
        before = self._places[bisect.bisect_left(self._steps, entry.step)]
        return before.then(_train_step(entry)).step


class Follower:
    """Publishes one run."""

    def __init__(self, run: Run, boards: Sequence[Board], *, with_videos: bool) -> None:
        self._run = run
        self._examination = RunExamination(run)
        self._boards = boards
        self._with_videos = with_videos
        # No board notes these keys, so a later `publish` tries them again.
        self._failed: set[str] = set()

    def publish(self, *, follow: bool) -> None:
        """Publishes what the run has. With `follow`, it goes on until the trainer has ended."""
        seen: set[str] = set()
        while True:
            index = self._run.reader.read()
            is_last = not (follow and index.is_live)
            keys = set(map(_key, (*index.points, *index.dips, *index.clips)))
            if keys and not seen:
                for board in self._boards:
                    board.begin(keys)
            next_read = time.monotonic() + _POLL_SECONDS
            if keys:
                axis = _Axis(index.points)
                self._publish_points(index, axis)
                if not keys <= seen:
                    self._publish_findings(index, axis)
                    seen |= keys
                for clip in index.clips if self._with_videos else ():
                    # A video takes seconds, and the curves must not wait for many of them.
                    has_published = self._publish_clip(clip, axis)
                    if has_published and not is_last and time.monotonic() > next_read:
                        break
            if is_last:
                return
            time.sleep(max(next_read - time.monotonic(), 0))

    def _lacking(self, key: str) -> list[Board]:
        return [board for board in self._boards if key not in board.published]

    def _publish_points(self, index: RunIndex, axis: _Axis) -> None:
        # The newest point may still lack some ranks.
        for point in index.points[:-1] if index.is_live and index.lacks_ranks else index.points:
            for board in self._lacking(key := _key(point)):
                board.add_scalars(axis.step_of(point), _scalars(point))
                board.commit(key)

    def _publish_findings(self, index: RunIndex, axis: _Axis) -> None:
        """Publishes each finding once, and again if its numbers change, as when a dip is over."""
        entries = sorted((*index.dips, *index.clips, *index.points), key=lambda each: each.step)
        for finding in self._examination.findings():
            if finding.kind == NOT_EXAMINED:
                continue
            # Only the entries know the trainer's step.
            step = entries[-1].step if finding.step is None else finding.step
            entry = next((each for each in entries if each.step >= step), entries[-1])
            what = finding.kind, finding.env, finding.step, finding.channel, finding.values
            is_placed = finding.step is not None or finding.values
            key = hashlib.sha256(repr(what if is_placed else finding).encode()).hexdigest()[:16]
            for board in self._lacking(key):
                name = f"{PREFIX}/findings/{finding.kind}"
                board.add_text(axis.step_of(entry), name, finding.text)
                board.commit(key)
        # A folder of incidents has no points, so a board knows it again by these.
        for key in (_key(each) for each in index.clips if each.why == run_folder.INCIDENT):
            for board in self._lacking(key):
                board.commit(key)

    def _publish_clip(self, files: ClipFiles, axis: _Axis) -> bool:
        """Publishes a clip's video. Returns whether a board lacked it."""
        clip = self._run.clip(files)
        # Each rank's part of a clip has a time of its own, and any of them may come first.
        env = f" {clip.worst_env}" if clip.why == run_folder.INCIDENT else ""
        key = f"{clip.why} video{env} {clip.step}"
        if key in self._failed or not (boards := self._lacking(key)):
            return False
        try:
            self._publish_video(clip, boards, axis.step_of(files))
        except errors.Error as error:
            warnings.warn(f"A clip is left out. {error}", stacklevel=1)
            self._failed.add(key)
        else:
            for board in boards:
                board.commit(key)
        return True

    def _publish_video(self, clip: Clip, boards: Sequence[Board], step: int) -> None:
        history, envs = clip.history, list(clip.files.envs)
        # These are the two worst envs, a middling one and the best.
        envs = list(dict.fromkeys([*envs[:2], envs[len(envs) // 2], envs[-1]]))
        stride = max(round(_FRAME_SECONDS / history.dt), 1)
        steps = history.steps[::-stride][::-1]
        with warnings.catch_warnings(action="ignore"):
            pictures = rendering.render(history, envs=envs, steps=steps, size=VIDEO_SIZE)
        assert pictures is not None
        caption = f"Envs {', '.join(map(str, envs))}, the worst first, up to step {clip.step:,}"
        with tempfile.TemporaryDirectory() as folder:
            for board in boards:
                path = pathlib.Path(folder, f"clip{board.video_suffix}")
                video.write(path, iter(pictures), len(pictures), stride * history.dt)
                board.add_video(step, f"{PREFIX}/videos/{clip.why}", path, caption)


def _key(entry: Point | Dip | ClipFiles) -> str:
    if isinstance(entry, Dip):
        what = f"dip to {entry.last} {entry.has_recovered}"
    else:
        what = "point" if isinstance(entry, Point) else f"{entry.why} clip {entry.envs[0]}"
    # The time tells this run from every other, even from a deleted one in the same folder.
    return f"{what} {entry.step} {entry.tags.get(run_folder.WALL_TIME)!r}"


def _train_step(entry: Point | Dip | ClipFiles) -> int:
    """Returns the trainer's own step if it is known, or else the probe's."""
    own = entry.tags.get(run_folder.TRAIN_STEP)
    return round(own) if isinstance(own, int | float) and 0 <= own < 2**53 else entry.step


def _scalars(point: Point) -> dict[str, float]:
    values = {
        f"{PREFIX}/{name}/p{percent}": value
        for name, found in point.curves.items()
        for percent, value in zip(run_folder.PERCENTILES, found, strict=True)
    }
    values[f"{PREFIX}/{run_folder.TRAIN_STEP}"] = _train_step(point)
    return values | {f"{PREFIX}/episodes/ended/{name}": n for name, n in point.episodes.items()}

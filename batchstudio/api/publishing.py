"""Follows a run, and copies its curves, videos and findings to TensorBoard or Weights & Biases.

Both libraries are optional and slow to import, so each board imports its own when it is used.
"""

import bisect
import contextlib
import hashlib
import html
import itertools
import os
import pathlib
import secrets
import sys
import tempfile
import textwrap
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from batchstudio import errors
from batchstudio.analysis.checks.registry import NOT_EXAMINED
from batchstudio.analysis.checks.run_examination import RunExamination
from batchstudio.api import rendering
from batchstudio.api.runs import Clip, Run
from batchstudio.history.origin import TRAIN_STEP, WALL_TIME
from batchstudio.history.runs import run_folder
from batchstudio.history.runs.run_folder import Dip, Point
from batchstudio.history.runs.run_index import ClipFiles, RunIndex
from batchstudio.history.runs.run_parts import Part
from batchstudio.rendering import video

_PREFIX = "batchstudio"
_VIDEO_SIZE = 480, 360

_POLL_SECONDS = 2.0
_FRAME_SECONDS = 0.06

_LIST = ".batchstudio-published"
# The curves are written together, so the list has one last step for all of them.
_CURVES = "curves"

# A requeue script, a sweep or the trainer itself sets these for the trainer's run. The last one
# names the trainer's background process, which ends before we have published its last clips.
_TRAINERS_VARIABLES = (
    "WANDB_RUN_ID",
    "WANDB_RESUME",
    "WANDB_RESUME_FROM",
    "WANDB_FORK_FROM",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_LAUNCH",
    "WANDB_SERVICE",
)


class Board(Protocol):
    """A place where people look at training. Its steps are those of `_StepAxis`.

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
                axis = _StepAxis(index.points)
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

    def _publish_points(self, index: RunIndex, axis: "_StepAxis") -> None:
        # The newest point may still lack some ranks.
        for point in index.points[:-1] if index.is_live and index.lacks_ranks else index.points:
            for board in self._lacking(key := _key(point)):
                board.add_scalars(axis.step_of(point), _scalars(point, index.parts))
                board.commit(key)

    def _publish_findings(self, index: RunIndex, axis: "_StepAxis") -> None:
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
                name = f"{_PREFIX}/findings/{finding.kind}"
                board.add_text(axis.step_of(entry), name, finding.text)
                board.commit(key)
        # A folder of incidents has no points, so a board knows it again by these.
        for key in (_key(each) for each in index.clips if each.why == run_folder.INCIDENT):
            for board in self._lacking(key):
                board.commit(key)

    def _publish_clip(self, files: ClipFiles, axis: "_StepAxis") -> bool:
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
            pictures = rendering.render(history, envs=envs, steps=steps, size=_VIDEO_SIZE)
        assert pictures is not None
        caption = f"Envs {', '.join(map(str, envs))}, the worst first, up to step {clip.step:,}"
        with tempfile.TemporaryDirectory() as folder:
            for board in boards:
                path = pathlib.Path(folder, f"clip{board.video_suffix}")
                video.write(path, iter(pictures), len(pictures), stride * history.dt)
                board.add_video(step, f"{_PREFIX}/videos/{clip.why}", path, caption)


class TensorBoard:
    """A `Board` that is a folder of event files.

    TensorBoard erases a tag's points at or after the step of a new one. So each tag's steps only
    grow, and two runs never share a folder.

    A list in the folder lets a later `publish` go on from this one. Each of its lines is either
    the key of something that is published, or a tag, a tab and that tag's last step.
    """

    video_suffix = ".gif"

    def __init__(self, folder: pathlib.Path) -> None:
        self.published: set[str] = set()
        self._folder = folder
        self._last_steps: dict[str, int] = {}
        self._unlisted = ""
        self._closing = contextlib.ExitStack()
        # A run that has just started has nothing to publish yet, and a mistake must show now.
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()

    def begin(self, keys: Set[str]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._writing():
            folder = self._folder_for(keys)
            folder.mkdir(exist_ok=True)
            self._list = self._closing.enter_context((folder / _LIST).open("ab", 0))
            if not run_folder.try_lock(self._list):
                raise errors.Error(f"Another publish is writing to {folder}. Let it finish first.")
            if not _has_events(folder):
                # `rm *` leaves the list, since it is hidden.
                self._list.truncate(0)
            for line in _listed(folder):
                tag, _, step = line.partition("\t")
                if step.isdecimal():
                    self._last_steps[tag] = int(step)
                else:
                    self.published.add(line)
            # TensorBoard reads the files in the order of their names.
            path = folder / f"events.out.tfevents.{time.time():.6f}.batchstudio"
            self._writer = RecordWriter(self._closing.enter_context(path.open("xb")))
        self._write(file_version="brain.Event:2")
        if folder != self._folder:
            why = "has events that this publish cannot add to"
            print(f"{self._folder} {why}, so the run goes to {folder}.", file=sys.stderr)

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        summary = {"value": [{"tag": n, "simple_value": v} for n, v in values.items()]}
        self._add(_CURVES, step, summary)

    def add_video(self, step: int, name: str, path: pathlib.Path, caption: str) -> None:
        width, height = _VIDEO_SIZE
        image = {"width": width, "height": height, "encoded_image_string": path.read_bytes()}
        self._add(name, step, {"value": [{"tag": name, "image": image}]})
        self.add_text(step, f"{name}/envs", caption)

    def add_text(self, step: int, name: str, text: str) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        # TensorBoard reads Markdown. In an indented block, a channel's name stays as it is.
        lines = textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)
        self._add(name, step, text_pb(name, textwrap.indent(lines, "    ")))

    def commit(self, key: str) -> None:
        with self._writing():
            self._writer.flush()
            self._list.write(f"{self._unlisted}{key}\n".encode())
        self._unlisted = ""
        self.published.add(key)

    def close(self) -> None:
        with self._writing():
            self._closing.close()

    def _folder_for(self, keys: Set[str]) -> pathlib.Path:
        """Returns the folder that has the run with these keys, or else one that has no events."""
        for each in (self._folder, *self._folder.glob("batchstudio-*")):
            if not keys.isdisjoint(_listed(each)):
                return each
        numbered = (self._folder / f"batchstudio-{number}" for number in itertools.count(2))
        candidates = itertools.chain([self._folder], numbered)
        return next(each for each in candidates if not _has_events(each))

    def _add(self, tag: str, step: int, summary: object) -> None:
        step = self._last_steps[tag] = max(step, self._last_steps.get(tag, -1) + 1)
        self._unlisted += f"{tag}\t{step}\n"
        self._write(step=step, summary=summary)

    def _write(self, **fields: object) -> None:
        from tensorboard.compat.proto import event_pb2

        # The classes of TensorBoard's messages are made when it is imported.
        event = vars(event_pb2)["Event"](wall_time=time.time(), **fields)
        with self._writing():
            self._writer.write(event.SerializeToString())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise errors.Error(f"Cannot write to {self._folder}: {error.strerror}.") from error


class WeightsAndBiases:
    """A `Board` that is a new run there. It leaves the trainer's own run alone.

    W&B's own variables, such as `WANDB_MODE`, apply.
    """

    video_suffix = ".mp4"

    def __init__(self, project: str | None, run: pathlib.Path) -> None:
        import wandb

        self._wandb = wandb
        self.published: set[str] = set()
        name = errors.printable(os.environ.get("WANDB_NAME", run.name))
        hidden = {each: os.environ.pop(each) for each in _TRAINERS_VARIABLES if each in os.environ}
        try:
            # The arguments are for a process in which W&B has read the variables already.
            self._run = wandb.init(
                project=project,
                name=name,
                id=secrets.token_hex(4),
                resume="never",
                reinit="create_new",
                settings=wandb.Settings(
                    # On SageMaker it would get the trainer's id.
                    sagemaker_disable=True,
                    # The link `latest-run` stays the trainer's.
                    symlink=False,
                    # The system monitor would repeat the trainer's, and opens a socket in /tmp.
                    x_disable_stats=True,
                ),
            )
        except wandb.Error as error:
            raise errors.Error(f"Cannot log to Weights & Biases. {error}") from error
        finally:
            os.environ.update(hidden)
        # Its own steps may only grow, and a video comes later than the curves of later steps.
        self._run.define_metric(f"{_PREFIX}/*", step_metric=TRAIN_STEP)

    def begin(self, keys: Set[str]) -> None:
        """Does nothing, since a new run has nothing to go on from."""

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({TRAIN_STEP: step, **values})

    def add_video(self, step: int, name: str, path: pathlib.Path, caption: str) -> None:
        clip = self._wandb.Video(str(path), caption, format="mp4")
        self._run.log({TRAIN_STEP: step, name: clip})

    def add_text(self, step: int, name: str, text: str) -> None:
        self._run.log({TRAIN_STEP: step, name: self._wandb.Html(f"<p>{html.escape(text)}</p>")})

    def commit(self, key: str) -> None:
        self.published.add(key)

    def close(self) -> None:
        self._run.finish()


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


class _StepAxis:
    """The boards' x axis. It is the trainer's step, except that it goes on when that goes back."""

    def __init__(self, points: Sequence[Point]) -> None:
        self._steps = [point.step for point in points]
        self._places = [_Place()]
        for point in points:
            self._places.append(self._places[-1].then(_train_step(point)))

    def step_of(self, entry: Point | Dip | ClipFiles) -> int:
        before = self._places[bisect.bisect_left(self._steps, entry.step)]
        return before.then(_train_step(entry)).step


def _key(entry: Point | Dip | ClipFiles) -> str:
    if isinstance(entry, Dip):
        what = f"dip to {entry.last} {entry.has_recovered}"
    else:
        what = "point" if isinstance(entry, Point) else f"{entry.why} clip {entry.envs[0]}"
    # The time tells this run from every other, even from a deleted one in the same folder.
    return f"{what} {entry.step} {entry.tags.get(WALL_TIME)!r}"


def _train_step(entry: Point | Dip | ClipFiles) -> int:
    """Returns the trainer's own step if it is known, or else the probe's."""
    own = entry.tags.get(TRAIN_STEP)
    return round(own) if isinstance(own, int | float) and 0 <= own < 2**53 else entry.step


def _scalars(point: Point, parts: Sequence[Part]) -> dict[str, float]:
    values = {
        f"{_PREFIX}/{name}/p{percent}": value
        for name, found in point.curves.items()
        for percent, value in zip(run_folder.PERCENTILES, found, strict=True)
    }
    values[f"{_PREFIX}/{TRAIN_STEP}"] = _train_step(point)
    number = sum(part.first_step <= point.step for part in parts[1:])
    values[f"{_PREFIX}/resumes"] = number
    if parts[number].ranks > 1:
        missing = parts[number].missing.values()
        values[f"{_PREFIX}/missing_ranks"] = sum(since <= point.step for since in missing)
    return values | {f"{_PREFIX}/episodes/ended/{name}": n for name, n in point.episodes.items()}


def _has_events(folder: pathlib.Path) -> bool:
    return any(folder.glob("*tfevents*"))


def _listed(folder: pathlib.Path) -> list[str]:
    path = folder / _LIST
    return path.read_text("utf-8", "replace").splitlines() if path.exists() else []

"""Follows a run, and gives its curves, videos and findings to some boards, each thing once."""

import pathlib
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Protocol

from batchstudio import errors
from batchstudio.analysis.explain import dips
from batchstudio.api import rendering
from batchstudio.api.runs import Clip, Run
from batchstudio.history.origin import Tags
from batchstudio.history.runs import entries
from batchstudio.history.runs.entries import Point
from batchstudio.history.runs.index import RunIndex
from batchstudio.rendering import video

PREFIX = "batchstudio"
VIDEO_SIZE = 480, 360

_POLL_SECONDS = 2.0
_FRAME_SECONDS = 0.06


class Board(Protocol):
    """A place where people look at training. Its steps are the trainer's.

    Attributes:
        published: A key for each thing that it has. The follower adds to it.
        video_suffix: The kind of file in which it takes a video.
    """

    published: set[str]
    video_suffix: str

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def add_video(self, step: int, name: str, path: pathlib.Path, caption: str) -> None: ...

    def add_text(self, step: int, name: str, text: str) -> None: ...

    def flush(self) -> None:
        """Stores what has been added."""

    def close(self) -> None: ...


class Follower:
    """Publishes one run."""

    def __init__(self, run: Run, boards: Sequence[Board], *, with_videos: bool) -> None:
        self._run = run
        self._boards = boards
        self._with_videos = with_videos

    def publish(self, *, follow: bool) -> None:
        """Publishes what the run has. With `follow`, it goes on until the trainer has ended."""
        index = self._run.reader.read()
        while True:
            self._publish_journal(index, is_last=not (follow and index.is_live))
            # A video takes seconds, so the curves are brought up to date between two of them.
            clips = (self._run.clip(each) for each in index.clips)
            clip = next((each for each in clips if self._lacking(_key_of(each))), None)
            if clip is not None:
                self._publish_clip(clip)
            for board in self._boards:
                board.flush()
            if clip is None and not (follow and index.is_live):
                return
            if follow:
                time.sleep(_POLL_SECONDS if clip is None else 0)
                index = self._run.reader.read()

    def _lacking(self, key: str) -> list[Board]:
        return [board for board in self._boards if key not in board.published]

    def _publish_journal(self, index: RunIndex, is_last: bool) -> None:
        # The newest point may still lack some ranks.
        for point in index.points if is_last or not index.lacks_ranks else index.points[:-1]:
            for board in self._lacking(key := _key("point", point.step, point.tags)):
                board.add_scalars(_train_step(point.tags, point.step), _scalars(point))
                board.published.add(key)
        for dip in index.dips:
            # A dip is published when it is noticed, and again when it is over.
            for board in self._lacking(key := _key(f"dip to {dip.last}", dip.step, dip.tags)):
                step = _train_step(dip.tags, dip.step)
                board.add_text(step, f"{PREFIX}/findings/dip", dips.finding(dip).text)
                board.published.add(key)

    def _publish_clip(self, clip: Clip) -> None:
        boards, step = self._lacking(_key_of(clip)), _train_step(clip.tags, clip.step)
        try:
            for finding in clip.findings() if clip.why == entries.INCIDENT else ():
                for board in boards:
                    board.add_text(step, f"{PREFIX}/findings/{finding.kind}", finding.text)
            if self._with_videos:
                self._publish_video(clip, boards, step)
        except errors.Error as error:
            warnings.warn(f"A clip is left out. {error}", stacklevel=1)
        for board in boards:
            board.published.add(_key_of(clip))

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


def _key_of(clip: Clip) -> str:
    env = f" {clip.worst_env}" if clip.why == entries.INCIDENT else ""
    return _key(f"{clip.why} clip{env}", clip.step, clip.tags)


def _key(what: str, step: int, tags: Tags) -> str:
    # The time tells a new run from a deleted one in the same folder.
    return f"{what} {step} {tags.get(entries.WALL_TIME)}"


def _train_step(tags: Tags, step: int) -> int:
    """Returns the trainer's own step if it is known, or else the probe's."""
    own = tags.get(entries.TRAIN_STEP)
    return round(own) if isinstance(own, int | float) and 0 <= own < 2**63 else step


def _scalars(point: Point) -> dict[str, float]:
    values = {
        f"{PREFIX}/{name}/p{percent}": value
        for name, found in point.curves.items()
        for percent, value in zip(entries.PERCENTILES, found, strict=True)
    }
    return values | {f"{PREFIX}/episodes/ended/{name}": n for name, n in point.episodes.items()}

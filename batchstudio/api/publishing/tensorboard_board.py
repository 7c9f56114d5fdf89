"""Writes TensorBoard's event files."""

import contextlib
import itertools
import pathlib
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator, Mapping, Set

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from batchstudio import errors
from batchstudio.api.publishing.follower import VIDEO_SIZE
from batchstudio.history.run_folder import try_lock

# The classes of TensorBoard's messages are made when it is imported.
_Summary = vars(summary_pb2)["Summary"]
_Event = vars(event_pb2)["Event"]

_LIST = ".batchstudio-published"
# The curves are written together, so the list has one last step for all of them.
_CURVES = "curves"


class TensorBoard:
    """A `Board` in a folder.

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
        with self._writing():
            folder = self._folder_for(keys)
            folder.mkdir(exist_ok=True)
            self._list = self._closing.enter_context((folder / _LIST).open("ab", 0))
            if not try_lock(self._list):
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
        summary = _Summary(value=[{"tag": n, "simple_value": v} for n, v in values.items()])
        self._add(_CURVES, step, summary)

    def add_video(self, step: int, name: str, path: pathlib.Path, caption: str) -> None:
        width, height = VIDEO_SIZE
        image = {"width": width, "height": height, "encoded_image_string": path.read_bytes()}
        self._add(name, step, _Summary(value=[{"tag": name, "image": image}]))
        self.add_text(step, f"{name}/envs", caption)

    def add_text(self, step: int, name: str, text: str) -> None:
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
        with self._writing():
            self._writer.write(_Event(wall_time=time.time(), **fields).SerializeToString())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise errors.Error(f"Cannot write to {self._folder}: {error.strerror}.") from error


def _has_events(folder: pathlib.Path) -> bool:
    return any(folder.glob("*tfevents*"))


def _listed(folder: pathlib.Path) -> list[str]:
    path = folder / _LIST
    return path.read_text("utf-8", "replace").splitlines() if path.exists() else []

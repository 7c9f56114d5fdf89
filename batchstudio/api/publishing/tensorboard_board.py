"""Writes TensorBoard's event files."""

import hashlib
import pathlib
import textwrap
import time
from collections.abc import Mapping

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from batchstudio import errors
from batchstudio.api.publishing.follower import VIDEO_SIZE
from batchstudio.history.recording import plain_paths

# The classes of TensorBoard's messages are made when it is imported.
_Summary = vars(summary_pb2)["Summary"]
_Event = vars(event_pb2)["Event"]


class TensorBoard:
    """A `Board` in a folder. A file there lists what it has, so that nothing is written twice."""

    video_suffix = ".gif"

    def __init__(self, folder: pathlib.Path, run: pathlib.Path) -> None:
        name = hashlib.sha256(bytes(run.resolve())).hexdigest()[:12]
        self._list = folder / f".batchstudio-{name}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._list.touch()
            self.published = set(self._list.read_text().splitlines())
        except OSError as error:
            raise errors.Error(f"Cannot write to {folder}: {error.strerror}.") from error
        self._listed = set(self.published)
        self._writer = EventFileWriter(str(plain_paths.of(folder)), filename_suffix=".batchstudio")

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._add(step, _Summary(value=[{"tag": n, "simple_value": v} for n, v in values.items()]))

    def add_video(self, step: int, name: str, path: pathlib.Path, caption: str) -> None:
        width, height = VIDEO_SIZE
        image = {"width": width, "height": height, "encoded_image_string": path.read_bytes()}
        self._add(step, _Summary(value=[{"tag": name, "image": image}]))
        self.add_text(step, f"{name}/envs", caption)

    def add_text(self, step: int, name: str, text: str) -> None:
        # TensorBoard reads Markdown. In an indented block, a channel's name stays as it is.
        lines = textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)
        self._add(step, text_pb(name, textwrap.indent(lines, "    ")))

    def flush(self) -> None:
        self._writer.flush()
        with self._list.open("a") as file:
            file.writelines(f"{key}\n" for key in self.published - self._listed)
        self._listed = set(self.published)

    def close(self) -> None:
        self.flush()
        self._writer.close()

    def _add(self, step: int, summary: object) -> None:
        self._writer.add_event(_Event(wall_time=time.time(), step=step, summary=summary))

"""The Save button and its dialog, which write the history that is shown to a recording."""

import datetime
import pathlib
import re
from collections.abc import Sequence

from batchstudio import errors
from batchstudio.history.history import History
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

_SCOPES = ("The selected env", "The shown envs", "All envs")


class SaveDialog:
    """The Save dialog. It refuses a path that exists.

    Attributes:
        query: Writes the recording. Its result is the path of the last one.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self.query: BackgroundQuery[pathlib.Path] = BackgroundQuery()
        self._scope = 0
        self._path = ""

    def save(self, path: str, positions: Sequence[int] | None) -> None:
        """Starts to save the envs at these positions, or all if None, in the background."""

        def job() -> pathlib.Path:
            ids = self._history.store.env_ids
            target = pathlib.Path(path.strip()).expanduser()
            self._history.save(target, None if positions is None else ids[list(positions)])
            return target.absolute()

        self.query.result, self.query.problem = None, ""
        self.query.start(job)

    def draw(self, ui: Widgets, selected: int, shown: Sequence[int]) -> None:
        corner = ui.imgui.GetCursorScreenPos()
        if ui.button(f"{widgets.SAVE} Save", "Write the history to a recording"):
            task = re.sub(r"\W+", "-", self._history.store.origin.task.removesuffix(".xml"))
            self._path = f"{task}-{datetime.datetime.now():%Y%m%d-%H%M%S}.zarr"
            ui.imgui.OpenPopup("save")
        ui.imgui.SetNextWindowPos(
            ui.imgui.Vec2(corner.x, corner.y - ui.em / 4), 0, ui.imgui.Vec2(0.5, 1)
        )
        if not ui.imgui.BeginPopup("save"):
            return
        if (picked := ui.choice("scope", _SCOPES[self._scope], _SCOPES, 11)) is not None:
            self._scope = picked
        self._path, entered = ui.field("path", self._path, 22)
        ui.same_line()
        ready = bool(self._path.strip()) and not self.query.busy
        if ui.button("Write", enabled=ready) or (entered and ready):
            positions_by_scope = [selected], shown, None
            self.save(self._path, positions_by_scope[self._scope])
        if self.query.busy:
            ui.text("Writing...", widgets.MUTED)
        elif self.query.problem:
            ui.text(
                self.query.problem.replace(errors.REPLACING, ""),
                widgets.DANGER,
                wrap=True,
            )
        elif self.query.result:
            ui.text(f"Saved as {self.query.result}", wrap=True)
        ui.imgui.EndPopup()

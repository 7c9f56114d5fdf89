"""The Save button and its dialog, which write the history that is shown to a recording."""

import datetime
import pathlib
import re
from collections.abc import Sequence

import numpy as np

from batchstudio import errors
from batchstudio.history.history import History
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

Scopes = dict[str, Sequence[int] | None]
"""The choices of envs to save: each one's label, and the envs' positions or None for all."""


def scopes(selected: int, shown: Sequence[int], readable: np.ndarray | None) -> Scopes:
    """Returns what can be saved. `readable` has the envs of a trainer's clip, if that is shown."""
    some = {"The selected env": [selected], "The shown envs": list(shown)}
    if readable is None:
        return {**some, "All envs": None}
    some[f"The clip's {len(readable)} envs"] = readable.tolist()
    in_clip = {label: [each for each in envs if each in readable] for label, envs in some.items()}
    return {label: envs for label, envs in in_clip.items() if envs}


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

    def rename(self, path: str) -> None:
        """Sets the path in the dialog. What the dialog said about another path is removed."""
        if path != self._path:
            self._path, self.query.result, self.query.problem = path, None, ""

    def save(self, path: str, positions: Sequence[int] | None) -> None:
        """Starts to save the envs at these positions, or all if None, in the background."""

        def job() -> pathlib.Path:
            ids = self._history.store.env_ids
            target = pathlib.Path(path.strip()).expanduser()
            self._history.save(target, None if positions is None else ids[list(positions)])
            return target.absolute()

        self.query.result, self.query.problem = None, ""
        self.query.start(job)

    def draw(self, ui: Widgets, label: str, scopes: Scopes) -> None:
        corner = ui.imgui.GetCursorScreenPos()
        if ui.button(f"{label}###save", "Write the history to a recording"):
            task = re.sub(r"\W+", "-", self._history.store.origin.task.removesuffix(".xml"))
            self.rename(f"{task}-{datetime.datetime.now():%Y%m%d-%H%M%S}.zarr")
            ui.imgui.OpenPopup("save")
        ui.imgui.SetNextWindowPos(
            ui.imgui.Vec2(corner.x, corner.y - ui.em / 4), 0, ui.imgui.Vec2(0.5, 1)
        )
        if not ui.imgui.BeginPopup("save"):
            return
        names = list(scopes)
        self._scope = min(self._scope, len(names) - 1)
        if (picked := ui.choice("scope", names[self._scope], names, 11)) is not None:
            self._scope = picked
        path, entered = ui.field("path", self._path, 22)
        self.rename(path)
        if entered:
            ui.keep_focus()
        ui.same_line()
        ready = bool(self._path.strip()) and not self.query.busy
        if ui.button("Write", enabled=ready) or (entered and ready):
            self.save(self._path, scopes[names[self._scope]])
        if self.query.busy:
            ui.text("Writing...", widgets.MUTED)
        elif self.query.problem:
            ui.error(self.query.problem.replace(errors.REPLACING, ""))
        elif self.query.result:
            ui.text(f"Saved as {self.query.result}", wrap=True)
        ui.imgui.EndPopup()

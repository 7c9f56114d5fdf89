"""The Save dialog, which writes what the window showed when Save was pressed."""

import datetime
import logging
import pathlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.base import long_jobs
from batchstudio.history.region import span
from batchstudio.overlays.registry import Choice
from batchstudio.rendering.job import RenderJob
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

_LOG = logging.getLogger("batchstudio")
_POPUP = "batchstudio.save"
_WIDTH_EMS = 28
# `render` also writes pictures as .npy, but who types that here expects the rows.
_RENDERED = {".html": "A 3D page", ".mp4": "A video", ".gif": "A GIF", ".png": "A picture"}
_SUFFIXES_TEXT = ".zarr, .zip, .html, .mp4, .gif or .png"
# As many as the grid can show.
_MAX_RENDERED_ENVS = 64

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


class SaveSource(NamedTuple):
    """What the window showed when Save was pressed. `step` is the cursor's."""

    history: History
    step: int
    overlays: Choice
    scopes: Scopes

    def write(self, path: pathlib.Path, positions: Sequence[int] | None) -> pathlib.Path:
        """Writes the envs at these positions, or all if None, in the format that the path names."""
        history, suffix = self.history, path.suffix.lower()
        ids = history.store.env_ids
        envs = ids if positions is None else ids[list(positions)]
        if suffix in _RENDERED:
            if len(envs) > _MAX_RENDERED_ENVS:
                raise errors.Error(
                    f"{_RENDERED[suffix]} can have {_MAX_RENDERED_ENVS} envs, not {len(envs):,}. "
                    "Choose the shown envs, or a name that ends in .zarr."
                )
            # Rendering takes long, and the user may play on meanwhile.
            fixed = history if history.store.rows_immutable else history.snapshot(envs)
            steps = self.step if suffix == ".png" else None
            RenderJob(fixed, envs, steps, self.overlays).save(path, force=False)
        else:
            history.save(path, envs)
        return path.absolute()


class SaveDialog:
    """The Save dialog. It refuses a path that exists.

    It outlives a batch, so that neither it nor its writing ends if the window shows another.

    Attributes:
        query: Writes the file. Its result is the path of the last one.
        anchor: The point on the screen that the dialog stands on.
        path: The text in its field.
        scope: The label of the chosen envs.
    """

    def __init__(self) -> None:
        self.query: BackgroundQuery[pathlib.Path] = BackgroundQuery()
        self.anchor = 0.0, 0.0
        self.path = self.scope = ""
        self._source: SaveSource | None = None
        self._is_appearing = self._is_outcome_due = False

    @property
    def is_open(self) -> bool:
        return self._source is not None

    def open(self, source: SaveSource) -> None:
        self._source, self._is_appearing = source, True
        if self.scope not in source.scopes:
            self.scope = next(iter(source.scopes))
        task = re.sub(r"\W+", "-", source.history.store.origin.task.removesuffix(".xml"))
        self.rename(f"{task}-{datetime.datetime.now():%Y%m%d-%H%M%S}.zarr")

    def rename(self, path: str) -> None:
        """Sets the path in the dialog. What the dialog said about another path is removed."""
        if path != self.path:
            self.path, self.query.result, self.query.problem = path, None, ""

    def write(self) -> None:
        """Starts to write the chosen envs, in the background."""
        source, path = self._source, pathlib.Path(self.path.strip())
        assert source is not None
        positions = source.scopes[self.scope]

        def job() -> pathlib.Path:
            # A query says nothing of these two, since a panel would simply ask again.
            try:
                return source.write(path.expanduser(), positions)
            except (errors.NotInHistoryError, long_jobs.StoppedError) as error:
                raise errors.Error(str(error) or "It was stopped.") from None

        self.query.result, self.query.problem, self.query.is_stopped = None, "", False
        self._is_outcome_due = True
        self.query.start(job)

    def close(self) -> None:
        """Finishes a write that has begun, since the rows may exist nowhere else."""
        if self.query.busy:
            _LOG.warning("Waiting until %s is written.", self.path.strip())
        self.query.finish()
        if self._is_outcome_due and self._outcome:
            _LOG.warning("%s", self._outcome)

    def draw(self, ui: Widgets) -> str:
        """Draws the dialog. Returns, once, how a write has ended after the dialog was closed."""
        imgui = ui.imgui
        if self._is_appearing:
            imgui.OpenPopup(_POPUP)
        if self._source is not None:
            width, (x, y) = _WIDTH_EMS * ui.em, self.anchor
            left = max(min(x - width / 2, imgui.GetIO().DisplaySize.x - width), 0)
            imgui.SetNextWindowPos(imgui.Vec2(left, y - ui.em / 4), 0, imgui.Vec2(0, 1))
            imgui.SetNextWindowSize(imgui.Vec2(width, 0))
            if imgui.BeginPopup(_POPUP):
                self._draw_form(ui, self._source)
                imgui.EndPopup()
            else:
                self._source = None
        self._is_appearing = False
        if self.query.busy or not self._is_outcome_due:
            return ""
        self._is_outcome_due = False
        return "" if self.is_open else self._outcome

    @property
    def _outcome(self) -> str:
        if self.query.problem:
            return "Nothing was saved. " + self.query.problem.replace(errors.REPLACING, "")
        return f"Saved as {self.query.result}" if self.query.result else ""

    def _draw_form(self, ui: Widgets, source: SaveSource) -> None:
        names = list(source.scopes)
        self.scope = ui.select("scope", self.scope, names, 11)
        if self._is_appearing:
            ui.focus_next()
        path, entered = ui.field("path", self.path, 22)
        self.rename(path)
        if entered:
            ui.keep_focus()
        ui.same_line()
        ready = bool(self.path.strip()) and not self.query.busy
        if ui.button("Write", enabled=ready) or (entered and ready):
            self.write()
        if self.query.busy:
            ui.text("Writing...", widgets.MUTED)
            widgets.progress_bar(ui, "save", self.query)
        elif self.query.problem:
            ui.error(self._outcome)
        elif self.query.result:
            ui.text(self._outcome, wrap=True)
        else:
            ui.note(self._description(source))
        if ui.imgui.IsKeyPressed(ui.imgui.Key.Escape):
            ui.imgui.CloseCurrentPopup()

    def _description(self, source: SaveSource) -> str:
        store, positions = source.history.store, source.scopes[self.scope]
        envs = store.env_ids if positions is None else store.env_ids[sorted(positions)]
        suffix = pathlib.Path(self.path.strip()).suffix.lower()
        whose = f"env {envs[0]}" if len(envs) == 1 else f"{len(envs):,} envs"
        steps = f"step {source.step:,}" if suffix == ".png" else f"steps {span(store.steps)}"
        kind = _RENDERED.get(suffix, "A recording")
        return f"{kind} of {whose}, {steps}.\nThe name can end in {_SUFFIXES_TEXT}."

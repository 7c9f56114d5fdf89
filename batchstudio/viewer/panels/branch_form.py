"""The part of the Debug panel that makes a branch."""

import numpy as np

from batchstudio import errors
from batchstudio.analysis.causes import Cause
from batchstudio.base import validation
from batchstudio.history import episodes
from batchstudio.rl.tasks import run_offer
from batchstudio.steppers.engines import backends
from batchstudio.steppers.task import live_task
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

_COUNTS = (1, 16, 64, 256, 1024)
_VALUE_COLUMN_EMS = 4.2


class BranchForm:
    """The form that sets up a branch.

    Attributes:
        settings: The values that the user has entered.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.settings = controls.workspace.branch
        self.offer = run_offer.of(controls.store.origin)
        self._own_backend = backends.to_branch_on(controls.store.origin)
        self._needs_task = live_task(controls.store.origin) is None

    @property
    def backend(self) -> str:
        return self.settings.backend or self._own_backend

    def step_before_end(self) -> int | None:
        """Returns a step to offer in place of the cursor's, if an episode ends at the cursor."""
        controls = self._controls
        cell, step = controls.report.cells.get(controls.selected), controls.report.step
        if cell is None or not cell.channels["done"]:
            return None
        earlier = episodes.step_before_end(controls.store, step, int(cell.channels["episode_step"]))
        return earlier if earlier < step else None

    def take_offer(self) -> None:
        assert self.offer is not None
        self.settings.task, self.settings.policy = self.offer.task, self.offer.checkpoint

    def submit(self, causes: list[Cause], step: int | None = None) -> None:
        """Branches from `step`, or else from the cursor."""
        controls, settings = self._controls, self.settings
        try:
            arguments = {
                "num_envs": settings.num_envs,
                "noise": _parse_noise(settings.noise) if settings.num_envs > 1 else 0.0,
                "policy": settings.policy.strip() or None,
                "task": (settings.task.strip() or None) if self._needs_task else None,
                "backend": self.backend,
                "options": _parse_options(settings.options),
                "fields": self._fields(causes if settings.use_others_values else []),
            }
        except errors.Error as error:
            controls.branch_problem = str(error)
            return
        controls.branch(arguments, controls.report.step if step is None else step)

    def draw(self, ui: Widgets, causes: list[Cause]) -> None:
        controls, settings = self._controls, self.settings
        engines = list(backends.ENGINES)
        ui.heading("Run it again")
        _label(ui, "Copies")
        picked = ui.choice("copies", str(settings.num_envs), list(map(str, _COUNTS)), 4.4)
        if picked is not None:
            settings.num_envs = _COUNTS[picked]
        ui.same_line()
        if (picked := ui.choice("engine", self.backend, engines, 5.6)) is not None:
            settings.backend = engines[picked]
        same = "the same" if controls.store.resume else "none: replay"
        fields = {
            "noise": ("", "The standard deviation of the noise on each copy's qvel"),
            "policy": (same, "zero, random, a checkpoint folder, file.onnx or file.py:function"),
            "task": (same, "Needed where it is not built in: a name or file.py:factory"),
            "options": ("gravity=0 0 -5", "Other values of model.opt, with ; between them"),
        }
        hidden = {"noise": settings.num_envs == 1, "task": not self._needs_task}
        for name, (hint, tip) in fields.items():
            if not hidden.get(name):
                _label(ui, name.capitalize())
                text, _ = ui.field(name, getattr(settings, name), 0, hint)
                setattr(settings, name, text)
                ui.tip(tip)
        if self.offer is not None and settings.task != self.offer.task:
            tip = f"Fills in {self.offer.task}, and {self.offer.checkpoint or 'no checkpoint'}"
            if ui.button("Use the run's task and policy", tip):
                self.take_offer()
        if causes:
            settings.use_others_values = ui.checkbox(
                "use_others_values", "With the others' values", settings.use_others_values
            )
            ui.tip("Sets each parameter that stands out to its mean in the other envs")
        step = self.step_before_end()
        if step is None:
            step = controls.report.step
        else:
            ui.text("The episode ends here. To run its end again:", widgets.MUTED, wrap=True)
        if ui.button(f"Branch from step {step:,}###branch", "Of the selected env"):
            self.submit(causes, step)
        ui.error(controls.branch_problem)

    def _fields(self, causes: list[Cause]) -> dict[str, np.ndarray]:
        """Returns the selected env's model fields, with each cause set to the other envs' mean."""
        controls = self._controls
        models = controls.store.origin.models
        env_fields = models.fields_of(controls.selected_env, controls.report.step)
        fields = {cause.field: np.array(env_fields[cause.field]) for cause in causes}
        for cause in causes:
            fields[cause.field][cause.where] = cause.others
        return fields


def _label(ui: Widgets, text: str) -> None:
    ui.label(text)
    ui.same_line(_VALUE_COLUMN_EMS)


def _parse_noise(text: str) -> float:
    try:
        return validation.not_negative("The noise", float(text.replace(",", ".").strip() or 0))
    except ValueError:
        raise errors.Error(f"The noise must be a number, not {text!r}.") from None


def _parse_options(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(";") if part.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise errors.Error("Write options as NAME=VALUE, with ; between them.")
    return {name.strip(): value for name, _, value in pairs}

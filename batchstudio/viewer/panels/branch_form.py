"""The part of the Debug panel that makes a branch."""

import numpy as np

from batchstudio import checks, errors
from batchstudio.analysis.causes import Cause
from batchstudio.steppers.engines import backends
from batchstudio.steppers.task import live_task
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

_COUNTS = (1, 16, 64, 256, 1024)
_VALUE_COLUMN_EMS = 4.2


class BranchForm:
    """The form that sets up a branch. Its attributes are the values that the user has entered.

    Attributes:
        use_others_values: Whether to set each parameter that stands out in the failing envs to
            its mean in the other envs.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.num_envs = 64
        self.noise = "0.05"
        self.policy = self.task = self.options = ""
        backend = controls.store.origin.backend
        self.backend = backend if backend in backends.ENGINES else "mjx"
        self.use_others_values = False

    def submit(self, causes: list[Cause]) -> None:
        controls = self._controls
        try:
            arguments = {
                "num_envs": self.num_envs,
                "noise": _parse_noise(self.noise) if self.num_envs > 1 else 0.0,
                "policy": self.policy.strip() or None,
                "task": self.task.strip() or None,
                "backend": self.backend,
                "options": _parse_options(self.options),
                "fields": self._fields(causes if self.use_others_values else []),
            }
        except errors.Error as error:
            controls.branch_problem = str(error)
            return
        controls.branch(arguments)

    def draw(self, ui: Widgets, causes: list[Cause]) -> None:
        controls = self._controls
        engines = list(backends.ENGINES)
        ui.heading("Run it again")
        _label(ui, "Copies")
        picked = ui.choice("copies", str(self.num_envs), list(map(str, _COUNTS)), 4.4)
        if picked is not None:
            self.num_envs = _COUNTS[picked]
        ui.same_line()
        if (picked := ui.choice("engine", self.backend, engines, 4.8)) is not None:
            self.backend = engines[picked]
        same = "the same" if controls.store.resume else "none: replay"
        fields = {
            "noise": ("", "The standard deviation of the noise on each copy's qvel"),
            "policy": (same, "zero, random, a checkpoint folder or file.py:function"),
            "task": (same, "Needed where it is not built in: a name or file.py:factory"),
            "options": ("gravity=0 0 -5", "Other values of model.opt, with ; between them"),
        }
        hidden = {"noise": self.num_envs == 1, "task": live_task(controls.store.origin) is not None}
        for name, (hint, tip) in fields.items():
            if not hidden.get(name):
                _label(ui, name.capitalize())
                text, _ = ui.field(name, getattr(self, name), 0, hint)
                setattr(self, name, text)
                ui.tip(tip)
        if causes:
            self.use_others_values = ui.checkbox(
                "use_others_values", "With the others' values", self.use_others_values
            )
            ui.tip("Sets each parameter that stands out to its mean in the other envs")
        if ui.button(f"Branch from step {controls.report.step:,}###branch", "Of the selected env"):
            self.submit(causes)
        if controls.branch_problem:
            ui.text(controls.branch_problem, widgets.DANGER, wrap=True)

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
        return checks.not_negative("The noise", float(text.replace(",", ".").strip() or 0))
    except ValueError:
        raise errors.Error(f"The noise must be a number, not {text!r}.") from None


def _parse_options(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(";") if part.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise errors.Error("Write options as NAME=VALUE, with ; between them.")
    return {name.strip(): value for name, _, value in pairs}

"""The text of the status line, and the labels for an env's health."""

import math
from collections.abc import Mapping

import numpy as np

from batchstudio.base.machine import size_text
from batchstudio.history.schema import channels, signals
from batchstudio.history.schema.state import BAD_NUMBER, Health
from batchstudio.link.trainer_controls import Mode, TrainerControls
from batchstudio.viewer.events import Report
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Colour

_DROPPED = {
    Health.CONTACTS_DROPPED: "contacts dropped",
    Health.CONSTRAINTS_DROPPED: "constraints dropped",
    Health.SHAPE_TOO_FINE: "contacts dropped",
    Health.SENSOR_CONTACTS_DROPPED: "sensor contacts dropped",
}


def line(report: Report) -> str:
    """Returns the status line."""
    if report.stepped_by_plugin:
        return "A plugin steps the selected env on the CPU. The batch waits, and records nothing."
    store = report.store
    origin = store.origin
    envs = len(store.env_ids)
    rate = report.steps_per_second
    parts = [
        f"{origin.backend} on {store.place}"
        if report.steppable
        else f"{origin.backend}, from {store.place.replace('host', 'memory')}",
        "1 env" if envs == 1 else f"{envs:,} envs",
    ]
    if report.trainer is None and rate:
        parts += [
            f"{rate * envs:,.0f} env-steps/s",
            f"{rate * origin.dt:.3g}\N{MULTIPLICATION SIGN} real time",
        ]
    elif report.trainer is None:
        parts += ["paused" if report.paused else "replaying" if report.replaying else "playing"]
    span = (len(report.steps) - 1) * origin.dt
    parts += [f"history {span:,.1f} s, {size_text(store.nbytes)}"]
    unhealthy = np.count_nonzero(report.health_report.health)
    # A narrow window cuts off the end, so the trainer's state and what is wrong go first.
    parts.insert(0 if unhealthy else 2, f"{unhealthy:,} unhealthy" if unhealthy else "all healthy")
    health_bits = report.health_report.health_bits
    if health_bits & Health.SHAPE_TOO_FINE:
        # A larger buffer would not bring those contacts back.
        health_bits &= ~int(Health.CONTACTS_DROPPED)
    for bit, remedy in origin.remedies.items():
        if health_bits & bit:
            parts.insert(0, f"{_DROPPED[Health(bit)]}: {remedy}")
    if trainer := report.trainer or (report.original and report.original.trainer):
        parts.insert(0, (report.trainer and trainer.problem) or _trainer_state(trainer))
    return "  \N{MIDDLE DOT}  ".join(parts)


def _trainer_state(trainer: TrainerControls) -> str:
    if trainer.mode is Mode.GONE:
        return "the trainer has ended or died"
    return "TRAINING IS PAUSED" if trainer.paused or trainer.waiting_hit else "training goes on"


def health_label(row: Mapping[str, np.ndarray]) -> tuple[str, Colour | None]:
    """Returns a short label and its colour for an unhealthy or done row, or else `("", None)`."""
    if not row["health"] and not row["done"]:
        return "", None
    if row["health"] & BAD_NUMBER and (bad := signals.first_bad(row)):
        if bad.kind != signals.STATE:
            return f"{'inf' if math.isinf(bad.value) else 'NaN'} in {bad.kind}", widgets.DANGER
        return "NaN" if row["health"] & int(Health.NOT_FINITE) else "diverged", widgets.DANGER
    if row["done"]:
        plain, colour = ("out of steps", None) if row["truncated"] else ("ended", widgets.WARNING)
        return channels.reason(row) or plain, colour
    for bit, text in _DROPPED.items():
        if row["health"] & int(bit):
            return text, widgets.WARNING
    return "", None

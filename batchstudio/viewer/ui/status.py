"""The status line, and the words for how an env is doing."""

from collections.abc import Mapping

import numpy as np

from batchstudio.byte_sizes import size_text
from batchstudio.history.schema.state import Health
from batchstudio.link import clips
from batchstudio.viewer.events import Report
from batchstudio.viewer.ui import widgets

_DROPPED = {
    Health.CONTACTS_DROPPED: "contacts dropped",
    Health.CONSTRAINTS_DROPPED: "constraints dropped",
    Health.SHAPE_TOO_FINE: "contacts dropped",
    Health.SENSOR_CONTACTS_DROPPED: "sensor contacts dropped",
}


def line(report: Report) -> str:
    """Returns the status line."""
    if report.taken_over:
        return "A plugin steps the selected env on the host. The batch waits, and records nothing."
    store = report.store
    origin, envs, rate = store.origin, len(store.env_ids), report.steps_per_second
    parts = [
        f"{origin.backend} on {store.place}"
        if report.steppable
        else f"{origin.backend}, from {store.place}",
        f"{envs:,} env{'s' * (envs != 1)}",
    ]
    if isinstance(store, clips.ClipStore):
        parts += [store.note or _trainer(store)]
    elif rate:
        parts += [
            f"{rate * envs:,.0f} env-steps/s",
            f"{rate * origin.dt:.3g}\N{MULTIPLICATION SIGN} real time",
        ]
    else:
        parts += ["paused" if report.paused else "replaying" if report.replaying else "playing"]
    span = (len(report.steps) - 1) * origin.dt
    parts += [f"history {span:,.1f} s, {size_text(store.nbytes)}"]
    unhealthy = np.count_nonzero(report.findings.health)
    # Early in the line, whose end a narrow window cuts off.
    parts.insert(2, f"{unhealthy:,} unhealthy" if unhealthy else "all healthy")
    if isinstance(report.left, clips.ClipStore):
        parts.insert(0, _trainer(report.left))
    lately = report.findings.lately
    if lately & Health.SHAPE_TOO_FINE:
        # A larger buffer would not bring those contacts back.
        lately &= ~int(Health.CONTACTS_DROPPED)
    for bit, remedy in origin.remedies.items():
        if lately & bit:
            parts.insert(0, f"{_DROPPED[Health(bit)]}: {remedy}")
    return "  \N{MIDDLE DOT}  ".join(parts)


def _trainer(store: clips.ClipStore) -> str:
    if store.mode == clips.GONE:
        return "the trainer has ended or died"
    return "TRAINING IS PAUSED" if store.stopped else "training goes on"


def condition(row: Mapping[str, np.ndarray]) -> tuple[str, widgets.Colour | None]:
    """Returns a word or two on a row that stands out, with their colour, or else nothing."""
    if not row["health"] and not row["done"]:
        return "", None
    if row["health"] & int(Health.NOT_FINITE):
        return "NaN", widgets.DANGER
    if row["health"] & int(Health.BEYOND_LIMIT):
        return "diverged", widgets.DANGER
    if row["done"]:
        return ("out of steps", None) if row["truncated"] else ("ended", widgets.WARNING)
    for bit, text in _DROPPED.items():
        if row["health"] & int(bit):
            return text, widgets.WARNING
    return "", None

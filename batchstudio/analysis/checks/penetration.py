"""Finds contacts that are deep for the size of their geoms."""

from collections.abc import Iterator

import mujoco
import numpy as np

from batchstudio.analysis.checks import scanning
from batchstudio.analysis.checks.registry import Finding, check, counted
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.derived import Derived, Reading
from batchstudio.history.forward import CONTACTS
from batchstudio.history.region import Region
from batchstudio.history.schema import labels

# Depths as shares of the thinner geom's radius. An impact passes the first for a few steps.
_DEEP_IF_IT_LASTS = 0.4
_LASTING_SECONDS = 0.16
_MIN_LASTING_STEPS = 4
_DEEP = 0.9
_FLAT = (int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_HFIELD))


@check(title="Deep contact", plot="penetration", overlay="contacts", order=50, clips="newest")
def penetration(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields the deepest contact, if any is very deep or stays deep."""
    origin = history.store.origin
    model = origin.models.nominal
    if not (model.geom_contype.any() or model.npair):
        return
    rows, steps, notes = scanning.sample_for_forward_pass(Region.of(history.store, env))
    yield from notes
    radii = _radii(model)

    def deepest(contacts: np.ndarray) -> np.ndarray:
        """Returns the share, the depth and the two geoms of each row's deepest contact."""
        shares = -contacts["dist"] / radii[contacts["geom"]].min(axis=2)
        worst = contacts[np.arange(len(contacts)), shares.argmax(axis=1)]
        return np.column_stack([shares.max(axis=1), -worst["dist"], worst["geom"]])

    channel = Derived("penetration", (4,), CONTACTS, deepest)
    lasting = scanning.Streaks((len(rows.positions), 1))
    peak = np.zeros(len(rows.positions))
    for some, values in Reading(rows.store, channel, steps, rows.positions).blocks():
        lasting.add(some, values[..., :1] >= _DEEP_IF_IT_LASTS)
        peak = np.fmax(peak, np.fmax.reduce(values[..., 0], axis=0))
    spacing = origin.dt * len(rows.steps) / len(steps)
    lasts = lasting.best[:, 0] >= max(_LASTING_SECONDS / spacing, _MIN_LASTING_STEPS)
    is_found = lasts | (peak >= _DEEP)
    if not is_found.any():
        return

    column = int(np.where(is_found, peak, 0).argmax())
    env = int(rows.envs[column])
    blocks = Reading(rows.store, channel, steps, rows.positions[[column]]).blocks()
    values = np.concatenate([each[:, 0] for _, each in blocks])
    row = int(np.nanargmax(values[:, 0]))
    share, depth, *geoms = values[row].tolist()
    thin, other = (_name(model, each) for each in sorted(map(int, geoms), key=radii.__getitem__))
    text = (
        f"In env {env} at step {steps[row]:,}, {thin} is {1000 * depth:,.3g} mm deep in {other}, "
        f"which is {share:.0%} of its radius."
    )
    if others := int(is_found.sum()) - 1:
        text += f" Contacts are deep in {counted(others, 'other env')} too."
    text += (
        " Stiffen the contact with solref and solimp, lower the timestep, or check the pose that "
        "a reset gives."
    )
    numbers = {"depth": depth, "share_of_radius": share, "other_envs": others}
    yield Finding("penetration", scanning.severity_in(rows), text, env, steps[row], values=numbers)


def _radii(model: mujoco.MjModel) -> np.ndarray:
    """Returns half of each geom's smallest extent. The last entry is for the geom -1."""
    radii = model.geom_aabb[:, 3:].min(axis=1)
    return np.append(
        np.where(np.isin(model.geom_type, _FLAT) | (radii <= 0), np.inf, radii), np.inf
    )


def _name(model: mujoco.MjModel, geom: int) -> str:
    if geom < 0:
        return "a flex"
    return (
        labels.given_name(model, "geom", geom)
        or f"a geom of {labels.name_of(model, 'body', model.geom_bodyid[geom])}"
    )

"""Finds actions and joint velocities that change sign at nearly every step."""

import math

import mujoco
import numpy as np

from batchstudio.analysis.checks import scanning
from batchstudio.analysis.checks.registry import Finding, check, counted
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.region import Region
from batchstudio.history.schema import signals

# A swing from one step to the next that is smaller than this is too slight to matter.
_MIN_SWING = {"action": 0.02, "qvel": 0.1}
# With this penalty, a streak grows only while more than four in five steps change the sign.
_PENALTY = 4
# In noise, whose sign is random, a streak reaches the score s with a chance of exp(-0.656 s).
_DECAY = 0.656
_FALSE_ALARM_CHANCE = 1e-3
_ADVICE = {
    "action": "Penalise the action rate, filter the action, or lower the controller's gains.",
    "qvel": "Unless the action chatters too, lower the timestep or the gains, or add armature.",
}


@check(overlay="joints", order=60)
def chatter(history: BaseHistory, env: int | None) -> list[Finding]:
    """Returns the worst action and the worst joint, if they chatter."""
    rows = Region.of(history.store, env)
    model, fields = rows.store.origin.models.nominal, rows.store.layout.fields
    # A loose object may rock on its contacts, which is no fault of a joint's.
    is_free = model.jnt_type[model.dof_jntid] == int(mujoco.mjtJoint.mjJNT_FREE)
    found = _in_channel(rows, "qvel", np.flatnonzero(~is_free))
    if "action" in fields and fields["action"].dtype.kind in "if":
        found = _in_channel(rows, "action", np.arange(math.prod(fields["action"].shape))) + found
    return found


def _in_channel(rows: Region, channel: str, columns: np.ndarray) -> list[Finding]:
    if not len(columns):
        return []
    shape = len(rows.positions), len(columns)
    counts, last = scanning.Streaks(shape, _PENALTY), np.zeros(shape)
    for steps, arrays in rows.blocks(channel):
        now = arrays[channel].reshape(len(steps), shape[0], -1)[..., columns]
        before, last = np.concatenate([last[None], now[:-1]]), now[-1]
        with np.errstate(all="ignore"):
            counts.add(steps, (now * before < 0) & (np.abs(now - before) >= _MIN_SWING[channel]))
    needed = math.log(len(rows.steps) * math.prod(shape) / _FALSE_ALARM_CHANCE) / _DECAY
    is_found = counts.best >= needed
    worst = scanning.worst(counts.best, is_found)
    if not worst:
        return []

    store, at = rows.store, worst[0]
    env, start, stop = int(rows.envs[at[0]]), int(counts.start[at]), int(counts.stop[at])
    length = stop - start + 1
    changes = (int(counts.best[at]) + _PENALTY * length) // (_PENALTY + 1)
    own_shape = store.layout.fields[channel].shape
    component = signals.component(
        channel, own_shape, int(columns[at[1]]), store.origin.component_names
    )
    name = channel if component is None else f"{channel}[{component}]"
    text = (
        f"In env {env}, {name} changes sign in {changes:,} of the {length:,} steps from step "
        f"{start:,} on."
    )
    num_envs = int(is_found.any(axis=1).sum())
    if is_found.sum() > 1:
        envs = counted(num_envs, "env")
        text += f" That happens in {envs}, and in {len(worst)} of {len(columns)} components."
    text += f" {_ADVICE[channel]}"
    values = {"sign_changes": changes, "steps": length, "envs": num_envs, "components": len(worst)}
    severity = scanning.severity_in(rows)
    return [Finding("chatter", severity, text, env, start, channel, component, values)]

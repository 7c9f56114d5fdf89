"""Finds the actuators and the joints that spend much of their time at a limit."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis.checks import scanning
from batchstudio.analysis.checks.registry import Finding, check, counted
from batchstudio.history import derived
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.derived import Reading
from batchstudio.history.region import Region
from batchstudio.history.schema import labels, signals, state

_SATURATED = 0.99
_NEAR_LIMIT = 0.01  # as a share of the joint's range
_MIN_SHARE = 0.25
_MIN_STEPS = 10
# If more components than this are found, one finding speaks for all of them.
_MAX_LISTED = 3
_NO_LIMITS = int(mujoco.mjtDisableBit.mjDSBL_LIMIT) | int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)


class _Words(NamedTuple):
    kind: str
    noun: str
    limit: str
    advice: str


_ACTUATORS = _Words(
    "saturation",
    "actuator",
    "its force limit",
    "Lower the action scale or the gains, penalise torque, or check the real motor's limit.",
)
_JOINTS = _Words(
    "joint_limit",
    "joint",
    "an end of its range",
    "Check the range, the default pose and the action scale, or penalise poses near the limit.",
)


@check(title="At a force limit", plot="saturation", overlay="joints", order=30, clips="newest")
def saturation(history: BaseHistory, env: int | None) -> list[Finding]:
    store = history.store
    channel = derived.find(store, "saturation")
    if not channel.shape[0] or len(store.steps) < _MIN_STEPS:
        return []
    rows, steps, notes = scanning.sample_for_forward_pass(Region.of(store, env))
    blocks = Reading(store, channel, steps, rows.positions).blocks()
    at_limit = ((some, values >= _SATURATED) for some, values in blocks)
    model = store.origin.models.nominal
    names = [labels.name_of(model, "actuator", each) for each in range(channel.shape[0])]
    return _findings(_ACTUATORS, rows, len(steps), at_limit, names, names) + notes


@check(title="At a joint limit", plot="qpos", overlay="joints", order=40)
def joint_limit(history: BaseHistory, env: int | None) -> list[Finding]:
    rows, origin = Region.of(history.store, env), history.store.origin
    models, model = origin.models, origin.models.nominal
    joints = np.flatnonzero(model.jnt_limited)
    if not len(joints) or model.opt.disableflags & _NO_LIMITS:
        return []
    addresses = model.jnt_qposadr[joints]
    is_ball = model.jnt_type[joints] == int(mujoco.mjtJoint.mjJNT_BALL)

    def at_limit(steps: np.ndarray, arrays: dict[str, np.ndarray]) -> np.ndarray:
        ranges = np.broadcast_to(model.jnt_range, (len(steps), 1, model.njnt, 2))
        if "jnt_range" in models.fields:
            ranges = np.stack([models.fields_of(rows.envs, step)["jnt_range"] for step in steps])
        low, high = np.moveaxis(ranges[:, :, joints], -1, 0)
        values = arrays["qpos"][..., addresses]
        # A ball joint is limited by its angle, which the first number of its quaternion gives.
        values = np.where(is_ball, 2 * np.arccos(np.minimum(np.abs(values), 1)), values)
        margin = _NEAR_LIMIT * (high - low)
        is_near = (values >= high - margin) | ((values <= low + margin) & ~is_ball)
        return is_near & (arrays["health"] & state.DIVERGED == 0)[..., None]

    blocks = ((steps, at_limit(steps, arrays)) for steps, arrays in rows.blocks("qpos", "health"))
    names = [labels.name_of(model, "joint", joint) for joint in joints.tolist()]
    components = [
        signals.component("qpos", (model.nq,), at, origin.component_names) for at in addresses
    ]
    return _findings(_JOINTS, rows, len(rows.steps), blocks, names, components)


def _findings(
    words: _Words,
    rows: Region,
    num_steps: int,
    at_limit: Iterable[tuple[np.ndarray, np.ndarray]],
    names: list[str],
    components: Sequence[str | int | None],
) -> list[Finding]:
    counts = scanning.Streaks((len(rows.positions), len(names)))
    for steps, holds in at_limit:
        counts.add(steps, holds)
    shares = counts.total / num_steps
    is_found = (shares >= _MIN_SHARE) & (counts.total >= _MIN_STEPS)
    worst = scanning.worst(shares, is_found)
    found = []
    for column, index in worst if len(worst) <= _MAX_LISTED else worst[:1]:
        env, step = int(rows.envs[column]), int(counts.start[column, index])
        text = (
            f"The {words.noun} {names[index]} of env {env} is at {words.limit} in "
            f"{shares[column, index]:.0%} of the steps."
        )
        if others := int(is_found[:, index].sum()) - 1:
            text += f" In {counted(others, 'other env')} it is there in {_MIN_SHARE:.0%} or more."
        values = {"share": shares[column, index], "other_envs": others}
        if len(worst) > _MAX_LISTED:
            mean = shares[is_found].mean()
            values |= {f"{words.noun}s": len(worst), "mean_share": mean}
            text += (
                f" In all, {len(worst)} of {len(names)} {words.noun}s are affected, in "
                f"{mean:.0%} of the steps on average."
            )
        text += f" {words.advice}"
        severity, component = scanning.severity_in(rows), components[index]
        found.append(Finding(words.kind, severity, text, env, step, None, component, values))
    return found

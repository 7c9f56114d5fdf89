"""Finds ranges and default poses that do not fit each other, and joints pinned on a stop."""

from collections.abc import Iterator

import numpy as np

from batchstudio.analysis import numerics, skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.command import POOR_BEHAVIOUR
from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING, Finding, check
from batchstudio.analysis.measures import policy, reading
from batchstudio.analysis.measures.drives import MIN_ROWS, Drives, drives_of
from batchstudio.analysis.numerics import share
from batchstudio.analysis.wording import counted
from batchstudio.history.base_history import BaseHistory

# These two are shares of the joint's range.
_NEAR, _BEYOND = 0.01, 0.05
# A whole turn that is read as degrees comes to 0.11 rad.
_NARROW = 0.12
_PINNED = 0.6
_OF_A_WRONG_RANGE = "joint_limit/pinned", "saturation/stuck", *POOR_BEHAVIOUR


@check(title="Outside the range", plot="qpos", overlay="joints", order=23, clips="some")
def joint_range(history: BaseHistory) -> Iterator[Finding]:
    drives = drives_of(history)
    if drives is not None:
        with np.errstate(all="ignore"):
            finding = _narrow_range(history, drives) or _default_pose(history, drives)
        yield from filter(None, [finding])


def _narrow_range(history: BaseHistory, drives: Drives) -> Finding | None:
    envs = history.store.typical
    (low, high), target = drives.joint_range[:, envs], drives.target[:, envs]
    width = drives.usual_width
    is_far = (target < 2 * low - high) | (target > 2 * high - low)
    found = drives.is_hinge & (width < _NARROW)
    # A joint or two may be locked on purpose, but a whole robot is not.
    if not (found.sum() > 1 and found[np.isfinite(width) & drives.is_hinge].all()):
        found &= share(is_far, np.isfinite(target), (0, 1)) > 0.5
    if not found.any():
        return None
    drive = int(found.argmax())
    text = (
        f"The range of {drives.named(found, -width)} leaves almost no room to move: that of "
        f"{drives.names[drive]} is {np.degrees(width[drive]):.2g} degrees wide. MJCF reads angles "
        'as degrees, so if the ranges are in radians, add <compiler angle="radian"/>.'
    )
    return Finding(
        "joint_limit",
        WARNING,
        text,
        *_place(history, drives, envs[0], -1, drive),
        {"range": width[drive], "joints": found.sum()},
        topic="narrow_range",
        evidence=[evidence.position(history, drives, -1, envs[0], drive)],
        explains=(*_OF_A_WRONG_RANGE, "saturation/action_scale"),
    )


def _default_pose(history: BaseHistory, drives: Drives) -> Finding | None:
    """Finds joints whose target is outside their range when the action is 0."""
    envs = history.store.typical
    low, high = np.median(drives.joint_range[:, envs], axis=1)
    target = drives.target[:, envs][drives.is_sound[:, envs, 0]]
    if len(target) < MIN_ROWS:
        return None
    # Where nothing moves a target, it is its own default.
    first, middle, last = np.percentile(target, [5, 50, 95], axis=0)
    is_fixed = last - first < _BEYOND * (high - low)
    default = np.where(drives.is_absolute, drives.offset, np.where(is_fixed, middle, np.nan))
    beyond = np.maximum(low - default, default - high) / (high - low)
    # A policy that has learnt to make up for it does not suffer from it, nor does a gripper.
    found = drives.is_servo & (beyond > _BEYOND) & ((middle <= low) | (middle >= high))
    found &= ~drives.is_finger | (drives.is_hinge & drives.is_absolute)
    if not found.any():
        return None
    drive = int(np.argmax(np.where(found, beyond, 0)))
    text = (
        f"The default pose is outside the range of {drives.named(found, beyond)}. The target of "
        f"{drives.names[drive]} is {default[drive]:.3g} {drives.unit(drive)} with no action, and "
        f"its range is {low[drive]:.3g} to {high[drive]:.3g}, so it is driven into its stop. "
        "Check the default pose's signs, its units and the order of its joints, and the range."
    )
    return Finding(
        "joint_limit",
        FAULT if beyond[drive] > 4 * _BEYOND else WARNING,
        text,
        *_place(history, drives, envs[0], -1, drive),
        {"default": default[drive], "low": low[drive], "high": high[drive], "joints": found.sum()},
        topic="default_pose",
        evidence=[evidence.position(history, drives, -1, envs[0], drive)],
        explains=_OF_A_WRONG_RANGE,
    )


@check(title="At a joint limit", overlay="joints", order=64, clips="some", may_be_outgrown=True)
def joint_limit(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Finds driven hinges that rest on one of their stops. A cart may rest at its rail's end."""
    drives = drives_of(history)
    if drives is None:
        return
    low, high = drives.joint_range
    margin = _NEAR * np.where(np.isfinite(high - low), high - low, 0)
    counts = drives.is_sound & drives.is_upright & drives.is_hinge & ~drives.is_finger
    at_stop = counts & [drives.position <= low + margin, drives.position >= high - margin]
    shares = at_stop.mean(axis=1)
    found = (shares >= _PINNED) & (at_stop.sum(axis=1) >= MIN_ROWS)
    found &= reading.is_asked(history, env)[:, None]
    has_learnt = found.any() and policy.has_learnt(history)
    found &= ~drives.is_floating | has_learnt
    if not found.any():
        return
    # What an arm does in a few envs may be the task. A leg on its stop in most envs is the gait.
    usual = np.median(shares[:, history.store.typical], axis=1)
    is_habit = (usual >= _PINNED) & _are_legs(drives) & has_learnt
    scores = found * (shares + is_habit[:, None])
    side, column, drive = numerics.highest(scores)
    lengths = numerics.run_lengths(at_stop[side, :, column, drive])
    row = int(lengths.argmax() + 1 - lengths.max())
    others = int(found[side, :, drive].sum()) - 1
    text = (
        f"The joint {drives.names[drive]} of env {history.store.env_ids[column]} rests on its "
        f"{'upper' if side else 'lower'} stop, at {drives.joint_range[side, column, drive]:.3g} "
        f"rad, in {shares[side, column, drive]:.0%} of the steps."
    )
    if found.sum() > 1:
        text += (
            f" That happens in {counted(found.any(axis=(0, 2)).sum(), 'env')}, to "
            f"{drives.named(found.any(axis=(0, 1)), scores.sum(axis=(0, 1)))}."
        )
    text += (
        " The stop then carries the load, which wears a real joint. Penalise poses near the "
        "limit, or check the range."
    )
    yield Finding(
        "joint_limit",
        WARNING if is_habit[side, drive] else NOTE,
        text,
        *_place(history, drives, column, row, drive),
        {"share": shares[side, column, drive], "other_envs": others},
        topic="pinned",
        evidence=[evidence.position(history, drives, row, column, drive)],
    )


def _are_legs(drives: Drives) -> np.ndarray:
    """Returns `[n]`, whether each joint leads to one of the lowest bodies of a free robot."""
    model = drives.model
    data = skeleton.posed(model, drives.joints, np.median(drives.position, axis=(0, 1)))
    bodies = model.jnt_bodyid[drives.joints]
    below = skeleton.lineage(model)[bodies][:, model.geom_bodyid]
    depth = data.xpos[model.body_rootid[bodies], 2:] - data.geom_xpos[:, 2]
    reach = np.where(below, depth, 0).max(axis=1, initial=0)
    return drives.is_floating & (reach > 0.7 * reach.max())


def _place(
    history: BaseHistory, drives: Drives, column: int, row: int, drive: int
) -> tuple[int, int, str, str | int | None]:
    name = reading.component(history, "qpos", drives.model.jnt_qposadr[drives.joints[drive]])
    return *reading.place(history, row, column), "qpos", name

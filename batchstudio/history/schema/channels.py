"""The channels' names and meanings: the fixed ones, a user's own, and why episodes end."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from batchstudio import errors
from batchstudio.history.schema import state
from batchstudio.history.schema.arrays import ArrayT, cast, namespace, reshaped

ALWAYS = (*state.PARTS, "done", "truncated", "episode_step", "health")
"""The channels that every history has."""

SCALARS = ("reward", "episode_reward", "done", "truncated", "episode_step")
"""The channels that must have one number for each env and step, if they are given."""

TERMINATIONS = "termination/"
"""The start of the names of boolean channels that say why an episode has ended."""

PUSH = "qvel_push"
"""The velocity that a task has added after a step's physics. The row's `qvel` includes it."""

QVEL_BEFORE = "qvel_before"
"""A deployment's `qvel` before the last physics step, which its stale sensors show."""
JOINT_TARGET, JOINT_TORQUE = "joint_target", "joint_torque"
"""A robot's log has these for each hinge and slide, with NaN for one that has no column."""
LOGGED, UNLOGGED_JOINTS = "logged", "unlogged_joints"
"""The tags of a robot's log: the quantities that it has, and the joints that it lacks."""
COLUMNS = "columns"
"""The tag that says how a log's columns were read, as a text for each heading."""
CTRL_SUBSTEPS = "ctrl_substeps"
"""`[substeps, nu]`, the `ctrl` of each physics step that led to the row. `ctrl` is the last."""

STATE_WAS_SET = "state_was_set"
"""Whether a reset, a command or other code has set `qpos` or `qvel` since the row before."""

RESET_QPOS, RESET_QVEL = "reset_qpos", "reset_qvel"
AFTER_RESET = {RESET_QPOS: "qpos", RESET_QVEL: "qvel"}
"""The channels of the state right after the reset that began the row's episode, and their parts.

A trainer gives the state from which each step began. The recorder keeps that of an episode's first
step in all of the episode's rows, so it is known even when the ring has lost that step.
"""

REWARD_TERMS = "metrics/reward/"
"""The start of the names of the reward's terms."""

ENCODER_BIAS = "encoder_bias/"
"""The start of the names of what a robot's encoders add to the positions of its joints."""

OFFERED = "offered "
"""The start of the names under which a trainer gives the probe the task's observations."""

COMMAND_GOAL = "command_goal"
"""A position in the world that the task asks for."""

COMMAND_QPOS = "command_qpos"
"""The pose that the task asks for, as in a reference motion."""

ORIGINAL_QPOS = "original_qpos"
"""In a recording of a branch, the pose that the env which it was started from had then."""

GHOST, DIFFERENCE = "ghost/", "difference/"
"""While two histories are compared, the start of the second's channels, and of their changes."""

DERIVED = ("sensordata", "actuator_force", "saturation", "xpos", "penetration")
"""The channels, beside `contact(...)`, that are computed from the rows when they are asked for."""

# The names that a user's own channel cannot have, because batchstudio computes those channels.
# A rollout may bring all but `health`. A task's other channels are refused as duplicates.
RESERVED_IN_ROLLOUT = ("health",)
RESERVED_IN_PROBE = ("health", "episode_reward", "incident", *state.PARTS)
RESERVED_IN_TASK = ("health", "episode_reward", "reward", "tree_asleep")

OTHER_NAMES = {
    "done": ("done", "dones", "terminated", "terminateds", "terminal", "terminals"),
    "truncated": ("truncated", "truncateds", "truncation", "truncations", "time_outs", "timeouts"),
    "reward": ("reward", "rewards", "rew"),
    "action": ("action", "actions"),
    "obs": ("obs", "observation", "observations"),
}
"""What other tools call our channels, in lower case. Where several are given, the first counts."""

OUT_OF_STEPS, DIVERGED, BY_THE_TASK = "out of steps", "diverged", "ended by the task"
_SUCCESS_WORDS = ("success", "succeeded", "successful", "solved")
# As in `not_solved` and `steps_since_last_success`.
_OTHER_MEANINGS = frozenset({"no", "not", "since"})

MAX_CHANNELS = 4096
MAX_NAME_LENGTH = 1024
MAX_ROW_BYTES = 64 << 20
"""The most that all the channels of one env may take at one step."""

_T = TypeVar("_T")


def under_our_names(given: Mapping[str, _T], leading: tuple[int, ...]) -> dict[str, _T]:
    """Returns the channels that are given only under another tool's name, such as `terminated`.

    `leading` is the shape of the batch axes. A scalar is taken only if it has one number there.
    """
    groups = {name.removeprefix(OFFERED).partition("/")[0] for name in given}
    found = {}
    for ours, theirs in OTHER_NAMES.items():
        alike = sorted(each for each in groups if each.lower() in theirs)
        if ours in groups or not alike:
            continue
        group = min(alike, key=lambda each: theirs.index(each.lower()))
        for name, value in given.items():
            is_scalar = name == group and getattr(value, "shape", ()) in (leading, (*leading, 1))
            if name.partition("/")[0] == group and (is_scalar or ours not in SCALARS):
                found[ours + name.removeprefix(group)] = value
    return found


def is_command(name: str) -> bool:
    """Returns whether a channel is the task's command, or one of several by name."""
    return name == "command" or name.startswith("commands/")


def is_derived(name: object) -> bool:
    return isinstance(name, str) and (name in DERIVED or bool(re.match(r"\s*contact\s*\(", name)))


def check_free(names: Iterable[str], reserved: Collection[str]) -> None:
    """Raises `Error` if one of the user's names is reserved."""
    for name in names:
        if name in reserved:
            raise _taken(name)


def of_state(task_state: object) -> dict[str, Any]:
    """Returns the channels of a Playground `State`, beside those of its `data`."""
    info = getattr(task_state, "info", {})
    offered = {
        "reward": getattr(task_state, "reward", None),
        "done": getattr(task_state, "done", None),
        "truncated": info.get("truncation"),
        "command": info.get("command"),
        "metrics": getattr(task_state, "metrics", None),
    }
    found: dict[str, Any] = {}
    for name, value in offered.items():
        add(found, name, value)
    return {name: value for name, value in found.items() if value is not None}


def add(channels: dict[str, Any], name: str, value: Any) -> None:
    """Adds a channel. A dict adds one channel for each entry, named `name/key`."""
    if isinstance(value, Mapping):
        for key, entry in value.items():
            add(channels, f"{name}/{key}", entry)
    elif not name:
        raise errors.Error("A channel's name cannot be empty.")
    elif len(name) > MAX_NAME_LENGTH:
        raise errors.Error(
            f"The channel name that begins {name[:40]!r} has over {MAX_NAME_LENGTH:,} letters. "
            "Give it a shorter one."
        )
    elif name in channels:
        raise _taken(name)
    else:
        check_count(len(channels) + 1)
        channels[name] = value


def check_count(count: int) -> None:
    """Raises `Error` if a row may not have so many channels."""
    if count > MAX_CHANNELS:
        raise errors.Error(
            f"There are more than {MAX_CHANNELS:,} channels, which is the limit. Stack those that "
            "belong together into one array."
        )


def reason(row: Mapping[str, np.ndarray]) -> str:
    """Returns the names of the task's terminations that are set in one env's row, or ""."""
    names = [name for name in row if name.startswith(TERMINATIONS) and row[name].any()]
    return ", ".join(name.removeprefix(TERMINATIONS) for name in names)


def ctrl_by_substep(rows: np.ndarray, substeps: int) -> np.ndarray:
    """Returns the `ctrl` of some rows' physics steps, as `[rows, substeps, nu]`."""
    ctrl = rows["ctrl"][:, None]
    if CTRL_SUBSTEPS in (rows.dtype.names or ()):
        ctrl = rows[CTRL_SUBSTEPS]
        if ctrl.ndim != 3 or ctrl.shape[2:] != rows["ctrl"].shape[1:] or not ctrl.shape[1]:
            raise errors.Error(
                f"{CTRL_SUBSTEPS} has the shape {ctrl.shape[1:]} in a row. It must have one ctrl "
                f"for each physics step, as ({substeps}, {rows['ctrl'].shape[1]})."
            )
    # With another timestep, each value lasts as long as it did.
    return ctrl[:, np.arange(substeps) * ctrl.shape[1] // substeps]


def ending_channels(names: Iterable[str]) -> list[str]:
    """Returns those of a history's channels that `endings_by_reason` reads."""
    named = [name for name in names if name.startswith(TERMINATIONS)]
    return ["done", "truncated", "health", *named]


def endings_by_reason(arrays: Mapping[str, ArrayT]) -> dict[tuple[str, str], ArrayT]:
    """Returns the rows that end an episode, as `[steps, envs]` for each reason and its channel."""
    done = unexplained = cast(arrays["done"], "bool")
    xp = namespace(done)
    found = {}
    for name, values in arrays.items():
        if name.startswith(TERMINATIONS):
            is_set = done & xp.any(reshaped(cast(values, "bool"), (*done.shape, -1)), axis=2)
            found[name.removeprefix(TERMINATIONS), name] = is_set
            unexplained = unexplained & ~is_set
    out_of_steps = unexplained & cast(arrays["truncated"], "bool")
    diverged = unexplained & ~out_of_steps & (arrays["health"] & state.DIVERGED != 0)
    return found | {
        (OUT_OF_STEPS, "truncated"): out_of_steps,
        (DIVERGED, "done"): diverged,
        (BY_THE_TASK, "done"): unexplained & ~out_of_steps & ~diverged,
    }


def success_flags(record: np.dtype) -> list[str]:
    """Returns a row's scalars with a name such as `is_success` or `metrics/lift_success`."""
    others = REWARD_TERMS, GHOST, DIFFERENCE
    scalars = (name for name in record.names or () if not record[name].shape)
    return [name for name in scalars if not name.startswith(others) and _means_success(name)]


def _taken(name: str) -> errors.Error:
    """Returns the error for a channel name that is already in use."""
    return errors.Error(f"The channel name {name!r} is taken. Give yours another.")


def _means_success(name: str) -> bool:
    words = name.lower().replace("/", "_").split("_")
    return words[-1] in _SUCCESS_WORDS and _OTHER_MEANINGS.isdisjoint(words)

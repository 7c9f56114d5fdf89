"""Finds the rows in which C MuJoCo has reset an env that diverged.

`mj_step` resets such an `MjData` by itself, and goes on stepping. No bad number reaches a row, but
the time goes back. It also does when a trainer resets an env and does not say so. The signs below
tell the two apart, and a reset that has none of them counts as the trainer's.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import mujoco

from batchstudio.history.schema.arrays import Array, cast, namespace
from batchstudio.history.schema.state import Health

WARNING = "warning"
"""The channel with the counters of MuJoCo's warnings, which settle the question if given."""

_KINDS: Any = mujoco.mjtWarning
_COUNTERS = [int(_KINDS.mjWARN_BADQPOS), int(_KINDS.mjWARN_BADQVEL), int(_KINDS.mjWARN_BADQACC)]
# No machine's joint is this fast, and one that diverges passes it a few physics steps before.
_WILD_SPEED = 1e4


class Clock(NamedTuple):
    """What a row needs to know about the one before it. Each is a float for each env.

    Attributes:
        time: Its time, or 0 if its episode has ended.
        stride: By how much its time advanced.
        speed: Its largest `qvel`, by size.
        ctrl: Its largest `ctrl`, by size.
        warnings: The sum of its counters of a bad state.
        longest: The latest time that any env has had so far.
    """

    time: Any
    stride: Any
    speed: Any
    ctrl: Any
    warnings: Any
    longest: Any

    def restarted(self, envs: Array) -> "Clock":
        return self._replace(time=namespace(envs).where(envs, 0, self.time))


class Detector:
    """Examines the rows of one model, in NumPy, PyTorch or JAX."""

    def __init__(self, qpos0: Array, timestep: float) -> None:
        self._qpos0, self._timestep = qpos0, timestep

    def health(self, given: Mapping[str, Any], done: Any, last: Clock) -> tuple[Any, Clock]:
        """Returns the bit of `health` of consecutive rows as `[steps, envs]`, and the next clock.

        The channels that were `given` are `[steps, envs, ...]` or `[steps * envs, ...]`.
        """
        xp, envs = namespace(done), last.time.shape[0]
        done = xp.reshape(done, (-1, envs))

        def by_row(values: Any) -> Any:
            return cast(xp.reshape(values, (*done.shape, -1)), "float32")

        def largest(name: str) -> Any:
            is_given = name in given and 0 not in given[name].shape
            return xp.max(xp.abs(by_row(given[name])), axis=2) if is_given else xp.zeros_like(time)

        def before(first: Any, values: Any) -> Any:
            return xp.concat([first[None], values[:-1]])

        time = by_row(given["time"])[..., 0]
        running = xp.where(done, 0, time)
        old_time = before(last.time, running)
        stride, speed, ctrl = time - old_time, largest("qvel"), largest("ctrl")
        warnings: Any = xp.zeros_like(time)
        # The state of an env that is not reset can be NaN, which must not reach the others.
        longest = xp.maximum(last.longest, xp.max(xp.where(xp.isfinite(time), time, 0)))
        went_back = (time > 0) & (time < old_time) & ~done
        if "episode_step" in given:
            went_back = went_back & (largest("episode_step") > 1)
        if _has_counters(given):
            counters = by_row(given[WARNING])
            warnings = xp.sum(xp.stack([counters[..., index] for index in _COUNTERS]), axis=0)
            # The reset clears the counters before it counts, so a second one leaves them at 1.
            is_reset = (warnings > before(last.warnings, warnings)) | (went_back & (warnings > 0))
        else:
            old_stride, slack = before(last.stride, stride), self._timestep / 2
            substeps = time / self._timestep
            is_whole = xp.abs(substeps - xp.round(substeps)) < 0.01
            is_stepped = is_whole & (time < old_stride + slack)
            # A trainer resets between two steps, and never in the middle of one.
            is_sure = (time < old_stride - slack) | (before(last.speed, speed) > _WILD_SPEED)
            # MuJoCo starts from rest in the model's own pose. So does `mj_resetData`, but a trainer
            # then sets `ctrl` again. Only a `ctrl` that has dropped to 0 tells the two apart.
            moved = xp.max(xp.abs(by_row(given["qpos"]) - self._qpos0), axis=2)
            reach = 2 * speed * time + 1e-6 if "qvel" in given else xp.inf
            is_at_rest = (ctrl == 0) & (before(last.ctrl, ctrl) > 0) & (moved <= reach)
            # No env outlives a time limit, and a trainer may reset its whole batch at once.
            is_alone = xp.sum(cast(went_back, "int32"), axis=1, keepdims=True) <= envs // 2
            is_early = ((old_time < longest - slack) & is_alone) | (envs == 1)
            is_reset = went_back & is_stepped & (is_sure | (is_at_rest & is_early))
        found = xp.where(is_reset, int(Health.RESET_BY_MUJOCO), 0)
        return found, Clock(running[-1], stride[-1], speed[-1], ctrl[-1], warnings[-1], longest)


def can_show(given: Mapping[str, Any]) -> bool:
    """Returns whether rows with these channels can show such a reset."""
    return "time" in given or _has_counters(given)


def _has_counters(given: Mapping[str, Any]) -> bool:
    """Returns whether some rows have each env's `MjData.warning.number`."""
    shape = getattr(given.get(WARNING), "shape", ())
    return len(shape) > 1 and shape[-1] == int(_KINDS.mjNWARNING)

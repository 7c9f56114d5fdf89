"""Reads the overflows of MuJoCo Warp from a trainer's data, without importing Warp."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import NamedTuple

import mujoco

from batchstudio.history.schema import warp_overflow
from batchstudio.history.schema.arrays import ArrayT, cast, namespace, reshaped

_FIELDS = ("overflow", "nefc", "nacon", "ncollision")
COUNTERS = tuple(f"Warp's {name}" for name in _FIELDS)
"""The names under which Warp's counters travel beside the channels. They are not recorded."""
OVERFLOW = COUNTERS[0]


def _backend_of(data: object) -> str:
    """Returns the name of the engine that a trainer's data comes from."""
    module = type(data).__module__
    if "mujoco_warp" in module:
        return "warp"
    if not module.startswith("mujoco.mjx"):
        return "mujoco"
    impl = getattr(getattr(data, "impl", None), "value", "jax")
    return "warp" if impl == "warp" else "mjx"


def extra_arrays(model: mujoco.MjModel, data: object) -> dict[str, object]:
    """Returns the `COUNTERS` of Warp's data, and `tree_asleep` if the model can sleep."""
    if Overflows.of(data) is None:
        return {}
    own = warp_overflow.own_fields(data)
    found = {name: getattr(own, field) for name, field in zip(COUNTERS, _FIELDS, strict=True)}
    sleep = int(getattr(mujoco.mjtEnableBit, "mjENBL_SLEEP", 0))
    return found | ({"tree_asleep": own.tree_asleep} if model.opt.enableflags & sleep else {})


@dataclasses.dataclass(frozen=True)
class Overflows:
    """The sizes of Warp's buffers, and the members of its `OverflowType`."""

    njmax: int
    naconmax: int
    bits: Mapping[str, int]

    @classmethod
    def of(cls, data: object) -> "Overflows | None":
        """Returns None for another engine's data, or for a MuJoCo Warp with no `overflow`."""
        own = warp_overflow.own_fields(data)
        if _backend_of(data) != "warp" or not hasattr(own, "overflow"):
            return None
        if own is data:
            types = sys.modules[type(data).__module__]
        else:
            types = sys.modules["mujoco.mjx.warp"].mjwp_types
        return cls(int(own.njmax), int(own.naconmax), types.OverflowType.__members__)

    def health(self, arrays: Mapping[str, ArrayT], before: ArrayT) -> tuple[ArrayT, ArrayT]:
        """Returns each env's bits of `health`, and its overflow bits, given those of a step ago."""
        xp = namespace(before)
        overflow, nefc, nacon, ncollision = (arrays[name] for name in COUNTERS)
        overflow = cast(reshaped(overflow, tuple(before.shape)), "int32")
        rows_over = reshaped(nefc, tuple(before.shape)) > self.njmax
        contacts_over = xp.reshape(xp.maximum(nacon, ncollision), (-1,)) > self.naconmax
        new = warp_overflow.of_last_step(overflow, before, rows_over, contacts_over, self.bits)
        return warp_overflow.health(new, self.bits), overflow


class Engine(NamedTuple):
    """What a probe needs to know about the engine that a trainer's data comes from."""

    backend: str
    overflows: Overflows | None

    @classmethod
    def of(cls, data: object) -> "Engine":
        return cls(_backend_of(data), Overflows.of(data))

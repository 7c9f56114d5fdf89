"""The signals of a row that must be finite, and which of them has gone bad first."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from batchstudio.history.schema import state
from batchstudio.history.schema.arrays import Array, ArrayT, dtype_name, is_empty, namespace
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.history.schema.labels import Namer
from batchstudio.history.schema.state import Health

_T = TypeVar("_T")

OBS = "obs"
STATE = "state"
ORDER = ("action", STATE, "sensordata", OBS, "reward")
"""The kinds of signal, in the order in which a step computes them."""

# An input that is not finite spoils the rest of the state, so the inputs are looked at first.
_STATE_ORDER = tuple(dict.fromkeys((*state.INPUTS, "act", "qpos", "qvel", *state.PARTS)))


class BadValue(NamedTuple):
    """A number that is not finite, or a number of the state that is beyond MuJoCo's limit.

    Attributes:
        kind: One of `ORDER`.
        channel: Its channel, or None for an observation that was checked but not recorded.
        component: Its name in that channel, or else its index. It is None in a scalar.
        is_reset: Whether C MuJoCo has replaced the number. This is then the time that shows it.
    """

    kind: str
    channel: str | None
    component: str | int | None
    value: float
    is_reset: bool = False

    @property
    def name(self) -> str:
        if self.channel is None:
            return "an observation that is not recorded"
        return self.channel if self.component is None else f"{self.channel}[{self.component}]"

    @property
    def value_text(self) -> str:
        if self.channel is None:
            return "not finite"
        return "NaN" if math.isnan(self.value) else f"{self.value:.3g}"

    def __str__(self) -> str:
        if self.is_reset:
            return "it diverged, and C MuJoCo has reset it"
        return f"{self.name} is {self.value_text}"


def kind_of(channel: str) -> str | None:
    """Returns the kind of signal that a channel outside the state is, or None if it is none."""
    # A trainer may hide a term's NaN in the total.
    if channel == "reward" or channel.startswith(REWARD_TERMS):
        return "reward"
    group = channel.partition("/")[0]
    return group if group in ("action", "sensordata", OBS) else None


def among(channels: Mapping[str, _T]) -> list[_T]:
    return [value for name, value in channels.items() if kind_of(name)]


def unreplaced(observations: Mapping[str, _T], own: Collection[str]) -> dict[str, _T]:
    """Returns the task's observations whose place none of the user's own channels has taken."""
    return {} if OBS in own else {n: value for n, value in observations.items() if n not in own}


def health(signals: Iterable[ArrayT], leading: int = 0) -> ArrayT | int:
    """Returns the bit of `health` for some signals, which have `leading` batch axes in front."""
    floats = [each for each in signals if "float" in dtype_name(each) and not is_empty(each)]
    if not floats:
        return 0
    xp = namespace(floats[0])
    flat = xp.concat([xp.reshape(each, (*each.shape[:leading], -1)) for each in floats], axis=-1)
    bits = xp.where(xp.all(xp.isfinite(flat), axis=-1), 0, int(Health.SIGNAL_NOT_FINITE))
    return xp.astype(bits, xp.uint8)


def first_bad(
    row: Mapping[str, np.ndarray] | np.void, namer: Namer | None = None
) -> BadValue | None:
    """Returns the bad number that one env's step computed first, or None if there is none."""
    present = (row.dtype.names or ()) if isinstance(row, np.void) else row
    for kind, name in _in_order(present):
        if found := _bad_in(name, row[name], namer, kind):
            return found
    if int(row["health"]) & Health.RESET_BY_MUJOCO:
        return BadValue(STATE, "time", None, float(row["time"]), is_reset=True)
    is_unseen = int(row["health"]) & Health.SIGNAL_NOT_FINITE
    return BadValue(OBS, None, None, math.nan) if is_unseen else None


def first_bad_kinds(rows: np.ndarray) -> np.ndarray:
    """Returns for each of some bad rows the place in `ORDER` of the signal that went bad first."""
    is_unseen = rows["health"] & state.BAD_NUMBER == int(Health.SIGNAL_NOT_FINITE)
    found = np.where(is_unseen, ORDER.index(OBS), ORDER.index(STATE))
    for kind, name in reversed(_in_order(rows.dtype.names or ())):
        if rows[name].size:
            found[_is_bad(rows[name], kind).reshape(len(rows), -1).any(axis=1)] = ORDER.index(kind)
    return found


def is_contained(health: np.ndarray, done: np.ndarray) -> np.ndarray:
    """Returns whether bad rows' envs were reset before any bad number could reach a learner."""
    was_reset = done | (health & int(Health.RESET_BY_MUJOCO) != 0)
    return was_reset & (health & int(Health.SIGNAL_NOT_FINITE) == 0)


def origins(health: np.ndarray, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds the bad numbers that do not follow from the row before, in `[steps, envs]` rows.

    Returns:
        For each step but the first, which envs have one, and which had nothing to pass on to it.
    """
    bits = health & state.BAD_NUMBER
    was_clear = ((bits == 0) | is_contained(bits, done))[:-1]
    # An env that is done in every row, and bad in the same way, has stayed bad.
    return was_clear & (bits[1:] & ~bits[:-1] != 0), was_clear


def _in_order(channels: Collection[str]) -> list[tuple[str, str]]:
    """Returns the kind and the name of each signal, in the order in which a step computes them."""
    # The total comes before its terms.
    channels = sorted(channels, key=lambda name: name != "reward")
    return [
        (kind, name)
        for kind in ORDER
        for name in (_STATE_ORDER if kind == STATE else [n for n in channels if kind_of(n) == kind])
    ]


def _is_bad(values: np.ndarray, kind: str) -> np.ndarray:
    return ~(np.abs(values) <= state.LIMIT) if kind == STATE else ~np.isfinite(values)


def _bad_in(channel: str, values: Array, namer: Namer | None, kind: str) -> BadValue | None:
    """Returns the first bad number in one env's channel, if there is one."""
    flat = np.ravel(np.asarray(values))
    is_bad = _is_bad(flat, kind)
    if not is_bad.any():
        return None
    index = int(is_bad.argmax())
    return BadValue(
        kind, channel, component(channel, values.shape, index, namer), float(flat[index])
    )


def component(
    channel: str, shape: tuple[int, ...], index: int, namer: Namer | None
) -> str | int | None:
    """Returns the name of one number of a channel, or else its index. A scalar gives None."""
    if not shape:
        return None
    name = namer(channel, shape)[index] if namer else str(index)
    return index if name == str(index) else name

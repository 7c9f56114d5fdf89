"""Finds what each number of an observation holds, and names it after that."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from batchstudio.analysis.meaning import quantities
from batchstudio.analysis.meaning.excerpt import Excerpt
from batchstudio.analysis.meaning.matching import Match, Matcher
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import signals
from batchstudio.history.store import Store

_USUAL_LAGS, _MAX_LAG = 5, 24
_MAX_NUMBERS = 2048


@dataclasses.dataclass(frozen=True)
class ObservationMeaning:
    """What one number of an observation holds: `offset + scale * quantity`, plus noise.

    Attributes:
        index: Its position in the flattened channel.
        part: Which number of its term's quantity it holds: a joint's name, or an axis.
        scale: The factor on the quantity, which is in MuJoCo's units.
        offset: What is added to that, as the mean over the envs.
        noise: The standard deviation of the rest, in the observation's units.
        clip: Its lowest and highest value, if it was seen to be clipped at one of them.
    """

    index: int
    part: str
    scale: float
    offset: float
    noise: float
    clip: tuple[float, float] | None


@dataclasses.dataclass(frozen=True)
class ObservationTerm:
    """Neighbouring numbers of an observation that hold one quantity at one lag.

    Attributes:
        channel: Their channel.
        name: The quantity's name. An older copy adds its lag, and a further copy its number.
        quantity: What they hold, such as `joint_pos`, `base_ang_vel` or a sensor's name.
        site: The site at which the base's velocity is taken, or None for its origin.
        lag: The steps by which it is older than its row. A stale sensor adds one physics step, as
            a fraction. It is -1 for a command that is observed before it is recorded.
        components: Its numbers, in the order of the channel.
    """

    channel: str
    name: str
    quantity: str
    site: str | None
    lag: float
    components: tuple[ObservationMeaning, ...]


def of(history: BaseHistory) -> tuple[ObservationTerm, ...]:
    """Returns the terms that were found in all channels of observations. The rest is unknown."""
    channels = channels_of(history.store)
    return of_excerpt(Excerpt(history.store), channels) if channels and history.steps else ()


def channels_of(store: Store, among: Iterable[str] | None = None) -> list[str]:
    """Returns the observations, or those of some channels, that are small enough to be fitted."""
    fields, found, room = store.layout.fields, [], _MAX_NUMBERS
    if among is None:
        among = (name for name in fields if signals.kind_of(name) == signals.OBS)
    for name in among:
        size = math.prod(fields[name].shape)
        if 0 < size <= room and len(fields[name].shape) < 3:
            found.append(name)
            room -= size
    return found


def policy_channels(store: Store) -> list[str]:
    """Returns the channels that the policy reads. If that is not known, it goes by their names."""
    fields = store.layout.fields
    if told := store.origin.setup.policy_obs:
        return [name for name in fields if any(f"{name}/".startswith(f"{t}/") for t in told)]
    every = [name for name in fields if signals.kind_of(name) == signals.OBS]
    named = [name for name in every if re.match(r"obs/(actor|policy)(/|$)", name)]
    return named or [n for n in every if not re.search(r"critic|priv|teacher|value", n.lower())]


def in_reading_order(store: Store) -> list[str]:
    """Returns the policy's channels in the order in which it joins them, where that is known."""
    told = store.origin.setup.policy_obs
    return sorted(
        policy_channels(store),
        key=lambda name: [f"{name}/".startswith(f"{each}/") for each in told],
        reverse=True,
    )


def is_group(channel: str) -> bool:
    """Returns whether a channel's name, such as `obs/actor`, says nothing of what is in it."""
    leaf = channel.rpartition("/")[2].lower()
    return bool(re.search(r"obs|state|actor|policy|proprio|student|hist", leaf))


def names(store: Store) -> dict[str, list[str]]:
    """Returns names for the observations that the task has not named. Unknown ones keep indices."""
    fields = store.layout.fields
    given = {
        name: store.origin.given_names(name, fields[name].shape) for name in channels_of(store)
    }
    found = {name: own for name, own in given.items() if all(map(str.isdecimal, own))}
    for term in of_excerpt(Excerpt(store), list(found)) if found else ():
        for each in term.components:
            found[term.channel][each.index] = f"{term.name}.{each.part}" if each.part else term.name
    return found


def of_excerpt(rows: Excerpt, channels: Sequence[str]) -> tuple[ObservationTerm, ...]:
    """Returns the terms in some channels."""
    arrays = [rows[name] for name in channels]
    observed = np.dstack(arrays)
    with np.errstate(all="ignore"):
        held, reach = quantities.of_rows(rows), rows.reach(_USUAL_LAGS)
        terms = Matcher(rows, observed, held, reach).terms() if held else []
        lags = {match.lag for term in terms for match in term.values()}
        # A stack of past frames is looked for only where some of it has shown.
        if len(_unknown(observed, terms)) and len(lags) > 2 and max(lags) == reach:
            reach = min(rows.reach(_MAX_LAG), observed.shape[2] * reach // sum(map(len, terms)) + 3)
            terms = Matcher(rows, observed, held, reach).terms()
        if len(_unknown(observed, terms)) and (sensors := quantities.of_sensors(rows)):
            terms = Matcher(rows, observed, held + sensors, reach).terms()
    found, first = [], 0
    for channel, values in zip(channels, arrays, strict=True):
        places = range(first, first := first + values.shape[2])
        own = [{at - places.start: term[at] for at in term if at in places} for term in terms]
        found += _named(channel, [term for term in own if term])
    return tuple(found)


def _unknown(observed: np.ndarray, terms: list[dict[int, Match]]) -> np.ndarray:
    """Returns the places of the numbers that change within an env, and have no match."""
    changes = np.asarray((np.abs(np.diff(observed, axis=0)) > 0).any(axis=(0, 1)))
    changes[[place for term in terms for place in term]] = False
    return np.flatnonzero(changes)


def _named(channel: str, terms: list[dict[int, Match]]) -> list[ObservationTerm]:
    """Gives terms names with which no two numbers of the channel have the same."""

    def keys(term: dict[int, Match]) -> list[tuple[str, str]]:
        return [(each.quantity.name, each.quantity.parts[each.part]) for each in term.values()]

    newest: dict[tuple[str, str], int] = {}
    for term in terms:
        for key, match in zip(keys(term), term.values(), strict=True):
            newest[key] = min(newest.get(key, match.lag), match.lag)
    found, copies = [], collections.Counter[tuple[str, str]]()
    for term in terms:
        quantity, _, lag, *_ = next(iter(term.values()))
        is_older = any(lag > newest[key] for key in keys(term))
        name = f"{quantity.name}_lag{lag}" if is_older else quantity.name
        copy = 1 + max(copies[name, part] for _, part in keys(term))
        for _, part in keys(term):
            copies[name, part] = copy
        components = tuple(
            ObservationMeaning(index, quantity.parts[each.part], *each[3:])
            for index, each in term.items()
        )
        name = name if copy == 1 else f"{name}_{copy}"
        lag += quantity.lag
        found.append(ObservationTerm(channel, name, quantity.name, quantity.site, lag, components))
    return found

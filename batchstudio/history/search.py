"""Reads and searches a store by any channel, recorded or derived, for `History` and the window."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from batchstudio import errors
from batchstudio.history import conditions, derived, measures, region
from batchstudio.history.measures import Measure
from batchstudio.history.schema import channels, signals, state
from batchstudio.history.store import Query, Store


def measure_of(store: Store, channel: str, component: measures.Component) -> Measure:
    """Checks a channel and a component that a user gave, and returns their measure."""
    layout = derived.layout_with(store, channel)
    return measures.named(layout, store.origin.component_names, channel, component)


def condition_of(store: Store, text: str, *, with_derived: bool) -> conditions.Condition:
    """Parses a condition on the store's rows."""
    find = functools.partial(derived.layout_with, store) if with_derived else None
    return conditions.parse(text, store.layout, store.origin.component_names, find)


def inferred_names_in(store: Store, text: object) -> dict[str, list[str]]:
    """Returns the names that a condition needs and a trainer lacks, by their channels."""
    found: dict[str, list[str]] = {}

    def namer(channel: str, shape: tuple[int, ...]) -> list[str]:
        names = store.origin.component_names(channel, shape)
        if names != store.origin.given_names(channel, shape):
            found[channel] = names
        return names

    # The trainer reports what is wrong with the condition.
    with contextlib.suppress(errors.Error):
        conditions.parse(text if isinstance(text, str) else "", store.layout, namer)
    return found


def first_to_meet(
    store: Store, condition: str, steps: range, positions: np.ndarray | None
) -> tuple[int, list[int]] | None:
    """Returns the first step at which some envs begin to meet a condition, and their positions."""
    envs = np.arange(len(store.env_ids)) if positions is None else positions
    rows = range(max(steps.start - 1, store.steps.start), steps.stop)
    parsed = condition_of(store, condition, with_derived=False)
    met = parsed.met(lambda channel: read(store, channel, rows, envs))
    begins = (np.diff(met.astype(np.int8), axis=0, prepend=0) > 0)[-len(steps) :]
    first = int(begins.any(axis=1).argmax())
    return (steps[first], envs[begins[first]].tolist()) if begins.any() else None


def is_derived(store: Store, measure: Measure) -> bool:
    return not measure.composite and measure.channel not in store.layout.fields


def read(store: Store, channel: str, steps: region.Indices, positions: np.ndarray) -> np.ndarray:
    """Returns one channel as `[steps, envs, ...]`, in the order asked for."""
    layout = derived.layout_with(store, channel)
    field = layout.fields[channel]
    step_bytes = len(positions) * math.prod(field.shape) * field.dtype.itemsize
    if layout is store.layout:
        store.warm(channel)
        with store.one_moment():
            wanted = region.checked_steps(store, steps, step_bytes)
            request = store.request(wanted, positions, channel)
        return request.result()
    ascending, columns = np.unique(positions, return_inverse=True)
    reading = derived.Reading(store, derived.find(store, channel), steps, ascending, step_bytes)
    found = np.empty((len(reading.asked), len(positions), *field.shape))
    for block, values in reading.blocks():
        rows = np.flatnonzero(np.isin(reading.asked, block))
        found[rows] = values[np.ix_(np.searchsorted(block, reading.asked[rows]), columns)]
    return found


def rank(
    store: Store,
    measure: Measure,
    steps: region.Indices,
    reduce: str,
    count: int,
    highest: bool,
    among: np.ndarray | None = None,
) -> np.ndarray:
    """Returns the first `count` envs by a measure, as an array of `measures.RANKED`.

    A derived channel is computed only for the ascending positions `among`, if they are given.
    """
    if is_derived(store, measure):
        positions = np.arange(len(store.env_ids)) if among is None else among
        reading = derived.Reading(store, derived.find(store, measure.channel), steps, positions)
        ranked = measures.reduced(_runs(reading, measure), reduce)
        ranked["position"] = positions[ranked["position"]]
        return measures.first(ranked, count, highest)
    queries = [Query.RANK, Query.RANK_OF_ONE_STEP] if reduce == "last" else [Query.RANK]
    store.warm(*queries)
    with store.one_moment():
        counted = np.unique(region.checked_steps(store, steps))
        if undefined_in_row_0(store, measure.channel):
            counted = counted[counted > 0]
        if not len(counted) or not count:
            return np.zeros(0, measures.RANKED)
        request = store.rank(measure, counted, reduce, min(count, len(store.env_ids)), highest)
    ranked = request.result()
    given = _steps_with_value(store, measure, counted, ranked[:1])
    if 0 < len(given) < len(counted):
        return rank(store, measure, given, reduce, count, highest)
    return ranked


def _steps_with_value(
    store: Store, measure: Measure, steps: np.ndarray, first: np.ndarray
) -> np.ndarray:
    """Returns the steps in which a trainer gave a signal, given the first env of its ranking.

    A missing signal is NaN in every env, and unlike a trainer's own NaN, is not in `health`.
    """
    is_checked = store.origin.signals.in_health and signals.kind_of(measure.channel)
    if first["finite"].all() or not is_checked:
        return steps
    with store.one_moment():
        steps = steps[np.isin(steps, store.steps)]
        asked = [store.request(steps, first["position"], n) for n in (measure.channel, "health")]
    values, health = (each.result() for each in asked)
    is_nan = np.isnan(measures.of_array(measure, values))
    return steps[~(is_nan & (health & state.Health.SIGNAL_NOT_FINITE == 0))[:, 0]]


def percentiles(
    store: Store,
    measure: Measure,
    steps: region.Indices,
    percents: Sequence[float],
    among: np.ndarray | None = None,
) -> np.ndarray:
    """Returns `[steps, percents]` over the envs. `among` is as for `rank`."""
    step_bytes, none = 8 * len(percents), np.zeros((0, len(percents)))
    if is_derived(store, measure):
        positions = store.typical if among is None else among
        channel = derived.find(store, measure.channel)
        reading = derived.Reading(store, channel, steps, positions, step_bytes)
        found = [
            measures.percentiles(run, np.array(percents)) for _, run in _runs(reading, measure)
        ]
        return np.concatenate([none, *found])[np.searchsorted(reading.steps, reading.asked)]
    store.warm(Query.BANDS)
    with store.one_moment():
        wanted = region.checked_steps(store, steps, step_bytes)
        if not len(wanted):
            return none
        request = store.bands(measure, wanted, percents)
    return request.result()


def undefined_in_row_0(store: Store, channel: str) -> bool:
    """Returns whether only a step gives the channel a value, so that row 0 means nothing.

    That is so for the reward and metrics of a simulation, which is recognised by having a seed, and
    for the failures of a branch.
    """
    if channel == measures.FAILED.channel and store.origin.parent is not None:
        return True
    if store.origin.has_ghost:
        channel = channel.removeprefix(channels.GHOST).removeprefix(channels.DIFFERENCE)
    return store.origin.seed is not None and (channel == "reward" or channel.startswith("metrics/"))


def _runs(reading: derived.Reading, measure: Measure) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return ((steps, measures.of_array(measure, values)) for steps, values in reading.blocks())

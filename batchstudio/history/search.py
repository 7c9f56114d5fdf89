"""Searches a store by a measure. `History` and the window's heat map both use these."""

import numpy as np

from batchstudio.history import indices
from batchstudio.history.query import conditions, measures
from batchstudio.history.query.measures import Measure
from batchstudio.history.store import Query, Store


def measure_of(store: Store, channel: str, component: measures.Component) -> Measure:
    """Checks a channel and a component that a user gave, and returns their measure."""
    return measures.named(store.layout, store.origin.component_names, channel, component)


def condition_of(store: Store, text: str) -> conditions.Condition:
    """Parses a condition on the store's rows."""
    return conditions.parse(text, store.layout, store.origin.component_names)


def rank(
    store: Store, measure: Measure, steps: indices.Indices, reduce: str, count: int, highest: bool
) -> np.ndarray:
    """Returns the first `count` envs by a measure, as an array of `measures.RANKED`."""
    queries = [Query.RANK, Query.RANK_OF_ONE_STEP] if reduce == "last" else [Query.RANK]
    store.warm(*queries)
    with store.one_moment():
        counted = np.unique(indices.checked_steps(store, steps))
        if undefined_in_row_0(store, measure.channel):
            counted = counted[counted > 0]
        if not len(counted) or not count:
            return np.zeros(0, measures.RANKED)
        request = store.rank(measure, counted, reduce, min(count, len(store.env_ids)), highest)
    return request.result()


def undefined_in_row_0(store: Store, channel: str) -> bool:
    """Returns whether only a step gives the channel a value, so that row 0 means nothing.

    That is so for the reward and metrics of a simulation, which is recognised by having a seed.
    """
    return store.origin.seed is not None and (channel == "reward" or channel.startswith("metrics/"))

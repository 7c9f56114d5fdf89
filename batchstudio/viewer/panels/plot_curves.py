"""Fetches the curves of a plot: one env's values, and the batch's percentiles."""

import numpy as np

from batchstudio import errors
from batchstudio.history import search
from batchstudio.history.derived import catalogue
from batchstudio.history.derived.reading import Reading
from batchstudio.history.query import measures
from batchstudio.history.query.measures import Measure
from batchstudio.history.schema.channels import GHOST
from batchstudio.history.store import Query, Store
from batchstudio.viewer.panels.chart import COLOURS, Curves, Series
from batchstudio.viewer.ui import widgets

TERMS, METRICS = "(reward terms)", "(all metrics)"

_PERCENTILES = (5, 50, 95)
_MAX_STEPS = 600
# While a batch runs, a plot's lines keep their order and colours for this many steps.
_STEPS_IN_ORDER = 150


class CurveFetcher:
    """Fetches the curves of recorded channels, for one plot."""

    def __init__(self) -> None:
        # The percentiles from the last fetch: their cache key, their steps and their values.
        self._bands: tuple[object, range, np.ndarray] = None, range(0), np.zeros((0, 3))
        self._order: tuple[object, list[int]] = None, []

    def curves(
        self, store: Store, wanted: list[Measure], name: str, position: int, cursor: int
    ) -> Curves:
        """Fetches one env's values and, for a single measure, the batch's percentiles.

        Percentiles are cached, so only those of new steps are requested.
        """
        has_bands = len(wanted) == 1 and len(store.env_ids) > 1
        names = [
            each.channel.rpartition("/")[2] if name in (TERMS, METRICS) else name for each in wanted
        ]
        ghost = wanted[0]._replace(channel=GHOST + wanted[0].channel)
        if store.origin.has_ghost and len(wanted) == 1 and ghost.channel in store.layout.fields:
            wanted, names = [*wanted, ghost], [name, "ghost"]
        store.warm(Query.BANDS, *(each.channel for each in wanted))
        with store.one_moment():
            steps = plotted_steps(store, wanted[0].channel, cursor)
            key = store.revision, wanted
            requests = {
                m.channel: store.request(np.asarray(steps), np.array([position]), m.channel)
                for m in wanted
            }
            cached_key, cached_steps, bands = self._bands
            if cached_key == key and steps.start in cached_steps:
                bands = bands[steps.start - cached_steps.start :]
            else:
                bands = bands[:0]
            new_steps = np.asarray(steps[len(bands) :])
            new_bands = None
            if len(new_steps) and has_bands:
                new_bands = store.bands(wanted[0], new_steps, _PERCENTILES)
        values = [
            measures.values(each, lambda channel: requests[channel].result())[:, 0]
            for each in wanted
        ]
        order = list(range(len(values)))
        if name in (TERMS, METRICS):
            order = self._by_size(values, (key, position, steps.stop // _STEPS_IN_ORDER))
        colours = [*COLOURS, *[widgets.MUTED] * len(order)]
        series = [Series(names[i], values[i], colours[place]) for place, i in enumerate(order)]
        try:
            bands = (
                np.concatenate([bands, new_bands.result()]) if new_bands else bands[: len(steps)]
            )
        except errors.NotInHistoryError:
            raise
        except errors.Error:
            # A clip kept with the Hold button has the env's rows, but not the whole batch's.
            return Curves(steps, series)
        self._bands = key, steps, bands
        return Curves(steps, series, bands if has_bands else None)

    def _by_size(self, values: list[np.ndarray], key: object) -> list[int]:
        """Orders lines by their mean magnitude, the largest first, and again only for a new key."""
        if self._order[0] != key:
            sizes = np.abs(np.nan_to_num(values, nan=np.inf, posinf=np.inf, neginf=np.inf))
            self._order = key, np.argsort(-sizes.mean(axis=1), kind="stable").tolist()
        return self._order[1]


def derived(
    store: Store, measure: Measure, name: str, position: int, cursor: int, band: np.ndarray
) -> Curves:
    """Computes one env's values of a derived channel, and the percentiles of the envs `band`."""
    positions = np.union1d(band, [position])
    store.warm(Query.ROWS)
    with store.one_moment():
        steps = plotted_steps(store, measure.channel, cursor)
        reading = Reading(store, catalogue.find(store, measure.channel), steps, positions)
    values = np.concatenate([measures.of_array(measure, each) for _, each in reading.blocks()])
    series = Series(name, values[:, np.searchsorted(positions, position)], COLOURS[0])
    bands = measures.percentiles(values[:, np.isin(positions, band)], np.array(_PERCENTILES))
    return Curves(steps, [series], bands if len(band) > 1 else None)


def plotted_steps(store: Store, channel: str, cursor: int) -> range:
    """Returns the steps to plot: all of them, or at most `_MAX_STEPS` around the cursor.

    That range moves in jumps of a quarter of its length, rather than with every step.
    """
    steps = store.steps
    if len(steps) > 1 and steps.start == 0 and search.undefined_in_row_0(store, channel):
        steps = steps[1:]
    leap = _MAX_STEPS // 4
    stop = min(max((cursor // leap + 3) * leap, steps.start + _MAX_STEPS), steps.stop)
    return range(max(stop - _MAX_STEPS, steps.start), stop)

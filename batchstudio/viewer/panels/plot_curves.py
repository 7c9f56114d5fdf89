"""Fetches or computes what a plot draws: one env's lines, its ghost's, and the batch's band."""

import dataclasses

import numpy as np

from batchstudio import errors
from batchstudio.analysis.ghost_store import GhostStore
from batchstudio.history import measures, search
from batchstudio.history.derived import Reading, find
from batchstudio.history.measures import Measure
from batchstudio.history.schema.channels import DIFFERENCE, GHOST
from batchstudio.history.store import Query, Store
from batchstudio.link.live_clips import BandsQuery
from batchstudio.link.trainer_controls import Availability, order
from batchstudio.viewer.panels.chart import COLOURS, Curves, Series
from batchstudio.viewer.ui import widgets

TERMS, METRICS = "(reward terms)", "(all metrics)"
GROUPS = {TERMS: "metrics/reward/", METRICS: "metrics/"}
"""The plots of several channels, and what the names of those begin with."""

_PERCENTILES = (5, 50, 95)
_MAX_STEPS, MAX_SERIES = 600, 48
# While a batch runs, a plot's lines keep their order and colours for this many steps.
_STEPS_IN_ORDER = 150


class CurveFetcher:
    """Fetches the curves of recorded channels, for one plot."""

    def __init__(self) -> None:
        # The percentiles from the last fetch: their cache key, their steps and their values.
        self._bands: tuple[object, range, np.ndarray] = None, range(0), np.zeros((0, 3))
        self._order: tuple[object, list[str]] = None, []

    def curves(
        self, store: Store, wanted: list[Measure], name: str, position: int, cursor: int
    ) -> Curves:
        """Fetches one env's values and, for a single measure, the batch's percentiles.

        Percentiles are cached, so only those of new steps are requested.
        """
        # A trainer's clip has the env's rows, but percentiles only if they were ordered in time.
        has_bands = (
            len(wanted) == 1
            and len(store.env_ids) > 1
            and order(store, BandsQuery(wanted[0], _PERCENTILES)) is Availability.READY
        )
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
        if name in GROUPS:
            lines = dict(zip((each.channel for each in wanted), values, strict=True))
            order_key = key, position, steps.stop // _STEPS_IN_ORDER
            curves = self._of_group(store, GROUPS[name], steps, lines, order_key)
        else:
            curves = _of_one(store, wanted[0], name, steps, position, values[0])
        if not has_bands:
            return curves
        bands = np.concatenate([bands, new_bands.result()]) if new_bands else bands[: len(steps)]
        self._bands = key, steps, bands
        return dataclasses.replace(curves, bands=bands)

    def _of_group(
        self, store: Store, start: str, steps: range, lines: dict[str, np.ndarray], key: object
    ) -> Curves:
        """Gives each channel a colour, which the dashed line of its ghost shares."""
        prefix = GHOST if _has_ghost(store) else ""
        if self._order[0] != key:
            # The largest come first, and the order changes only with the key.
            values = np.array(list(lines.values()))
            sizes = np.where(np.isfinite(values), np.abs(values), np.inf).mean(axis=1)
            by_size = (
                list(lines)[i].removeprefix(prefix) for i in np.argsort(-sizes, kind="stable")
            )
            self._order = key, list(dict.fromkeys(by_size))
        series, notes, channels = [], [], self._order[1]
        colours = [*COLOURS, *[widgets.MUTED] * MAX_SERIES]
        for channel, colour in zip(channels, colours[:MAX_SERIES], strict=False):
            name = channel.removeprefix(start)
            if channel in lines:
                series.append(Series(name, lines[channel], colour))
            if prefix and prefix + channel in lines:
                series.append(Series(f"{name} (ghost)", lines[prefix + channel], colour, name))
            elif prefix:
                notes.append(f"The ghost has no {name}.")
        if len(channels) > MAX_SERIES:
            notes.append(f"The {len(channels) - MAX_SERIES:,} smallest are left out.")
        return Curves(steps, series, notes=notes)


def group_measures(store: Store, name: str) -> list[Measure]:
    """Returns what one of `GROUPS` plots. In a comparison, that includes the ghost's channels."""
    starts = GROUPS[name], *[GHOST + GROUPS[name]] * _has_ghost(store)
    fields = store.layout.fields
    return [Measure(each) for each in fields if each.startswith(starts) and not fields[each].shape]


def _has_ghost(store: Store) -> bool:
    """Returns whether the rows are those of a comparison, which may have been saved."""
    return GHOST + "qpos" in store.layout.fields


def _saved_ghost(store: Store, measure: Measure, steps: range, position: int) -> np.ndarray:
    """Returns the ghost's values in a saved comparison, which lacks the ghost's model."""
    channel = GHOST + measure.channel
    if channel not in store.layout.fields:
        raise errors.Error(f"The saved ghost has no {measure.channel}.")
    if measure.component is not None:
        # The ghost's components may be in another order, and their names are not saved.
        raise errors.Error(f"Plot {channel} to see the ghost's.")
    values = search.read(store, channel, np.asarray(steps), np.array([position]))
    return measures.of_array(measure, values)[:, 0]


def _of_one(
    store: Store, measure: Measure, name: str, steps: range, position: int, values: np.ndarray
) -> Curves:
    """Returns the line of one measure, with the ghost's or else the reason why it has none."""
    own = Series(name, values, COLOURS[0])
    if not _has_ghost(store) or measure.channel.startswith((GHOST, DIFFERENCE)):
        return Curves(steps, [own])
    try:
        if isinstance(store, GhostStore):
            ghost = store.ghost_values(measure, steps, position)
        else:
            ghost = _saved_ghost(store, measure, steps, position)
    except errors.Error as error:
        return Curves(steps, [own], notes=[str(error)])
    return Curves(steps, [own, Series("ghost", ghost, COLOURS[1])])


def derived_curves(
    store: Store, measure: Measure, name: str, position: int, cursor: int, band: np.ndarray
) -> Curves:
    """Computes one env's values of a derived channel, and the percentiles of the envs `band`."""
    positions = np.union1d(band, [position])
    store.warm(Query.ROWS)
    with store.one_moment():
        steps = plotted_steps(store, measure.channel, cursor)
        reading = Reading(store, find(store, measure.channel), steps, positions)
    values = np.concatenate([measures.of_array(measure, each) for _, each in reading.blocks()])
    own = values[:, np.searchsorted(positions, position)]
    curves = _of_one(store, measure, name, steps, position, own)
    bands = measures.percentiles(values[:, np.isin(positions, band)], np.array(_PERCENTILES))
    return dataclasses.replace(curves, bands=bands if len(band) > 1 else None)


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

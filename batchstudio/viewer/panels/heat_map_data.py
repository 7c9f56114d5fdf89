"""Computes the heat map: a value and a colour for each env, and their order from the worst."""

import dataclasses
import math

import numpy as np

from batchstudio import errors
from batchstudio.history import search
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.query import measures
from batchstudio.history.store import Store
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.workspace import Ranking

NOW = "now"

# Points along the viridis colour map, whose lightness rises steadily even for colour-blind people.
_ANCHORS = np.array(
    [(68, 1, 84), (65, 68, 135), (42, 120, 142), (34, 168, 132), (122, 209, 81), (253, 231, 37)]
)
PALETTE = np.column_stack(
    [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(_ANCHORS)), c) for c in _ANCHORS.T]
).astype(np.uint8)
UNHEALTHY = (255, 40, 40)
_BLANK = (45, 47, 52)
EQUAL = (120, 124, 132)
# Sums in single precision differ by about this share through rounding alone.
_ROUNDING, _LEAST_DIFFERENCE = 1e-5, 1e-12


@dataclasses.dataclass(frozen=True, eq=False)
class HeatMapData:
    """The data of one heat map.

    Attributes:
        ranked: The envs as `measures.RANKED` records, the worst first.
        values: Each env's value, by its position in `env_ids`.
        span: The values at the two ends of the palette. They are equal if all envs are alike.
        unhealthy: The positions of the unhealthy envs.
        failed: The positions of the envs that have failed, if those come first.
        pixels: The image, whose cells are square and in reading order.
        columns: The number of cells across the image.
    """

    ranked: np.ndarray
    values: np.ndarray
    span: tuple[float, float]
    unhealthy: np.ndarray
    failed: np.ndarray
    pixels: np.ndarray
    columns: int

    def text(self, value: float) -> str:
        """Formats a value with enough digits to tell the two ends of the palette apart."""
        return widgets.number(value, widgets.digits_to_tell_apart(*self.span))

    def worst(self, count: int) -> np.ndarray:
        """Returns the first of `ranked`. If all values are alike, none is worse for its value."""
        first, (low, high) = self.ranked[:count], self.span
        stands_out = np.isin(first["position"], np.concatenate([self.failed, self.unhealthy]))
        return first[stands_out] if low == high else first


def compute(
    store: Store,
    ranking: Ranking,
    step: int,
    health: np.ndarray,
    readable: np.ndarray | None,
    columns: int,
    width: int,
) -> HeatMapData:
    """Computes a map that is `width` pixels wide.

    Args:
        store: The rows.
        ranking: What to show.
        step: The cursor.
        health: Each env's `health`.
        readable: The envs whose rows can be read, if that is not all of them.
        columns: The number of cells across.
        width: The width of the image.
    """
    count = len(store.env_ids)
    measure = search.measure_of(store, *ranking.picked)
    steps, reduce = (
        (range(step, step + 1), "last") if ranking.reduce == NOW else (None, ranking.reduce)
    )
    ranked = _rank(store, measure, steps, reduce, ranking.highest, readable)
    values = np.full(count, np.nan)
    values[ranked["position"]] = ranked["value"]
    unhealthy = np.zeros(count, bool)
    unhealthy[ranked["position"]] = ~ranked["finite"]
    unhealthy[np.flatnonzero(health)] = True
    healthy = np.isfinite(ranked["value"]) & ~unhealthy[ranked["position"]]
    low, high = _palette_range(ranked["value"][healthy])

    colours = np.full((math.ceil(count / columns) * columns, 3), _BLANK, np.uint8)
    shades = np.nan_to_num(np.interp(ranked["value"], [low, high], [0, 255])).astype(int)
    colours[ranked["position"]] = EQUAL if low == high else PALETTE[shades]
    colours[:count][unhealthy] = UNHEALTHY
    pixels = _enlarged(colours.reshape(-1, columns, 3), width)

    failed = np.zeros(0, int)
    if ranking.failures_first:
        failures = _rank(store, measures.FAILED, None, "max", True, readable)
        ranked = measures.failures_first(ranked, failures)
        failed = failures["position"][failures["value"] > 0]
    return HeatMapData(
        ranked, values, (low, high), np.flatnonzero(unhealthy), failed, pixels, columns
    )


def _rank(
    store: Store,
    measure: measures.Measure,
    steps: range | None,
    reduce: str,
    highest: bool,
    readable: np.ndarray | None,
) -> np.ndarray:
    """Ranks all envs, or only a clip's own where the trainer cannot be asked about the others."""
    count = len(store.env_ids)
    try:
        if readable is None or steps is None:
            return search.rank(store, measure, steps, reduce, count, highest, readable)
    except errors.Error as error:
        if readable is None or isinstance(error, errors.NotInHistoryError):
            raise
    clip = MemoryStore.copied(store, steps or store.steps, readable)
    ranked = search.rank(clip, measure, None, reduce, count, highest)
    ranked["position"] = readable[ranked["position"]]
    return ranked


def _palette_range(ordered: np.ndarray) -> list[float]:
    """Returns the low and the high end of the palette, for sorted values.

    It leaves out the most extreme 0.5% at each end, unless all the rest are alike. Otherwise, one
    diverging env would use up the whole palette. Values that differ only by rounding give one end.
    """
    if not len(ordered):
        return [0.0, 0.0]
    for cut in (len(ordered) // 200, 0):
        low, high = sorted(ordered[[cut, -1 - cut]].tolist())
        if not math.isclose(low, high, rel_tol=_ROUNDING, abs_tol=_LEAST_DIFFERENCE):
            return [low, high]
    return [float(ordered[0])] * 2


def _enlarged(cells: np.ndarray, width: int) -> np.ndarray:
    """Scales the map to `width` pixels, with lines between the cells if they are large enough."""
    side = width / cells.shape[1]
    down, across = (
        np.minimum((np.arange(max(round(count * side), 1)) + 0.5) / side, count - 1).astype(int)
        for count in cells.shape[:2]
    )
    pixels = cells[down][:, across]
    if side >= 6:
        pixels[np.diff(down, append=-1) != 0] = pixels[:, np.diff(across, append=-1) != 0] = _BLANK
    return pixels

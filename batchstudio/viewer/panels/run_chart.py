"""Turns one curve of a run into the lines of a chart, so that even a short sag shows in it."""

import numpy as np

from batchstudio.history.ring.totals import BIN_STEPS, EPISODE_LENGTH
from batchstudio.history.runs import fine_curves
from batchstudio.history.runs.run_index import ClipFiles, RunIndex
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.viewer.panels.chart import COLOURS, Curves, Series
from batchstudio.viewer.ui import widgets

_MIN_COLUMNS = 512
_COLOURS = COLOURS[0], widgets.faded(COLOURS[3], 0.7)


def names_of(index: RunIndex) -> list[str]:
    """Returns the curves on offer: the reward, the episodes, the reward's terms, and the rest."""
    names = [*index.curve_names, *index.fine.curves.keys() & {fine_curves.FAILED}]
    first = "reward", fine_curves.FAILED, EPISODE_LENGTH
    return sorted(names, key=lambda n: (*(n != e for e in first), not n.startswith(REWARD_TERMS)))


def curves_of(index: RunIndex, name: str) -> Curves:
    """Returns a curve at evenly spaced steps, each of which stands for a column of the chart.

    The band is that of the point which covers the column. Each line has its worst value there.
    """
    last = max([1, *(each.step for each in (*index.points[-1:], *index.clips[-1:]))])
    stride = max(last // max(_MIN_COLUMNS, 2 * len(index.points)), BIN_STEPS)
    steps = range(0, last + stride, stride)
    covered = np.minimum(steps, last)
    points = np.searchsorted(index.steps, covered)
    bands = np.vstack([index.curve(name), np.full((1, 3), np.nan)])[points]
    # No point covers the steps that a resume skips.
    starts = np.array([*(point.step - point.rows for point in index.points), last])
    bands[covered <= starts[points]] = np.nan

    columns = (index.fine.steps + stride // 2) // stride
    worst = np.fmax if name == fine_curves.FAILED else np.fmin
    series = []
    for (label, values), colour in zip(_fine_lines(index, name).items(), _COLOURS, strict=False):
        line = np.full(len(steps), np.nan)
        worst.at(line, columns.clip(0, len(steps) - 1), values)
        series.append(Series(label, line, colour))
    series = series or [Series("", bands[:, 1], widgets.ACCENT)]
    return Curves(steps, series, bands if name in index.curve_names else None, marks_gaps=False)


def sag_of(clip: ClipFiles) -> int | None:
    """Returns the deepest step of the sag that a clip was kept for, if it was kept for one."""
    # In format 1, which does not say how many rows a clip has, the score is a reward.
    return clip.focus if clip.score < 0 and clip.rows > 1 else None


def deepest_sag(index: RunIndex, name: str, step: int, reach: float) -> ClipFiles | None:
    """Returns the clip of the deepest sag within `reach` steps, if any was kept there.

    A pixel of a long run has many steps, so nobody can point at a sag's own.
    """
    sign = -1 if name == fine_curves.FAILED else 1
    lines = _fine_lines(index, name).values()

    def rank(clip: ClipFiles) -> tuple[bool, float, float]:
        at = max(int(np.searchsorted(index.fine.steps, clip.focus, "right")) - 1, 0)
        return clip.score > -1, sign * np.nansum([each[at] for each in lines]), clip.score

    near = (c for c in index.clips if sag_of(c) is not None and abs(c.focus - step) <= reach)
    return min(near, key=rank, default=None)


def _fine_lines(index: RunIndex, name: str) -> dict[str, np.ndarray]:
    """Returns the fine curves that are drawn for a curve, by their labels."""
    wanted = {"batch": name} | ({"low tail": fine_curves.TAIL} if name == "reward" else {})
    return {label: index.fine.curves[n] for label, n in wanted.items() if n in index.fine.curves}

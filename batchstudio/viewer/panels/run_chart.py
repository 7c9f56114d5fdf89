"""Turns a run's curves into the lines of charts, so that even a short sag shows in them."""

import numpy as np

from batchstudio.analysis import run_axis
from batchstudio.analysis.checks import learner
from batchstudio.history.ring.totals import BIN_STEPS, EPISODE_LENGTH
from batchstudio.history.runs import fine_curves
from batchstudio.history.runs.run_folder import LEARNER
from batchstudio.history.runs.run_index import ClipFiles, RunIndex
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.viewer.panels.chart import COLOURS, Curves, Series
from batchstudio.viewer.ui import widgets

_MIN_COLUMNS = 512
_COLOURS = COLOURS[0], widgets.faded(COLOURS[3], 0.7)
_LEARNERS = [LEARNER + name for name in (learner.STD, learner.VALUE_LOSS, learner.KL)]
_DEFAULT_LEARNERS = 2
# A curve of the learner's that spans more than this factor gets a logarithmic axis.
_MAX_LINEAR_SPAN = 100


def names_of(index: RunIndex) -> list[str]:
    """Returns the curves on offer: the reward, the episodes, the learner's, the terms, the rest."""
    names = [*index.curve_names, *index.fine.curves.keys() & {fine_curves.FAILED}]
    first, groups = (
        ("reward", EPISODE_LENGTH, fine_curves.FAILED, *_LEARNERS),
        (LEARNER, REWARD_TERMS),
    )
    return sorted(
        names, key=lambda n: (*(n != e for e in first), *(not n.startswith(e) for e in groups))
    )


def defaults_among(names: list[str]) -> list[str]:
    """Returns the curves that are shown until the user chooses."""
    of_learner = [name for name in names if name.startswith(LEARNER)][:_DEFAULT_LEARNERS]
    return [name for name in names if name in ("reward", EPISODE_LENGTH, *of_learner)] or names[:1]


def curves_of(index: RunIndex, name: str) -> Curves:
    """Returns a curve at evenly spaced steps, each of which stands for a column of the chart.

    The band is that of the point which covers the column. Each line has its worst value there.
    """
    last = run_axis.last_step(index)
    stride = max(last // max(_MIN_COLUMNS, 2 * len(index.points)), BIN_STEPS)
    steps = range(0, last + stride, stride)
    covered = np.minimum(steps, last)
    # Only a point that follows an update has the learner's curves.
    is_learners = name.startswith(LEARNER)
    has = np.array([name in point.curves or not is_learners for point in index.points], bool)
    values = np.vstack([index.curve(name)[has], np.full((1, 3), np.nan)])
    bands = values[np.searchsorted(index.steps[has], covered)]
    # No point covers the steps that a resume skips.
    starts = np.array([*(point.step - point.rows for point in index.points), last])
    bands[covered <= starts[np.searchsorted(index.steps, covered)]] = np.nan
    if is_learners:
        finite = values[np.isfinite(values)]
        is_wide = len(finite) > 0 and 0 < _MAX_LINEAR_SPAN * finite.min() < finite.max()
        line = Series("", bands[:, 1], _COLOURS[0])
        return Curves(steps, [line], logarithmic=bool(is_wide), marks_gaps=False)

    columns = (index.fine.steps + stride // 2) // stride
    worst = np.fmax if name == fine_curves.FAILED else np.fmin
    series = []
    for (label, values), colour in zip(_fine_lines(index, name).items(), _COLOURS, strict=False):
        line = np.full(len(steps), np.nan)
        worst.at(line, columns.clip(0, len(steps) - 1), values)
        series.append(Series(label, line, colour))
    series = series or [Series("", bands[:, 1], _COLOURS[0])]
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

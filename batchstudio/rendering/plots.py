"""Draws the plots of a page with Matplotlib, each as the text of an SVG. It opens no window."""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from batchstudio import errors
from batchstudio.evaluation.limits import FAILING_SHARE
from batchstudio.evaluation.wording import SPEED_UNITS

_T = TypeVar("_T")

_BLUE, _RED, _GREEN, _GREY = "#2563a8", "#c0392b", "#2e8b57", "#8a8f98"
_COLUMNS, _WIDTH, _HEIGHT = 3, 3.3, 2.5
_STYLE: Any = {
    # Names stay text, which a reader can search for, even if they have a dollar sign.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


class RunCurve(NamedTuple):
    """A curve of a run, with `[n]` steps and `[n, 3]` percentiles."""

    steps: np.ndarray
    values: np.ndarray


def tracking(axes_of_command: Mapping[str, Any]) -> str:
    def draw(axes: Axes, name: str, own: Mapping[str, Any]) -> None:
        asked, unit = own["commands"], SPEED_UNITS[name]
        axes.plot(asked, asked, "--", color=_GREY, label="perfect")
        axes.errorbar(asked, own["speeds"], own["deviations"], fmt="o-", color=_BLUE, ms=4)
        axes.set(title=name, xlabel=f"command ({unit})", ylabel=f"speed ({unit})")
        axes.legend(frameon=False)

    return _grid(axes_of_command, draw)


def footfall(diagram: Mapping[str, Any]) -> str:
    stances = diagram["stances"]
    with _figure(_COLUMNS * _WIDTH, 1 + 0.3 * len(stances)) as (figure, svg):
        axes = figure.subplots()
        for place, own in enumerate(stances.values()):
            axes.broken_barh([(a, b - a) for a, b in own], (place - 0.35, 0.7), color=_BLUE)
        axes.set_yticks(range(len(stances)), [*map(errors.printable, stances)])
        title = f"Footfalls at {diagram['speed']:z.2f} m/s forward. A bar is time on the ground."
        axes.set(title=title, xlabel="time (s)", xlim=(0, diagram["seconds"]))
        axes.invert_yaxis()
        return svg()


def survival(limits: Mapping[str, Any]) -> str:
    def draw(axes: Axes, _: str, own: Mapping[str, Any]) -> None:
        values, unit = np.array(own["values"]), own["unit"]
        axes.axhline(100 * (1 - FAILING_SHARE), color=_GREY, linestyle="--", linewidth=1)
        if own["trained"]:
            axes.axvspan(*own["trained"], color=_GREEN, alpha=0.25, linewidth=2)
        if own["fails"] is not None:
            axes.axvline(own["fails"], color=_RED, linewidth=1)
        axes.plot(values, 100 * (1 - np.array(own["failure_rates"])), "o-", color=_BLUE, ms=3.5)
        sizes = np.abs(values[values != 0])
        if len(sizes) and sizes.max() > 12 * sizes.min():
            axes.set_xscale("symlog", linthresh=sizes.min(), linscale=0.4)
            ticks = np.outer(10.0 ** np.arange(-6, 7), [1, 3]).ravel()
            axes.set_xticks([t for t in (0, *ticks) if t == 0 or sizes.min() <= t <= sizes.max()])
            axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
            ends = np.append(values, own["trained"] or ())
            axes.set_xlim(ends.min() - 0.2 * sizes.min(), 1.1 * ends.max())
        label = errors.printable(own["label"] + f" ({unit})" * bool(unit))
        axes.set(xlabel=label, ylabel="envs that survive (%)", ylim=(-4, 104))

    return _grid(limits, draw)


def bars(values: Mapping[str, float], label: str) -> str:
    with _figure(2 * _WIDTH, 0.8 + 0.24 * len(values)) as (figure, svg):
        axes = figure.subplots()
        axes.barh(range(len(values)), list(values.values()), color=_BLUE)
        axes.set_yticks(range(len(values)), [*map(errors.printable, values)])
        axes.set(xlabel=label)
        axes.invert_yaxis()
        return svg()


def curves(named: Mapping[str, RunCurve], steps: str, marks: Mapping[int, float]) -> str:
    """`steps` is what the x axis counts. `marks` has the place of each finding, by its number."""

    def draw(axes: Axes, name: str, curve: RunCurve) -> None:
        low, median, high = np.where(np.abs(curve.values) < 1e30, curve.values, np.nan).T
        axes.fill_between(curve.steps, low, high, color=_BLUE, alpha=0.15, linewidth=0)
        axes.plot(curve.steps, median, ".-" if len(median) < 30 else "-", color=_BLUE)
        for number, place in marks.items():
            axes.axvline(place, color=_RED, linewidth=0.8)
            where = axes.get_xaxis_transform()
            axes.text(place, 0.98, f" {number}", color=_RED, va="top", transform=where)
        axes.set(title=errors.printable(name), xlabel=steps)
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.locator_params(axis="x", nbins=5)

    return _grid(named, draw)


def _grid(parts: Mapping[str, _T], draw: Callable[[Axes, str, _T], None]) -> str:
    """Returns a figure with axes for each of some parts."""
    rows, columns = math.ceil(len(parts) / _COLUMNS), min(len(parts), _COLUMNS)
    with _figure(columns * _WIDTH, rows * _HEIGHT) as (figure, svg):
        for place, (name, part) in enumerate(parts.items(), 1):
            draw(figure.add_subplot(rows, columns, place), name, part)
        return svg()


@contextlib.contextmanager
def _figure(width: float, height: float) -> Iterator[tuple[Figure, Callable[[], str]]]:
    """Yields a figure, and a function that returns what has been drawn on it."""

    def svg() -> str:
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
        return text.getvalue()[text.getvalue().index("<svg") :]

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, so a letter that Matplotlib's own font lacks does no harm.
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((width, height), layout="constrained")
        yield figure, svg

"""Reads a table's time, from any origin and in any unit, and puts its rows in order."""

import datetime
import re
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.recording.logs.tables import TextTable

_UNITS = {1.0: "seconds", 1e-3: "milliseconds", 1e-6: "microseconds", 1e-9: "nanoseconds"}
# A robot's rows are this many seconds apart. Only one unit can bring a step into that range.
_SHORTEST, _LONGEST = 4e-4, 0.25
# The seconds since 1970 of the years 2011 and 2096.
_EPOCHS = 1.3e9, 4e9
# A row that is late by up to so many steps was written out of order. More is a clock's restart.
_MAX_DISORDER = 5
# This is a share of the steps.
_MAX_GAPS = 0.25


class RowTimes(NamedTuple):
    """When a table's rows were taken.

    Attributes:
        rows: The table's rows that are kept, in their order.
        time: Their seconds since the first. They always increase.
        dt: The mean seconds between two rows, without the gaps.
        follows_gap: Whether rows are missing before each one.
        remarks: What was found, and what was done about it.
    """

    rows: np.ndarray
    time: np.ndarray
    dt: float
    follows_gap: np.ndarray
    remarks: list[str]

    @classmethod
    def even(cls, count: int, dt: float, remark: str) -> "RowTimes":
        rows = np.arange(count)
        return cls(rows, dt * rows, dt, np.zeros(count, bool), [remark])


def seconds_of(table: TextTable, column: int, unit: float | None) -> tuple[np.ndarray, str]:
    """Returns a column as seconds, with NaN for an empty cell, and the name of its unit."""
    if any(":" in cell for cell in table.cells[column][:10]):
        return _of_dates(table, column), "dates"
    values = table.numbers(column).filled(np.nan)
    known = values[np.isfinite(values)]
    steps = np.abs(np.diff(known))
    if not steps.any():
        return values, "seconds"
    if unit is None:
        # A coarse clock repeats itself, and a restart or a pause is one long step.
        step = float(np.median(steps[steps > 0]) * np.mean(steps > 0))
        unit = _unit(float(known[0]), step)
        if unit is None:
            raise errors.Error(
                f"The time in {table.path} rises by {step:g} in a row, which does not show its "
                "unit. Put the unit in the column's name, as in time_s, time_ms, time_us or "
                "time_ns, or give the seconds between two rows with --dt (in Python, dt=)."
            )
    return (values - known[0]) * unit, _UNITS[unit]


def _unit(start: float, step: float) -> float | None:
    for unit in _UNITS:
        if _EPOCHS[0] < start * unit < _EPOCHS[1] and _SHORTEST / 10 < step * unit <= 1:
            return unit
    if step < 1 - 1e-6:
        return 1.0
    # A step of 1 may be a millisecond, or the count of the rows.
    fitting = (unit for unit in _UNITS if _SHORTEST <= step * unit <= _LONGEST and step > 1 + 1e-6)
    return next(fitting, None)


def _of_dates(table: TextTable, column: int) -> np.ndarray:
    cells, moments = table.cells[column], {}
    # On one day, it does not matter how the date is written.
    days = {re.sub(r"\d+:.*", "", cell) for cell in cells if cell}
    day = days.pop() if len(days) == 1 else ""
    for row, cell in enumerate(each.removeprefix(day) for each in cells):
        if cell:
            dated = f"2000-01-01 {cell}" if ":" in cell[:3] else cell.replace("/", "-")
            try:
                moment = datetime.datetime.fromisoformat(dated)
            except ValueError:
                raise table.bad_cell(row, column, "a date like 2025-03-14 09:26:53.589") from None
            moments[row] = moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)
    seconds, first = np.full(len(table.lines), np.nan), min(moments.values())
    seconds[list(moments)] = [(each - first).total_seconds() for each in moments.values()]
    return seconds


def of_rows(table: TextTable, seconds: np.ndarray) -> RowTimes:
    """Returns the clock of rows that were stamped with those times. No row is made up."""
    remarks = []
    rows = np.flatnonzero(np.isfinite(seconds))
    if lacking := len(seconds) - len(rows):
        remarks.append(f"rows left out for having no time: {lacking:,}")
    steps = np.diff(seconds[rows])
    if not steps.any():
        raise errors.Error(
            f"The time in {table.path} never changes. Log it with more digits, or give the "
            "seconds between two rows with --dt (in Python, dt=)."
        )
    if np.median(np.sign(steps[steps != 0])) < 0:
        rows, steps = rows[::-1], -steps[::-1]
    usual = np.median(np.abs(steps[steps != 0]))
    restarts = np.append(False, steps < -_MAX_DISORDER * usual)
    # After a restart, the rows go on from the last one before it.
    time = seconds[rows] + np.cumsum(np.where(restarts, usual - np.append(0, steps), 0))
    if restarts.any():
        line = table.lines[rows[restarts.argmax()]]
        remarks.append(f"restarts of the clock: {restarts.sum():,}, the first in line {line}")
    if late := np.count_nonzero(np.diff(time) < 0):
        remarks.append(f"rows put back in order: {late:,}")
    order = np.argsort(time, kind="stable")
    rows, time, restarts = rows[order], time[order], restarts[order]

    is_new = np.append(True, np.diff(time) > 0)
    for index in np.flatnonzero(~is_new).tolist():
        is_new[index] = any(each[rows[index]] != each[rows[index - 1]] for each in table.cells)
    if repeated := np.count_nonzero(~is_new):
        remarks.append(f"repeated rows left out: {repeated:,}")
    rows, time, restarts = rows[is_new], time[is_new], restarts[is_new]
    if shared := len(time) - len(np.unique(time)):
        remarks.append(f"rows spread out for having the time of the row before: {shared:,}")
        time = _spread(time)

    steps = np.diff(time)
    usual = np.median(steps)
    # A row that is merely late is no gap, so allow for the jitter.
    is_gap = steps > usual + max(usual / 2, 5 * np.median(np.abs(steps - usual)))
    is_gap[:-1] &= steps[:-1] + steps[1:] > 2.5 * usual
    is_gap[1:] &= steps[:-1] + steps[1:] > 2.5 * usual
    # Rows that arrive in bursts have many long steps, and none of them is missing.
    if is_gap.mean() > _MAX_GAPS:
        is_gap = steps > _MAX_DISORDER * steps.mean()
    if np.ptp(even := steps[~is_gap]) > 0.1 * usual:
        remarks.append(f"uneven, from {even.min():.3g} to {even.max():.3g} s")
    if is_gap.any():
        remarks.append(f"gaps: {is_gap.sum():,}, the longest of {steps.max():.3g} s")
    dt = float(f"{even.mean():.6g}")
    return RowTimes(rows, time - time[0], dt, np.append(False, is_gap) | restarts, remarks)


def _spread(time: np.ndarray) -> np.ndarray:
    """Spreads the rows that share a time evenly up to the next time."""
    ticks, firsts = np.unique(time, return_index=True)
    step = (ticks[-1] - ticks[0]) / firsts[-1]
    end = ticks[-1] + step * (len(time) - firsts[-1])
    return np.interp(np.arange(len(time)), [*firsts, len(time)], [*ticks, end])

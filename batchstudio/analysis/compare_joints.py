"""Aligns a robot's log with a simulation in time, and gives each joint's error and lag."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.analysis import c_steps, skeleton
from batchstudio.analysis.deployment.pair import matched
from batchstudio.analysis.history import History
from batchstudio.analysis.measures.drives import drives_of
from batchstudio.analysis.wording import counted, listed
from batchstudio.history.memory_store import begins_episode
from batchstudio.history.schema import channels, labels, state
from batchstudio.history.schema.json_text import Json

TARGETS, POSITIONS, STARTS = "targets", "positions", "starts"

_MIN_ROWS = 10
# Signals are compared at so many points in the shorter step, and at no more than so many in all.
_POINTS_PER_STEP, _MAX_POINTS = 4, 1 << 17
# A misfit is 0 for signals that agree, and 1 for unrelated ones. Below these, two are the same.
_SAME = {TARGETS: 0.05, POSITIONS: 0.4}
_SAME_MOTION = 0.3
# In seconds.
_MAX_LAG = 0.3
# A signal whose standard deviation is lower than this, in radians or metres, stands still.
_STILL = 1e-3


class JointDifference(NamedTuple):
    """How one joint's position in `b` differs from that in `a`, in radians or metres.

    Attributes:
        error: The root mean square of `b - a`.
        peak: The largest size of `b - a`.
        offset: The mean of `b - a`, once the lag is taken out.
        lag: The seconds by which it moves later in `b`. It is None if it does not move, or if the
            two motions are not alike.
        gain: How far it moves in `b` for a move of 1 in `a`. It is None if it does not move in `a`.
        residual: What is left of `error` once the lag and the offset are taken out.
    """

    error: float
    peak: float
    offset: float
    lag: float | None
    gain: float | None
    residual: float


@dataclasses.dataclass(frozen=True)
class JointComparison:
    """How the joints of `b` move against those of `a`. Printing it gives a table.

    Attributes:
        aligned_by: `targets`, or else `positions`, or else `starts`.
        shift: The seconds from its first row at which `b` has the moment of the first row of `a`.
        seconds: For how long the two overlap.
        joints: The differences by the joints' names in `a`, the largest error first.
        note: What was left out, and what the alignment cannot show.
    """

    aligned_by: str
    shift: float
    seconds: float
    joints: dict[str, JointDifference]
    note: str

    def to_json(self) -> dict[str, Json]:
        joints = {name: each._asdict() for name, each in self.joints.items()}
        return {**dataclasses.asdict(self), "joints": joints}

    def __str__(self) -> str:
        rows = [("joint", "error", "peak", "offset", "lag", "gain", "residual")]
        for name, each in self.joints.items():
            sizes = f"{each.error:.4f}", f"{each.peak:.4f}", f"{each.offset:+z.4f}"
            lag = "-" if each.lag is None else f"{1000 * each.lag:+z.0f} ms"
            gain = "-" if each.gain is None else f"{each.gain:z.2f}"
            rows.append((name, *sizes, lag, gain, f"{each.residual:.4f}"))
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            f"Aligned by their {self.aligned_by}: the first begins at {self.shift:z.3f} s of the "
            f"second, and they overlap for {self.seconds:.2f} s.",
            *filter(None, [self.note]),
            "",
            *("  ".join([name.ljust(first), *map(str.rjust, row, widths)]) for name, *row in rows),
            "",
            "Each is the second less the first, in rad or m. With a positive lag, the second moves "
            "later.\nThe residual is the error without the lag and the offset.",
        ]
        return errors.printable("\n".join(lines))


class _Signals(NamedTuple):
    """`[rows, joints]` values at some seconds. A value that is not known is NaN."""

    time: np.ndarray
    values: np.ndarray
    dt: float

    def of(self, joints: list[int]) -> "_Signals":
        return self._replace(values=self.values[:, joints])

    def at(self, time: np.ndarray, joint: int) -> np.ndarray:
        """Returns a joint's values at other times, with NaN outside the rows and in a long gap."""
        values = np.interp(time, self.time, self.values[:, joint], np.nan, np.nan)
        steps = np.diff(self.time)
        is_gap = steps > 3.5 * self.dt
        row = np.searchsorted(self.time, time).clip(1, len(steps)) - 1
        return np.where(is_gap[row], np.nan, values)


class _Track(NamedTuple):
    """One of the two histories. Its signals have a column for each name."""

    names: list[str]
    positions: _Signals
    targets: _Signals
    note: str


def compare(a: History, b: History) -> JointComparison:
    """Compares two histories of which one is a log, as `batchstudio.compare` describes."""
    first, second = _side(a, "first"), _side(b, "second")
    pairs = matched(dict(enumerate(first.names)), dict(enumerate(second.names)))
    if not pairs:
        raise errors.Error(
            f"The two have no joint in common. The first has {listed(first.names)}, and the second "
            f"{listed(second.names)}. Open both with the same robot's model."
        )
    ours, theirs = list(pairs), list(pairs.values())
    positions = first.positions.of(ours), second.positions.of(theirs)
    targets = first.targets.of(ours), second.targets.of(theirs)
    aligned_by, shift, notes = _alignment(targets, positions)
    start, end = max(0.0, -shift), min(positions[0].time[-1], positions[1].time[-1] - shift)
    time = np.arange(start, end, _spacing(*positions))
    joints = {
        first.names[own]: found
        for index, own in enumerate(ours)
        if (found := _difference(positions, index, time, shift, aligned_by != STARTS))
    }
    lacking = [name for name in first.names if name not in joints]
    lacking += [name for index, name in enumerate(second.names) if index not in theirs]
    if lacking:
        notes.append(f"These joints are left out, since only one has them: {listed(lacking)}.")
    return JointComparison(
        aligned_by,
        shift,
        float(end - start),
        dict(sorted(joints.items(), key=lambda each: -each[1].error)),
        " ".join(filter(None, [first.note, second.note, *notes])),
    )


def _side(history: History, which: str) -> _Track:
    """Reads a log, or the longest episode of a simulation's first env."""
    env, has_others = history.env_ids[history.store.typical[0]], history.num_envs > 1
    history = history.snapshot([env])
    origin, model = history.store.origin, history.store.origin.models.nominal
    rows = history.store.request(np.asarray(history.steps), np.zeros(1, int)).result()[:, 0]
    # A log's gaps end no episode.
    episodes = np.zeros(len(rows), int) if origin.logged else np.cumsum(begins_episode(rows))
    kept = np.flatnonzero(episodes == np.bincount(episodes).argmax())
    if len(kept) < _MIN_ROWS:
        raise errors.Error(
            f"The {which} has {counted(len(kept), 'row')} in one piece, and aligning two motions "
            f"takes {_MIN_ROWS}. Give a longer one."
        )
    note = ""
    if has_others or len(kept) < len(rows):
        steps = history.steps[kept[0]], history.steps[kept[-1]]
        note = f"Of the {which}, env {env} is compared, over steps {steps[0]:,} to {steps[1]:,}."

    joints = skeleton.scalar_joints(model)
    positions = rows["qpos"][:, model.jnt_qposadr[joints]].astype(float)
    positions[~(np.abs(positions) < state.LIMIT)] = np.nan
    targets = np.full_like(positions, np.nan)
    # A target holds for a step, so it stands for the middle of that step.
    middle = origin.dt / 2
    if channels.JOINT_TARGET in history.channels:
        targets = rows[channels.JOINT_TARGET].astype(float)
    elif drives := drives_of(history):
        targets[:, np.searchsorted(joints, drives.joints)] = drives.target[:, 0]
        # A row that we have recorded has the `ctrl` that led to it, and the first has none.
        is_ours = not origin.is_from_arrays or channels.CTRL_SUBSTEPS in history.channels
        if is_ours or _ctrl_has_led(model, rows[kept], origin.dt):
            middle, targets[rows["episode_step"] == 0] = -middle, np.nan
    time = rows["time"][kept] - rows["time"][0] if origin.logged else origin.dt * (kept - kept[0])
    names = [labels.name_of(model, "joint", joint) for joint in joints.tolist()]
    unlogged = origin.unlogged_joints
    known = [index for index, name in enumerate(names) if name not in unlogged]
    return _Track(
        [names[index] for index in known],
        _Signals(time, positions[kept], origin.dt).of(known),
        _Signals(time + middle, targets[kept], origin.dt).of(known),
        note,
    )


def _ctrl_has_led(model: mujoco.MjModel, rows: np.ndarray, dt: float) -> bool:
    """Returns whether physics shows that a user has taken each row after the step of its `ctrl`."""
    data, substeps = mujoco.MjData(model), state.substeps(model, dt)

    def gap(row: int, inputs: int) -> float:
        qpos = c_steps.stepped(model, data, rows[inputs], substeps, rows[row - 1])
        return float(np.abs(qpos - rows["qpos"][row]).max())

    tried = np.linspace(1, len(rows) - 1, _MIN_ROWS).astype(int).tolist()
    return bool(np.mean([2 * gap(row, row) < gap(row, row - 1) for row in tried]) > 0.5)


def _spacing(a: _Signals, b: _Signals) -> float:
    return max(min(a.dt, b.dt) / _POINTS_PER_STEP, (a.time[-1] + b.time[-1]) / _MAX_POINTS)


def _alignment(
    targets: tuple[_Signals, _Signals], positions: tuple[_Signals, _Signals]
) -> tuple[str, float, list[str]]:
    """Returns by what the two are aligned, the shift, and sentences on what that leaves open."""
    notes = []
    for kind, (a, b) in ((TARGETS, targets), (POSITIONS, positions)):
        spacing = _spacing(a, b)
        grids = [np.arange(0, each.time[-1], spacing) for each in (a, b)]
        columns = ((a.at(grids[0], j), b.at(grids[1], j)) for j in range(a.values.shape[1]))
        misfits, overlaps = _misfits(columns, len(grids[0]), len(grids[1]))
        misfits[overlaps < overlaps.max() / 2] = np.inf
        if misfits.min() < _SAME[kind]:
            shifts = spacing * np.arange(1 - len(grids[0]), len(grids[1]))
            # Of the shifts that fit, take the longest overlap, and then the nearest starts.
            fitting = _best(misfits)
            longest = fitting[overlaps[fitting] > 0.98 * overlaps[fitting].max()]
            best = longest[np.abs(shifts[longest]).argmin()]
            if len(fitting) > 1:
                notes.append(f"The {kind} repeat, so other shifts fit as well as this one.")
            if kind == POSITIONS:
                notes.append(
                    "So a delay that all joints share is in the shift, and not in the lags."
                )
            return kind, float(shifts[best] + spacing * _refined(misfits, best)), notes
        if kind == POSITIONS:
            notes.append("Their motions are not alike at any shift, so no lag is given.")
        elif np.isfinite(misfits.min()):
            notes.append("Their targets are not the same at any shift.")
        else:
            notes.append("No joint has a target that moves in both.")
    return STARTS, 0.0, notes


def _misfits(
    columns: Iterator[tuple[np.ndarray, np.ndarray]], first: int, second: int
) -> tuple[np.ndarray, np.ndarray]:
    """Compares pairs of signals of those lengths, at each shift of the second from `1 - first` on.

    Returns:
        The variance of their difference over the sum of their own, or infinity where they do not
        move. And how many points overlap.
    """
    size = 1 << (first + second).bit_length()
    squares, (shared, overlaps) = np.zeros((2, 2, first + second - 1))
    for x, y in columns:
        if not (np.isfinite(x).any() and np.isfinite(y).any()):
            continue
        left, right = (np.fft.rfft(_powers(each), size) for each in (x[::-1], y))
        sums = np.fft.irfft(left[[0, 1, 2, 0, 0, 1]] * right[[0, 0, 0, 1, 2, 1]], size)
        count, sum_x, sum_xx, sum_y, sum_yy, sum_xy = sums[:, : len(overlaps)]
        count = count.round().clip(1)
        squares += [sum_xx - sum_x**2 / count, sum_yy - sum_y**2 / count]
        shared += sum_xy - sum_x * sum_y / count
        overlaps = np.maximum(overlaps, count)
    own = squares.sum(axis=0)
    moves = squares.min(axis=0) > _STILL**2 * overlaps
    return 1 - np.divide(2 * shared, own, np.full(len(own), -np.inf), where=moves), overlaps


def _powers(values: np.ndarray) -> np.ndarray:
    """Returns the powers 0, 1 and 2 of a signal less its mean, with 0 where it is not known."""
    is_known = np.isfinite(values)
    centred = np.where(is_known, values - values[is_known].mean(), 0)
    return np.stack([is_known, centred, centred**2])


def _best(misfits: np.ndarray) -> np.ndarray:
    """Returns the lowest point of each valley that is about as low as the lowest."""
    low = np.flatnonzero(misfits <= 1.5 * max(misfits.min(), 0) + 1e-3)
    valleys = np.split(low, np.flatnonzero(np.diff(low) > 1) + 1)
    return np.array([each[misfits[each].argmin()] for each in valleys])


def _refined(misfits: np.ndarray, best: int) -> float:
    """Returns how far from a lowest point the parabola through it and its neighbours is lowest."""
    if not (0 < best < len(misfits) - 1 and np.isfinite(misfits[best - 1 : best + 2]).all()):
        return 0.0
    before, at, after = misfits[best - 1 : best + 2]
    return float((before - after) / max(2 * (before - 2 * at + after), 1e-15))


def _difference(
    positions: tuple[_Signals, _Signals], joint: int, time: np.ndarray, shift: float, has_lag: bool
) -> JointDifference | None:
    """Compares one joint at some times of the first. It returns None if too little is known."""
    a, b = positions
    x, y = a.at(time, joint), b.at(time + shift, joint)
    error = (y - x)[np.isfinite(y - x)]
    if len(error) < _MIN_ROWS:
        return None
    lag = _lag(x, y, time[1] - time[0]) if has_lag else None
    y = b.at(time + shift + (lag or 0), joint)
    x, y = (each[np.isfinite(y - x)] for each in (x, y))
    return JointDifference(
        error=math.sqrt(np.mean(error**2)),
        peak=float(np.abs(error).max()),
        offset=float(np.mean(y - x)),
        lag=lag,
        gain=float(np.mean((x - x.mean()) * y) / x.var()) if x.std() > _STILL else None,
        residual=float(np.std(y - x)),
    )


def _lag(x: np.ndarray, y: np.ndarray, spacing: float) -> float | None:
    """Returns the seconds by which `y` follows `x`, if the two move alike."""
    if min(np.nanstd(x), np.nanstd(y)) < _STILL:
        return None
    # A joint that moves less far is no later for that.
    misfits, _ = _misfits(iter([(x / np.nanstd(x), y / np.nanstd(y))]), len(x), len(y))
    reach = min(round(_MAX_LAG / spacing), len(x) // 4)
    misfits = misfits[len(x) - 1 - reach : len(x) + reach]
    # A rhythm that is mirrored looks like one that is half a period late.
    if misfits.min() > _SAME_MOTION or misfits[reach] > 2 - _SAME_MOTION:
        return None
    fitting = _best(misfits)
    best = int(fitting[np.abs(fitting - reach).argmin()])
    is_inside = 0 < best < 2 * reach
    return float(spacing * (best - reach + _refined(misfits, best))) if is_inside else None

"""Makes a history's channels from a table's columns, and says what was matched."""

import contextlib
import json
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.origin import Tags
from batchstudio.history.recording import rollouts
from batchstudio.history.recording.logs import clock, columns, poses
from batchstudio.history.recording.logs.clock import RowTimes
from batchstudio.history.recording.logs.columns import (
    BASE_ANG_VEL,
    BASE_EULER,
    BASE_POS,
    BASE_QUAT,
    JOINT_POS,
    JOINT_VEL,
    NUMBERED_QUAT,
)
from batchstudio.history.recording.logs.tables import TextTable
from batchstudio.history.recording.rollouts import Stated
from batchstudio.history.schema import channels

OTHER_COLUMNS = "column/"
"""The start of the names of the channels that keep the columns which were not matched."""

_SIZES = {BASE_POS: 3, BASE_QUAT: 4, NUMBERED_QUAT: 4, BASE_EULER: 3, BASE_ANG_VEL: 3}
_MEASURED = JOINT_POS, JOINT_VEL, BASE_POS, BASE_ANG_VEL
_MAX_LISTED = 6
# An angle that is this far beyond its joint's range, in radians, was not logged in radians.
_FAR_BEYOND = math.tau
# These are shares of the rows.
_MOSTLY, _CLEARLY_MORE = 0.8, 0.2


class OpenedLog(NamedTuple):
    """A table's or a motion's channels, as `[steps, ...]`, with what is known about them."""

    arrays: dict[str, np.ndarray]
    stated: Stated
    tags: Tags


def of_table(table: TextTable, model: mujoco.MjModel, stated: Stated) -> OpenedLog:
    if stated.axes not in (None, "steps"):
        raise errors.Error("--axes is not for a table, whose rows are the steps of one env.")
    if stated.dt is not None:
        validation.positive("dt", stated.dt)
    if stated.quat_order is not None:
        validation.names_among("order of quaternions", [stated.quat_order], ("wxyz", "xyzw"))
    return _TableReader(table, model, stated).log()


class _TableReader:
    """Reads one table. It notes what it does, for the tag `columns`."""

    def __init__(self, table: TextTable, model: mujoco.MjModel, stated: Stated) -> None:
        self._table, self._model, self._stated = table, model, stated
        self._joints = columns.joint_names(model)
        self._names = table.names or self._names_by_place()
        # For each quantity, the column of each of its numbers.
        self._found: dict[str, dict[int, int]] = {}
        self._meanings = columns.meanings(model, self._names)
        for column, meaning in self._meanings.items():
            if any(table.cells[column]):
                self._found.setdefault(meaning.quantity, {})[meaning.index] = column
        self._used: set[int] = set()
        self._num_filled = 0
        self._report: dict[str, str] = {}
        self._clock = self._read_clock()

    def log(self) -> OpenedLog:
        model = self._model
        arrays = {name: self._vector(name) for name in columns.VECTORS if name in self._found}
        if "action" in arrays:
            # A logger writes an action beside its observation. Ours is in the row that it led to.
            arrays["action"] = np.roll(arrays["action"], 1, axis=0)
            arrays["action"][0] = arrays["action"][self._clock.follows_gap] = 0
        if "qpos" in arrays:
            logged, unlogged = poses.parts_of(model, "qvel" in arrays), []
            self._complete_state(arrays)
        else:
            logged, unlogged = self._add_state(arrays)
        for name in (channels.JOINT_TARGET, channels.JOINT_TORQUE):
            if name in self._found:
                arrays[name] = self._of_joints(name)
                logged.append(name)
        arrays |= self._other_columns()
        # What a row follows is not known after a gap, as it is not at the start of an episode.
        rows = np.arange(len(self._clock.rows))
        since = rows - np.maximum.accumulate(rows * self._clock.follows_gap)
        arrays |= {"time": self._clock.time, "episode_step": since.astype(np.int32)}
        if self._num_filled:
            self._report["empty cells"] = f"{self._num_filled:,}, filled from their neighbours"
        if self._table.was_cut:
            self._report["last line"] = "left out, since it is cut short"
        tags = {
            channels.LOGGED: ",".join(logged),
            channels.UNLOGGED_JOINTS: json.dumps(unlogged),
            channels.COLUMNS: self._report,
        }
        return OpenedLog(arrays, Stated(self._clock.dt, "steps", "wxyz"), tags)

    def _names_by_place(self) -> list[str]:
        """Returns names for the columns of a table that has no header."""
        count, nq = len(self._table.cells), self._model.nq
        names = [f"qpos_{index}" for index in range(nq)]
        if count == nq + 1 and (np.diff(self._table.numbers(0)) > 0).all():
            return ["time", *names]
        if count != nq:
            raise errors.Error(
                f"{self._table.path} has no header, and {count} columns. Without a header, it must "
                f"have the {nq} of this model's qpos. Add a header with the joints' names: "
                f"{_listed(self._joints)}."
            )
        return names

    def _read_clock(self) -> RowTimes:
        table, dt, count = self._table, self._stated.dt, len(self._table.lines)
        if dt is not None:
            found = RowTimes.even(count, dt, "as given")
        elif columns.TIME not in self._found or count == 1:
            dt = self._model.opt.timestep
            found = RowTimes.even(
                count, dt, "assumed to be the model's timestep (to set it, give --dt)"
            )
        else:
            column = self._found[columns.TIME][0]
            seconds, unit = clock.seconds_of(table, column, self._meanings[column].scale)
            for nanoseconds in self._found.get(columns.NANOSECONDS, {}).values():
                if (values := table.numbers(nanoseconds).filled(np.nan) * 1e-9).max() < 1:
                    seconds = seconds + values
            found = clock.of_rows(table, seconds)
            found.remarks.insert(0, f"from {self._names[column]}, in {unit}")
        for quantity in (columns.TIME, columns.NANOSECONDS):
            self._used.update(self._found.get(quantity, {}).values())
        self._report["time"] = f"a row every {found.dt:g} s, {'; '.join(found.remarks)}"
        return found

    def _values(self, column: int) -> np.ndarray:
        """Returns a column in SI units. Only a measurement's empty cells are interpolated."""
        given, meaning = self._table.numbers(column)[self._clock.rows], self._meanings[column]
        values, time = given.filled(np.nan), self._clock.time
        known = np.flatnonzero(~np.ma.getmaskarray(given))
        if 0 < len(known) < len(values):
            self._num_filled += len(values) - len(known)
            if meaning.quantity in _MEASURED:
                values = np.interp(time, time[known], values[known])
            else:
                last = np.searchsorted(known, np.arange(len(values)), side="right") - 1
                values = values[known[last.clip(0)]]
        self._used.add(column)
        return values * (meaning.scale or 1)

    def _vector(self, quantity: str) -> np.ndarray:
        """Returns the columns of a quantity that must have all its numbers, as `[steps, size]`."""
        found, model = self._found[quantity], self._model
        first = int(min(found) == 1 and quantity in columns.VECTORS)
        sizes = _SIZES | {"qpos": model.nq, "qvel": model.nv, "ctrl": model.nu}
        size = sizes.get(quantity, len(found))
        names = [self._names[found[index]] for index in sorted(found)]
        if sorted(found) != list(range(first, first + size)):
            lacking = min({*range(first, first + size + 1)} - {*found})
            raise errors.Error(
                f"{self._table.path} has {len(found)} columns of {quantity}: {_listed(names)}. "
                + (f"It needs {size}." if quantity in sizes else f"Number {lacking} is missing.")
                + " Log all of them, or rename those that hold something else."
            )
        text = ", ".join(names) if size <= 4 else f"{names[0]} to {names[-1]}"
        self._report[quantity] = text if self._table.names else f"the {size} columns, in its order"
        return np.stack([self._values(found[index]) for index in sorted(found)], axis=1)

    def _of_joints(self, quantity: str) -> np.ndarray:
        """Returns `[steps, hinges and slides]`, with NaN for a joint that has no column."""
        found = self._found.get(quantity, {})
        values = np.full((len(self._clock.rows), len(self._joints)), np.nan)
        for joint, column in found.items():
            values[:, joint] = self._values(column)
        if found:
            first = min(found)
            text = f"{len(found)} of {len(self._joints)} joints, such as {self._joints[first]} "
            lacking = [name for joint, name in enumerate(self._joints) if joint not in found]
            self._report[quantity] = f"{text}from {self._names[found[first]]}" + (
                f"; none for {_listed(lacking)}" if lacking else ""
            )
        return values

    def _complete_state(self, arrays: dict[str, np.ndarray]) -> None:
        """Puts the quaternions of a whole `qpos` in MuJoCo's order, and adds a missing `qvel`."""
        model, order = self._model, self._stated.quat_order
        if (base := poses.base_joint(model)) is not None:
            self._report["qpos"] += f", with quaternions as {order or 'wxyz'}"
            given = arrays["qpos"][:, model.jnt_qposadr[base] + np.arange(3, 7)]
            own, other = (poses.is_upright(np.roll(given, by, axis=1)).mean() for by in (0, 1))
            # Retargeted motions have w last, and their model often has no floor to show it.
            if order is None and other > _MOSTLY > own + _CLEARLY_MORE:
                raise rollouts.seems_xyzw("the base is upright")
        given = {name: arrays[name][:, None] for name in ("qpos", "qvel") if name in arrays}
        arrays["qpos"] = rollouts.in_mujocos_order(model, given, order, self._clock.dt)["qpos"][
            :, 0
        ]
        if "qvel" not in arrays:
            arrays["qvel"] = poses.differences(model, arrays["qpos"], self._clock.time)
            self._report["velocities"] = "computed from the positions"

    def _add_state(self, arrays: dict[str, np.ndarray]) -> tuple[list[str], list[str]]:
        """Adds `qpos` and `qvel`. Returns what is logged, and the joints that are not."""
        model, found = self._model, self._found
        if JOINT_POS not in found:
            raise errors.Error(
                f"No column of {self._table.path} is the position of a joint of this model. The "
                f"columns are {_listed(self._names)}, and the joints are {_listed(self._joints)}. "
                "Name the columns after the joints, since a number does not say which joint it is, "
                "or give another --model."
            )
        parts = {JOINT_POS: self._of_joints(JOINT_POS)}
        self._check_radians(parts[JOINT_POS])
        if JOINT_VEL in found:
            parts[JOINT_VEL] = self._of_joints(JOINT_VEL)
        if poses.base_joint(model) is not None:
            parts |= self._of_base()
        has_rate = np.isin(np.arange(len(self._joints)), [*found.get(JOINT_VEL, ())])
        has_position = np.isin(np.arange(len(self._joints)), [*found[JOINT_POS]])
        if (has_position & ~has_rate).any():
            self._report["velocities"] = "computed from the positions, where they have no column"
        state = poses.state_of(model, parts, self._clock.time, has_position, has_rate)
        arrays["qpos"], arrays["qvel"] = state[0], arrays.get("qvel", state[1])
        return list(parts), [
            name for name, has in zip(self._joints, has_position, strict=True) if not has
        ]

    def _of_base(self) -> dict[str, np.ndarray]:
        found, parts = self._found, {}
        whole = [name for name, size in _SIZES.items() if len(found.get(name, ())) == size]
        if BASE_QUAT in found:
            parts[BASE_QUAT] = self._vector(BASE_QUAT)
        elif BASE_EULER in whole:
            parts[BASE_QUAT] = poses.of_euler(angles := self._vector(BASE_EULER))
            if np.nanmax(np.abs(angles)) > math.tau + 0.1:
                raise self._not_radians(found[BASE_EULER][int(np.nanargmax(np.abs(angles)) % 3)])
        elif NUMBERED_QUAT in whole:
            parts[BASE_QUAT] = self._in_order(self._vector(NUMBERED_QUAT))
        parts |= {name: self._vector(name) for name in (BASE_ANG_VEL, BASE_POS) if name in whole}
        if BASE_POS not in parts:
            how = "in the air" if BASE_QUAT in parts else "upright in the air"
            self._report["base"] = f"held {how}, so nothing is known about contacts"
        return parts

    def _in_order(self, quaternions: np.ndarray) -> np.ndarray:
        """Returns quaternions whose columns are numbered, as w, x, y, z."""
        readings = {"wxyz": quaternions, "xyzw": np.roll(quaternions, 1, axis=1)}
        first = quaternions.any(axis=1).argmax()
        upright = [order for order, each in readings.items() if poses.is_upright(each[first])]
        order = self._stated.quat_order or (upright[0] if len(upright) == 1 else None)
        if order is None:
            raise errors.Error(
                f"The columns {self._report[NUMBERED_QUAT]} of {self._table.path} do not say which "
                "is w. Give --quat-order wxyz or xyzw (in Python, quat_order=), or end their names "
                "in w, x, y and z."
            )
        why = "" if self._stated.quat_order else ", since only then the base starts upright"
        self._report[BASE_QUAT] = f"{self._report.pop(NUMBERED_QUAT)}, as {order}{why}"
        return readings[order]

    def _check_radians(self, positions: np.ndarray) -> None:
        """Refuses a table in which many angles are far out of range, and have no unit."""
        ids, found = columns.scalar_joints(self._model), self._found[JOINT_POS]
        is_hinge = self._model.jnt_type[ids] == int(mujoco.mjtJoint.mjJNT_HINGE)
        is_limited = is_hinge & self._model.jnt_limited[ids].astype(bool)
        reach = np.abs(self._model.jnt_range[ids]).max(axis=1) + _FAR_BEYOND
        # A few wild rows are a fault of the robot or its logger, which `explain` should see.
        is_beyond = is_limited & ((np.abs(positions) > reach).mean(axis=0) > 0.5)
        beyond = [c for j, c in found.items() if is_beyond[j] and self._meanings[c].scale is None]
        if 4 * len(beyond) > is_limited[list(found)].sum():
            raise self._not_radians(beyond[0])

    def _not_radians(self, column: int) -> errors.Error:
        name = self._names[column]
        return errors.Error(
            f"The column {name!r} of {self._table.path} reaches "
            f"{np.nanmax(np.abs(self._values(column))):.4g}, which is too much for radians. Put "
            f"the unit in the name of each column of angles and their rates, as in {name}_deg or "
            f"{name}_rad."
        )

    def _other_columns(self) -> dict[str, np.ndarray]:
        """Returns the columns of numbers that were not matched, so that they can be plotted."""
        others = {name: c for c, name in enumerate(self._names) if name and c not in self._used}
        if others:
            self._report["not matched"] = _listed(others)
        found = {}
        for name, column in others.items():
            with contextlib.suppress(errors.Error):
                values = self._table.numbers(column).filled(np.nan)
                found[OTHER_COLUMNS + name] = values[self._clock.rows]
        return found


def _listed(names: Iterable[str]) -> str:
    every: Sequence[str] = list(names)
    more = f" and {len(every) - _MAX_LISTED:,} more" if len(every) > _MAX_LISTED else ""
    return ", ".join(name[:80] for name in every[:_MAX_LISTED]) + more

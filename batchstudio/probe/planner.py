"""Decides which channels a probe's ring has, and how long it is."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.base.machine import size_text
from batchstudio.history.ring import packing
from batchstudio.history.ring.library import Library
from batchstudio.history.schema import autoreset, labels, state
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema.arrays import Array, dtype_name, to_numpy
from batchstudio.probe import inputs, step_clock
from batchstudio.probe.faults import Faults
from batchstudio.probe.row_maker import Row, RowMaker, TextCondition
from batchstudio.probe.settings import EnvDescription, ProbeOptions, this_rank
from batchstudio.probe.tape import Plan

# The observations give way, where the ring would be shorter than this with them.
_MIN_SECONDS_WITH_OBS = 1.0
_MIN_ROWS = 2
MAX_BLOCK_STEPS = 32
"""The most steps of a block, unless the batch is so small that it has fewer rows than the next."""
_SMALL_BLOCK_ROWS = 4096
_MAX_BLOCK_BYTES = 256 << 20
# A block exists as an adapter's buffers, as its finished rows, and as its signals side by side.
_COPIES_OF_A_BLOCK = 3
# For each row, a ranking or the log's sums work with this much, and 4 bytes for each scalar.
_QUERY_BYTES = 32
# Each new plan moves the whole ring, so a loop that keeps inventing channels is not followed.
_MAX_PLANS = 32

Form = Literal["rows", "blocks", "tape"]
"""How the ring is written: by `record`, by `add`, or inside compiled code."""


class Room(NamedTuple):
    """The free and the total bytes of a device's memory, and the device's name."""

    free: int
    total: int
    place: str

    @property
    def budget(self) -> int:
        """The most that a probe takes by default. The trainer's networks may not exist yet."""
        return min(self.total // 10, self.free // 4)


class _Common(NamedTuple):
    """What all the plans of one probe have in common."""

    description: EnvDescription
    library: Library
    room: Room
    form: Form


class Planner:
    """Plans a ring for the first row, and again if later rows show that plan to be wrong.

    Attributes:
        options: The user's options.
        plan: The newest plan.
        images: The channels that have been left out because they are images.
        block_steps: The most rows that one block may have.
    """

    _common: _Common

    def __init__(self, options: ProbeOptions, faults: Faults) -> None:
        self.options = options
        self.plan: Plan | None = None
        self.images: set[str] = set()
        self.block_steps = 1
        self._faults = faults
        self._clock: step_clock.StepClock | None = None
        self._times: list[np.ndarray] = []
        self._last_kinds: set[tuple[object, ...]] = set()
        self._plans_left = _MAX_PLANS

    def keeps(self, name: str, value: object) -> bool:
        """Returns whether to record a channel, given as `[envs, ...]`. Images are left out."""
        name = name.removeprefix(naming.OFFERED)
        if not self.options.images and inputs.is_image(name, value):
            self.images.add(name)
        return name not in self.images

    def begin(
        self,
        description: EnvDescription,
        first: inputs.FirstRow,
        library: Library,
        room: Room,
        form: Form,
    ) -> Plan:
        """Makes the first plan. Raises `Error` if the `history` that was asked for does not fit."""
        self._common = _Common(description, library, room, form)
        if description.dt is None and "time" in first.arrays and form != "blocks":
            on_known = self._announce if form == "tape" else lambda: None
            self._clock = step_clock.StepClock(description.step_seconds, on_known)
        self.plan = self._plan_for(first)
        self.block_steps = self._block_steps(self.plan)
        if self._clock is None:
            self._announce()
        return self.plan

    def revise(self, values: Mapping[str, object], adopt: Callable[[Plan], None]) -> None:
        """Has a Python loop `adopt` a new plan, if the row that it is about to write needs one."""
        assert self.plan is not None
        first, clock = self.plan.first, self._clock
        qpos: Any = values.get("qpos", ())
        if tuple(np.shape(qpos)) != first.arrays["qpos"].shape:
            # It is no step of this batch.
            return
        if clock is not None and not clock.is_known:
            times = to_numpy(values.get("time", math.nan)).ravel()
            self._times.append(np.resize(times, self.plan.envs))
            clock.read(np.array(self._times))
        # The times are kept until the ring has its full length, so a failure is tried again.
        must_grow = clock is not None and clock.is_known and bool(self._times)
        # A list has no `dtype`, so it is looked at every time.
        kinds = {
            (name, getattr(value, "dtype", object()), getattr(value, "shape", None))
            for name, value in values.items()
        }
        if kinds != self._last_kinds:
            self._last_kinds = kinds
            (description, library, *_), keeps = self._common, self.keeps
            first = inputs.with_new_channels(description.model, first, values, library, keeps)
            first = inputs.with_wider_types(first, values, library, make_room_for_nan=True)
        if (must_grow or first is not self.plan.first) and self._plans_left:
            self._plans_left -= 1
            plan = self._plan_for(first)
            adopt(plan)
            self.plan = plan
            if must_grow:
                self._times.clear()
                self._announce()

    def revise_tape(self, values: Mapping[str, object]) -> None:
        """Takes the types of a tape's first `write`, if the arrays that `init` made have room."""
        old = self.plan
        assert old is not None
        first = inputs.with_wider_types(old.first, values, old.library, make_room_for_nan=False)
        if first is not old.first:
            layout = self._plan_for(first).layout
            fits = all(width <= old.widths.get(name, 0) for name, width in layout.widths.items())
            if fits and layout.fields.keys() == old.layout.fields.keys():
                self.plan = dataclasses.replace(old, first=first, layout=layout, room=old.widths)

    @property
    def _dt(self) -> float:
        return self._clock.seconds if self._clock else self._common.description.step_seconds

    def _plan_for(self, first: inputs.FirstRow) -> Plan:
        (description, library, _, form), options = self._common, self.options
        float_type = "float64" if dtype_name(first.arrays["qpos"]) == "float64" else "float32"
        at_rest = {
            part: library.convert(value if value.dtype == bool else value.astype(float_type))
            for part, value in state.defaults(description.model).items()
        }
        engine, resets = description.engine, None
        assert engine is not None
        # C MuJoCo runs on the host, so a step on a GPU has no need to look for its resets.
        if engine.backend == "mujoco" and library.place == "cpu":
            resets = autoreset.Detector(at_rest["qpos"], description.model.opt.timestep)
        when = self._incident_test()
        make_row = RowMaker(library, at_rest, self._dt, engine.overflows, when, resets)
        wanted = packing.capacity_for(options.seconds, self._dt)
        if options.history is None:
            wanted = max(wanted, description.min_steps)
        if form == "rows" and self._clock is not None and not self._clock.is_known:
            wanted = min(wanted, step_clock.ROWS)
        # After the first plan, these are stand-ins in NumPy.
        first = first._replace(arrays={n: library.convert(a) for n, a in first.arrays.items()})
        with _keeping_doubles(library, first, form):
            plan = Plan.of(first, make_row, wanted, options.saves_incidents)
        return self._shortened(dataclasses.replace(plan, clock=self._clock))

    def _shortened(self, plan: Plan) -> Plan:
        """Returns a plan that fits in the memory, with fewer channels or rows if need be."""
        (_, _, room, form), options = self._common, self.options
        wanted = least = plan.capacity
        if options.history is None:
            least = min(wanted, packing.capacity_for(_MIN_SECONDS_WITH_OBS, self._dt))
        if not options.obs or self._rows_that_fit(plan) < least:
            plan = plan.without_offered_obs()
        if form == "tape":
            plan = plan.with_room_for_floats()
        if options.history is not None:
            step_bytes = self._copies * plan.step_bytes
            if wanted * step_bytes <= room.free:
                return plan
            # Only the first row may raise. After it, the ring is shortened.
            if self.plan is None:
                raise packing.too_long(step_bytes, wanted, self._dt, room.free, room.place)
        capacity = min(wanted, max(self._rows_that_fit(plan), _MIN_ROWS))
        return dataclasses.replace(plan, capacity=capacity)

    @property
    def _copies(self) -> int:
        """How many rings exist at once. A trainer has its old tape until the new one is made."""
        return 2 if self._common.form == "tape" else 1

    def _block_steps(self, plan: Plan) -> int:
        """Returns the rows of a block. Its copies may take a quarter of the budget."""
        description, _, room, form = self._common
        # In NumPy, a block costs about 2 ms however few rows it has.
        of_small_batch = min(_SMALL_BLOCK_ROWS // plan.envs, description.min_steps)
        most_steps = max(MAX_BLOCK_STEPS, of_small_batch)
        most_bytes = min(_MAX_BLOCK_BYTES, room.budget // 4 // _COPIES_OF_A_BLOCK)
        steps = min(most_bytes // _given_bytes(plan), plan.capacity // 4, most_steps)
        return max(steps, 1) if form == "blocks" else 1

    def _rows_that_fit(self, plan: Plan) -> int:
        """Returns the longest ring within the budget, or for a given `history`, half the room."""
        room = self._common.room
        if self.options.history is not None:
            return room.free // 2 // (self._copies * plan.step_bytes)
        working = _COPIES_OF_A_BLOCK * self._block_steps(plan) * _given_bytes(plan)
        scalars = sum(not field.shape for field in plan.layout.fields.values())
        per_row = self._copies * plan.step_bytes + plan.envs * (_QUERY_BYTES + 4 * scalars)
        return (room.budget - working) // per_row

    def _incident_test(self) -> Callable[[Row], Array] | None:
        """Returns the test of `when=`. If it fails after the first row, the row is still kept."""
        when, (described, library, *_) = self.options.when, self._common
        if when is None:
            return None
        if isinstance(when, str):
            namer = functools.partial(labels.components, described.model, described.components)
            test = TextCondition(when, namer)
        else:
            test = functools.partial(library.test_each_env, when)

        def contained_test(row: Row) -> Array:
            if self.plan is None:
                return test(row)
            with self._faults.contained("test a row with when=, so it counts as not met"):
                return test(row)
            return library.full(row["qpos"].shape[:1], False, "bool")

        return contained_test

    def _announce(self) -> None:
        """Prints the ring's size, its length, and what it lacks. Only the first rank does."""
        plan, options = self.plan, self.options
        assert plan is not None
        line = (
            f"batchstudio: the ring keeps {(plan.capacity - 1) * self._dt:.3g} s of {plan.envs:,} "
            f"envs, in {size_text(plan.capacity * plan.step_bytes)} on {self._common.room.place}."
        )
        if plan.capacity < packing.capacity_for(options.seconds, self._dt):
            line += f" It is shorter than {options.seconds:g} s to leave memory for training."
        if self.images:
            line += (
                f" Images are left out: {', '.join(sorted(self.images))}. To record them, give "
                "images=True or --images."
            )
        if options.obs and not plan.layout.fields.keys() >= set(plan.offered_obs):
            line += " The observations are too large to record. They are still checked for NaN."
        if not this_rank().number:
            with self._faults.contained("print the ring's size"):
                errors.say(line, sys.stderr)


def _keeping_doubles(
    library: Library, first: inputs.FirstRow, form: Form
) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which JAX keeps NumPy's 64 bits. A tape has its program's precision."""
    if library.name != "JAX" or form == "tape":
        return contextlib.nullcontext()
    from batchstudio.probe import jax_sessions

    return jax_sessions.keeping_doubles(first.arrays.values())


def _given_bytes(plan: Plan) -> int:
    """Returns the size of one step's rows while they are made, with what is only checked."""
    return max(sum(np.asarray(like).nbytes for like in plan.first.arrays.values()), plan.step_bytes)

"""The calls from a compiled loop to the host (its Python process), by which a tape is read.

Python cannot read the arrays of a program that is running. So every few steps the program calls the
host. While the host has questions, the program loops: it takes one, computes the answer, and sends
it back. This file has the program's side of that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from numpy.typing import DTypeLike

from batchstudio.history.ring import queries, totals
from batchstudio.history.ring.queries import BAND_PERCENTILES, ConditionTable
from batchstudio.probe import step_clock
from batchstudio.probe.tape import Plan, Tape, first_hit

# The kinds of question. STOP ends the loop of questions, and TABLE sets a new breakpoint.
STOP, TABLE, INCIDENTS, BANDS, VALUES, RANK, EXTREMES, TOTALS, GATHER = range(9)

# An answer is sent in pieces of this size. On a CPU, a larger argument of a callback is copied by
# XLA's thread pool, whose threads may all be waiting.
_PIECE_BYTES = 64 << 10
# A question takes milliseconds, during which the trainer waits, so each one asks for a lot.
PAIRS = 4096  # (slot, env) pairs in one gather
_ANSWER_BYTES = 12 * _PIECE_BYTES
BAND_STEPS = 64
_TIMED_ENVS = 64
_STEP_BASE = 2**30
_Count = TypeVar("_Count", int, jax.Array)
_INT = jax.ShapeDtypeStruct((), np.int32)

Numbers = np.ndarray | Sequence[int]


class CheckState(NamedTuple):
    """What a tape remembers between two checks for incidents and breakpoint hits.

    Attributes:
        first: The step that row 0 was at the last check, as the two numbers of `split_step`.
        checked: The tape's `count` at the last check.
        muted: The `Tape.marks` that wait for a regular call, since incidents come in a flood.
        table: A viewer's breakpoint.
        met: Whether each env met the breakpoint in the last row that was checked.
    """

    first: jax.Array
    checked: jax.Array
    muted: jax.Array
    table: ConditionTable
    met: jax.Array

    @classmethod
    def blank(cls, envs: int) -> "CheckState":
        zeros = functools.partial(jnp.zeros, dtype=jnp.int32)
        return cls(zeros(2), zeros(()), zeros(()), ConditionTable.blank(), zeros(envs))

    def packed(self) -> jax.Array:
        """Returns it as one array, since a GPU launches a copy for each output of a cond."""
        clauses, limits, count = self.table
        parts = (
            self.first,
            self.checked,
            self.muted,
            count,
            clauses,
            limits.view(jnp.int32),
            self.met,
        )
        return jnp.concatenate([jnp.ravel(part) for part in parts], dtype=jnp.int32)

    @classmethod
    def unpacked(cls, packed: jax.Array) -> "CheckState":
        blank = ConditionTable.blank()
        ends = np.cumsum([2, 3, blank.clauses.size, blank.limits.size])
        first, (checked, muted, count), clauses, limits, met = jnp.split(packed, ends)
        limits = limits.view(jnp.float32).reshape(blank.limits.shape)
        table = ConditionTable(clauses.reshape(blank.clauses.shape), limits, count)
        return cls(first, checked, muted, table, met.astype(bool))


def split_step(step: int) -> tuple[int, int]:
    """Returns a step as two numbers that fit an int32."""
    return divmod(step, _STEP_BASE)


def first_step(plan: Plan, first: Sequence[int], checked: int, count: int) -> int:
    """Returns the step that a tape's row 0 is now, given its `CheckState` and its `count`."""
    high, low = first
    return high * _STEP_BASE + low + rows_dropped(plan, checked, count)


def counters(plan: Plan, tape: Tape) -> tuple[int, int, int]:
    """Returns the step of row 0, `checked` and `count`, of a tape that is outside any program."""
    state = CheckState.unpacked(tape.check_state.addressable_data(0).ravel())
    checked, count = int(state.checked), int(tape.count.addressable_data(0).ravel()[0])
    return first_step(plan, state.first.tolist(), checked, count), checked, count


def rows_dropped(plan: Plan, checked: _Count, count: _Count) -> _Count:
    """Returns by how much the rows' numbers have gone down since the last check: a lap, or 0."""
    return (checked > count) * plan.lap


class Question(NamedTuple):
    """One request from the host to the program, as arrays of fixed shapes.

    Attributes:
        op: The kind of question. For a gather, it is `GATHER` plus the index of the block.
        numbers: The integer arguments, whose meaning depends on `op`.
        percents: The percentiles, for `BANDS`.
        slots: The ring's slots to read.
        envs: For a gather, the position of the env that goes with each slot.
        table: The breakpoint, for `TABLE`.
    """

    op: Any
    numbers: Any
    percents: Any
    slots: Any
    envs: Any
    table: ConditionTable

    @classmethod
    def of(
        cls, plan: Plan, op: int, table: ConditionTable | None = None, **given: Numbers
    ) -> "Question":
        """Returns a question with the `given` fields padded with zeros to their fixed sizes."""

        def padded(name: str, size: int, kind: type) -> np.ndarray:
            array = np.zeros(size, kind)
            array[: len(given.get(name, ()))] = given.get(name, ())
            return array

        return cls(
            np.int32(op),
            padded("numbers", queries.RANK_QUERY_SIZE, np.int32),
            padded("percents", BAND_PERCENTILES, np.float32),
            padded("slots", max(PAIRS, plan.capacity), np.int32),
            padded("envs", PAIRS, np.int32),
            table or ConditionTable.blank(),
        )


class Callbacks(Protocol):
    """The Python callbacks of the program. None of them may raise."""

    @property
    def log_periods(self) -> Sequence[int]:
        """The log must read a tape whose count of rows is a multiple of any of these."""
        ...

    def arrive(self, news: jax.Array, *times: jax.Array) -> np.ndarray:
        """Takes a `CheckIn`. Returns the tape's `first` and `muted`, and whether questions wait.

        If the plan has a clock, it also gets the `time` of the newest rows, for some envs.
        """
        ...

    def next_question(self, device: jax.Array, turn: jax.Array) -> Question:
        """Waits for the next question to a device. `turn` only keeps the calls in order."""
        ...

    def take_answer(self, device: jax.Array, answer: list[jax.Array]) -> np.int32:
        """Receives the answer to the last question, in pieces. Returns the next `turn`."""
        ...


class CheckIn(NamedTuple):
    """What the program reports to the host at each call.

    Before each call, it checks the tape's new rows for incidents and breakpoint hits.

    Attributes:
        device: The index of the device, among those of this process.
        first_high: The first number of `CheckState.first` before this check.
        first_low: Its second number.
        count: The tape's `count`.
        checked: `CheckState.checked` before this check.
        due: Whether this is a regular call, which every device makes. Otherwise only this device
            calls, because of an incident or a hit.
        for_log: Whether the log must read now, since this call may be the tape's last.
        alarm: Whether there has been an incident since the last check.
        hit_row: The row at which the breakpoint has been met, or -1.
        hit_env: The position of the env that met it.
    """

    device: int
    first_high: int
    first_low: int
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    checked: int
    due: int
    for_log: int
    alarm: int
    hit_row: int
    hit_env: int


@jax.named_scope("batchstudio.answer")
def check_in_if_needed(
    plan: Plan, tape: Tape, device: jax.Array, every: int, host: Callbacks
) -> jax.Array:
    """Runs `check_in` once in `every` rows, and at once for an incident or a breakpoint hit.

    On a GPU each conditional, and each loop of unknown length, waits for the host. So all the rest
    of the work is inside a single conditional.

    Returns:
        The tape's new `check_state`.
    """
    multiples = (tape.count % period == 0 for period in host.log_periods)
    for_log = functools.reduce(jnp.logical_or, multiples, jnp.array(False))
    if every == 1:
        return check_in(plan, tape, device, host, for_log)
    due = ((tape.count - 1) % every == 0) | for_log
    state = CheckState.unpacked(tape.check_state)
    is_alarming = _has_incident(plan, tape, state.checked, state.muted)
    # At the end of a lap it calls in any case. Correcting for the lap here would cost two kernels.
    urgent = due | is_alarming | (state.checked > tape.count)

    def test_and_call_if_needed() -> jax.Array:
        hit, check_state = _test_breakpoint(plan, tape)
        call = functools.partial(
            _call_host, plan, tape, device, host, check_state, hit, due, for_log
        )
        return jax.lax.cond(urgent | (hit[0] >= 0), call, check_state.packed)

    has_breakpoint = state.table.count > 0
    return jax.lax.cond(urgent | has_breakpoint, test_and_call_if_needed, lambda: tape.check_state)


@jax.named_scope("batchstudio.answer")
def check_in(
    plan: Plan, tape: Tape, device: jax.Array, host: Callbacks, for_log: jax.Array
) -> jax.Array:
    """Tests the new rows, and serves the host. Returns the tape's new `check_state`."""
    hit, check_state = _test_breakpoint(plan, tape)
    return _call_host(plan, tape, device, host, check_state, hit, jnp.array(True), for_log)


def _has_incident(
    plan: Plan, tape: Tape, since: jax.Array, muted: jax.Array | int = 0
) -> jax.Array:
    """Returns whether any env has had an incident in the row `since` or later."""
    if not plan.finds_incidents:
        return jnp.array(False)
    return ((tape.incident_rows >= since) & ((muted == 0) | (tape.marks & ~muted != 0))).any()


def _test_breakpoint(plan: Plan, tape: Tape) -> tuple[jax.Array, CheckState]:
    """Tests the new rows against the breakpoint. Returns the hit's (row, env), and the state."""
    old = CheckState.unpacked(tape.check_state)
    checked = old.checked - rows_dropped(plan, old.checked, tape.count)
    in_ring = jnp.maximum(checked, tape.count - plan.capacity)
    since = jnp.where(old.table.count > 0, in_ring, tape.count)
    hit, met = map(
        jnp.asarray, first_hit(plan.layout, tape.blocks, old.table, old.met, since, tape.count)
    )
    return hit, old._replace(checked=tape.count, met=met)


def _call_host(
    plan: Plan,
    tape: Tape,
    device: jax.Array,
    host: Callbacks,
    check_state: CheckState,
    hit: jax.Array,
    due: jax.Array,
    for_log: jax.Array,
) -> jax.Array:
    """Reports to the host, and answers its questions until `STOP`. Returns the packed state."""
    shapes = jax.eval_shape(lambda: Question.of(plan, STOP))
    old = CheckState.unpacked(tape.check_state)

    # `turn` is the result of each call and an argument of the next, which keeps the calls in order.
    def answer(
        state: tuple[jax.Array, jax.Array, CheckState],
    ) -> tuple[jax.Array, jax.Array, CheckState]:
        _, turn, check_state = state
        question: Question = io_callback(host.next_question, shapes, device, turn)
        turn = jax.lax.switch(question.op, _answer_branches(plan, tape, question, device, host))
        new = question.op == TABLE
        table = jax.tree.map(lambda a, b: jnp.where(new, a, b), question.table, check_state.table)
        return (
            question.op != STOP,
            turn,
            check_state._replace(table=table, met=check_state.met & ~new),
        )

    alarm = _has_incident(plan, tape, old.checked - rows_dropped(plan, old.checked, tape.count))
    news = jnp.array([device, *old.first, tape.count, old.checked, due, for_log, alarm, *hit])
    reply_shape = jax.ShapeDtypeStruct((4,), np.int32)
    times = [] if plan.clock is None else [_newest_times(plan, tape)]
    reply = io_callback(host.arrive, reply_shape, news.astype(jnp.int32), *times)
    first, muted, has_questions = reply[:2], reply[2], reply[3] > 0
    turn = first[0]  # Any part of the reply will do, since it only orders the calls.
    state = has_questions, turn, check_state._replace(first=first, muted=muted)
    _, _, check_state = jax.lax.while_loop(lambda state: state[0], answer, state)
    return check_state.packed()


def _newest_times(plan: Plan, tape: Tape) -> jax.Array:
    """Returns `[steps, envs]` of `time`. While the tape is short, its first steps mean nothing."""
    field, count = plan.layout.fields["time"], min(step_clock.ROWS, plan.capacity)
    slots = (tape.count - count + jnp.arange(count)) % plan.capacity
    return tape.blocks[field.block][slots, :_TIMED_ENVS, field.start]


def _answer_branches(
    plan: Plan, tape: Tape, question: Question, device: jax.Array, host: Callbacks
) -> list[Callable[[], jax.Array | np.int32]]:
    """Returns, for each `op`, a function that computes the answer and sends it to the host."""
    numbers, slots = question.numbers, question.slots
    measure = plan.layout, tape.blocks, numbers

    def gathered(block: jax.Array) -> jax.Array:
        start, width, skip = numbers[:3]
        size = gather_size(block.dtype, block.shape[2])
        pair, column = jnp.divmod(skip + jnp.arange(size, dtype=jnp.int32), width)
        return block[slots[pair], question.envs[pair], start + column]

    def branch(work: Callable[..., Any], *given: object) -> Callable[[], jax.Array]:
        return lambda: io_callback(host.take_answer, _INT, device, _in_pieces(work(*given)))

    def no_answer() -> np.int32:
        return np.int32(0)

    return [
        no_answer,  # STOP
        no_answer,  # TABLE
        branch(lambda: jnp.stack([tape.incident_rows, tape.marks])),
        branch(queries.bands, *measure, slots[:BAND_STEPS], question.percents),
        branch(queries.in_slots, *measure, slots[: value_steps(plan)]),
        branch(queries.rank, *measure, slots[: plan.capacity]),
        branch(queries.extremes, *measure),
        branch(totals.sum_bins, totals.Summing(plan.layout, total_bins(plan)), tape.blocks, numbers)
        if host.log_periods
        else no_answer,
        *(branch(gathered, tape.blocks[dtype]) for dtype in plan.layout.widths),
    ]


def _in_pieces(answer: jax.Array) -> list[jax.Array]:
    size = _PIECE_BYTES // answer.dtype.itemsize
    return jnp.split(answer.ravel(), list(range(size, answer.size, size)))


def value_steps(plan: Plan) -> int:
    """Returns for how many steps one answer can carry a measure's values."""
    return min(max(_ANSWER_BYTES // (4 * plan.envs), 1), BAND_STEPS)


def total_bins(plan: Plan) -> int:
    """Returns how many bins one answer sums up. More would take more scratch memory."""
    return min(max(plan.capacity // 4 // totals.BIN_STEPS, 1), 8)


def gather_size(dtype: DTypeLike, width: int) -> int:
    """Returns how many numbers one gather from a block sends to the host."""
    return min(_ANSWER_BYTES // np.dtype(dtype).itemsize, width * PAIRS)

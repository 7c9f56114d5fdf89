"""The calls from a compiled loop to the host (its Python process), by which a tape is read.

Python cannot read the arrays of a program that is running. So every few steps the program calls the
host. While the host has questions, the program loops: it takes one, computes the answer, and sends
it back. This file has the program's side of that, and `TapePart`, which asks the questions.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from numpy.typing import DTypeLike

from batchstudio.history.origin import Origin
from batchstudio.history.ring import jax_measures
from batchstudio.history.ring.jax_conditions import ConditionTable
from batchstudio.history.ring.jax_measures import BAND_PERCENTILES
from batchstudio.history.ring.ring_part import SlottedStore
from batchstudio.history.store import Request, completed
from batchstudio.probe.tape import CheckState, Plan, Tape, first_hit

# The kinds of question. STOP ends the loop of questions, and TABLE sets a new breakpoint.
STOP, TABLE, INCIDENTS, BANDS, VALUES, RANK, GATHER = range(7)

# An answer is sent in pieces of this size. On a CPU, a larger argument of a callback is copied by
# XLA's thread pool, whose threads may all be waiting.
_PIECE_BYTES = 64 << 10
# A question takes milliseconds, during which the trainer waits, so each one asks for a lot.
_PAIRS = 4096  # (slot, env) pairs in one gather
_ANSWER_BYTES = 12 * _PIECE_BYTES
_BAND_STEPS = 64
_INT = jax.ShapeDtypeStruct((), np.int32)

_Numbers = np.ndarray | Sequence[int]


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
        cls, plan: Plan, op: int, table: ConditionTable | None = None, **given: _Numbers
    ) -> "Question":
        """Returns a question with the `given` fields padded with zeros to their fixed sizes."""

        def padded(name: str, size: int, kind: type) -> np.ndarray:
            array = np.zeros(size, kind)
            array[: len(given.get(name, ()))] = given.get(name, ())
            return array

        return cls(
            np.int32(op),
            padded("numbers", jax_measures.RANK_QUERY_SIZE, np.int32),
            padded("percents", BAND_PERCENTILES, np.float32),
            padded("slots", max(_PAIRS, plan.capacity), np.int32),
            padded("envs", _PAIRS, np.int32),
            table or ConditionTable.blank(),
        )


class Callbacks(Protocol):
    """The Python callbacks of the program. None of them may raise."""

    def arrive(self, news: jax.Array) -> np.ndarray:
        """Takes a `CheckIn`. Returns the tape's first step, and whether there are questions."""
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
        first: `CheckState.first` before this check.
        count: How many rows have been written to the tape.
        checked: `CheckState.checked` before this check.
        due: Whether this is a regular call, which every device makes. Otherwise only this device
            calls, because of an incident or a hit.
        alarm: Whether there has been an incident since the last check.
        hit_row: The row at which the breakpoint has been met, or -1.
        hit_env: The position of the env that met it.
    """

    device: int
    first: int
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    checked: int
    due: int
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
    if every == 1:
        return check_in(plan, tape, device, host)
    due = (tape.count - 1) % every == 0
    urgent = due | _has_new_incident(plan, tape)

    def test_and_call_if_needed() -> jax.Array:
        hit, check_state = _test_breakpoint(plan, tape)
        call = functools.partial(_call_host, plan, tape, device, host, check_state, hit, due)
        return jax.lax.cond(urgent | (hit[0] >= 0), call, check_state.packed)

    armed = CheckState.unpacked(tape.check_state).table.count > 0
    return jax.lax.cond(urgent | armed, test_and_call_if_needed, lambda: tape.check_state)


@jax.named_scope("batchstudio.answer")
def check_in(plan: Plan, tape: Tape, device: jax.Array, host: Callbacks) -> jax.Array:
    """Tests the new rows, and serves the host. Returns the tape's new `check_state`."""
    hit, check_state = _test_breakpoint(plan, tape)
    return _call_host(plan, tape, device, host, check_state, hit, jnp.array(True))


def _has_new_incident(plan: Plan, tape: Tape) -> jax.Array:
    """Returns whether any env has had an incident since the last check."""
    checked = CheckState.unpacked(tape.check_state).checked
    return (tape.incident_rows >= checked).any() if plan.finds_incidents else jnp.array(False)


def _test_breakpoint(plan: Plan, tape: Tape) -> tuple[jax.Array, CheckState]:
    """Tests the new rows against the breakpoint. Returns the hit's (row, env), and the state."""
    old = CheckState.unpacked(tape.check_state)
    hit, met = first_hit(plan.layout, tape.blocks, old.table, old.met, old.checked, tape.count)
    return hit, old._replace(checked=tape.count, met=met)


def _call_host(
    plan: Plan,
    tape: Tape,
    device: jax.Array,
    host: Callbacks,
    check_state: CheckState,
    hit: jax.Array,
    due: jax.Array,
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

    news = jnp.array(
        [device, old.first, tape.count, old.checked, due, _has_new_incident(plan, tape), *hit]
    )
    reply_shape = jax.ShapeDtypeStruct((2,), np.int32)
    first, wanted = io_callback(host.arrive, reply_shape, news.astype(jnp.int32))
    state = wanted > 0, first, check_state._replace(first=first)
    _, _, check_state = jax.lax.while_loop(lambda state: state[0], answer, state)
    return check_state.packed()


def _answer_branches(
    plan: Plan, tape: Tape, question: Question, device: jax.Array, host: Callbacks
) -> list[Callable[[], jax.Array | np.int32]]:
    """Returns, for each `op`, a function that computes the answer and sends it to the host."""
    numbers, slots = question.numbers, question.slots
    measure = plan.layout, tape.blocks, numbers

    def gathered(block: jax.Array) -> jax.Array:
        start, width, skip = numbers[:3]
        size = _gather_size(block.dtype, block.shape[2])
        pair, column = jnp.divmod(skip + jnp.arange(size, dtype=jnp.int32), width)
        return block[slots[pair], question.envs[pair], start + column]

    def branch(work: Callable[..., jax.Array], *given: object) -> Callable[[], jax.Array]:
        return lambda: io_callback(host.take_answer, _INT, device, _in_pieces(work(*given)))

    def no_answer() -> np.int32:
        return np.int32(0)

    return [
        no_answer,  # STOP
        no_answer,  # TABLE
        branch(lambda: tape.incident_rows),
        branch(jax_measures.bands, *measure, slots[:_BAND_STEPS], question.percents),
        branch(jax_measures.in_slots, *measure, slots[: _value_steps(plan)]),
        branch(jax_measures.rank, *measure, slots[: plan.capacity]),
        *(branch(gathered, tape.blocks[dtype]) for dtype in plan.layout.widths),
    ]


def _in_pieces(answer: jax.Array) -> list[jax.Array]:
    size = _PIECE_BYTES // answer.dtype.itemsize
    return jnp.split(answer.ravel(), list(range(size, answer.size, size)))


def _value_steps(plan: Plan) -> int:
    """Returns for how many steps one answer can carry a measure's values."""
    return min(max(_ANSWER_BYTES // (4 * plan.envs), 1), _BAND_STEPS)


def _gather_size(dtype: DTypeLike, width: int) -> int:
    """Returns how many numbers one gather from a block sends to the host."""
    return min(_ANSWER_BYTES // np.dtype(dtype).itemsize, width * _PAIRS)


class TapePart(SlottedStore):
    """One device's tape as a `Store`. It can be read only while its program takes questions."""

    band_steps = _BAND_STEPS

    def __init__(
        self, origin: Origin, plan: Plan, env_ids: np.ndarray, ask: Callable[[Question], np.ndarray]
    ) -> None:
        super().__init__(origin, plan.layout, env_ids, plan.capacity)
        self._plan = plan
        self._send = ask
        self.value_steps = _value_steps(plan)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        pairs = np.meshgrid(self.slots(steps), envs, indexing="ij")
        leading = len(steps), len(envs)
        slots, envs = (each.ravel() for each in pairs)
        if channel is not None:
            field = self.layout.fields[channel]
            got = self._gather(field.dtype.name, field.start, math.prod(field.shape), slots, envs)
            return completed(got.reshape(*leading, *field.shape))
        blocks = [self._gather(k, 0, width, slots, envs) for k, width in self.layout.widths.items()]
        packed = np.concatenate([block.view(np.uint8) for block in blocks], axis=1)
        return completed(packed.view(self.layout.record).reshape(leading))

    def incident_rows(self) -> np.ndarray:
        """Returns `Tape.incident_rows`: for each env, the row of its worst incident, or -1."""
        return self._ask(INCIDENTS)

    def _rank(self, asked: np.ndarray, slots: np.ndarray) -> Request:
        return completed(self._ask(RANK, numbers=asked, slots=slots).reshape(-1, len(self.env_ids)))

    def _bands(self, percents: np.ndarray, coded: np.ndarray, slots: np.ndarray) -> Request:
        found = self._ask(BANDS, numbers=coded, slots=slots, percents=percents)
        return completed(found.reshape(len(slots), -1))

    def _values(self, coded: np.ndarray, slots: np.ndarray) -> Request:
        return completed(self._ask(VALUES, numbers=coded, slots=slots).reshape(len(slots), -1))

    def _ask(self, op: int, **given: _Numbers) -> np.ndarray:
        """Returns the answer, flattened."""
        return self._send(Question.of(self._plan, op, None, **given))

    def _gather(
        self, dtype: str, start: int, width: int, slots: np.ndarray, envs: np.ndarray
    ) -> np.ndarray:
        """Returns `[pairs, width]` of one block's columns, in as many questions as it takes."""
        out = np.empty(len(slots) * width, dtype)
        op = GATHER + list(self.layout.widths).index(dtype)
        per_answer = _gather_size(dtype, self.layout.widths[dtype])
        done = 0
        while done < len(out):
            pair, skip = divmod(done, width)
            count = min(per_answer, _PAIRS * width - skip, len(out) - done)
            some = slice(pair, pair + _PAIRS)
            got = self._ask(op, numbers=(start, width, skip), slots=slots[some], envs=envs[some])
            out[done : done + count] = got[:count]
            done += count
        return out.reshape(len(slots), width)

"""How a tape inside a compiled loop answers the host, and both ends of what they say.

The host cannot reach into a program that is running. So every few steps the program calls the
host, and while there are questions it loops: take one, work out the answer, hand it over.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from numpy.typing import DTypeLike

from batchstudio.history.ring import jax_measures
from batchstudio.history.ring.jax_measures import BAND_PERCENTILES, Table
from batchstudio.history.ring.ring_part import Slotted
from batchstudio.history.store import Origin, Request, at_hand
from batchstudio.probe.tape import Notes, Plan, Tape, first_hit

STOP, TABLE, FLAGS, BANDS, VALUES, RANK, GATHER = range(7)

# On a CPU, a larger argument of a callback is copied by XLA's pool, whose threads may all wait.
_PIECE_BYTES = 64 << 10
# A question costs milliseconds, and the trainer waits meanwhile, so each asks for much.
_PAIRS, _ANSWER_BYTES, _BAND_STEPS = 4096, 12 * _PIECE_BYTES, 64
_INT = jax.ShapeDtypeStruct((), np.int32)


class Question(NamedTuple):
    """`op` is one of the above; that of a gather is `GATHER` plus the index of the block."""

    op: Any
    numbers: Any
    percents: Any
    slots: Any
    envs: Any
    table: Table

    @classmethod
    def of(cls, plan: Plan, op: int, table: Table | None = None, **given: Any) -> "Question":
        def padded(name: str, size: int, kind: type) -> np.ndarray:
            array = np.zeros(size, kind)
            array[: len(given.get(name, ()))] = given.get(name, ())
            return array

        return cls(
            np.int32(op),
            padded("numbers", 7, np.int32),
            padded("percents", BAND_PERCENTILES, np.float32),
            padded("slots", max(_PAIRS, plan.capacity), np.int32),
            padded("envs", _PAIRS, np.int32),
            table or Table.blank(),
        )


class Host(Protocol):
    """What the program calls. None of it may raise."""

    def arrive(self, news: Any) -> Any: ...

    def next_question(self, device: Any, turn: Any) -> Question: ...

    def take_answer(self, device: Any, answer: Any) -> Any: ...


class News(NamedTuple):
    """What the program tells the host each time that it calls.

    Attributes:
        device: Which of this host's it runs on.
        first: As in the tape's `Notes` before this look, like `looked`.
        due: Whether every device makes this call, and not this one alone for an incident or a hit.
        alarm: Whether there is an incident since the last look.
        hit_row: The row at which the breakpoint has been met, or -1.
        hit_env: The position of the env that met it.
    """

    device: int
    first: int
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    looked: int
    due: int
    alarm: int
    hit_row: int
    hit_env: int


@jax.named_scope("batchstudio.answer")
def look_if_needed(plan: Plan, tape: Tape, device: jax.Array, every: int, host: Host) -> jax.Array:
    """Looks every so many rows, and at once if there is an incident or a breakpoint to test.

    On a GPU each conditional, and each loop of unknown length, waits for the host. So all else is
    behind this one conditional. It returns the tape's new `notes`.
    """
    if every == 1:
        return look(plan, tape, device, host)
    due = (tape.count - 1) % every == 0
    urgent = due | _alarm(plan, tape)

    def look_and_call_if_needed() -> jax.Array:
        hit, notes = _tested(plan, tape)
        call = functools.partial(_call, plan, tape, device, host, notes, hit, due)
        return jax.lax.cond(urgent | (hit[0] >= 0), call, notes.packed)

    armed = Notes.unpacked(tape.notes).table.count > 0
    return jax.lax.cond(urgent | armed, look_and_call_if_needed, lambda: tape.notes)


@jax.named_scope("batchstudio.answer")
def look(plan: Plan, tape: Tape, device: jax.Array, host: Host) -> jax.Array:
    """Tests the new rows, tells the host, and answers it. It returns the tape's new `notes`."""
    hit, notes = _tested(plan, tape)
    return _call(plan, tape, device, host, notes, hit, jnp.array(True))


def _alarm(plan: Plan, tape: Tape) -> jax.Array:
    looked = Notes.unpacked(tape.notes).looked
    return (tape.flagged >= looked).any() if plan.flags else jnp.array(False)


def _tested(plan: Plan, tape: Tape) -> tuple[jax.Array, Notes]:
    old = Notes.unpacked(tape.notes)
    hit, met = first_hit(plan.layout, tape.blocks, old.table, old.met, old.looked, tape.count)
    return hit, old._replace(looked=tape.count, met=met)


def _call(
    plan: Plan,
    tape: Tape,
    device: jax.Array,
    host: Host,
    notes: Notes,
    hit: jax.Array,
    due: jax.Array,
) -> jax.Array:
    shapes, old = jax.eval_shape(lambda: Question.of(plan, STOP)), Notes.unpacked(tape.notes)

    # `turn` comes of each call and goes into the next, which keeps the calls in order.
    def answer(state: tuple[jax.Array, jax.Array, Notes]) -> tuple[jax.Array, jax.Array, Notes]:
        _, turn, notes = state
        question: Question = io_callback(host.next_question, shapes, device, turn)
        turn = jax.lax.switch(question.op, _ways(plan, tape, question, device, host))
        new = question.op == TABLE
        table = jax.tree.map(lambda a, b: jnp.where(new, a, b), question.table, notes.table)
        return question.op != STOP, turn, notes._replace(table=table, met=notes.met & ~new)

    news = jnp.array([device, old.first, tape.count, old.looked, due, _alarm(plan, tape), *hit])
    told = jax.ShapeDtypeStruct((2,), np.int32)
    first, wanted = io_callback(host.arrive, told, news.astype(jnp.int32))
    state = wanted > 0, first, notes._replace(first=first)
    return jax.lax.while_loop(lambda state: state[0], answer, state)[2].packed()


def _ways(plan: Plan, tape: Tape, question: Question, device: Any, host: Host) -> list[Any]:
    """Returns, by `op`, the call that works out an answer and hands it over."""
    numbers, slots = question.numbers, question.slots
    measure = plan.layout, tape.blocks, numbers

    def gathered(block: jax.Array) -> jax.Array:
        (start, width, skip), size = numbers[:3], _gather_size(block.dtype, block.shape[2])
        pair, column = jnp.divmod(skip + jnp.arange(size, dtype=jnp.int32), width)
        return block[slots[pair], question.envs[pair], start + column]

    def handed(work: Callable[..., jax.Array], *given: object) -> Callable[[], jax.Array]:
        return lambda: io_callback(host.take_answer, _INT, device, _in_pieces(work(*given)))

    return [
        *[lambda: np.int32(0)] * 2,
        handed(lambda: tape.flagged),
        handed(jax_measures.bands, *measure, slots[:_BAND_STEPS], question.percents),
        handed(jax_measures.in_slots, *measure, slots[: _value_steps(plan)]),
        handed(jax_measures.rank, *measure, slots[: plan.capacity]),
        *(handed(gathered, tape.blocks[dtype]) for dtype in plan.layout.widths),
    ]


def _in_pieces(answer: jax.Array) -> list[jax.Array]:
    size = _PIECE_BYTES // answer.dtype.itemsize
    return jnp.split(answer.ravel(), list(range(size, answer.size, size)))


def _value_steps(plan: Plan) -> int:
    """Returns how many steps' values of a measure one answer holds."""
    return min(max(_ANSWER_BYTES // (4 * plan.envs), 1), _BAND_STEPS)


def _gather_size(dtype: DTypeLike, width: int) -> int:
    """Returns how many numbers a gather from a block hands over."""
    return min(_ANSWER_BYTES // np.dtype(dtype).itemsize, width * _PAIRS)


class TapePart(Slotted):
    """One device's tape as a `Store`, for as long as its program is taking questions."""

    band_steps = _BAND_STEPS

    def __init__(
        self, origin: Origin, plan: Plan, env_ids: np.ndarray, ask: Callable[[Question], np.ndarray]
    ) -> None:
        super().__init__(origin, plan.layout, env_ids, plan.capacity)
        self._plan, self._send, self.value_steps = plan, ask, _value_steps(plan)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        pairs, leading = (
            np.meshgrid(self.slots(steps), envs, indexing="ij"),
            (len(steps), len(envs)),
        )
        slots, envs = (each.ravel() for each in pairs)
        if channel is not None:
            field = self.layout.fields[channel]
            got = self._gather(field.dtype.name, field.start, math.prod(field.shape), slots, envs)
            return at_hand(got.reshape(*leading, *field.shape))
        blocks = [self._gather(k, 0, width, slots, envs) for k, width in self.layout.widths.items()]
        packed = np.concatenate([block.view(np.uint8) for block in blocks], axis=1)
        return at_hand(packed.view(self.layout.record).reshape(leading))

    def flagged(self) -> np.ndarray:
        return self._ask(FLAGS)

    def _rank(self, asked: np.ndarray, slots: np.ndarray) -> Request:
        return at_hand(self._ask(RANK, numbers=asked, slots=slots).reshape(-1, len(self.env_ids)))

    def _bands(self, percents: np.ndarray, coded: np.ndarray, slots: np.ndarray) -> Request:
        found = self._ask(BANDS, numbers=coded, slots=slots, percents=percents)
        return at_hand(found.reshape(len(slots), -1))

    def _values(self, coded: np.ndarray, slots: np.ndarray) -> Request:
        return at_hand(self._ask(VALUES, numbers=coded, slots=slots).reshape(len(slots), -1))

    def _ask(self, op: int, **given: Any) -> np.ndarray:
        """Returns the answer, flattened."""
        return self._send(Question.of(self._plan, op, **given))

    def _gather(self, dtype: str, start: int, width: int, slots: Any, envs: Any) -> np.ndarray:
        """Returns `[pairs, width]` of one block's columns."""
        out, done = np.empty(len(slots) * width, dtype), 0
        most = _gather_size(dtype, self.layout.widths[dtype])
        while done < len(out):
            pair, skip = divmod(done, width)
            count = min(most, _PAIRS * width - skip, len(out) - done)
            op, some = GATHER + list(self.layout.widths).index(dtype), slice(pair, pair + _PAIRS)
            got = self._ask(op, numbers=(start, width, skip), slots=slots[some], envs=envs[some])
            out[done : done + count], done = got[:count], done + count
        return out.reshape(len(slots), width)

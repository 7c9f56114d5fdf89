"""How a tape inside a compiled loop answers the host, and both ends of what they say.

The host cannot reach into a program that is running. So every few steps the program calls the
host, and while there are questions it loops: take one, work out the answer, hand it over.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from batchstudio.history import measures, ring_measures
from batchstudio.history.ring_measures import BAND_SHARES, Table
from batchstudio.history.ring_part import Slotted
from batchstudio.history.store import Origin, Request, at_hand
from batchstudio.rl.probe.tape import NO_HIT, Plan, Tape

STOP, TABLE, FLAGS, BANDS, FEW, MANY, GATHER = range(7)

# On a CPU, a larger argument of a callback is copied by XLA's pool, whose threads may all wait.
_PIECE_BYTES = 64 << 10
# A question costs milliseconds, and the trainer waits meanwhile, so each asks for much.
_PAIRS, _MOST_PIECES, _BAND_STEPS = 4096, 12, 64
_PAGES = {FEW: 64, MANY: 4096}
_INT = jax.ShapeDtypeStruct((), np.int32)


class Question(NamedTuple):
    """`op` is one of the above; that of a gather is `GATHER` plus the index of the block."""

    op: Any
    numbers: Any
    shares: Any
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
            padded("numbers", 8, np.int32),
            padded("shares", BAND_SHARES, np.float32),
            padded("slots", max(_PAIRS, plan.capacity), np.int32),
            padded("envs", _PAIRS, np.int32),
            table or Table.of(plan.layout, None),
        )


class Host(Protocol):
    """What the program calls. None of it may raise."""

    def arrive(self, news: Any) -> Any: ...

    def next_question(self, device: Any, turn: Any) -> Question: ...

    def take_answer(self, device: Any, answer: Any) -> Any: ...


def talk(plan: Plan, tape: Tape, device: Any, every: int, host: Host) -> Tape:
    """Calls the host if a call is due, or an incident or a hit cannot wait for one."""
    newest = tape.count - 1
    due, alarm = newest % every == 0, (tape.flagged == newest).any() if plan.flags else False
    shapes = jax.eval_shape(lambda: Question.of(plan, STOP))

    def answer(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, turn, table, met = state
        question: Question = io_callback(host.next_question, shapes, device, turn)
        turn = jax.lax.switch(question.op, _ways(plan, tape, question, device, host))
        new = question.op == TABLE
        table = jax.tree.map(lambda a, b: jnp.where(new, a, b), question.table, table)
        return question.op != STOP, turn, table, met & ~new

    def call() -> tuple[Any, ...]:
        news = jnp.array([device, tape.first, tape.count, due, alarm, *tape.hit], jnp.int32)
        first, wanted = io_callback(host.arrive, jax.ShapeDtypeStruct((2,), np.int32), news)
        state = wanted > 0, first, tape.table, tape.met
        return first, *jax.lax.while_loop(lambda state: state[0], answer, state)[2:]

    if every == 1:
        first, table, met = call()
    else:
        urgent = due | alarm | (tape.hit[0] >= 0)
        first, table, met = jax.lax.cond(urgent, call, lambda: (tape.first, tape.table, tape.met))
    return tape._replace(first=first, table=table, met=met, hit=jnp.asarray(NO_HIT))


def _ways(plan: Plan, tape: Tape, question: Question, device: Any, host: Host) -> list[Any]:
    """Returns, by `op`, the call that works out an answer and hands it over."""
    layout, blocks, numbers = plan.layout, tape.blocks, question.numbers

    def page(arrays: Any, size: int) -> Any:
        padded = [jnp.pad(each, (0, -len(each) % min(size, plan.envs))) for each in arrays]
        return [jax.lax.dynamic_slice_in_dim(a, numbers[7], min(size, plan.envs)) for a in padded]

    def ranked(size: int) -> Any:
        return page(
            ring_measures.rank(layout, blocks, numbers, question.slots[: plan.capacity]), size
        )

    def gathered(block: jax.Array) -> list[jax.Array]:
        (start, width, skip), (pieces, size) = numbers[:3], _pieces(block.dtype, block.shape[2])
        pair, column = jnp.divmod(skip + jnp.arange(pieces * size, dtype=jnp.int32), width)
        return jnp.split(block[question.slots[pair], question.envs[pair], start + column], pieces)

    def handed(work: Callable[..., Any], *given: Any) -> Callable[[], Any]:
        return lambda: io_callback(host.take_answer, _INT, device, work(*given))

    bands = layout, blocks, numbers, question.slots[:_BAND_STEPS], question.shares
    return [
        *[lambda: np.int32(0)] * 2,
        handed(page, [tape.flagged], _PAGES[MANY]),
        handed(ring_measures.bands, *bands),
        *(handed(ranked, size) for size in _PAGES.values()),
        *(handed(gathered, blocks[dtype]) for dtype in layout.widths),
    ]


def _pieces(dtype: Any, width: int) -> tuple[int, int]:
    """Returns how many arrays a gather from a block hands over, and the size of each."""
    size = min(_PIECE_BYTES // np.dtype(dtype).itemsize, width * _PAIRS)
    return min(math.ceil(width * _PAIRS / size), _MOST_PIECES), size


class TapePart(Slotted):
    """One device's tape as a `Store`, for as long as its program is taking questions."""

    band_steps = _BAND_STEPS

    def __init__(
        self, origin: Origin, plan: Plan, env_ids: np.ndarray, ask: Callable[[Question], Any]
    ) -> None:
        super().__init__(origin, plan.layout, env_ids, plan.capacity)
        self._plan, self._send = plan, ask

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

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        asked = *ring_measures.code(self.layout, measure), len(steps)
        asked = *asked, measures.REDUCES.index(reduce), highest
        op = FEW if count <= _PAGES[FEW] else MANY
        found = self._pages(op, _PAGES[op], count, asked, self.slots(steps))
        return at_hand(ring_measures.ranked(found, steps))

    def flagged(self) -> np.ndarray:
        return self._pages(FLAGS, _PAGES[MANY], len(self.env_ids), (0,) * 7, ())[0]

    def _bands(self, coded: list[int], slots: np.ndarray, shares: np.ndarray) -> Any:
        return self._ask(BANDS, numbers=coded, slots=slots, shares=shares)

    def _ask(self, op: int, **given: Any) -> Any:
        return self._send(Question.of(self._plan, op, **given))

    def _pages(self, op: int, size: int, count: int, asked: Any, slots: Any) -> list[np.ndarray]:
        count = min(count, len(self.env_ids))
        pages = [self._ask(op, numbers=(*asked, at), slots=slots) for at in range(0, count, size)]
        return [np.concatenate(column)[:count] for column in zip(*pages, strict=True)]

    def _gather(self, dtype: str, start: int, width: int, slots: Any, envs: Any) -> np.ndarray:
        """Returns `[pairs, width]` of one block's columns."""
        out, done = np.empty(len(slots) * width, dtype), 0
        most = math.prod(_pieces(dtype, self.layout.widths[dtype]))
        while done < len(out):
            pair, skip = divmod(done, width)
            count = min(most, _PAIRS * width - skip, len(out) - done)
            op, some = GATHER + list(self.layout.widths).index(dtype), slice(pair, pair + _PAIRS)
            got = self._ask(op, numbers=(start, width, skip), slots=slots[some], envs=envs[some])
            out[done : done + count], done = np.concatenate(got)[:count], done + count
        return out.reshape(len(slots), width)

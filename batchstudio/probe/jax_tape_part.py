"""Reads a tape that is inside a compiled loop, by asking its program questions."""

import math
from collections.abc import Callable

import numpy as np

from batchstudio.history.origin import Origin
from batchstudio.history.ring.ring_store import SlottedStore
from batchstudio.history.store import Request, completed
from batchstudio.probe.jax_host_calls import (
    BAND_STEPS,
    BANDS,
    GATHER,
    INCIDENTS,
    PAIRS,
    RANK,
    TOTALS,
    VALUES,
    Numbers,
    Question,
    gather_size,
    total_steps,
    value_steps,
)
from batchstudio.probe.tape import Plan


class TapePart(SlottedStore):
    """One device's tape as a `Store`. It can be read only while its program takes questions."""

    band_steps = BAND_STEPS

    def __init__(
        self, origin: Origin, plan: Plan, env_ids: np.ndarray, ask: Callable[[Question], np.ndarray]
    ) -> None:
        super().__init__(origin, plan.layout, env_ids, plan.capacity)
        self._plan = plan
        self._send = ask
        self.value_steps = value_steps(plan)
        self.total_steps = total_steps(plan)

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

    def incident_state(self) -> np.ndarray:
        """Returns the tape's `incident_rows` and `severity`, as `[2, envs]`."""
        return self._ask(INCIDENTS).reshape(2, -1)

    def _rank(self, asked: np.ndarray, slots: np.ndarray) -> Request:
        return completed(self._ask(RANK, numbers=asked, slots=slots).reshape(-1, len(self.env_ids)))

    def _bands(self, percents: np.ndarray, coded: np.ndarray, slots: np.ndarray) -> Request:
        found = self._ask(BANDS, numbers=coded, slots=slots, percents=percents)
        return completed(found.reshape(len(slots), -1))

    def _values(self, coded: np.ndarray, slots: np.ndarray) -> Request:
        return completed(self._ask(VALUES, numbers=coded, slots=slots).reshape(len(slots), -1))

    def _totals(self, slots: np.ndarray, count: int) -> Request:
        return completed(self._ask(TOTALS, numbers=[count], slots=slots))

    def _ask(self, op: int, **given: Numbers) -> np.ndarray:
        """Returns the answer, flattened."""
        return self._send(Question.of(self._plan, op, None, **given))

    def _gather(
        self, dtype: str, start: int, width: int, slots: np.ndarray, envs: np.ndarray
    ) -> np.ndarray:
        """Returns `[pairs, width]` of one block's columns, in as many questions as it takes."""
        out = np.empty(len(slots) * width, dtype)
        op = GATHER + list(self.layout.widths).index(dtype)
        per_answer = gather_size(dtype, self.layout.widths[dtype])
        done = 0
        while done < len(out):
            pair, skip = divmod(done, width)
            count = min(per_answer, PAIRS * width - skip, len(out) - done)
            some = slice(pair, pair + PAIRS)
            got = self._ask(op, numbers=(start, width, skip), slots=slots[some], envs=envs[some])
            out[done : done + count] = got[:count]
            done += count
        return out.reshape(len(slots), width)

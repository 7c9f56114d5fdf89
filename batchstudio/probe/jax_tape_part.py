"""Reads a tape that is inside a compiled loop, by asking its program questions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchstudio.history.ring import packing, queries
from batchstudio.history.ring.ring_store import RingArrays, RingFunction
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


class TapeArrays(RingArrays):
    """A tape that is inside a running program. It can be read only while that takes questions."""

    band_steps = BAND_STEPS

    def __init__(self, plan: Plan, asks: Sequence[Callable[[Question], np.ndarray]]) -> None:
        """Each of `asks` sends a question to one device, and returns the answer, flattened."""
        self._plan = plan
        self._asks = asks
        self.capacity = plan.capacity
        self.devices = len(asks)
        self.value_steps = value_steps(plan)
        self.total_steps = total_steps(plan)

    @property
    def place(self) -> str:
        return "device"

    def incident_state(self, device: int) -> np.ndarray:
        """Returns the tape's `incident_rows` and `severity`, as `[2, envs]`."""
        return self._ask(device, INCIDENTS).reshape(2, -1)

    def run(
        self, device: int, function: RingFunction, about: Any, *arguments: Any, resume: bool
    ) -> Request:
        """Asks the question that stands for `function`, since the program is already compiled."""
        ask, envs = functools.partial(self._ask, device), self._plan.envs
        match function, *arguments:
            case packing.gather_rows, pairs:
                blocks = (self._gather(device, *kind, 0, pairs) for kind in about.widths.items())
                found = np.hstack([block.view(np.uint8) for block in blocks])
            case packing.gather_columns, pairs, start:
                dtype, width = about
                found = self._gather(device, dtype, width, start, pairs)
            case queries.rank, asked, slots:
                found = ask(RANK, numbers=asked, slots=slots).reshape(-1, envs)
            case queries.bands, coded, slots, percents:
                found = ask(BANDS, numbers=coded, slots=slots, percents=percents)
                found = found.reshape(len(slots), -1)
            case queries.in_slots, coded, slots:
                found = ask(VALUES, numbers=coded, slots=slots).reshape(-1, envs)
            case queries.sum_slots, slots, count:
                found = ask(TOTALS, numbers=[count], slots=slots).reshape(envs + len(slots), 2, -1)
            case _:
                raise ValueError(f"A tape has no question for {function.__name__}.")
        return completed(found)

    def _ask(self, device: int, op: int, **given: Numbers) -> np.ndarray:
        return self._asks[device](Question.of(self._plan, op, None, **given))

    def _gather(
        self, device: int, dtype: str, width: int, start: int, pairs: np.ndarray
    ) -> np.ndarray:
        """Returns `[pairs, width]` of one block's columns, in as many questions as it takes."""
        widths = self._plan.layout.widths
        out = np.empty(pairs.shape[1] * width, dtype)
        op = GATHER + list(widths).index(dtype)
        per_answer = gather_size(dtype, widths[dtype])
        done = 0
        while done < len(out):
            pair, skip = divmod(done, width)
            count = min(per_answer, PAIRS * width - skip, len(out) - done)
            slots, envs = pairs[:, pair : pair + PAIRS]
            got = self._ask(device, op, numbers=(start, width, skip), slots=slots, envs=envs)
            out[done : done + count] = got[:count]
            done += count
        return out.reshape(-1, width)

"""Times `rank` against NumPy on a copy of the ring, and stepping with and without a breakpoint."""

import math

import numpy as np

from batchstudio.analysis.history import History
from batchstudio.bench.figure import Figure, median_seconds
from batchstudio.bench.subject import Subject

_ENVS, _ROWS = 4096, 250
_RUN_SECONDS, _ROUNDS = 0.4, 40


def measure(subject: Subject) -> list[Figure]:
    return [_ranking(subject), _breakpoint(subject)]


def _ranking(subject: Subject) -> Figure:
    numpy_ms = rank_ms = None
    if store := subject.tiled(_ROWS, _ENVS):
        history, field = History(store), store.layout.fields["time"]

        def with_numpy() -> np.ndarray:
            blocks = {dtype: np.array(block) for dtype, block in store.blocks.items()}
            return blocks[field.dtype.name][:, :, field.start].min(axis=0).argsort()[:8]

        numpy_ms, rank_ms = [
            1000 * each for each in median_seconds([with_numpy, lambda: history.rank("time")], 21)
        ]
    what = f"ranking {_ENVS:,} envs by {_ROWS} steps: a copy and NumPy / rank"
    return Figure("rank", what, numpy_ms, rank_ms, "ms", at_least=10)


def _breakpoint(subject: Subject) -> Figure:
    sim = subject.sim
    (trial_seconds,) = median_seconds([lambda: (sim.step(10), sim.wait())], 3)
    count = math.ceil(10 * _RUN_SECONDS / trial_seconds)

    # Both take the same steps, since what a step costs depends on the state.
    def watched() -> None:
        sim.batch.reset()
        sim.run_until("qvel > 1e30 or time < -1", count)

    def alone() -> None:
        sim.batch.reset()
        sim.step(count)
        sim.wait()

    with_one, without = (
        count * sim.history.num_envs / s for s in median_seconds([watched, alone], _ROUNDS)
    )
    what = "throughput: with a breakpoint / without"
    return Figure("breakpoint", what, with_one, without, "env-steps/s", at_least=0.98)

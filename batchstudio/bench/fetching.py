"""Times fetching one env into an `MjData`, against `mjx.get_data_into`, and from larger rings."""

import itertools
from collections.abc import Callable

import jax
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio.analysis.history import History
from batchstudio.bench import bare
from batchstudio.bench.figure import SAME, Figure, median_seconds
from batchstudio.bench.subject import Subject
from batchstudio.steppers.engines import warp_patches
from batchstudio.viewer.sim.row_fetcher import RowFetcher

_ROUNDS = 15
# Each round fetches this many, so that no method is timed on caches that another just emptied.
_FETCHES = 30


def measure(subject: Subject) -> list[Figure]:
    sim = subject.sim
    store, history = sim.batch.store, sim.history
    env = sim.batch.task.env
    sim.step(store.capacity)
    states = bare.first_states(sim.batch.task, history.num_envs)
    with warp_patches.silenced():
        batched = jax.jit(jax.vmap(lambda data: mjx.forward(env.mjx_model, data)))(states.data)
    shared = set(map(id, sim.batch.task.engine.shared(batched)))
    data = mujoco.MjData(env.mj_model)

    def by_mjx(index: int) -> None:
        one = jax.tree.map(lambda x: x if id(x) in shared else x[index % history.num_envs], batched)
        mjx.get_data_into(data, env.mj_model, one)

    def by_frame(index: int) -> object:
        return history.frame(index % history.num_envs).data

    methods = {"mjx": by_mjx, "window": _by_row_fetcher(history), "frame": by_frame}
    for scaled, (rows, envs) in {"envs": (1, 10), "history": (10, 1)}.items():
        if larger := subject.tiled(rows * store.capacity, envs * history.num_envs):
            methods[scaled] = _by_row_fetcher(History(larger))
    seconds = median_seconds([_repeated(method) for method in methods.values()], _ROUNDS)
    ms = {name: 1000 * each / _FETCHES for name, each in zip(methods, seconds, strict=True)}

    what = "one env into MjData"
    return [
        Figure(
            "fetch",
            f"{what}: get_data_into / the window's",
            ms["mjx"],
            ms["window"],
            "ms",
            at_least=30,
        ),
        Figure(
            "fetch_frame", f"{what}: get_data_into / frame().data", ms["mjx"], ms["frame"], "ms"
        ),
        *(
            Figure(
                f"fetch_10x_{scaled}",
                f"{what}: 10 times the {scaled} / as given",
                ms.get(scaled),
                ms["window"],
                "ms",
                at_most=SAME,
            )
            for scaled in ("envs", "history")
        ),
    ]


def _by_row_fetcher(history: History) -> Callable[[int], object]:
    fetcher = RowFetcher(history)
    steps, envs = history.steps, history.num_envs

    def fetch(index: int) -> object:
        shown = fetcher.show(np.array([index % envs]), steps[index % len(steps)], wait=True)
        return shown.frames[0].data

    return fetch


def _repeated(fetch: Callable[[int], object]) -> Callable[[], object]:
    """Returns one round of fetches. A prime stride scatters them over the ring."""
    indices = itertools.count(0, 7919)
    return lambda: [fetch(next(indices)) for _ in range(_FETCHES)]

"""Measures the ring's size, and the time to read it: frames, contacts and searches."""

import itertools
import math
import time
from collections.abc import Callable, Iterator

import jax
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio.analysis.history import History
from batchstudio.bench import harness, throughput
from batchstudio.bench.harness import RATE, SAME, Figure, Workload
from batchstudio.steppers.engines import warp_patches
from batchstudio.viewer.sim.row_fetcher import RowFetcher

# Each round fetches this many, so that no method is timed on caches that another just emptied.
_FETCHES = 30
_BREAKPOINT_ROUNDS = 40


def measure_memory(workload: Workload) -> Iterator[Figure]:
    """Measures the ring's bytes on the device, against the size of the channels themselves."""
    batch, history = workload.sim.batch, workload.sim.history
    store = batch.store
    row_bytes = sum(value.nbytes for value in history.frame(0).channels.values())
    channel_bytes = row_bytes * store.capacity * history.num_envs

    before = {name: block.unsafe_buffer_pointer() for name, block in store.blocks.items()}
    harness.step(workload.sim, 2)
    sizes = {name: block.on_device_size_in_bytes() for name, block in store.blocks.items()}
    moved = [n for n, block in store.blocks.items() if block.unsafe_buffer_pointer() != before[n]]
    # If a step copied the ring, a block would move, or the copy would be in its scratch memory.
    stepping = batch.scratch_bytes + sum(sizes[name] for name in moved)

    for key, part, size, target in (
        ("bytes_held", "held for channels", sum(sizes.values()), 1.1),
        ("bytes_stepping", "added while stepping, physics included", stepping, None),
        ("bytes_resuming", "added for resuming", batch.resume_bytes, None),
    ):
        what = f"{part} / the channels' own size"
        yield Figure(key, what, size, channel_bytes, "bytes", at_most=target)


def measure_fetching(workload: Workload) -> Iterator[Figure]:
    """Times one env into an `MjData`, against `mjx.get_data_into`, and from larger rings."""
    sim = workload.sim
    history, task, rows = sim.history, sim.batch.task, sim.batch.store.capacity
    sim.step(rows)
    states = throughput.first_states(task, history.num_envs)
    with warp_patches.no_overflow_warnings():
        batched = jax.jit(jax.vmap(lambda data: mjx.forward(task.env.mjx_model, data)))(states.data)
    shared = set(map(id, task.engine.shared(batched)))
    data = mujoco.MjData(task.env.mj_model)

    def by_mjx(index: int) -> None:
        one = jax.tree.map(lambda x: x if id(x) in shared else x[index % history.num_envs], batched)
        mjx.get_data_into(data, task.env.mj_model, one)

    def by_frame(index: int) -> object:
        return history.frame(index % history.num_envs).data

    methods = {"mjx": by_mjx, "window": _by_row_fetcher(history), "frame": by_frame}
    larger = {"envs": (rows, 10 * history.num_envs), "history": (10 * rows, history.num_envs)}
    for name, shape in larger.items():
        if ring := workload.tiled(*shape):
            methods[name] = _by_row_fetcher(History(ring))
    seconds = harness.median_seconds([_repeated(method) for method in methods.values()], 15)
    ms = dict(zip(methods, 1000 * seconds / _FETCHES, strict=True))

    what = "one env into MjData: get_data_into"
    yield Figure("fetch", f"{what} / the window's", ms["mjx"], ms["window"], "ms", at_least=30)
    yield Figure("fetch_frame", f"{what} / frame().data", ms["mjx"], ms["frame"], "ms")
    for name in larger:
        what = f"one env into MjData: 10 times the {name} / as given"
        yield Figure(f"fetch_10x_{name}", what, ms.get(name), ms["window"], "ms", at_most=SAME)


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


def measure_contacts(workload: Workload) -> Iterator[Figure]:
    """Times the contacts of one frame, against one step of a batch, and again in a larger batch."""
    envs, frames = 256, 10
    small, large = (
        workload.with_options(num_envs=n, history=0, naconmax=None) for n in (envs, 10 * envs)
    )
    for sim in (small, large):
        sim.step(5)
    calls = [
        lambda: [small.history.frame(env).contacts for env in range(frames)],
        lambda: [large.history.frame(env).contacts for env in range(frames)],
        lambda: harness.step(small, 1),
    ]
    in_small, in_large, step = 1000 * harness.median_seconds(calls, 20) / (frames, frames, 1)
    what = f"contacts of one frame / one step of {envs} envs"
    yield Figure("contacts", what, in_small, step, "ms", at_most=1)
    what = f"contacts of one frame: 10 times the envs / {envs}"
    yield Figure("contacts_10x", what, in_large, in_small, "ms", at_most=SAME)


def measure_derived(workload: Workload) -> Iterator[Figure]:
    """Times a derived channel against the loop over frames that it replaces."""
    envs, count = 256, 100
    seconds_kept = count * workload.sim.history.dt
    sim = workload.with_options(num_envs=envs, history=seconds_kept, naconmax=None)
    history, rounds = sim.history, []
    channel = next((name for name in history.derived if name.startswith("contact")), "xpos")
    # Both ways compile in this first use.
    history.read(channel)
    history.frame(0).contacts  # noqa: B018
    for _ in range(3):
        # Each round has new rows, so that nothing comes from the cache.
        harness.step(sim, count)
        steps, began = history.steps[-count:], time.perf_counter()
        history.read(channel, steps=steps)
        between = time.perf_counter()
        for step in steps:
            for env in history.env_ids:
                history.frame(env, step).contacts.normal_force.sum()
        rounds.append([time.perf_counter() - between, between - began])
    loop, batched = harness.paired_medians(np.array(rounds))
    what = f"{envs} envs by {count} steps: a loop over frames' contacts / {channel}"
    yield Figure("derived", what, loop, batched, "s", at_least=10)


def measure_searching(workload: Workload) -> Iterator[Figure]:
    yield _ranking(workload)
    yield _breakpoint(workload)


def _ranking(workload: Workload) -> Figure:
    """Times `rank` against NumPy on a copy of the ring."""
    rows, envs = 250, 4096
    by_numpy = by_rank = None
    if store := workload.tiled(rows, envs):
        history, field = History(store), store.layout.fields["time"]

        def with_numpy() -> np.ndarray:
            blocks = {dtype: np.array(block) for dtype, block in store.blocks.items()}
            return blocks[field.dtype.name][:, :, field.start].min(axis=0).argsort()[:8]

        calls = [with_numpy, lambda: history.rank("time")]
        by_numpy, by_rank = 1000 * harness.median_seconds(calls, 21)
    what = f"ranking {envs:,} envs by {rows} steps: a copy and NumPy / rank"
    return Figure("rank", what, by_numpy, by_rank, "ms", at_least=10)


def _breakpoint(workload: Workload) -> Figure:
    sim = workload.sim
    count = math.ceil(harness.steps_in(0.4, sim, trial_steps=10, rounds=3))

    def with_breakpoint() -> None:
        sim.batch.reset()
        sim.run_until("qvel > 1e30 or time < -1", count)

    calls = [with_breakpoint, lambda: harness.step_from_reset(sim, count)]
    seconds = harness.median_seconds(calls, _BREAKPOINT_ROUNDS)
    with_one, without = count * sim.history.num_envs / seconds
    what = "throughput: with a breakpoint / without"
    return Figure("breakpoint", what, with_one, without, RATE, at_least=0.98)

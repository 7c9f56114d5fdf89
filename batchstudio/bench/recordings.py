"""Measures the time and memory that it takes to write, open and scrub recordings and rollouts."""

import dataclasses
import functools
import itertools
import json
import math
import pathlib
import tempfile
from collections.abc import Iterator

import jax
import numpy as np

from batchstudio.analysis.history import History
from batchstudio.api import simulation, sources
from batchstudio.base import patching
from batchstudio.base.recipe import Recipe
from batchstudio.bench import harness
from batchstudio.bench.harness import RATE, Figure, Workload
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model import model_files
from batchstudio.history.model.models import Models
from batchstudio.history.recording import files, writer
from batchstudio.history.ring import packing
from batchstudio.steppers.recording import RING_STEPS, record_steps
from batchstudio.viewer.sim.row_fetcher import RowFetcher

_SHOWN = 16
_QUADRUPED = pathlib.Path(__file__).parents[1] / "rl" / "tasks" / "models" / "quadruped.xml"
# Memory is read here, since a new process inherits the peak of `getrusage` from its parent.
_STATUS = pathlib.Path("/proc/self/status")
# This is text and not a function, since loading this module's imports could hide the peak.
_OPEN_A_ROLLOUT = """
import json, pathlib, mujoco
from batchstudio import open
model, status = mujoco.MjModel.from_xml_path({model!r}), pathlib.Path({status!r})
before = status.read_text()
open({path!r}, model=model, axes="steps,envs").frame(7, 100)
print(json.dumps([before, status.read_text()]))
"""


def measure_recording(workload: Workload) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _writing(workload, pathlib.Path(folder))
        yield from _reading(pathlib.Path(folder))


def _writing(workload: Workload, folder: pathlib.Path) -> Iterator[Figure]:
    """Times writing a recording against stepping alone."""
    sim = workload.with_options(history=packing.Rows(RING_STEPS))
    envs = np.arange(sim.history.num_envs)
    count = max(round(harness.steps_in(15.0, sim, trial_steps=4, rounds=2)), 8)
    paths = []

    def record() -> None:
        sim.batch.reset()
        paths.append(folder / f"run{len(paths)}.zarr")
        record_steps(sim.batch, paths[-1], count, envs, force=False, quiet=True)

    seconds = harness.median_seconds([record, lambda: harness.step_from_reset(sim, count)], 9)
    recorded, alone = count * len(envs) / seconds
    target = 0.93 if jax.default_backend() == "cpu" else None
    yield Figure("record", "record / stepping alone", recorded, alone, RATE, at_least=target)

    rows = recorded * sim.batch.store.layout.row_bytes
    disk = files.at(paths[-1]).size() / seconds[0]
    yield Figure("record_bytes", "written to disk / the rows' own size", disk, rows, "bytes/s")


def _reading(folder: pathlib.Path) -> Iterator[Figure]:
    """Compares a recording with one that is ten times as long."""
    steps_by_path = {folder / "short.zarr": 1500, folder / "long.zarr": 15_000}
    # This fills the compile cache, so that neither of the compared runs has to compile.
    _peak_memory("record", folder / "first.zarr", 1)
    peaks = {
        command: [_peak_memory(command, path, steps) for path, steps in steps_by_path.items()]
        for command in ("record", "replay")
    }
    draws = itertools.count(1)

    def seek(path: pathlib.Path) -> None:
        history = sources.open(path)
        history.frame(7, history.steps[next(draws) * 7919 % len(history.steps)])

    calls = [functools.partial(seek, path) for path in steps_by_path]
    short, long = 1000 * harness.median_seconds(calls, 20)
    what = "opening and one seek: 10 times the steps / as given"
    yield Figure("open", what, long, short, "ms", at_most=1.5)
    for command, (short, long) in peaks.items():
        what = f"peak memory of {command}: 10 times the steps / as given"
        yield Figure(f"{command}_memory", what, long, short, "MiB", at_most=1.2)


def _peak_memory(command: str, path: pathlib.Path, steps: int) -> float:
    status = harness.in_new_process(harness.program(_record_or_replay, command, str(path), steps))
    return _mib(status, "VmHWM")


def _record_or_replay(command: str, path: str, steps: int) -> None:
    """Records, or scrubs through a recording as the window would. Prints the process's status."""
    if command == "record":
        # The cartpole makes many steps quickly.
        recipe = Recipe("cartpole", num_envs=256)
        simulation.record(recipe, pathlib.Path(path), steps, None, force=False)
    else:
        fetcher = RowFetcher(sources.open(path))
        for step in range(0, steps, 16):
            fetcher.show(np.arange(_SHOWN), step, wait=True)
    print(json.dumps(_STATUS.read_text()))


def _mib(status: str, field: str) -> float:
    """Returns a process's resident memory for the field `VmRSS`, or its peak for `VmHWM`."""
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def measure_rollouts(_: Workload) -> Iterator[Figure]:
    """Measures the memory that a new process takes to open a rollout which has only `qpos`."""
    shape = 400, 1024, model_files.load(_QUADRUPED).nq
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "rollout.npz")
        np.savez(path, qpos=np.random.default_rng(0).random(shape, np.float32))
        code = _OPEN_A_ROLLOUT.format(model=str(_QUADRUPED), status=str(_STATUS), path=str(path))
        before, after = harness.in_new_process(code)
        size = path.stat().st_size / 2**20
    added = _mib(after, "VmHWM") - _mib(before, "VmRSS")
    what = "peak memory of opening a rollout of qpos / its size"
    yield Figure("rollout_memory", what, added, size, "MiB", at_most=3)


def measure_shards(workload: Workload) -> Iterator[Figure]:
    """Compares a recording in shards with the same one in a file for each chunk."""
    workload.sim.step(100)
    sample = workload.sim.history.snapshot()
    for key, steps, envs in (("long", 100_000, 4), ("wide", 512, 4096)):
        source = _repeated(sample, steps, envs)
        with tempfile.TemporaryDirectory() as folder:
            paths = [pathlib.Path(folder, name) for name in ("shards", "chunks")]
            source.save(paths[0])
            with patching.replaced(writer, "MAX_UNSHARDED_FILES", math.inf):
                source.save(paths[1])
            few, many = (sum(each.is_file() for each in path.rglob("*")) for path in paths)
            calls = [functools.partial(_scrub, path) for path in paths]
            sharded, plain = harness.median_seconds(calls, 7)
        what = f"{steps:,} steps of {envs:,} envs, in shards / in chunks"
        yield Figure(f"files_{key}", f"files of {what}", few, many, "files", at_most=0.1)
        yield Figure(f"scrub_{key}", f"scrubbing {what}", sharded, plain, "s", at_most=1.5)


def _repeated(sample: History, steps: int, envs: int) -> History:
    """Returns a history of that size, in which a sample's rows are repeated."""
    store, ids = sample.store, np.arange(envs)
    wanted = np.resize(store.steps, steps), ids % sample.num_envs
    nominal = store.origin.models.nominal
    origin = dataclasses.replace(store.origin, models=Models(lambda: nominal, dict, ids))
    copy = MemoryStore(origin, store.layout, ids, 0, store.request(*wanted).result())
    if store.resume is not None:
        copy.set_resume(store.resume, store.request_resume(*wanted).result())
    return History(copy)


def _scrub(path: pathlib.Path) -> None:
    """Opens a recording, and jumps about in it as the window would, with nothing in a cache."""
    history = sources.open(path)
    fetcher, shown = RowFetcher(history), np.arange(min(_SHOWN, history.num_envs))
    for step in np.random.default_rng(0).choice(len(history.steps), 20).tolist():
        fetcher.show(shown, step, wait=True)

"""Times writing a recording against stepping alone, and compares short and long recordings."""

import itertools
import pathlib
import subprocess
import sys
import tempfile

import jax
import numpy as np

from batchstudio.api import simulation, sources
from batchstudio.bench.figure import Figure, median_seconds
from batchstudio.bench.rollouts import status_mib
from batchstudio.bench.subject import Subject
from batchstudio.history.recording import files
from batchstudio.history.ring import packing
from batchstudio.steppers.recipe import Recipe
from batchstudio.steppers.recording import RING_STEPS, record_steps
from batchstudio.viewer.sim.row_fetcher import RowFetcher

_RUN_SECONDS, _ROUNDS = 15.0, 9
_SHORT_STEPS, _ENVS = 1500, 256


def measure(subject: Subject) -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        return _writing(subject, pathlib.Path(folder)) + _reading(pathlib.Path(folder))


def _writing(subject: Subject, folder: pathlib.Path) -> list[Figure]:
    sim = subject.with_options(history=packing.Rows(RING_STEPS))
    envs = np.arange(sim.history.num_envs)
    paths = []
    (trial_seconds,) = median_seconds([lambda: (sim.step(4), sim.wait())], 2)
    count = max(round(4 * _RUN_SECONDS / trial_seconds), 8)

    # Both start from the reset, since a step costs more once the robots lie on the floor.
    def record() -> None:
        sim.batch.reset()
        paths.append(folder / f"run{len(paths)}.zarr")
        record_steps(sim.batch, paths[-1], count, envs, force=False, quiet=True)

    def step() -> None:
        sim.batch.reset()
        sim.step(count)
        sim.wait()

    recorded, alone = median_seconds([record, step], _ROUNDS)
    rates = count * len(envs) / recorded, count * len(envs) / alone
    target = 0.93 if jax.default_backend() == "cpu" else None
    rows = count * len(envs) * sim.batch.store.layout.row_bytes / recorded
    disk = files.at(paths[-1]).size() / recorded
    return [
        Figure("record", "record / stepping alone", *rates, "env-steps/s", at_least=target),
        Figure("record_bytes", "written to disk / the rows' own size", disk, rows, "bytes/s"),
    ]


def _reading(folder: pathlib.Path) -> list[Figure]:
    """Compares a recording with one that is ten times as long.

    It uses `cartpole`, on which ten times the steps are quick to make.
    """
    paths = [folder / "short.zarr", folder / "long.zarr"]
    # This fills the compile cache, so that neither of the compared runs has to compile.
    _peak_memory("record", folder / "first.zarr", 1)
    peaks = {
        name: [
            _peak_memory(name, path, _SHORT_STEPS * factor)
            for path, factor in zip(paths, (1, 10), strict=True)
        ]
        for name in ("record", "replay")
    }
    draws = itertools.count(1)

    def seek(path: pathlib.Path) -> None:
        history = sources.open(path)
        history.frame(7, history.steps[next(draws) * 7919 % len(history.steps)])

    short, long = median_seconds([lambda: seek(paths[0]), lambda: seek(paths[1])], 20)
    longer = "10 times the steps / as given"
    return [
        Figure(
            "open", f"opening and one seek: {longer}", 1e3 * long, 1e3 * short, "ms", at_most=1.5
        ),
        *(
            Figure(
                f"{name}_memory",
                f"peak memory of {name}: {longer}",
                long_peak,
                short_peak,
                "MiB",
                at_most=1.2,
            )
            for name, (short_peak, long_peak) in peaks.items()
        ),
    ]


def _peak_memory(name: str, path: pathlib.Path, steps: int) -> float:
    code = f"import {__name__} as m; m.run({name!r}, {str(path)!r}, {steps})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    return float(done.stdout.split()[-1])


def run(name: str, path: str, steps: int) -> None:
    """Records, or scrubs through a recording as the window would, and prints the peak MiB."""
    if name == "record":
        recipe = Recipe("cartpole", num_envs=_ENVS)
        simulation.record(recipe, pathlib.Path(path), steps, None, force=False)
    else:
        fetcher = RowFetcher(sources.open(path))
        for step in range(0, steps, 16):
            fetcher.show(np.arange(16), step, wait=True)
    print(status_mib("VmHWM"))

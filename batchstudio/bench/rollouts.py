"""Measures the memory that it takes to open a rollout which has only `qpos`."""

import pathlib
import subprocess
import sys
import tempfile
from typing import TYPE_CHECKING

import numpy as np

from batchstudio.api import sources
from batchstudio.bench.figure import Figure
from batchstudio.history.model import model_files

if TYPE_CHECKING:
    from batchstudio.bench.subject import Subject

_MODEL = pathlib.Path(__file__).parents[1] / "rl" / "tasks" / "models" / "quadruped.xml"
_STEPS, _ENVS = 400, 1024
_MIB = 1 << 20


def measure(subject: "Subject") -> list[Figure]:
    """Opens the rollout in a new process, which has loaded nothing that could hide its peak."""
    shape = _STEPS, _ENVS, model_files.load(_MODEL).nq
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "rollout.npz")
        np.savez(path, qpos=np.random.default_rng(0).random(shape, np.float32))
        code = f"import {__name__} as m; m.run({str(path)!r})"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
        peak, size = float(done.stdout.split()[-1]), path.stat().st_size / _MIB
    what = "peak memory of opening a rollout of qpos / its size"
    return [Figure("rollout_memory", what, peak, size, "MiB", at_most=3)]


def run(path: str) -> None:
    """Opens a rollout and reads a frame, and prints by how many MiB that has raised the memory."""
    model = model_files.load(_MODEL)
    before = status_mib("VmRSS")
    sources.open(path, model=model, axes="steps,envs").frame(7, 100)
    print(status_mib("VmHWM") - before)


def status_mib(name: str) -> float:
    """Returns this process's resident memory for `VmRSS`, or its peak for `VmHWM`."""
    # Not `getrusage`, whose peak a new process inherits from the one that started it.
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition(f"{name}:")[2].split()[0]) / 1024

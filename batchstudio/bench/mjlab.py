"""Measures mjlab's training with a probe, and with a viewer too, against the same without."""

import contextlib
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable, Iterator

import numpy as np

from batchstudio import errors
from batchstudio.bench import training
from batchstudio.bench.figure import Figure, paired_medians
from batchstudio.bench.subject import Subject

# The cartpole has the cheapest step, so it shows the probe's cost most.
_TASKS = {"go1": "Mjlab-Velocity-Flat-Unitree-Go1", "cartpole": "Mjlab-Cartpole-Balance"}
_TARGETS = {"probe": 0.98, "viewer": 0.95}
_WARM_ROUNDS, _ROUNDS = 2, 24
_TRAINER = pathlib.Path(__file__).with_name("mjlab_trainer.py")


def measure(subject: Subject) -> list[Figure]:
    figures = []
    for key, task in _TASKS.items():
        rates = _rates(subject.mjlab_python, task) if subject.mjlab_python else {}
        for way, target in _TARGETS.items():
            rate, without = rates.get(way, (None, None))
            what = f"RSL-RL on {task}: with a {way} / without"
            figures.append(Figure(f"mjlab_{way}_{key}", what, rate, without, "env-steps/s", target))
    return figures


def _rates(python: str, task: str) -> dict[str, list[float]]:
    """Returns env-steps per second as [with, without], for each way of watching."""
    name = f"bench-{os.getpid()}"
    with trainings(python, task, name) as rounds:
        alone = paired_medians(rounds(_ROUNDS, "with a probe"))
        with training.viewer(name):
            return {"probe": alone, "viewer": paired_medians(rounds(_ROUNDS, "with a viewer"))}


@contextlib.contextmanager
def trainings(
    python: str, task: str, *arguments: str
) -> Iterator[Callable[[int, str], np.ndarray]]:
    """Starts `mjlab_trainer`. Yields `fn(count, what)`, which returns `[count, 2]` of its rates."""
    # Without -P, this folder's modules would hide those of the same names, such as mjlab.
    command = [python, "-P", _TRAINER, task, *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as trainer:

        def rounds(count: int, what: str) -> np.ndarray:
            assert trainer.stdin is not None and trainer.stdout is not None
            print(f"RSL-RL on {task}: {what}.", file=sys.stderr, flush=True)
            print(count, file=trainer.stdin, flush=True)
            lines = [trainer.stdout.readline().split() for _ in range(count)]
            if not all(lines):
                raise errors.Error(f"{python} could not train {task}. Does it have mjlab?")
            return np.array(lines, float)

        rounds(_WARM_ROUNDS, "starting")
        yield rounds

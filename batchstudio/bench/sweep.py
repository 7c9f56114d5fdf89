"""Measures throughput by batch size, against the bare engine and other ways to keep a history."""

import itertools
import math
import pathlib
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from batchstudio import errors
from batchstudio.bench.bare import BareScan
from batchstudio.bench.figure import all_seconds, median_seconds
from batchstudio.bench.subject import Subject
from batchstudio.history.ring import jax_devices
from batchstudio.steppers import compiling
from batchstudio.steppers.engines import backends

SIZES = (64, 256, 1024, 4096, 16_384)
WAYS = {"": "bare engine", "ring": "batchstudio", "host": "copy to the host", "stack": "stack Data"}

_RUN_SECONDS, _ROUNDS = 0.2, 7
_MIN_STEPS, _MAX_STEPS = 4, 250


class Point(NamedTuple):
    """One measurement, in env-steps per second.

    `rate` is the median, `low` and `high` are the quartiles, and `share` is the rate as a fraction
    of the bare engine's.
    """

    backend: str
    num_envs: int
    way: str
    rate: float
    low: float
    high: float
    share: float


def run(options: dict[str, Any], minutes: float) -> Iterator[Point]:
    """Yields the points for each size and backend.

    It starts no new size after `minutes`, and drops a backend at the first size that it refuses.
    """
    subject = Subject(options)
    deadline = time.monotonic() + 60 * minutes
    measured = False
    engines = (
        [options["backend"]] if "backend" in options else [each.name for each in backends.ON_DEVICE]
    )
    for size, backend in itertools.product(SIZES, list(engines)):
        if backend not in engines or (measured and time.monotonic() > deadline):
            continue
        print(f"Measuring {size:,} envs on {backend}.", file=sys.stderr, flush=True)
        try:
            with compiling.disk_cache():
                points = _points(subject, backend, size)
        except errors.Error as error:
            engines.remove(backend)
            if not engines and not measured:
                raise
            print(f"That is all for {backend}. {error}", file=sys.stderr)
            continue
        measured = True
        yield from points


def _points(subject: Subject, backend: str, size: int) -> list[Point]:
    sim = subject.with_options(backend=backend, num_envs=size)
    batch = sim.batch
    (trial_seconds,) = median_seconds([lambda: (sim.step(2), sim.wait())], 2)
    count = min(max(math.ceil(2 * _RUN_SECONDS / trial_seconds), _MIN_STEPS), _MAX_STEPS)
    stack_fits = 2 * count * size * batch.compiled.program.state_bytes < jax_devices.free_bytes()
    calls = {}
    for way in WAYS:
        if way == "ring":
            calls[way] = lambda: (sim.step(count), sim.wait())
        elif way != "stack" or stack_fits:
            calls[way] = BareScan(batch.task, size, count, way).run
    batch.reset()
    rates = count * size / all_seconds(list(calls.values()), _ROUNDS)
    low, middle, high = np.percentile(rates, [25, 50, 75], axis=0).tolist()
    fractions = np.median(rates / rates[:, :1], axis=0).tolist()
    return [
        Point(backend, size, WAYS[way], middle[i], low[i], high[i], fractions[i])
        for i, way in enumerate(calls)
    ]


def plot(points: list[Point], title: str, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    engines = list(dict.fromkeys(point.backend for point in points))
    figure = Figure(figsize=(4.5 * len(engines), 3.4), layout="constrained")
    for axes, backend in zip(
        figure.subplots(1, len(engines), squeeze=False)[0], engines, strict=True
    ):
        for way in WAYS.values():
            if curve := [p for p in points if (p.backend, p.way) == (backend, way)]:
                sizes = [p.num_envs for p in curve]
                rates = [p.rate for p in curve]
                error_bars = [[p.rate - p.low, p.high - p.rate] for p in curve]
                axes.errorbar(sizes, rates, np.transpose(error_bars), marker=".", label=way)
        axes.set(xscale="log", yscale="log", xlabel="envs", ylabel="env-steps/s")
        axes.set_title(
            f"{title} on {backend}, {jax.local_devices()[0].device_kind}", parse_math=False
        )
        axes.legend()
    figure.savefig(path, dpi=100)

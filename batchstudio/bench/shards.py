"""Compares a recording in shards with the same one in a file for each chunk."""

import dataclasses
import functools
import math
import pathlib
import tempfile

import numpy as np

from batchstudio.analysis.history import History
from batchstudio.api import sources
from batchstudio.base import patching
from batchstudio.bench.figure import Figure, median_seconds
from batchstudio.bench.subject import Subject
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model.models import Models
from batchstudio.history.recording import writer
from batchstudio.viewer.sim.row_fetcher import RowFetcher

_SHAPES = {"long": (100_000, 4), "wide": (512, 4096)}
_SEEKS, _SHOWN, _ROUNDS = 20, 16, 7


def measure(subject: Subject) -> list[Figure]:
    subject.sim.step(100)
    sample = subject.sim.history.snapshot()
    figures = []
    for key, (steps, envs) in _SHAPES.items():
        source = _repeated(sample, steps, envs)
        with tempfile.TemporaryDirectory() as folder:
            paths = [pathlib.Path(folder, name) for name in ("shards", "chunks")]
            source.save(paths[0])
            with patching.replaced(writer, "MAX_UNSHARDED_FILES", math.inf):
                source.save(paths[1])
            few, many = (sum(each.is_file() for each in path.rglob("*")) for path in paths)
            sharded, plain = median_seconds([functools.partial(_scrub, p) for p in paths], _ROUNDS)
        what = f"{steps:,} steps of {envs:,} envs, in shards / in chunks"
        figures += [
            Figure(f"files_{key}", f"files of {what}", few, many, "files", at_most=0.1),
            Figure(f"scrub_{key}", f"scrubbing {what}", sharded, plain, "s", at_most=1.5),
        ]
    return figures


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
    for step in np.random.default_rng(0).choice(len(history.steps), _SEEKS).tolist():
        fetcher.show(shown, step, wait=True)

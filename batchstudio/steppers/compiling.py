"""Compiles through a cache on disk, and tells the user about a long wait."""

import concurrent.futures
import contextlib
import math
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from batchstudio import errors
from batchstudio.base import long_jobs
from batchstudio.base.long_jobs import Worker

_T = TypeVar("_T")

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 3.0
_REMINDER_SECONDS = 30.0


@contextlib.contextmanager
def disk_cache(folder: pathlib.Path | None = None) -> Iterator[None]:
    """Caches on disk what the block compiles. Without `folder`, a user's JAX cache comes first."""
    if folder is None and jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    ours = {
        "jax_compilation_cache_dir": str(
            folder or platformdirs.user_cache_path("batchstudio") / "jax"
        ),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    theirs = {name: jax.config.values[name] for name in ours}
    _configure(ours)
    try:
        yield
    finally:
        _configure(theirs)


def announced(what: str, compile_: Callable[[], _T]) -> _T:
    """Runs `compile_`. If that takes long, prints on stderr that `what` is being compiled.

    It runs on another thread, because XLA does not notice Ctrl-C.
    """
    began = time.monotonic()
    worker = Worker("compile")
    future = worker.submit(compile_)
    worker.close(wait=False)

    def is_done_within(seconds: float) -> bool:
        for _ in range(math.ceil(seconds / _POLL_SECONDS)):
            if concurrent.futures.wait([future], _POLL_SECONDS).done:
                return True
            long_jobs.raise_if_stopped()
        return False

    if not is_done_within(_QUIET_SECONDS):
        _say(f"Compiling {what}. The result is cached, so the next launch is quicker.")
        while not is_done_within(_REMINDER_SECONDS):
            _say(f"Still compiling after {time.monotonic() - began:.0f} s.")
        _say(f"Compiled in {time.monotonic() - began:.0f} s.")
    return future.result()


def _configure(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    # JAX decides at its first compile whether there is a cache, and must be told to look again.
    compilation_cache.reset_cache()


def _say(text: str) -> None:
    errors.say(text, sys.stderr)

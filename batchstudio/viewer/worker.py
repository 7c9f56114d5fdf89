"""Runs a slow job beside the sim thread."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

# Tracing swaps a task's model and JAX's cache for a while, so jobs must take turns.
_TURN = threading.Lock()


def start(job: Callable[[], _T]) -> concurrent.futures.Future[_T]:
    def in_turn() -> _T:
        with _TURN:
            return job()

    pool = concurrent.futures.ThreadPoolExecutor(1, "batchstudio worker")
    future = pool.submit(in_turn)
    pool.shutdown(wait=False)
    return future

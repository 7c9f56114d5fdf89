"""Runs a slow job beside the sim thread."""

import concurrent.futures
import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from batchstudio import errors
from batchstudio.steppers import memory

_T = TypeVar("_T")

# Tracing swaps a task's model and JAX's cache for a while, so jobs must take turns.
_TURN = threading.Lock()


def start(job: Callable[[], _T]) -> concurrent.futures.Future[_T]:
    """Whatever the job raises comes out as an `Error`, which the window shows and outlives."""

    def in_turn() -> _T:
        try:
            with _TURN, memory.explained():
                return job()
        except errors.Error:
            raise
        except Exception as error:
            logging.getLogger("batchstudio").exception("A job beside the sim thread failed.")
            raise errors.Error(errors.describe(error)) from error

    pool = concurrent.futures.ThreadPoolExecutor(1, "batchstudio worker")
    future = pool.submit(in_turn)
    pool.shutdown(wait=False)
    return future

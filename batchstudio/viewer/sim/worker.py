"""Runs a slow job on a worker thread, so that the sim thread does not wait for it."""

import concurrent.futures
import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from batchstudio import errors
from batchstudio.steppers import memory

_T = TypeVar("_T")

# Tracing swaps a task's model and JAX's cache for a while, so jobs must take turns.
_JOB_LOCK = threading.Lock()


def start(job: Callable[[], _T]) -> concurrent.futures.Future[_T]:
    """Starts a job on a new thread, and returns its future.

    Any exception from the job becomes an `Error`, which the window shows without closing.
    """

    def in_turn() -> _T:
        try:
            with _JOB_LOCK, memory.explained():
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

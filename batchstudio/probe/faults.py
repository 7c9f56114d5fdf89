"""Keeps an exception in the probe from ending training."""

import collections
import contextlib
import logging
from collections.abc import Callable, Iterator

from batchstudio import errors

LOG = logging.getLogger("batchstudio")


class Faults:
    """Catches every exception of the probe's jobs, and logs the first one of each job.

    Attributes:
        on_repeat: Gets the job, the count and the cause whenever a job's failures have doubled.
    """

    def __init__(self) -> None:
        self.on_repeat: Callable[[str, int, str], object] = lambda job, count, cause: None
        self._logged: set[str] = set()
        self._counts = collections.Counter[str]()

    def log_once(self, key: str, text: str) -> None:
        """Logs a warning, unless one with the same key has been logged."""
        if key not in self._logged:
            self._logged.add(key)
            LOG.warning("%s", text)

    @contextlib.contextmanager
    def contained(self, job: str) -> Iterator[None]:
        """Catches exceptions in the block. `job` completes the text "batchstudio cannot ..."."""
        try:
            yield
        except Exception as error:
            cause = errors.cause_of(error)
            self.log_once(job, f"batchstudio cannot {job}. Training goes on. {cause}")
            count = self._counts[job] = self._counts[job] + 1
            if count > 1 and count.bit_count() == 1:
                self.on_repeat(job, count, cause)

"""Keeps an exception in the probe from ending training."""

import contextlib
import logging
from collections.abc import Iterator

from batchstudio import errors

LOG = logging.getLogger("batchstudio")


class Faults:
    """Catches every exception of the probe's jobs, and logs the first one of each job."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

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

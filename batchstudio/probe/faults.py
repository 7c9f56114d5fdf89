"""Keeps a fault of the probe's from ending training."""

import contextlib
import logging
from collections.abc import Iterator

from batchstudio import errors

LOG = logging.getLogger("batchstudio")


class Faults:
    """Logs the first fault of each job, and swallows all."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    @contextlib.contextmanager
    def contained(self, job: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if job not in self._told:
                self._told.add(job)
                cause = str(error) if isinstance(error, errors.Error) else errors.describe(error)
                LOG.warning("batchstudio cannot %s. Training goes on. %s", job, cause)

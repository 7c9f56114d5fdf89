"""The arguments of a `Probe` that do not change."""

import dataclasses
import os
import pathlib

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.query import conditions
from batchstudio.history.runs import folder
from batchstudio.probe.conditions import When

LOG_EVERY, LOG_LIMIT = 2000, 2 << 30
_MIN_LOG_LIMIT = 1 << 10


@dataclasses.dataclass(frozen=True)
class Settings:
    """`Probe` describes each one. Creating it checks them."""

    name: str
    history: float = 5.0
    incidents: pathlib.Path | None = None
    when: When | None = None
    max_incidents: int = 16
    answer_every: int | None = None
    obs: bool = True
    log: pathlib.Path | None = None
    log_every: int = LOG_EVERY
    log_limit: int = LOG_LIMIT

    def __post_init__(self) -> None:
        validation.not_negative("history", self.history)
        if self.when is not None and not self.saves_incidents:
            raise errors.Error(
                "when= says what is an incident. Give incidents= or log= a folder too."
            )
        if isinstance(self.when, str):
            conditions.parse(self.when, None, None)
        if self.answer_every is not None:
            validation.whole_number("answer_every", self.answer_every, 1)
        if self.saves_incidents:
            validation.whole_number("max_incidents", self.max_incidents, 0)
        validation.whole_number("log_every", self.log_every, 1)
        validation.whole_number("log_limit, in bytes,", self.log_limit, _MIN_LOG_LIMIT, 2**63)
        if self.log is not None:
            folder.check_target(self.log)

    @property
    def saves_incidents(self) -> bool:
        return self.incidents is not None or self.log is not None


def absolute(path: str | os.PathLike[str] | None) -> pathlib.Path | None:
    """Returns a folder's path in a form that outlasts a change of the working folder."""
    return None if path is None else pathlib.Path(path).expanduser().absolute()

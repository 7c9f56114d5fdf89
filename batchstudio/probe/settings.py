"""What a probe is told before it records: the user's options, and the rank of its process."""

import dataclasses
import itertools
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history import conditions, run_folder
from batchstudio.probe.conditions import When

LOG_EVERY, LOG_LIMIT = 2000, 2 << 30
_MIN_LOG_LIMIT = 1 << 10


@dataclasses.dataclass(frozen=True)
class ProbeOptions:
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
            run_folder.check_target(self.log)

    @property
    def saves_incidents(self) -> bool:
        return self.incidents is not None or self.log is not None


def absolute(path: str | os.PathLike[str] | None) -> pathlib.Path | None:
    """Returns a folder's path in a form that outlasts a change of the working folder."""
    return None if path is None else pathlib.Path(path).expanduser().absolute()


DEFAULT_NAME = "trainer"


class Rank(NamedTuple):
    """This process's index among all `total` of them, and what is added to the trainer's name."""

    number: int = 0
    total: int = 1
    suffix: str = ""


def this_rank() -> Rank:
    """Returns the rank that `jax.distributed` or torchrun has given this process."""
    jax = sys.modules.get("jax")
    if jax is not None and jax.distributed.is_initialized():
        number = jax.process_index()
        return Rank(number, jax.process_count(), f".{number}" if number else "")
    number, total = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if number.isdecimal() and total.isdecimal() and int(total) > 1:
        return Rank(int(number), int(total), f".{int(number)}")
    return Rank()


def job_id() -> str:
    """Returns text that is the same for the ranks of one torchrun job, and differs between jobs."""
    return ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))


def names_to_try(name: str) -> Iterator[str]:
    """Yields the name for this rank's socket. If it is the default, numbered ones follow."""
    suffix = this_rank().suffix
    yield name + suffix if suffix else name
    if name == DEFAULT_NAME:
        yield from (f"{name}-{number}{suffix}" for number in itertools.count(2))

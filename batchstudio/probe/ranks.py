"""Finds this process's place among those of a distributed run, and the names that go with it."""

import itertools
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

DEFAULT_NAME = "trainer"


class Rank(NamedTuple):
    """This process's index among all `total` of them, and what is added to the trainer's name."""

    number: int = 0
    total: int = 1
    suffix: str = ""


def of_this_process() -> Rank:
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
    suffix = of_this_process().suffix
    yield name + suffix if suffix else name
    if name == DEFAULT_NAME:
        yield from (f"{name}-{number}{suffix}" for number in itertools.count(2))

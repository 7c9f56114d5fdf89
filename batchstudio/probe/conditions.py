"""Turns a probe's `when=` into a function that computes the `incident` channel of a row."""

import sys
from collections.abc import Callable
from typing import Any

from batchstudio.history import conditions
from batchstudio.history.ring import packing, queries
from batchstudio.history.ring.library import Library
from batchstudio.history.ring.queries import ConditionTable
from batchstudio.history.schema.arrays import Array
from batchstudio.history.schema.labels import Namer
from batchstudio.history.schema.row import Layout
from batchstudio.probe.tape import Row

When = str | Callable[..., Any]
"""A condition as text, or `fn(channels) -> bool` for one env."""

# The channels that every condition is given, since `ends early` needs them.
_ALWAYS_READ = ("done", "truncated", "health")


class TextCondition:
    """Tests each env's row against a condition in text. It parses the text for the first row."""

    def __init__(self, text: str, namer: Namer) -> None:
        self._text = text
        self._namer = namer
        self._parsed: tuple[Layout, ConditionTable] | None = None

    def __call__(self, row: Row) -> Array:
        layout, table = self._parsed = self._parsed or self._parse(row)
        # The test reads a ring, so it is given one of a single row.
        blocks = {name: rows[None] for name, rows in packing.packed(layout, row).items()}
        return queries.meets(layout, blocks, 0, table)

    def _parse(self, row: Row) -> tuple[Layout, ConditionTable]:
        """Returns the layout of only the channels that the condition reads, and its table."""
        parsed = conditions.parse(self._text, packing.layout_of(row), self._namer)
        read = {*_ALWAYS_READ, *(clause.measure.channel for clause in parsed.clauses)}
        layout = packing.layout_of({name: array for name, array in row.items() if name in read})
        return layout, ConditionTable.of(layout, parsed)


def for_library(when: When, namer: Namer, library: Library) -> Callable[[Row], Array]:
    """Returns a function that tests a batch's row, whose arrays are in `library`."""
    if isinstance(when, str):
        return TextCondition(when, namer)
    return lambda row: library.test_each_env(when, row)


def may_need_jax(when: When | None, library: Library) -> bool:
    """Returns whether `when` is a function that could be written in JAX, for other arrays."""
    return callable(when) and library.name != "JAX" and sys.modules.get("jax") is not None

"""What a command prints: text for a reader, or with `--json` one document and nothing else."""

import argparse
import contextlib
import ctypes
import os
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from batchstudio import errors
from batchstudio.history.schema import json_text
from batchstudio.history.schema.json_text import Json

_HEADING_WIDTH, _TEXT_WIDTH = 10, 90


class Printout(NamedTuple):
    """The result of a command, as JSON data and as text.

    Attributes:
        is_compact: Whether the JSON is one line, as suits arrays of numbers.
    """

    data: Json
    text: str = ""
    is_compact: bool = False

    def show(self, as_json: bool) -> None:
        if as_json:
            print(json_text.for_output(self.data, None if self.is_compact else 2), flush=True)
        elif self.text:
            errors.say(self.text)


def add_json(parser: argparse.ArgumentParser, what: str = "the result") -> None:
    parser.add_argument("--json", action="store_true", help=f"print only {what}, as JSON")


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps stdout free of what a user's code, a C library or another process prints."""
    sys.stdout.flush()
    stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        # These buffers would otherwise be written at exit, after the JSON.
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)


def headed(lines: Mapping[str, str]) -> str:
    """Returns each text beside its heading. Lines break only between words."""
    width = max([_HEADING_WIDTH, *(len(heading) + 1 for heading in lines)])
    found = []
    for heading, text in lines.items():
        wrapped = textwrap.wrap(text, _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False)
        found.append(heading.ljust(width) + ("\n" + " " * width).join(wrapped))
    return "\n".join(found)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Returns rows in aligned columns, with four digits of each float."""
    cells = [[f"{v:z.4g}" if isinstance(v, float) else str(v) for v in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

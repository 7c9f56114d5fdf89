"""`TextTable`: the header and the cells of a CSV file, from a logger or a spreadsheet."""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import json
import pathlib
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.schema import channels

_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".log")
# Of two that give as many numbers, the first is taken.
_SEPARATORS = "\t;|, "
# The separator and the header are found in so many lines.
_SAMPLED_LINES = 200
# Python's strings take about so many times the bytes of the file.
_BYTES_PER_BYTE = 16
_MISSING = frozenset({"", "-", "na", "n/a", "#n/a", "null", "none"})
_NUMBER = re.compile(r"[-+\u2212]?([\d.,]*\d[\d.,]*(e[-+\u2212]?\d+)?|nan|inf)", re.IGNORECASE)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,]\d{3})+([.,]\d+)?")


class _TextLine(NamedTuple):
    number: int
    cells: list[str]
    is_comment: bool

    @property
    def num_numbers(self) -> int:
        return 0 if self.is_comment else sum(bool(_NUMBER.fullmatch(cell)) for cell in self.cells)

    @property
    def words(self) -> list[str]:
        return [cell for cell in self.cells if cell and not _NUMBER.fullmatch(cell)]


@dataclasses.dataclass(frozen=True, eq=False)
class TextTable:
    """The cells of a file, as text.

    Attributes:
        names: Each column's heading, or None if the file has no header.
        cells: The cells of each column.
        lines: The number of each row's line in the file.
        was_cut: Whether a last line was left out, because it was cut short.
    """

    path: pathlib.Path
    names: list[str] | None
    cells: list[Sequence[str]]
    lines: list[int]
    was_cut: bool

    def numbers(self, column: int) -> np.ma.MaskedArray:
        """Returns a column's numbers, with its empty cells masked."""
        cells = self.cells[column]
        if self._decimal_mark == ".":
            with contextlib.suppress(ValueError):
                return np.ma.array(np.array(cells, float), mask=False)
        values, marks = np.ma.masked_all(len(cells)), self._marks(column)
        filled = [row for row, cell in enumerate(cells) if cell.lower() not in _MISSING]
        found = []
        for row in filled:
            try:
                found.append(float(cells[row].translate(marks)))
            except ValueError:
                raise self.bad_cell(row, column, "a number") from None
        values[filled] = found
        return values

    def bad_cell(self, row: int, column: int, wanted: str) -> errors.Error:
        name = repr(self.names[column]) if self.names else column + 1
        return errors.Error(
            f"Line {self.lines[row]} of {self.path} has {self.cells[column][row][:40]!r} in the "
            f"column {name}, which is not {wanted}. Correct that cell, or delete the line."
        )

    @functools.cached_property
    def _decimal_mark(self) -> str:
        """The mark that most of the numbers have."""
        sample = [cell for each in self.cells for cell in each[:_SAMPLED_LINES]]
        text = "".join(filter(_NUMBER.fullmatch, sample))
        return max(".,", key=text.count)

    def _marks(self, column: int) -> dict[int, str]:
        """Returns the translation of a column's numbers into Python's spelling."""
        marks = {"\u2212": "-", "\xa0": "", "\u202f": "", ",": "."}
        other = "," if self._decimal_mark == "." else "."
        # A logger may write its time with another decimal mark, which then parts no thousands.
        if all(_THOUSANDS.fullmatch(cell) for cell in self.cells[column] if other in cell):
            marks[other] = ""
        return str.maketrans(marks)


def is_table(path: pathlib.Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def read(path: pathlib.Path) -> TextTable:
    validation.check_file("The table", path)
    size = _BYTES_PER_BYTE * path.stat().st_size
    validation.check_room(f"Reading {path}", size, "Give a part of it.")
    try:
        data = path.read_bytes()
        # This is the standard library's reader of a BOM. It knows UTF-8, UTF-16 and UTF-32.
        text = data.decode(json.detect_encoding(data), errors="replace")
        separator = max(_SEPARATORS, key=lambda each: _numbers_with(each, text))
        lines = list(_lines(text, separator))
    except OSError as error:
        raise errors.Error(f"Cannot read {path}: {error.strerror}.") from error
    except csv.Error as error:
        raise errors.Error(f"{path} is not a table: {error}. Save it as CSV.") from error
    names, start = _header(lines[:_SAMPLED_LINES])
    rows = [line for line in lines[start:] if _is_row(path, line, names)]
    if not rows:
        raise errors.Error(f"{path} has no row of numbers. Give a table with a row for each step.")
    # A logger that is killed leaves a part of a line.
    was_cut = len(rows) > 1 and len(rows[-1].cells) < min(len(each.cells) for each in rows[:-1])
    rows = rows[: len(rows) - was_cut]
    width = len(names or _trimmed(rows[0].cells))
    channels.check_count(width)
    for line in rows:
        if len(line.cells) < width or any(line.cells[width:]):
            raise errors.Error(
                f"Line {line.number} of {path} has {len(_trimmed(line.cells))} cells, and "
                f"{'the header' if names else 'the first row'} has {width}, so it is not clear "
                "which column each number is in. Correct the line, or delete it. If a comma is "
                "both the separator and the decimal mark, save the table with semicolons."
            )
    cells = list(zip(*(line.cells[:width] for line in rows), strict=True))
    return TextTable(path, names, [*cells], [line.number for line in rows], was_cut)


def _lines(text: str, separator: str) -> Iterator[_TextLine]:
    """Yields the lines that are not empty."""
    lines = [line.strip(" \n") for line in io.StringIO(text, newline=None)]
    # NumPy writes its header as a comment.
    plain = (line.lstrip("#% ") + "\n" for line in lines)
    reader = csv.reader(plain, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield _TextLine(reader.line_num, stripped, lines[reader.line_num - 1].startswith("#"))


def _numbers_with(separator: str, text: str) -> int:
    sample = itertools.islice(_lines(text[: 1 << 16], separator), _SAMPLED_LINES)
    return sum(line.num_numbers for line in sample)


def _header(lines: Sequence[_TextLine]) -> tuple[list[str] | None, int]:
    """Returns the columns' names, and the index of the first line after them and any title."""
    counts = [line.num_numbers for line in lines]
    most = max(counts, default=0)
    full = [index for index, count in enumerate(counts) if 2 * count > most]
    if not full:
        return None, len(lines)
    width = statistics.mode(len(_trimmed(lines[index].cells)) for index in full)

    def likeness(index: int) -> tuple[bool, int]:
        """A title has another width than the rows, and a line of units has few different words."""
        return len(_trimmed(lines[index].cells)) == width, len({*lines[index].words})

    worded = [i for i in range(full[-1]) if len(lines[i].words) > max(most / 2, counts[i])]
    if not worded:
        first = next(index for index in full if len(_trimmed(lines[index].cells)) == width)
        # pandas numbers the columns of an array.
        return None, first + (width > 2 and lines[first].cells == [*map(str, range(width))])
    start = max(worded, key=likeness) + 1
    names = _trimmed(lines[start - 1].cells)
    if not counts[start] and start in worded and not lines[start].is_comment:
        units = itertools.chain(lines[start].cells, itertools.repeat(""))
        names = [f"{name} {unit}".strip() for name, unit in zip(names, units, strict=False)]
        start += 1
    return names, start


def _is_row(path: pathlib.Path, line: _TextLine, names: list[str] | None) -> bool:
    """Returns False for a remark among the rows, and for the header if it is repeated."""
    if not line.is_comment and any(map(_NUMBER.fullmatch, line.cells)):
        return True
    if names and sorted(line.words) == sorted(names) and line.words != names:
        raise errors.Error(
            f"Line {line.number} of {path} is a second header, with the columns in another order. "
            "Split the file there."
        )
    return False


def _trimmed(cells: list[str]) -> list[str]:
    """Returns cells without the empty ones at their end."""
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]

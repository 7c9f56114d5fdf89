"""Conditions on a row, such as `reward < -1 or unhealthy`. The text is parsed, never run."""

import operator
import re
from typing import Any, NamedTuple

from batchstudio import errors
from batchstudio.history.query import measures
from batchstudio.history.query.measures import Measure
from batchstudio.history.schema.layout import Layout

MAX_CLAUSES = 16
COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}

_LONGEST, _LARGEST = 1000, 3e38
_NAME = r""""([^"]*)"|'([^']*)'|([^\s\[\]()<>=!"']+)"""
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.,])"
_END = r"(?=\s+(?:and|or)\b|\s*$)"
_WORDS = {"unhealthy": Measure("health"), r"end(?:s|ed)[ _]early": measures.ENDED_EARLY}


class Clause(NamedTuple):
    """One comparison. `closes` says that `or`, or the end, follows it."""

    measure: Measure
    comparison: str
    limit: float
    closes: bool


class Condition(NamedTuple):
    """Clauses, of which `and` binds tighter than `or`."""

    text: str
    clauses: tuple[Clause, ...]


class ParseError(errors.Error):
    """Points at the place.

    Attributes:
        cause: What is wrong there.
        place: Its index in the text.
    """

    def __init__(self, text: str, place: int, cause: str) -> None:
        super().__init__(f"Cannot read the condition. {cause}\n  {text}\n  {' ' * place}^")
        self.cause, self.place = cause, place


def parse(text: str, layout: Layout | None, model: Any) -> Condition:
    """Reads a condition. With no layout, it only checks the form."""
    if len(text) > _LONGEST:
        raise errors.Error(f"A condition can have {_LONGEST:,} characters at most.")
    reader, clauses = _Reader(text, layout, model), []
    while True:
        if len(clauses) == MAX_CLAUSES:
            raise reader.error(f"A condition can have {MAX_CLAUSES} parts at most.")
        clause = reader.clause()
        joint = reader.need(r"and\b|or\b|$", "`and`, `or` or the end")[0]
        clauses.append(Clause(*clause, closes=joint != "and"))
        if not joint:
            return Condition(text.strip(), tuple(clauses))


class _Reader:
    def __init__(self, text: str, layout: Layout | None, model: Any) -> None:
        self._text, self._layout, self._model = text.replace("\N{MINUS SIGN}", "-"), layout, model
        self._at = 0

    def clause(self) -> tuple[Measure, str, float]:
        for word, measure in _WORDS.items():
            if self._take(word + _END):
                return measure, ">", 0.0
        absolute = self._take(r"abs\s*\(")
        measure = self._measure()
        if absolute:
            self.need(r"\)", "a `)`")
            measure = measure._replace(absolute=True)
        field = self._layout and self._layout.fields[measure.channel]
        if (not field or field.dtype.kind == "b") and re.match(_END, self._text[self._at :]):
            return measure, "!=", 0.0
        comparison = self.need("|".join(COMPARISONS), f"one of {' '.join(COMPARISONS)}")[0]
        number = self.need(_NUMBER, "a number")
        if abs(float(number[0])) > _LARGEST:
            raise self.error("That number is too large.", number.start())
        return measure, comparison, float(number[0])

    def need(self, pattern: str, what: str) -> re.Match[str]:
        if not (match := self._take(pattern)):
            raise self.error(f"Expected {what}, as in `reward < -1`.")
        return match

    def error(self, cause: str, place: int | None = None) -> ParseError:
        return ParseError(self._text, self._at if place is None else place, cause)

    def _take(self, pattern: str) -> re.Match[str] | None:
        self._at = len(self._text) - len(self._text[self._at :].lstrip())
        match = re.compile(pattern).match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match

    def _measure(self) -> Measure:
        name = self.need(_NAME, "a channel's name")
        channel, place, inside = name[name.lastindex or 0], name.start(), None
        if self._text.startswith("[", self._at):
            inside = self.need(r"\[([^\]]*)\]", "a component and a `]`")
        if self._layout is None:
            return Measure(channel)
        try:
            measure = measures.checked(self._layout, channel)
            if inside is None:
                return measure
            place, given = inside.start(1), inside[1].strip().strip("\"'")
            numbers = re.fullmatch(r"-?\d{1,9}(\s*,\s*-?\d{1,9})*", given)
            index = tuple(map(int, given.split(","))) if numbers else ()
            component = index[0] if len(index) == 1 else index or given
            return measures.named(self._layout, self._model, channel, component)
        except errors.Error as error:
            raise self.error(str(error).partition(" Choose from")[0], place) from error

"""Conditions on a row, such as `reward < -1 or unhealthy`. The text is parsed, never run."""

import operator
import re
from typing import NamedTuple

from batchstudio import errors
from batchstudio.history.query import measures
from batchstudio.history.query.measures import Measure
from batchstudio.history.schema.labels import Namer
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

_MAX_CHARACTERS = 1000
# A limit must fit in a float32.
_MAX_LIMIT = 3e38
# A channel's name, in double quotes, in single quotes, or bare.
_NAME = r""""([^"]*)"|'([^']*)'|([^\s\[\]()<>=!"']+)"""
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.,])"
# Looks ahead for the end of a clause.
_END = r"(?=\s+(?:and|or)\b|\s*$)"
_KEYWORDS = {"unhealthy": Measure("health"), r"end(?:s|ed)[ _]early": measures.ENDED_EARLY}


class Clause(NamedTuple):
    """One comparison of a measure with a limit. `closes` is true unless `and` follows it."""

    measure: Measure
    comparison: str
    limit: float
    closes: bool


class Condition(NamedTuple):
    """A parsed condition: clauses joined by `and` and `or`, where `and` binds tighter."""

    text: str
    clauses: tuple[Clause, ...]


class ParseError(errors.Error):
    """An error in the text of a condition. Its message points at the place.

    Attributes:
        cause: What is wrong.
        place: The index in the text at which it is wrong.
    """

    def __init__(self, text: str, place: int, cause: str) -> None:
        super().__init__(f"Cannot read the condition. {cause}\n  {text}\n  {' ' * place}^")
        self.cause, self.place = cause, place


def parse(text: str, layout: Layout | None, namer: Namer | None) -> Condition:
    """Parses a condition.

    Args:
        text: The condition, such as `reward < -1 or unhealthy`.
        layout: The channels that it may use. With None, only the syntax is checked.
        namer: Names the components. It is called only if a component is given by name.
    """
    if len(text) > _MAX_CHARACTERS:
        raise errors.Error(f"A condition can have {_MAX_CHARACTERS:,} characters at most.")
    parser = _Parser(text, layout, namer)
    clauses = []
    while True:
        if len(clauses) == MAX_CLAUSES:
            raise parser.error(f"A condition can have {MAX_CLAUSES} parts at most.")
        clause = parser.clause()
        connective = parser.need(r"and\b|or\b|$", "`and`, `or` or the end")[0]
        clauses.append(Clause(*clause, closes=connective != "and"))
        if not connective:
            return Condition(text.strip(), tuple(clauses))


class _Parser:
    """Reads the text of a condition from left to right."""

    def __init__(self, text: str, layout: Layout | None, namer: Namer | None) -> None:
        self._text = text.replace("\N{MINUS SIGN}", "-")
        self._layout = layout
        self._namer = namer
        self._position = 0

    def clause(self) -> tuple[Measure, str, float]:
        """Reads one clause, and returns its measure, comparison and limit."""
        for word, measure in _KEYWORDS.items():
            if self._take(word + _END):
                return measure, ">", 0.0
        absolute = self._take(r"abs\s*\(")
        measure = self._measure()
        if absolute:
            self.need(r"\)", "a `)`")
            measure = measure._replace(absolute=True)
        # A boolean channel needs no comparison. With no layout, any channel might be boolean.
        boolean = self._layout is None or self._layout.fields[measure.channel].dtype.kind == "b"
        if boolean and re.match(_END, self._text[self._position :]):
            return measure, "!=", 0.0
        comparison = self.need("|".join(COMPARISONS), f"one of {' '.join(COMPARISONS)}")[0]
        number = self.need(_NUMBER, "a number")
        if abs(float(number[0])) > _MAX_LIMIT:
            raise self.error("That number is too large.", number.start())
        return measure, comparison, float(number[0])

    def need(self, pattern: str, what: str) -> re.Match[str]:
        """Like `_take`, but raises an error that says `what` was expected if nothing matches."""
        match = self._take(pattern)
        if not match:
            raise self.error(f"Expected {what}, as in `reward < -1`.")
        return match

    def error(self, cause: str, place: int | None = None) -> ParseError:
        return ParseError(self._text, self._position if place is None else place, cause)

    def _take(self, pattern: str) -> re.Match[str] | None:
        """Skips white space, and then consumes `pattern` if it comes next."""
        self._position = len(self._text) - len(self._text[self._position :].lstrip())
        match = re.compile(pattern).match(self._text, self._position)
        if match:
            self._position = match.end()
        return match

    def _measure(self) -> Measure:
        name = self.need(_NAME, "a channel's name")
        channel = name[name.lastindex or 0]
        place = name.start()
        brackets = None
        if self._text.startswith("[", self._position):
            brackets = self.need(r"\[([^\]]*)\]", "a component and a `]`")
        if self._layout is None:
            return Measure(channel)
        try:
            measure = measures.checked(self._layout, channel)
            if brackets is None:
                return measure
            place = brackets.start(1)
            component = _component(brackets[1])
            return measures.named(self._layout, self._namer, channel, component)
        except errors.Error as error:
            raise self.error(str(error).partition(" Choose from")[0], place) from error


def _component(text: str) -> int | tuple[int, ...] | str:
    """Reads the text between square brackets: an index, one index for each axis, or a name."""
    text = text.strip().strip("\"'")
    if not re.fullmatch(r"-?\d{1,9}(\s*,\s*-?\d{1,9})*", text):
        return text
    indices = tuple(map(int, text.split(",")))
    return indices[0] if len(indices) == 1 else indices

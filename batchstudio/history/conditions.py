"""Conditions on a row, such as `reward < -1 or unhealthy`. The text is parsed, never run."""

import operator
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history import measures
from batchstudio.history.measures import Measure
from batchstudio.history.schema import channels
from batchstudio.history.schema.arrays import namespace
from batchstudio.history.schema.labels import Namer
from batchstudio.history.schema.row import Layout

MAX_CLAUSES = 16
_OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
COMPARISONS = {**_OPERATORS, "nan": lambda values, _: ~namespace(values).isfinite(values)}

_MAX_CHARACTERS = 1000
# A limit must fit in a float32.
_MAX_LIMIT = 3e38
# A channel's name: in double quotes, in single quotes, a derived `contact(...)`, or bare.
_NAME = (
    r""""([^"]*)"|'([^']*)'"""
    r"""|(contact\s*\((?:"[^"]*"|'[^']*'|[^()"'])*\))"""
    r"""|([^\s\[\]()<>=!"']+)"""
)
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

    @property
    def channels(self) -> set[str]:
        """The channels that its clauses name."""
        return {each.measure.channel for each in self.clauses if not each.measure.composite}

    def met(self, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """Tests some rows on the host, given how to read a channel as `[steps, envs, ...]`."""
        any_group, this_group = np.False_, np.True_
        for measure, comparison, limit, closes in self.clauses:
            this_group = this_group & COMPARISONS[comparison](measures.values(measure, read), limit)
            if closes:
                any_group, this_group = any_group | this_group, np.True_
        return np.asarray(any_group)


DerivedLayout = Callable[[str], Layout]
"""Returns a layout that has a channel which is not recorded. Raises `Error` if there is none."""


class ParseError(errors.Error):
    """An error in the text of a condition. Its message points at the place.

    Attributes:
        cause: What is wrong.
        place: The index in the text at which it is wrong.
    """

    def __init__(self, text: str, place: int, cause: str) -> None:
        super().__init__(f"Cannot read the condition. {cause}\n  {text}\n  {' ' * place}^")
        self.cause, self.place = cause, place


def parse(
    text: str, layout: Layout | None, namer: Namer | None, derived: DerivedLayout | None = None
) -> Condition:
    """Parses a condition.

    Args:
        text: The condition, such as `reward < -1 or unhealthy`.
        layout: The recorded channels that it may use. With None, only the syntax is checked.
        namer: Names the components. It is called only if a component is given by name.
        derived: Finds the derived channels. Without it, they are refused.
    """
    if len(text) > _MAX_CHARACTERS:
        raise errors.Error(f"A condition can have {_MAX_CHARACTERS:,} characters at most.")
    parser = _Parser(text, layout, namer, derived)
    clauses: list[Clause] = []
    # `a and nan(obs)` is `a and nan(obs/x) or a and nan(obs/y)`, so one group can become several.
    groups: list[list[Clause]] = [[]]
    while True:
        alternatives = parser.alternatives()
        groups = [[*group, clause] for group in groups for clause in alternatives]
        if len(clauses) + sum(map(len, groups)) > MAX_CLAUSES:
            raise parser.error(f"A condition can have {MAX_CLAUSES} parts at most.")
        connective = parser.need(r"and\b|or\b|$", "`and`, `or` or the end")[0]
        if connective != "and":
            for *others, last in groups:
                clauses += [*others, last._replace(closes=True)]
            groups = [[]]
        if not connective:
            return Condition(text.strip(), tuple(clauses))


class _Parser:
    """Reads the text of a condition from left to right."""

    def __init__(
        self, text: str, layout: Layout | None, namer: Namer | None, derived: DerivedLayout | None
    ) -> None:
        self._text = text.replace("\N{MINUS SIGN}", "-")
        self._layout = layout
        self._namer = namer
        self._derived = derived
        self._position = 0

    def alternatives(self) -> list[Clause]:
        """Reads one test, and returns the clauses of which any one meets it."""
        if not self._take(r"nan\s*\("):
            return [Clause(*self._comparison(), closes=False)]
        members = self._group()
        found = [Measure(name, absolute=True) for name in members] or [self._measure()]
        self.need(r"\)", "a `)`")
        return [Clause(measure, "nan", 0.0, closes=False) for measure in found]

    def _group(self) -> list[str]:
        """Reads a name such as `obs` that stands for all `obs/...`, if one comes next."""
        start, fields = self._position, self._layout.fields if self._layout else {}
        name = self._take(_NAME)
        group = name[name.lastindex or 0] if name else ""
        members = [n for n, f in fields.items() if n.startswith(f"{group}/") and all(f.shape)]
        if group in fields or not members:
            self._position = start
            return []
        return members

    def _comparison(self) -> tuple[Measure, str, float]:
        """Reads one comparison, and returns its measure, operator and limit."""
        for word, measure in _KEYWORDS.items():
            if self._take(word + _END):
                return measure, ">", 0.0
        absolute = self._take(r"abs\s*\(")
        measure = self._measure()
        if absolute:
            self.need(r"\)", "a `)`")
            measure = measure._replace(absolute=True)
        # A boolean channel needs no comparison. With no layout, any channel might be boolean.
        field = self._layout and self._layout.fields.get(measure.channel)
        boolean = self._layout is None or (field and field.dtype.kind == "b")
        if boolean and re.match(_END, self._text[self._position :]):
            return measure, "!=", 0.0
        comparison = self.need("|".join(_OPERATORS), f"one of {' '.join(_OPERATORS)}")[0]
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
            layout = self._layout if channel in self._layout.fields else self._unrecorded(channel)
            measure = measures.checked(layout, channel)
            if brackets is None:
                return measure
            place = brackets.start(1)
            component = _component(brackets[1])
            return measures.named(layout, self._namer, channel, component)
        except errors.Error as error:
            raise self.error(str(error).partition(" Choose from")[0], place) from error

    def _unrecorded(self, channel: str) -> Layout:
        assert self._layout is not None
        if self._derived is not None:
            return self._derived(channel)
        if channels.is_derived(channel):
            raise errors.Error(
                f"{channel} is derived from the rows afterwards, so a trainer cannot test it. "
                "Record it as a channel of your own."
            )
        return self._layout


def _component(text: str) -> int | tuple[int, ...] | str:
    """Reads the text between square brackets: an index, one index for each axis, or a name."""
    text = text.strip().strip("\"'")
    if not re.fullmatch(r"-?\d{1,9}(\s*,\s*-?\d{1,9})*", text):
        return text
    indices = tuple(map(int, text.split(",")))
    return indices[0] if len(indices) == 1 else indices

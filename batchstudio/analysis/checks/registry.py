"""`Finding`, and `check`, which registers a function that yields findings."""

import contextlib
import dataclasses
import functools
import importlib
import operator
import pathlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar, overload

import numpy as np

from batchstudio import errors
from batchstudio.analysis import progress
from batchstudio.analysis.checks.evidence import Exhibit
from batchstudio.base import validation
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.runs.run_folder import INCIDENT
from batchstudio.history.runs.run_index import ClipFiles, RunIndex, RunReader

SEVERITIES = FAULT, WARNING, NOTE = "fault", "warning", "note"
NOT_EXAMINED = "not_examined"
_CHOICES_OF_CLIPS = "all", "some", "incidents", "newest", "none"


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that a check has to say, with the env and the step that show it.

    Attributes:
        kind: A short name for programs, such as `not_finite`.
        severity: `fault` if it is surely wrong, `warning` if it is probably wrong, or `note` if it
            is worth knowing but no problem.
        text: What was found, with its numbers, and what to try.
        env: The env's index in the whole batch, or None if it is about no single env.
        step: The step, or None if it is about no single step.
        channel: The recorded or derived channel to plot, or None if no channel shows it.
        component: A name in that channel where there is one, else an index. None is all of it.
        values: The numbers of the text, by name.
        title: Its heading in the window. The default is its check's, or else its kind in words.
        overlay: The overlay that shows it. The default is its check's.
        topic: Which fault of its kind it is, such as `dead` or `wrong_sign/slip`. Findings with the
            same kind and topic are of the same fault, in whatever clip or run they are.
        explains: Its symptoms, each as a kind or as the start of a `key`. If it is a fault or a
            warning, then it takes the place of those findings.
        evidence: What a built-in check has computed for the window to draw, beside `channel`.
        key: Its kind and its topic, as in `reward/wrong_sign/slip`.
    """

    kind: str
    severity: str
    text: str
    env: int | None = None
    step: int | None = None
    channel: str | None = None
    component: str | int | None = None
    # The text has the same numbers, and a NaN here would make equal findings differ.
    values: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    title: str | None = None
    overlay: str | None = None
    topic: str | None = None
    explains: Sequence[str] = dataclasses.field(default=(), compare=False)
    # It is no field, so that `dataclasses.asdict` stays fit for JSON. `replace` still keeps it.
    evidence: dataclasses.InitVar[Sequence[Exhibit]] = ()
    key: str = dataclasses.field(init=False)

    def __post_init__(self, evidence: Sequence[Exhibit]) -> None:
        object.__setattr__(self, "evidence", tuple(evidence))
        for name in ("kind", "severity", "text", "channel", "title", "overlay", "topic"):
            value, is_needed = getattr(self, name), name in ("kind", "severity", "text")
            if not (isinstance(value, str) and value) and (is_needed or value is not None):
                raise errors.Error(f"A finding's {name} must be text, not {value!r}.")
        validation.names_among("severity", [self.severity], SEVERITIES)
        # Checks compute with NumPy, whose numbers JSON does not take.
        for name in ("env", "step", "component"):
            value = getattr(self, name)
            if value is not None and not (name == "component" and isinstance(value, str)):
                object.__setattr__(self, name, _whole_number(name, value))
        object.__setattr__(self, "values", _plain_values(self.values))
        symptoms = [self.explains] if isinstance(self.explains, str) else self.explains
        if not (isinstance(symptoms, list | tuple) and all(isinstance(s, str) for s in symptoms)):
            raise errors.Error(f"A finding's explains must be a list of kinds, not {symptoms!r}.")
        object.__setattr__(self, "explains", list(symptoms))
        object.__setattr__(self, "key", "/".join(filter(None, [self.kind, self.topic])))

    @property
    def exhibits(self) -> tuple[Exhibit, ...]:
        """What was given as `evidence`."""
        return vars(self)["evidence"]

    @property
    def is_left_out(self) -> bool:
        """Whether it only says what was not examined."""
        return (self.kind, self.severity) == (NOT_EXAMINED, NOTE)

    def __str__(self) -> str:
        return errors.printable(self.text)

    def extended(self, sentence: str, **values: object) -> "Finding":
        """Returns a copy whose text ends with one more sentence, and which has its values too."""
        stop = "" if self.text.endswith((".", "?", "!")) else "."
        text = f"{self.text}{stop} {sentence}"
        return dataclasses.replace(self, text=text, values={**self.values, **values})


def not_examined(text: str, **values: float) -> Finding:
    """Returns the note that says what was left out."""
    return Finding(NOT_EXAMINED, NOTE, text, values=values, title="Not examined")


def _whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise errors.Error(f"A finding's {name} must be one whole number, not {value!r}.") from None


def _plain_values(values: object) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise errors.Error(f"A finding's values must be a dict of numbers, not {values!r}.")
    for name, value in values.items():
        if value is not None and np.asarray(value).dtype.kind not in "biufU":
            raise errors.Error(f"The finding's value {name!r} must be a number, not {value!r}.")
    return {str(name): np.asarray(value).tolist() for name, value in values.items()}


class LoggedClip(Protocol):
    """What the built-in checks use of a run's `Clip`."""

    files: ClipFiles

    @functools.cached_property
    def history(self) -> BaseHistory: ...


class LoggedRun(Protocol):
    """What the built-in checks use of a `Run`, which stands above them."""

    reader: RunReader

    @property
    def clips(self) -> Sequence[LoggedClip]: ...

    def clip(self, files: ClipFiles) -> LoggedClip: ...


def readable(clips: Iterable[LoggedClip]) -> Iterator[BaseHistory]:
    """Yields the rows of some clips, but not of a damaged one, which the examination reports."""
    for clip in clips:
        with contextlib.suppress(errors.Error):
            yield clip.history


def newest_history(run: LoggedRun) -> BaseHistory | None:
    """Returns the rows of a run's newest clip that is no incident, if they can be read."""
    return next(readable([clip for clip in run.clips if clip.files.why != INCIDENT][-1:]), None)


def with_checkpoint(finding: Finding, index: RunIndex, step: int) -> Finding:
    """Adds the last checkpoint before a step to a finding, if the run has one."""
    if (path := progress.checkpoint_before(index, step)) is None:
        return finding
    return finding.extended(f"The last checkpoint before it is {path}.", checkpoint=path)


CheckFunction = Callable[..., Iterable[Finding] | Finding | None]
_Function = TypeVar("_Function", bound=CheckFunction)


@dataclasses.dataclass(frozen=True, eq=False)
class Check:
    """A registered function, with the options that `check` describes."""

    function: CheckFunction
    of: str
    title: str | None
    plot: str | None
    overlay: str | None
    order: float
    clips: str
    every_env: bool
    may_be_outgrown: bool

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def is_built_in(self) -> bool:
        return str(self.function.__module__).startswith(f"{__package__}.")


_checks: dict[tuple[str, str, str | None], Check] = {}


@overload
def check(function: _Function, /) -> _Function: ...


@overload
def check(
    *,
    of: str = ...,
    title: str | None = ...,
    plot: str | None = ...,
    overlay: str | None = ...,
    order: float = ...,
    clips: str = ...,
    every_env: bool = ...,
    may_be_outgrown: bool = ...,
) -> Callable[[_Function], _Function]: ...


def check(
    function: CheckFunction | None = None,
    /,
    *,
    of: str = "history",
    title: str | None = None,
    plot: str | None = None,
    overlay: str | None = None,
    order: float = 100,
    clips: str = "all",
    every_env: bool = False,
    may_be_outgrown: bool = False,
) -> Callable[..., Any]:
    """Registers a function that yields `Finding`s, so that `explain` and the window run it.

    Use it as `@check` or `@check(...)`. A function with the same module, name and title as an
    earlier one replaces it.

    Args:
        function: Takes a `History` or a `Run`. If it has a parameter `env`, that is the env that
            the user has asked about, or None. Findings of other envs are dropped in any case.
        of: `history` or `run`: what the function takes.
        title: The heading of its findings in the window.
        plot: The channel to plot for a finding that names none.
        overlay: The overlay that a click on one of its findings switches on.
        order: Among findings of one severity, the lowest comes first. Give a cause a lower number
            than its symptoms. The built-in checks have numbers below 100.
        clips: Which of a run's clips a check of a history gets: `all`, `some`, `incidents`,
            `newest` or `none`. `some` is for a state that lasts. It gives the newest few, and then
            as many earlier ones as it takes to find since when a finding has been there.
        every_env: Gives it a running source itself, which waits meanwhile. Otherwise it gets a
            copy, which has only some of the envs of a large batch.
        may_be_outgrown: Makes its findings notes in a run whose policy is still getting better.
    """
    validation.names_among("value of `of`:", [of], ("history", "run"))
    validation.names_among("value of `clips`:", [clips], _CHOICES_OF_CLIPS)
    order = validation.not_negative("A check's order", order)

    def register(function: _Function) -> _Function:
        if not hasattr(function, "__code__"):
            raise errors.Error(
                f'A check is a function, not {function!r}. Give options by name, as in of="run".'
            )
        key = function.__module__, function.__qualname__, title
        _checks[key] = Check(
            function, of, title, plot, overlay, order, clips, every_env, may_be_outgrown
        )
        return function

    return register if function is None else register(function)


def registered(of: str | None = None) -> list[Check]:
    """Returns the checks of a `history`, those of a `run`, or all of them, by their order."""
    _import_built_in_checks()
    found = [each for each in list(_checks.values()) if of in (None, each.of)]
    return sorted(found, key=lambda each: each.order)


@functools.cache
def _import_built_in_checks() -> None:
    for module in pkgutil.iter_modules([str(pathlib.Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")

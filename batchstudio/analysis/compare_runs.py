"""Says how a second training run differs from the first: in its setup, curves and findings."""

import collections
import dataclasses
import itertools
import json
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.analysis import progress
from batchstudio.analysis.checks.registry import NOTE, Finding, LoggedRun
from batchstudio.analysis.checks.run_examination import RunExamination
from batchstudio.analysis.wording import counted
from batchstudio.history.ring.totals import BIN_STEPS
from batchstudio.history.runs import fine_curves
from batchstudio.history.runs.run_folder import LEARNER, Point
from batchstudio.history.runs.run_index import RunIndex
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.history.schema.json_text import Json
from batchstudio.history.setup import Change

# The last quarter of what both runs have is compared, in blocks whose scatter is the noise.
_END_SHARE, _BLOCKS = 0.25, 8
# A curve has moved if it has by this share of its size, and by so many times its scatter between
# blocks, between points, and between envs (as a standard error).
_MIN_SHARE, _BLOCK_SCATTERS, _POINT_SCATTERS, _ERRORS = 0.1, 2.0, 3.0, 4.0
# The scatter between points is that of the last few, and with fewer than three it is not known.
_RECENT_POINTS, _MIN_POINTS = 6, 3
# A curve of the learner's has no blocks or envs, so it must move by more: with that scatter, and
# without it.
_MIN_LEARNER_SHARES = 0.25, 0.5
# A term's move must also be this share of all the terms' sizes.
_MIN_SHARE_OF_TERMS = 0.01
# The 5th and 95th percentile of a normal distribution are so many standard deviations apart.
_BAND_WIDTH = 3.29
# Two trainers whose counts grow at rates so far apart count different things.
_MAX_RATE_RATIO = 1000.0
# These only count steps and episodes, which the endings and `episodes/*` say better.
_BOOKKEEPING = ("done", "truncated", "episode_step", "episode_reward", "state_was_set", "incident")
_MAX_LISTED, _MAX_VALUE_LENGTH = 8, 60


class Move(NamedTuple):
    """A curve's mean in both runs, and the difference that its noise could have made."""

    a: float
    b: float
    noise: float

    @property
    def share(self) -> float:
        """The difference, as a share of the larger of the two."""
        return abs(self.b - self.a) / (max(abs(self.a), abs(self.b)) or 1)


@dataclasses.dataclass(frozen=True)
class RunComparison:
    """How the run `b` differs from `a`. Printing it gives a summary.

    Attributes:
        steps: The steps of `a` and of `b` over which the curves are compared.
        note: Where that is in training, and what is left out.
        settings: The two values of each setting that differs. One that a run lacks is None.
        command: The two commands, if they differ.
        commit: The two commits, if they differ.
        curves: The curves that moved beyond their noise: the reward, and then the most first.
        terms: The same for the reward's terms.
        endings: For each reason, its share of the episodes that ended in `a` and in `b`.
        endings_differ: Whether those shares differ beyond chance.
        only_a: The findings that `b` lacks, or has only as notes.
        only_b: The same for `b`.
    """

    steps: tuple[range, range]
    note: str
    settings: dict[str, tuple[Json, Json]]
    command: tuple[str, str] | None
    commit: tuple[str | None, str | None] | None
    curves: dict[str, Move]
    terms: dict[str, Move]
    endings: dict[str, tuple[float, float]]
    endings_differ: bool
    only_a: list[Finding]
    only_b: list[Finding]

    @property
    def is_alike(self) -> bool:
        """Whether no curve or ending moved, and no fault or warning is in only one of the two."""
        has_findings = any(each.severity != NOTE for each in (*self.only_a, *self.only_b))
        return not (self.curves or self.terms or self.endings_differ or has_findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "is_alike": self.is_alike,
            **vars(self),
            "steps": [[each.start, each.stop] for each in self.steps],
            "curves": {name: move._asdict() for name, move in self.curves.items()},
            "terms": {name: move._asdict() for name, move in self.terms.items()},
            "only_a": list(map(dataclasses.asdict, self.only_a)),
            "only_b": list(map(dataclasses.asdict, self.only_b)),
        }

    def __str__(self) -> str:
        settings = [f"{key}: {_pair(*values)}" for key, values in self.settings.items()]
        endings = [f"{name}: {a:.0%} -> {b:.0%}" for name, (a, b) in self.endings.items()]
        sections = {
            "Settings that differ": settings,
            "Only the second has": _finding_lines(self.only_b),
            "Only the first has": _finding_lines(self.only_a),
            "Curves that moved": _move_lines(self.curves),
            "Reward terms that moved": _move_lines(self.terms),
            "Why episodes end": endings if self.endings_differ else [],
            "Commits": [each or "not known" for each in self.commit or ()],
            "Commands": [each or "not known" for each in self.command or ()],
        }
        lines = []
        if self.is_alike:
            verdict = "The runs are alike: no curve or term moved beyond its noise."
            lines += [verdict] if any(self.steps) else []
            lines.append("Neither has a fault or a warning that the other lacks.")
        if not settings:
            lines.append("No recorded setting differs.")
        for heading, items in ((h, items) for h, items in sections.items() if items):
            lines += [f"{heading}:", *(_filled(each, "  ") for each in items[:_MAX_LISTED])]
            if len(items) > _MAX_LISTED:
                lines.append(f"  and {len(items) - _MAX_LISTED:,} more, which --json lists")
        return errors.printable("\n".join([*lines, _filled(self.note, "")]))


def compare(a: LoggedRun, b: LoggedRun) -> RunComparison:
    """Compares two runs at the same point of their training. Each is examined as a whole."""
    indices = a.reader.read(), b.reader.read()
    for run, index in zip((a, b), indices, strict=True):
        if not (index.points or index.clips):
            raise errors.Error(f"The run {run.reader.path} has no rows yet. Compare it later.")
    first, second, where = _stretches(*indices)
    moves, left_out = _moves(first, second)
    terms = {n.removeprefix(REWARD_TERMS): m for n, m in moves.items() if _is_term(n)}
    least = _MIN_SHARE_OF_TERMS * sum(max(abs(m.a), abs(m.b)) for m in terms.values())
    terms = {name: m for name, m in terms.items() if abs(m.b - m.a) > max(m.noise, least)}
    curves = {n: m for n, m in moves.items() if abs(m.b - m.a) > m.noise and not _is_term(n)}
    # A curriculum has gone further in the longer run, which is no difference between the two.
    setups = [
        each.run.setup.at(each.steps.stop) if each.steps else each.run.setup
        for each in (first, second)
    ]
    keys = dict.fromkeys(key for each in setups for key in each.settings)
    changes = [Change(0, key, *(each.settings.get(key) for each in setups)) for key in keys]
    # A whole group that only one run has must not bury a changed number.
    changes.sort(key=lambda each: each.old is None or each.new is None)
    commits = [
        s.commit and s.commit + " with uncommitted changes" * bool(s.is_dirty) for s in setups
    ]
    commands = setups[0].command, setups[1].command
    found = [RunExamination(run).findings() for run in (a, b)]
    endings, endings_differ = _endings(first, second)
    return RunComparison(
        steps=(first.steps, second.steps),
        note=" ".join([where, *left_out]),
        settings={each.key: (each.old, each.new) for each in changes if each.differs},
        command=commands if commands[0] != commands[1] else None,
        commit=(commits[0], commits[1]) if commits[0] != commits[1] else None,
        curves=dict(sorted(curves.items(), key=lambda c: (c[0] != "reward", -c[1].share))),
        terms=dict(sorted(terms.items(), key=lambda term: -abs(term[1].b - term[1].a))),
        endings=endings,
        endings_differ=endings_differ,
        only_a=_only_in(found[0], found[1]),
        only_b=_only_in(found[1], found[0]),
    )


class _Side(NamedTuple):
    """The steps of one run that are compared."""

    run: RunIndex
    steps: range

    @property
    def points(self) -> list[Point]:
        start, stop = self.steps.start, self.steps.stop
        return [p for p in self.run.points if p.step >= start and p.step + 1 - p.rows < stop]

    @property
    def offset(self) -> float:
        """How far the middle of its points is from its own, in units of its length."""
        points = self.points or self.run.points
        middle = (points[0].step + 1 - points[0].rows + points[-1].step + 1) / 2
        return (middle - self.steps.start) / len(self.steps) - 0.5

    def means(self, name: str, count: int) -> np.ndarray:
        """Returns a curve's mean in each of so many blocks."""
        edges = np.linspace(self.steps.start, self.steps.stop, count + 1).astype(int).tolist()
        blocks = itertools.starmap(range, itertools.pairwise(edges))
        return np.array([progress.mean_in(self.run, name, each) for each in blocks])

    def error(self, name: str) -> float:
        """Returns the standard error that comes from a curve's spread over the envs."""
        found = []
        for point in (each for each in self.points if name in each.curves):
            count = point.envs or self.run.num_envs
            if name.startswith("episodes/"):
                count = min(count, sum(point.episodes.values()))
            low, _, high = point.curves[name]
            found.append((high - low) / _BAND_WIDTH / math.sqrt(max(count, 1)))
        return float(np.median(found)) if found else 0.0

    def scatter(self, name: str) -> float | None:
        """Returns how much a curve changes from point to point, if it has enough of them."""
        begun = [p for p in self.run.points if p.step + 1 - p.rows < self.steps.stop]
        values = [p.curves[name][1] for p in begun if name in p.curves][-_RECENT_POINTS:]
        return float(np.abs(np.diff(values)).mean()) if len(values) >= _MIN_POINTS else None

    def endings(self) -> collections.Counter[str]:
        """Returns how many episodes have ended for each reason."""
        fine = self.run.fine.between(self.steps.start, self.steps.stop - 1)
        if not len(fine.steps):
            return progress.endings_of(self.points)
        counts = {
            name.removeprefix(fine_curves.REASONS): round(np.nansum(rates * fine.envs) * BIN_STEPS)
            for name, rates in fine.curves.items()
            if name.startswith(fine_curves.REASONS)
        }
        return +collections.Counter(counts)


def _stretches(a: RunIndex, b: RunIndex) -> tuple[_Side, _Side, str]:
    """Returns the end of the training that both runs have had, and a sentence that names it."""
    wholes = progress.steps_of(a), progress.steps_of(b)
    if not all(wholes):
        return _Side(a, range(0)), _Side(b, range(0)), "One run has no curves to compare."
    spans = _counts(a, b) or [(each.start, each.stop) for each in wholes]
    low, high = max(start for start, _ in spans), min(stop for _, stop in spans)
    found = []
    for index, whole, span in zip((a, b), wholes, spans, strict=True):
        common = np.interp([low, high] if low < high else span, span, [whole.start, whole.stop])
        start, stop = np.round(common).astype(int).tolist()
        size = max(round(_END_SHARE * (stop - start)), min(_BLOCKS * BIN_STEPS, stop - start), 1)
        found.append(_Side(index, range(stop - size, stop)))
    first, second = (
        f"from {progress.when(index, steps[0]).removesuffix(' of training')} to "
        + progress.when(index, steps[-1])
        for index, steps in found
    )
    where = first if first == second else f"{first} in the first, and {second} in the second"
    text = f"The curves are compared {where}."
    if low >= high:
        text += " The runs have no part of their training in common."
    for word, whole, each in zip(("first", "second"), wholes, found, strict=True):
        if whole.stop - each.steps.stop > BIN_STEPS:
            text += f" The {word} goes on to {progress.when(each.run, whole[-1])}."
    return found[0], found[1], text


def _counts(a: RunIndex, b: RunIndex) -> list[tuple[int, int]] | None:
    """Returns each trainer's own count at its start and end, unless the steps do as well."""
    spans, rates = [], []
    for index in (a, b):
        steps = progress.steps_of(index)
        start, stop = (progress.train_step_at(index, step) for step in (steps[0], steps[-1]))
        if start is None or stop is None or start >= stop or any(p.went_back for p in index.parts):
            return None
        spans.append((start, stop))
        rates.append((stop - start) / len(steps))
    ratio, shortest = max(rates) / min(rates), min(stop - start for start, stop in spans)
    # The counts are coarse. The steps keep episodes that begin together in step with each other.
    is_in_step = ratio < 1.25 and abs(spans[0][0] - spans[1][0]) < _MIN_SHARE * shortest
    return None if is_in_step or ratio > _MAX_RATE_RATIO else spans


def _moves(a: _Side, b: _Side) -> tuple[dict[str, Move], list[str]]:
    """Returns the curves that can be compared, and sentences on those that cannot."""
    if not a.steps:
        return {}, []
    own, other = (
        [n for n in each.run.curve_names if n not in _BOOKKEEPING and "termination/" not in n]
        for each in (a, b)
    )
    # A term that only one run has pays nothing in the other.
    names = [n for n in dict.fromkeys(own + other) if _is_term(n) or (n in own and n in other)]
    fine = a.run.fine.curves.keys() & b.run.fine.curves.keys()
    count = min(max(min(len(a.steps), len(b.steps)) // BIN_STEPS, 1), _BLOCKS)
    moves, too_coarse = {}, 0
    for name in (*names, *fine & {fine_curves.FAILED}):
        is_fine = name in fine or not (name in own and name in other)
        if not is_fine and abs(a.offset - b.offset) > 1:
            too_coarse += 1
            continue
        is_known = [name in each or not _is_term(name) for each in (own, other)]
        means = np.array(
            [
                s.means(name, count) if k else np.zeros(count)
                for s, k in zip((a, b), is_known, strict=True)
            ]
        )
        if (means := means[:, np.isfinite(means).all(axis=0)]).size:
            noise = _noise(a, b, name, means, is_fine)
            moves[name] = Move(float(means[0].mean()), float(means[1].mean()), noise)
    text = f"{counted(too_coarse, 'curve')} had no points at that stage in both, and are left out."
    return moves, [text] if too_coarse else []


def _noise(a: _Side, b: _Side, name: str, means: np.ndarray, is_fine: bool) -> float:
    """Returns the largest difference that is not yet a move, given `[2, blocks]` means."""
    size = np.abs(means.mean(axis=1)).max()
    # The gap between the runs has neither the trend nor the rhythm that both have. Its changes from
    # block to block are the noise, so a gap that opens within the stretch still counts.
    changes = np.abs(np.diff(means[1] - means[0]))
    found = [_MIN_SHARE * size, _BLOCK_SCATTERS * changes.mean() if len(changes) else 0]
    found.append(_ERRORS * math.hypot(a.error(name), b.error(name)))
    if name == fine_curves.FAILED:
        rows = [len(each.steps) * max(each.run.num_envs, 1) for each in (a, b)]
        found.append(_ERRORS * math.sqrt(size / rows[0] + size / rows[1]))
    if not is_fine:
        # If a curve explodes in one run, only the other shows what its usual noise is.
        scatters = [each for each in (a.scatter(name), b.scatter(name)) if each is not None]
        found.append(_POINT_SCATTERS * min(scatters, default=0))
        if name.startswith(LEARNER):
            found.append(_MIN_LEARNER_SHARES[not scatters] * size)
    return float(max(found))


def _endings(a: _Side, b: _Side) -> tuple[dict[str, tuple[float, float]], bool]:
    """Returns the shares of each reason, and whether any differs beyond chance."""
    own, other = (each.endings() if each.steps else collections.Counter[str]() for each in (a, b))
    totals = [max(each.total(), 1) for each in (own, other)]
    shares = {n: (own[n] / totals[0], other[n] / totals[1]) for n, _ in (own + other).most_common()}
    if not (own and other):
        return shares, max(totals) > _ERRORS**2

    def differs(name: str) -> bool:
        pooled = (own[name] + other[name]) / sum(totals)
        error = math.sqrt(pooled * (1 - pooled) * (1 / totals[0] + 1 / totals[1]))
        return abs(shares[name][1] - shares[name][0]) > max(_MIN_SHARE, _ERRORS * error)

    return shares, any(map(differs, shares))


def _only_in(own: Sequence[Finding], other: Sequence[Finding]) -> list[Finding]:
    """Returns the first finding of each key that the other run lacks, or has only as a note."""
    known = {each.key for each in other}
    severe = {each.key for each in other if each.severity != NOTE}
    found: dict[str, Finding] = {}
    for each in own:
        if not each.is_left_out and each.key not in (known if each.severity == NOTE else severe):
            found.setdefault(each.key, each)
    return list(found.values())


def _is_term(name: str) -> bool:
    return name.startswith(REWARD_TERMS)


def _finding_lines(findings: Sequence[Finding]) -> list[str]:
    lines = [f"{f.kind} ({f.severity}): {f.text}" for f in findings if f.severity != NOTE]
    notes = ", ".join(each.key for each in findings if each.severity == NOTE)
    return [*lines, f"notes: {notes}"] if notes else lines


def _move_lines(moves: Mapping[str, Move]) -> list[str]:
    return [f"{name}: {move.a:z.3g} -> {move.b:z.3g}" for name, move in moves.items()]


def _pair(a: Json, b: Json) -> str:
    return " -> ".join(
        _shortened(["not set" if v is None else json.dumps(v, ensure_ascii=False) for v in (a, b)])
    )


def _shortened(texts: Sequence[str]) -> Iterator[str]:
    """Yields the part of each of two long texts in which they begin to differ."""
    same = len(
        list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*texts, strict=False)))
    )
    start = max(same - _MAX_VALUE_LENGTH // 3, 0) if max(map(len, texts)) > _MAX_VALUE_LENGTH else 0
    for text in texts:
        stop = start + _MAX_VALUE_LENGTH
        yield "..." * (start > 0) + text[start:stop] + "..." * (stop < len(text))


def _filled(text: str, margin: str) -> str:
    lines = textwrap.wrap(text, 96, break_long_words=False, break_on_hyphens=False)
    return margin + f"\n{2 * margin}".join(lines)

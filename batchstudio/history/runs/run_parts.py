"""The parts of a run, one for each start of its job, and the marks that go on its curves."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from batchstudio.history.origin import TRAIN_STEP, Tags
from batchstudio.history.runs.run_folder import FirstStep, Journal, Point, SavedClip

RESUME, MISSING_RANK = "resume", "missing_rank"

# The ranks of a job that is stopped end up to a rollout apart, which is no death of one of them.
_STEPS_APART = 64
_MAX_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Part:
    """The steps of a run from one start of its job.

    Attributes:
        first_step: Its first step.
        last_step: The last step of its points and clips so far.
        ranks: How many ranks the job had.
        missing: For each rank that stopped while the others went on, the first step that lacks it.
        has_other_model: Whether its model differs from that of the part before.
        went_back: The trainer's own count at the end of the part before and at the start of this
            one, if the second is lower.
        points: Each rank's own points, by rank. A rank that wrote no journal is not among them.
    """

    first_step: int
    last_step: int
    ranks: int
    missing: Mapping[int, int]
    has_other_model: bool = False
    went_back: tuple[float, float] | None = None
    points: Mapping[int, Sequence[Point]] = dataclasses.field(default_factory=dict, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "points"}


class Mark(NamedTuple):
    """A step from which a run's curves are not of the same training, or of the same envs.

    Attributes:
        kind: `resume` or `missing_rank`.
        text: What changed there, in sentences.
        is_warning: Whether something has gone wrong.
        values: The numbers of the text, by name.
    """

    step: int
    kind: str
    text: str
    is_warning: bool
    values: Mapping[str, Any]


def parts_of(
    journals: Sequence[Journal],
    running: Sequence[Journal],
    first_step_of: Callable[[Journal], FirstStep | None],
) -> list[Part]:
    """Returns the parts that have any steps. The journals are in the order of their parts."""
    parts: list[Part] = []
    models: set[str] = set()
    count = None
    for _, group in itertools.groupby(journals, key=lambda journal: journal.part):
        own = list(group)
        progress = [e for j in own for e in j.entries if isinstance(e, Point | SavedClip)]
        if not progress:
            continue
        progress.sort(key=lambda each: each.step)
        first_steps = list(filter(None, map(first_step_of, own)))
        first = min((journal.start.step for journal in own if journal.start), default=0)
        first = max(first, parts[-1].last_step + 1) if parts else first
        points = {j.rank: [each for each in j.entries if isinstance(each, Point)] for j in own}
        live = {journal.rank for journal in own if journal in running}
        missing = _missing(points, own[0].ranks, first, live)
        # Ranks may differ from each other, as with a terrain that is drawn from each one's seed.
        own_models = {each.model for each in first_steps}
        is_other = bool(models and own_models) and models.isdisjoint(own_models)
        tagged = *first_steps, *progress
        counts = [n for each in tagged if (n := _train_step(each.tags)) is not None]
        back = (count, counts[0]) if counts and count is not None and counts[0] < count else None
        parts.append(Part(first, progress[-1].step, own[0].ranks, missing, is_other, back, points))
        models, count = own_models or models, counts[-1] if counts else count
    return parts


def marks_of(parts: Sequence[Part]) -> list[Mark]:
    """Returns the marks of a run, in the order of their steps."""
    recorded = {rank for part in parts for rank in part.points}
    marks = [_resume(before, part) for before, part in itertools.pairwise(parts)]
    marks += [mark for part in parts for mark in _missing_ranks(part, recorded)]
    return sorted(marks, key=lambda mark: mark.step)


def _missing(
    points: Mapping[int, Sequence[Point]], ranks: int, first_step: int, live: set[int]
) -> dict[int, int]:
    furthest = max(points.values(), key=lambda own: own[-1].step if own else -1)
    if not furthest:
        return {}
    slack = min(max(point.rows for point in furthest) // 2, _STEPS_APART)
    # While the job is young, a rank that has no journal may still be starting.
    is_starting = bool(live) and len(furthest) < 2
    expected = points if is_starting else range(ranks)
    ends = {r: points[r][-1].step + 1 if points.get(r) else first_step for r in expected}
    return {r: end for r, end in ends.items() if r not in live and end + slack <= furthest[-1].step}


def _train_step(tags: Tags) -> float | None:
    count = tags.get(TRAIN_STEP)
    return count if isinstance(count, int | float) else None


def _resume(before: Part, part: Part) -> Mark:
    text = f"Training was started again at step {part.first_step:,}."
    values: dict[str, Any] = {"has_other_model": part.has_other_model}
    if part.has_other_model:
        text += " It has another model, so the curves before and after may not be comparable."
    if part.went_back is not None:
        values["train_step_before"], values["train_step_after"] = part.went_back
        text += (
            f" The trainer's count went back from {part.went_back[0]:,} to {part.went_back[1]:,}, "
            "so it resumed from an older checkpoint, or counts from the start again."
        )
    if part.ranks != before.ranks:
        text += f" The number of ranks changed from {before.ranks} to {part.ranks}."
    return Mark(part.first_step, RESUME, text, False, values)


def _missing_ranks(part: Part, recorded: set[int]) -> Iterator[Mark]:
    """Yields a mark for each step from which some ranks are missing."""
    for step in sorted(set(part.missing.values())):
        ranks = sorted(rank for rank, since in part.missing.items() if since == step)
        listed = ", ".join(map(str, ranks[:_MAX_LISTED]))
        listed += f" and {len(ranks) - _MAX_LISTED} more" if len(ranks) > _MAX_LISTED else ""
        who = f"Rank {listed}" if len(ranks) == 1 else f"Ranks {listed}"
        text = (
            f"{who} of {part.ranks} recorded nothing from step {step:,} on, while the job went on. "
            "The curves there are of the other ranks' envs alone. "
        )
        # A script may well make its probe in the first rank alone.
        has_died = 0 in ranks or not recorded.isdisjoint(ranks)
        if has_died:
            text += "Look at the job's output for why it stopped."
        else:
            text += "The script makes no probe there, or died before it made one."
        yield Mark(step, MISSING_RANK, text, has_died, {"ranks": ranks})

"""Copies a clip from a trainer's ring, for a window.

Training runs far faster than real time, so by the time a step is drawn the ring has dropped it. A
clip is therefore copied at one moment. It has the past of the shown envs, and the answers to the
queries that the panels have recently ordered.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history import measures
from batchstudio.history.measures import Measure
from batchstudio.history.schema import state
from batchstudio.history.store import Store

_MAX_KEPT_ENVS = 128  # carried over from the previous clip, if the steps are the same
_MAX_RANKED_ENVS = 6  # fetched from the top of each ranking
_MAX_UNHEALTHY_ENVS = 32, 8  # with a bad number, and with only dropped contacts or constraints


class RankQuery(NamedTuple):
    """The arguments of `Store.rank`, over all the steps of a clip."""

    measure: Measure
    reduce: str
    max_envs: int
    highest: bool


class BandsQuery(NamedTuple):
    """The arguments of `Store.bands`, over all the steps of a clip."""

    measure: Measure
    percents: tuple[float, ...]


ClipQuery = RankQuery | BandsQuery


@dataclasses.dataclass(frozen=True)
class LiveClip:
    """A copy of part of the trainer's ring.

    Attributes:
        steps: The steps that were in the ring.
        revision: The ring's revision.
        rows: The rows of some envs, by the env's position.
        health: The bits of `health` that each env has in any of those steps.
        answers: The answer to each query.
    """

    steps: range
    revision: int
    rows: dict[int, np.ndarray]
    health: np.ndarray
    answers: dict[ClipQuery, np.ndarray]


NO_CLIP = LiveClip(range(0), 0, {}, np.zeros(0, np.uint8), {})


def copy_clip(
    remote: Store, old: LiveClip, positions: Sequence[int], queries: Iterable[ClipQuery]
) -> LiveClip:
    """Copies a clip from a trainer that is paused.

    Args:
        remote: The trainer's ring.
        old: The previous clip. What it has of the same steps is not fetched again.
        positions: The envs whose rows are wanted. The first envs of each ranking are added, and
            so are the first unhealthy ones.
        queries: What the clip must answer.
    """
    remote.refresh()
    steps = remote.steps
    if not steps:
        raise errors.Error(
            "The trainer's ranks have no step in common. Name one, or give them a longer history."
        )
    if remote.revision != old.revision:
        old = NO_CLIP
    answers = {query: _answer(remote, query, old) for query in queries}
    wanted = list(positions)
    rankings = {q: answer for q, answer in answers.items() if isinstance(q, RankQuery)}
    failures = [answer for q, answer in rankings.items() if q.measure == measures.FAILED]
    for ranked in rankings.values():
        # These are the envs that a click in the list of the worst would show.
        for order in (ranked, *(measures.failures_first(ranked, each) for each in failures[:1])):
            wanted += order["position"][:_MAX_RANKED_ENVS].tolist()
    if old.steps == steps:
        wanted += list(old.rows)[:_MAX_KEPT_ENVS]
    health = _health(remote)
    for envs, limit in zip(state.by_severity(health), _MAX_UNHEALTHY_ENVS, strict=True):
        wanted += envs[:limit].tolist()
    rows = _rows(remote, list(dict.fromkeys(wanted)), old)
    return LiveClip(steps, remote.revision, rows, health, answers)


def _health(remote: Store) -> np.ndarray:
    """Returns the bits of `health` that each env has in any step.

    All the steps count, since a trainer resets an unhealthy env before anyone has looked.
    """
    steps, num_envs = np.asarray(remote.steps), len(remote.env_ids)
    # The maximum tells which envs have any bit, but a high bit hides the lower ones.
    highest = remote.rank(Measure("health"), steps, "max", num_envs, True).result()
    unhealthy = np.sort(highest["position"][highest["value"] > 0])
    health = np.zeros(num_envs, np.uint8)
    health[unhealthy] = np.bitwise_or.reduce(remote.request(steps, unhealthy, "health").result())
    return health


def _answer(remote: Store, query: ClipQuery, old: LiveClip) -> np.ndarray:
    steps = remote.steps
    if isinstance(query, RankQuery):
        measure, reduce, max_envs, highest = query
        return remote.rank(measure, np.asarray(steps), reduce, max_envs, highest).result()
    old_bands = old.answers.get(query, np.zeros((0, len(query.percents))))
    kept = old_bands[_overlap(old.steps, steps)]
    new = np.asarray(steps[len(kept) :])
    if not len(new):
        return kept
    return np.concatenate([kept, remote.bands(query.measure, new, query.percents).result()])


def _rows(remote: Store, positions: list[int], old: LiveClip) -> dict[int, np.ndarray]:
    steps = remote.steps
    shared = _overlap(old.steps, steps)
    known = [env for env in positions if env in old.rows]
    unknown = sorted(set(positions) - set(known))
    rows = {}
    for group, skip in ((known, len(old.steps[shared])), (unknown, 0)):
        new = remote.request(np.array(steps[skip:], int), np.array(group, int)).result()
        for index, env in enumerate(group):
            rows[env] = np.empty(len(steps), remote.layout.record)
            rows[env][skip:] = new[:, index]
            if skip:
                rows[env][:skip] = old.rows[env][shared]
    return {env: rows[env] for env in positions}


def _overlap(old: range, new: range) -> slice:
    """Returns the rows of an old clip with which a new one begins."""
    if new.start in old and new.stop >= old.stop:
        return slice(new.start - old.start, None)
    return slice(0)

"""Finds where each NaN began, and what followed from it."""

import collections
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.checks.registry import FAULT, Finding, check, counted
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.region import Region
from batchstudio.history.schema import channels, signals, state
from batchstudio.history.schema.signals import BadValue
from batchstudio.history.store import Store

MAX_OF_ONE_SIGNAL = 4
"""A signal that becomes NaN again and again has one cause. Keep only this many examples of it."""

_MAX_ORIGINS = 32
_MAX_EXAMINED_STEPS = 512
_MAX_EXAMINED_ENVS = 64
# A few envs of a large batch may have had a fault of their own in the same step.
_NEARLY_ALL = 0.9
_USUAL_CAUSES = "a division by zero, or a sqrt, log or arccos outside its range"

_Signal = tuple[str | None, str | int | None]


class Onset(NamedTuple):
    """The envs that were finite in one step, and not in the next.

    Attributes:
        step: The first step with a bad number.
        envs: The affected envs that are in the store. `bad` describes the first.
        bad: The number that was computed first.
        row: The first env's row.
        before: Its row of the step before, if the store has that.
        affected: How many envs are affected, including those that an incident has left out.
        finite_before: How many envs were finite in the step before.
        in_every_action: Whether it began in the action of nearly all of those.
    """

    step: int
    envs: list[int]
    bad: BadValue
    row: np.void
    before: np.void | None
    affected: int
    finite_before: int
    in_every_action: bool


class _BadStep(NamedTuple):
    """The envs that have a bad number at a step, and had none in the step before."""

    step: int
    positions: np.ndarray
    finite_before: int


@check(order=10, clips="incidents", every_env=True)
def not_finite(history: BaseHistory, env: int | None) -> list[Finding]:
    """Returns one finding for each origin, the earliest first. `env` keeps only that env's."""
    store, rows = history.store, Region.of(history.store)
    bad_steps = _bad_steps(rows)
    position = None if env is None else np.searchsorted(store.env_ids, env)
    wanted = [each for each in bad_steps if position is None or position in each.positions]
    found: list[Finding] = []
    # For each signal, the indices of its findings, and how often it has recurred since the last.
    listed: dict[_Signal, list[int]] = collections.defaultdict(list)
    repeats, more = collections.Counter[_Signal](), len(wanted[_MAX_EXAMINED_STEPS:])
    for each in wanted[:_MAX_EXAMINED_STEPS]:
        onset = examine_onset(store, each.step, each.positions, each.finite_before)
        if position is not None:
            own = examine_onset(store, each.step, np.array([position]), each.finite_before)
            onset = own._replace(affected=onset.affected, in_every_action=onset.in_every_action)
        # Only a trainer learns, so only there can one env's NaN reach the others.
        has_spread = (
            onset.in_every_action and each is not bad_steps[0] and store.origin.seed is None
        )
        signal = onset.bad.channel, onset.bad.component
        if has_spread and position is None:
            found[0] = found[0].extended(_spread_text(onset, bad_steps[0]))
        elif len(listed[signal]) == MAX_OF_ONE_SIGNAL:
            repeats[signal] += 1
        elif len(found) == _MAX_ORIGINS:
            more += 1
        else:
            text = _sequel_text(rows, onset, bad_steps[0]) if has_spread else _text(rows, onset)
            listed[signal].append(len(found))
            values = {"value": onset.bad.value, "envs": onset.affected}
            found.append(
                Finding("not_finite", FAULT, text, onset.envs[0], onset.step, *signal, values)
            )
    for signal, count in repeats.items():
        text = f"The same signal went bad at {counted(count, 'later step')} too."
        found[listed[signal][-1]] = found[listed[signal][-1]].extended(text)
    if more:
        found[-1] = found[-1].extended(f"Envs went bad at {counted(more, 'later step')} too.")
    return found


def examine_onset(store: Store, step: int, positions: np.ndarray, finite_before: int) -> Onset:
    """Reads the rows of envs that became bad at a step. Call it inside `store.one_moment()`."""
    origin = store.origin
    steps = np.arange(max(step - 1, store.steps.start), step + 1)
    rows = store.request(steps, positions[:_MAX_EXAMINED_ENVS]).result()
    # A row's `health` may be all that is wrong with it, if the user has made the recording.
    unknown = BadValue(signals.STATE, "health", None, np.nan)
    kinds = [(signals.first_bad(each) or unknown).kind for each in rows[-1]]
    first = min(range(len(kinds)), key=lambda index: signals.ORDER.index(kinds[index]))
    envs = store.env_ids[positions].tolist()
    envs.insert(0, envs.pop(first))
    row = rows[-1, first]
    affected = len(envs)
    if origin.incident is not None and origin.incident.step == step:
        _, affected, finite_before = origin.incident
    with_bad_action = affected * kinds.count("action") / len(kinds)
    return Onset(
        step,
        envs,
        signals.first_bad(row, origin.component_names) or unknown,
        row,
        rows[0, first] if len(steps) > 1 else None,
        affected,
        finite_before,
        with_bad_action >= max(_NEARLY_ALL * finite_before, 2),
    )


def count_finite(store: Store, step: int) -> int:
    """Returns how many envs have no bad number at a step. Before the first step, all count."""
    envs = np.arange(len(store.env_ids))
    if step not in store.steps:
        return len(envs)
    health = store.request(np.array([step]), envs, "health").result()
    return int((health & state.BAD_NUMBER == 0).sum())


def _bad_steps(rows: Region) -> list[_BadStep]:
    store = rows.store
    names = [name for name in store.layout.fields if signals.kind_of(name)]
    unchecked = [] if store.origin.signals.in_health else names
    was_bad, bad_steps = np.zeros(len(rows.positions), bool), []
    for steps, arrays in rows.blocks("health", *unchecked):
        health = arrays.pop("health")
        is_bad = (health | signals.health(arrays.values(), 2)) & state.BAD_NUMBER != 0
        before = np.concatenate([was_bad[None], is_bad[:-1]])
        became_bad = is_bad & ~before
        for row in np.flatnonzero(became_bad.any(axis=1)).tolist():
            bad_steps.append(
                _BadStep(
                    int(steps[row]), rows.positions[became_bad[row]], int((~before[row]).sum())
                )
            )
        was_bad = is_bad[-1]
    return bad_steps


def _text(rows: Region, onset: Onset) -> str:
    opening = f"At step {onset.step:,}, {_subject(onset)} {_verb(onset)}."
    if onset.before is None and onset.step > 0:
        return (
            f"In the oldest row, at step {onset.step:,}, {_subject(onset)} is "
            f"{onset.bad.value_text} already, and {counted(onset.affected, 'env')} had a bad "
            "number. To see where that began, keep a longer history, or give the probe incidents=."
        )
    if onset.affected > 1:
        opening += f" In all, {onset.affected:,} envs went bad in that step."
    return " ".join(filter(None, [opening, _advice(rows, onset), _sequel(rows, onset)]))


def _subject(onset: Onset) -> str:
    return f"{onset.bad.name} of env {onset.envs[0]}"


def _verb(onset: Onset) -> str:
    bad = onset.bad
    if bad.channel is None:
        return "was not finite"
    return f"{'reached' if np.isfinite(bad.value) else 'turned'} {bad.value_text}"


def _advice(rows: Region, onset: Onset) -> str:
    bad, row, origin = onset.bad, onset.row, rows.store.origin
    if bad.kind == "action":
        return _advice_on_action(rows, onset)
    if row["episode_step"] == 0 and onset.before is None:
        return "That is the first row of its episode, so look at the task's reset."
    if bad.kind == signals.STATE and bad.channel in state.INPUTS:
        return "That is an input of the physics, so look at the code that sets it."
    if bad.kind == signals.STATE:
        return (
            "Its recorded inputs were finite, so the physics diverged, unless the task wrote that "
            "value. Run the cross-check from an earlier step, and try a smaller timestep."
        )
    if bad.kind == signals.OBS and row["done"] and origin.signals.obs_after_reset:
        return (
            "That is the first observation of its next episode, so look at the reset, and at the "
            "code that computes this observation right after one."
        )
    if bad.channel is None:
        return "Its state was finite. Record the observations to see which one it was."
    if bad.kind == "reward":
        terms = [
            n
            for n in rows.store.layout.fields
            if n.startswith(channels.REWARD_TERMS) and not np.isfinite(row[n]).all()
        ]
        if terms:
            return f"So did its term {terms[0]}. Look in that term's code for {_USUAL_CAUSES}."
    return f"Its state was finite, so look in the code that computes it for {_USUAL_CAUSES}."


def _advice_on_action(rows: Region, onset: Onset) -> str:
    store, before = rows.store, onset.before
    known = store.origin.signals
    recorded = any(signals.kind_of(name) == signals.OBS for name in store.layout.fields)
    sees_obs = (known.sees_obs or recorded) and before is not None
    if onset.in_every_action and sees_obs:
        return (
            "The actions went bad at once, after finite observations, so the policy's weights are "
            "the likely cause. Look at the last update or checkpoint: its loss, its gradients and "
            "the observation normaliser."
        )
    if not sees_obs or before is None:
        suspect = "the policy's weights" if onset.in_every_action else "the policy's code"
        return f"Its observation is not known, so look at that, and at {suspect}."
    if before["done"] and not known.obs_after_reset:
        return (
            "Its input was the first observation of the episode, which is not recorded. Look at "
            "the observation that the task's reset returns, and then at the policy."
        )
    return (
        f"The observation that it came from was finite, so look in the policy for {_USUAL_CAUSES}."
    )


def _sequel(rows: Region, onset: Onset) -> str:
    """Says when the action and the state of the same env followed, if they did at once."""
    store = rows.store
    steps = np.arange(onset.step, min(onset.step + 2, rows.steps.stop))
    position = np.searchsorted(store.env_ids, onset.envs[:1])
    following = store.request(steps, position).result()[:, 0]
    diverged = steps[following["health"] & state.DIVERGED != 0]
    if onset.bad.kind == signals.STATE or not len(diverged):
        return ""
    return f"Its state followed at step {diverged[0]:,}."


def _sequel_text(rows: Region, onset: Onset, earliest: _BadStep) -> str:
    """Describes one env's action, which turned with all others after another env's NaN."""
    first = examine_onset(rows.store, earliest.step, earliest.positions, 0)
    return (
        f"At step {onset.step:,}, {_subject(onset)} {_verb(onset)}, with the actions of "
        f"{onset.affected:,} envs in all. Before that, at step {first.step:,}, {_subject(first)} "
        f"{_verb(first)}. An update has most likely carried that into the policy, so begin there."
    )


def _spread_text(onset: Onset, first: _BadStep) -> str:
    return (
        f"{counted(onset.step - first.step, 'step')} later, the actions of {onset.affected:,} envs "
        "went bad at once, as they do when an update carries a NaN into the policy."
    )

"""Finds where each NaN began, and what followed from it."""

import collections
import dataclasses
from collections.abc import Sequence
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
# An update follows a NaN within this many steps, which is about what a ring keeps by default.
_MAX_STEPS_TO_SPREAD = 256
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

    @property
    def is_contained(self) -> bool:
        return bool(signals.is_contained(self.row["health"], self.row["done"]))


class _BadStep(NamedTuple):
    """The envs that have a bad number at a step, which does not follow from the step before."""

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
    # A probe has saved its rows for the sake of this step, so no limit may leave that out.
    marked = store.origin.incident and store.origin.incident.step
    late = [each for each in wanted[_MAX_EXAMINED_STEPS:] if each.step == marked]
    more -= len(late)
    # Only a trainer learns, so only there can one env's NaN reach the others.
    onsets = (_examine(store, *each) for each in bad_steps[:_MAX_EXAMINED_STEPS])
    harmful = (each for each in onsets if not each.is_contained)
    cause = next(harmful, None) if store.origin.seed is None else None
    for each in wanted[:_MAX_EXAMINED_STEPS] + late:
        onset = _examine(store, *each)
        if position is not None:
            own = _examine(store, each.step, np.array([position]), each.finite_before)
            onset = own._replace(affected=onset.affected, in_every_action=onset.in_every_action)
        finding = _finding(rows, onset)
        signal, steps = (finding.channel, finding.component), [each.step for each in found]
        if cause and onset.in_every_action and cause.step < onset.step:
            if position is None and cause.step in steps and onset.step != marked:
                index = steps.index(cause.step)
                found[index] = found[index].extended(_spread_text(onset, cause))
                continue
            finding = _as_sequel(finding, _finding(rows, cause))
        if len(listed[signal]) >= MAX_OF_ONE_SIGNAL and onset.step != marked:
            repeats[signal] += 1
        elif len(found) >= _MAX_ORIGINS and onset.step != marked:
            more += 1
        else:
            listed[signal].append(len(found))
            found.append(finding)
    for signal, count in repeats.items():
        text = f"The same signal went bad at {counted(count, 'later step')} too."
        found[listed[signal][-1]] = found[listed[signal][-1]].extended(text)
    if more:
        found[-1] = found[-1].extended(f"Envs went bad at {counted(more, 'later step')} too.")
    return found


def across_incidents(examined: Sequence[tuple[int, list[Finding]]]) -> list[Finding]:
    """Returns a run's findings, given the step and the findings of each of its incidents.

    An incident has few envs, so its own rows may lack the NaN that spoiled the weights.
    """
    own = [each for step, found in examined for each in found if each.step == step]
    by_channel = collections.Counter(each.channel for each in own)
    # Their earlier rows have other incidents again, and repeats that have made way.
    others = [each for _, found in examined for each in found if each.channel not in by_channel]
    distinct = {(each.step or 0, each.env or 0): each for each in reversed(own + others)}
    harmful = {place: each for place, each in distinct.items() if not each.values["is_contained"]}
    linked = []
    for (step, _), finding in sorted(distinct.items()):
        causes = [
            (by_channel[each.channel], place)
            for place, each in harmful.items()
            if 0 < step - place[0] <= _MAX_STEPS_TO_SPREAD and not each.values["in_every_action"]
        ]
        # What training has survived many times is a less likely cause than what is new.
        is_sequel = finding.values["in_every_action"] and causes
        linked.append(_as_sequel(finding, harmful[min(causes)[1]]) if is_sequel else finding)
    return linked


def is_nearly_all(affected: float, finite_before: int) -> bool:
    """Returns whether so many envs have gone bad at once that they must share one cause."""
    return affected >= max(_NEARLY_ALL * finite_before, 2)


def _examine(store: Store, step: int, positions: np.ndarray, finite_before: int) -> Onset:
    """Reads the rows of envs that became bad at a step."""
    origin = store.origin
    steps = np.arange(max(step - 1, store.steps.start), step + 1)
    rows = store.request(steps, positions[:_MAX_EXAMINED_ENVS]).result()
    # A row's `health` may be all that is wrong with it, if the user has made the recording.
    unknown = BadValue(signals.STATE, "health", None, np.nan)
    kinds = signals.first_bad_kinds(rows[-1])
    first = int(kinds.argmin())
    envs = store.env_ids[positions].tolist()
    envs.insert(0, envs.pop(first))
    row = rows[-1, first]
    affected = len(envs)
    if origin.incident is not None and origin.incident.step == step:
        _, affected, finite_before = origin.incident
    with_bad_action = affected * float(np.mean(kinds == signals.ORDER.index("action")))
    return Onset(
        step,
        envs,
        signals.first_bad(row, origin.component_names) or unknown,
        row,
        rows[0, first] if len(steps) > 1 else None,
        affected,
        finite_before,
        is_nearly_all(with_bad_action, finite_before),
    )


def _bad_steps(rows: Region) -> list[_BadStep]:
    store = rows.store
    names = [name for name in store.layout.fields if signals.kind_of(name)]
    unchecked = [] if store.origin.signals.in_health else names
    health, done = (np.zeros((1, len(rows.positions)), kind) for kind in (np.uint8, bool))
    bad_steps = []
    for steps, arrays in rows.blocks("health", "done", *unchecked):
        done = np.concatenate([done[-1:], arrays.pop("done")])
        own = arrays.pop("health") | signals.health(arrays.values(), 2)
        health = np.concatenate([health[-1:], own])
        became_bad, was_clear = signals.origins(health, done)
        for row in np.flatnonzero(became_bad.any(axis=1)).tolist():
            positions = rows.positions[became_bad[row]]
            bad_steps.append(_BadStep(int(steps[row]), positions, int(was_clear[row].sum())))
    return bad_steps


def _finding(rows: Region, onset: Onset) -> Finding:
    values = {
        "value": onset.bad.value,
        "envs": onset.affected,
        "in_every_action": onset.in_every_action,
        "is_contained": onset.is_contained,
    }
    place = onset.envs[0], onset.step, onset.bad.channel, onset.bad.component
    return Finding("not_finite", FAULT, _text(rows, onset), *place, values)


def _text(rows: Region, onset: Onset) -> str:
    opening = f"At step {onset.step:,}, {_subject(onset)} {_verb(onset.bad)}."
    if onset.bad.is_reset:
        opening = (
            f"At step {onset.step:,}, env {onset.envs[0]} diverged, and C MuJoCo reset it by "
            f"itself: its time is {onset.bad.value:.3g} s, although its episode had not ended."
        )
    elif onset.before is None and onset.step > 0:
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


def _verb(bad: BadValue) -> str:
    if bad.channel is None:
        return "was not finite"
    return f"{'reached' if np.isfinite(bad.value) else 'turned'} {bad.value_text}"


def _advice(rows: Region, onset: Onset) -> str:
    bad, row, origin = onset.bad, onset.row, rows.store.origin
    if bad.kind == "action":
        return _advice_on_action(rows, onset)
    if bad.is_reset:
        return (
            "Look at the step before, and try a smaller timestep. If your own code has reset the "
            "env, set done in its last row."
        )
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
    if bad.channel == "reward":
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


def _as_sequel(spread: Finding, cause: Finding) -> Finding:
    """Rewrites the finding of actions that all turned after an earlier NaN."""
    value = cause.values["value"]
    first = BadValue(signals.STATE, cause.channel, cause.component, value)
    text = (
        f"At step {spread.step:,}, the action of env {spread.env} went bad, with the actions of "
        f"{spread.values['envs']:,} envs in all. Before that, at step {cause.step:,}, {first.name} "
        f"of env {cause.env} {_verb(first)}. An update has most likely carried that into the "
        "policy, so begin there."
    )
    return dataclasses.replace(spread, text=text)


def _spread_text(onset: Onset, first: Onset) -> str:
    return (
        f"{counted(onset.step - first.step, 'step')} later, the actions of {onset.affected:,} envs "
        "went bad at once, as they do when an update carries a NaN into the policy."
    )

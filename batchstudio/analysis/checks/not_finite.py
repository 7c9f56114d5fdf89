"""Finds where each NaN began, and what followed from it."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis import progress, skeleton
from batchstudio.analysis.checks import learner
from batchstudio.analysis.checks.registry import FAULT, Finding, check, with_checkpoint
from batchstudio.analysis.wording import counted
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.region import Region
from batchstudio.history.runs.run_index import RunIndex
from batchstudio.history.schema import channels, labels, signals, state
from batchstudio.history.schema.signals import BadValue
from batchstudio.history.store import Store

MAX_OF_ONE_SIGNAL = 4
"""A signal that becomes NaN again and again has one cause. Keep only this many examples of it."""

_MAX_SIGNALS = 5
_MAX_EXAMINED_STEPS = 512
_MAX_EXAMINED_ENVS = 64
# A few envs of a large batch may have had a fault of their own in the same step.
_NEARLY_ALL = 0.9
# An update follows a NaN within this many steps, which is about what a ring keeps by default.
_MAX_STEPS_TO_SPREAD = 256
_USUAL_CAUSES = "a division by zero, or a sqrt, log or arccos outside its range"
_ZERO_BY_ZERO = (
    "divides by zero or normalises a zero vector. Add a small number to the divisor or the norm."
)
_AT_A_START = (
    "Velocities, forces, timers and sums are still 0 then, so the code that computes it most "
    f"likely {_ZERO_BY_ZERO}"
)
_WEIGHTS = "weights"
# No action or observation is this large, unless it is running away.
_HUGE = 1e4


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
        is_named: Whether the task has named the bad number. A name that is worked out from the
            rows may differ between clips.
    """

    step: int
    envs: list[int]
    bad: BadValue
    row: np.void
    before: np.void | None
    affected: int
    finite_before: int
    in_every_action: bool
    is_named: bool

    @property
    def is_contained(self) -> bool:
        return bool(signals.is_contained(self.row["health"], self.row["done"]))

    @property
    def topic(self) -> str:
        """Names the fault. A divergence is one fault, whichever joint shows it first."""
        bad = self.bad
        if self.in_every_action:
            return _WEIGHTS
        if bad.kind == "reward":
            return (_bad_term(self.row) or "reward").removeprefix("metrics/")
        if bad.kind in ("action", signals.STATE) or bad.channel is None:
            return bad.channel if bad.channel and bad.channel in state.INPUTS else bad.kind
        term = str(bad.component).partition(".")[0]
        return f"{bad.channel}/{term}" if self.is_named else bad.channel


class _BadStep(NamedTuple):
    """The envs that have a bad number at a step, which does not follow from the step before."""

    step: int
    positions: np.ndarray
    finite_before: int


@check(order=10, clips="incidents", every_env=True)
def not_finite(history: BaseHistory, env: int | None) -> list[Finding]:
    """Returns one finding for each signal that goes bad by itself, the earliest first."""
    store, rows = history.store, Region.of(history.store)
    bad_steps = _bad_steps(rows)
    position = None if env is None else np.searchsorted(store.env_ids, env)
    # A probe has saved its rows for the sake of this step, so no limit may leave that out.
    marked = store.origin.incident and store.origin.incident.step

    def first_of(some: list[_BadStep]) -> list[_BadStep]:
        late = [each for each in some[_MAX_EXAMINED_STEPS:] if each.step == marked]
        return some[:_MAX_EXAMINED_STEPS] + late

    wanted = [each for each in bad_steps if position is None or position in each.positions]
    every = onsets = [_examine(store, *each) for each in first_of(bad_steps)]
    if position is not None:
        onsets = [_of_one_env(store, each, position) for each in first_of(wanted)]
    # Only a trainer learns, so only there can one env's NaN reach the others.
    spread = next((e for e in onsets if e.in_every_action and store.origin.seed is None), None)
    harmful = [(each.step, each.topic) for each in every if not each.is_contained]
    place = spread and _likeliest_cause(spread.step, harmful)
    cause = next((each for each in every if (each.step, each.topic) == place), None)
    by_topic: dict[str, list[Onset]] = collections.defaultdict(list)
    for each in onsets:
        by_topic[each.topic].append(each)
    found = []
    for topic, own in list(by_topic.items()):
        shown = min(own, key=lambda each: (each is not cause, each.step != marked))
        finding = _finding(rows, shown)
        if cause and spread and topic == _WEIGHTS:
            if position is None:
                continue
            finding = _as_sequel(finding, _finding(rows, cause))
        if spread and shown is cause:
            finding = _with_spread(finding, spread.step, spread.affected)
        if len(own) > 1:
            others = counted(len(own) - 1, "other step")
            finding = finding.extended(f"The same signal went bad at {others} too.")
        found.append(finding)
    found.sort(key=lambda each: each.step or 0)
    kept = [each for i, each in enumerate(found) if i < _MAX_SIGNALS or each.step == marked]
    more = sum(len(by_topic[each.topic or ""]) for each in found if each not in kept)
    if more := more + len(wanted) - len(onsets):
        kept[-1] = kept[-1].extended(f"Envs went bad at {counted(more, 'further step')} too.")
    return kept


def across_incidents(
    examined: Sequence[tuple[int, list[Finding]]], index: RunIndex | None = None
) -> list[Finding]:
    """Returns a run's findings, given the step and the findings of each of its incidents.

    An incident has few envs, so its own rows may lack the NaN that spoiled the weights.
    """
    # Where several incidents have the same row, the one that was saved for it knows most.
    ordered = sorted(
        ((each.step == step, each) for step, found in examined for each in found),
        key=lambda each: each[0],
    )
    distinct = {(each.step or 0, each.topic or ""): each for _, each in ordered}
    spreads = [
        (each.values["spread_step"], each.values["spread_envs"])
        for _, each in ordered
        if "spread_step" in each.values
    ]
    spreads += [(step, e.values["envs"]) for (step, t), e in distinct.items() if t == _WEIGHTS]
    harmful = [place for place, each in distinct.items() if not each.values["is_contained"]]
    cause = _likeliest_cause(min(spreads)[0], harmful) if spreads else None
    by_topic: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)
    for place in sorted(distinct):
        by_topic[place[1]].append(place)
    found = []
    for topic, places in by_topic.items():
        if cause and topic == _WEIGHTS:
            continue
        finding = distinct[shown := cause if cause and cause in places else places[0]]
        if shown == cause and "spread_step" not in finding.values:
            finding = _with_spread(finding, *min(spreads))
        if len(places) > 1:
            finding = finding.extended(
                f"The run's incidents have this fault at {len(places):,} steps, from step "
                f"{places[0][0]:,} to step {places[-1][0]:,}."
            )
        if index is not None:
            # If no earlier clip names a checkpoint, then the incident's own tag may.
            has_earlier = progress.checkpoint_before(index, shown[0]) is not None
            finding = with_checkpoint(finding, index, shown[0] if has_earlier else shown[0] + 1)
            if not finding.values["is_contained"] and _spoils_the_learner(index, places):
                finding = dataclasses.replace(finding, explains=["learner/not_finite"])
        found.append(finding)
    return sorted(found, key=lambda each: each.step or 0)


def _spoils_the_learner(index: RunIndex, places: Sequence[tuple[int, str]]) -> bool:
    """Returns whether the learner's curves turned NaN right after one of some NaNs."""
    return any(
        each.steps.start - _MAX_STEPS_TO_SPREAD <= step <= each.seen
        for each in learner.failures(index)
        for step, _ in places
        if not np.isfinite(each.value)
    )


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
    bad = signals.first_bad(row, origin.component_names) or unknown
    return Onset(
        step,
        envs,
        bad,
        row,
        rows[0, first] if len(steps) > 1 else None,
        affected,
        finite_before,
        is_nearly_all(with_bad_action, finite_before),
        bad.channel in origin.components,
    )


def _of_one_env(store: Store, bad_step: _BadStep, position: np.intp) -> Onset:
    onset = _examine(store, *bad_step)
    own = _examine(store, bad_step.step, np.array([position]), bad_step.finite_before)
    return own._replace(affected=onset.affected, in_every_action=onset.in_every_action)


def _bad_term(row: np.void) -> str | None:
    terms = (name for name in row.dtype.names or () if name.startswith(channels.REWARD_TERMS))
    return next((name for name in terms if not np.isfinite(row[name]).all()), None)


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
    return Finding("not_finite", FAULT, _text(rows, onset), *place, values, topic=onset.topic)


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
    if bad.kind == signals.STATE and origin.logged:
        return "The log has that value, so look at the sensor, its driver and the logger."
    if huge := _huge_before(onset):
        return f"In the step before, {huge} already, so look at what made that grow."
    if bad.kind == "action":
        return _advice_on_action(rows, onset)
    if bad.is_reset:
        return (
            "Look at the step before, and try a smaller timestep. If your own code has reset the "
            "env, set done in its last row."
        )
    after_reset = [name for name in channels.AFTER_RESET if name in rows.store.layout.fields]
    is_first = row["episode_step"] == 0 or not all(np.isfinite(row[n]).all() for n in after_reset)
    if bad.kind == signals.STATE and is_first:
        return "Its episode began with a bad state, so look at the task's reset."
    if bad.kind == signals.STATE and bad.channel in state.INPUTS:
        return "That is an input of the physics, so look at the code that sets it."
    if bad.kind == signals.STATE:
        return (
            "Its recorded inputs were finite, so the physics diverged, unless the task wrote that "
            "value. Run the cross-check from an earlier step, and try a smaller timestep."
        )
    if bad.kind == signals.OBS and row["done"] and origin.signals.obs_after_reset:
        return f"That is the first observation of its next episode. {_AT_A_START}"
    if bad.channel is None:
        return "Its state was finite. Record the observations to see which one it was."
    term = _bad_term(row) if bad.channel == "reward" else None
    opening = f"So did its term {term}. " if term else ""
    if zeros := _zero_vectors(rows, onset):
        return (
            f"{opening}Its state was finite, but {' and '.join(zeros)} "
            f"{'was' if len(zeros) == 1 else 'were'} exactly 0. So the code that computes it most "
            f"likely {_ZERO_BY_ZERO}"
        )
    if row["episode_step"] <= 1:
        return f"{opening}That is the first row of its episode, with a finite state. {_AT_A_START}"
    if term:
        return f"{opening}Look in that term's code for {_USUAL_CAUSES}."
    return f"Its state was finite, so look in the code that computes it for {_USUAL_CAUSES}."


def _huge_before(onset: Onset) -> str | None:
    """Describes an action or an observation that had run away by the row before, if any had."""
    before = onset.before
    if before is None or before["done"]:
        return None
    for name in before.dtype.names or ():
        is_input = signals.kind_of(name) == signals.OBS and onset.topic == "action"
        if not (is_input or name == "action"):
            continue
        if (size := float(np.abs(before[name]).max(initial=0))) > _HUGE:
            return f"its {name} had reached {size:.3g}"
    return None


def _zero_vectors(rows: Region, onset: Onset) -> list[str]:
    """Returns the inputs that are exactly 0 in a bad row, and were not in the finite row before."""
    store = rows.store
    model = store.origin.models.nominal
    commands = list(filter(channels.is_command, store.layout.fields))
    parts = {f"its {name}": (name, np.s_[:]) for name in (*commands[::-1], "action", "qvel")}
    parts |= {f"the first two numbers of its {name}": (name, np.s_[:2]) for name in commands}
    for joint in skeleton.free_joints(model):
        body, dof = labels.name_of(model, "body", model.jnt_bodyid[joint]), model.jnt_dofadr[joint]
        parts[f"the horizontal velocity of {body}"] = "qvel", np.s_[dof : dof + 2]
    # A channel that was not recorded is 0 in every row.
    other = onset.before
    if other is None and onset.step + 1 in rows.steps:
        position = np.searchsorted(store.env_ids, onset.envs[:1])
        other = store.request(np.array([onset.step + 1]), position).result()[0, 0]
    found: dict[str, str] = {}
    for words, (name, part) in parts.items():
        if other is not None and name in store.layout.fields:
            now, then = (np.ravel(each[name])[part].any() for each in (onset.row, other))
            if then and not now:
                found.setdefault("command" if name in commands else name, words)
    return list(found.values())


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
            "Its input was the first observation of the episode, which is not recorded, and is the "
            f"likely cause. {_AT_A_START}"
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


def _with_spread(cause: Finding, step: int, envs: int) -> Finding:
    text = (
        f"{counted(step - (cause.step or 0), 'step')} later, the actions of {envs:,} envs went bad "
        "at once, as they do when an update carries a NaN into the policy."
    )
    return cause.extended(text, spread_step=step, spread_envs=envs)


def _likeliest_cause(step: int, harmful: list[tuple[int, str]]) -> tuple[int, str] | None:
    """Returns the step and the topic of the NaN that has spoilt the weights at a step, if any."""
    counts = collections.Counter(topic for _, topic in harmful)
    recent = [e for e in harmful if 0 < step - e[0] <= _MAX_STEPS_TO_SPREAD and e[1] != _WEIGHTS]
    # What training has survived many times is a less likely cause than what is new.
    return min(recent, key=lambda each: (counts[each[1]], each[0]), default=None)

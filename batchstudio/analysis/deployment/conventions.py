"""Holds a deployment's inputs and targets against the laws of training."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from batchstudio.analysis.checks.registry import FAULT, NOTE, Finding, not_examined
from batchstudio.analysis.deployment import (
    candidates,
    clocks,
    differences,
    drives,
    fitting,
    laws,
    sentences,
)
from batchstudio.analysis.deployment.candidates import Calls
from batchstudio.analysis.deployment.evidence import Evidence
from batchstudio.analysis.deployment.fitting import Fit, Fitter
from batchstudio.analysis.deployment.laws import Law
from batchstudio.analysis.deployment.pair import Pair, mismatch, short
from batchstudio.analysis.deployment.policy import Normaliser
from batchstudio.analysis.deployment.sentences import Timing
from batchstudio.analysis.meaning import actions, observations, quantities
from batchstudio.analysis.meaning.actions import ActionMeaning
from batchstudio.analysis.meaning.excerpt import Excerpt, earlier
from batchstudio.analysis.wording import counted, listed
from batchstudio.history.setup import longest_lags

MIN_CALLS = 8
# Lags are tried up to twice training's longest, and so many steps beyond that.
_EXTRA_LAGS, _MAX_LAG = 5, 30
_CERTAIN = fitting.FITTED, fitting.CLOSE, fitting.CONSTANT


def findings(pair: Pair, normalisers: Mapping[str, Normaliser]) -> Iterator[Finding]:
    """`normalisers` are those that the script has applied to its inputs, by their channels."""
    calls, trained = Calls(pair), Excerpt(pair.training.store)
    if (count := int(calls.own.is_sound.sum()) + 1) < MIN_CALLS or not trained.is_sound.any():
        yield not_examined(
            f"The observations and actions were not examined, since that takes {MIN_CALLS} rows on "
            f"each side. The deployment has {count}, and training {trained.is_sound.sum()}."
        )
        return
    others: list[Finding] = []
    fits = _of_inputs(pair, calls, trained, normalisers, others)
    meanings = {
        each.joint: each
        for each in sorted(actions.of(pair.training), key=lambda each: each.index)
        if each.joint is not None and each.joint in pair.joints and each.control != actions.OTHER
    }
    found = drives.of(pair, calls.own, meanings)
    targets = _of_targets(pair, calls, trained, meanings, found)
    if any(each.form == fitting.UNEXPLAINED for each in targets):
        misfits = _misfits_of_training(pair, trained, meanings)
        is_unsure = [r.form == fitting.UNEXPLAINED and r.law.index in misfits for r in targets]
        targets = [r.unchecked() if u else r for r, u in zip(targets, is_unsure, strict=True)]
    fits += targets
    lines = functools.partial(pair.lines, first_step=int(calls.own.steps[0]))
    yield from differences.findings(fits, _timing(pair, calls, found), bool(normalisers), lines)
    yield from drives.findings(pair, meanings, found)
    yield from others
    yield from _left_out(pair, fits, calls)


def _of_inputs(
    pair: Pair,
    calls: Calls,
    trained: Excerpt,
    normalisers: Mapping[str, Normaliser],
    others: list[Finding],
) -> list[Fit]:
    own = observations.policy_channels(pair.deployment.store)
    read = observations.in_reading_order(pair.training.store)
    if not own or not read:
        side = "Training's" if own else "The deployment's"
        others.append(not_examined(f"{side} rows have no observations, so none was examined."))
        return []
    read = own if {*own} <= {*trained.names} and own != ["obs"] else read
    undone = {name: normalisers.get(name, (0.0, 1.0)) for name in own}
    seen = np.hstack([calls.own[name][:, 0] * std + mean for name, (mean, std) in undone.items()])
    alike = [name for name in read if trained[name].shape[2] == seen.shape[1]]
    expected = laws.of_inputs(pair, trained, alike[:1] or read)
    if len(expected) != seen.shape[1]:
        text = (
            f"The policy reads {len(expected):,} numbers in training, and {seen.shape[1]:,} in the "
            "deployment. It is another policy, or not its run, or the two were given in the wrong "
            "order."
        )
        sizes = {"training": len(expected), "deployment": seen.shape[1]}
        others.append(mismatch("size", 1, text, FAULT, **sizes))
        return []
    reach = min(2 * math.ceil(max(law.lag for law in expected)) + _EXTRA_LAGS, _MAX_LAG)
    names = laws.action_names(pair)
    inputs = np.dstack([trained[name] for name in alike[:1] or read])
    evidence = Evidence(trained, inputs, names)
    fitter = Fitter(calls.own, calls.candidates(names), reach)
    fits = evidence.weighed(fitter.fits([*map(evidence.with_filter, expected)], seen))
    fits = [each if _can_judge(each, pair, calls) else each.unchecked() for each in fits]
    inputs[trained.age == 0] = np.nan
    ticking = clocks.among(fits, inputs)
    others += clocks.findings(ticking, inputs, pair.training.dt, calls.own.origin.dt)
    checked = {clock.fit for clock in ticking}
    return [each for each in fits if each not in checked]


def _skips_calls(pair: Pair, calls: Calls) -> bool:
    """Returns whether a log has fewer rows than the policy has calls, so that it shows no lag."""
    return bool(calls.logged) and calls.own.origin.dt > 1.5 * pair.training.dt


def _can_judge(fit: Fit, pair: Pair, calls: Calls) -> bool:
    law = fit.law
    if not law.is_checkable:
        return True
    if _skips_calls(pair, calls) and (law.quantity == quantities.ACTION or law.lag >= 1):
        return False
    # Other quantities, such as an acceleration, are computed from the rows only roughly.
    is_core = law.quantity.startswith(("joint_", "base_", quantities.GRAVITY, quantities.ACTION))
    return calls.knows(law.quantity, law.part) and (is_core or fit.form in _CERTAIN)


def _of_targets(
    pair: Pair,
    calls: Calls,
    trained: Excerpt,
    meanings: Mapping[int, ActionMeaning],
    found: Mapping[int, drives.Drive],
) -> list[Fit]:
    found = {joint: each for joint, each in found.items() if not each.misuse}
    meanings = {joint: meanings[joint] for joint in found}
    outputs = candidates.of_actions(calls.own, laws.action_names(pair))
    if not found or not outputs:
        return []
    expected, model = laws.of_targets(pair, trained, meanings), pair.trained_model
    fitter = Fitter(calls.own, outputs, _EXTRA_LAGS + 3)
    signs, zeros = np.transpose([calls.conventions[joint] for joint in found])
    zeros *= [each.control == actions.POSITION for each in meanings.values()]
    targets = signs * (np.stack([each.targets for each in found.values()], axis=1) - zeros)
    # A script may read the positions from sensors, which are one physics step old.
    motions = quantities.motions(calls.translated)
    fresh, stale = (each.qpos[:, 0, model.jnt_qposadr[[*found]]] for each in motions)
    is_first = calls.own.age == 0
    # A relative target that has reached the end of its range says nothing of the action.
    is_inside = (targets > np.nanmin(targets, axis=0)) & (targets < np.nanmax(targets, axis=0))
    changes = (targets - earlier(each, 1) for each in (fresh, targets, stale))
    ways = [targets, *(np.where(is_inside & ~is_first, each, np.nan) for each in changes)]
    fits = []
    for each in zip(*(fitter.fits(expected, way) for way in ways), strict=True):
        exact = {way: fit for way, fit in zip((0, 1, 2, 1), each, strict=True) if fit.is_exact}
        own = exact.get(way := each[0].law.added_to, each[way])
        if exact and not own.is_exact:
            own = dataclasses.replace(own, form=fitting.RELATIVE, amount=min(exact))
        fits.append(own)
    return fits


def _misfits_of_training(
    pair: Pair, trained: Excerpt, meanings: Mapping[int, ActionMeaning]
) -> set[int]:
    """Returns the actuators whose targets do not follow their law even in training's own rows."""
    itself = Pair(pair.training, pair.clips)
    calls = Calls(itself)
    fits = _of_targets(itself, calls, trained, meanings, drives.of(itself, calls.own, meanings))
    return {each.law.index for each in fits if not each.is_exact and each.relative_miss > 0.02}


def _timing(pair: Pair, calls: Calls, found: Mapping[int, drives.Drive]) -> Timing:
    dt, step = calls.own.origin.dt, pair.trained_model.opt.timestep
    slack = max(step / pair.training.dt, pair.own_model.opt.timestep / dt) + 0.01
    of_inputs, of_drives = (
        each or 0 for each in longest_lags(pair.training.store.origin.setup.settings)
    )
    of_targets = math.ceil(of_drives * step / pair.training.dt)
    if _skips_calls(pair, calls):
        of_inputs = of_targets = math.inf
    # A log does not say whether a row's target was sent before or after that row's call.
    of_targets += bool(calls.logged)
    lateness = max((each.lateness for each in found.values()), default=0.0)
    return Timing(dt, slack, of_inputs, of_targets, lateness)


def _left_out(pair: Pair, fits: Sequence[Fit], calls: Calls) -> Iterator[Finding]:
    def laws_with(form: str) -> list[Law]:
        return [each.law for each in fits if each.form == form]

    unchecked = laws_with(fitting.UNCHECKED)
    if commands := [law.index for law in unchecked if law.quantity and not law.is_checkable]:
        yield not_examined(
            f"The command in {sentences.places(commands)} was not checked, since nothing records "
            "what the script meant it to be."
        )
    if unknown := [law.index for law in unchecked if not law.quantity]:
        yield not_examined(
            f"It is not known what {sentences.places(unknown)} holds in training, such as a clock "
            "or a height scan, so that was not checked."
        )
    if lacking := [law for law in unchecked if law.is_checkable]:
        yield not_examined(
            f"The rows do not have what it takes to check {sentences.subject(lacking)}."
        )
    is_exact = any(each.is_exact and each.law.noise > 1e-4 * each.law.spread for each in fits)
    close = [r.law for r in fits if r.form == fitting.CLOSE and r.miss > 0.05 * r.law.spread]
    if close and is_exact:
        text = (
            f"The deployment differs a little from training in {sentences.subject(close)}, by "
            "about as much as training's noise. No known mistake explains how."
        )
        yield mismatch("slight", 0, text, NOTE)
    checked = {each.law.part for each in fits if each.law.is_target}
    names = laws.action_names(pair)
    if not names:
        yield not_examined("Training's rows have no actions, so none was examined.")
    elif rest := [short(name) for name in names if name not in checked]:
        why = "No law was found between the policy's outputs and the actuators' inputs"
        if calls.logged:
            why = "The log lacks the policy's outputs or the targets"
        yield not_examined(
            f"{why}, so {counted(len(rest), 'action')} could not be checked: {listed(rest)}."
        )

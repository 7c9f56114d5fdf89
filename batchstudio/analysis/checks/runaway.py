"""Finds a signal that grows without bound or spikes, while it is still finite."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchstudio.analysis import progress, skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.registry import (
    FAULT,
    WARNING,
    Finding,
    LoggedRun,
    check,
    readable,
    with_checkpoint,
)
from batchstudio.analysis.meaning import observations
from batchstudio.analysis.measures import reading
from batchstudio.analysis.wording import counted, times
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.ring.totals import BIN_STEPS
from batchstudio.history.runs.run_index import RunIndex
from batchstudio.history.schema import channels, signals, state

ACTION, VELOCITY, OBSERVATION = "action", "velocity", "observation"


class _Bounds(NamedTuple):
    """When a kind of signal has run away.

    Attributes:
        floor: The least that counts as its usual size. Envs that are at rest are no measure.
        growth: How many times its usual size it must reach, if it grows step by step.
        spike: The same, if it jumps.
    """

    floor: float
    growth: float
    spike: float


# They are in the order in which a step computes them. An observed force may jump in any contact.
_BOUNDS = {
    ACTION: _Bounds(1, 8, 20),
    VELOCITY: _Bounds(10, 30, 50),
    OBSERVATION: _Bounds(1, 50, 1000),
}
_SURELY = 100
# Where all envs have it, a signal must have grown exponentially by this factor, or be this large.
_GROWTH_OF_ALL, _ABSURD = 30, 1e6
_MIN_GROWING_STEPS = 4
# When one pole falls among balanced ones, its signals grow with its speed, and that is no runaway.
_FOLLOWING = 3
# A state that is lost within so many steps of leaving its range has simply diverged.
_DIVERGING_STEPS = 10
# A small loose thing spins very fast when it is flicked.
_SPIN_OF_PROPS = 10
# In the curves, a penalty must rise to this many times its usual high, and over this many bins.
_RISE_OF_TERM, _MIN_GROWING_BINS, _MIN_CALM_BINS = 100, 3, 4
_OF_THE_REWARD = "reward/spike", "reward/swamps", "reward_term"
_SYMPTOMS = (
    *("runaway", "observation/scale", *_OF_THE_REWARD),
    *("saturation/stuck", "saturation/large_actions", "chatter/action", "chatter/shake"),
    *("joint_limit/pinned", "penetration/through"),
)
_OF_A_SEVERE_ONE = "learner/value_loss", "learner/not_finite", "dip"
_TAGGED_CHECKPOINT = "The newest checkpoint at the end of these rows is"


class _Runaway(NamedTuple):
    """The worst env of one channel.

    Attributes:
        column: That env's position.
        first: The row in which it left its usual range.
        last: The row of its peak.
        number: The number of the channel that peaked.
        envs: How many envs have run away.
        is_growing: Whether it grew step by step. Otherwise it jumped.
    """

    topic: str
    channel: str
    column: int
    first: int
    last: int
    number: int
    peak: float
    usual: float
    envs: int
    is_growing: bool


@check(title="Runaway", order=8, clips="all")
def runaway(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields the signal that ran away first. The others have followed it."""
    topics = {"action": ACTION, "qvel": VELOCITY}
    fields = history.store.layout.fields
    topics |= {name: OBSERVATION for name in fields if signals.kind_of(name) == signals.OBS}
    with np.errstate(all="ignore"):
        found = [
            each
            for name, topic in topics.items()
            if reading.width(history, name) and fields[name].dtype.kind == "f"
            if (each := _in_channel(history, name, topic, env))
        ]
        if not found:
            return
        # Signals that grow together leave their ranges at slightly different steps.
        earliest = min(found, key=lambda each: each.first)
        cause = next(
            each
            for each in found
            if each is earliest or (each.is_growing and each.first <= earliest.last)
            if each is earliest or earliest.is_growing
        )
        finding = _finding(history, cause)
    checkpoint = history.store.origin.tags.get("checkpoint")
    if finding and isinstance(checkpoint, str):
        finding = finding.extended(f"{_TAGGED_CHECKPOINT} {checkpoint}.", checkpoint=checkpoint)
    yield from filter(None, [finding])


def with_checkpoint_of_run(finding: Finding, index: RunIndex) -> Finding:
    """Names the checkpoint that precedes a runaway, which a run knows better than its clip."""
    text = finding.text.partition(f" {_TAGGED_CHECKPOINT}")[0]
    values = {name: value for name, value in finding.values.items() if name != "checkpoint"}
    untagged = dataclasses.replace(finding, text=text, values=values)
    return with_checkpoint(untagged, index, finding.step or 0)


def explained_by(finding: Finding, others: list[Finding]) -> Finding:
    """Has a failure of the learner explain the actions that then ran away in most envs."""
    runaways = [each for each in others if each.key == f"runaway/{ACTION}"]
    if finding.kind != "learner" or not all(
        (each.step or 0) >= (finding.step or 0) and each.values.get("is_in_weights")
        for each in runaways
    ):
        return finding
    return dataclasses.replace(finding, explains=[*finding.explains, f"runaway/{ACTION}"])


def _sizes(history: BaseHistory, channel: str) -> np.ndarray:
    """Returns `[steps, envs, numbers]` magnitudes, with 0 for what is not finite."""
    steps, envs = np.asarray(history.steps), np.arange(history.num_envs)
    sizes = np.abs(history.store.request(steps, envs, channel).result())
    sizes = sizes.reshape(len(steps), len(envs), -1)
    if not np.isfinite(sizes.max(initial=0)):
        sizes[~np.isfinite(sizes)] = 0
    if channel == "qvel":
        model = history.store.origin.models.nominal
        sizes[..., np.isin(model.dof_jntid, skeleton.prop_joints(model))] /= _SPIN_OF_PROPS
    return sizes


def _in_channel(history: BaseHistory, channel: str, topic: str, env: int | None) -> _Runaway | None:
    bounds, sizes = _BOUNDS[topic], _sizes(history, channel)
    size, typical = sizes.max(axis=2).astype(float), history.store.typical
    peaks, lasts = size.max(axis=0), size.argmax(axis=0)
    # The lower median, so that of two envs one can stand out.
    of_others = max(np.sort(peaks[typical])[(len(typical) - 1) // 2], bounds.floor)
    suspects = np.flatnonzero(peaks > bounds.growth * bounds.floor).tolist()
    done = reading.floats(history, "done")[..., 0] if suspects else np.zeros_like(size)
    candidates, alike = [], []
    for column in suspects:
        last = lasts[column]
        rise, usual = size[: last + 1, column], of_others
        stands_out = rise[-1] >= bounds.growth * usual
        # What has no bound is stopped only by a reset, a NaN or the end of the rows.
        after = size[last + 1 : last + 4, column]
        is_cut_off = (
            len(after) < 3 or not after.all() or done[max(last - 1, 0) : last + 3, column].any()
        )
        if not stands_out:
            # The other envs may be no better, and then its own past is the measure.
            usual = max(float(np.percentile(size[:, column], 25)), bounds.floor)
        calm = np.flatnonzero(rise <= 2 * usual)
        first = min(calm[-1] + 1, last) if len(calm) else 0
        is_growing = _is_growing(rise[max(first - 1, 0) :], _MIN_GROWING_STEPS)
        if stands_out:
            is_lasting = is_growing and (is_cut_off or topic != OBSERVATION)
            if is_lasting or rise[-1] >= bounds.spike * usual:
                candidates.append((column, first, usual, is_growing))
        elif rise[-1] >= _ABSURD * (1 if topic == ACTION else usual):
            candidates.append((column, first, usual, is_growing))
        elif is_cut_off and _is_exponential(rise, max(bounds.growth, _GROWTH_OF_ALL), usual):
            alike.append((column, first, usual, True))
    if 4 * len(alike) >= len(typical):
        candidates += alike
    asked = [each for each in candidates if env in (None, history.store.env_ids[each[0]])]
    if not asked:
        return None
    column, first, usual, is_growing = max(asked, key=lambda each: peaks[each[0]])
    last = int(lasts[column])
    index = int(sizes[last, column].argmax())
    peak = float(reading.floats(history, channel)[last, column, index])
    return _Runaway(
        topic, channel, column, first, last, index, peak, usual, len(candidates), is_growing
    )


def _is_growing(rise: np.ndarray, steps: int) -> bool:
    """Returns whether sizes that end at their peak have got there in many steps, not in a jump."""
    logs = np.log(np.maximum(rise, 1e-30))
    gains = np.diff(np.maximum.accumulate(logs))
    return bool((gains > 0).sum() >= steps and gains.max() < 0.6 * gains.sum())


def _is_exponential(rise: np.ndarray, factor: float, usual: float) -> bool:
    """Returns whether the last growth by a factor has kept its pace, as a ramp does not."""
    levels = rise[-1] / np.array([factor, factor**0.5])
    if levels[0] < usual:
        return False
    start, middle = (int(np.flatnonzero(rise <= level).max(initial=0)) for level in levels)
    is_paced = middle - start >= max(0.55 * (len(rise) - 1 - middle), 2)
    return is_paced and _is_growing(rise[start:], _MIN_GROWING_STEPS)


def _growth(history: BaseHistory, found: _Runaway, name: str) -> evidence.Lines:
    """Returns the signal's size on a logarithmic scale. On another, only its end would show."""
    values = reading.floats(history, found.channel, np.array([found.column]))[:, 0, found.number]
    size = {name: np.maximum(np.abs(values), found.usual / 100)}
    title, levels = "Its size, on a logarithmic scale", {"usual peak": found.usual}
    most = 3 * max(found.last - found.first, evidence.CLOSE_UP)
    lines = evidence.lines(history, found.first, found.column, title, size, levels, most)
    return dataclasses.replace(lines, is_logarithmic=True)


def _finding(history: BaseHistory, found: _Runaway) -> Finding | None:
    steps, env = history.steps, history.store.env_ids[found.column]
    health = reading.floats(history, "health")[found.first :, found.column, 0].astype(int)
    lost = found.first + np.flatnonzero(health & state.BAD_NUMBER)[:1]
    # What follows a NaN at once, or is just its first sign, is for `not_finite` to tell.
    if len(lost) and lost[0] - found.first < (_DIVERGING_STEPS if found.topic == VELOCITY else 1):
        return None
    component = reading.component(history, found.channel, found.number)
    name = reading.label(found.channel, component)
    ratio = abs(found.peak) / found.usual
    values = {"peak": found.peak, "usual": found.usual, "ratio": ratio, "envs": found.envs}
    text = f"In env {env}, {name} jumps to {found.peak:.3g} at step {steps[found.last]:,}"
    if found.is_growing:
        text = (
            f"In env {env}, {name} runs away from step {steps[found.first]:,} on, and reaches "
            f"{found.peak:.3g} at step {steps[found.last]:,}"
        )
    text += f", which is {times(ratio)} the usual peak of {found.usual:.3g}."
    if ratio < 2:
        text = f"In env {env}, {name} is as large as {found.peak:.3g}, and has been all along."
    if found.envs > 1:
        text += f" That happens in {found.envs:,} of the {counted(history.num_envs, 'env')} here."
    if len(lost):
        text += f" That is what makes the env go bad at step {steps[lost[0]]:,}."
    loop = _fed_back(history, found) if found.topic == ACTION and found.is_growing else None
    values["is_fed_back"] = loop is not None
    is_mild = found.topic == OBSERVATION or (found.topic == ACTION and ratio < _SURELY)
    if (
        is_mild
        and found.is_growing
        and not loop
        and ratio < _FOLLOWING * _relative_speed(history, found)
    ):
        return None
    # What most envs do alike, with no feedback, is in the policy's weights.
    values["is_in_weights"] = (
        found.topic == ACTION and not loop and 2 * found.envs > history.num_envs
    )
    is_severe = bool(len(lost) or loop or ratio >= _SURELY or abs(found.peak) >= _ABSURD)
    return Finding(
        "runaway",
        FAULT if is_severe else WARNING,
        f"{text} {_advice(found, loop)}",
        env,
        steps[found.first if found.is_growing else found.last],
        found.channel,
        component,
        values,
        topic=found.topic,
        evidence=[_growth(history, found, name)] if found.is_growing else [],
        explains=[
            *_SYMPTOMS,
            *(("not_finite", "cause") if len(lost) else ()),
            *(_OF_A_SEVERE_ONE if ratio >= _SURELY and not values["is_in_weights"] else ()),
        ],
    )


def _relative_speed(history: BaseHistory, found: _Runaway) -> float:
    """Returns how many times as fast as the median env, or as before, a runaway's env moves."""
    speeds = _sizes(history, "qvel").max(axis=2, initial=0)
    own = speeds[: found.last + 1, found.column]
    usual = min(np.median(speeds[:, history.store.typical].max(axis=0)), np.percentile(own, 10))
    return float(own[found.first :].max() / max(usual, 1e-3))


def _advice(found: _Runaway, loop: str | None) -> str:
    if loop:
        return (
            f"It feeds back: the policy reads its own last action in {loop}, and answers with a "
            "larger one. Clip the action before it is observed, or clip that observation."
        )
    if found.topic == ACTION:
        return (
            "One such env can wreck an update, through the penalties on actions and the "
            "normaliser. Clip the action, and look at what the policy read just before."
        )
    if found.topic == VELOCITY:
        return (
            "The physics is gaining energy, as from a deep contact, a push or unstable gains. Look "
            "at the step before, try a smaller timestep, and end episodes at such a speed."
        )
    cause = "a sum that nothing resets" if found.is_growing else "a division by a small number"
    return (
        f"It can wreck the normaliser and the value function. Look in its code for {cause}, and "
        "clip the observation."
    )


def _fed_back(history: BaseHistory, found: _Runaway) -> str | None:
    """Returns the name of an input of the policy that holds an action which has run away."""
    action = reading.floats(history, "action")[: found.last + 1, found.column, found.number]
    best, least = None, 0.05
    for name in observations.policy_channels(history.store):
        obs = reading.floats(history, name)[: found.last + 1, found.column]
        for lag in range(min(3, found.last - found.first)):
            ratios = obs[lag:] / action[: len(action) - lag, None]
            # While all grows alike, any multiple fits. The calm rows before tell them apart.
            scale = np.median(ratios[found.first :], axis=0)
            misses = np.fmin(np.abs(ratios / scale - 1), 1)
            scores = np.median(misses[found.first :], axis=0) + 0.04 * misses.mean(axis=0)
            if len(scores) and scores.min() < least:
                least, component = scores.min(), reading.component(history, name, scores.argmin())
                best = reading.label(name, component)
    return best


@check(of="run", title="Runaway", order=8)
def runaway_in_curves(run: LoggedRun) -> Iterator[Finding]:
    """Finds a penalty that grows without bound. In a large batch, no clip may have that env."""
    index = run.reader.read()
    terms = {n: c for n, c in index.fine.curves.items() if n.startswith(channels.REWARD_TERMS)}
    if not terms:
        return
    sizes = np.abs(np.nan_to_num(list(terms.values()), posinf=0, neginf=0), dtype=float)
    rises = [
        (*rise, name)
        for name, size in zip(terms, sizes, strict=True)
        if (rise := _rise_of_term(size, sizes.sum(axis=0) - size))
    ]
    if not rises:
        return
    first, last, usual, name = min(rises, key=lambda each: ("action" not in each[3], each[0]))
    step, peak_step = (int(index.fine.steps[each]) for each in (first, last))
    # The rows say more than the curves do.
    clips = [c for c in run.clips if c.files.step >= step and c.files.steps.start <= peak_step]
    if any(any(runaway(history, None)) for history in readable(clips[:3])):
        return
    term, peak = name.removeprefix(channels.REWARD_TERMS), terms[name][last]
    is_of_action = "action" in term
    text = (
        f"The reward term {term} runs away from {progress.when(index, step)} on: its mean over the "
        f"batch grows from {usual:.3g} or less in size to {peak:.3g} within "
        f"{peak_step - step + BIN_STEPS:,} steps. No clip shows an env that does it. "
    )
    text += (
        "An action that feeds back through the last-action observation does that. Clip the action."
        if is_of_action
        else "What the term measures is growing without bound. Clip that, or end such episodes."
    )
    finding = Finding(
        "runaway",
        FAULT,
        text,
        step=step,
        channel=name,
        values={"peak": peak, "usual": usual, "ratio": abs(peak) / usual},
        topic=f"term/{term}",
        explains=[*_OF_THE_REWARD, *_OF_A_SEVERE_ONE],
    )
    yield with_checkpoint(finding, index, step)


def _rise_of_term(size: np.ndarray, others: np.ndarray) -> tuple[int, int, float] | None:
    """Returns the first and the last bin of a term's first runaway, and its size before that."""
    if len(size) <= _MIN_CALM_BINS:
        return None
    # A curriculum may raise a small term by any factor, but not far above all the others.
    floor = max(np.percentile(size, 10), np.median(others) / 10)
    high = np.flatnonzero(size > _RISE_OF_TERM * floor) if floor else np.zeros(0, int)
    for start in high[np.diff(high, prepend=-2) > 1][:64].tolist():
        calm = np.flatnonzero(size[:start] <= 2 * max(np.median(size[: start + 1]), floor))
        if len(calm) < _MIN_CALM_BINS:
            continue
        first, usual = calm[-1] + 1, max(float(np.percentile(size[calm], 95)), floor)
        ends = np.flatnonzero(size[start:] <= _RISE_OF_TERM * floor)
        last = start + int(size[start:][: ends[0] if len(ends) else None].argmax())
        # A step in a weight may straddle two bins, so it takes three that each raise it clearly.
        highs = np.maximum.accumulate(np.maximum(size[first - 1 : last + 1], usual))
        is_gradual = _is_growing(highs, _MIN_GROWING_BINS)
        if size[last] > _RISE_OF_TERM * usual and is_gradual:
            return int(first), last, usual
    return None

"""Finds what outlives a reset: a NaN, a velocity, an actuator's state or the last action."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchstudio.analysis import numerics
from batchstudio.analysis.checks import evidence, not_finite
from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING, Finding, check
from batchstudio.analysis.checks.termination import AT_ONCE, ENDED_EARLY
from batchstudio.analysis.measures import boundaries, reading
from batchstudio.analysis.numerics import standardised, standardised_ranks
from batchstudio.analysis.wording import counted
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.region import Region
from batchstudio.history.schema import channels, signals, state

_MIN_BAD_ROWS = 3
_MIN_RESETS = 4
# Healthy tasks have a correlation of up to 0.34 across a reset.
_MIN_CORRELATION = 0.7
# In standard deviations of Fisher's z. Chance passes it less than once in 10,000 components.
_MIN_SIGNIFICANCE = 5
_COPY, _CLIPPED_COPY = 0.995, 0.9
_COPY_OF_CTRL = 0.97
_MAX_LAG = 2
_MAX_ROWS, _MAX_WIDTH = 400, 2048


class _Resets(NamedTuple):
    """The last rows of the episodes whose next row is in the history, and the envs' positions."""

    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def among(cls, is_chosen: np.ndarray) -> "_Resets":
        return cls(*(numerics.spread(each, _MAX_ROWS) for each in np.nonzero(is_chosen)))

    def of(self, values: np.ndarray, shift: int = 0) -> np.ndarray:
        """Returns `[resets, components]` of a channel, `shift` rows after each last row."""
        chosen = values[self.rows + shift, self.columns]
        return chosen.reshape(len(chosen), -1).astype(float)


class _Carried(NamedTuple):
    """A channel, with a correlation for each component that outlives the reset, and else 0."""

    topic: str
    channel: str
    correlations: np.ndarray
    advice: str


@check(title="A NaN outlives the reset", order=9.5, every_env=True)
def nan_outlives_reset(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding if an env, once bad, stays bad however often it is reset."""
    store = history.store
    region = Region.of(store, env)
    blocks = [arrays for _, arrays in region.blocks("health", "done")]
    health, done = (np.concatenate([each[name] for each in blocks]) for name in ("health", "done"))
    is_bad = health & (state.BAD_NUMBER & ~int(state.Health.RESET_BY_MUJOCO)) != 0
    stays_bad = np.logical_and.accumulate(is_bad[::-1])[::-1]
    resets = (stays_bad & (done != 0))[:-1]
    is_stuck = resets[: max(len(done) - _MIN_BAD_ROWS, 0)].any(axis=0)
    # If all have been bad all along, then the reset may as well be where it comes from.
    if not is_stuck.any() or stays_bad[0].all():
        return
    first = np.where(is_stuck, resets.argmax(axis=0), len(resets))
    column = int(first.argmin())
    step = region.steps[first[column]] + 1
    since = int(stays_bad[:, column].argmax())
    steps = np.array([region.steps[since], step - 1, step])
    onset, last, begun = store.request(steps, region.positions[[column]]).result()[:, 0]
    is_first = onset["episode_step"] <= 1 or (
        onset["done"] and store.origin.signals.obs_after_reset
    )
    if since and is_first and not onset["health"] & state.DIVERGED:
        # It has come from the start of an episode, and each later one makes it anew.
        return
    at_onset = int(stays_bad[since].sum()), int((~stays_bad[max(since - 1, 0)]).sum())
    if (carrier := _carrier(history, last, begun, not_finite.is_nearly_all(*at_onset))) is None:
        return
    channel, component, advice = carrier
    env, count = int(region.envs[column]), int(resets[:, column].sum())
    others = int(is_stuck.sum()) - 1
    text = (
        f"A NaN outlives the reset: env {env} has been bad since step {steps[0]:,}, despite "
        + counted(count, "reset")
        + f", and {counted(others, 'other env')} stayed bad too" * bool(others)
        + f". {advice}"
    )
    values = {"resets": count, "envs": others + 1}
    yield Finding(
        "reset",
        FAULT,
        text,
        env,
        step,
        channel,
        component,
        values,
        topic="outlives/nan",
        explains=("not_finite", AT_ONCE, ENDED_EARLY, "cause", "reward_term"),
    )


@check(title="Outlives the reset", order=20.6, clips="some")
def outlives_reset(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding for each signal with which an episode begins as the last one ended."""
    ends = boundaries.of(history)
    is_clean = history.read("health") & state.BAD_NUMBER == 0
    resets = _Resets.among(ends.done[:-1] & is_clean[:-1] & is_clean[1:] & (ends.age[:-1] > 0))
    if len(resets.rows) < _MIN_RESETS or not _pose_jumps(history, resets):
        return
    within = is_clean & ~ends.done & (ends.age > _MAX_LAG + 1)
    within[:_MAX_LAG] = False
    ordinary = _Resets.among(within)
    own = np.flatnonzero(reading.is_asked(history, env)[resets.columns])
    if not len(own):
        return
    at = resets.rows[own[0]] + 1, resets.columns[own[0]]
    place = reading.place(history, *at)
    origin = history.store.origin
    for topic, channel, correlations, advice in _carried(history, resets, ordinary):
        index, others = int(correlations.argmax()), int((correlations > 0).sum()) - 1
        is_usual = topic != "velocity" and _is_brax(history, resets)
        # To work out an observation's names may take seconds, which a note is not worth.
        namer = origin.given_names if is_usual else origin.component_names
        component = signals.component(channel, history.channels[channel], index, namer)
        name = reading.label(channel, component)
        if is_usual:
            advice = "Brax's auto-reset keeps `info` as it is, unless it is given full_reset=True."
        text = (
            f"The {topic.replace('_', ' ')} outlives the reset: an episode's first {name} follows "
            f"from the end of the one before, with a correlation of {correlations[index]:.2f} over "
            f"{counted(len(resets.rows), 'reset')}"
            + f". The same holds for {counted(others, 'other component')}" * bool(others)
            + f". {advice}"
        )
        line = {name: reading.floats(history, channel, np.array(at[1:]))[:, 0, index]}
        shown = evidence.lines(history, *at, "Across a reset", line, most=evidence.CLOSE_UP)
        values = {"correlation": correlations[index], "resets": len(resets.rows)}
        yield Finding(
            "reset",
            NOTE if is_usual else WARNING,
            text,
            *place,
            channel,
            component,
            values | {"components": others + 1},
            topic=f"outlives/{topic}",
            evidence=[shown, evidence.episode_ages(history, *at)],
            explains=(AT_ONCE, ENDED_EARLY, "cause") if topic == "velocity" else (),
        )


def _carrier(
    history: BaseHistory, last: np.void, begun: np.void, is_everywhere: bool
) -> tuple[str | None, str | int | None, str] | None:
    """Returns the channel and component that carry a NaN through a reset, and what to do."""
    origin = history.store.origin
    bad = signals.first_bad(begun, origin.component_names)
    if bad is None or (bad.kind == "action" and is_everywhere):
        # The policy's weights are spoilt, which no reset can mend.
        return None
    for name, part in channels.AFTER_RESET.items():
        if name in history.channels and not np.isfinite(begun[name]).all():
            advice = f"Its {part} is bad right after the reset. Have the reset overwrite all of it."
            return name, None, advice
    if bad.kind == signals.STATE:
        kept = [
            part
            for part in state.PARTS
            if part not in ("time", "qpos", "qvel") and not np.isfinite(last[part]).all()
        ]
        suspects = " and ".join(kept) or "the solver's warm start, qacc_warmstart"
        advice = (
            f"Have the reset clear the whole state, as mj_resetData does, including {suspects}."
        )
        return next(iter(kept), bad.channel), None, advice
    advice = (
        f"In the new episode, {bad.name} is the first to be bad. Have the reset clear what that is "
        "computed from: the last action, a history, a filter or the policy's memory. Assign 0, "
        "since a NaN that is multiplied by 0 stays."
    )
    return bad.channel, bad.component, advice


def _pose_jumps(history: BaseHistory, resets: _Resets) -> bool:
    """Returns whether the envs are reset between those rows and the next.

    They are not if a loop records the new episode's pose with `done`, or has no auto-reset.
    """
    qpos = history.read("qpos")
    last = resets.of(qpos)
    if boundaries.has_exact_starts(history):
        return bool((resets.of(history.read(channels.RESET_QPOS), 1) != last).any(1).mean() > 0.5)
    before = _Resets(np.maximum(resets.rows - 1, 0), resets.columns).of(qpos)
    after, stride = resets.of(qpos, 1) - last, last - before
    # A fast env ends within a few strides of its start, but the reset still turns it back.
    jump = np.maximum(np.linalg.norm(after, axis=1), 1.3 * np.linalg.norm(after - stride, axis=1))
    return bool((jump > 2 * np.linalg.norm(stride, axis=1)).mean() > 0.5)


def _is_brax(history: BaseHistory, resets: _Resets) -> bool:
    """Returns whether each env is given its own first pose again, as by Brax's auto-reset.

    That restores only the physics and the observation, so every stock task keeps its last action.
    """
    origin = history.store.origin
    if not boundaries.has_exact_starts(history) or origin.signals.obs_after_reset:
        return False
    old, new = (resets.of(history.read(channels.RESET_QPOS), shift) for shift in (0, 1))
    is_playground = "ctrl_dt" in origin.setup.settings
    return bool((old == new).all(axis=1).mean() > 0.5 and (is_playground or (new != new[0]).any()))


def _carried(history: BaseHistory, resets: _Resets, ordinary: _Resets) -> list[_Carried]:
    """Returns the signals that outlive the resets."""
    has_rows = len(ordinary.rows) >= 10 * _MIN_RESETS
    tried = _of_controller(history, resets, ordinary) if has_rows else ()
    found = [each for each in tried if each.correlations.any()]
    qvel, is_exact = history.read("qvel"), channels.RESET_QVEL in history.channels
    begun = history.read(channels.RESET_QVEL) if is_exact else qvel
    kept = _correlations(resets.of(qvel), resets.of(begun, 1), least_slope=0.5)
    if is_exact:
        # Brax gives each env the same start every time, and a short episode ends much as it began.
        kept *= (resets.of(begun, 1) == resets.of(begun)).mean(axis=0) < 0.5
    elif found:
        # By the first row, a target that was left over has moved its joint as it did before.
        kept *= kept > 0.95
    if not is_exact and has_rows and reading.width(history, "ctrl"):
        # A wheel's servo reaches its speed within a step, from whatever speed it had.
        follows = standardised(ordinary.of(history.read("ctrl"))).T @ standardised(
            ordinary.of(qvel)
        )
        kept *= np.abs(follows).max(axis=0) < _COPY_OF_CTRL
    if not kept.any():
        return found
    # A controller that reads the velocities would only repeat this finding.
    velocity = _Carried("velocity", "qvel", kept, "Have the reset set qvel as well as qpos.")
    return [velocity, *(each for each in found if each.topic != "control")]


def _of_controller(history: BaseHistory, resets: _Resets, ordinary: _Resets) -> Iterator[_Carried]:
    ctrl = history.read("ctrl")
    found = _remembered(history.read("act"), ctrl, resets, ordinary)
    yield _Carried("activation", "act", found, "Have the reset clear act, as mj_resetData does.")
    if not reading.width(history, "action"):
        return
    action = history.read("action")
    for name, shape in history.channels.items():
        if signals.kind_of(name) == signals.OBS and 0 < np.prod(shape) <= _MAX_WIDTH:
            obs = history.read(name)
            shift = 0 if _is_after_reset(history, obs, resets, ordinary) else 1
            if (found := _old_actions(obs, action, resets, ordinary, shift, _COPY)).any():
                yield _Carried("last_action", name, found, "Have the reset set it to 0.")
                return
    if (
        ctrl.size
        and (found := _old_actions(ctrl, action, resets, ordinary, 1, _CLIPPED_COPY)).any()
    ):
        advice = "Have the reset clear the actions that are delayed."
        yield _Carried("last_action", "ctrl", found, advice)
    else:
        advice = "Have the reset clear the targets, and any filter of the actions."
        yield _Carried("control", "ctrl", _remembered(ctrl, action, resets, ordinary), advice)


def _remembered(
    values: np.ndarray, inputs: np.ndarray, resets: _Resets, ordinary: _Resets
) -> np.ndarray:
    """Returns `_correlations` of a signal that follows some inputs, without their part in it."""
    usual, given = ordinary.of(values), ordinary.of(inputs)
    if not (usual.size and given.size):
        return np.zeros(0)
    change = usual - ordinary.of(values, -1)
    source = np.abs(standardised(change).T @ standardised(given)).argmax(axis=1)
    # Inputs that go on through the reset, as a script's do, would be taken for the signal's memory.
    goes_on = _correlations(resets.of(inputs), resets.of(inputs, 1), least_slope=0.2)[source] > 0
    last, begun, new = resets.of(values), resets.of(values, 1), resets.of(inputs, 1)[:, source]
    found = np.zeros(len(source))
    for index in np.flatnonzero(~goes_on):
        terms = [ordinary.of(values[..., index], -1)[:, 0], given[:, source[index]]]
        terms = np.column_stack([*terms, np.ones(len(usual))])
        memory, gain, _ = np.linalg.lstsq(terms, usual[:, index], rcond=None)[0]
        if memory > 0.2:
            rest = begun[:, [index]] - gain * new[:, [index]]
            found[index] = _correlations(last[:, [index]], rest, least_slope=memory / 2)[0]
    return found


def _old_actions(
    values: np.ndarray,
    action: np.ndarray,
    resets: _Resets,
    ordinary: _Resets,
    shift: int,
    least: float,
) -> np.ndarray:
    """Returns `_correlations` of at least `least` for the components that copy an earlier action.

    An episode's first value is `shift` rows after the last row of the episode before.
    """
    usual = standardised(ordinary.of(values))
    found = np.zeros(usual.shape[1])
    fits = np.abs(
        [standardised(ordinary.of(action, -lag)).T @ usual for lag in range(_MAX_LAG + 1)]
    )
    lags, sources = np.divmod(fits.reshape(-1, len(found)).argmax(axis=0), fits.shape[1])
    best = fits.max(axis=(0, 1))
    # A smooth action fits at any lag, so a lag must fit far better than none.
    is_copy = (best > least) & ((lags == 0) | (1 - best < (1 - fits[0].max(axis=0)) / 4))
    resets = _Resets(*(each[resets.rows >= _MAX_LAG] for each in resets))
    for lag in range(shift, _MAX_LAG + 1) if len(resets.rows) else ():
        own = is_copy & (lags == lag)
        old = resets.of(action, shift - lag)[:, sources[own]]
        found[own] = _correlations(old, resets.of(values, shift)[:, own], least_slope=0)
    return np.where(found > least, found, 0)


def _is_after_reset(
    history: BaseHistory, obs: np.ndarray, resets: _Resets, ordinary: _Resets
) -> bool:
    """Returns whether a row with `done` has the next episode's observation, and not its own."""
    if history.store.origin.signals.obs_after_reset:
        return True
    qpos = history.read("qpos")
    fits = np.abs(standardised(ordinary.of(qpos)).T @ standardised(ordinary.of(obs)))
    follows = fits.max(axis=0) > 0.95
    ended = standardised(resets.of(qpos))[:, fits.argmax(axis=0)] * standardised(resets.of(obs))
    return bool(follows.any() and np.abs(ended.sum(axis=0))[follows].max() < _MIN_CORRELATION)


def _correlations(old: np.ndarray, new: np.ndarray, least_slope: float) -> np.ndarray:
    """Returns the correlation of each pair of columns where it is beyond chance, and else 0."""
    # Envs that do the very same thing are no further evidence.
    pairs = np.unique(np.hstack([old, new])[np.isfinite(new).all(axis=1)], axis=0)
    if len(pairs) < _MIN_RESETS:
        return np.zeros(old.shape[1])
    old, new = np.hsplit(pairs, 2)
    found = (standardised(old) * standardised(new)).sum(axis=0).clip(-1 + 1e-12, 1 - 1e-12)
    # One wild episode could make a correlation of the values, but not one of their ranks.
    of_ranks = (standardised_ranks(old) * standardised_ranks(new)).sum(axis=0)
    weaker = np.minimum(found, of_ranks).clip(min=0)
    counts = np.arctanh(weaker) * np.sqrt(len(old) - 3) > _MIN_SIGNIFICANCE
    counts &= found * new.std(axis=0) >= least_slope * old.std(axis=0)
    return np.where(counts & (found >= _MIN_CORRELATION), found, 0)

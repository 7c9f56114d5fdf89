"""Runs a recorded moment again in a driver's task, with the recorded actions or with a policy.

A task keeps more than the rows have: earlier actions and observations, and timers of contacts. So
it is first led along the rows before that moment, with its state set after each step.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.analysis.wording import counted
from batchstudio.evaluation import trials
from batchstudio.evaluation.driver import Driver, FieldEdit
from batchstudio.evaluation.trials import Outcomes
from batchstudio.history import episodes, region
from batchstudio.history.memory_store import MemoryStore, begins_episode
from batchstudio.history.model.model_arrays import get_field
from batchstudio.history.schema import channels, state

_LEAD_IN, _MAX_STEPS = 25, 1000
# A policy goes on for this long after the source's rows, to show whether it has only fallen later.
_EXTRA_SECONDS = 2.0
_CHECKED_STEPS, _TOLERANCE = 25, 1e-3
_FORCES = "qfrc_applied", "xfrc_applied"
_SIZES = "nq", "nv", "nu", "nbody", "ngeom"


class Moment(NamedTuple):
    """One env's rows of an episode, around the step from which it is to run again.

    Attributes:
        rows: They begin a little before that step, and last until the episode or the source ends.
        first: The index in `rows` of that step.
    """

    source: History
    env: int
    step: int
    rows: np.ndarray
    first: int

    @classmethod
    def of(cls, source: History, env: int, step: int, has_policy: bool) -> "Moment":
        """Raises `Error` if nothing can be run again from there."""
        store = source.store
        after = MemoryStore.starting_at(store, env, step, _MAX_STEPS)
        step, later = after.steps[0], after.episode()
        if later["health"][0] & state.DIVERGED:
            raise errors.Error(f"Env {env} has diverged by then. Branch from an earlier step.")
        if "action" not in source.channels:
            raise errors.Error("These rows have no actions, so a task cannot be led along them.")
        if later["done"][0] or (len(later) < 2 and not has_policy):
            earlier = episodes.step_before_end(store, step, int(later["episode_step"][0]))
            raise errors.Error(
                f"Step {step:,} is the last of its episode or of the clip, so nothing follows it. "
                f"Branch from an earlier one{f', such as step {earlier}' * (earlier < step)}."
            )
        steps = np.arange(max(step - _LEAD_IN, store.steps.start), step + 1)
        before = store.request(steps, region.positions_of(store, [env])).result()[:, 0]
        before = before[np.flatnonzero(begins_episode(before))[-1] : -1]
        return cls(source, env, step, np.concatenate([before, later]), len(before))


@dataclasses.dataclass(frozen=True)
class Rerun:
    """What became of a moment that was run again.

    Attributes:
        seconds: For how long it ran.
        failed: How many of the `num_envs` copies failed.
        seconds_to_failure: The median time that those lasted, or None if none failed.
        original_seconds_to_failure: The same of the source, or None if its rows show no failure.
        gap: The largest difference from the source in `qpos` over the first 25 steps. It is None
            with a policy or with noise.
        reward: The mean reward of the copies in the steps that the source has too, if there is one.
        original_reward: That of the source in those steps.
    """

    env: int
    step: int
    num_envs: int
    seconds: float
    failed: int
    seconds_to_failure: float | None
    original_seconds_to_failure: float | None
    gap: float | None
    reward: float | None
    original_reward: float | None

    def __str__(self) -> str:
        text, envs = f"From step {self.step:,} of env {self.env}, ", counted(self.num_envs, "env")
        if self.failed:
            text += f"{self.failed:,} of {envs} failed after {self.seconds_to_failure:.3g} s."
        else:
            text += f"{envs} ran for {self.seconds:.3g} s, and the task ended none as a failure."
        if (seconds := self.original_seconds_to_failure) is not None:
            text += f" The original failed after {seconds:.3g} s."
        if self.gap is None and self.reward is not None and self.original_reward is not None:
            is_worse = self.original_reward - self.reward > abs(self.original_reward) / 2
            text += f" {'But a step pays only' if is_worse and not self.failed else 'A step pays'} "
            text += f"{self.reward:.3g}, against {self.original_reward:.3g} in the original."
        if self.gap is not None:
            text += f" In the first {_CHECKED_STEPS} steps, the gap in qpos is {self.gap:.2g}."
        if self.gap is not None and not self.gap <= _TOLERANCE:
            text += (
                " So this is no exact rerun. The command may have other settings than the run had, "
                "the task may draw something that is not recorded, or the device may round in "
                "another way."
            )
        return text


def rerun(
    driver: Driver, moment: Moment, has_policy: bool, noise: float, seed: int
) -> tuple[History, Rerun]:
    """Returns the new rows, whose row 0 is the moment's own, and what they come to.

    `noise` is the standard deviation of what is added to each copy's `qvel` after that row.
    """
    rows, first, models = moment.rows, moment.first, moment.source.store.origin.models
    _check_task(driver, moment.source)
    fields = {
        name: values
        for name, values in models.fields_of(moment.env, moment.step).items()
        if driver.can_vary(name) and np.shape(get_field(driver.model, name)) == values.shape
    }
    steps = len(rows) + has_policy * round(_EXTRA_SECONDS / driver.dt)
    driver.prepare(fields, 0, steps)
    everyone = np.arange(driver.num_envs)
    trial = driver.trial("Running it again", steps, everyone)
    trial = dataclasses.replace(trial, first_age=max(int(rows["episode_step"][0]) - 1, 0))
    for name, values in fields.items():
        trial.edits.append(FieldEdit(name, everyone, np.ones(values.shape, bool), "=", values))

    def cue(name: str, count: int, after: float | np.ndarray = np.nan) -> np.ndarray:
        """Returns a channel's first rows for every copy, and then one value."""
        values = np.empty((steps, driver.num_envs, *rows[name].shape[1:]), np.float32)
        values[:count], values[count:] = rows[name][:count, None], after
        return values

    cues, names = trial.cues, rows.dtype.names or ()
    cues.action[:] = cue("action", first + 1 if has_policy else len(rows))
    for name in cues.inputs.keys() & names:
        cues.inputs[name][:] = cue(name, len(rows), rows[name][-1])
    cues.forces.update({name: cue(name, len(rows), 0) for name in _FORCES})
    if channels.PUSH in names:
        cues.push[:] = cue(channels.PUSH, len(rows), 0)
    own = state.defaults(driver.model)
    parts = [part for part in own if 0 < own[part].size == rows[part][0].size]
    cues.state.update({part: cue(part, first + 1) for part in parts})
    cues.state["qvel"][first] += np.random.default_rng(seed).normal(0, noise, cues.push.shape[1:])

    (history,) = driver.roll(trial)
    outcomes = Outcomes.of(
        trials.excerpt(history, trial, everyone, range(first + 1, steps), {}, {})
    )
    kept = range(first, first + 1 + outcomes.length.max())
    result = trials.excerpt(history, trial, everyone, kept, {}, {})
    original = rows[np.minimum(kept, len(rows) - 1)]
    replaced = {channels.ORIGINAL_QPOS: np.stack([original["qpos"]] * driver.num_envs, axis=1)}
    is_first = np.arange(len(kept))[:, None] <= outcomes.length
    for name, shape in result.channels.items():
        if name in names and rows[name].shape[1:] == shape:
            values = replaced[name] = result.read(name)
            # The episode began long before the rows that the task was led along.
            if name in ("episode_step", "episode_reward"):
                values += is_first * (original[name][0] - values[0])
            elif name in channels.AFTER_RESET:
                values[is_first] = original[name][0]
            values[0] = original[name][0]
    tags = {"branch_env": moment.env, "branch_step": moment.step}
    result = trials.excerpt(history, trial, everyone, kept, replaced, tags)
    return result, _summary(moment, result, outcomes, is_exact=not (has_policy or noise))


def _check_task(driver: Driver, source: History) -> None:
    model, fix = source.store.origin.models.nominal, "Give the command that made them."
    for size in _SIZES:
        if (theirs := getattr(model, size)) != (own := getattr(driver.model, size)):
            raise errors.Error(
                f"The command's model has {size} = {own}, and that of the rows {theirs}. {fix}"
            )
    if source.channels["action"] != (driver.action_size,):
        raise errors.Error(f"The command's task takes other actions than the rows have. {fix}")
    if not np.isclose(driver.dt, source.dt, rtol=1e-4):
        raise errors.Error(
            f"A step of the command's task takes {driver.dt:g} s, and one of the rows "
            f"{source.dt:g} s. {fix}"
        )


def _summary(moment: Moment, result: History, outcomes: Outcomes, is_exact: bool) -> Rerun:
    dt, first = result.dt, moment.step
    steps = range(first, first + len(moment.rows) - moment.first)
    original = Outcomes.of(moment.source.snapshot([moment.env], steps))
    poses, originals = (
        result.read(n)[: _CHECKED_STEPS + 1] for n in ("qpos", channels.ORIGINAL_QPOS)
    )
    lasted = outcomes.length[outcomes.failed]
    reward = original_reward = None
    if "reward" in result.channels and "reward" in moment.source.channels and len(steps) > 1:
        later = np.arange(1, min(len(steps), len(result.steps)))
        rewards = result.read("reward")[later]
        reward = float(rewards.mean(where=later[:, None] <= outcomes.length))
        original_reward = float(moment.rows["reward"][moment.first + later].mean())
    return Rerun(
        env=moment.env,
        step=first,
        num_envs=result.num_envs,
        seconds=(len(result.steps) - 1) * dt,
        failed=len(lasted),
        seconds_to_failure=float(np.median(lasted)) * dt if len(lasted) else None,
        original_seconds_to_failure=float(original.length[0] - 1) * dt
        if original.failed[0]
        else None,
        gap=float(np.abs(poses - originals).max()) if is_exact else None,
        reward=reward,
        original_reward=original_reward,
    )

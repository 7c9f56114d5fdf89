"""Evaluates the policy of a driver: under the task's own conditions, and then under harder ones."""

import dataclasses
import math
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.analysis.measures import effort, motion
from batchstudio.analysis.numerics import spread
from batchstudio.base import validation
from batchstudio.evaluation import comparing, conditions, limits, report, terms, trials, walking
from batchstudio.evaluation.conditions import Circumstances, Wish
from batchstudio.evaluation.driver import Driver
from batchstudio.evaluation.limits import Standard
from batchstudio.evaluation.report import Evaluation
from batchstudio.evaluation.terms import InputTerm
from batchstudio.evaluation.trials import Outcomes
from batchstudio.history.schema import state

# Under its own conditions, a task runs for a whole episode, or for so many trials' lengths.
_OWN_TRIALS = 4
_MAX_CHECKPOINTS = 12
_MAX_STEPS = 100_000
# A trial's rows are copied a few times on their way to the host.
_BYTES_FOR_A_NUMBER = 16


class _OwnRun(NamedTuple):
    """How a policy did under the task's own conditions.

    Attributes:
        history: The rows of the first trial's length.
        early: The outcomes as of then.
        whole: The outcomes at the end.
    """

    history: History
    early: Outcomes
    whole: Outcomes
    clip: History


def evaluate(
    driver: Driver,
    policy: str,
    checkpoints: Sequence[pathlib.Path],
    wishes: Sequence[Wish],
    seconds: float,
    seed: int,
) -> Evaluation:
    """Evaluates the best of some checkpoints, or else the policy that the driver has.

    Args:
        driver: It has not been prepared yet.
        policy: What to call the policy if there is no checkpoint.
        checkpoints: Their paths, the oldest first.
        wishes: The conditions to try.
        seconds: For how long each of their values is tried.
        seed: The driver's.
    """
    steps, own_steps = _lengths(driver, seconds)
    fields = conditions.fields_of(wishes, driver)
    driver.prepare(fields, conditions.max_lag(wishes, driver.dt), steps)
    data: dict[str, Any] = {}
    notes: list[str] = []
    if len(checkpoints) > 1:
        choice, best = _best_of(driver, checkpoints, own_steps, notes)
        data |= {"checkpoints": choice} if choice else {}
        checkpoints = [best]
    for path in checkpoints:
        driver.load(path)
    own = _own_run(driver, "Running the task", own_steps)
    origin, episodes = own.history.store.origin, comparing.episodes_of(own.whole)
    data |= comparing.measures(episodes)
    of_walking, left_out = walking.measured(driver, steps, own.history)
    data |= of_walking
    used = effort.effort(own.history)
    if used.actuators:
        data["actuators"] = {name: each._asdict() for name, each in used.actuators.items()}
        data["power"] = used.power
    inputs = terms.terms_of(driver, own.history)
    known = Circumstances(driver, steps, fields, origin.setup.settings, used, inputs)
    made = list(known.conditions(wishes))
    notes += [*left_out, *(each for each in made if isinstance(each, str))]

    setups = [limits.do_nothing, *(term.freeze for term in inputs if own.early.total is not None)]
    groups = trials.in_groups(driver, "Freezing each observation", steps, setups)
    idle, *frozen = (each.outcomes for each in groups)
    standard = Standard.of(own.early, own.whole, idle, motion.base_of(driver.model) is not None)
    if losses := _losses(own, inputs, frozen):
        data["relies_on"] = losses
    clips = {report.clip_path("own", {}): own.clip}
    tried = [each for each in made if not isinstance(each, str)]
    # A success that comes late is a success too.
    trial_steps = own_steps if standard.needs_success else steps
    found = limits.search(driver, trial_steps, tried, standard)
    has_failures = own.whole.failed.any() or any(each.has_failures for each in found)
    can_fail = bool(standard.beats_idling or has_failures)
    for limit in found:
        entry = data.setdefault("limits", {})[limit.condition.key] = limit.to_json(can_fail)
        if limit.clip is not None:
            entry["clip"] = path = report.clip_path(limit.condition.key, clips)
            clips[path] = limit.clip
    about = {
        "task": origin.task,
        "policy": str(checkpoints[0]) if checkpoints else policy,
        "backend": origin.backend,
        "seed": seed,
        "num_envs": driver.num_envs,
        "seconds": _seconds_of(driver, own_steps),
        "num_seeds": trials.num_seeds(driver),
        "trial_seconds": _seconds_of(driver, trial_steps),
        "standard": str(standard),
        "is_failing_already": standard.is_failing_already(own.whole),
        "beats_idling": standard.beats_idling
        if driver.action_size and "mean_reward" in data
        else None,
        "can_fail": can_fail,
        "clip": next(iter(clips)),
    }
    rest = {
        "findings": [dataclasses.asdict(each) for each in own.history.explain()],
        "notes": notes,
        "episodes": {name: values.tolist() for name, values in episodes.items()},
    }
    return Evaluation.of(about | data | rest, clips)


def _lengths(driver: Driver, seconds: float) -> tuple[int, int]:
    """Returns the steps of a trial, and those of the run under the task's own conditions."""
    episode = driver.episode_length or math.inf
    steps = int(min(max(round(seconds / driver.dt), 2), episode))
    if steps > _MAX_STEPS:
        raise errors.Error(f"--seconds can be up to {_MAX_STEPS * driver.dt:,g} in this task.")
    numbers = sum(each.size for each in state.defaults(driver.model).values())
    size = (
        _BYTES_FOR_A_NUMBER * steps * driver.num_envs * (numbers + sum(driver.obs_sizes.values()))
    )
    validation.check_room("A trial's rows", size, "Lower --num-envs or --seconds.")
    return steps, steps * math.ceil(min(episode / steps, _OWN_TRIALS))


def _seconds_of(driver: Driver, steps: int) -> float:
    return round(min(steps, driver.episode_length or steps) * driver.dt, 6)


def _own_run(driver: Driver, title: str, steps: int) -> _OwnRun:
    trial = driver.trial(title, steps, np.arange(driver.num_envs))
    histories = driver.roll(trial)
    first = next(histories)
    early = whole = Outcomes.of(first)
    for history in histories:
        whole = Outcomes.of(history, whole)
        if whole.has_ended.all():
            break
    # The clip is of an env with the median reward.
    scores = early.length if early.total is None else early.total
    env = np.argsort(scores, kind="stable")[[len(scores) // 2]]
    clip = trials.excerpt(first, trial, env, range(early.length[env[0]]), {}, {})
    return _OwnRun(first, early, whole, clip)


def _best_of(
    driver: Driver, paths: Sequence[pathlib.Path], steps: int, notes: list[str]
) -> tuple[dict[str, Any], pathlib.Path]:
    """Runs each checkpoint under the task's own conditions, and notes those that it leaves out."""
    # The newest is always among them.
    chosen = [paths[index] for index in spread(np.arange(len(paths)), _MAX_CHECKPOINTS)]
    if len(chosen) < len(paths):
        notes.append(
            f"Of {len(paths):,} checkpoints, {len(chosen)} were tried, evenly spaced. To try "
            "others, put them in a folder of their own."
        )
    tried, problem = {}, errors.Error()
    for path in chosen:
        try:
            driver.load(path)
        except errors.Error as error:
            notes.append(f"{path.name} was left out. {(problem := error)}")
        else:
            tried[path.name] = comparing.episodes_of(_own_run(driver, path.name, steps).whole)
    if not tried:
        raise problem
    choice = comparing.ranked(tried) if len(tried) > 1 else {}
    best = choice.get("best", next(iter(tried)))
    return choice, next(path for path in chosen if path.name == best)


def _losses(
    own: _OwnRun, inputs: Sequence[InputTerm], frozen: Sequence[Outcomes]
) -> dict[str, float]:
    """Returns the share of the reward that each term's freezing loses, the greatest first."""
    if not frozen:
        return {}
    steps, rewards = len(own.history.steps), own.history.read("reward")
    # Where steps cost, an env must not gain by failing early. Its missing steps count as bad ones.
    worst = min(float(np.nan_to_num(np.nanpercentile(rewards, 5))), 0)

    def earned(outcomes: Outcomes) -> float:
        assert outcomes.total is not None
        missing = (steps - outcomes.length) * outcomes.failed
        return float(
            (outcomes.total + missing * np.minimum(worst, outcomes.total / outcomes.length)).mean()
        )

    if not (whole := earned(own.early.where(slice(len(frozen[0].length))))):
        return {}
    pairs = zip(inputs, frozen, strict=True)
    losses = [(term.name, (whole - earned(each)) / abs(whole)) for term, each in pairs]
    return dict(sorted(losses, key=lambda each: -each[1]))

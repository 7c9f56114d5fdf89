"""Finds episodes that end at once, and time limits that count as failures."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.registry import (
    FAULT,
    NOTE,
    WARNING,
    Finding,
    LoggedRun,
    check,
    readable,
)
from batchstudio.analysis.measures import boundaries, overlaps, reading
from batchstudio.analysis.wording import counted
from batchstudio.history import episodes
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.region import Region
from batchstudio.history.ring.totals import EPISODE_LENGTH
from batchstudio.history.runs.run_folder import Point
from batchstudio.history.schema import channels
from batchstudio.history.setup import Settings

AT_ONCE, TIGHT_LIMIT = "termination/at_once", "termination/tight_limit"
ENDED_EARLY = "termination/ended_early"

# Episodes of a few steps leave no room for a gait, a command or a reward to show.
_SYMPTOMS = (ENDED_EARLY, "command", "gait", "reward/never_pays", "reward_term", "cause")
_MIN_EPISODES = 5
_NEARLY_ALL = 0.8
_MIN_SHARE_OF_STARTS = 0.2
# By this factor, a first step must be more likely to fail than one soon after.
_RISK_RATIO = 8
_SHORT_SECONDS, _SHORT_STEPS = 0.5, 25
# Stock tasks allow a tilt of 70 degrees, or the loss of a quarter of the height.
_TIGHT_DEGREES, _TIGHT_HEIGHT = 20, 0.15
# Whatever is dropped from one height lands in the same step, but not a second later.
_MIN_LIMIT_SECONDS = 1.0
_MIN_ENVS_AT_LIMIT = 4
_TIME_OUT_ADVICE = (
    "The learner then takes the last state for worthless, although nothing went wrong in it."
)


@check(title="Episodes end at once", overlay="contacts", order=30, clips="some")
def ends_at_once(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding if the task or its time limit leaves the policy only a few steps."""
    ends, limit = boundaries.of(history), boundaries.at_once(history.dt)
    asked = reading.is_judged(history, env)
    if found := _short_time_limit(history, asked):
        yield found
        return
    short = ends.failed & (ends.age <= limit)
    if not boundaries.has_exact_starts(history):
        # A rollout with no auto-reset stays done from its first fall on.
        stays_done = (ends.age > limit).any(axis=0) & ends.done[-_MIN_EPISODES:].all(axis=0)
        short &= ~stays_done | ((ends.done[:-1] & ~ends.done[1:]).sum(axis=0) >= _MIN_EPISODES)
    steps_lost = (ends.age * short).sum(axis=0)
    is_stuck = (short.sum(axis=0) >= _MIN_EPISODES) & (2 * steps_lost >= len(short))
    is_stuck &= asked | (env is None)
    count, begun = int(short[:, asked].sum()), int(ends.begins[:, asked].sum())
    # Ordinary falls go on after the first few steps. Those of a bad start do not.
    early, later = (asked & each for each in (ends.age <= limit, ends.age > limit))
    later &= ends.age <= 3 * limit
    is_apart = count * later.sum() >= _RISK_RATIO * (ends.failed & later).sum() * early.sum()
    is_common = is_apart and count >= max(_MIN_SHARE_OF_STARTS * begun, 2 * _MIN_EPISODES)
    if not (is_stuck.any() or is_common):
        return
    short &= is_stuck if is_stuck.any() else asked
    share, length = float(is_stuck[asked].mean()), float(np.median(ends.age[short]))
    reason, channel, where = _commonest_reason(history, short)
    row, column = np.argwhere(where)[0]
    if share >= _NEARLY_ALL:
        subject = "Episodes end"
    elif is_stuck.any():
        subject = f"In {is_stuck.sum():,} of {counted(len(is_stuck), 'env')}, episodes keep ending"
    else:
        subject = f"{count / max(begun, count):.0%} of the episodes end"
    text = (
        f"{subject} at once, after {counted(round(length), 'step')}{reason}, so the policy has "
        f"no time to act. {_why(history, row, column)}"
    )
    values = {"length": length, "episodes": short.sum(), "envs": short.any(axis=0).sum()}
    yield Finding(
        "termination",
        FAULT if share >= _NEARLY_ALL else WARNING,
        text,
        *reading.place(history, row, column),
        channel,
        values=values,
        topic="at_once",
        evidence=[evidence.episode_ages(history, row, column)],
        explains=_SYMPTOMS if share >= _NEARLY_ALL else (ENDED_EARLY,),
    )


@check(title="A limit is too tight", overlay="trail", order=30.2, clips="some")
def tight_limit(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding if short episodes end at a tilt or a height at which nothing has fallen."""
    ends, asked = boundaries.of(history), reading.is_judged(history, env)
    failed, base = ends.failed & asked, _base(history)
    if base is None or failed.sum() < 2 * _MIN_EPISODES:
        return
    length = float(np.median(ends.age[failed]))
    if length > _SHORT_SECONDS / history.dt or any(ends_at_once(history, env)):
        return
    goes_on, begins = (each & ends.is_sound & asked for each in (~ends.done, ends.begins))
    if not (goes_on.any() and begins.any()):
        return
    qpos, model = history.read("qpos"), history.store.origin.models.nominal
    height, tilt = qpos[..., base.address + 2], skeleton.tilts(model, base.joint, qpos)
    start = float(np.median(height[begins]))
    # A task may test the pose of one physics step earlier, which blurs its limit.
    most, lowest = np.quantile(tilt[goes_on], 0.95), np.quantile(height[goes_on], 0.05)
    last_tilt, last_height = float(np.median(tilt[failed])), float(np.median(height[failed]))
    is_high = last_height > (1 - _TIGHT_HEIGHT) * start > 0
    if last_tilt < _TIGHT_DEGREES and (tilt[failed] > most).mean() >= _NEARLY_ALL:
        limit, what = last_tilt, f"tilts by about {last_tilt:.0f}°"
    elif is_high and (height[failed] < lowest).mean() >= _NEARLY_ALL:
        limit, what = last_height, f"sinks from {start:.3g} m to about {last_height:.3g} m"
    else:
        return
    reason, channel, where = _commonest_reason(history, failed)
    text = (
        f"Episodes end after {counted(round(length), 'step')}{reason}, as soon as "
        f"{overlaps.scene_of(history).body_name(base.body)} {what}. It has not fallen by then, and "
        "cannot take a step within that limit. Widen the limit, and check its units."
    )
    at = _best_seen(history, where)
    values = {"length": length, "limit": limit}
    shown = _poses(history, *at)[:: -1 if "tilts" in what else 1]
    place = reading.place(history, *at)
    found = Finding("termination", WARNING, text, *place, channel, values=values, evidence=shown)
    yield dataclasses.replace(found, topic="tight_limit", explains=(ENDED_EARLY,))


@check(title="A time-out counts as a failure", plot="episode_step", order=30.4, clips="some")
def time_out(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding if the longest episodes all fail at the same length."""
    if found := _unflagged_term(history.store.origin.setup.settings):
        yield found
        return
    ends = boundaries.of(history)
    length = int(ends.age.max())
    at_limit = ends.failed & (ends.age == length)
    just_before = ends.failed & (ends.age < length) & (ends.age >= length - 3)
    if (
        length * history.dt < _MIN_LIMIT_SECONDS
        or at_limit.sum() < max(_NEARLY_ALL * (ends.age == length).sum(), 3 * just_before.sum())
        # Envs that do the very same thing also fall in the same step.
        or _distinct(history.read("qpos")[at_limit]) < _MIN_ENVS_AT_LIMIT
    ):
        return
    reason, _, where = _commonest_reason(history, at_limit)
    if env is None or (where := where & reading.is_judged(history, env)).any():
        found = _same_length(
            history, length, reason, *reading.place(history, *_best_seen(history, where))
        )
        rows, columns = np.nonzero(ends.failed)
        lengths = evidence.EnvValues(
            "done", history.store.env_ids[columns], ends.age[rows, columns]
        )
        shown = evidence.Spread("The steps of each episode that was not truncated", (lengths,))
        yield dataclasses.replace(found, evidence=[shown])


@check(of="run", plot=EPISODE_LENGTH, order=30)
def endings_of_run(run: LoggedRun) -> Iterator[Finding]:
    """Yields what the curves and the settings show, since a clip may lack an episode's end."""
    index = run.reader.read()
    newest = next(readable(run.clips[-1:]), None)
    if unflagged := _unflagged_term(index.setup.settings):
        yield dataclasses.replace(unflagged, title="A time-out counts as a failure")
    ended = [each for each in index.points if EPISODE_LENGTH in each.curves]
    if not ended or _has_successes(ended[-1]):
        return
    # A clip can also say why, so its finding is the better one.
    if newest is not None and any(ends_at_once(newest, None)):
        return
    if found := _at_once_in_curves(
        index.points[-1], 2 if newest is None else boundaries.at_once(newest.dt)
    ):
        yield found
    if unflagged or newest is None or _distinct(newest.read("qpos")[-1]) < _MIN_ENVS_AT_LIMIT:
        return
    length = max(each.curves[EPISODE_LENGTH][2] for each in ended)
    # A percentile of the envs' means repeats a whole number only if many envs have just that.
    at_limit = [each for each in ended if each.curves[EPISODE_LENGTH][2] == length]
    is_sure = len(at_limit) > 2 or at_limit[0].curves[EPISODE_LENGTH][1] == length
    is_truncated = any(each.curves.get("truncated", [0])[-1] > 0 for each in at_limit)
    is_plenty = sum(sum(each.episodes.values()) for each in at_limit) >= 2 * _MIN_ENVS_AT_LIMIT
    is_long = length % 1 == 0 and length * newest.dt >= _MIN_LIMIT_SECONDS
    if is_sure and is_plenty and is_long and not is_truncated:
        yield _same_length(newest, int(length), "", None, at_limit[0].step)


# A run's curves count every episode of the batch, and its clips only a few.
@check(title="Ended early", overlay="trail", order=78, clips="none")
def termination(history: BaseHistory, env: int | None) -> list[Finding]:
    """Returns a note that counts the episodes by their reasons, if the task has ended any."""
    rows = Region.typical(history.store) if env is None else Region.of(history.store, env)
    failed = boundaries.of(history).failed & reading.is_judged(history, env)
    if not failed.any():
        return []
    counts = episodes.count_endings(rows)
    among = counted(len(rows.positions), "env")
    if env is None and len(history.store.sample):
        among += " drawn at random"
    _, channel, where = boundaries.commonest_reason(history, failed)
    at = _best_seen(history, where)
    env, step = reading.place(history, *at)
    ended = counted(counts.ended, "episode")
    what = f"{ended} ended: {episodes.reasons_text(counts.reasons)}"
    if list(counts.reasons) == [channels.BY_THE_TASK]:
        what = f"the task ended {ended} early"
    text = (
        f"Among {among}, {what}. Look at the steps before one, such as env {env} at step {step:,}."
    )
    values = {"envs": len(rows.positions), "episodes": counts.ended}
    values |= {f"episodes/{name}": count for name, count in counts.reasons.items()}
    found = Finding("termination", NOTE, text, env, step, channel, None, values)
    return [dataclasses.replace(found, topic="ended_early", evidence=_poses(history, *at))]


def _best_seen(history: BaseHistory, endings: np.ndarray) -> tuple[int, int]:
    """Returns the row and the column of the first ending that has enough of its episode before it.

    If none has, it is the one that has most.
    """
    before = np.minimum(boundaries.of(history).age, np.arange(len(endings))[:, None])
    scores = np.where(endings, np.minimum(before, evidence.LEAD_SECONDS / history.dt), -1)
    row, column = np.unravel_index(scores.argmax(), scores.shape)
    return int(row), int(column)


def _poses(history: BaseHistory, row: int, column: int) -> list[evidence.Lines]:
    """Returns the height and the tilt of the robot's base, if it has one that can fall."""
    if (base := _base(history)) is None:
        return []
    scene, qpos = overlaps.scene_of(history), reading.floats(history, "qpos", np.array([column]))
    name, qpos = scene.body_name(base.body), qpos[:, 0]
    with np.errstate(all="ignore"):
        tilts = skeleton.tilts(scene.model, base.joint, qpos)
    shown = {
        f"The height of {name}, in m": {"height": qpos[:, base.address + 2]},
        f"The tilt of {name}, in degrees": {"tilt": tilts},
    }
    found = [evidence.lines(history, row, column, *each) for each in shown.items()]
    return [each for each in found if np.isfinite([*each.values.values()]).any()]


def _short_time_limit(history: BaseHistory, asked: np.ndarray) -> Finding | None:
    ends = boundaries.of(history)
    length, is_brief = int(ends.age.max()), boundaries.at_once(history.dt)
    at_limit = ends.truncated & (ends.age == length) & asked
    if length > max(min(_SHORT_STEPS, _SHORT_SECONDS / history.dt), is_brief):
        return None
    # A short rollout may be truncated in its last row, and a trainer's first episodes anywhere.
    if np.median(at_limit[:, asked].sum(axis=0)) < 2:
        return None
    text = (
        f"Episodes end at once, since the time limit is only {counted(length, 'step')}, or "
        f"{length * history.dt:.3g} s. Check whether the episode's length is given in steps or in "
        "seconds."
    )
    place = reading.place(history, *np.argwhere(at_limit)[0])
    severity = FAULT if length <= is_brief else WARNING
    found = Finding("termination", severity, text, *place, "episode_step", None, {"length": length})
    return dataclasses.replace(found, topic="at_once", explains=_SYMPTOMS)


def _commonest_reason(history: BaseHistory, among: np.ndarray) -> tuple[str, str, np.ndarray]:
    """Returns words for the term that has ended most of some episodes, its channel and its rows."""
    name, channel, where = boundaries.commonest_reason(history, among)
    is_named = channel.startswith(channels.TERMINATIONS)
    return f", by the term {name}" if is_named else "", channel, where


def _base(history: BaseHistory) -> overlaps.FreeBody | None:
    """Returns the robot's base, if that can fall."""
    scene = overlaps.scene_of(history)
    joint = skeleton.base_joint(scene.model)
    return next((each for each in scene.free_bodies if each.joint == joint), None)


def _why(history: BaseHistory, row: int, column: int) -> str:
    """Describes the last pose of an episode that has ended at once, and says what to check."""
    qpos, base = history.read("qpos")[:, column], _base(history)
    if boundaries.has_exact_starts(history) and row + 1 < len(qpos):
        following = history.read(channels.RESET_QPOS)[row + 1, column]
        if (following == qpos[row]).all() and (qpos[row] != qpos[row + 1]).any():
            return "Each begins in the pose in which the last one ended, so look at the reset."
    scene, facts = overlaps.scene_of(history), []
    if base is not None:
        height, tilt = (
            qpos[row, base.address + 2],
            skeleton.tilts(scene.model, base.joint, qpos[row]),
        )
        name = scene.body_name(base.body)
        if tilt > 3 * _TIGHT_DEGREES:
            return (
                f"By then {name} is tilted by {tilt:.0f}° already. Check the orientation that the "
                "reset gives it: MuJoCo's quaternions have w first."
            )
        facts.append(f"{name} is {height:.3g} m high and tilted by {tilt:.0f}°")
    pose = overlaps.Poses(np.array([row]), np.array([column]), qpos[row][None])
    if len(touching := scene.overlaps(history, pose)):
        first, second = touching["geom"][touching["depth"].argmax()]
        facts.append(f"{scene.name(first)} touches {scene.name(second)}")
    state = f"By then {', and '.join(facts)}. " if facts else ""
    return (
        f"{state}The condition holds for the starting pose, so check its threshold, its sign and "
        "its units, and which bodies it watches."
    )


def _distinct(qpos: np.ndarray) -> int:
    return len(np.unique(qpos.round(4), axis=0)) if qpos.size else 0


def _unflagged_term(settings: Settings) -> Finding | None:
    """Returns a finding if mjlab's or Isaac Lab's time limit lacks the flag `time_out`."""
    for key, function in settings.items():
        term = key.removesuffix(".func")
        is_time_limit = term.startswith("terminations.") and str(function).endswith("time_out")
        is_unflagged = is_time_limit and settings.get(f"{term}.time_out") is False
        if is_unflagged and not settings.get("is_finite_horizon"):
            text = (
                f"The time limit {term} has time_out=False, so a time-out counts as a failure. "
                f"{_TIME_OUT_ADVICE} Set time_out=True."
            )
            return Finding("termination", FAULT, text, topic="time_out", explains=(ENDED_EARLY,))
    return None


def _same_length(
    history: BaseHistory, length: int, reason: str, env: int | None, step: int
) -> Finding:
    origin = history.store.origin
    is_known = origin.signals.has_truncated or boundaries.of(history).truncated.any()
    is_wrong = is_known and not origin.setup.settings.get("is_finite_horizon")
    text = (
        f"The longest episodes all end after exactly {counted(length, 'step')}{reason}, with done "
        "set but not truncated. "
    )
    if is_wrong:
        text += f"So a time-out counts as a failure. {_TIME_OUT_ADVICE} Set truncated at the limit."
    else:
        text += "If the trainer knows that for a time limit, record it as truncated."
    return Finding(
        "termination",
        WARNING if is_wrong else NOTE,
        text,
        env,
        step,
        values={"length": length},
        title="A time-out counts as a failure" if is_wrong else "A time limit is not marked",
        topic="time_out",
        explains=(ENDED_EARLY, "cause"),
    )


def _has_successes(point: Point) -> bool:
    flags = channels.success_flags(np.dtype([(name, float) for name in point.curves]))
    return any(point.curves[name][2] > 0 for name in flags)


def _at_once_in_curves(point: Point, limit: int) -> Finding | None:
    """Returns a finding if the episodes of at least a twentieth of the envs end at once."""
    low, _, high = point.curves.get("done", (0, 0, 0))
    if point.rows < _MIN_EPISODES * limit or high * limit < 1 or not point.episodes:
        return None
    # In a batch that merely falls soon, some envs do so a little sooner.
    if low * limit < 1 and high < 3 * low:
        return None
    reason = max(point.episodes, key=point.episodes.__getitem__)
    subject = "Episodes" if low * limit >= 1 else "In a part of the envs, episodes"
    text = (
        f"{subject} end at once, after {counted(round(1 / high), 'step')} ({reason}), so the "
        "policy has no time to act. Check that condition against the pose that the reset gives."
    )
    severity = FAULT if low * limit >= 1 else WARNING
    found = Finding("termination", severity, text, step=point.step, values={"length": 1 / high})
    return dataclasses.replace(found, title="Episodes end at once", topic="at_once")

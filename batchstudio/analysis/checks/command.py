"""Finds a command that never comes, and one that a policy does not obey."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.registry import NOTE, WARNING, Finding, LoggedRun, check, readable
from batchstudio.analysis.measures import commands, feet, motion, policy, reading
from batchstudio.analysis.wording import counted, joined
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.origin import TRAIN_STEP
from batchstudio.history.schema import state
from batchstudio.history.setup import Settings

NOT_FOLLOWED = "command/stands_still", "command/ignores", "command/too_slow"
POOR_BEHAVIOUR = *NOT_FOLLOWED, "command/at_rest", "gait"
"""The symptoms of any fault that keeps a policy from moving its joints as it wants to."""

# A command whose every number is smaller than this asks for nothing.
_ZERO = 0.05
# Stock tasks tell up to this share of their envs to stand.
_USUAL_STANDING = 0.2
_MOSTLY = 0.7
_FALSE_ALARM_CHANCE = 1e-3
_MIN_ROWS = 20
# Stock tasks draw a command again after at most 10 s of an episode.
_LONG_SECONDS = 15.0
_MIN_STUCK_ENVS = 4
_COMPARED_CLIPS = 6

# Gains. Good humanoids reach only 0.35 of a command to the side, or half of their best gain.
_SHORT, _CREEPS, _IGNORED, _REVERSED = 0.7, 0.4, 0.2, -0.3
_IGNORED_OF_BEST = {"forward": 0.42, "left": 0.33, "turn": 0.42}
# A robot that moves at less than this share of the commands' size, in any direction, stands still.
_STILL = 0.45
_UNITS = {"forward": "m/s", "left": "m/s", "turn": "rad/s"}
# At zero command, in units of `Base.slow`. A biped that steps to a clock cannot help wandering.
_DRIFT, _BIPED_DRIFT = 0.5, 1.5
_MIN_WINDOWS = 4
# The clearance of a step, as a share of the base's reach.
_STEP_HEIGHT = 0.04
_WORDS = {
    "stands_still": (
        "Stands still",
        "stands still or creeps when it is told to move",
        "Check that the policy observes the command, and that following it pays more than the "
        "penalties for moving cost.",
    ),
    "ignores": (
        "Command ignored",
        "ignores its command",
        "Check that the policy observes that part of the command, and that a term of the reward "
        "pays for following it, in the base's frame.",
    ),
    "reverses": (
        "Command reversed",
        "does the reverse of its command",
        "Check the sign of that axis in the observation and in the reward, and which way the "
        "base's frame points.",
    ),
    "too_slow": (
        "Slower than commanded",
        "is slower than its command",
        "For closer tracking, narrow the tracking reward or raise its weight.",
    ),
}


@check(title="Command never given", overlay="command", order=45, clips="some")
def command_never_given(history: BaseHistory) -> Iterator[Finding]:
    """Yields a finding if the command is nearly always zero, never drawn again, or never held."""
    if not reading.width(history, "command") or len(history.steps) < 2:
        return
    command = reading.typical(history, "command")
    if not np.isfinite(command).any():
        return
    command = np.where(np.abs(command) < state.LIMIT, command, 1.0)
    has_base = motion.base_of(history.store.origin.models.nominal) is not None
    # Only of a velocity is it known how small is too small.
    is_zero = (np.abs(command) <= (_ZERO if has_base else 0)).all(axis=2)
    jumps = np.abs(np.diff(command, axis=0)).max(axis=2) > 0.25 * np.abs(command).mean()
    setting = _setting_that_zeroes(history.store.origin.setup.settings)
    share, envs = float(is_zero.mean()), command.shape[1]
    if share > _MOSTLY and (setting or _is_beyond_chance(share, envs + int(jumps.sum()))):
        text = (
            f"The command is zero in {share:.0%} of the rows of {counted(envs, 'env')}, so the "
            "policy cannot learn to follow one. "
        )
        text += setting or "Check the ranges that it is drawn from, and that it is drawn at all."
        symptoms = "observation/dead/command", "reward/never_pays", "command/never_redrawn"
        yield _finding(history, "never_given", text, {"share": share, "envs": envs}, symptoms)
    elif has_base and len(command) > _MIN_ROWS and _is_noise(history, command):
        share = float(jumps.mean())
        text = (
            f"The command jumps to a new value in {share:.0%} of the steps, so no robot can follow "
            "it. Check the timer that draws it again, and that the timer is set back."
        )
        title = "Command never held"
        yield _finding(history, "never_held", text, {"share": share}, title=title)
    else:
        yield from _never_redrawn([history])


@check(of="run", title="Command never given", overlay="command", order=45)
def command_never_redrawn(run: LoggedRun) -> Iterator[Finding]:
    """Compares the commands of the envs that several of a run's clips have in common."""
    newest = readable(run.clips[-_COMPARED_CLIPS:])
    yield from _never_redrawn([each for each in newest if "command" in each.channels])


def _finding(
    history: BaseHistory,
    topic: str,
    text: str,
    values: dict[str, float],
    explains: Sequence[str] = (),
    title: str | None = None,
) -> Finding:
    store = history.store
    where = int(store.env_ids[store.typical[0]]), store.steps.start, "command", None
    return Finding("command", WARNING, text, *where, values, title, topic=topic, explains=explains)


def _is_beyond_chance(share: float, draws: int) -> bool:
    """Returns whether an ordinary task would seldom draw so many zeros, by Chernoff's bound."""
    shares = (share, _USUAL_STANDING), (1 - share, 1 - _USUAL_STANDING)
    divergence = sum(seen * math.log(seen / usual) for seen, usual in shares if seen)
    return draws * divergence > -math.log(_FALSE_ALARM_CHANCE)


def _is_noise(history: BaseHistory, command: np.ndarray) -> bool:
    """Returns whether, within episodes, a command is most often as unlike the last as any other."""
    goes_on = reading.typical(history, "done")[:-1, :, 0] == 0
    changes = np.abs(np.diff(command, axis=0)).sum(axis=2)[goes_on]
    return (
        len(changes) > _MIN_ROWS and np.median(changes) > 0.5 * command.std(axis=(0, 1)).sum() > 0
    )


def _setting_that_zeroes(settings: Settings) -> str:
    """Returns a sentence about the settings that keep the command at zero, or ""."""

    def largest(value: object) -> float:
        listed = value if isinstance(value, list | tuple) else [value]
        return max((abs(x) if isinstance(x, int | float) else math.inf for x in listed), default=0)

    for key, value in settings.items():
        if key.endswith("rel_standing_envs") and _MOSTLY < largest(value) <= 1:
            return f"Lower {key}, which is {value}."
    in_use = [key for key in settings if "reward" not in key and "curriculum" not in key]
    ranges = [key for key in in_use if key.endswith(commands.RANGE_KEYS)]
    if ranges and all(largest(settings[key]) <= _ZERO for key in ranges):
        return f"Widen the range in {joined(ranges)}."
    return ""


def _never_redrawn(histories: Sequence[BaseHistory]) -> Iterator[Finding]:
    """Yields a finding if each env of a trainer keeps its own command through long episodes.

    An evaluation may well give each env one command for good. Playground's timers start again with
    each episode, so a robot that soon falls keeps its command too.
    """
    if not histories or TRAIN_STEP not in histories[-1].store.origin.tags:
        return
    kept: dict[int, bytes] = {}
    episodes: dict[int, set[int]] = {}
    longest: dict[int, int] = {}
    for history in histories:
        command, ages = history.read("command"), history.read("episode_step")
        if (command != command[0]).any():
            return
        starts = np.asarray(history.steps)[:, None] - ages
        for column, env in enumerate(history.env_ids):
            if kept.setdefault(env, own := command[0, column].tobytes()) != own:
                return
            episodes.setdefault(env, set()).update(np.unique(starts[:, column]).tolist())
            longest[env] = max(longest.get(env, 0), int(ages[:, column].max()))
    dt = histories[-1].dt
    stuck = [env for env in kept if len(episodes[env]) > 1 and longest[env] * dt > _LONG_SECONDS]
    # One command for all envs is a task with a fixed command.
    if len({kept[env] for env in stuck}) >= _MIN_STUCK_ENVS:
        seconds = max(longest[env] for env in stuck) * dt
        text = (
            f"The command is never drawn again: {counted(len(stuck), 'env')} each keep theirs "
            f"through resets, and through episodes of up to {seconds:.3g} s. So the policy never "
            "learns to start, stop or change direction. Check the timer that draws it."
        )
        values = {"envs": len(stuck), "seconds": seconds}
        yield _finding(histories[-1], "never_redrawn", text, values, title="Command never redrawn")


@check(plot="command", overlay="command", order=70, clips="some", may_be_outgrown=True)
def command_not_obeyed(history: BaseHistory) -> Iterator[Finding]:
    """Yields what a policy that has learnt something does instead of following its command."""
    if "command" not in history.channels or (windows := policy.skilled_windows(history)) is None:
        return
    if commands.is_velocity(history, windows):
        yield from _not_followed(history, windows)
        yield from _not_at_rest(history, windows)


def _not_followed(history: BaseHistory, windows: motion.Windows) -> Iterator[Finding]:
    tracked = motion.tracking(windows)
    best = min(max((each.gain for each in tracked.values()), default=0), 1)
    creeps = "forward" in tracked and best < _CREEPS
    topics: dict[str, list[str]] = {}
    for name, each in tracked.items():
        if each.gain + each.gain_margin < _SHORT:
            least = _CREEPS if creeps else max(_IGNORED, _IGNORED_OF_BEST[name] * best)
            is_ignored = each.gain < least and each.gain + each.gain_margin < least + _IGNORED
            topic = "reverses" if each.gain < _REVERSED else "ignores" if is_ignored else "too_slow"
            topics.setdefault(topic, []).append(name)
    is_asked = windows.is_asked.any(axis=1)
    speed, asked = (np.nan_to_num(x[is_asked]) for x in (windows.velocity, windows.command))
    ignores_all = len(topics.get("ignores", ())) == len(tracked) > 0
    if ignores_all and np.abs(speed).mean() < _STILL * np.abs(asked).mean():
        topics = {"stands_still": topics["ignores"]}
    if len(topics) > 1:
        topics.pop("too_slow", None)

    for topic, names in topics.items():
        title, claim, advice = _WORDS[topic]
        speeds = [
            f"{tracked[name].reached:z.2f} of {tracked[name].asked:.2f} {_UNITS[name]} for {name} "
            f"(a gain of {tracked[name].gain:z.2f})"
            for name in names
        ]
        values = {
            f"{name}_{key}": getattr(tracked[name], key)
            for name in names
            for key in ("gain", "rmse", "asked", "reached")
        }
        axis = motion.AXES.index(names[0])
        window = int(np.nanargmax(np.abs(windows.command[:, axis])))
        yield Finding(
            "command",
            NOTE if topic == "too_slow" else WARNING,
            f"The robot {claim}: it reaches {joined(speeds)}. {advice}",
            *windows.place(history, window),
            component=axis if history.channels["command"] else None,
            channel="command",
            values=values,
            title=title,
            topic=topic,
            explains=("command/at_rest",) if ignores_all else (),
            evidence=[_tracked(history, windows, window, axis)],
        )


def _tracked(
    history: BaseHistory, windows: motion.Windows, window: int, axis: int
) -> evidence.Lines:
    """Returns the speed that the robot reaches around one window, and the one that it is told."""
    column, name = windows.positions[window], motion.AXES[axis]
    env, step = windows.place(history, window)
    rows = evidence.rows_around(history, step - history.steps.start)
    values = {
        "reached": motion.velocities(history, windows.base, column, rows)[:, axis],
        "commanded": reading.floats(history, "command", np.array([column]))[rows, 0, axis],
    }
    title = f"The speed for {name}, in {_UNITS[name]}"
    return evidence.Lines(title, env, history.steps[rows], values)


def _not_at_rest(history: BaseHistory, windows: motion.Windows) -> Iterator[Finding]:
    is_zero = ~(np.abs(windows.command) > _ZERO).any(axis=1) & np.isfinite(windows.command[:, 0])
    if len(windows := windows.where(is_zero)) < _MIN_WINDOWS:
        return
    # Noise moves a robot to and fro. What one window shares with the next is going somewhere.
    shared = windows.velocity[1:] * windows.velocity[:-1]
    shared = np.column_stack([shared[:, :2].sum(axis=1), shared[:, 2]])
    speeds = np.sqrt(np.median(shared, axis=0).clip(min=0))
    speeds *= (shared > 0).mean(axis=0) > _MOSTLY
    # Nothing is asked of the turning if the command has no number for it.
    speeds[1] *= np.isfinite(windows.command[0, 2])
    drift = speeds / windows.base.slow[1:]
    gait = feet.gait(history, windows.at_most(12))
    own = gait.feet if gait else []
    steps = bool(own) and min(foot.clearance for foot in own) > _STEP_HEIGHT * windows.base.reach
    if drift.max() > _DRIFT:
        axis = int(drift.argmax())
        verb = ("walks" if steps else "drifts", "turns")[axis]
        text = f"At zero command, the robot {verb} at {speeds[axis]:.2f} {('m/s', 'rad/s')[axis]}."
        is_wrong = drift.max() > (_BIPED_DRIFT if len(own) in (1, 2) else _DRIFT)
    elif steps:
        height = 100 * float(np.median([foot.clearance for foot in own]))
        text = f"At zero command, the robot steps in place, and lifts its feet {height:.1f} cm."
        is_wrong = False
    else:
        return
    text += (
        " If it should stand, give some envs a zero command in training, and penalise motion in "
        "them. Check that the observed command has no offset."
    )
    values = {"speed": speeds[0], "turn": speeds[1]}
    shown = int(np.abs(windows.velocity / windows.base.slow).sum(axis=1).argmax())
    env, step = windows.place(history, shown)
    severity, title = WARNING if is_wrong else NOTE, "Moves at zero command"
    asked = np.isfinite(windows.command[shown])
    fastest = int((np.abs(windows.velocity[shown] / windows.base.slow) * asked).argmax())
    lines = [_tracked(history, windows, shown, fastest)]
    if gait and drift.max() <= _DRIFT:
        lines = [evidence.foot_heights(history, gait, own[0].window, own[0])]
        env, step = gait.windows.place(history, own[0].window)
    found = Finding("command", severity, text, env, step, values=values, title=title)
    yield dataclasses.replace(found, topic="at_rest", evidence=lines)

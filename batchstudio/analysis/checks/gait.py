"""Finds a foot that is spared or dragged, feet that skate, and walking on the knees."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.caching import once_per_history
from batchstudio.analysis.checks import command, evidence
from batchstudio.analysis.checks.registry import NOTE, WARNING, Finding, check, not_examined
from batchstudio.analysis.measures import commands, feet, policy
from batchstudio.analysis.wording import joined
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.derived import contact_name
from batchstudio.history.schema import channels

_MIN_WINDOWS = 3
# Noise shoves a standing robot about now and then. One that walks moves in more of the windows.
_WALKING_SHARE = 0.25
# These compare a foot with the one that touches most, or that is lifted most.
_SPARED, _DRAGGED = 0.25, 0.25
# The least clearance of a real step, as a share of the base's reach.
_STEP_HEIGHT = 0.035
# The share of a foot's way that it slides. A good gait has under 0.1.
_SLIDES = 0.25
# Slips in units of the base's natural speed. Exploration noise makes feet slip as they bounce,
# so where the ground has grip, they must also slide much of their way.
_SLIP, _SLIP_ON_ICE = 0.06, 0.045
_LOW_FRICTION = 0.3
_KNEELING = 0.25
# A robot that limps or slips neither keeps its course nor stays in its place.
_OFF_COURSE = *command.NOT_FOLLOWED, "command/at_rest"
_TITLES_AND_SYMPTOMS = {
    "spared": ("Foot not used", _OFF_COURSE),
    "dragged": ("Foot dragged", _OFF_COURSE),
    "low_friction": ("Skating", _OFF_COURSE),
    "skating": ("Skating", ()),
    "kneeling": ("Kneeling", ("gait/spared",)),
}


@check(overlay="contacts", order=69, clips="some")
def slippery_ground(history: BaseHistory) -> list[Finding]:
    """Returns skating that low friction causes, which no more training will mend."""
    return [each for each in _findings(history) if each.topic == "low_friction"]


@check(overlay="contacts", order=75, clips="some", may_be_outgrown=True)
def gait(history: BaseHistory) -> list[Finding]:
    """Returns what else is wrong with the gait of a policy that has learnt something."""
    return [each for each in _findings(history) if each.topic != "low_friction"]


@once_per_history
def _findings(history: BaseHistory) -> list[Finding]:
    return list(_examine(history))


def _examine(history: BaseHistory) -> Iterator[Finding]:
    if (windows := policy.skilled_windows(history)) is None:
        return
    has_command = commands.is_velocity(history, windows)
    is_moving = windows.is_moving
    walks = is_moving.sum() >= max(_MIN_WINDOWS, _WALKING_SHARE * len(windows))
    # On ice, a robot may try to walk and get nowhere.
    chosen = is_moving if walks else windows.is_asked.any(axis=1)
    if chosen.sum() < _MIN_WINDOWS:
        return
    measured = feet.gait(history, windows.where(chosen))
    if measured is None or not measured.feet:
        if has_command:
            reason = "no feet were found" if measured else "the rows are too far apart in time"
            yield not_examined(f"Gait was not examined: {reason}.")
        return
    found = list(_skating(history, measured, walks))
    if walks:
        found += [*_kneeling(history, measured), *_spared(history, measured)]
        found += [] if found else _dragged(history, measured)
    # A planar walker is paid for speed by any means, and a dancer does as its reference does.
    is_planar = skeleton.base_joint(history.store.origin.models.nominal) is None
    may_do_so = not has_command and (is_planar or channels.COMMAND_QPOS in history.channels)
    yield from (dataclasses.replace(each, severity=NOTE) if may_do_so else each for each in found)


def _finding(
    place: tuple[int, int], touching: str, topic: str, text: str, **values: float
) -> Finding:
    """Returns a finding whose plot is the contact force on the geom or the body `touching`."""
    title, symptoms = _TITLES_AND_SYMPTOMS[topic]
    found = Finding("gait", WARNING, text, *place, contact_name(touching), values=values)
    return dataclasses.replace(found, title=title, topic=topic, explains=symptoms)


def _of_foot(
    history: BaseHistory, gait: feet.Gait, foot: feet.Foot, topic: str, text: str, **values: float
) -> Finding:
    shows = evidence.foot_slips if "slip" in values else evidence.foot_heights
    found = _finding(gait.windows.place(history, foot.window), foot.name, topic, text, **values)
    return dataclasses.replace(found, evidence=[shows(history, gait, foot.window, foot)])


def _named(some: list[feet.Foot]) -> str:
    return f"the {'foot' if len(some) == 1 else 'feet'} {joined([foot.name for foot in some])}"


def _skating(history: BaseHistory, gait: feet.Gait, walks: bool) -> Iterator[Finding]:
    speed = gait.windows.base.natural_speed
    used = [foot for foot in gait.feet if foot.duty > 0]
    on_ice = [f for f in used if f.friction < _LOW_FRICTION and f.slip > _SLIP_ON_ICE * speed]
    sliding = [f for f in used if walks and f.sliding > _SLIDES and f.slip > _SLIP * speed]
    # Where the ground has grip, a few feet that slide are being dragged.
    if not (skating := on_ice or (sliding if 2 * len(sliding) > len(used) else [])):
        return
    slip, friction = np.median([(foot.slip, foot.friction) for foot in skating], axis=0)
    text = f"The robot skates on {_named(skating)}, with a slip of {slip:.2f} m/s in stance. "
    if on_ice:
        text += (
            f"The cause is a friction of only {friction:.2g} with the ground. Raise it, or the "
            "range that it is drawn from."
        )
    else:
        text += (
            f"The friction of {friction:.2g} is not the cause. Penalise the speed of a foot in "
            "contact, and reward its time in the air."
        )
    topic = "low_friction" if on_ice else "skating"
    yield _of_foot(history, gait, skating[0], topic, text, slip=slip, friction=friction)


def _spared(history: BaseHistory, gait: feet.Gait) -> Iterator[Finding]:
    most = max(foot.duty for foot in gait.feet)
    # Beside a foot that is dragged and never lifts, a running foot touches seldom too.
    spared = [foot for foot in gait.feet if foot.duty < _SPARED * min(most, 0.5)]
    if spared:
        duty = max(foot.duty for foot in spared)
        others = float(np.mean([foot.duty for foot in gait.feet if foot not in spared]))
        text = (
            f"The robot walks without {_named(spared)}, whose duty is {duty:.0%}, against "
            f"{others:.0%} for the rest. Check that leg's actuators and default "
            "pose, and that the reward does not pay for time in the air without limit."
        )
        yield _of_foot(history, gait, spared[0], "spared", text, duty=duty, others=others)


def _dragged(history: BaseHistory, gait: feet.Gait) -> Iterator[Finding]:
    highest = max(foot.clearance for foot in gait.feet)
    least = min(foot.sliding for foot in gait.feet)
    step = _STEP_HEIGHT * gait.windows.base.reach
    dragged = [
        foot
        for foot in gait.feet
        if foot.clearance < min(_DRAGGED * highest, step) < highest - step
        or foot.sliding > _SLIDES + 2 * least
    ]
    if dragged:
        worst = min(dragged, key=lambda foot: foot.clearance)
        which = "It" if len(dragged) == 1 else f"Of those, {worst.name}"
        text = (
            f"The robot drags {_named(dragged)}. {which} lifts {100 * worst.clearance:.1f} cm, "
            f"against {100 * highest:.1f} cm for the highest foot, and slides for "
            f"{worst.sliding:.0%} of its way. Check that leg's gains, limits and action scale, and "
            "reward each foot's clearance."
        )
        values = {"sliding": worst.sliding, "clearance": worst.clearance, "highest": highest}
        yield _of_foot(history, gait, worst, "dragged", text, **values)


def _kneeling(history: BaseHistory, gait: feet.Gait) -> Iterator[Finding]:
    if bodies := {name: each for name, each in gait.others.items() if each[0] > _KNEELING}:
        body = max(bodies, key=bodies.__getitem__)
        duty, window = bodies[body]
        text = (
            f"The robot walks on {joined(list(bodies))}, and not on its feet alone. That "
            f"contact lasts for {duty:.0%} of the time. Penalise those contacts or end the "
            "episode at them, and reward the base's height."
        )
        yield _finding(gait.windows.place(history, window), body, "kneeling", text, duty=duty)

"""Compares the clocks of a gait, which a policy reads as sines and cosines."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.checks.registry import Finding
from batchstudio.analysis.deployment import sentences
from batchstudio.analysis.deployment.fitting import UNCHECKED, Fit
from batchstudio.analysis.deployment.pair import mismatch
from batchstudio.analysis.wording import span

# Training may draw a period for each episode, and its few rows do not have the extremes.
_TOLERANCE, _OF_THE_RANGE = 0.03, 0.5
_SAME_PHASE = 0.3  # radians
# A timer that counts up is like a sine that turns by less than this in a step.
_SLOWEST = 0.01


class GaitClock(NamedTuple):
    """An input that is a sine on both sides.

    Attributes:
        trained: The radians by which it goes on in a step, in each of training's envs that has it.
        own: The same in the deployment.
    """

    fit: Fit
    trained: dict[int, float]
    own: float


def among(fits: Sequence[Fit], seen: np.ndarray) -> list[GaitClock]:
    """`seen` has training's inputs as `[steps, envs, numbers]`."""
    found = []
    for each in fits:
        if each.form == UNCHECKED and not each.law.quantity and (own := _turn(each.values)):
            turns = dict(enumerate(map(_turn, seen[..., each.law.index].T)))
            trained = {env: turn for env, turn in turns.items() if turn}
            if len(trained) >= len(turns) / 2:
                found.append(GaitClock(each, trained, own))
    return found


def findings(
    clocks: Sequence[GaitClock], seen: np.ndarray, trained_dt: float, dt: float
) -> Iterator[Finding]:
    """Yields a finding for another period, or else for other phases between the clocks."""
    where = sentences.places(each.fit.law.index for each in clocks) if clocks else ""
    for each in clocks:
        periods, own = 2 * np.pi * trained_dt / np.array([*each.trained.values()]), dt / each.own
        ends, own = [periods.min(), periods.max()], 2 * np.pi * own
        slack = _TOLERANCE * ends[1] + _OF_THE_RANGE * np.ptp(ends)
        if not ends[0] - slack <= own <= ends[1] + slack:
            text = (
                f"The gait's clock in {where} has a period of {span(*ends)} s in training, and of "
                f"{own:.3g} s in the deployment."
            )
            yield mismatch("clock", 0.6, text, training=ends, deployment=own)
            return
    for each in (each for each in clocks[1:] if np.isclose(each.own, clocks[0].own, 0.01)):
        first, second = clocks[0].fit.law.index, each.fit.law.index
        leads = [_lead(seen[:, e, first], seen[:, e, second], t) for e, t in each.trained.items()]
        own = _lead(clocks[0].fit.values, each.fit.values, each.own)
        if (np.abs(np.angle(np.array(leads) / own)) > _SAME_PHASE).all():
            degrees = [round(np.angle(lead, deg=True)) for lead in (leads[0], own)]
            text = (
                f"The gait's clocks in {where} have other phases. In training, obs[{second}] leads "
                f"obs[{first}] by {degrees[0]} degrees, and in the deployment by {degrees[1]}. "
                "Check the order of the sine and the cosine, and each leg's offset."
            )
            yield mismatch("clock", 0.6, text, training=degrees[0], deployment=degrees[1])
            return


def _turn(values: np.ndarray) -> float | None:
    """Returns the radians by which a sine goes on in a row, or None if it is no sine."""
    cosines = ((values[2:] + values[:-2]) / (2 * values[1:-1]))[np.abs(values[1:-1]) > 0.1]
    cosines = cosines[np.isfinite(cosines)]
    turns = np.arccos(cosines[np.abs(cosines) < np.cos(_SLOWEST)])
    if len(turns) < 5 or np.isclose(turns, np.median(turns), 2e-3).sum() < 0.6 * len(cosines):
        return None
    return float(np.median(turns))


def _lead(first: np.ndarray, second: np.ndarray, turn: float) -> complex:
    """Returns a number whose angle is that by which one sine is ahead of another."""
    a, b = ((y[2:] - y[:-2]) / (2 * np.sin(turn)) + 1j * y[1:-1] for y in (first, second))
    return complex(np.nanmedian((b / a).real), np.nanmedian((b / a).imag))

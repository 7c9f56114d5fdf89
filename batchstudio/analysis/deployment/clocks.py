"""Compares the clocks of a gait, which a policy reads as sines and cosines."""

from collections.abc import Iterator, Sequence

from batchstudio.analysis.checks.registry import Finding
from batchstudio.analysis.deployment import laws, sentences
from batchstudio.analysis.deployment.fitting import Fit
from batchstudio.analysis.deployment.pair import mismatch

# Training may draw a period for each episode, and its few rows do not have the extremes.
_TOLERANCE, _OF_THE_RANGE = 0.03, 0.5


def among(fits: Sequence[Fit]) -> dict[Fit, float]:
    """Returns the inputs that are clocks on both sides, with the deployment's turn in a step."""
    turns = {each: laws.turn_of(each.values) for each in fits if each.law.turns}
    return {each: turn for each, turn in turns.items() if turn}


def findings(clocks: dict[Fit, float], trained_dt: float, dt: float) -> Iterator[Finding]:
    wrong: dict[int, tuple[float, float, float]] = {}
    for each, turn in clocks.items():
        assert each.law.turns is not None
        longest, shortest = (trained_dt / end for end in each.law.turns)
        slack = _TOLERANCE * longest + _OF_THE_RANGE * (longest - shortest)
        if not shortest - slack <= dt / turn <= longest + slack:
            wrong[each.law.index] = shortest, longest, dt / turn
    if wrong:
        *ends, own = next(iter(wrong.values()))
        trained = " to ".join(dict.fromkeys(f"{end:.3g}" for end in ends))
        text = (
            f"The gait's clock in {sentences.places(wrong)} has a period of {trained} s in "
            f"training, and of {own:.3g} s in the deployment."
        )
        yield mismatch("clock", 0.6, text, training=ends, deployment=own, inputs=[*wrong])

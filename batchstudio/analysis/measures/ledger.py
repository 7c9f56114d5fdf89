"""The terms of a task's reward: their channels, their weights, and how they make up the total."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from batchstudio.analysis.caching import once_per_history
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import channels
from batchstudio.history.setup import Settings

GOAL = (
    r"succe\w+|solved|goals?|targets?|reach\w*|lift\w*|grasp\w*|pick\w*|place[ds]?|insert\w*|"
    r"precise|fine|sparse|complet\w+|finish\w*|arriv\w+|scored?|win|won|bounds|catch|caught|opened"
)
"""The words in the name of something that a policy has to achieve."""

FALL = r"fall\w*|fell|death|dead|died|crash\w*|fail\w*|trip\w*|toppled?|tilt\w*|illegal|bad"
"""The words in the name of a way to fail."""

_OF_REWARD = {"reward", "rewards", "rew", "weight", "weights", "w", "scales", "coef", "coefs"}
_FILLERS = {"scale", "coeff", "coefficient", "config", "cfg", "term", "terms", *_OF_REWARD}
_OF_OTHERS = {"noise", "obs", "observation", "observations", "agent", "curriculum"}
# The terms make up the reward if they miss it by less than this share in most rows.
_MAX_MISFIT, _MIN_FITTED_ROWS = 0.02, 6
# Squares of larger numbers would overflow.
_LARGEST = 1e100


@dataclasses.dataclass(frozen=True)
class Term:
    """One term of the reward.

    Attributes:
        name: Its name, without the start of its channel's.
        channel: The channel, and the run's curve, that has its values.
        weight: Its weight, if the settings have one.
        setting: The key of that weight.
        function: The name of the function that computes it, if the settings have one.
    """

    name: str
    channel: str
    weight: float | None = None
    setting: str = ""
    function: str = ""

    def is_named(self, pattern: str) -> bool:
        return has_word(self.name, pattern) or has_word(self.function, pattern)


@dataclasses.dataclass(frozen=True, eq=False)
class Ledger:
    """What each env was paid and charged. Arrays are `[steps, envs]`, and 0 where not finite.

    Attributes:
        reward: The total, or None if it is not recorded.
        values: Each term's values. They are weighted, also if they were recorded without weights.
        factor: The reward over the sum of the terms, such as the length of a step. It is None if
            the reward is no such sum, as when it is their product.
        are_weighted: Whether the values are known to have the sign with which they count.
        is_known: The rows in which a reward was computed, and all its numbers are finite.
    """

    reward: np.ndarray | None
    values: Mapping[Term, np.ndarray]
    factor: float | None
    are_weighted: bool
    is_known: np.ndarray


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def has_word(name: str, pattern: str) -> bool:
    """Returns whether a pattern matches whole words of a name, which are joined by `_` for it."""
    return bool(re.search(rf"(?:^|_)(?:{pattern})(?:_|$)", "_".join(words_of(name))))


def terms_among(names: Iterable[str], settings: Settings) -> list[Term]:
    """Returns the terms among some scalar channels or curves.

    Playground's arms record theirs as plain metrics, which only their weights mark as terms.
    """
    keys = {
        key: words
        for key, value in settings.items()
        if type(value) in (int, float)
        and re.search(r"(?i)rew|weight|scales|coef|(^|[._])w[._]", key)
        and _OF_OTHERS.isdisjoint(words := words_of(key))
    }
    marked, plain = [], []
    for channel in names:
        if channel.startswith(channels.REWARD_TERMS):
            marked.append(_term(channel, channels.REWARD_TERMS, keys, settings))
        elif channel.startswith("metrics/"):
            plain.append(_term(channel, "metrics/", keys, settings))
    return marked or [term for term in plain if "rew" in term.setting.lower()]


@once_per_history
def ledger_of(history: BaseHistory) -> Ledger:
    scalars = [name for name, shape in history.channels.items() if not shape]
    terms = terms_among(scalars, history.setup.settings)
    names = [term.channel for term in terms] + ["reward"] * ("reward" in scalars)
    # A simulation's row 0 has no reward.
    is_known = history.read("episode_step") > 0
    table = np.array([history.read(name) for name in names], float).reshape(-1, *is_known.shape)
    is_known &= (np.abs(table) < _LARGEST).all(axis=0)
    table[:, ~is_known] = 0
    values, reward = table[: len(terms)], table[-1] if "reward" in scalars else None
    if lack_weights(terms, values, reward):
        values = values * weights_of(terms)[:, None, None]
    misfit, factor = _fit(values, reward)
    factor = factor if misfit < _MAX_MISFIT else None
    are_weighted = factor is not None or any(
        (term.weight or 0) < 0 and (own < 0).any() for term, own in zip(terms, values, strict=True)
    )
    return Ledger(reward, dict(zip(terms, values, strict=True)), factor, are_weighted, is_known)


def weights_of(terms: Sequence[Term]) -> np.ndarray:
    return np.array([1.0 if term.weight is None else term.weight for term in terms])


def lack_weights(terms: Sequence[Term], values: np.ndarray, reward: np.ndarray | None) -> bool:
    """Returns whether some `[terms, ...]` values make up the reward only with their weights."""
    with np.errstate(all="ignore"):
        misfit, _ = _fit((values.T * weights_of(terms)).T, reward)
        return misfit < min(_fit(values, reward)[0] / 2, 4 * _MAX_MISFIT)


def _term(channel: str, prefix: str, keys: Mapping[str, list[str]], settings: Settings) -> Term:
    name = channel.removeprefix(prefix)
    own = words_of(name)
    found = [key for key, words in keys.items() if own and own[0] in words and _weighs(key, own)]
    key = min(found, key=lambda key: ("rew" not in key.lower(), len(key)), default=None)
    weight = None if key is None else settings[key]
    if key is None or not isinstance(weight, int | float) or not abs(weight) < _LARGEST:
        return Term(name, channel)
    function = settings.get(key.rpartition(".")[0] + ".func")
    function = function.rpartition(".")[2] if isinstance(function, str) else ""
    return Term(name, channel, float(weight), key, function)


def _weighs(key: str, name: list[str]) -> bool:
    """Returns whether a key is like `rewards.NAME.weight`, `scales.NAME` or `env.NAME_weight`."""
    parts = key.split(".")
    for first in range(len(parts)):
        words = words_of("_".join(parts[first:]))
        for at in range(len(words)):
            others = {*words[:at], *words[at + len(name) :]}
            if words[at : at + len(name)] == name and others <= _FILLERS and others & _OF_REWARD:
                return True
    return False


def _fit(values: np.ndarray, reward: np.ndarray | None) -> tuple[float, float]:
    """Returns by what share the sum of some terms misses the reward, and with which factor."""
    total = values.sum(axis=0)
    # A reward of 0 may have been clipped.
    if reward is None or (is_fitted := (reward != 0) & (total != 0)).sum() < _MIN_FITTED_ROWS:
        return np.inf, 0.0
    with np.errstate(all="ignore"):
        ratios = reward[is_fitted] / total[is_fitted]
        factor = float(np.median(ratios))
        misfit = float(np.quantile(np.abs(ratios / factor - 1), 0.75))
    return misfit if factor > 0 and misfit >= 0 else np.inf, factor

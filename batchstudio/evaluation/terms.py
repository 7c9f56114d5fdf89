"""Divides what a policy observes into terms, which can be delayed, made noisy or frozen."""

import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.history import History
from batchstudio.analysis.meaning import observations, quantities
from batchstudio.analysis.measures import reading
from batchstudio.evaluation.driver import Driver, Trial

# A flat observation of up to this size that has no names is taken one number at a time.
_MAX_SINGLES = 8
_NOT_SENSED = r"action|last_act|command|cmd|phase|clock"


class InputTerm(NamedTuple):
    """Some numbers of an observation that belong together.

    Attributes:
        is_sensed: Whether sensors give them. A robot knows its command and its last action exactly.
        mean: Each number's mean under the task's own conditions.
        spread: Its standard deviation there.
    """

    name: str
    channel: str
    indices: np.ndarray
    is_sensed: bool
    mean: np.ndarray
    spread: np.ndarray

    def freeze(self, trial: Trial, envs: np.ndarray) -> None:
        trial.obs[self.channel].frozen[np.ix_(envs, self.indices)] = self.mean


def terms_of(driver: Driver, history: History) -> list[InputTerm]:
    """Returns the policy's terms, or none if it reads nothing. A critic's are left out."""
    if not (read := driver.read_by_policy()):
        return []
    offered = {*read, *observations.policy_channels(history.store)} & history.channels.keys()
    channels = [name for name in driver.obs_sizes if name in offered]
    found: list[InputTerm] = []
    for channel in channels:
        values = reading.floats(history, channel)
        mean, spread = (np.nan_to_num(f(values, axis=(0, 1))) for f in (np.nanmean, np.nanstd))
        for name, indices in _parts(history, channel, channels).items():
            is_input = name.startswith(quantities.INPUTS) or re.search(_NOT_SENSED, name.lower())
            if any(each.name == name for each in found):
                name = f"{channel}[{name}]"
            found.append(
                InputTerm(name, channel, indices, not is_input, mean[indices], spread[indices])
            )
    return found


def _parts(history: History, channel: str, channels: Collection[str]) -> dict[str, np.ndarray]:
    """Returns the indices of each term in a channel, by the term's name."""
    shape, leaf = history.channels[channel], channel.removeprefix("obs/")
    size = reading.width(history, channel)
    if not observations.is_group(channel) and len(channels) > 1:
        return {leaf: np.arange(size)}
    names = history.store.origin.component_names(channel, shape)
    parts: dict[str, list[int]] = {}
    for name, members in itertools.groupby(range(size), lambda at: _term_name(names[at])):
        indices = list(members)
        if name:
            parts.setdefault(name, []).extend(indices)
        elif size <= _MAX_SINGLES or len(indices) == 1:
            parts |= {f"{channel}[{index}]": [index] for index in indices}
        else:
            parts[f"{channel}[{indices[0]}:{indices[-1] + 1}]"] = indices
    return {name: np.array(indices) for name, indices in parts.items()}


def _term_name(component: str) -> str:
    """The older copies of a quantity in a stack of frames are of one term with the newest."""
    return "" if component.isdecimal() else re.sub(r"_lag\d+$", "", component.partition(".")[0])

"""Tells from a history's actions whether its policy has learnt something."""

import numpy as np

from batchstudio.analysis.caching import once_per_history
from batchstudio.analysis.measures import boundaries, motion, reading
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.origin import TRAIN_STEP

# An untrained network's actions are its exploration noise, whose lag-1 autocorrelation is near 0.
# A trained one's are mostly noise too in the joints that it hardly uses, so the top quarter counts.
_MIN_CORRELATION = 0.2
_STANDARD_ERRORS = 4
_MIN_PAIRS = 16
# How much the actions' means differ from each other, over the noise, if they hold a learnt pose.
_MIN_POSE = 0.6
# Trainers begin with a standard deviation of 0.5 to 1, and take some thousand steps to lower it.
_NARROW_SPREAD = 0.35
_MIN_TRAINED_STEPS = 2000
# A robot follows its command if it has this gain over so many windows.
_MIN_GAIN, _MIN_WINDOWS = 0.2, 12


def has_learnt(history: BaseHistory) -> bool:
    """Returns whether the actions are those of a policy with some skill, trained or scripted.

    It is False for noise, for actions that never change, and where the rows cannot tell.
    """
    return _verdict(history) is True


def is_untrained(history: BaseHistory) -> bool:
    """Returns whether the actions are noise, as an untrained network's are.

    It is False for actions that never change, and where the rows cannot tell.
    """
    return _verdict(history) is False


def skilled_windows(history: BaseHistory) -> motion.Windows | None:
    """Returns the steady windows of a robot whose policy has learnt something, or else None."""
    windows = motion.steady_windows(history)
    if windows is None or has_learnt(history):
        return windows
    # Much noise can hide the skill in the actions, but noise alone follows no command.
    gains = [each.gain - each.gain_margin for each in motion.tracking(windows).values()]
    return windows if len(windows) >= _MIN_WINDOWS and max(gains, default=0) > _MIN_GAIN else None


@once_per_history
def _verdict(history: BaseHistory) -> bool | None:
    store = history.store
    channel = "action" if "action" in store.layout.fields else "ctrl"
    if len(store.steps) < 2 or not reading.width(history, channel):
        return None
    actions, ctrl = reading.typical(history, channel), reading.typical(history, "ctrl")
    is_usable = np.abs(actions).max(axis=2) < 1e30
    actions[~is_usable] = 0
    is_pair = is_usable[1:] & is_usable[:-1] & ~boundaries.of(history).done[:-1, store.typical]
    # A loop may hold one action for several rows. Discrete actions also repeat by chance.
    if len(np.unique(actions[is_usable][:, 0])) > _MIN_PAIRS:
        is_pair &= (actions[1:] != actions[:-1]).any(axis=2)
    if is_pair.sum() < _MIN_PAIRS or not (actions[1:] != actions[:-1])[is_pair].any():
        return None

    # Each env has one vote, so that one whose actions have run away does not decide.
    has_pairs = is_pair.any(axis=0)
    actions, weights = actions[:, has_pairs], is_pair[:, has_pairs, None]
    counts = weights.sum(axis=0)
    centre = np.median((actions[1:] * weights).sum(axis=0) / counts, axis=0)
    before, after = (actions[:-1] - centre) * weights, (actions[1:] - centre) * weights
    power = (before**2 + after**2).sum(axis=0) / 2
    correlations = np.median((before * after).sum(axis=0) / np.maximum(power, 1e-30), axis=0)
    spreads = np.sqrt(np.median(power / counts, axis=0))
    if not (varies := spreads > 1e-6).any():
        return None
    chance = _STANDARD_ERRORS / np.sqrt(is_pair.sum())
    highest = np.sort(np.abs(correlations[varies]))[int(0.75 * varies.sum()) :]
    if highest.mean() > max(_MIN_CORRELATION, chance):
        return True

    # A policy that has learnt to stand has a steady mean with noise on top. Where the actions are
    # the joints' targets themselves, that mean is only the default pose.
    spread = spreads[varies].mean()
    is_target = ctrl.shape[2:] == centre.shape and np.allclose(ctrl[-1, has_pairs], actions[-1])
    has_pose = not is_target and centre.std() > max(_MIN_POSE, chance) * spread
    has_trained = bool(store.origin.tags.get(TRAIN_STEP)) and store.steps[0] > _MIN_TRAINED_STEPS
    return bool(has_pose or (has_trained and spread < _NARROW_SPREAD))

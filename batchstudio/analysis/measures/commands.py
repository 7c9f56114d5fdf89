"""Tells whether a `command` channel is a velocity in the base's frame, and not a goal or a pose."""

import numpy as np

from batchstudio.analysis.measures import motion
from batchstudio.history.base_history import BaseHistory

# The last parts of the keys under which trainers keep the ranges of a velocity command.
RANGE_KEYS = "lin_vel_x", "lin_vel_y", "ang_vel_z", "ang_vel_yaw", "command_config.a"
# No robot is asked for more than this many times its natural speed.
_FASTEST = 4
_FOLLOWED = 0.3


def is_velocity(history: BaseHistory, windows: motion.Windows) -> bool:
    """Returns whether the command's first numbers are `motion.AXES`.

    Unless the settings say so, they are if they look the part, and if each that the base does not
    follow as a velocity is not followed as anything else either.
    """
    if "command" not in history.channels:
        return False
    size = int(np.prod(history.channels["command"]))
    settings = history.store.origin.setup.settings
    if size == len(motion.AXES) and any(key.endswith(RANGE_KEYS) for key in settings):
        return True
    count = min(size, len(motion.AXES))
    windows = windows.where(np.isfinite(windows.command[:, :count]).all(axis=1))
    command = windows.command[:, :count]
    if not command.size or np.abs(command[:, :2]).max() > _FASTEST * windows.base.natural_speed:
        return False
    gains = {motion.AXES.index(name): each.gain for name, each in motion.tracking(windows).items()}
    unfollowed = [axis for axis, gain in gains.items() if gain < _FOLLOWED]
    if gains and len(unfollowed) == len(gains):
        # A robot is sent to the left as to the right, whereas a height or a goal has one sign.
        sideways = command[:, 1:]
        is_one_sided = (np.abs(sideways).min(axis=0) > 0) & (np.ptp(np.sign(sideways), axis=0) == 0)
        if size > count or is_one_sided.any():
            return False
    return not unfollowed or not (
        _is_in_another_frame(windows) or any(_is_something_else(windows, i) for i in unfollowed)
    )


def _is_in_another_frame(windows: motion.Windows) -> bool:
    """Returns whether the command is followed in the world's frame, or with y as forward."""
    command = np.nan_to_num(windows.command[:, :2])
    in_world = np.diff(windows.poses[..., :2], axis=1)[:, 0] / windows.seconds
    own = windows.velocity[:, :2]
    turned = own[:, ::-1] * [1, -1]
    misses = [np.linalg.norm(each - command) for each in (in_world, turned, -turned)]
    return bool(min(misses) < 0.5 * min(np.linalg.norm(command), np.linalg.norm(own - command)))


def _is_something_else(windows: motion.Windows, axis: int) -> bool:
    """Returns whether a number of the command is a place, a height, an angle or another speed."""
    command, (first, last) = windows.command[:, axis], windows.poses.swapaxes(0, 1)
    gaps = command - np.array([first, last])[..., (0, 1, 5)[axis]]
    # The speed towards a goal goes with what is left of the way, and not with the goal itself.
    speed = windows.velocity[:, axis]
    of_command, of_gap = (
        np.linalg.norm(speed - each * (each @ speed) / (each @ each + 1e-12))
        for each in (command, gaps.mean(axis=0))
    )
    if of_command < min(0.95 * of_gap, 0.4 * np.linalg.norm(speed)):
        return False
    others = [*last.T, (last - first)[:, 2] / windows.seconds]
    if np.isnan(windows.command[:, 2]).all():
        others.append(windows.velocity[:, 2])
    if any((command - each).std() < 0.5 * command.std() for each in others):
        return True
    # It may be a goal or a heading that the robot is still on its way to. But goals do not all lie
    # along the world's x, as commands to walk straight ahead seem to.
    if axis == 0 and not np.nan_to_num(windows.command[:, 1]).any():
        return False
    before, after = np.abs(gaps if axis < 2 else (gaps + np.pi) % (2 * np.pi) - np.pi)
    step = 0.25 * windows.base.slow[axis] * windows.seconds
    is_closing = (after < before - step) | (after < 0.3 * np.abs(command))
    return bool(is_closing[windows.is_asked[:, axis]].mean() > 0.8)

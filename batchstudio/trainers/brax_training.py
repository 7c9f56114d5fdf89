"""Follows a call of Brax's `train`: its arguments, its progress and its learner's statistics.

Brax tells an env none of these. They are among the local variables of `train`, which is on the
stack whenever it wraps, resets or traces an env. Every use of their names is in this file.
"""

import functools
import inspect
import pathlib
import traceback
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np

from batchstudio.probe.jax_tapes import Tapes

_TRAINER_MODULES = "brax.training.agents."
# These say where a run's results go. They often have its time in them, and change no training.
_NO_SETTINGS = ("save_checkpoint_path", "checkpoint_logdir", "progress_fn", "policy_params_fn")
# The curves of PPO's and SAC's metrics.
_CURVES = {
    "kl_mean": "kl",
    "policy_dist_mean_std": "action_std",
    "v_loss": "value_loss",
    "critic_loss": "value_loss",
    "policy_loss": "policy_loss",
    "actor_loss": "policy_loss",
    "entropy_loss": "entropy_loss",
    "total_loss": "total_loss",
    "alpha_loss": "alpha_loss",
    "alpha": "alpha",
    "learning_rate": "learning_rate",
}


def train_frame() -> FrameType | None:
    """Returns the frame of the `train` that has led to this call, if any."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_TRAINER_MODULES) and frame.f_code.co_name == "train":
            return frame
    return None


class TrainCall:
    """One call of `train`. Make it while that traces its first reset."""

    def __init__(self, tapes: Tapes, frame: FrameType, obs_channels: Sequence[str]) -> None:
        self._recorder = tapes.recorder
        self._obs_channels = obs_channels
        self._follows_epochs = self._has_logged = False
        variables, code = _variables(frame), frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        arguments = {name: variables[name] for name in names if name not in _NO_SETTINGS}
        self._entropy_cost, self._rate = map(arguments.get, ("entropy_cost", "learning_rate"))
        _follow_progress(tapes, variables)
        self._recorder.tag(settings={"agent": arguments})

    def look_again(self) -> None:
        """Takes in what `train` has made since: the networks, and the program of an epoch."""
        if self._has_logged or (frame := train_frame()) is None:
            return
        with self._recorder.faults.contained("follow Brax's learner"):
            variables = _variables(frame)
            timed_epoch = variables.get("training_epoch_with_timing")
            if timed_epoch and not self._follows_epochs:
                self._follows_epochs = True
                self._follow_epochs(timed_epoch)
                if networks := variables.get("ppo_network") or variables.get("sac_network"):
                    self._recorder.tag(policy_obs=self._read_by(networks.policy_network))
            # With `wrap_env=False`, the first epoch may have begun before it could be followed.
            if metrics := variables.get("training_metrics"):
                self._log({name.removeprefix("training/"): v for name, v in metrics.items()})

    def _follow_epochs(self, timed_epoch: Any) -> None:
        """Logs each epoch's metrics. `progress_fn` gets only some, and `wrap` cannot replace it."""
        cell = timed_epoch.__closure__[timed_epoch.__code__.co_freevars.index("training_epoch")]
        epoch = cell.cell_contents

        @functools.wraps(epoch, updated=())
        def epoch_and_log(*arguments: object) -> object:
            result = epoch(*arguments)
            with self._recorder.faults.contained("keep the curves of Brax's learner"):
                self._log(next(each for each in result if isinstance(each, dict)))
            return result

        cell.cell_contents = epoch_and_log

    def _log(self, metrics: Mapping[str, Any]) -> None:
        """This waits for the epoch, as Brax does next."""
        self._has_logged = True
        values = {
            curve: np.mean([shard.data for shard in metrics[name].addressable_shards])
            for name, curve in _CURVES.items()
            if name in metrics
        }
        if self._entropy_cost and "entropy_loss" in values:
            values["entropy"] = -values.pop("entropy_loss") / self._entropy_cost
        if isinstance(self._rate, float):
            values.setdefault("learning_rate", np.float64(self._rate))
        self._recorder.log_learner(**values)

    def _read_by(self, policy: Any) -> Sequence[str]:
        """Returns the channels that a policy reads, or none if it is not one of Brax's networks."""
        if len(self._obs_channels) == 1:
            return self._obs_channels
        # The factory may be any function, so its `policy_obs_key` is looked up in what it has made.
        known = inspect.getclosurevars(policy.apply).nonlocals
        key, sees = known.get("obs_key", known.get("state_obs_key")), "state_obs_key" in known
        return [
            name
            for name in self._obs_channels
            if name == f"obs/{key}" or (sees and name.startswith("obs/pixels/"))
        ]


def _follow_progress(tapes: Tapes, variables: Mapping[str, Any]) -> None:
    """Has clips tagged with Brax's own count of steps, and with its newest checkpoint."""
    steps_per_row = int(variables["num_envs"]) * int(variables["action_repeat"])
    # Only PPO resets its envs during training. It does so after each epoch, with a new tape.
    steps_per_update = int(variables.get("env_step_per_training_step", 0))
    updates = int(variables.get("num_training_steps_per_epoch", 0))
    epoch_rows = updates * steps_per_update // steps_per_row
    earlier_tapes = tapes.count

    def train_step(step: int) -> int:
        rows_before = (tapes.count - 1 - earlier_tapes) * epoch_rows
        return max(rows_before + step - tapes.newest_start + 1, 0) * steps_per_row

    tapes.recorder.follow(train_step, period=epoch_rows)
    if given := variables.get("save_checkpoint_path") or variables.get("checkpoint_logdir"):
        folder = pathlib.Path(given).absolute()
        # Brax writes this file last.
        pattern = "[0-9]*/*_network_config.json"
        tapes.recorder.follow(checkpoints=lambda: (each.parent for each in folder.glob(pattern)))


def _variables(frame: FrameType) -> dict[str, Any]:
    shown = frame.f_locals
    variables = dict(shown)
    # Before Python 3.13 the frame keeps this copy, which would keep an old state on the device.
    if isinstance(shown, dict):
        shown.clear()
    return variables

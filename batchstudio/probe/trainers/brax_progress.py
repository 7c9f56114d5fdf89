"""Tags a probe's clips with Brax's own count of steps, and with its newest checkpoint.

Brax tells an env neither. Both follow from the local variables of its `train`, which is on the
stack while the training envs are first reset.
"""

import pathlib
import traceback
from typing import Any

from batchstudio.probe.jax_tapes import Tapes

TRAINER_MODULES = "brax.training.agents."


def follow(tapes: Tapes) -> None:
    """Call it once for each call of `train`, while that traces its first reset."""
    with tapes.recorder.faults.contained("follow Brax's count of steps"):
        for frame, _ in traceback.walk_stack(None):
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(TRAINER_MODULES) and frame.f_code.co_name == "train":
                _follow(tapes, frame.f_locals)


def _follow(tapes: Tapes, variables: dict[str, Any]) -> None:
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

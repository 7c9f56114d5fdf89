"""Tags a probe's clips with Brax's own count of steps, and with its newest checkpoint.

Brax tells an env neither. Both follow from the local variables of its `train`, which is on the
stack while the training envs are first reset.
"""

import pathlib
import traceback
from typing import Any

from batchstudio.probe.jax_tapes import TapeSession
from batchstudio.probe.recorder import Recorder

TRAINER_MODULES = "brax.training.agents."


def follow(recorder: Recorder) -> None:
    """Call it once for each call of `train`, while that traces its first reset."""
    with recorder.faults.contained("follow Brax's count of steps"):
        for frame, _ in traceback.walk_stack(None):
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(TRAINER_MODULES) and frame.f_code.co_name == "train":
                _follow(recorder, frame.f_locals)


def _follow(recorder: Recorder, variables: dict[str, Any]) -> None:
    steps_per_row = int(variables["num_envs"]) * int(variables["action_repeat"])
    # Only PPO resets its envs during training. It does so after each epoch, with a new tape.
    steps_per_update = int(variables.get("env_step_per_training_step", 0))
    updates = int(variables.get("num_training_steps_per_epoch", 0))
    epoch_rows = updates * steps_per_update // steps_per_row
    if epoch_rows and recorder.log is not None:
        recorder.log.periods.append(epoch_rows)
    earlier_tapes = recorder.session.num_tapes if isinstance(recorder.session, TapeSession) else 0

    def train_step(step: int) -> int:
        session = recorder.session
        assert isinstance(session, TapeSession)
        rows_before = (session.num_tapes - 1 - earlier_tapes) * epoch_rows
        return max(rows_before + step - session.tape_start + 1, 0) * steps_per_row

    recorder.tagger.train_step = train_step
    if given := variables.get("save_checkpoint_path") or variables.get("checkpoint_logdir"):
        folder = pathlib.Path(given).absolute()
        # Brax writes this file last.
        recorder.tagger.checkpoints = lambda: (
            each.parent for each in folder.glob("[0-9]*/*_network_config.json")
        )

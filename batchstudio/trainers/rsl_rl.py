"""Tags a probe's clips with RSL-RL's iteration, and with its newest checkpoint.

An env does not know its runner, but the runner's `learn` is on the stack while it steps the env.
"""

import pathlib
import traceback
from typing import Any

from batchstudio.probe.recorder import Recorder

# A script may take some steps by itself before it begins to train.
_MAX_SEARCHES = 1000


class RunnerFinder:
    """Looks for the runner in each step, until it has found it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._searches_left = _MAX_SEARCHES

    def before_step(self) -> None:
        if not self._searches_left:
            return
        self._searches_left -= 1
        with self._recorder.faults.contained("follow RSL-RL's count of iterations"):
            for frame, _ in traceback.walk_stack(None):
                runner = frame.f_locals.get("self") if frame.f_code.co_name == "learn" else None
                if hasattr(runner, "current_learning_iteration"):
                    self._searches_left = 0
                    self._follow(runner)

    def _follow(self, runner: Any) -> None:
        first_step = self._recorder.next_step
        first_iteration = int(runner.current_learning_iteration)
        length = int(runner.cfg["num_steps_per_env"])
        self._recorder.follow(lambda step: first_iteration + max(step - first_step, 0) // length)
        # Older versions have no logger.
        if given := getattr(runner, "logger", runner).log_dir:
            folder = pathlib.Path(given).absolute()
            self._recorder.follow(checkpoints=lambda: folder.glob("model_*.pt"))

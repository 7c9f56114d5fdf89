"""Does an `evaluate` or a `branch` inside the process of the user's training command.

`cli/in_trainer.py` starts that command. Here, its adapter takes over where it would learn.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import sys
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from batchstudio import errors
from batchstudio.probe.recorder import Recorder
from batchstudio.trainers import adapter as adapters
from batchstudio.trainers.launch import ERROR_REPORT, RESULT_REPORT, Launch

if TYPE_CHECKING:
    from batchstudio.api.probe import Probe
    from batchstudio.evaluation.driver import Driver

_EXIT_REFUSED, _EXIT_INTERRUPTED = 2, 130


def prepare(module: ModuleType, launch: Launch, watch: "Callable[..., Probe]") -> None:
    """Has a trainer's module, which has just been imported, do the job of a launch."""
    job = _JobOfLaunch(launch, watch)
    with job.ending_on_error():
        adapters.load(module.__name__).take_over(module, job)


class _JobOfLaunch:
    """The `Job` that the command line has described."""

    def __init__(self, launch: Launch, watch: "Callable[..., Probe]") -> None:
        assert launch.job is not None
        self._launch, self._given, self._watch = launch, launch.job, watch
        self._probes = contextlib.ExitStack()
        self.seed: int = launch.job["seed"]

    def num_envs(self, default: int) -> int:
        return self._given["num_envs"] or default

    def record(self, env: object, seconds: float) -> Recorder:
        return self._probes.enter_context(self._watch(env, self._launch.name, seconds)).recorder

    def run(self, make_driver: "Callable[[], Driver]") -> NoReturn:
        with self.ending_on_error():
            driver, given = make_driver(), self._given
            checkpoints = []
            if given["checkpoint"]:
                checkpoints = driver.checkpoints(pathlib.Path(given["checkpoint"]))
            do = _evaluate if self._launch.name == "evaluate" else _branch
            self._launch.report(json.dumps(do(driver, checkpoints, given)), RESULT_REPORT)
        self._end(0)

    def refuse(self, cause: str) -> NoReturn:
        self._launch.report(cause, ERROR_REPORT)
        self._end(_EXIT_REFUSED)

    @contextlib.contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """No exception may reach the script, which could answer it by saving a checkpoint."""
        try:
            yield
        except errors.Error as error:
            self.refuse(str(error))
        except KeyboardInterrupt:
            self._end(_EXIT_INTERRUPTED)
        except Exception as error:
            traceback.print_exc()
            self.refuse(f"The command's task or policy failed. {errors.describe(error)}")

    def _end(self, status: int) -> NoReturn:
        try:
            self._probes.close()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


def _evaluate(driver: "Driver", checkpoints: list[pathlib.Path], given: dict[str, Any]) -> None:
    from batchstudio.evaluation import conditions, evaluating

    wishes = conditions.parse(given["conditions"])
    found = evaluating.evaluate(driver, "", checkpoints, wishes, given["seconds"], given["seed"])
    found.write(pathlib.Path(given["out"]), force=given["force"])


def _branch(driver: "Driver", checkpoints: list[pathlib.Path], given: dict[str, Any]) -> object:
    from batchstudio.api import sending
    from batchstudio.evaluation import rerun

    for newest in checkpoints[-1:]:
        driver.load(newest)
    has_policy, env, step = bool(checkpoints), given["env"], given["step"]
    moment = rerun.Moment.of(sending.rows_with(given["source"], env, step), env, step, has_policy)
    history, result = rerun.rerun(driver, moment, has_policy, given["noise"], given["seed"])
    history.save(given["out"], force=given["force"])
    return dataclasses.asdict(result)

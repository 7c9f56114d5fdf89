"""Writes what a cache lacks: `ROBOT/` has a training and the script's files, `HALF/` the rows."""

import concurrent.futures
import multiprocessing
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import mujoco
import onnxruntime

from batchstudio.trainers import launch
from batchstudio.trainers.deployment import rows, script
from tests.deployments import models, networks

ROOT = pathlib.Path(__file__).parents[2]
_WITH_MJLAB = pathlib.Path(sys.prefix) / "probe-3.11" / "bin" / "python"
# A correct script runs for longer, which gives a false alarm more chances.
CALLS, CORRECT_CALLS = 100, 200


def recording(cache, case):
    return cache / case.half / f"{case.name}.zip"


def write(cache, cases):
    """Records the cases, and the correct scripts that they spoil."""
    cases = dict.fromkeys([*cases, *(case.spoiled for case in cases if case.naming)])
    robots = {case.script.robot for case in cases}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(_train, [cache / robot for robot in robots]))
    missing = [case for case in cases if not recording(cache, case).exists()]
    # The adapter's hooks stay, so each case needs a process. A fork saves it the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with concurrent.futures.ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        list(pool.map(_record, [cache] * len(missing), missing))


def _train(folder):
    # The models are written last, so a folder that has them is complete.
    if (folder / "motors.xml").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if folder.name == "go1":
        _python(_WITH_MJLAB, "tests.deployments.go1_training", folder)
        networks.write_go1(folder)
        models.write_go1(folder)
    else:
        _python(sys.executable, "tests.deployments.quadruped_training", folder)
        models.write_quadruped(folder)


def _record(cache, case):
    """Records each robot's plain script with the command, and the others with its adapter."""
    path, calls = recording(cache, case), CALLS if case.naming else CORRECT_CALLS
    path.parent.mkdir(exist_ok=True)
    if case.name == case.script.robot:
        program = [sys.executable, "-m", "tests.deployments.cases", case.half, case.name]
        _python(
            sys.executable, "batchstudio", "run", "--record", path, "--", *program, cache, calls
        )
        return
    with launch.new_report_file() as report_file, tempfile.TemporaryDirectory() as journals:
        given = launch.Launch([], "script", {}, report_file, [], journals=journals)
        os.environ.update(given.added_to(os.environ))
        script.patch(mujoco)
        script.patch(onnxruntime)
        case.script(cache / case.script.robot).run(calls)
        assert not given.reports(), f"{case.name} was not recorded: {given.reports()}"
        rows.save(pathlib.Path(journals), path, force=False)


def _python(python, module, *words):
    command = [str(word) for word in (python, "-m", module, *words)]
    # The runs are short, so compiling quickly matters more than running quickly.
    quick = {"XLA_FLAGS": "--xla_backend_optimization_level=0", "OMP_NUM_THREADS": "1"}
    env = quick | os.environ | {"JAX_PLATFORMS": "cpu"}
    ended = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise RuntimeError(f"{' '.join(command)} has failed:\n{ended.stderr[-3000:]}")

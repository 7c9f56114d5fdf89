"""Writes what a cache lacks: `ROBOT/` has a training and the script's files, `HALF/` the rows."""

import concurrent.futures
import os
import pathlib
import shutil
import subprocess
import sys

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
        list(pool.map(lambda robot: _train(cache / robot), robots))
        list(pool.map(lambda case: _record(cache, case), cases))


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
    path, calls = recording(cache, case), CALLS if case.naming else CORRECT_CALLS
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        script = [
            sys.executable,
            "-m",
            "tests.deployments.cases",
            case.half,
            case.name,
            cache,
            calls,
        ]
        _python(sys.executable, "batchstudio", "run", "--record", path, "--", *script)


def _python(python, module, *words):
    command = [str(word) for word in (python, "-m", module, *words)]
    # The runs are short, so compiling quickly matters more than running quickly.
    quick = {"XLA_FLAGS": "--xla_backend_optimization_level=0", "OMP_NUM_THREADS": "1"}
    env = quick | os.environ | {"JAX_PLATFORMS": "cpu"}
    ended = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise RuntimeError(f"{' '.join(command)} has failed:\n{ended.stderr[-3000:]}")

"""Times the first frame, with the compile cache empty and then full, and the making of a probe."""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.api.simulation import Simulation
from batchstudio.bench.figure import Figure
from batchstudio.bench.subject import Subject
from batchstudio.viewer.sim.row_fetcher import RowFetcher

_MAX_PROBE_SECONDS = 0.3
_MAKE_A_PROBE = """
import time, mujoco
model = mujoco.MjModel.from_xml_string("<mujoco/>")
began = time.perf_counter()
import batchstudio
batchstudio.Probe(model)
print(time.perf_counter() - began)
"""


def measure(subject: Subject) -> list[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        first, second = (_time_launch(subject.options, environment) for _ in range(2))
    what = "time to first frame: second launch / first"
    probe = "importing batchstudio and making a probe / 0.3 s"
    return [
        Figure("first_frame", what, second, first, "s", at_most=0.5),
        Figure("probe_start", probe, _time_probe(), _MAX_PROBE_SECONDS, "s", at_most=1),
    ]


def _time_probe() -> float:
    """Returns the median time that a probe adds to the start of a process that has MuJoCo."""
    command = [sys.executable, "-c", _MAKE_A_PROBE]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(5))


def _time_launch(options: dict[str, Any], environment: dict[str, str]) -> float:
    began = time.time()
    # The new process gets the garbage collector's thresholds that the command line has set here.
    code = f"import gc; gc.set_threshold{gc.get_threshold()}; import {__name__} as m; m.launch()"
    command = [sys.executable, "-c", code, json.dumps(options)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The launch that was to be timed failed:\n{done.stderr}")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise errors.Error(answer["error"])
    return answer["shown_at"] - began


def launch() -> None:
    """Does all that `view` does before a renderer takes over, and prints when it was done."""
    import batchstudio.viewer.hosts  # noqa: F401  (loading Studio is part of a launch)

    try:
        sim = Simulation(**json.loads(sys.argv[1]))
    except errors.Error as error:
        print(json.dumps({"error": str(error)}))
        return
    sim.step(1)
    RowFetcher(sim.history).show(np.array([0]), 1).frames[0].data  # noqa: B018
    print(json.dumps({"shown_at": time.time()}))

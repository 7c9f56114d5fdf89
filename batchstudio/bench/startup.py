"""Times what a user waits for: the first frame, the making of a probe, and a new checkpoint."""

import functools
import gc
import importlib.util
import json
import os
import pathlib
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from batchstudio import errors
from batchstudio.api.simulation import Simulation
from batchstudio.base.env import Env
from batchstudio.bench import harness
from batchstudio.bench.harness import Figure, Workload
from batchstudio.steppers import compiling
from batchstudio.steppers.engines import warp_patches
from batchstudio.viewer.sim.row_fetcher import RowFetcher

_TIME_A_PROBE = """
import time, mujoco
model = mujoco.MjModel.from_xml_string("<mujoco/>")
began = time.perf_counter()
import batchstudio
batchstudio.Probe(model)
print(time.perf_counter() - began)
"""


def measure_startup(workload: Workload) -> Iterator[Figure]:
    """Times a launch with an empty and a full compile cache, and a probe where MuJoCo is loaded."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        first, second = (_time_launch(workload.options, environment) for _ in range(2))
    what = "time to first frame: second launch / first"
    yield Figure("first_frame", what, second, first, "s", at_most=0.5)

    seconds = statistics.median(harness.in_new_process(_TIME_A_PROBE) for _ in range(5))
    what = "importing batchstudio and making a probe / 0.3 s"
    yield Figure("probe_start", what, seconds, 0.3, "s", at_most=1)


def _time_launch(options: dict[str, Any], environment: dict[str, str]) -> float:
    began = time.time()
    # The new process gets the garbage collector's thresholds that the command line has set here.
    thresholds = f"import gc; gc.set_threshold{gc.get_threshold()}; "
    code = thresholds + harness.program(_launch, json.dumps(options))
    answer = harness.in_new_process(code, environment)
    if "error" in answer:
        raise errors.Error(answer["error"])
    return answer["shown_at"] - began


def _launch(options_as_json: str) -> None:
    """Does all that `view` does before a renderer takes over, and prints when it was done."""
    import batchstudio.viewer.hosts  # noqa: F401  (loading Studio is part of a launch)

    try:
        sim = Simulation(**json.loads(options_as_json))
    except errors.Error as error:
        print(json.dumps({"error": str(error)}))
        return
    sim.step(1)
    RowFetcher(sim.history).show(np.array([0]), 1).frames[0].data  # noqa: B018
    print(json.dumps({"shown_at": time.time()}))


def measure_checkpoints(workload: Workload) -> Iterator[Figure]:
    """Times a switch of checkpoint and the first load, each up to the end of one step."""
    switch = first = None
    if importlib.util.find_spec("brax"):
        with tempfile.TemporaryDirectory() as folder:
            old, new = _write_untrained(workload.sim.batch.task.env, folder)
            began = time.perf_counter()
            with compiling.disk_cache(pathlib.Path(folder, "empty cache")):
                sim = workload.with_options(policy=old)
            harness.step(sim, 1)
            first = time.perf_counter() - began
            calls = [lambda: (sim.load_checkpoint(new), harness.step(sim, 1))]
            (switch,) = harness.median_seconds(calls, 5)
    what = "switching checkpoint / loading the first, with its compile"
    yield Figure("checkpoint", what, switch, first, "s", at_most=0.1)


def _write_untrained(env: Env, folder: str) -> list[pathlib.Path]:
    """Writes two PPO checkpoints for the task, with a network of the size that robots use."""
    from brax.training.acme import running_statistics
    from brax.training.agents.ppo import checkpoint, networks

    with warp_patches.no_overflow_warnings():
        obs = jax.eval_shape(env.reset, jax.random.PRNGKey(0)).obs
    settings: dict[str, Any] = {"policy_hidden_layer_sizes": (512, 256, 128)}
    if isinstance(obs, Mapping):
        key = "state" if "state" in obs else max(obs, key=lambda name: obs[name].size)
        obs, settings = {key: obs[key]}, settings | {"policy_obs_key": key, "value_obs_key": key}
    shapes = jax.tree.map(lambda leaf: leaf.shape, obs)
    factory = functools.partial(networks.make_ppo_networks, **settings)
    config = checkpoint.network_config(shapes, env.action_size, True, factory)
    policy = factory(shapes, env.action_size).policy_network
    for step in (1, 2):
        params = running_statistics.init_state(obs), policy.init(jax.random.PRNGKey(step))
        checkpoint.save(folder, step, params, config)
    return sorted(pathlib.Path(folder).iterdir())

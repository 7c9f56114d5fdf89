"""Times a switch to another checkpoint, against loading the first one with its compile."""

import functools
import importlib.util
import pathlib
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import jax

from batchstudio.base.env import Env
from batchstudio.bench.figure import Figure, median_seconds
from batchstudio.bench.subject import Subject
from batchstudio.steppers import compiling
from batchstudio.steppers.engines import warp_patches


def measure(subject: Subject) -> list[Figure]:
    switch = first = None
    if importlib.util.find_spec("brax"):
        with tempfile.TemporaryDirectory() as folder:
            switch, first = _timed(subject, pathlib.Path(folder))
    what = "switching checkpoint / loading the first, with its compile"
    return [Figure("checkpoint", what, switch, first, "s", at_most=0.1)]


def _timed(subject: Subject, folder: pathlib.Path) -> tuple[float, float]:
    """Returns the seconds for a switch and for the first load, each up to the end of one step."""
    old, new = _write_untrained(subject.sim.batch.task.env, folder)
    began = time.perf_counter()
    with compiling.disk_cache(folder / "empty cache"):
        sim = subject.with_options(policy=old)
    sim.step(1)
    sim.wait()
    first = time.perf_counter() - began
    (switch,) = median_seconds([lambda: (sim.load_checkpoint(new), sim.step(1), sim.wait())], 5)
    return switch, first


def _write_untrained(env: Env, folder: pathlib.Path) -> list[pathlib.Path]:
    """Writes two PPO checkpoints for the task, with a network of the size that robots use."""
    from brax.training.acme import running_statistics
    from brax.training.agents.ppo import checkpoint, networks

    with warp_patches.silenced():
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
        checkpoint.save(str(folder), step, params, config)
    return sorted(folder.iterdir())

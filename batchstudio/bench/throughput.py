"""Measures the throughput of stepping with the ring, against the bare engine."""

import contextlib
import functools
import itertools
import math
import pathlib
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx, rollout

from batchstudio import errors
from batchstudio.api.simulation import Simulation
from batchstudio.base import machine
from batchstudio.base.env import State
from batchstudio.bench import harness
from batchstudio.bench.harness import RATE, Figure, Workload
from batchstudio.history.ring import jax_devices
from batchstudio.history.schema.state import PARTS
from batchstudio.rl.tasks import physics
from batchstudio.steppers import compiling, transition
from batchstudio.steppers.engines import backends, warp_patches
from batchstudio.steppers.task import Task, tracing_env

_ROUNDS = 30
_SWEEP_SIZES = (64, 256, 1024, 4096, 16_384)
_SWEEP_WAYS = {
    "": "bare engine",
    "ring": "batchstudio",
    "host": "copy to the host",
    "stack": "stack Data",
}

# With 4,096 envs, that ends at least one episode in 98% of steps.
_MEAN_EPISODE_STEPS = 1000
_HOPPER = """
<mujoco model="hopper">
  <option timestep="0.005" iterations="2" ls_iterations="4"><flag eulerdamp="disable"/></option>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <body pos="0 0 0.4">
      <joint type="slide" axis="0 0 1"/>
      <geom size="0.1" mass="2" contype="0" conaffinity="0"/>
      <body pos="0 0 -0.3">
        <joint name="leg" type="slide" axis="0 0 1" stiffness="400" damping="5"/>
        <geom size="0.05" mass="0.5"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="leg" gear="30"/></actuator>
</mujoco>
"""

# The task's batched state, which is any pytree, and a random key for each env.
_Carry = tuple[Any, jax.Array]


def measure_throughput(workload: Workload) -> Iterator[Figure]:
    """Measures the task's backend, and Warp too if none was chosen and the task runs on it."""
    backend = workload.sim.batch.store.origin.backend
    platform = "cpu" if jax.default_backend() == "cpu" else "gpu"
    found = {platform if backend == "mjx" else backend: _rates(workload.sim)}
    if "backend" not in workload.options and "warp" not in found:
        with contextlib.suppress(errors.Error):
            found["warp"] = _rates(workload.with_options(backend="warp"))
    engines = ("cpu", "MJX on a CPU", 0.97), ("gpu", "MJX on a GPU", 0.99), ("warp", "Warp", 0.97)
    for key, engine, target in engines:
        ours, bare = found.get(key, (None, None))
        what = f"throughput of {engine}: with the ring / a bare scan"
        yield Figure(f"throughput_{key}", what, ours, bare, RATE, at_least=target)


def measure_restarts(_: Workload) -> Iterator[Figure]:
    """The headline figure: stepping while envs restart all the time, as they do in training."""

    def damp(obs: jax.Array, rng: jax.Array) -> jax.Array:
        return jnp.tanh(-0.01 * obs.sum(keepdims=True))

    sim = Simulation(_RestartingHopper(), num_envs=4096, policy=damp)
    ours, bare = _rates(sim)
    share = sim.history.read("done")[1:].any(axis=1).mean()
    what = f"throughput of 4,096 envs, with a restart in {share:.0%} of steps: ours / a bare scan"
    yield Figure("throughput_restarting", what, ours, bare, RATE, at_least=0.97)


def _rates(sim: Simulation) -> np.ndarray:
    """Returns the env-steps per second of a simulation, and of its task in a bare scan."""
    count = max(math.ceil(harness.steps_in(0.25, sim, trial_steps=10, rounds=3)), 10)
    bare = _BareScan(sim.batch.task, sim.history.num_envs, count)
    seconds = harness.median_seconds([lambda: harness.step(sim, count), bare.run], _ROUNDS)
    return count * sim.history.num_envs / seconds


def measure_mujoco(_: Workload) -> Iterator[Figure]:
    """Measures the mujoco backend against `mujoco.rollout`, on the same cores."""
    model, count = mujoco.MjModel.from_xml_path(str(harness.HUMANOID)), 250
    full_physics = mujoco.mjtState.mjSTATE_FULLPHYSICS
    for envs in (32, 256):
        sim = Simulation(model, backend="mujoco", num_envs=envs, policy="zero")
        datas = [mujoco.MjData(model) for _ in range(machine.usable_cores())]
        start = np.empty(mujoco.mj_stateSize(model, full_physics))
        mujoco.mj_getState(model, datas[0], start, full_physics)
        with rollout.Rollout(nthread=len(datas)) as pool:
            calls = [
                functools.partial(harness.step_from_reset, sim, count),
                functools.partial(
                    pool.rollout, model, datas, np.tile(start, (envs, 1)), nstep=count
                ),
            ]
            ours, bare = envs * count / harness.median_seconds(calls, 9)
        what = f"{envs} humanoids in C MuJoCo: with the ring / mujoco.rollout"
        yield Figure(f"c_mujoco_{envs}", what, ours, bare, RATE, at_least=0.8)


class SweepPoint(NamedTuple):
    """One measurement, in env-steps per second.

    `rate` is the median, `low` and `high` are the quartiles, and `share` is the rate as a fraction
    of the bare engine's.
    """

    backend: str
    num_envs: int
    way: str
    rate: float
    low: float
    high: float
    share: float


def sweep(options: dict[str, Any], minutes: float) -> list[SweepPoint]:
    """Measures each size and backend, with each way to keep a history.

    It starts no new size after `minutes`, and drops a backend at the first size that it refuses.
    """
    deadline = time.monotonic() + 60 * minutes
    points: list[SweepPoint] = []
    on_device = [each.name for each in backends.ON_DEVICE]
    engines = [options["backend"]] if "backend" in options else on_device
    for size, backend in itertools.product(_SWEEP_SIZES, list(engines)):
        if backend not in engines or (points and time.monotonic() > deadline):
            continue
        print(f"Measuring {size:,} envs on {backend}.", file=sys.stderr, flush=True)
        try:
            with compiling.disk_cache():
                points += _sweep_points(Workload(options), backend, size)
        except errors.Error as error:
            engines.remove(backend)
            if not engines and not points:
                raise
            print(f"That is all for {backend}. {error}", file=sys.stderr)
    return points


def _sweep_points(workload: Workload, backend: str, size: int) -> list[SweepPoint]:
    sim = workload.with_options(backend=backend, num_envs=size)
    batch = sim.batch
    count = min(max(math.ceil(harness.steps_in(0.2, sim, trial_steps=2, rounds=2)), 4), 250)
    stack_fits = 2 * count * size * batch.compiled.program.state_bytes < jax_devices.free_bytes()
    calls = {}
    for way, label in _SWEEP_WAYS.items():
        if way == "ring":
            calls[label] = lambda: harness.step(sim, count)
        elif way != "stack" or stack_fits:
            calls[label] = _BareScan(batch.task, size, count, way).run
    batch.reset()
    rates = count * size / harness.all_seconds(list(calls.values()), 7)
    low, middle, high = np.percentile(rates, [25, 50, 75], axis=0).tolist()
    shares = np.median(rates / rates[:, :1], axis=0).tolist()
    columns = zip(calls, middle, low, high, shares, strict=True)
    return [SweepPoint(backend, size, *each) for each in columns]


def plot_sweep(points: list[SweepPoint], task: str, path: pathlib.Path) -> None:
    import matplotlib.figure

    engines = list(dict.fromkeys(point.backend for point in points))
    figure = matplotlib.figure.Figure(figsize=(4.5 * len(engines), 3.4), layout="constrained")
    device = jax.local_devices()[0].device_kind
    for index, backend in enumerate(engines, 1):
        axes = figure.add_subplot(1, len(engines), index)
        for way in _SWEEP_WAYS.values():
            if curve := [p for p in points if (p.backend, p.way) == (backend, way)]:
                sizes = [p.num_envs for p in curve]
                rates = [p.rate for p in curve]
                error_bars = [[p.rate - p.low, p.high - p.rate] for p in curve]
                axes.errorbar(sizes, rates, np.transpose(error_bars), marker=".", label=way)
        axes.set(xscale="log", yscale="log", xlabel="envs", ylabel=RATE)
        axes.set_title(f"{task} on {backend}, {device}", parse_math=False)
        axes.legend()
    figure.savefig(path, dpi=100)


def first_states(task: Task, num_envs: int) -> Any:
    def reset(model_fields: dict[str, jax.Array], key: jax.Array) -> Any:
        with tracing_env(task, model_fields):
            return transition.start(task, key, num_envs).state

    keys = jax.random.split(jax.random.PRNGKey(0), num_envs)
    with warp_patches.no_overflow_warnings():
        return jax.jit(jax.vmap(reset))(task.randomised.fields, keys)


class _BareScan:
    """The policy and the task's step, vmapped in a scan with a donated carry. It never resets.

    `keeps` adds one of the usual ways to keep a history: `host` copies the integration state to CPU
    memory after every step, and `stack` makes the scan return every step's `Data`.
    """

    def __init__(self, task: Task, num_envs: int, count: int, keeps: str = "") -> None:
        def step(model_fields: dict[str, jax.Array], state: Any, key: jax.Array) -> _Carry:
            key, policy_key = jax.random.split(key)
            memory = task.policy.initial_memory()
            action, _ = task.policy.act(task.policy.params, state.obs, memory, policy_key)
            with tracing_env(task, model_fields):
                return task.env.step(state, action), key

        step_all = jax.jit(lambda carry: jax.vmap(step)(task.randomised.fields, *carry))

        def scan(carry: _Carry) -> tuple[_Carry, Any]:
            def body(carry: _Carry, _: None) -> tuple[_Carry, Any]:
                carry = step_all(carry)
                data = carry[0].data
                outputs = {"host": [getattr(data, part) for part in PARTS], "stack": data}
                return carry, outputs.get(keeps)

            return jax.lax.scan(body, carry, length=1 if keeps == "host" else count)

        self._calls = count if keeps == "host" else 1
        self._finish = jax.device_get if keeps == "host" else jax.block_until_ready

        carry = first_states(task, num_envs), jax.random.split(jax.random.PRNGKey(1), num_envs)
        with warp_patches.no_overflow_warnings():
            # A scan needs the types that a step gives, and a reset may give narrower ones.
            types = jax.eval_shape(step_all, carry)
            widen = jax.jit(lambda c: jax.tree.map(lambda leaf, t: leaf.astype(t.dtype), c, types))
            self._carry = widen(carry)
            self._scan = jax.jit(scan, donate_argnums=0).lower(self._carry).compile()

    def run(self) -> None:
        """Takes the steps, and waits for them."""
        for _ in range(self._calls):
            self._carry, kept = self._scan(self._carry)
            self._finish(kept)
        jax.block_until_ready(self._carry)


class _RestartingHopper(physics.Physics):
    """A hopper whose episodes end at random, so that its envs are out of phase.

    As in a typical robot task, its reset runs a forward pass, and its observation reads the result.
    """

    def __init__(self) -> None:
        super().__init__(mujoco.MjModel.from_xml_string(_HOPPER), "mjx", substeps=4)

    def reset(self, rng: jax.Array) -> State:
        rng, start_key = jax.random.split(rng)
        qpos, qvel = 0.05 * jax.random.normal(start_key, (2, self.mj_model.nv))
        data = mjx.forward(self.mjx_model, self.start.replace(qpos=qpos, qvel=qvel))
        return self._state(data, jnp.zeros((), bool), rng)

    def step(self, state: State, action: jax.Array) -> State:
        rng, end_key = jax.random.split(state.info["rng"])
        done = jax.random.uniform(end_key) < 1 / _MEAN_EPISODE_STEPS
        return self._state(self.advance(state.data.replace(ctrl=action)), done, rng)

    def _state(self, data: mjx.Data, done: jax.Array, rng: jax.Array) -> State:
        obs = jnp.concatenate([data.qpos, data.qvel, data.qacc])
        return State(data, obs, data.qpos[0], done, {}, {"rng": rng})

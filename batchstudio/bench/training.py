"""Measures training with a probe, a viewer or a log, against the same training without.

The two trainings take turns. A round is an epoch of Brax's PPO, or an iteration of mjlab's RSL-RL.
"""

import contextlib
import functools
import importlib.util
import os
import pathlib
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.api import sources
from batchstudio.api.probe import Probe
from batchstudio.bench import harness
from batchstudio.bench.harness import RATE, Figure, Workload
from batchstudio.history.measures import Measure
from batchstudio.link.client import RemoteTrainer
from batchstudio.link.trainer_controls import BandsQuery, RankQuery, TrainerControls
from batchstudio.probe.settings import LOG_EVERY

_PROBE_NAME = f"bench-{os.getpid()}"
_WARM_ROUNDS = 2
# The steps per epoch on a CPU. An epoch lasts seconds, so a viewer takes several clips during it.
_EPOCH_STEPS = {"CheetahRun": 160, "CartpoleBalance": 500}
# The cartpole has the cheapest step, so it shows the probe's cost most.
_MJLAB_TASKS = {"go1": "Mjlab-Velocity-Flat-Unitree-Go1", "cartpole": "Mjlab-Cartpole-Balance"}
_MJLAB_CARTPOLE_ITERATION_STEPS = 32

_Rounds = Callable[[int, str], np.ndarray]
"""`fn(count, what)` trains, and returns `[count, 2]` env-steps per second: probed, and not."""


def measure_training(_: Workload) -> Iterator[Figure]:
    on_cpu = jax.default_backend() == "cpu"
    targets = {"probe": 0.97, "viewer": 0.93} if on_cpu else {"probe": 0.99, "viewer": 0.97}
    for task, steps in _EPOCH_STEPS.items():
        rates, count = {}, 16
        if importlib.util.find_spec("mujoco_playground"):
            with _brax_trainings(task, steps if on_cpu else 400, 2 * count) as rounds:
                rates = _rates_by_way(rounds, count)
        for way, target in targets.items():
            rate, without = rates.get(way, (None, None))
            what = f"PPO on {task}: with a {way} / without"
            if task == "CartpoleBalance":
                # It is the worst case, and has no target.
                yield Figure(f"ppo_{way}_cartpole", what, rate, without, RATE)
            else:
                yield Figure(f"ppo_{way}", what, rate, without, RATE, at_least=target)


def measure_mjlab(workload: Workload) -> Iterator[Figure]:
    for key, task in _MJLAB_TASKS.items():
        rates = {}
        if workload.mjlab_python:
            with _mjlab_trainings(workload.mjlab_python, task) as rounds:
                rates = _rates_by_way(rounds, 24)
        for way, target in (("probe", 0.98), ("viewer", 0.95)):
            rate, without = rates.get(way, (None, None))
            what = f"RSL-RL on {task}: with a {way} / without"
            yield Figure(f"mjlab_{way}_{key}", what, rate, without, RATE, at_least=target)


def measure_log(workload: Workload) -> Iterator[Figure]:
    steps, rates = 4 * LOG_EVERY, {}
    brax_task, mjlab_task = "CheetahRun", _MJLAB_TASKS["cartpole"]
    with tempfile.TemporaryDirectory() as folder:
        if workload.mjlab_python:
            with _mjlab_trainings(workload.mjlab_python, mjlab_task, f"{folder}/a") as rounds:
                rates["mjlab"] = rounds(steps // _MJLAB_CARTPOLE_ITERATION_STEPS, "with a log")
        if importlib.util.find_spec("mujoco_playground"):
            epoch_steps = _EPOCH_STEPS[brax_task]
            count = steps // epoch_steps
            with _brax_trainings(brax_task, epoch_steps, count, f"{folder}/b") as rounds:
                rates["ppo"] = rounds(count, "with a log")
    # A median would leave out the few rounds in which a clip is saved, so the times are added up.
    for key, training in (("ppo", f"PPO on {brax_task}"), ("mjlab", f"RSL-RL on {mjlab_task}")):
        logged, plain = 1 / np.mean(1 / rates[key], axis=0) if key in rates else (None, None)
        what = f"{training}: with a log / with no probe"
        yield Figure(f"log_{key}", what, logged, plain, RATE, at_least=0.99)


def _rates_by_way(rounds: _Rounds, count: int) -> dict[str, np.ndarray]:
    """Returns env-steps per second as [with, without], for a probe and for a viewer too."""
    alone = harness.paired_medians(rounds(count, "with a probe"))
    with _viewer():
        return {"probe": alone, "viewer": harness.paired_medians(rounds(count, "with a viewer"))}


@contextlib.contextmanager
def _mjlab_trainings(python: str, task: str, *log: str) -> Iterator[_Rounds]:
    """Starts `mjlab_trainer` in another Python, with the folder of a log if one is given."""
    # Without -P, this folder's modules would hide any of the same names.
    program = pathlib.Path(__file__).with_name("mjlab_trainer.py")
    command = [python, "-P", program, task, _PROBE_NAME, *log]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as trainer:

        def rounds(count: int, what: str) -> np.ndarray:
            assert trainer.stdin is not None and trainer.stdout is not None
            print(f"RSL-RL on {task}: {what}.", file=sys.stderr, flush=True)
            print(count, file=trainer.stdin, flush=True)
            lines = [trainer.stdout.readline().split() for _ in range(count)]
            if not all(lines):
                raise errors.Error(f"{python} could not train {task}. Does it have mjlab?")
            return np.array(lines, float)

        rounds(_WARM_ROUNDS, "starting")
        yield rounds


@contextlib.contextmanager
def _brax_trainings(
    task: str, steps: int, epochs: int, log: str | None = None
) -> Iterator[_Rounds]:
    """Starts two trainings that are identical to the bit, for so many epochs of so many steps."""
    from mujoco_playground import registry, wrapper

    # Brax resets the envs that it would evaluate with, and the cartpole is quickest at that.
    env, eval_env = (
        registry.load(name, config_overrides={"impl": "jax"}) for name in (task, "CartpoleBalance")
    )
    with Probe(env.mj_model, _PROBE_NAME, log=log) as probe:
        wraps = probe.wrap(wrapper.wrap_for_brax_training), wrapper.wrap_for_brax_training
        trainings = [_epochs(env, eval_env, wrap, steps, _WARM_ROUNDS + epochs) for wrap in wraps]

        def rounds(count: int, what: str) -> np.ndarray:
            print(f"PPO on {task}: {what}.", file=sys.stderr, flush=True)
            return np.array([[next(each) for each in trainings] for _ in range(count)])

        rounds(_WARM_ROUNDS, "compiling, which takes minutes")
        yield rounds
        for training in trainings:
            next(training, None)


def _epochs(
    env: Any, eval_env: Any, wrap: Callable[..., Any], steps: int, count: int
) -> Iterator[float]:
    """Trains on a thread that waits after each epoch, and yields each one's steps per second."""
    from brax.training.agents.ppo import train as ppo

    envs = 128 if jax.default_backend() == "cpu" else 4096
    reported: queue.Queue[float] = queue.Queue()

    def report(_: int, metrics: Mapping[str, jax.Array]) -> None:
        reported.put(float(metrics["training/sps"]))
        reported.join()

    train = functools.partial(
        ppo.train,
        env,
        wrap_env_fn=wrap,
        num_timesteps=count * envs * steps,
        num_evals=count + 1,
        run_evals=False,
        eval_env=eval_env,
        num_eval_envs=1,
        episode_length=1000,
        num_envs=envs,
        unroll_length=20,
        batch_size=envs // 4,
        num_minibatches=4,
        num_updates_per_batch=2,
        normalize_observations=True,
        progress_fn=report,
    )
    thread = threading.Thread(target=train, daemon=True)
    thread.start()
    while thread.is_alive():
        with contextlib.suppress(queue.Empty):
            yield reported.get(timeout=0.5)
            reported.task_done()


@contextlib.contextmanager
def _viewer() -> Iterator[None]:
    """Runs a viewer process. It enters once that has started, so that start-up is not timed."""
    command = [sys.executable, "-c", harness.program(_watch, _PROBE_NAME)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise RuntimeError("The viewer did not start.")
            yield
            if process.poll() is not None:
                raise RuntimeError("The viewer ended before its time.")
        finally:
            process.kill()


def _watch(name: str) -> None:
    """Takes clips as a live window would, and makes the queries of its heat map and plots."""
    remote = sources.open(name, timeout=3600)
    assert isinstance(remote.trainer, RemoteTrainer)
    print("attached", flush=True)
    trainer = TrainerControls(remote.store, remote.trainer)
    trainer.show(np.arange(16))
    clips = trainer.store
    history, cursor = History(clips), 0.0
    while True:
        time.sleep(0.05)
        trainer.mark_seen()
        cursor = min(max(cursor + 0.05 / history.dt, clips.steps[0]), clips.steps[-1])
        if cursor == clips.steps[-1]:
            trainer.fetch_next()
        clips.order(RankQuery(Measure("reward"), "min", history.num_envs, highest=False))
        clips.order(BandsQuery(Measure("reward"), (5, 50, 95)))

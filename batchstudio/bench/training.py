"""Measures Brax's PPO with a probe, and with a viewer too, against the same training without."""

import contextlib
import functools
import importlib.util
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.api import sources
from batchstudio.bench.figure import Figure, paired_medians
from batchstudio.bench.subject import Subject
from batchstudio.link.client import RemoteTrainer
from batchstudio.link.trainer_controls import TrainerControls
from batchstudio.probe.probe import Probe

# The steps per epoch on a CPU. An epoch lasts seconds, so a viewer takes several clips during it.
_TASKS = {"CheetahRun": 160, "CartpoleBalance": 500}
_WARM_EPOCHS, _EPOCHS, _SHOWN = 2, 16, 16


def measure(subject: Subject) -> list[Figure]:
    on_cpu = jax.default_backend() == "cpu"
    figures = []
    for task, steps in _TASKS.items():
        rates: Sequence[tuple[float | None, float | None]] = [(None, None)] * 2
        if importlib.util.find_spec("mujoco_playground"):
            rates = _rates(task, *((128, steps) if on_cpu else (4096, 400)))
        targets = (0.97, 0.93) if on_cpu else (0.99, 0.97)
        # The cartpole is the worst case, and has no target.
        worst_case = task == "CartpoleBalance"
        for way, (rate, without), target in zip(("probe", "viewer"), rates, targets, strict=True):
            key = f"ppo_{way}_cartpole" if worst_case else f"ppo_{way}"
            what = f"PPO on {task}: with a {way} / without"
            at_least = None if worst_case else target
            figures.append(Figure(key, what, rate, without, "env-steps/s", at_least))
    return figures


def _rates(task: str, envs: int, steps: int) -> list[tuple[float, float]]:
    """Returns env-steps per second as (with, without): first for a probe, then for a viewer too.

    The two trainings are identical to the bit, and take turns epoch by epoch.
    """
    from mujoco_playground import wrapper

    env, eval_env = tasks(task)
    count = _WARM_EPOCHS + 2 * _EPOCHS
    name = f"bench-{os.getpid()}"
    with Probe(env.mj_model, name) as probe:
        wraps = probe.wrap(wrapper.wrap_for_brax_training), wrapper.wrap_for_brax_training
        trainings = [epochs(env, eval_env, wrap, envs, steps, count) for wrap in wraps]

        def pairs(count: int, what: str) -> tuple[float, float]:
            print(f"PPO on {task}: {what}.", file=sys.stderr, flush=True)
            rates = np.array([[next(each) for each in trainings] for _ in range(count)])
            probed, without = paired_medians(rates)
            return probed, without

        pairs(_WARM_EPOCHS, "compiling, which takes minutes")
        alone = pairs(_EPOCHS, "with a probe")
        with viewer(name):
            watched = pairs(_EPOCHS, "with a viewer")
        for training in trainings:
            next(training, None)
    return [alone, watched]


@contextlib.contextmanager
def viewer(name: str) -> Iterator[None]:
    """Runs a viewer process. It enters once that has started, so that start-up is not timed."""
    command = [sys.executable, "-c", f"import {__name__} as m; m.watch({name!r})"]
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


def tasks(name: str) -> list[Any]:
    """Returns a task of Playground's, and the task to evaluate with."""
    from mujoco_playground import registry

    # Brax resets the envs that it would evaluate with, and the cartpole is quickest at that.
    return [registry.load(n, config_overrides={"impl": "jax"}) for n in (name, "CartpoleBalance")]


def epochs(
    env: Any, eval_env: Any, wrap: Callable[..., Any], envs: int, steps: int, count: int
) -> Iterator[float]:
    """Trains on a thread that waits after each epoch, and yields each one's steps per second."""
    from brax.training.agents.ppo import train as ppo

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


def watch(name: str) -> None:
    """Takes clips as a live window would, and makes the queries of its heat map and plots."""
    remote = sources.open(name, timeout=3600)
    assert isinstance(remote.trainer, RemoteTrainer)
    print("attached", flush=True)
    trainer = TrainerControls(remote.store, remote.trainer)
    trainer.show(np.arange(_SHOWN))
    clips = trainer.store
    history, cursor = History(clips), 0.0
    while True:
        time.sleep(0.05)
        trainer.mark_seen()
        cursor = min(max(cursor + 0.05 / history.dt, clips.steps[0]), clips.steps[-1])
        if cursor == clips.steps[-1]:
            trainer.fetch_next()
        for ask in (
            lambda: history.rank("reward", k=history.num_envs),
            lambda: history.percentiles("reward"),
        ):
            with contextlib.suppress(errors.Error):
                ask()

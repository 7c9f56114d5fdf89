"""Brax's PPO with a probe, and with a viewer too, beside the same training without."""

import contextlib
import functools
import importlib.util
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from batchstudio import errors
from batchstudio.api import sources
from batchstudio.bench.figure import Figure
from batchstudio.bench.subject import Subject
from batchstudio.history.history import History, store_of
from batchstudio.history.link.clips import ClipStore
from batchstudio.history.link.remote import RemoteStore
from batchstudio.rl.probe.probe import Probe

# The steps in an epoch, which is to last a second or two on a CPU.
_TASKS = {"CheetahRun": 20, "CartpoleBalance": 200}
_EPOCHS, _SHOWN = 8, 16


def measure(subject: Subject) -> list[Figure]:
    on_cpu, figures = jax.default_backend() == "cpu", []
    for task, steps in _TASKS.items():
        rates: Any = [(None, None)] * 2
        if importlib.util.find_spec("mujoco_playground"):
            rates = _rates(task, *((128, steps) if on_cpu else (4096, 400)))
        targets = (0.97, 0.93) if on_cpu else (0.99, 0.97)
        for way, pair, target in zip(("probe", "viewer"), rates, targets, strict=True):
            what, worst = f"PPO on {task}: with a {way} / without", task == "CartpoleBalance"
            figures.append(
                Figure(
                    f"ppo_{way}{'_cartpole' * worst}",
                    what,
                    pair[0],
                    pair[1],
                    "env-steps/s",
                    None if worst else target,
                )
            )
    return figures


def _rates(task: str, envs: int, steps: int) -> list[tuple[float, float]]:
    """The two trainings are the same to the bit, and take turns epoch by epoch."""
    from mujoco_playground import registry, wrapper

    env, name = registry.load(task, config_overrides={"impl": "jax"}), f"bench-{os.getpid()}"
    with Probe(env.mj_model, name) as probe, contextlib.ExitStack() as stack:
        wraps = probe.wrap(wrapper.wrap_for_brax_training), wrapper.wrap_for_brax_training
        trainings = [_epochs(env, wrap, envs, steps) for wrap in wraps]
        command = [sys.executable, "-c", f"import {__name__} as m; m.watch({name!r})"]
        viewer = stack.enter_context(
            subprocess.Popen(
                command, stdin=subprocess.PIPE, bufsize=0, env=os.environ | {"JAX_PLATFORMS": "cpu"}
            )
        )
        stack.callback(viewer.kill)
        assert viewer.stdin is not None
        pairs = []
        for epoch in range(2 * _EPOCHS + 2):
            viewer.stdin.write(b"%d" % (epoch % 2))
            pairs.append([next(training) for training in trainings])
            print(
                f"{task}, epoch {epoch}: {pairs[-1][0]:,.0f} and {pairs[-1][1]:,.0f}",
                file=sys.stderr,
            )
        for training in trainings:
            next(training, None)
    medians = []
    for own in (np.array(pairs[2::2]), np.array(pairs[3::2])):
        without = float(np.median(own[:, 1]))
        medians.append((without * float(np.median(own[:, 0] / own[:, 1])), without))
    return medians


def _epochs(env: Any, wrap: Any, envs: int, steps: int) -> Iterator[float]:
    """Trains on a thread that waits after each epoch, and yields each one's steps per second."""
    from brax.training.agents.ppo import train as ppo

    told: queue.Queue[Any] = queue.Queue()

    def report(_: int, metrics: Any) -> None:
        told.put(float(metrics["training/sps"]))
        told.join()

    count = 2 * _EPOCHS + 2
    train = functools.partial(
        ppo.train,
        env,
        wrap_env_fn=wrap,
        num_timesteps=count * envs * steps,
        num_evals=count + 1,
        run_evals=False,
        episode_length=1000,
        num_envs=envs,
        unroll_length=20,
        batch_size=envs // 4,
        num_minibatches=4,
        num_updates_per_batch=2,
        normalize_observations=True,
        progress_fn=report,
    )
    (thread := threading.Thread(target=train, daemon=True)).start()
    while thread.is_alive():
        with contextlib.suppress(queue.Empty):
            yield told.get(timeout=0.5)
            told.task_done()


def watch(name: str) -> None:
    """Takes clips as a live window would, while the last byte on stdin is a 1."""
    remote = store_of(sources.open(name, timeout=3600))
    assert isinstance(remote, RemoteStore)
    clips = ClipStore(remote)
    clips.prepare(np.arange(_SHOWN))
    history, on = History(clips), threading.Event()

    def listen() -> None:
        while byte := sys.stdin.buffer.read(1):
            (on.set if byte == b"1" else on.clear)()

    threading.Thread(target=listen, daemon=True).start()
    cursor = 0.0
    while True:
        time.sleep(0.05)
        cursor = min(max(cursor + 0.05 / history.dt, clips.steps[0]), clips.steps[-1])
        clips.watching = on.is_set()
        if cursor == clips.steps[-1] and clips.watching:
            clips.ask_next()
            for ask in (
                lambda: history.rank("reward", k=history.num_envs),
                lambda: history.percentiles("reward"),
            ):
                with contextlib.suppress(errors.Error):
                    ask()

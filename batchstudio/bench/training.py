"""Measures training with a probe, a viewer or a log, against the same training without.

The two trainings take turns. A round is an epoch of Brax's PPO, or an iteration of RSL-RL or of
Stable-Baselines3's PPO.
"""

import contextlib
import functools
import importlib.util
import itertools
import math
import os
import pathlib
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.api import sources
from batchstudio.api.probe import Probe
from batchstudio.bench import harness
from batchstudio.bench.harness import RATE, Figure, Workload
from batchstudio.history.measures import Measure
from batchstudio.history.runs import run_folder
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.link.client import RemoteTrainer
from batchstudio.link.live_clips import BandsQuery, RankQuery
from batchstudio.link.trainer_controls import TrainerControls
from batchstudio.probe.settings import LOG_EVERY

_PROBE_NAME = f"bench-{os.getpid()}"
_WARM_ROUNDS = 2
# The steps per epoch on a CPU. An epoch lasts seconds, so a viewer takes several clips during it.
_EPOCH_STEPS = {"CheetahRun": 160, "CartpoleBalance": 500}
# With these, no interval ends with an epoch, where its clip would be saved in the other's turn.
_LOGGED_EPOCH_STEPS, _LOGGED_STEPS = 180, 4 * LOG_EVERY
_GO1 = "Mjlab-Velocity-Flat-Unitree-Go1"
# The cartpole has the cheapest step, so it shows the probe's cost most.
_MJLAB_CARTPOLE = "Mjlab-Cartpole-Balance"
_MJLAB_SECONDS = 180.0
_KEPT_SPEED = 0.98
# The task, the number of envs and the vector env. The cheetah has a cheap step.
_SB3_CASES = {
    "1": ("HalfCheetah-v5", "1", "DummyVecEnv"),
    "8": ("HalfCheetah-v5", "8", "DummyVecEnv"),
    "1_worker": ("HalfCheetah-v5", "1", "SubprocVecEnv"),
    "8_workers": ("HalfCheetah-v5", "8", "SubprocVecEnv"),
    "ant": ("Ant-v5", "1", "DummyVecEnv"),
}
_ISAAC_LAB_TASKS = {
    "go2": "Isaac-Velocity-Flat-UnitreeGo2",
    "ant": "Isaac-Ant",
    "cartpole": "Isaac-Cartpole",
}
_OTHERS_SECONDS, _OTHERS_KEPT_SPEED = 60.0, 0.97
# It has as many joints as a quadruped.
_LINKS = 12 * "<body><joint/><geom size='1'/></body>"
_ROBOT = (
    f"<mujoco><worldbody><body><freejoint/><geom size='1'/>{_LINKS}</body></worldbody></mujoco>"
)


class Round(NamedTuple):
    """One turn of each training.

    Attributes:
        env_steps: How many each has taken.
        seconds: The time of the training with a probe.
        plain_seconds: The time of the training without.
        cpu_seconds: The CPU time of the whole process, during the turn with a probe.
        probe_seconds: The probe's part of that, or NaN if the round does not show it.
    """

    env_steps: float
    seconds: float
    plain_seconds: float
    cpu_seconds: float
    probe_seconds: float = math.nan


def measure_training(_: Workload) -> Iterator[Figure]:
    on_cpu = jax.default_backend() == "cpu"
    targets = {"probe": 0.97, "viewer": 0.93} if on_cpu else {"probe": 0.99, "viewer": 0.97}
    count = 16
    for task, steps in _EPOCH_STEPS.items():
        with _brax_rounds(task, steps if on_cpu else 400, 2 * count) as rounds:
            for way, target in targets.items():
                with _viewer() if way == "viewer" and rounds else contextlib.nullcontext():
                    taken = list(itertools.islice(rounds or (), count))
                what = f"PPO on {task}: with a {way} / without"
                if task == "CartpoleBalance":
                    # It is the worst case, and has no target.
                    yield _speed(f"ppo_{way}_cartpole", what, taken, None)
                else:
                    yield _speed(f"ppo_{way}", what, taken, target)


def measure_log(_: Workload) -> Iterator[Figure]:
    yield _log_read()
    task, count = "CheetahRun", math.ceil(_LOGGED_STEPS / _LOGGED_EPOCH_STEPS)
    with tempfile.TemporaryDirectory() as folder:
        with _brax_rounds(task, _LOGGED_EPOCH_STEPS, count, f"{folder}/real") as rounds:
            taken = list(rounds or ())
        yield _speed("log_ppo", f"PPO on {task}: with a log / with no probe", taken, _KEPT_SPEED)
        own = _probe_seconds_in_brax(task, count, f"{folder}/bare") if taken else None
    yield _share("log_ppo_share", f"PPO on {task}", own, taken)


def _log_read() -> Figure:
    envs, terms, steps, rounds = 4096, 15, 128, 7
    model = mujoco.MjModel.from_xml_string(_ROBOT)
    rng = np.random.default_rng(0)
    rewards = rng.random((1 + terms, envs), np.float32)
    row = {"qpos": np.zeros((envs, model.nq), np.float32), "obs": np.zeros((envs, 120), np.float32)}
    row |= {f"{REWARD_TERMS}{term}": rewards[term] for term in range(terms)}
    seconds = np.zeros((rounds, 2))
    with tempfile.TemporaryDirectory() as folder, Probe(model, dt=0.02, log=folder) as probe:
        for own in seconds:
            # The last of these steps has the log's read.
            for step in range(steps):
                done, began = rng.random(envs) < 0.003, time.process_time()
                probe.record(row, reward=rewards[-1], done=done, termination={"fell": done})
                own[int(step < steps - 1)] += 1000 * (time.process_time() - began)
    read, written = np.median(seconds, axis=0).tolist()
    what = f"NumPy, {envs:,} envs with {terms} terms: the log's read / writing its rows"
    return Figure("log_read", what, read - written / (steps - 1), written, "ms of CPU")


def measure_mjlab(workload: Workload) -> Iterator[Figure]:
    yield from _mjlab_figures(workload, "go1", _GO1, _MJLAB_SECONDS)


def measure_mjlab_more(workload: Workload) -> Iterator[Figure]:
    yield from _mjlab_figures(workload, "cartpole", _MJLAB_CARTPOLE, _MJLAB_SECONDS / 2)
    for key, task in (("cartpole", _MJLAB_CARTPOLE), ("go1", _GO1)):
        taken = _mjlab_rounds(workload, task, _MJLAB_SECONDS / 2, _viewer())
        what = f"RSL-RL on {task}: with a log and a viewer / with no probe"
        yield _speed(f"mjlab_viewer_{key}", what, taken, 0.95)


def measure_isaac_lab(workload: Workload) -> Iterator[Figure]:
    for key, task in _ISAAC_LAB_TASKS.items():
        what, program = f"RSL-RL on {task}", ("isaac_lab_trainer.py", task)
        python, viewer = workload.pythons.get("--isaac-lab"), contextlib.nullcontext()
        taken = _rounds(python, program, what, _OTHERS_SECONDS, viewer)
        with_log = f"{what}: with a log / with no probe"
        yield _speed(f"isaac_lab_probe_{key}", with_log, taken, _OTHERS_KEPT_SPEED)
        own = sum(each.probe_seconds for each in taken) if taken else None
        yield _share(f"isaac_lab_share_{key}", what, own, taken, _OTHERS_KEPT_SPEED)


def measure_sb3(workload: Workload) -> Iterator[Figure]:
    for key, case in _SB3_CASES.items():
        what = "Stable-Baselines3's PPO on {}, with {} in a {}".format(*case)
        program, viewer = ("sb3_trainer.py", *case), contextlib.nullcontext()
        taken = _rounds(workload.pythons.get("--sb3"), program, what, _OTHERS_SECONDS, viewer)
        with_log = f"{what}: with a log / with no probe"
        yield _speed(f"sb3_probe_{key}", with_log, taken, _OTHERS_KEPT_SPEED)
        # The clock does not see into the workers.
        if "worker" not in key:
            own = sum(each.probe_seconds for each in taken) if taken else None
            yield _share(f"sb3_share_{key}", what, own, taken, _OTHERS_KEPT_SPEED)


def _mjlab_figures(workload: Workload, key: str, task: str, seconds: float) -> Iterator[Figure]:
    taken = _mjlab_rounds(workload, task, seconds, contextlib.nullcontext())
    what = f"RSL-RL on {task}"
    yield _speed(f"mjlab_probe_{key}", f"{what}: with a log / with no probe", taken, _KEPT_SPEED)
    own = sum(each.probe_seconds for each in taken) if taken else None
    yield _share(f"mjlab_share_{key}", what, own, taken)


def _speed(key: str, what: str, rounds: Sequence[Round], target: float | None) -> Figure:
    """Returns the speeds of both trainings, with the interval of their ratio."""
    if not rounds:
        return Figure(key, what, None, None, RATE, at_least=target)
    env_steps, seconds, plain_seconds, *_ = np.array(rounds).T
    # A median would leave out the few rounds in which a clip is saved, so the times are added up.
    rates = (float(env_steps.sum() / each.sum()) for each in (seconds, plain_seconds))
    interval = harness.ratio_interval(plain_seconds, seconds)
    return Figure(key, what, next(rates), next(rates), RATE, at_least=target, interval=interval)


def _share(
    key: str, training: str, own: float | None, rounds: Sequence[Round], kept: float = _KEPT_SPEED
) -> Figure:
    what = f"{training}: the probe's own CPU time, with its threads / that of the process"
    whole = sum(each.cpu_seconds for each in rounds)
    return Figure(key, what, own, whole, "s", at_most=round(1 - kept, 3))


def _mjlab_rounds(
    workload: Workload, task: str, seconds: float, viewer: contextlib.AbstractContextManager[None]
) -> list[Round]:
    python = workload.pythons.get("--mjlab")
    return _rounds(python, ("mjlab_trainer.py", task), f"RSL-RL on {task}", seconds, viewer)


def _rounds(
    python: str | None,
    words: Sequence[str],
    what: str,
    seconds: float,
    viewer: contextlib.AbstractContextManager[None],
) -> list[Round]:
    """Runs one of this folder's programs in another Python for about so long, if there is one."""
    if python is None:
        return []
    program, pipe = pathlib.Path(__file__).with_name(words[0]), subprocess.PIPE
    print(f"{what}: starting, then {seconds:.0f} s.", file=sys.stderr, flush=True)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryDirectory())
        # Without -P, this folder's modules would hide any of the same names.
        command = [python, "-P", program, *words[1:], _PROBE_NAME, log]
        trainer = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))

        def train(line: str) -> Round:
            assert trainer.stdin is not None and trainer.stdout is not None
            print(line, file=trainer.stdin, flush=True)
            if not (numbers := trainer.stdout.readline().split()):
                raise errors.Error(f"{python} could not run {what}. Does it have that trainer?")
            return Round(*map(float, numbers))

        # The first clip comes with the model, which a run writes only once.
        while not any(pathlib.Path(log, run_folder.CLIPS).glob("*.zip")):
            train("warm")
        with viewer:
            end, rounds = time.monotonic() + seconds, [train("next")]
            while time.monotonic() < end:
                rounds.append(train("next"))
        return [*rounds, train("last")]


@contextlib.contextmanager
def _brax_rounds(
    task: str, steps: int, count: int, log: str | None = None
) -> Iterator[Iterator[Round] | None]:
    """Starts two trainings that are identical to the bit, for so many epochs of so many steps.

    It gives None if Playground is not installed.
    """
    if not importlib.util.find_spec("mujoco_playground"):
        yield None
        return
    from mujoco_playground import wrapper

    env = _playground_task(task)
    with Probe(env.mj_model, _PROBE_NAME, log=log) as probe:
        wraps = probe.wrap(wrapper.wrap_for_brax_training), wrapper.wrap_for_brax_training
        watched, plain = (_epochs(env, wrap, steps, _WARM_ROUNDS + count) for wrap in wraps)

        def train(index: int) -> Round:
            order = (plain, watched) if index % 2 else (watched, plain)
            took = {training: next(training) for training in order}
            (seconds, cpu_seconds), (plain_seconds, _) = took[watched], took[plain]
            return Round(steps * _brax_envs(), seconds, plain_seconds, cpu_seconds)

        print(f"PPO on {task}: compiling, which takes minutes.", file=sys.stderr, flush=True)
        for index in range(_WARM_ROUNDS):
            train(index)
        yield map(train, range(count))
        for training in (watched, plain):
            next(training, None)


def _probe_seconds_in_brax(task: str, count: int, log: str) -> float:
    """Returns the CPU time that a probe adds to so many epochs, with that of its threads.

    Its work is compiled into the trainer's, and the difference of two real trainings is mostly
    noise. So both get the same rows from a task with no physics, and networks with no hidden layer.
    """
    from brax.training.agents.ppo.networks import make_ppo_networks
    from mujoco_playground import wrapper

    env = _WithoutPhysics(_playground_task(task))
    networks = functools.partial(
        make_ppo_networks, policy_hidden_layer_sizes=(), value_hidden_layer_sizes=()
    )

    def cpu_seconds(wrap: Callable[..., Any], finish: Callable[[], None]) -> float:
        total = _WARM_ROUNDS + count
        epochs = _epochs(env, wrap, _LOGGED_EPOCH_STEPS, total, network_factory=networks)
        list(itertools.islice(epochs, _WARM_ROUNDS))
        began = time.process_time()
        list(epochs)
        finish()
        return time.process_time() - began

    with Probe(env.mj_model, _PROBE_NAME, log=log) as probe:
        watched = cpu_seconds(probe.wrap(wrapper.wrap_for_brax_training), probe.close)
    return watched - cpu_seconds(wrapper.wrap_for_brax_training, lambda: None)


class _WithoutPhysics:
    """A Playground task whose state, observation and reward are noise from its actions."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._like = jax.eval_shape(env.reset, jax.random.PRNGKey(0))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, _key: jax.Array) -> Any:
        return jax.tree.map(jnp.zeros_like, self._like)

    def step(self, state: Any, action: jax.Array) -> Any:
        def stirred(array: jax.Array) -> jax.Array:
            return 0.9 * array + jnp.resize(action, array.shape)

        parts = ("qpos", "qvel", "qacc_warmstart", "ctrl")
        data = state.data.replace(**{part: stirred(getattr(state.data, part)) for part in parts})
        return state.replace(data=data, obs=stirred(state.obs), reward=stirred(state.reward))


def _playground_task(task: str) -> Any:
    from mujoco_playground import registry

    return registry.load(task, config_overrides={"impl": "jax"})


def _brax_envs() -> int:
    return 128 if jax.default_backend() == "cpu" else 4096


def _epochs(
    env: Any, wrap: Callable[..., Any], steps: int, count: int, **options: object
) -> Iterator[tuple[float, float]]:
    """Trains on a thread that waits after each epoch. Yields its seconds, and those of the CPU."""
    from brax.training.agents.ppo import train as ppo

    envs = _brax_envs()
    reported: queue.Queue[None] = queue.Queue()

    def report(*_: object) -> None:
        reported.put(None)
        reported.join()

    train = functools.partial(
        ppo.train,
        env,
        wrap_env_fn=wrap,
        num_timesteps=count * envs * steps,
        num_evals=count + 1,
        run_evals=False,
        # Brax resets the envs that it would evaluate with, and these are quickest at that.
        eval_env=_WithoutPhysics(_playground_task("CartpoleBalance")),
        num_eval_envs=1,
        episode_length=1000,
        num_envs=envs,
        unroll_length=20,
        batch_size=envs // 4,
        num_minibatches=4,
        num_updates_per_batch=2,
        normalize_observations=True,
        progress_fn=report,
        **options,
    )
    thread = threading.Thread(target=train, daemon=True)
    thread.start()
    began, cpu_began = time.perf_counter(), time.process_time()
    while thread.is_alive():
        with contextlib.suppress(queue.Empty):
            reported.get(timeout=0.5)
            yield time.perf_counter() - began, time.process_time() - cpu_began
            began, cpu_began = time.perf_counter(), time.process_time()
            count -= 1
            reported.task_done()
    if count > 0:
        raise RuntimeError("The training ended before its time.")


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

"""Follows RSL-RL's runner: its config, its iteration, its checkpoints and its learner's statistics.

An env does not know its runner, but the runner's `learn` is on the stack while it steps the env.
"""

import functools
import inspect
import pathlib
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from batchstudio.probe.recorder import Recorder
from batchstudio.trainers import hooks

# A script may take some steps by itself before it begins to train.
_MAX_SEARCHES = 1000
# The curves of RSL-RL's losses and statistics. Any other loss is `NAME_loss`.
_CURVES = {
    "surrogate": "policy_loss",
    "actor": "policy_loss",
    "critic": "value_loss",
    "entropy": "entropy",
    "Model/mean_policy_entropy": "entropy",
    "Model/mean_policy_std": "action_std",
    "Model/alpha": "alpha",
    "Optimizer/learning_rate": "learning_rate",
    "Optimizer/actor_learning_rate": "learning_rate",
}

_of_closed_recorders = weakref.WeakSet[Callable[..., object]]()


def save_when_learn_fails(recorder: Recorder) -> None:
    """Has what is pending saved when an exception leaves a runner's `learn`, as on any NaN.

    The class is changed until the recorder is closed, since no runner exists before its env does.
    """
    runners = getattr(sys.modules.get("rsl_rl.runners"), "__dict__", {}).values()
    for runner in (each for each in runners if isinstance(each, type) and "learn" in vars(each)):
        own = vars(runner)["learn"]
        runner.learn = functools.wraps(own)(hooks.saving_on_error(recorder, own))
        recorder.at_close(functools.partial(_restore_learn, runner, runner.learn))


def _restore_learn(runner: Any, ours: Callable[..., object]) -> None:
    # Another probe may have wrapped it since. Ours then only passes calls on, until that one goes.
    _of_closed_recorders.add(ours)
    while runner.learn in _of_closed_recorders:
        runner.learn = runner.learn.__wrapped__


class RunnerFinder:
    """Looks for the runner in each step, until it has found it."""

    def __init__(
        self, recorder: Recorder, channel_of: Callable[[str], str] = "obs/{}".format
    ) -> None:
        """`channel_of` returns the channel of one of RSL-RL's groups of observations."""
        self._recorder = recorder
        self._channel_of = channel_of
        self._searches_left = _MAX_SEARCHES

    def before_step(self) -> None:
        if not self._searches_left:
            return
        self._searches_left -= 1
        with self._recorder.faults.contained("follow RSL-RL's count of iterations"):
            for frame, _ in traceback.walk_stack(inspect.currentframe()):
                runner = frame.f_locals.get("self") if frame.f_code.co_name == "learn" else None
                if hasattr(runner, "current_learning_iteration"):
                    self._searches_left = 0
                    self._follow(runner, frame.f_locals.get("it"))
                    return

    def _follow(self, runner: Any, iteration: int | None) -> None:
        first_step = self._recorder.next_step
        # The runner's own attribute is the last iteration in version 6, and the next in version 5.
        first_iteration = int(iteration or runner.current_learning_iteration or 0)
        length = int(runner.cfg["num_steps_per_env"])
        self._recorder.follow(lambda step: first_iteration + max(step - first_step, 0) // length)
        # Older versions have no logger.
        if given := getattr(runner, "logger", runner).log_dir:
            folder = pathlib.Path(given).absolute()
            self._recorder.follow(checkpoints=lambda: folder.glob("model_*.pt"))
        with self._recorder.faults.contained("keep RSL-RL's config"):
            self._describe(runner)
        with self._recorder.faults.contained("keep the curves of RSL-RL's learner"):
            _follow_updates(runner.alg, self._recorder)

    def _describe(self, runner: Any) -> None:
        self._recorder.tag(settings={"agent": runner.cfg})
        self._recorder.tag(policy_obs=list(map(self._channel_of, policy_groups(runner))))
        # Version 5 takes the names of the classes out of its config.
        policy = runner.alg.get_policy()
        parts = {"algorithm": runner.alg, "policy": policy, "distribution": policy.distribution}
        classes = {name: type(part) for name, part in parts.items()}
        self._recorder.tag(settings={"agent.classes": classes})


def policy_groups(runner: Any) -> list[str]:
    """Returns the groups of observations that a runner's policy reads."""
    # The runner has filled in the groups that the user left out.
    groups = runner.cfg["obs_groups"]
    return list(next(groups[name] for name in ("student", "actor", "policy") if name in groups))


def _follow_updates(algorithm: Any, recorder: Recorder) -> None:
    """Gives the recorder the statistics of each update."""
    meter = _PpoMeter(algorithm, recorder) if hasattr(algorithm, "desired_kl") else None

    def log(result: Any, *_: object, **__: object) -> None:
        is_version_5 = not isinstance(result, tuple)
        losses, stats = (result, {}) if is_version_5 else result
        values = {_CURVES.get(name, f"{name}_loss"): value for name, value in losses.items()}
        if is_version_5:
            values["learning_rate"] = algorithm.learning_rate
        elif "entropy" in values:
            # Version 6 reports the loss, which is the entropy with the other sign.
            values["entropy"] = -values["entropy"]
        values |= meter.take() if meter else {}
        values |= {_CURVES[name]: value for name, value in stats.items() if name in _CURVES}
        recorder.log_learner(**values)

    hooks.after(recorder, algorithm, "update", log)


class _PpoMeter:
    """Measures what PPO's `update` does not return: the KL, and the action's standard deviation.

    Nothing waits for the copies to the host. They are done once PPO has read its own losses.
    """

    def __init__(self, ppo: Any, recorder: Recorder) -> None:
        self._policy, self._faults = ppo.get_policy(), recorder.faults
        self._batch: Any = None
        self._kls: list[Any] = []
        self._std: Any = None
        for name in ("mini_batch_generator", "recurrent_mini_batch_generator"):
            batches = functools.partial(self._batches, getattr(ppo.storage, name))
            hooks.replace(recorder, ppo.storage, name, batches)
        recorder.at_close(ppo.optimizer.register_step_pre_hook(self._before_step).remove)
        recorder.at_close(ppo.optimizer.register_step_post_hook(self._after_step).remove)

    def take(self) -> dict[str, float]:
        """Returns the statistics of the update that has just ended."""
        kls, self._kls = [each.tolist() for each in self._kls], []
        return {"kl": sum(kls) / len(kls), "action_std": self._std.tolist()} if kls else {}

    def _batches(self, own: Any, *arguments: object, **options: object) -> Iterator[object]:
        for self._batch in own(*arguments, **options):
            yield self._batch
        self._batch = None

    def _before_step(self, *_: object) -> None:
        # PPO computes this too, but only if its learning rate is adaptive.
        with self._faults.contained("measure the KL of RSL-RL's updates"):
            old = self._batch.old_distribution_params
            # With symmetry, mirrored samples follow the original ones.
            new = [each.detach()[: len(old[0])] for each in self._policy.output_distribution_params]
            self._kls.append(_mean_on_host(self._policy.get_kl_divergence(old, tuple(new))))

    def _after_step(self, *_: object) -> None:
        with self._faults.contained("measure the standard deviation of RSL-RL's actions"):
            self._std = _mean_on_host(self._policy.output_std)


def _mean_on_host(tensor: Any) -> Any:
    return tensor.detach().mean().to("cpu", non_blocking=True)

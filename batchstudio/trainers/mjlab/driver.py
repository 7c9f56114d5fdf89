"""Drives an mjlab env with the policy of the RSL-RL runner that a script has built for it."""

import contextlib
import functools
import pathlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]
from mjlab.managers import event_manager  # pyright: ignore[reportMissingImports]

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.base import long_jobs, patching
from batchstudio.evaluation.driver import MAX_OBS_NUMBERS, Driver, ObsChange, Trial, cued
from batchstudio.history.model.model_arrays import Fields, get_field
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema.arrays import to_numpy
from batchstudio.probe.faults import Faults
from batchstudio.trainers import rsl_rl
from batchstudio.trainers.adapter import Job
from batchstudio.trainers.mjlab import channels

_RANDOM = re.compile(r"rand(n|int)?(_like)?|(uniform|normal|bernoulli)_?")
# No other field of the model is computed from these.
_PLAIN_FIELDS = "geom_friction", "pair_friction", "actuator_gainprm", "actuator_biasprm"
_SET_CONST = event_manager.RecomputeLevel.set_const


class _SharedSeeds(torch.overrides.TorchFunctionMode):
    """Gives envs with one seed the same numbers, in each draw that is for the whole batch."""

    def __init__(self, seeds: "torch.Tensor") -> None:
        super().__init__()
        self._seeds = seeds

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: object,
        arguments: Sequence[object] = (),
        options: Mapping[str, object] | None = None,
    ) -> Any:
        result = function(*arguments, **options or {})
        if _is_random(function) and result.shape[:1] == self._seeds.shape:
            result.copy_(result[self._seeds.to(result.device)])
        return result


@functools.cache
def _is_random(function: Callable[..., Any]) -> bool:
    return bool(_RANDOM.fullmatch(getattr(function, "__name__", "")))


class MjlabDriver(Driver):
    """Takes the runner, whose env has been built but never stepped."""

    def __init__(self, runner: Any, job: Job) -> None:
        self._runner, self._job = runner, job
        self._env = env = runner.env.unwrapped
        self.model, self.num_envs, self.dt = env.sim.mj_model, env.num_envs, float(env.step_dt)
        self.episode_length, self.action_size = env.max_episode_length, runner.env.num_actions
        obs = runner.env.get_observations()
        self._groups = rsl_rl.policy_groups(runner)
        sizes = {g: obs[g][0].numel() for g in self._groups if torch.is_tensor(obs[g])}
        self.obs_sizes = {f"obs/{g}": n for g, n in sizes.items() if 0 < n <= MAX_OBS_NUMBERS}
        self._data = {name: read() for name, read in channels.of_data(env).items()}
        self._inputs = {
            name: read
            for name, read in channels.before_reset(env, Faults()).items()
            if naming.is_command(name) or name.startswith(naming.ENCODER_BIAS)
        }
        self.input_shapes = {name: tuple(read().shape[1:]) for name, read in self._inputs.items()}
        self._counter = env.common_step_counter

    def checkpoints(self, path: pathlib.Path) -> list[pathlib.Path]:
        if not path.is_dir():
            return [path]
        if not (found := list(path.glob("*.pt"))):
            raise errors.Error(f"There is no .pt file in {path}. Give the folder of one run.")
        return sorted(found, key=lambda each: [*map(int, re.findall(r"\d+", each.stem))])

    def load(self, checkpoint: pathlib.Path) -> None:
        try:
            self._runner.load(
                str(checkpoint), load_cfg={"actor": True}, map_location=self._runner.device
            )
        except Exception as error:
            cause = " ".join(errors.describe(error).split())[:300]
            raise errors.Error(
                f"The checkpoint {checkpoint} is damaged, or does not fit the command's task and "
                f"network. Give the command that trained it. {cause}"
            ) from error
        # A curriculum goes by this count, which the checkpoint has set.
        self._counter = self._env.common_step_counter

    def can_vary(self, field: str) -> bool:
        nominal = get_field(self.model, field)
        if "." in field or not hasattr(self._env.sim.wp_model, field) or not np.size(nominal):
            return False
        array = getattr(self._env.sim.wp_model, field)
        return (
            array.ndim > 1
            and array.shape[0] in (1, self.num_envs)
            and (array.numpy()[0].size == np.size(nominal))
        )

    def prepare(self, fields: Collection[str], max_lag: int, steps: int) -> None:
        env, sim = self._env, self._env.sim
        self._max_lag, self._steps = max_lag, steps
        needed = set(fields)
        if not needed <= {*_PLAIN_FIELDS}:
            marked = event_manager.requires_model_fields(recompute=_SET_CONST)(lambda: None)
            needed.update(marked.model_fields)
        sim.expand_model_fields(tuple(sorted(needed - sim.expanded_fields)))
        # Each env was given these when it was built. A trial gives it those of its seed.
        tensors = [self._field(name) for name in sim.expanded_fields] + [env.scene.env_origins]
        tensors += [each.data.encoder_bias for each in env.scene.entities.values()]
        terrain = vars(env.scene.terrain or self)
        tensors += [
            terrain[name] for name in ("terrain_levels", "terrain_types") if name in terrain
        ]
        self._own = [(each, each.clone()) for each in tensors]
        self._recorder = self._job.record(env, (steps + 1) * self.dt)
        self._recorder.tag(policy_obs=[f"obs/{group}" for group in self._groups])
        self._recorder.tag(settings={"agent": self._runner.cfg})
        self._drawn: Fields = {}

    def drawn(self) -> Fields:
        return self._drawn

    def roll(self, trial: Trial) -> Iterator[History]:
        rollout = self._rollout(trial)
        with long_jobs.counting(trial.title, trial.steps, "step") as count:
            for _ in range(trial.steps // self._steps):
                first = self._recorder.next_step
                for _ in range(self._steps):
                    with torch.no_grad():
                        next(rollout)
                    count(1)
                yield self._recorder.history().snapshot(steps=range(first, first + self._steps))

    def _rollout(self, trial: Trial) -> Iterator[None]:
        """Resets the envs, and then takes one step each time that it is asked."""
        wrapped, seeds = self._runner.env, self._tensor(trial.seeds)
        policy = self._runner.get_inference_policy(self._env.device)
        is_shared = len(np.unique(trial.seeds)) < self.num_envs
        seeded = _SharedSeeds(seeds) if is_shared else contextlib.nullcontext()
        self._restore(seeds)
        with seeded, self._hooked(trial, -1):
            obs, _ = wrapped.reset()
        self._env.episode_length_buf[:] = trial.first_age
        policy.reset()
        own = {name: to_numpy(self._field(name)).copy() for name in self._env.sim.expanded_fields}
        self._drawn = self._drawn or own
        fields = trial.edited({each.field: own[each.field] for each in trial.edits})
        self._write(fields, trial.is_rerun)
        changes = {name: ObsChange(*map(self._tensor, each)) for name, each in trial.obs.items()}
        recent: dict[str, torch.Tensor] = {}
        for step in range(trial.steps):
            with seeded, self._hooked(trial, step):
                obs = obs.clone()
                for name, change in changes.items():
                    now = obs[name.removeprefix("obs/")].view(self.num_envs, -1)
                    older = recent.get(name, now.expand(self._max_lag + 1, -1, -1))
                    recent[name] = torch.cat([now[None], older[:-1]])
                    now.copy_(change.seen(recent[name], torch.randn_like(now)))
                for name, forces in trial.cues.forces.items():
                    self._impose(self._data[name], forces[step])
                action = cued(policy(obs), self._tensor(trial.cues.action[step]))
                obs, _, dones, _ = wrapped.step(action)
                policy.reset(dones)
            if trial.is_rerun and dones.any():
                self._write(fields, is_rerun=True)
            yield

    def _restore(self, seeds: "torch.Tensor") -> None:
        env = self._env
        env.common_step_counter = self._counter
        # This sets what a curriculum had reached. A terrain's would move the envs, which is undone.
        env.curriculum_manager.compute(env_ids=torch.arange(self.num_envs, device=env.device))
        for tensor, own in self._own:
            tensor.copy_(own[seeds])
        torch.manual_seed(self._job.seed)

    @contextlib.contextmanager
    def _hooked(self, trial: Trial, step: int) -> Iterator[None]:
        """Imposes the cues of a step while it is taken. The reset is step -1."""
        env, cues = self._env, trial.cues
        end, command = env.termination_manager.compute, env.command_manager.compute

        def push_and_end() -> object:
            self._data["qvel"] += self._tensor(cues.push[step])
            return end()

        def command_and_impose(*arguments: object, **options: object) -> None:
            command(*arguments, **options)
            # The commands that are computed now are those of the next step.
            for name, values in cues.inputs.items():
                self._impose(self._inputs[name](), values[min(step + 1, trial.steps - 1)])
            if cues.state and step >= 0 and np.isfinite(cues.state["time"][step]).any():
                for name in cues.state.keys() & self._data.keys():
                    self._impose(self._data[name], cues.state[name][step])
                env.sim.forward()

        with (
            patching.replaced(env.termination_manager, "compute", push_and_end),
            contextlib.ExitStack() as stack,
            patching.replaced(env.command_manager, "compute", command_and_impose),
            patching.replaced(env.curriculum_manager, "compute", lambda *_, **__: None),
        ):
            # The manager is still called, since the row's state is taken right after that.
            for mode in ("step", "interval") if trial.is_rerun else ():
                for name in env.event_manager.active_terms.get(mode, ()):
                    term = env.event_manager.get_term_cfg(name)
                    stack.enter_context(patching.replaced(term, "func", lambda *_, **__: None))
            yield

    def _impose(self, tensor: "torch.Tensor", cue: np.ndarray) -> None:
        # A command that all envs share cannot be written to, and needs no cue.
        if 0 not in tensor.stride() and not np.isnan(cue).all():
            tensor.copy_(cued(tensor, self._tensor(cue).view(tensor.shape)))

    def _write(self, fields: Fields, is_rerun: bool) -> None:
        for name, values in fields.items():
            self._field(name).copy_(self._tensor(values))
        # The fields of a rerun come with those that training computed from them.
        if not (is_rerun or fields.keys() <= {*_PLAIN_FIELDS}):
            self._env.sim.recompute_constants(_SET_CONST)
            self._env.sim.forward()

    def _field(self, name: str) -> "torch.Tensor":
        return getattr(self._env.sim.model, name)[:]

    def _tensor(self, array: np.ndarray) -> "torch.Tensor":
        return torch.as_tensor(array, device=self._env.device)

"""Drives the task and the network that a script has given to Brax's `train`."""

import contextlib
import importlib
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training import checkpoint as saved
from brax.training import types
from brax.training.acme import running_statistics

from batchstudio import errors
from batchstudio.base import patching
from batchstudio.evaluation import driver
from batchstudio.evaluation.jax_driver import Arrays, JaxDriver
from batchstudio.history.forward import MujocoPass
from batchstudio.history.model import jax_models, playground_internals
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import Models
from batchstudio.history.origin import SETTINGS, Origin, Signals
from batchstudio.history.setup import TrainingSetup
from batchstudio.probe import configs
from batchstudio.trainers import brax
from batchstudio.trainers.adapter import Job
from batchstudio.trainers.workarounds import apply_workarounds

# These wrappers do what a driver does itself: they batch, count and reset.
_TRAINING_WRAPPERS = "Vmap", "Episode", "AutoReset"


class BraxDriver(JaxDriver):
    """Takes the name of the trainer's module, and the arguments of its `train`."""

    def __init__(self, module: str, arguments: Mapping[str, Any], job: Job) -> None:
        apply_workarounds()
        layers = brax.layers(arguments["environment"])
        names = [type(each).__name__ for each in layers]
        wrapping = [i for i, name in enumerate(names) if any(w in name for w in _TRAINING_WRAPPERS)]
        self._env = env = layers[max(wrapping, default=-1) + 1]
        description = brax.description_of(layers[0])
        self._repeat = (description.action_repeat or 1) if wrapping else arguments["action_repeat"]
        self._model = base = env.mjx_model if hasattr(env, "mjx_model") else env.sys
        self.action_size = env.action_size
        length = arguments["episode_length"]
        self.episode_length = length and -(-length // self._repeat)
        count = job.num_envs(driver.default_num_envs(jax.default_backend() != "cpu"))
        fields, shown = {}, {}
        if randomise := arguments["randomization_fn"]:
            keys = jax.random.split(jax.random.fold_in(jax.random.PRNGKey(job.seed), 1), count)
            batched, in_axes = randomise(base, rng=keys)
            fields = jax_models.batched_fields(batched, in_axes)
            shown = jax_models.changed_in_all(base, batched, count, fields)
            nominal = jax_models.by_name(base)
            self._model = batched.tree_replace({name: nominal[name] for name in fields})
        # A task that was wrapped by the script has its draws in the wrapper.
        for name, values in description.fields.items():
            if name not in fields:
                fields[name] = jnp.asarray(values)[np.arange(count) % len(values)]
        self._drawn = shown | jax.device_get(fields)
        settings = configs.flattened(description.settings)
        origin = Origin(
            Models(lambda: description.model, lambda: self._drawn, np.arange(count)),
            MujocoPass(),
            task=str(description.task),
            backend="warp" if "warp" in str(getattr(base, "impl", "")).lower() else "mjx",
            dt=float(env.dt) * self._repeat,
            seed=job.seed,
            components=description.components,
            signals=Signals(sees_obs=True, has_truncated=True),
            tags={SETTINGS: settings},
            setup=TrainingSetup(settings=settings),
        )
        super().__init__(origin, self._model, fields, job.seed)
        self._make_network(module, arguments)

    def _make_network(self, module: str, arguments: Mapping[str, Any]) -> None:
        """Builds the networks as `train` does."""
        shapes = jax.tree.map(lambda each: each.shape[1:], self._first.obs)
        # SAC's networks take the size of a flat observation.
        size = shapes if isinstance(shapes, Mapping) or ".ppo." in module else shapes[-1]
        normalise = types.identity_observation_preprocessor
        if arguments["normalize_observations"]:
            normalise = running_statistics.normalize
        networks = arguments["network_factory"](
            size, self.action_size, preprocess_observations_fn=normalise
        )
        own = importlib.import_module(module.removesuffix("train") + "networks")
        self._make_policy = own.make_inference_fn(networks)

    def checkpoints(self, path: pathlib.Path) -> list[pathlib.Path]:
        steps = [each for each in path.glob("*") if each.name.isdecimal() and each.is_dir()]
        return sorted(steps, key=lambda each: int(each.name)) or [path]

    def load(self, checkpoint: pathlib.Path) -> None:
        try:
            params = jax.tree.map(np.asarray, tuple(saved.load(str(checkpoint.absolute()))[:2]))
        except Exception as error:
            raise errors.Error(
                f"{checkpoint} is no whole checkpoint of Brax's. "
                + errors.describe(error).splitlines()[0]
            ) from error
        obs = jax.tree.map(lambda each: jnp.zeros(each.shape[1:], each.dtype), self._first.obs)
        try:
            action, _ = jax.eval_shape(self.act, params, obs, (), jax.random.PRNGKey(0))
            if action.shape != (self.action_size,):
                raise ValueError(f"it gives actions of the shape {action.shape}")
        except Exception as error:
            raise errors.Error(
                f"The checkpoint {checkpoint} does not fit the command's task and network: "
                f"{errors.describe(error).splitlines()[0]}. Give the command that trained it."
            ) from error
        self.params = params

    def drawn(self) -> Fields:
        return self._drawn

    def with_model(self, own: Arrays) -> contextlib.AbstractContextManager[object]:
        env, stack = self._env, contextlib.ExitStack()
        model = self._model.tree_replace(own)
        if playground_internals.can_swap_model(env):
            stack.enter_context(playground_internals.swapped_model(env, model))
        elif hasattr(env, "sys"):
            stack.enter_context(patching.replaced(env.unwrapped, "sys", model))
        return stack

    def can_vary(self, field: str) -> bool:
        has_place = playground_internals.can_swap_model(self._env) or hasattr(self._env, "sys")
        return has_place and super().can_vary(field)

    def data_of(self, state: Any) -> Any:
        return brax.data_of(state)

    def reset(self, key: jax.Array) -> Any:
        return self._env.reset(key)

    def step(self, state: Any, action: jax.Array) -> Any:
        if self._repeat == 1:
            return self._env.step(state, action)

        def once(state: Any, _: None) -> tuple[Any, jax.Array]:
            state = self._env.step(state, action)
            return state, state.reward

        state, rewards = jax.lax.scan(once, state, length=self._repeat)
        return state.replace(reward=rewards.sum())

    def act(self, params: Any, obs: Any, memory: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        if params is None:
            return jnp.zeros(self.action_size), memory
        return self._make_policy(params, deterministic=True)(obs, key)[0], memory

"""A policy in an ONNX file, as Playground, RSL-RL, Isaac Lab and mjlab export them."""

import math
import pathlib
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.rl import choices
from batchstudio.rl.policies import onnx_metadata
from batchstudio.rl.policies.checkpoints import StoredPolicy
from batchstudio.steppers.env import Env

if TYPE_CHECKING:
    from batchstudio.rl.policies.onnx_graph import Graph

_Arrays = dict[str, jax.Array]


class OnnxPolicy(StoredPolicy):
    """Runs an ONNX file inside the step. Its memory starts each episode as zeros."""

    def __init__(self, path: pathlib.Path, env: Env, obs_key: str | None) -> None:
        """`path` is a file, or a folder whose newest file is taken."""
        self.newest_wanted = path.is_dir()
        self._env, self._obs_key = env, obs_key
        self._fitting_metadata: dict[str, str] = {}
        self._adopt(*_read(path))

    def offered(self) -> list[pathlib.Path]:
        return choices.onnx_files_in(self.path.parent)

    def load(self, path: pathlib.Path) -> None:
        path, graph = _read(path)
        if graph.signature() != self._graph.signature():
            raise errors.Error(
                f"{path} has another network than {self.path}. Start again with it as --policy."
            )
        self._adopt(path, graph)

    def initial_memory(self) -> _Arrays:
        return {name: jnp.zeros(shape) for name, shape in self._graph.memory.items()}

    def act(
        self, params: Sequence[jax.Array], obs: Any, memory: _Arrays, rng: jax.Array
    ) -> tuple[jax.Array, _Arrays]:
        graph = self._graph
        inputs = {name: self._input(obs, name, shape) for name, shape in graph.obs.items()}
        action, *remembered = map(jnp.asarray, graph.run(params, inputs | memory))
        if action.size != self._env.action_size:
            raise errors.Error(
                f"{self.path} is for another task: it gives {action.size} actions, but this task "
                f"takes {self._env.action_size}. Give the --env that it was trained on."
            )
        pairs = zip(graph.memory.items(), remembered, strict=True)
        return action.ravel(), {name: value.reshape(shape) for (name, shape), value in pairs}

    def _adopt(self, path: pathlib.Path, graph: "Graph") -> None:
        # The check compiles, and the files of one run all have the same metadata.
        if graph.metadata != self._fitting_metadata:
            onnx_metadata.check(path, graph.metadata, self._env)
            self._fitting_metadata = graph.metadata
        self.path, self._graph, self.params = path, graph, jax.device_put(graph.weights)
        self._check_weights(graph.learnt_weights())

    def _input(self, obs: Any, name: str, shape: tuple[int, ...]) -> jax.Array:
        """Returns the observation that an input of the network takes."""
        offered: Mapping[str, jax.Array] = obs if isinstance(obs, Mapping) else {"obs": obs}
        if self._obs_key is not None:
            (key,) = validation.names_among("observation", [self._obs_key], offered)
            offered = {key: offered[key]}
        elif len(self._graph.obs) > 1:
            (key,) = validation.names_among(f"observation for {self.path.name}:", [name], offered)
            offered = {key: offered[key]}
        sizes = {key: getattr(value, "size", 0) for key, value in offered.items()}
        fitting = [key for key, size in sizes.items() if size == math.prod(shape)]
        if not fitting and len(shape) > 1 and math.prod(shape[1:]) in sizes.values():
            raise errors.Error(
                f"{self.path} takes a batch of {shape[0]} envs. Export it with a batch of 1."
            )
        if not fitting:
            has = ", ".join(f"{key} has {size}" for key, size in sizes.items())
            raise errors.Error(
                f"{self.path} is for another task: it takes {math.prod(shape)} observations, but "
                f"this task's {has}. Give the --env that it was trained on."
            )
        if len(fitting) > 1:
            raise errors.Error(
                f"{self.path} takes {math.prod(shape)} observations, and several have that size: "
                f"{', '.join(fitting)}. Name one with --policy-obs (in Python, policy_obs=)."
            )
        return jnp.asarray(offered[fitting[0]], float).reshape(shape)


def _read(path: pathlib.Path) -> tuple[pathlib.Path, "Graph"]:
    from batchstudio.rl.policies.onnx_graph import Graph

    if path.is_dir():
        if not (paths := choices.onnx_files_in(path)):
            raise errors.Error(f"There is no {choices.ONNX_SUFFIX} file in {path}.")
        # Training may still be writing the newest file.
        if len(paths) > 1:
            try:
                return _read(paths[-1])
            except errors.Error as error:
                warnings.warn(f"{error} {paths[-2].name} is used instead.", stacklevel=2)
                paths.pop()
        path = paths[-1]
    return path.absolute(), Graph(path)

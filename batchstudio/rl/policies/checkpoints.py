"""Policies from files, whose weights can be swapped: their base class, and Brax's checkpoints.

Brax's own `load_policy` fails on the files that Brax writes, so its networks are rebuilt here.
"""

import abc
import importlib
import math
import pathlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from batchstudio import errors
from batchstudio.base.env import PolicyMemory
from batchstudio.history.recording import files
from batchstudio.rl import choices
from batchstudio.steppers.task import Actor

_Shapes: TypeAlias = "tuple[int, ...] | dict[str, _Shapes]"
"""The shape of an observation, or the shapes of a dict of observations."""


class StoredPolicy(Actor):
    """A checkpoint of Brax's, or an ONNX file.

    Attributes:
        path: The checkpoint in use.
        newest_wanted: Whether the user named its folder, rather than this one checkpoint.
        problem: What is wrong with its weights, if anything.
    """

    path: pathlib.Path
    newest_wanted: bool
    problem = ""

    @abc.abstractmethod
    def offered(self) -> list[pathlib.Path]:
        """Returns the checkpoints of its kind that are beside it, the oldest first."""

    @abc.abstractmethod
    def load(self, path: pathlib.Path) -> None:
        """Switches to another checkpoint of the same network, from the next step on."""

    def _check_weights(self, weights: Iterable[np.ndarray]) -> None:
        """Warns if the weights are not finite. The policy still runs, to show what it does."""
        count = sum(np.count_nonzero(~np.isfinite(each)) for each in weights)
        self.problem = ""
        if count:
            self.problem = (
                f"The weights of {self.path} are not finite, with NaN or infinity in {count:,}. "
                "Training had diverged by then, so give an earlier checkpoint."
            )
            warnings.warn(self.problem, stacklevel=4)


class CheckpointPolicy(StoredPolicy):
    """The policy of a Brax PPO or SAC checkpoint, with its normaliser."""

    def __init__(self, path: pathlib.Path, action_size: int, stochastic: bool) -> None:
        self.path, algorithm, config = choices.checkpoint_at(path)
        self._config: dict[str, Any] = config
        self.newest_wanted = self.path != path.absolute()
        self._action_size, self._stochastic = action_size, stochastic
        try:
            self._obs_shapes = _shapes(self._config["observation_size"])
            self._make_policy = _inference(algorithm, self._config, self._obs_shapes)
        except (KeyError, TypeError, ValueError) as error:
            raise errors.Error(
                f"The network of {self.path} is not one of Brax's own: {errors.describe(error)}. "
                "Load it in a function of yours, and give that as --policy file.py:function."
            ) from error
        self.params = _weights(self.path)
        self._check_weights(self._in_use(self.params))

    def offered(self) -> list[pathlib.Path]:
        return choices.checkpoints_in(self.path.parent)

    def load(self, path: pathlib.Path) -> None:
        path, _, config = choices.checkpoint_at(path)
        params = _weights(path)
        if _network_signature(config, params) != _network_signature(self._config, self.params):
            raise errors.Error(
                f"The checkpoint {path} has another network than {self.path}. "
                "Start again with it as --policy."
            )
        self.path, self.params = path, params
        self._check_weights(self._in_use(params))

    def act(
        self, params: Any, obs: Any, memory: PolicyMemory, rng: jax.Array
    ) -> tuple[jax.Array, PolicyMemory]:
        wanted, given = self._obs_shapes, _shapes_of(obs)
        if isinstance(wanted, dict):
            # The critic may have had observations that the policy never sees.
            key = self._obs_key
            fits = isinstance(given, dict) and given.get(key) == wanted.get(key)
        else:
            fits = given == wanted
        if not fits or self._config["action_size"] != self._action_size:
            raise errors.Error(
                f"The checkpoint {self.path} is for another task: it has observation size "
                f"{_text(wanted)} and action size {self._config['action_size']}, but this task has "
                f"{_text(given)} and {self._action_size}. Give the --env that it was trained on."
            )
        return self._make_policy(params, deterministic=not self._stochastic)(obs, rng)[0], memory

    @property
    def _obs_key(self) -> str:
        """The observation that the policy takes, if the task has a dict of them."""
        return self._config["network_factory_kwargs"].get("policy_obs_key", "state")

    def _in_use(self, params: Any) -> list[np.ndarray]:
        """Returns the weights that the action depends on. The normaliser has the critic's too."""
        normaliser, network = params
        moments = (
            [normaliser.mean, normaliser.std] if self._config["normalize_observations"] else []
        )
        own = [each.get(self._obs_key) if isinstance(each, Mapping) else each for each in moments]
        return jax.tree.leaves((own, network))


def _weights(path: pathlib.Path) -> Any:
    """Returns the normaliser and the policy's weights, on the device."""
    import tensorstore
    from brax.training import checkpoint

    plain = files.plain_path(path)
    try:
        # Read every key first to find damage. When one of Orbax's reads fails, it abandons the
        # others, and each of them then prints a traceback.
        if (path / "manifest.ocdbt").exists():
            base = {"driver": "file", "path": f"{plain}/"}
            stored = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
            for key in stored.list().result():
                stored.read(key).result()
        normaliser, policy, *_ = checkpoint.load(str(plain))
    except Exception as error:
        raise errors.Error(
            f"The checkpoint {path} is cut off or damaged: its weights cannot be read. "
            "Copy it again, or give an earlier one."
        ) from error
    return jax.device_put(jax.tree.map(np.asarray, (normaliser, policy)))


def _inference(algorithm: str, config: dict[str, Any], obs_shapes: _Shapes) -> Callable[..., Any]:
    """Rebuilds the networks, and returns Brax's `make_policy(params, deterministic)` for them."""
    from brax.training import networks, types
    from brax.training.acme import running_statistics

    module = importlib.import_module(f"brax.training.agents.{algorithm}.networks")
    # The weight initialisers are saved as null. They are not needed for trained weights.
    settings = {k: v for k, v in config["network_factory_kwargs"].items() if "kernel_init" not in k}
    if "activation" in settings:
        settings["activation"] = networks.ACTIVATION[settings["activation"]]
    normalise = config["normalize_observations"]
    settings["preprocess_observations_fn"] = (
        running_statistics.normalize if normalise else types.identity_observation_preprocessor
    )
    size = obs_shapes if isinstance(obs_shapes, dict) else obs_shapes[-1]
    make_networks = getattr(module, f"make_{algorithm}_networks")
    return module.make_inference_fn(make_networks(size, config["action_size"], **settings))


def _network_signature(config: dict[str, Any], params: Any) -> object:
    """Returns what two checkpoints must share for one compiled program to serve both."""
    settings = {k: v for k, v in config["network_factory_kwargs"].items() if "init" not in k}
    leaves, tree = jax.tree.flatten(params)
    return settings, config["normalize_observations"], tree, [(a.shape, a.dtype) for a in leaves]


def _shapes(saved: int | list[int] | Mapping[str, Any]) -> _Shapes:
    """Returns a saved `observation_size` as a shape, or as a dict of shapes."""
    if isinstance(saved, Mapping):
        if isinstance(saved.get("shape"), list):
            return tuple(saved["shape"])
        return {key: _shapes(value) for key, value in saved.items()}
    return tuple(np.atleast_1d(saved).tolist())


def _shapes_of(obs: Any) -> _Shapes:
    if isinstance(obs, Mapping):
        return {key: _shapes_of(value) for key, value in obs.items()}
    return np.shape(obs)


def _text(shapes: _Shapes) -> str:
    if isinstance(shapes, dict):
        return "{" + ", ".join(f"{key}: {_text(value)}" for key, value in shapes.items()) + "}"
    return str(math.prod(shapes))

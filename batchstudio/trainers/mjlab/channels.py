"""Where mjlab keeps each channel of a row. This file has every use of its private names."""

import functools
import operator
from typing import TYPE_CHECKING, Any

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.ring.torch_library import as_tensor
from batchstudio.history.schema import channels as naming
from batchstudio.probe import inputs
from batchstudio.probe.faults import Faults
from batchstudio.probe.inputs import Keeps
from batchstudio.probe.torch_snapshots import Reader, Tensors

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]
    from mjlab.managers import CommandTerm  # pyright: ignore[reportMissingImports]
    from mjlab.utils.spaces import Space  # pyright: ignore[reportMissingImports]

ON_REWARD_TERM = "_check_term_shape"
"""The reward manager's method that gets each term's name and value, before a NaN is zeroed."""

# Each of these two is read as one `[envs, terms]` tensor.
_REWARD_TERMS, _METRICS_TERMS = naming.REWARD_TERMS, "the metrics manager's terms"
_UNWEIGHTED = "the value of the reward's term "
_TERRAIN = {"terrain_level": "terrain_levels", "terrain_type": "terrain_types"}


def of_data(env: "ManagerBasedRlEnv") -> dict[str, Reader]:
    """Returns a reader for each part of Warp's state, and for each of its counters."""
    arrays = inputs.named_values(env.sim.mj_model, env.sim.wp_data, {})
    # This shares Warp's memory. mjlab never moves that, because its CUDA graphs point to it.
    tensors = {name: as_tensor(array) for name, array in arrays.items()}
    return {name: functools.partial(tensors.__getitem__, name) for name in tensors}


def before_reset(env: "ManagerBasedRlEnv", faults: Faults) -> dict[str, Reader]:
    """Returns a reader for each channel that an event or a reset may change."""
    found: dict[str, Reader] = {"action": lambda: env.action_manager.action}
    with faults.contained("record mjlab's commands"):
        for name in env.command_manager.active_terms:
            term = env.command_manager.get_term(name)
            found[f"commands/{name}"] = read = functools.partial(getattr, term, "command")
            # The window draws the first command of each of these kinds.
            kinds = " ".join(each.__name__ for each in type(term).__mro__)
            if "VelocityCommand" in kinds:
                found.setdefault("command", read)
            elif "LiftingCommand" in kinds:
                found.setdefault(naming.COMMAND_GOAL, read)
            elif "MotionCommand" in kinds:
                found.setdefault(naming.COMMAND_QPOS, functools.partial(_reference, env, term))
            for metric in term.metrics:
                found[f"metrics/{name}/{metric}"] = functools.partial(_metric, term, metric)
    with faults.contained("record the bias of mjlab's encoders"):
        for name, entity in env.scene.entities.items():
            if entity.data.encoder_bias.numel():
                read = functools.partial(getattr, entity.data, "encoder_bias")
                found[naming.ENCODER_BIAS + name] = read
    with faults.contained("record mjlab's terrain levels"):
        for name, attribute in _TERRAIN.items():
            # A plane has no levels.
            if hasattr(env.scene.terrain, attribute):
                found[name] = functools.partial(getattr, env.scene.terrain, attribute)
    return found


def after_step(env: "ManagerBasedRlEnv", faults: Faults) -> dict[str, Reader]:
    """Returns a reader for each channel that keeps its value from before the reset."""
    found: dict[str, Reader] = {_REWARD_TERMS: lambda: env.reward_manager._step_reward}
    with faults.contained("record mjlab's metrics"):
        if env.metrics_manager.active_terms:
            found[_METRICS_TERMS] = lambda: env.metrics_manager._step_values
    with faults.contained("record the reasons why mjlab's episodes end"):
        manager = env.termination_manager
        for name in manager.active_terms:
            found[naming.TERMINATIONS + name] = functools.partial(manager.get_term, name)
    return found


class Terms:
    """The terms of the reward and metrics managers. It does not refer to the env.

    mjlab replaces a reward term's NaN or infinity with 0. So the value that each term's function
    has returned is copied too, and takes the place of that 0 in the term's channel.

    Attributes:
        unweighted: Those values, for the terms that this step has computed.
    """

    def __init__(self, env: "ManagerBasedRlEnv", faults: Faults) -> None:
        self.unweighted: Tensors = {}
        self._zeros = torch.zeros(env.num_envs, device=env.device)
        self._rewards: list[str] = []
        self._metrics: list[str] = []
        with faults.contained("name the terms of mjlab's reward and metrics"):
            self._rewards += env.reward_manager.active_terms
            self._metrics += env.metrics_manager.active_terms

    def readers(self) -> dict[str, Reader]:
        return {_UNWEIGHTED + term: functools.partial(self._read, term) for term in self._rewards}

    def as_channels(self, copied: Tensors) -> Tensors:
        """Returns what this file's readers have given, with one channel for each term."""
        arrays = dict(copied)
        arrays |= {name: arrays[name].int() for name in _TERRAIN if name in arrays}
        unweighted = [arrays.pop(_UNWEIGHTED + term) for term in self._rewards]
        if (weighted := arrays.pop(_REWARD_TERMS, None)) is not None and unweighted:
            values = torch.stack(unweighted, dim=1)
            columns = torch.where(values.isfinite(), weighted, values).unbind(1)
            names = (naming.REWARD_TERMS + term for term in self._rewards)
            arrays |= zip(names, columns, strict=True)
        if (metrics := arrays.pop(_METRICS_TERMS, None)) is not None:
            names = (f"metrics/{term}" for term in self._metrics)
            arrays |= zip(names, metrics.unbind(1), strict=True)
        return arrays

    def _read(self, term: str) -> "torch.Tensor":
        value = self.unweighted.get(term, self._zeros)
        # Other types cannot be NaN, and would each need an operation to be converted.
        return value if value.is_floating_point() else self._zeros


class Observations:
    """Reads the observations that a step has returned.

    Attributes:
        newest: The groups of observations. Until the first step, they are zeros.
    """

    def __init__(self, env: "ManagerBasedRlEnv", faults: Faults, keeps: Keeps) -> None:
        self._keeps = keeps
        self.newest: dict[str, torch.Tensor | dict[str, torch.Tensor]] = {}
        self._keys: dict[str, tuple[str, ...]] = {}
        with faults.contained("record mjlab's observations"):
            # Computing them here would draw their noise, and so change the training.
            for group, space in env.observation_space.spaces.items():
                self.newest[group] = self._zeros(env, space, group)

    def readers(self) -> dict[str, Reader]:
        return {name: functools.partial(self._read, keys) for name, keys in self._keys.items()}

    def _zeros(self, env: "ManagerBasedRlEnv", space: "Space", *keys: str) -> Any:
        if hasattr(space, "spaces"):
            return {key: self._zeros(env, each, *keys, key) for key, each in space.spaces.items()}
        name = naming.OFFERED + "/".join(["obs", *keys])
        if not self._keeps(name, torch.empty(space.shape, device="meta")):
            return None
        self._keys[name] = keys
        return torch.zeros(space.shape, device=env.device)

    def _read(self, keys: tuple[str, ...]) -> "torch.Tensor":
        return functools.reduce(operator.getitem, keys, self.newest)


def _metric(term: "CommandTerm", name: str) -> "torch.Tensor":
    value = term.metrics[name]
    # One that begins as whole numbers may be replaced by fractions.
    return value if value.is_floating_point() else value.float()


def _reference(env: "ManagerBasedRlEnv", term: "CommandTerm") -> "torch.Tensor":
    """Returns the pose of a reference motion as a `qpos`."""
    indexing = term.robot.indexing
    qpos = env.sim.data.qpos.clone()
    root = torch.cat([term.body_pos_w[:, 0], term.body_quat_w[:, 0]], dim=1)
    qpos[:, indexing.free_joint_q_adr] = root
    qpos[:, indexing.joint_q_adr] = term.joint_pos
    return qpos

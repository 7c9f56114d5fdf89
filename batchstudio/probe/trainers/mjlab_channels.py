"""Finds the channels of a row in an mjlab env's managers. It has every use of a private name."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.schema import channels as naming
from batchstudio.probe.faults import Faults
from batchstudio.probe.torch_snapshots import Reader, Tensors

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]
    from mjlab.managers import CommandTerm  # pyright: ignore[reportMissingImports]
    from mjlab.utils.spaces import Space  # pyright: ignore[reportMissingImports]

_REWARD_TERMS = "metrics/reward"


def readers(env: "ManagerBasedRlEnv", faults: Faults) -> dict[str, Reader]:
    """Returns a reader for each channel. The reward's terms are read as one."""
    found: dict[str, Reader] = {
        "action": lambda: env.action_manager.action,
        _REWARD_TERMS: lambda: env.reward_manager._step_reward,
    }
    with faults.contained("record the reasons why mjlab's episodes end"):
        manager = env.termination_manager
        for name in manager.active_terms:
            found[naming.TERMINATIONS + name] = functools.partial(manager.get_term, name)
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
    return found


class Observations:
    """Reads the observations that a step has returned.

    Attributes:
        newest: The groups of observations. Until the first step, they are zeros.
    """

    def __init__(self, env: "ManagerBasedRlEnv", faults: Faults) -> None:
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
        self._keys[naming.OFFERED + "/".join(["obs", *keys])] = keys
        return torch.zeros(space.shape, device=env.device)

    def _read(self, keys: tuple[str, ...]) -> "torch.Tensor":
        return functools.reduce(operator.getitem, keys, self.newest)


def reward_terms(env: "ManagerBasedRlEnv", faults: Faults) -> list[str]:
    with faults.contained("name the terms of mjlab's reward"):
        return list(env.reward_manager.active_terms)
    return []


def with_reward_terms(arrays: Tensors, terms: Sequence[str]) -> Tensors:
    """Returns the arrays with one channel for each term of the reward."""
    if _REWARD_TERMS not in arrays or arrays[_REWARD_TERMS].shape[1:] != (len(terms),):
        return arrays
    columns = zip(terms, arrays.pop(_REWARD_TERMS).unbind(1), strict=True)
    return arrays | {f"{_REWARD_TERMS}/{term}": column for term, column in columns}


def component_names(env: "ManagerBasedRlEnv", faults: Faults) -> dict[str, list[str]]:
    """Names the observations, and the action, which is not in the actuators' order."""
    found: dict[str, list[str]] = {}
    with faults.contained("name the parts of mjlab's observations"):
        manager = env.observation_manager
        for group, terms in manager.active_terms.items():
            shapes = manager.group_obs_term_dim[group]
            if all(len(shape) == 1 for shape in shapes):
                parts = (_numbered(term, int(n)) for term, (n,) in zip(terms, shapes, strict=True))
                found[f"obs/{group}"] = list(itertools.chain(*parts))
    names: list[str] = []
    with faults.contained("name the parts of mjlab's action"):
        manager = env.action_manager
        for term, size in zip(manager.active_terms, manager.action_term_dim, strict=True):
            targets = getattr(manager.get_term(term), "target_names", ())
            names += targets if len(targets) == size else _numbered(term, size)
    return found | {"action": names}


def _reference(env: "ManagerBasedRlEnv", term: "CommandTerm") -> "torch.Tensor":
    """Returns the pose of a reference motion as a `qpos`."""
    indexing = term.robot.indexing
    qpos = env.sim.data.qpos.clone()
    root = torch.cat([term.body_pos_w[:, 0], term.body_quat_w[:, 0]], dim=1)
    qpos[:, indexing.free_joint_q_adr] = root
    qpos[:, indexing.joint_q_adr] = term.joint_pos
    return qpos


def _numbered(name: str, size: int) -> list[str]:
    return [name] if size == 1 else [f"{name}.{index}" for index in range(size)]

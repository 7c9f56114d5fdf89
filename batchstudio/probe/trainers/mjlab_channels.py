"""Finds the channels of a row in an mjlab env's managers. It has every use of a private name."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.schema import channels as naming
from batchstudio.probe.faults import Faults
from batchstudio.probe.trainers.snapshots import Reader, Tensors

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]
    from mjlab.managers import CommandTerm  # pyright: ignore[reportMissingImports]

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
    """Returns the names of the action's numbers, which are not in the actuators' order."""
    names: list[str] = []
    with faults.contained("name the parts of mjlab's action"):
        manager = env.action_manager
        for term, size in zip(manager.active_terms, manager.action_term_dim, strict=True):
            targets = getattr(manager.get_term(term), "target_names", ())
            names += targets if len(targets) == size else _numbered(term, size)
    return {"action": names}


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

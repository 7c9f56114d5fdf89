"""Reads the channels of a row from an mjlab env's managers. It has every use of a private name."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch  # pyright: ignore[reportMissingImports]

from batchstudio import errors
from batchstudio.history.schema import channels as naming
from batchstudio.probe.faults import Faults

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]
    from mjlab.managers import CommandTerm  # pyright: ignore[reportMissingImports]

Tensors = dict[str, "torch.Tensor"]


class Channels:
    """The channels of one env. If mjlab no longer has what one needs, only that one is lost."""

    def __init__(self, env: "ManagerBasedRlEnv", faults: Faults) -> None:
        self._env = env
        self._faults = faults
        self._readers: dict[str, Callable[[], Tensors]] = {
            "the action": lambda: {"action": env.action_manager.action.clone()},
            "the reasons why episodes end": self._terminations,
            "the reward's terms": self._reward_terms,
        }
        with faults.contained("record mjlab's commands"):
            self._add_commands()

    def read(self) -> Tensors:
        """Returns copies of the channels, which mjlab's reset does not change."""
        found: Tensors = {}
        for what, reader in list(self._readers.items()):
            try:
                found |= reader()
            except Exception as error:
                del self._readers[what]
                self._faults.log_once(
                    what,
                    f"batchstudio cannot read {what} from this version of mjlab, and records the "
                    f"rest. {errors.describe(error)}",
                )
        return found

    def component_names(self) -> dict[str, list[str]]:
        """Returns the names of the action's numbers, which are not in the actuators' order."""
        names: list[str] = []
        with self._faults.contained("name the parts of mjlab's action"):
            manager = self._env.action_manager
            for term, size in zip(manager.active_terms, manager.action_term_dim, strict=True):
                targets = getattr(manager.get_term(term), "target_names", ())
                names += targets if len(targets) == size else _numbered(term, size)
        return {"action": names}

    def _terminations(self) -> Tensors:
        manager = self._env.termination_manager
        terms = manager.active_terms
        copies = torch.stack([manager.get_term(term) for term in terms]).unbind() if terms else ()
        return {naming.TERMINATIONS + term: copy for term, copy in zip(terms, copies, strict=True)}

    def _reward_terms(self) -> Tensors:
        manager = self._env.reward_manager
        columns = zip(manager.active_terms, manager._step_reward.clone().unbind(1), strict=True)
        return {f"metrics/reward/{term}": column for term, column in columns}

    def _add_commands(self) -> None:
        """Adds each command, and the first of each kind that the window can draw."""
        manager = self._env.command_manager
        for name in manager.active_terms:
            term = manager.get_term(name)
            self._readers[f"the command {name}"] = functools.partial(
                _command, f"commands/{name}", term
            )
            kinds = " ".join(each.__name__ for each in type(term).__mro__)
            if "VelocityCommand" in kinds:
                reader = functools.partial(_command, "command", term)
                self._readers.setdefault("the commanded velocity", reader)
            elif "LiftingCommand" in kinds:
                reader = functools.partial(_command, naming.COMMAND_GOAL, term)
                self._readers.setdefault("the goal", reader)
            elif "MotionCommand" in kinds:
                reader = functools.partial(self._reference_pose, term)
                self._readers.setdefault("the reference motion", reader)

    def _reference_pose(self, term: "CommandTerm") -> Tensors:
        indexing = term.robot.indexing
        qpos = self._env.sim.data.qpos.clone()
        root = torch.cat([term.body_pos_w[:, 0], term.body_quat_w[:, 0]], dim=1)
        qpos[:, indexing.free_joint_q_adr] = root
        qpos[:, indexing.joint_q_adr] = term.joint_pos
        return {naming.COMMAND_QPOS: qpos}


def _command(channel: str, term: "CommandTerm") -> Tensors:
    return {channel: term.command.clone()}


def _numbered(name: str, size: int) -> list[str]:
    return [name] if size == 1 else [f"{name}.{index}" for index in range(size)]

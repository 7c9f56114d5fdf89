"""Where mjlab keeps each channel of a row. This file has every use of its private names."""

import functools
import weakref
from typing import TYPE_CHECKING

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.ring.torch_library import as_tensor
from batchstudio.history.schema import channels as naming
from batchstudio.probe import inputs
from batchstudio.probe.faults import Faults
from batchstudio.probe.torch_snapshots import Reader, Tensors
from batchstudio.trainers.managers import channels as shared
from batchstudio.trainers.managers.models import ModelSource
from batchstudio.trainers.managers.rows import MOTION, Sources

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]
    from mjlab.managers import CommandTerm  # pyright: ignore[reportMissingImports]

ON_REWARD_TERM = "_check_term_shape"
"""The reward manager's method that gets each term's name and value, before a NaN is zeroed."""
MID_STEP_EVENTS = ("step", "interval")
"""The events that run between the reward and the reset. They can push a robot."""

# Each of these two is read as one `[envs, terms]` tensor.
_REWARD_TERMS, _METRICS_TERMS = naming.REWARD_TERMS, "the metrics manager's terms"
_UNWEIGHTED = "the value of the reward's term "


def sources(env: "ManagerBasedRlEnv", terms: "Terms", faults: Faults) -> Sources:
    data, sim = of_data(env), weakref.proxy(env.sim)
    motion = {name: data[name] for name in MOTION}
    has_events = not set(env.event_manager.available_modes).isdisjoint(MID_STEP_EVENTS)
    return Sources(
        "mjlab",
        start=motion,
        inputs={"ctrl": data["ctrl"]} if "ctrl" in data else {},
        calls=env.cfg.decimation,
        before_reset=data | before_reset(env, faults) | terms.readers(),
        after_events=motion if has_events else {},
        after_step=_after_step(env, faults),
        obs_spaces=env.observation_space.spaces,
        models=ModelSource(lambda: {n: getattr(sim.model, n) for n in sorted(sim.expanded_fields)}),
        as_channels=terms.as_channels,
    )


def of_data(env: "ManagerBasedRlEnv") -> dict[str, Reader]:
    """Returns a reader for each part of Warp's state, and for each of its counters."""
    arrays = inputs.named_values(env.sim.mj_model, env.sim.wp_data, {})
    # This shares Warp's memory. mjlab never moves that, because its CUDA graphs point to it.
    tensors = {name: as_tensor(array) for name, array in arrays.items()}
    return {name: functools.partial(tensors.__getitem__, name) for name in tensors}


def before_reset(env: "ManagerBasedRlEnv", faults: Faults) -> dict[str, Reader]:
    """Returns a reader for each channel that an event or a reset may change."""
    found: dict[str, Reader] = {"action": lambda: env.action_manager.action}
    found |= shared.commands(env, faults)
    # The window draws the first command of each of these kinds.
    with faults.contained("record what mjlab's commands ask for"):
        for _, term, kinds in shared.command_terms(env):
            if "LiftingCommand" in kinds:
                found.setdefault(naming.COMMAND_GOAL, functools.partial(getattr, term, "command"))
            elif "MotionCommand" in kinds:
                found.setdefault(naming.COMMAND_QPOS, functools.partial(_reference, env, term))
    with faults.contained("record the bias of mjlab's encoders"):
        for name, entity in env.scene.entities.items():
            if entity.data.encoder_bias.numel():
                read = functools.partial(getattr, entity.data, "encoder_bias")
                found[naming.ENCODER_BIAS + name] = read
    return found | shared.terrain(env, faults)


def _after_step(env: "ManagerBasedRlEnv", faults: Faults) -> dict[str, Reader]:
    """Returns a reader for each channel that keeps its value from before the reset."""
    found: dict[str, Reader] = {_REWARD_TERMS: lambda: env.reward_manager._step_reward}
    with faults.contained("record mjlab's metrics"):
        if env.metrics_manager.active_terms:
            found[_METRICS_TERMS] = lambda: env.metrics_manager._step_values
    return found | shared.terminations(env, faults)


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

    def take(self, _result: None, name: str, value: "torch.Tensor") -> None:
        self.unweighted[name] = value

    def readers(self) -> dict[str, Reader]:
        return {_UNWEIGHTED + term: functools.partial(self._read, term) for term in self._rewards}

    def as_channels(self, copied: Tensors) -> Tensors:
        """Returns what this file's readers have given, with one channel for each term."""
        arrays = shared.with_small_levels(copied)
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


def _reference(env: "ManagerBasedRlEnv", term: "CommandTerm") -> "torch.Tensor":
    """Returns the pose of a reference motion as a `qpos`."""
    indexing = term.robot.indexing
    qpos = env.sim.data.qpos.clone()
    root = torch.cat([term.body_pos_w[:, 0], term.body_quat_w[:, 0]], dim=1)
    qpos[:, indexing.free_joint_q_adr] = root
    qpos[:, indexing.joint_q_adr] = term.joint_pos
    return qpos

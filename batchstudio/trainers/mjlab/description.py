"""What mjlab's rows do not say: the task, its settings and the names of components."""

import itertools
import sys
from typing import TYPE_CHECKING

from batchstudio.history.schema.channels import ENCODER_BIAS
from batchstudio.probe import inputs
from batchstudio.probe.faults import Faults
from batchstudio.probe.settings import EnvDescription
from batchstudio.trainers.launch import Launch

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]


def describe(env: "ManagerBasedRlEnv") -> EnvDescription:
    faults = Faults()
    return EnvDescription(
        env.sim.mj_model,
        dt=float(env.step_dt),
        task=_task_in_command(),
        settings=_settings(env, faults),
        # mjlab repeats no action. Its `decimation`, among the settings, counts physics steps.
        action_repeat=1,
        components=_component_names(env, faults),
        obs_after_reset=bool(getattr(env.cfg, "auto_reset", True)),
        engine=inputs.EngineInfo.of(env.sim.wp_data),
    )


def _task_in_command() -> str | None:
    """Returns the task that the command line names, if any. An env does not know its own task."""
    launch = Launch.of_this_process()
    words = [*sys.argv, *(launch.command if launch else ())]
    registry = sys.modules.get("mjlab.tasks.registry")
    tasks = getattr(registry, "list_tasks", list)()
    return next((word for word in words if word in tasks), None)


def _settings(env: "ManagerBasedRlEnv", faults: Faults) -> dict[str, object]:
    """Returns the env's config, with its terms as they are at present."""
    found: dict[str, object] = {"num_envs": env.num_envs}
    with faults.contained("keep the task's settings"):
        found |= {"timestep": env.physics_dt, **vars(env.cfg), **live_terms(env)}
    return found


def live_terms(env: "ManagerBasedRlEnv") -> dict[str, object]:
    """Returns the configs that a curriculum can change, by their keys in the env's config.

    Most managers work on a copy of their part of that, so a change shows only there.
    """
    managers = {
        "rewards": env.reward_manager,
        "terminations": env.termination_manager,
        "events": env.event_manager,
        "commands": env.command_manager,
        "actions": env.action_manager,
    }
    found = {
        f"{part}.{name}": term
        for part, manager in managers.items()
        for name, term in (manager.cfg or {}).items()
    }
    manager = env.observation_manager
    for group, names in manager.active_terms.items():
        found |= {f"observations.{group}.terms.{n}": manager.get_term_cfg(group, n) for n in names}
    return found


def _component_names(env: "ManagerBasedRlEnv", faults: Faults) -> dict[str, list[str]]:
    """Names the observations, the encoders, and the action, whose order is not the actuators'."""
    found: dict[str, list[str]] = {}
    with faults.contained("name the parts of mjlab's observations"):
        manager = env.observation_manager
        for group, terms in manager.active_terms.items():
            shapes = manager.group_obs_term_dim[group]
            if all(len(shape) == 1 for shape in shapes):
                parts = (_numbered(term, int(n)) for term, (n,) in zip(terms, shapes, strict=True))
                found[f"obs/{group}"] = list(itertools.chain(*parts))
    with faults.contained("name mjlab's encoders"):
        for name, entity in env.scene.entities.items():
            if entity.joint_names:
                found[ENCODER_BIAS + name] = list(entity.joint_names)
    names: list[str] = []
    with faults.contained("name the parts of mjlab's action"):
        manager = env.action_manager
        for term, size in zip(manager.active_terms, manager.action_term_dim, strict=True):
            targets = getattr(manager.get_term(term), "target_names", ())
            names += targets if len(targets) == size else _numbered(term, size)
    return found | {"action": names}


def _numbered(name: str, size: int) -> list[str]:
    return [name] if size == 1 else [f"{name}.{index}" for index in range(size)]

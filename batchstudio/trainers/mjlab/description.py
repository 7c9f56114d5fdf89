"""What mjlab's rows do not say: the task, its settings and the names of components."""

import sys
from typing import TYPE_CHECKING

from batchstudio.history.schema.channels import ENCODER_BIAS
from batchstudio.probe import inputs
from batchstudio.probe.faults import Faults
from batchstudio.probe.settings import EnvDescription
from batchstudio.trainers.launch import Launch
from batchstudio.trainers.managers import channels as shared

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
    found = shared.component_names(env, faults, lambda term: getattr(term, "target_names", ()))
    with faults.contained("name mjlab's encoders"):
        for name, entity in env.scene.entities.items():
            if entity.joint_names:
                found[ENCODER_BIAS + name] = list(entity.joint_names)
    return found

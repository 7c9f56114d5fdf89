"""The adapters of Isaac Lab 3's manager-based and direct tasks, where Newton steps MuJoCo Warp."""

# pyright: reportMissingImports=false

import abc
import math
import re
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import numpy as np
import torch
from gymnasium.envs.registration import registry
from gymnasium.vector.utils import batch_space

from batchstudio import errors
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.ring.torch_library import as_tensor
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import labels
from batchstudio.probe import inputs
from batchstudio.probe.faults import Faults
from batchstudio.probe.settings import EnvDescription
from batchstudio.probe.torch_snapshots import Reader, Tensors
from batchstudio.trainers.adapter import Adapter
from batchstudio.trainers.managers import channels as managers
from batchstudio.trainers.managers import follow_curricula
from batchstudio.trainers.managers.models import ModelSource
from batchstudio.trainers.managers.rows import RowCopier, Sources
from batchstudio.trainers.newton import motors, torch_substeps
from batchstudio.trainers.newton.model import SolverModel

# Newton converts the state to its own coordinates and back between two steps.
_ROUNDING = 1e-4
# A velocity servo that needs this speed, in rad/s or m/s, to reach its limit is only a damper.
_DAMPER_SPEED = 30.0

# What `describe` has made of each env's solver, until `attach` takes it.
_solver_models = weakref.WeakKeyDictionary[object, SolverModel]()


class _IsaacLabAdapter(Adapter):
    """What both kinds of task share: the physics, and the moments at which a row is copied."""

    @classmethod
    def describe(cls, env: Any) -> EnvDescription:
        manager, faults = env.sim.physics_manager, Faults()
        solver = _solver_of(env)
        own = _solver_models[env] = SolverModel(
            solver, manager.get_solver_dt(), _with_visuals(env, faults)
        )
        settings: dict[str, object] = {"num_envs": env.num_envs}
        with faults.contained("keep the task's settings"):
            settings |= {**vars(env.cfg), **cls.live_terms(env)}
        return EnvDescription(
            motors.with_motors(own.model, _driven_by_force(env, own.model)),
            dt=float(env.step_dt),
            task=_task_of(env.cfg),
            settings=settings,
            action_repeat=1,
            components=cls.component_names(env, faults),
            obs_after_reset=True,
            engine=inputs.EngineInfo.of(solver.mjw_data),
        )

    @classmethod
    def live_terms(cls, env: Any) -> dict[str, object]:
        """Returns the configs that a curriculum can change, by their keys in the env's config."""
        return {}

    @classmethod
    def component_names(cls, env: Any, faults: Faults) -> dict[str, list[str]]:
        return {}

    @abc.abstractmethod
    def attach(self) -> None: ...

    def copy_rows(
        self,
        before_reset: Mapping[str, Reader],
        after_step: Mapping[str, Reader],
        obs_spaces: Mapping[str, object],
        as_channels: Callable[[Tensors], Tensors] = dict,
    ) -> RowCopier:
        """Allocates the ring, and hooks all but the env's `step` and its reward."""
        env, recorder = self.env, self.recorder
        manager, solver, model = (
            env.sim.physics_manager,
            _solver_of(env),
            recorder.description.model,
        )
        calls = 1 if manager.handles_decimation() else env.cfg.decimation
        count = round(env.step_dt / manager.get_solver_dt() / calls)
        substeps, own = torch_substeps.Substeps(solver, model, count), _solver_models.pop(env)
        arrays = {name: as_tensor(array) for name, array in own.arrays().items()}

        def as_fields(values: Fields) -> Fields:
            return motors.padded(model, own.fields(values))

        def as_all_channels(copied: Tensors) -> Tensors:
            return as_channels(managers.with_small_levels(substeps.as_channels(copied)))

        terrain = managers.terrain(env, recorder.faults)
        sources = Sources(
            "Isaac Lab",
            start=substeps.start,
            inputs=substeps.inputs,
            calls=calls,
            before_reset={**substeps.state, **substeps.inputs, **before_reset, **terrain},
            after_events={},
            after_step=after_step,
            obs_spaces=obs_spaces,
            models=ModelSource(lambda: arrays, as_fields, notes_writes=True),
            as_channels=as_all_channels,
            rounding=_ROUNDING,
        )
        rows, physics = RowCopier(env, recorder, sources), getattr(solver, torch_substeps.PHYSICS)

        def copy_and_step_physics() -> None:
            with recorder.faults.contained("record a row"):
                substeps.take()
            physics()

        self.replace(solver, torch_substeps.PHYSICS, copy_and_step_physics)
        # A CUDA graph must be captured again to have those copies, and again to lose them.
        manager._invalidate_graph()
        recorder.at_close(manager._invalidate_graph)
        self.after(solver, "notify_model_changed", lambda *_, **__: rows.models.note_write())
        self.after(env.sim, "step", rows.at_physics)
        self.after(env, "_reset_idx", lambda _, env_ids=None: rows.after_reset(env_ids))
        self.after(env, "close", lambda _: recorder.close())
        return rows


class ManagerBasedAdapter(_IsaacLabAdapter):
    """Records a `ManagerBasedRLEnv`, with the terms of its managers."""

    env_class = "ManagerBasedRLEnv"

    @classmethod
    def live_terms(cls, env: Any) -> dict[str, object]:
        # Each manager works on a copy of its part of the config, so a change shows only there.
        found = {}
        for part in ("reward", "termination", "event", "command", "action", "observation"):
            config = getattr(env, f"{part}_manager").cfg or {}
            terms = config if isinstance(config, dict) else vars(config)
            found |= {f"{part}s.{name}": term for name, term in terms.items()}
        return found

    @classmethod
    def component_names(cls, env: Any, faults: Faults) -> dict[str, list[str]]:
        found = managers.component_names(env, faults, lambda t: getattr(t, "_joint_names", ()))
        with faults.contained("name the parts of a history of observations"):
            manager = env.observation_manager
            for group in filter(manager._group_obs_time_major.get, manager.active_terms):
                # All terms of one step come before those of the next.
                length = manager._group_obs_term_cfgs[group][0].history_length
                ends = np.cumsum([size for (size,) in manager.group_obs_term_dim[group]])
                terms = np.split(np.array(found.pop(f"obs/{group}")), ends[:-1])
                by_step = np.hstack([names.reshape(length, -1) for names in terms])
                found[f"obs/{group}"] = by_step.ravel().tolist()
        return found

    def attach(self) -> None:
        env, faults = self.env, self.recorder.faults
        names = [naming.REWARD_TERMS + term for term in env.reward_manager.active_terms]

        def split_terms(arrays: Tensors) -> Tensors:
            terms = arrays.pop(naming.REWARD_TERMS, None)
            return arrays if terms is None else arrays | dict(zip(names, terms.T, strict=True))

        rows = self.copy_rows(
            {"action": lambda: env.action_manager.action, **managers.commands(env, faults)},
            {
                naming.REWARD_TERMS: lambda: env.reward_manager._step_reward,
                **managers.terminations(env, faults),
            },
            env.observation_space.spaces,
            split_terms,
        )
        self.replace(env, "step", rows.step)
        self.after(env.reward_manager, "compute", rows.after_reward)
        with faults.contained("follow what curricula change"):
            follow_curricula(env, self.recorder, self.live_terms(env))


class DirectAdapter(_IsaacLabAdapter):
    """Records a `DirectRLEnv`. Such a task has no terms, and names none of its numbers."""

    env_class = "DirectRLEnv"

    def attach(self) -> None:
        env = self.env
        # The task may scale its own `actions`, so the policy's are taken as `step` gets them.
        actions = {"action": torch.zeros(env.num_envs, _size_of(env), device=env.device)}
        spaces = batch_space(env.single_observation_space, env.num_envs)
        rows = self.copy_rows({"action": lambda: actions["action"]}, {}, spaces.spaces)

        def step(action: "torch.Tensor") -> tuple[object, ...]:
            with self.recorder.faults.contained("record the action"):
                actions["action"] = action.to(env.device).reshape(env.num_envs, -1)
            return rows.step(action)

        self.replace(env, "step", step)
        self.after(env, "_get_rewards", rows.after_reward)


def _size_of(env: Any) -> int:
    """Returns how many numbers one env's action has."""
    return math.prod(env.single_action_space.shape or ())


def _solver_of(env: Any) -> Any:
    """Returns the env's `SolverMuJoCo`, or raises `Error` if something else simulates it."""
    solver: Any = getattr(env.sim.physics_manager, "_solver", None)
    if getattr(solver, "mjw_data", None) is not None and not solver.use_mujoco_cpu:
        return solver
    if solver is None:
        engine = "PhysX"
    elif hasattr(solver, "mjw_data"):
        engine = "C MuJoCo, with use_mujoco_cpu"
    else:
        engine = f"Newton's {type(solver).__name__}"
    raise errors.Error(
        f"This Isaac Lab env is simulated by {engine}, and only MuJoCo Warp can be recorded. To "
        "use that, add physics=newton_mjwarp to the training command."
    )


def _with_visuals(env: Any, faults: Faults) -> Any:
    """Reads env 0 from the stage again, since headless training leaves out what is only seen.

    To have Isaac Lab load that would cost memory in every env, and give events more shapes to draw
    random numbers for.
    """
    with faults.contained("read the robots' visual meshes"):
        # With Isaac Sim, USD must not be imported before the app has started.
        from isaaclab.sim.utils.newton_model_utils import replace_newton_builder_shape_colors
        from newton import ModelBuilder  # pyright: ignore[reportAttributeAccessIssue]

        builder, stage = ModelBuilder(), env.sim.stage
        options = {"hide_collision_shapes": True, "skip_mesh_approximation": True}
        with warnings.catch_warnings(action="ignore"):
            builder.add_usd(stage, root_path=env.scene.env_prim_paths[0], **options)
            replace_newton_builder_shape_colors(builder, stage)
        return builder
    return None


def _task_of(config: object) -> str | None:
    """Returns the task that is registered with a config. An env does not know its own yet."""
    path = f"{type(config).__module__}:{type(config).__name__}"
    tasks = registry.items()
    own = (n for n, task in tasks if task.kwargs.get("env_cfg_entry_point") in (path, type(config)))
    return next(own, type(config).__name__.removesuffix("Cfg"))


def _driven_by_force(env: Any, model: mujoco.MjModel) -> dict[int, float]:
    """Returns the joints that are driven by their efforts, each with its explicit actuator's limit.

    They are those of an effort action, and those that have an actuator but no servo.
    """
    terms = getattr(getattr(env, "action_manager", None), "_terms", {}).values()
    by_effort = {
        name
        for term in terms
        if any(base.__name__ == "JointEffortAction" for base in type(term).__mro__)
        for name in term._joint_names
    }
    is_scalar = model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE)
    of_joint = model.actuator_trntype == int(mujoco.mjtTrn.mjTRN_JOINT)
    found = {}
    for joint in np.flatnonzero(is_scalar).tolist():
        name = labels.name_of(model, "joint", joint).rpartition("/")[2]
        servos = of_joint & (model.actuator_trnid[:, 0] == joint)
        kp, kd = -model.actuator_biasprm[servos, 1:3].sum(axis=0)
        has_servo = kp > 0 or kd * _DAMPER_SPEED > model.jnt_actfrcrange[joint, 1]
        config = _actuator_config(env, name)
        if config is not None and (name in by_effort or not has_servo):
            limit = config.actuator_effort_limit if not servos.any() else None
            if isinstance(limit, dict):
                limit = next((v for key, v in limit.items() if re.fullmatch(key, name)), None)
            found[joint] = float(limit or math.inf)
    return found


def _actuator_config(env: Any, joint: str) -> Any:
    """Returns the config of the group of actuators that has a joint, or None."""
    robots = (each for each in env.scene.articulations.values() if joint in each.joint_names)
    groups = (group for robot in robots for group in robot.cfg.actuators.values())
    own = (g for g in groups if any(re.fullmatch(key, joint) for key in g.joint_names_expr))
    return next(own, None)

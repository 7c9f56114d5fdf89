"""A policy in an ONNX file, as Playground, RSL-RL, Isaac Lab and mjlab export them."""

import math
import pathlib
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio import errors
from batchstudio.base import patching, validation
from batchstudio.base.env import Env
from batchstudio.errors import user_errors
from batchstudio.history.model import playground_internals
from batchstudio.history.schema import labels
from batchstudio.rl import choices
from batchstudio.rl.policies.checkpoints import StoredPolicy

if TYPE_CHECKING:
    from batchstudio.rl.policies.onnx_graph import Graph

_Arrays = dict[str, jax.Array]

# A task may round these numbers, or randomise them a little as training does.
_RELATIVE_TOLERANCE = 0.1
_ANGLE_TOLERANCE = 0.06
# mjlab writes three decimals.
_ROUNDING = 1e-3
# An action is held for this many steps, so that a task's delays and filters have settled.
_SETTLING_STEPS = 100
# It is small, so that a task's limits do not clip it.
_TRIAL_ACTION = 0.1
# JAX keeps its traces apart by this value. Otherwise a task's own `jit` or `scan` would reuse the
# trace that has no physics.
_IS_TRIAL = jax.make_user_context(False)


class OnnxPolicy(StoredPolicy):
    """Runs an ONNX file inside the step. Its memory starts each episode as zeros."""

    def __init__(self, path: pathlib.Path, env: Env, obs_key: str | None) -> None:
        """`path` is a file, or a folder whose newest file is taken."""
        self.newest_wanted = path.is_dir()
        self._env, self._obs_key = env, obs_key
        self._checked_metadata: dict[str, str] = {}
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
        if graph.metadata != self._checked_metadata:
            _check_metadata(path, graph.metadata, self._env)
            self._checked_metadata = graph.metadata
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


def _check_metadata(path: pathlib.Path, metadata: Mapping[str, str], env: Env) -> None:
    """Raises `Error` if the metadata contradicts the task. What either leaves unsaid is allowed.

    mjlab's metadata lists the robot's joints, the gains of their servos, and how an action becomes
    a target angle: `default_joint_pos + action_scale * action`.
    """
    if not metadata.get("joint_names"):
        return
    names = [name.strip().rpartition("/")[2] for name in metadata["joint_names"].split(",")]
    joints = _joint_ids(env.mj_model)
    if missing := [name for name in names if name not in joints]:
        differences = [f"joint_names: this task's model has no {', '.join(missing)}"]
    else:
        differences = _differences(metadata, {name: joints[name] for name in names}, env)
    if differences:
        terms = metadata.get("observation_names", "").replace(",", ", ")
        listed = "".join(f"\n  {errors.printable(each)}" for each in differences)
        observing = f" and observes {errors.printable(terms)}" if terms else ""
        raise errors.Error(
            f"{path} is for another task. Its metadata differs from this task in:{listed}\n"
            f"Give an --env that has the file's values{observing}. If you mean to run it on "
            "another task, delete those entries from the metadata of a copy."
        )


def _joint_ids(model: mujoco.MjModel) -> dict[str, int]:
    """Returns the joints by name, without a prefix. mjlab's robot has the prefix `robot/`."""
    ids = {name: index for index, name in enumerate(labels.given_names(model, "jnt"))}
    bare = {name.rpartition("/")[2]: index for name, index in ids.items()}
    return bare | {name.removeprefix("robot/"): index for name, index in ids.items()}


def _differences(metadata: Mapping[str, str], joints: dict[str, int], env: Env) -> list[str]:
    """Returns a line for each entry that differs. Only position servos can be compared."""
    model = env.mj_model
    on_joints = np.flatnonzero(model.actuator_trntype == int(mujoco.mjtTrn.mjTRN_JOINT))
    actuators = {int(model.actuator_trnid[each, 0]): int(each) for each in on_joints}
    driven = {name: actuators[joint] for name, joint in joints.items() if joint in actuators}
    servos = {name: actuator for name, actuator in driven.items() if _is_servo(model, actuator)}
    if not servos:
        return []

    def stated(key: str) -> np.ndarray:
        return _by_joint(metadata.get(key, ""), list(servos), list(joints), list(driven))

    def differs(key: str, own: np.ndarray, tolerance: float = _ROUNDING) -> np.ndarray:
        """A number that is unknown is NaN, and so does not differ."""
        return np.abs(own - stated(key)) > tolerance + _RELATIVE_TOLERANCE * np.abs(stated(key))

    ids = list(servos.values())
    stiffness, damping = model.actuator_gainprm[ids, 0], -model.actuator_biasprm[ids, 2]
    # A model may have the servo's damping in its joint, as Playground's do.
    all_damping = damping + model.dof_damping[model.jnt_dofadr[model.actuator_trnid[ids, 0]]]
    # Where mjlab computes the torque in Python, it writes a motor's gains, which are 1 and 0.
    has_gains = (stated("joint_stiffness") != 1) | (stated("joint_damping") != 0)
    has_damping = ~differs("joint_damping", damping) | ~differs("joint_damping", all_damping)
    pose, scale = (each[model.actuator_ctrladr[ids]] for each in _action_to_ctrl(env))
    # A task that adds no pose to its actions has the default one only in its observation.
    has_pose = (np.abs(pose) > 0).any()
    pose_differs = (np.abs(pose - stated("default_joint_pos")) > _ANGLE_TOLERANCE) & has_pose
    compared = {
        "action_scale": (scale, differs("action_scale", scale)),
        "default_joint_pos": (pose, pose_differs),
        "joint_stiffness": (stiffness, has_gains & differs("joint_stiffness", stiffness)),
        "joint_damping": (all_damping, has_gains & ~has_damping),
    }
    lines = []
    for key, (own, is_different) in compared.items():
        if is_different.any():
            first = int(is_different.argmax())
            lines.append(
                f"{key} of {is_different.sum()} of {len(servos)} joints: {list(servos)[first]} has "
                f"{stated(key)[first]:.4g} in the file and {own[first]:.4g} in this task"
            )
    return lines


def _is_servo(model: mujoco.MjModel, actuator: int) -> bool:
    """Returns whether an actuator's `ctrl` is the target angle of its joint."""
    return (
        model.actuator_gaintype[actuator] == int(mujoco.mjtGain.mjGAIN_FIXED)
        and model.actuator_biastype[actuator] == int(mujoco.mjtBias.mjBIAS_AFFINE)
        and model.actuator_dyntype[actuator] != int(mujoco.mjtDyn.mjDYN_INTEGRATOR)
        and model.actuator_gainprm[actuator, 0] == -model.actuator_biasprm[actuator, 1]
        and model.actuator_gear[model.actuator_outadr[actuator], 0] == 1
    )


def _by_joint(text: str, wanted: Sequence[str], *orders: Sequence[str]) -> np.ndarray:
    """Returns an entry's number for each wanted joint, or NaN if it cannot be read.

    An entry has one number for all joints, or a number for each joint in one of the `orders`.
    """
    try:
        numbers = [float(each) for each in text.split(",")]
    except ValueError:
        numbers = []
    for order in orders:
        if len(numbers) == len(order):
            return np.array([numbers[order.index(name)] for name in wanted])
    return np.full(len(wanted), numbers[0] if len(numbers) == 1 else np.nan)


def _action_to_ctrl(env: Env) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `ctrl` that a zero action gives, and how much it moves for a unit of action.

    It runs the task's own code without the physics, which would take long to compile. Both are NaN
    for a `ctrl` that the action does not move.
    """
    with (
        _IS_TRIAL(True),
        patching.on_this_thread(mjx, "step", lambda _, data: data),
        patching.on_this_thread(mjx, "forward", lambda _, data: data),
        playground_internals.with_old_clip(env),
        playground_internals.kept_model(env),
        user_errors("The task"),
    ):
        state = jax.jit(lambda key: env.reset(key))(jax.random.PRNGKey(0))
        step, settled = jax.jit(lambda state, action: env.step(state, action)), []
        for action in (0.0, _TRIAL_ACTION, -_TRIAL_ACTION):
            for _ in range(_SETTLING_STEPS):
                state = step(state, np.full(env.action_size, action, np.float32))
            settled.append(np.asarray(state.data.ctrl, float))
    pose, above, below = settled
    # A pose that is at a joint's limit can move in only one direction.
    moved = np.where(np.abs(above - pose) > np.abs(pose - below), above - pose, pose - below)
    return np.where(moved == 0, np.nan, pose), np.where(moved == 0, np.nan, moved / _TRIAL_ACTION)

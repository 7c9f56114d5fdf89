"""A bare model as an `Env`: one step is one physics step, and the action is `ctrl`."""

import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio import errors
from batchstudio.steppers import backends
from batchstudio.steppers.env import State

SUFFIXES = (".xml", ".urdf", ".mjz", ".mjb")


class ModelTask:
    """Starts at `qpos0` or a keyframe. Its `obs` is `qpos` then `qvel`, and it has no reward.

    Attributes:
        start: The `mjx.Data` that each episode starts from, without derived quantities.
    """

    def __init__(
        self, model: Any, backend: str, keyframe: str | None = None, reset_noise: float = 0.0
    ) -> None:
        engine = backends.named(backend)
        backends.check_moves(model)
        start = mujoco.MjData(model)
        if keyframe is not None:
            mujoco.mj_resetDataKeyframe(model, start, _keyframe_id(model, keyframe))
        self.mj_model = model
        self.mjx_model, self.start = engine.put(model, start)
        self.dt = float(model.opt.timestep)
        self.action_size = int(model.nu)
        self._reset_noise = reset_noise

    @property
    def random_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the `random` policy draws each `ctrl`: its `ctrlrange`, or within 1 of zero."""
        low, high = self.mj_model.actuator_ctrlrange.T
        return np.where(low < high, low, -1.0), np.where(low < high, high, 1.0)

    def reset(self, rng: jax.Array) -> State:
        data = self.start
        if self._reset_noise:
            noise = self._reset_noise * jax.random.normal(rng, data.qvel.shape)
            data = data.replace(qvel=data.qvel + noise)
        return _state(data)

    def step(self, state: State, action: jax.Array) -> State:
        return _state(mjx.step(self.mjx_model, state.data.replace(ctrl=action)))


def built_in(name: str, backend: str, keyframe: str | None = None) -> ModelTask:
    """Returns the physics of a built-in task."""
    model = load_model(pathlib.Path(__file__).parent / "models" / f"{name}.xml")
    return ModelTask(model, backend, keyframe)


def load_model(path: pathlib.Path) -> Any:
    """Returns the `MjModel` in an XML, URDF, MJZ or MJB file."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise errors.Error(f"The model file {path} {cause}. Check the path.")
    # Why an MJB does not load comes as a warning, which MuJoCo would also write to a log file.
    said: list[str] = []
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(said.append)
    try:
        if path.suffix.lower() == ".mjb":
            return mujoco.MjModel.from_binary_path(str(path))
        # An MJZ mounts its meshes in the VFS while it is parsed, and compiling needs them.
        with mujoco.MjVfs() as vfs:
            return mujoco.MjSpec.from_file(str(path), vfs=vfs).compile(vfs=vfs)
    except (ValueError, mujoco.FatalError) as error:
        cause = " ".join(". ".join([*said, str(error)]).split())
        raise errors.Error(f"Cannot load the model {path}: {cause}") from error
    finally:
        mujoco.set_mju_user_warning(handler)


def _keyframe_id(model: Any, keyframe: str) -> int:
    """Finds a keyframe by its name; one with no name goes by its number."""
    names = [model.key(key).name or str(key) for key in range(model.nkey)]
    if str(keyframe) not in names:
        raise errors.unknown("keyframe", keyframe, names)
    return names.index(str(keyframe))


def _state(data: Any) -> State:
    return State(data, jnp.concatenate([data.qpos, data.qvel]), None, jnp.zeros((), bool), {}, {})

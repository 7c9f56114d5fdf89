"""`Task`: an `Env` with its policy, its engine and each env's model, ready to be traced."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import mujoco
import numpy as np
from jax.core import Tracer
from mujoco import mjx

from batchstudio import errors
from batchstudio.base import patching
from batchstudio.base.env import Env, PolicyMemory, Randomize, StateLike
from batchstudio.base.recipe import Recipe
from batchstudio.history.model import jax_models, playground_internals
from batchstudio.history.origin import Origin
from batchstudio.history.ring import jax_devices
from batchstudio.steppers import placement
from batchstudio.steppers.engines.engine import Engine

Fields = dict[str, Any]
"""Fields of a model by their dotted names, such as `body_mass` or `opt.gravity`."""


class Actor(abc.ABC):
    """A policy whose weights are kept separate from its function.

    Attributes:
        params: Arrays that each step takes as an argument, so they can be swapped at any time.
        idle: Whether its action is always zero.
        hint: A sentence to add to an error in it.
    """

    params: Any = None
    idle = False
    hint = ""

    @functools.cached_property
    def cache_key(self) -> object:
        """A key for the compile cache. Copies of this actor share it, whatever their weights."""
        return object()

    def initial_memory(self) -> PolicyMemory:
        """Returns one env's memory at the start of an episode."""
        return ()

    @abc.abstractmethod
    def act(
        self, params: Any, obs: Any, memory: PolicyMemory, rng: jax.Array
    ) -> tuple[jax.Array, PolicyMemory]:
        """Returns one env's action, and its next memory."""


@dataclasses.dataclass(frozen=True)
class Randomised:
    """A model for each env. As in Playground, it is swapped into the task's `_mjx_model`.

    Attributes:
        base: The `mjx.Model` that they all start from.
        fields: `[num_envs, ...]` for each field that differs between them.
        edited: The fields that are options edited by the user. They are the same in every env.
    """

    base: mjx.Model
    fields: Fields
    edited: frozenset[str] = frozenset()

    @classmethod
    def draw(cls, env: Env, randomize: Randomize | None, num_envs: int, seed: int) -> "Randomised":
        """Calls the randomiser. Without one, every env has the task's own model."""
        if randomize is None:
            return cls(env.mjx_model, {})
        if not playground_internals.can_swap_model(env):
            raise errors.Error(
                "This task cannot be randomised: it has no unwrapped._mjx_model to swap. "
                "Keep its model under that name, and step with it."
            )
        placement.check_states_fit(num_envs, env.mj_model)
        # These keys differ from those of the first reset, or the two draws would be correlated.
        keys = jax.random.split(jax.random.fold_in(jax.random.PRNGKey(seed), 0xD1CE), num_envs)
        try:
            return cls._of_batched(env.mjx_model, *randomize(env.mjx_model, keys), num_envs)
        except errors.Error:
            raise
        except Exception as error:
            raise errors.Error(
                f"The randomiser failed: {errors.describe(error).splitlines()[0]}. "
                "It must be fn(mjx_model, rng[num_envs]) -> (batched model, in_axes)."
            ) from error

    @classmethod
    def _of_batched(
        cls, model: mjx.Model, batched: mjx.Model, in_axes: mjx.Model, num_envs: int
    ) -> "Randomised":
        """Builds it from the nominal `model`, and the two results of a randomiser."""
        fields = jax_models.batched_fields(batched, in_axes)
        nominal = jax_models.by_name(model)
        for name, value in (jax_models.by_name(batched) | fields).items():
            wanted = np.shape(nominal[name])
            if name in fields:
                wanted = (num_envs, *wanted)
            if np.shape(value) != wanted:
                raise errors.Error(
                    f"The randomiser gave {name} the shape {np.shape(value)}, where its in_axes "
                    f"and {num_envs} envs call for {wanted}."
                )
        base = batched.tree_replace({name: nominal[name] for name in fields})
        return cls(
            base, {name: value.astype(nominal[name].dtype) for name, value in fields.items()}
        )

    @classmethod
    def from_numpy(cls, base: mjx.Model, fields: Mapping[str, np.ndarray]) -> "Randomised":
        """Builds it from `[envs, ...]` NumPy arrays, named as the fields of an `MjModel`."""
        own = {}
        for name, leaf in jax_models.by_name(base).items():
            values = fields.get(name.replace("_impl.", ""))
            if values is not None:
                own[name] = np.asarray(values, leaf.dtype).reshape(len(values), *leaf.shape)
        return cls(base, own)

    def applied(self, env: Env, own: Fields) -> contextlib.AbstractContextManager[None]:
        """Gives the task the model with one env's fields. Trace the task inside this block."""
        if not own and self.base is env.mjx_model:
            return contextlib.nullcontext()
        return playground_internals.swapped_model(env, self.base.tree_replace(own))

    def to_numpy(self, nominal: mjx.Model, num_envs: int) -> dict[str, np.ndarray]:
        """Returns a `[num_envs, ...]` NumPy array for each field that differs from `nominal`."""
        same_in_all = jax_models.changed_in_all(nominal, self.base, num_envs)
        own = same_in_all | jax.device_get(self.fields)
        return {name: values for name, values in own.items() if name not in self.edited}


@dataclasses.dataclass(frozen=True)
class Task:
    """What a batch runs.

    Attributes:
        name: What messages and the window call it.
        recipe: What it was built from.
        env: The dynamics.
        bare: Whether it is only a model: the action is `ctrl`, and a step is one physics step.
        engine: The adapter for the engine that `env` was built for.
        policy: Chooses each action.
        randomised: Each env's model.
        episode_length: Steps after which an episode is truncated, or None for no limit.
        has_obs: Whether its observation is its own, and not merely a copy of the state.
        truncates: If set, it says of each new state whether the episode is truncated there.
        matmul_precision: The value of JAX's `jax_default_matmul_precision` to trace it with.
        programs: A cache of compiled programs. Variants of the task share it, so a branch starts
            quickly.
    """

    name: str
    recipe: Recipe
    env: Env
    bare: bool
    engine: Engine
    policy: Actor
    randomised: Randomised
    episode_length: int | None
    has_obs: bool = True
    truncates: Callable[[StateLike], jax.Array] | None = None
    matmul_precision: str = dataclasses.field(default_factory=jax_devices.matmul_precision)
    programs: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def dt(self, model: mujoco.MjModel) -> float:
        """Returns the seconds in a step. For a bare model, it is the edited `model`'s timestep."""
        return float(model.opt.timestep if self.bare else self.env.dt)


@dataclasses.dataclass(frozen=True)
class TaskOrigin(Origin):
    """The origin of rows that this process has stepped. It has the task, for a branch to reuse."""

    live_task: Task = dataclasses.field(kw_only=True)


def live_task(origin: Origin) -> Task | None:
    """Returns the task that made some rows, if it is in this process."""
    return origin.live_task if isinstance(origin, TaskOrigin) else None


@contextlib.contextmanager
def tracing_env(task: Task, own: Fields) -> Iterator[None]:
    """Trace the task inside this block. `own` has one env's randomised fields."""
    needs_derived = not task.bare or task.recipe.channels is not None
    with (
        task.randomised.applied(task.env, own),
        jax.default_matmul_precision(task.matmul_precision),
        task.engine.tracing(task.env.mj_model, needs_derived),
        playground_internals.with_old_clip(task.env),
        _only_its_own_model(task, own),
    ):
        yield


@contextlib.contextmanager
def _only_its_own_model(task: Task, own: Fields) -> Iterator[None]:
    """Refuses a task that steps another model than the env's own, which is what frames show."""
    step, expected = mjx.step, jax_models.by_name(task.env.mjx_model) | own
    has_own_fields: list[bool] = []

    def check(model: mjx.Model) -> None:
        leaves = jax_models.by_name(model)
        traced = [
            n for n, v in leaves.items() if isinstance(v, Tracer) and v is not expected.get(n)
        ]
        # A model that is an argument of the task's own `jit` or `scan` is traced as a whole.
        if 0 < len(traced) < len(leaves):
            raise errors.Error(
                f"{task.name} changes its model's {', '.join(traced)} as it runs, so its envs "
                "would be shown with the wrong model. Draw those values in a randomiser instead, "
                "and give it as --randomize."
            )

    def checked_step(model: mjx.Model, data: mjx.Data) -> mjx.Data:
        check(model)
        leaves = jax_models.by_name(model)
        has_own_fields.append(all(isinstance(leaves.get(name), Tracer) for name in own))
        return step(model, data)

    with (
        patching.on_this_thread(mjx, "step", checked_step),
        playground_internals.kept_model(task.env),
    ):
        yield
        check(task.env.mjx_model)
    if has_own_fields and not any(has_own_fields):
        raise errors.Error(
            f"{task.name} steps a copy of its model, so it would ignore each env's own "
            f"{', '.join(own)}. Have its step read the model from unwrapped._mjx_model."
        )


def why_actions_are_lost(env: Env, is_bare: bool) -> str:
    """Returns why no action can move anything, with the fix, or "" if one can.

    `is_bare` is whether the action is `ctrl`. Other tasks may apply theirs without an actuator.
    """
    if not is_bare:
        return "" if env.action_size else "this task takes no actions."
    model = env.mj_model
    if not model.nu:
        return (
            "the model has no actuators. Add an <actuator> section to an MJCF file. A URDF file "
            "has none, so save it as MJCF first."
        )
    if model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_ACTUATION):
        return 'the model turns its actuators off. Remove actuation="disable" from its <flag>.'
    groups = model.actuator_group.tolist()
    if all(group >= 0 and model.opt.disableactuator >> group & 1 for group in groups):
        return "the model turns its actuators off. Remove actuatorgroupdisable from its <option>."
    return ""

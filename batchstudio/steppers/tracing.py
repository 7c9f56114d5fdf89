"""The context in which a task's code is traced: each env's model, and the engine's own calls."""

import contextlib
from collections.abc import Iterator

import jax
from jax.core import Tracer
from mujoco import mjx

from batchstudio import errors
from batchstudio.base import patching
from batchstudio.history.model import jax_models, playground_internals
from batchstudio.steppers.randomised import Fields
from batchstudio.steppers.task import Task


@contextlib.contextmanager
def of_env(task: Task, own: Fields) -> Iterator[None]:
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

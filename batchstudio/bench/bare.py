"""A task stepped the plain way, with nothing of ours: what the benchmark compares with."""

from typing import Any

import jax

from batchstudio.steppers.env import Task


def first_states(task: Task, num_envs: int) -> Any:
    return jax.jit(jax.vmap(task.env.reset))(jax.random.split(jax.random.PRNGKey(0), num_envs))


class BareScan:
    """The policy and the task's step, vmapped in a scan with a donated carry. It never resets."""

    def __init__(self, task: Task, num_envs: int, count: int) -> None:
        def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            key, policy_key = jax.random.split(key)
            return task.env.step(state, task.policy(state.obs, policy_key)), key

        def scan(carry: Any) -> Any:
            return jax.lax.scan(lambda c, _: (jax.vmap(step)(*c), None), carry, length=count)[0]

        carry = first_states(task, num_envs), jax.random.split(jax.random.PRNGKey(1), num_envs)
        # A scan needs the types that a step gives, and a reset may give narrower ones.
        types = jax.eval_shape(jax.vmap(step), *carry)
        widen = jax.jit(lambda c: jax.tree.map(lambda leaf, t: leaf.astype(t.dtype), c, types))
        self._carry = widen(carry)
        self._scan = jax.jit(scan, donate_argnums=0)

    def run(self) -> None:
        """Takes the steps, and waits for them."""
        self._carry = jax.block_until_ready(self._scan(self._carry))

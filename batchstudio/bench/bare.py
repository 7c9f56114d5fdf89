"""A task stepped the plain way, with nothing of ours: what the benchmark compares with."""

from typing import Any

import jax

from batchstudio.steppers import transition, warp_faults
from batchstudio.steppers.env import Task


def first_states(task: Task, num_envs: int) -> Any:
    def reset(own: Any, key: jax.Array) -> Any:
        with task.randomised.applied(task.env, own):
            return transition.start(task, key, num_envs).state

    keys = jax.random.split(jax.random.PRNGKey(0), num_envs)
    with warp_faults.silenced():
        return jax.jit(jax.vmap(reset))(task.randomised.fields, keys)


class BareScan:
    """The policy and the task's step, vmapped in a scan with a donated carry. It never resets."""

    def __init__(self, task: Task, num_envs: int, count: int) -> None:
        def step(own: Any, state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            key, policy_key = jax.random.split(key)
            action = task.policy.act(task.policy.params, state.obs, policy_key)
            with task.randomised.applied(task.env, own):
                return task.env.step(state, action), key

        step_all = jax.jit(lambda carry: jax.vmap(step)(task.randomised.fields, *carry))

        def scan(carry: Any) -> Any:
            return jax.lax.scan(lambda carry, _: (step_all(carry), None), carry, length=count)[0]

        carry = first_states(task, num_envs), jax.random.split(jax.random.PRNGKey(1), num_envs)
        with warp_faults.silenced():
            # A scan needs the types that a step gives, and a reset may give narrower ones.
            types = jax.eval_shape(step_all, carry)
            widen = jax.jit(lambda c: jax.tree.map(lambda leaf, t: leaf.astype(t.dtype), c, types))
            self._carry = widen(carry)
            self._scan = jax.jit(scan, donate_argnums=0).lower(self._carry).compile()

    def run(self) -> None:
        """Takes the steps, and waits for them."""
        self._carry = jax.block_until_ready(self._scan(self._carry))

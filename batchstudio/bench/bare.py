"""A task stepped the plain way, with nothing of ours: what the benchmark compares with."""

from typing import Any

import jax

from batchstudio.history.schema.state import PARTS
from batchstudio.steppers import transition
from batchstudio.steppers.engines import warp_patches
from batchstudio.steppers.env import Task


def first_states(task: Task, num_envs: int) -> Any:
    def reset(own: Any, key: jax.Array) -> Any:
        with task.randomised.applied(task.env, own):
            return transition.start(task, key, num_envs).state

    keys = jax.random.split(jax.random.PRNGKey(0), num_envs)
    with warp_patches.silenced():
        return jax.jit(jax.vmap(reset))(task.randomised.fields, keys)


class BareScan:
    """The policy and the task's step, vmapped in a scan with a donated carry. It never resets.

    `keeps` adds one of the usual ways to keep the past: `host` copies the integration state there
    after every step, and `stack` has the scan return every step's `Data`.
    """

    def __init__(self, task: Task, num_envs: int, count: int, keeps: str = "") -> None:
        def step(own: Any, state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            key, policy_key = jax.random.split(key)
            action = task.policy.act(task.policy.params, state.obs, policy_key)
            with task.randomised.applied(task.env, own):
                return task.env.step(state, action), key

        step_all = jax.jit(lambda carry: jax.vmap(step)(task.randomised.fields, *carry))

        def scan(carry: Any) -> Any:
            def body(carry: Any, _: None) -> tuple[Any, Any]:
                carry = step_all(carry)
                data = carry[0].data
                return carry, {"host": [getattr(data, p) for p in PARTS], "stack": data}.get(keeps)

            return jax.lax.scan(body, carry, length=1 if keeps == "host" else count)

        self._calls = count if keeps == "host" else 1
        self._finish = jax.device_get if keeps == "host" else jax.block_until_ready

        carry = first_states(task, num_envs), jax.random.split(jax.random.PRNGKey(1), num_envs)
        with warp_patches.silenced():
            # A scan needs the types that a step gives, and a reset may give narrower ones.
            types = jax.eval_shape(step_all, carry)
            widen = jax.jit(lambda c: jax.tree.map(lambda leaf, t: leaf.astype(t.dtype), c, types))
            self._carry = widen(carry)
            self._scan = jax.jit(scan, donate_argnums=0).lower(self._carry).compile()

    def run(self) -> None:
        """Takes the steps, and waits for them."""
        for _ in range(self._calls):
            self._carry, kept = self._scan(self._carry)
            self._finish(kept)
        jax.block_until_ready(self._carry)

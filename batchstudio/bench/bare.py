"""The benchmark's baseline: a task stepped in a plain JAX scan, without batchstudio."""

from typing import Any

import jax

from batchstudio.history.schema.state import PARTS
from batchstudio.steppers import transition
from batchstudio.steppers.engines import warp_patches
from batchstudio.steppers.task import Task, tracing_env

# The task's batched state, which is any pytree, and a random key for each env.
_Carry = tuple[Any, jax.Array]


def first_states(task: Task, num_envs: int) -> Any:
    def reset(model_fields: dict[str, jax.Array], key: jax.Array) -> Any:
        with tracing_env(task, model_fields):
            return transition.start(task, key, num_envs).state

    keys = jax.random.split(jax.random.PRNGKey(0), num_envs)
    with warp_patches.silenced():
        return jax.jit(jax.vmap(reset))(task.randomised.fields, keys)


class BareScan:
    """The policy and the task's step, vmapped in a scan with a donated carry. It never resets.

    `keeps` adds one of the usual ways to keep a history: `host` copies the integration state to CPU
    memory after every step, and `stack` makes the scan return every step's `Data`.
    """

    def __init__(self, task: Task, num_envs: int, count: int, keeps: str = "") -> None:
        def step(model_fields: dict[str, jax.Array], state: Any, key: jax.Array) -> _Carry:
            key, policy_key = jax.random.split(key)
            memory = task.policy.initial_memory()
            action, _ = task.policy.act(task.policy.params, state.obs, memory, policy_key)
            with tracing_env(task, model_fields):
                return task.env.step(state, action), key

        step_all = jax.jit(lambda carry: jax.vmap(step)(task.randomised.fields, *carry))

        def scan(carry: _Carry) -> tuple[_Carry, Any]:
            def body(carry: _Carry, _: None) -> tuple[_Carry, Any]:
                carry = step_all(carry)
                data = carry[0].data
                outputs = {"host": [getattr(data, part) for part in PARTS], "stack": data}
                return carry, outputs.get(keeps)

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

"""The two device programs of a batch: start it, and step it into the ring.

The ring is the only state. A program picks up from the newest row, so a rewind is no more than
calling an older row the newest. For that, each row holds what the task needs beside the channels:
its observation, its random keys, and so on. Which leaves of the task's `State` those are is read
off the traced step. The others, which is nearly all of `mjx.Data`, are neither kept nor carried.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from batchstudio.history import ring
from batchstudio.history.layout import Layout
from batchstudio.steppers import transition
from batchstudio.steppers.env import Task
from batchstudio.steppers.transition import Carry

Row = dict[str, jax.Array]


class Rings(NamedTuple):
    """The channels' blocks, and those of what resuming needs beside them."""

    channels: ring.Blocks
    resume: ring.Blocks


class Push(NamedTuple):
    """`[nbody, 6]` forces and torques on one env, or on none if `env` is -1."""

    env: Any
    xfrc: Any


class Program:
    """Traces a task for a batch of one size. Allocates and compiles nothing.

    Attributes:
        channels: The layout of the channels.
        resume: The layout of the other leaves that the next step reads.
        state_bytes: The size of one env's whole `State`, which a step builds as it goes.
    """

    def __init__(self, task: Task, num_envs: int) -> None:
        self._task = task
        self._num_envs = num_envs
        self._start = jax.jit(jax.vmap(lambda key: transition.start(task, key)))
        keys = jax.ShapeDtypeStruct((num_envs, 2), jnp.uint32)
        self._types, self._tree = jax.tree.flatten(jax.eval_shape(self._start, keys))
        self.push_type = Push(
            jax.ShapeDtypeStruct((), jnp.int32),
            jax.ShapeDtypeStruct((task.env.mj_model.nbody, 6), jnp.result_type(float)),
        )
        self._advance = jax.jit(self._advance_leaves)
        traced = self._trace()

        # A leaf that is a channel is kept as that channel, and any other under its index.
        indices = transition.kept_channels(self._tree.unflatten(range(len(self._types))))
        self._channel_of = {index: name for name, index in indices.items()}
        self._live = _live_inputs(traced.jaxpr.jaxpr, len(self._types))
        stored = jax.eval_shape(lambda leaves: [_stored(leaf) for leaf in leaves], self._types)
        row = traced.out_info[1]
        self.channels = _layout({name: row[name] for name in [*indices, *row]})
        self.resume = _layout({str(i): stored[i] for i in self._live if i not in self._channel_of})
        self.state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in stored) // num_envs

    def allocate(self, capacity: int) -> Rings:
        return Rings(
            ring.allocate(self.channels, capacity, self._num_envs),
            ring.allocate(self.resume, capacity, self._num_envs),
        )

    def start(self, rings: Rings, key: jax.Array) -> Rings:
        """Resets every env, and writes row 0."""
        leaves = self._fresh(jax.random.split(key, self._num_envs))
        row = jax.vmap(lambda carry: transition.row(self._task, carry, after_reset=True))(
            self._tree.unflatten(leaves)
        )
        return self._write(rings, 0, leaves, row)

    def step(
        self, rings: Rings, slot: jax.Array, count: jax.Array, push: Push
    ) -> tuple[Rings, jax.Array]:
        """Takes `count` steps from the row in `slot`. Also returns a scalar to wait on.

        The loop's length is an argument, so one compiled program serves every count.
        """
        capacity = next(iter(rings.channels.values())).shape[0]

        def body(_: jax.Array, loop: tuple[Rings, jax.Array, dict[int, jax.Array]]) -> Any:
            rings, slot, live = loop
            leaves = [
                live[i] if i in live else jnp.zeros(leaf.shape, leaf.dtype)
                for i, leaf in enumerate(self._types)
            ]
            leaves, row = self._advance(leaves, push)
            slot = (slot + 1) % capacity
            return self._write(rings, slot, leaves, row), slot, {i: leaves[i] for i in live}

        loop = (rings, slot, self._load(rings, slot))
        rings, slot, _ = jax.lax.fori_loop(0, count, body, loop)
        return rings, slot

    def _trace(self) -> Any:
        """Traces the step, widening any leaf that a reset gives as, say, 0 and a step as 0.5."""
        while True:
            self._types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self._types]
            traced = self._advance.trace(self._types, self.push_type)
            stepped = traced.out_info[0]
            if all(a.dtype == b.dtype for a, b in zip(self._types, stepped, strict=True)):
                return traced
            self._types = stepped

    def _fresh(self, keys: jax.Array) -> list[jax.Array]:
        leaves = jax.tree.leaves(self._start(keys))
        return [_widened(leaf, like) for leaf, like in zip(leaves, self._types, strict=True)]

    def _advance_leaves(self, leaves: list[jax.Array], push: Push) -> tuple[list[jax.Array], Row]:
        """Restarts the envs that have ended, and steps them all."""
        ended: Carry = self._tree.unflatten(leaves)

        def restart(leaves: list[jax.Array]) -> list[jax.Array]:
            choose = jax.vmap(lambda done, new, old: jax.lax.select(done, new, old))
            fresh = self._fresh(ended.key)
            return [choose(ended.done, new, old) for new, old in zip(fresh, leaves, strict=True)]

        def step(carry: Carry, pushed: jax.Array) -> tuple[Carry, Row]:
            carry = transition.step(self._task, carry, pushed, push.xfrc)
            pairs = zip(jax.tree.leaves(carry), self._types, strict=True)
            carry = self._tree.unflatten([_widened(leaf, like) for leaf, like in pairs])
            return carry, transition.row(self._task, carry)

        leaves = jax.lax.cond(ended.done.any(), restart, lambda leaves: leaves, leaves)
        pushed = jnp.arange(self._num_envs) == push.env
        carry, row = jax.vmap(step)(self._tree.unflatten(leaves), pushed)
        return jax.tree.leaves(carry), row

    def _write(
        self, rings: Rings, slot: jax.Array | int, leaves: list[jax.Array], row: Row
    ) -> Rings:
        resume = {name: _stored(leaves[int(name)]) for name in self.resume.fields}
        return Rings(
            ring.write(self.channels, rings.channels, slot, row),
            ring.write(self.resume, rings.resume, slot, resume),
        )

    def _load(self, rings: Rings, slot: jax.Array) -> dict[int, jax.Array]:
        row = ring.load(self.channels, rings.channels, slot, self._num_envs)
        resume = ring.load(self.resume, rings.resume, slot, self._num_envs)
        return {
            i: row[self._channel_of[i]]
            if i in self._channel_of
            else _restored(resume[str(i)], self._types[i])
            for i in self._live
        }


def _live_inputs(jaxpr: Any, num_leaves: int) -> list[int]:
    """Returns the leaves on which any later row depends.

    The jaxpr's first `num_leaves` inputs and outputs are the leaves; its other outputs are the row.
    """
    live = [False] * num_leaves
    while True:
        _, used = partial_eval.dce_jaxpr(jaxpr, live + [True] * (len(jaxpr.outvars) - num_leaves))
        if used[:num_leaves] == live:
            return [index for index, is_live in enumerate(live) if is_live]
        live = used[:num_leaves]


def _layout(batched: dict[str, Any]) -> Layout:
    return Layout({name: jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for name, a in batched.items()})


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _widened(leaf: jax.Array, like: Any) -> jax.Array:
    return leaf if _is_key(leaf) else leaf.astype(jnp.promote_types(leaf.dtype, like.dtype))


def _stored(leaf: jax.Array) -> jax.Array:
    """Returns a leaf as plain numbers, which a key from `jax.random.key` is not."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _restored(stored: jax.Array, like: Any) -> jax.Array:
    return jax.random.wrap_key_data(stored, dtype=like.dtype) if _is_key(like) else stored

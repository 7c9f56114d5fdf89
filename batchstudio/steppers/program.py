"""The device programs of a batch: start it, and step it into the ring.

A program continues from the newest row, so a rewind only has to mark an older row as the newest.
For that to work, each row stores what the task needs beside the channels: its random keys, its
counters, and so on. The traced step shows which leaves of the task's `State` those are; they
are the "live" leaves. The other leaves, which are nearly all of `mjx.Data`, are not stored in rows.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval
from mujoco import mjx

from batchstudio.base import patching
from batchstudio.history.ring import jax_arrays, packing
from batchstudio.history.schema import signals
from batchstudio.history.schema.channels import AFTER_RESET
from batchstudio.history.schema.row import Layout
from batchstudio.history.schema.state import DIVERGED, PARTS, divergence
from batchstudio.steppers import transition
from batchstudio.steppers.task import Fields, Task, tracing_env
from batchstudio.steppers.transition import Carry, InputOverrides, Noise

Row = dict[str, jax.Array]
_HostRow = Mapping[str, np.ndarray]
Leaves = list[jax.Array]
Known = dict[int, jax.Array]
"""Some of the leaves of a flattened `Carry`, by their indices."""
_Shaped = jax.Array | jax.ShapeDtypeStruct

# Envs restart in groups. A CPU pays for every env of a group, so its groups are small. An
# accelerator pays mostly for launching the reset's kernels, so it takes few, large groups.
_MIN_GROUP = 32
_GROUPS_ON_A_CPU = 128
_GROUPS_ON_AN_ACCELERATOR = 8


class Memory(NamedTuple):
    """The arrays that a batch keeps on the device. They are donated, so each keeps its address.

    Attributes:
        channels: The ring.
        resume: A ring of the other leaves that the next step reads.
        workspace: The rest of an opaque engine's data, by the index of the leaf.
    """

    channels: jax_arrays.Blocks
    resume: jax_arrays.Blocks
    workspace: Known


class Inputs(NamedTuple):
    """What a step takes as arguments, so that it can change without a compile.

    Attributes:
        params: The policy's weights.
        fields: The randomised fields of each env's model.
        envs: Each env's position among the envs of this process.
        qvel_noise: What a branch adds to `qvel` when it steps from its first row.
        add_qvel_noise: Whether to add it before the first step of the call, and whether to add it
            after each reset.
    """

    overrides: InputOverrides
    noise: Noise
    params: Any
    fields: Fields
    envs: jax.Array
    qvel_noise: jax.Array
    add_qvel_noise: tuple[jax.Array | np.bool_, jax.Array | np.bool_]


class Program:
    """Traces a task for the envs of one device. Creating it allocates and compiles nothing.

    Attributes:
        channels: The layout of the channels.
        resume: The layout of the other leaves that the next step reads.
        state_bytes: The size of one env's whole `State`, which exists only while a step runs.
        data_type: The batch's `mjx.Data`, with shapes in place of its arrays.
        no_overrides: The `InputOverrides` for this task that override nothing.
        recorded_obs: The channels that are the task's own observations.
        obs_paths: For each observation, recorded or not, the name that it would have in `resume`.
    """

    def __init__(self, task: Task, num_envs: int, platform: str) -> None:
        self.task = task
        self.num_envs = num_envs
        self.platform = platform
        groups = _GROUPS_ON_A_CPU if platform == "cpu" else _GROUPS_ON_AN_ACCELERATOR
        self._group_size = min(max(num_envs // groups, _MIN_GROUP), num_envs)
        self._start = jax.jit(self._per_env(lambda key: transition.start(task, key, num_envs)))
        keys = jax.ShapeDtypeStruct((num_envs, 2), jnp.uint32)
        first = jax.eval_shape(self._start, self._shapes_of(task.randomised.fields), keys)
        self.no_overrides = InputOverrides.idle(first.state, task.env.action_size)
        self.data_type = first.state.data
        self.recorded_obs = self._obs_to_record(first)
        self._types, self._tree = jax.tree.flatten(first)
        # A carry in which each leaf is replaced by its index.
        indices: Carry = self._tree.unflatten(range(len(self._types)))
        self._done_index = cast(int, indices.done)
        self._key_index = cast(int, indices.key)
        shared = set(task.engine.shared(indices.state.data))
        self._advance = jax.jit(self._advance_leaves)
        traced = self._trace(self.input_types(num_envs))

        jaxpr = task.engine.narrow_inputs(task.env.mj_model, traced.jaxpr.jaxpr)
        live = _live_inputs(jaxpr, len(self._types), always={self._done_index, self._key_index})
        self._live = [i for i in live if i not in shared]
        in_data = jax.tree.leaves(indices.state.data) if task.engine.opaque else []
        self._workspace = [i for i in in_data if i not in self._live]
        # A step recomputes the whole workspace, except for the bodies that are asleep.
        stale = self._workspace if task.engine.needs_waking(task.env.mj_model) else []
        self._restarted = [*self._live, *(i for i in stale if i not in shared)]

        # A leaf that is a channel is stored as that channel. Other live leaves go by their paths.
        obs = transition.observations(task, indices)
        kept = transition.kept_channels(task, indices) | {n: obs[n] for n in self.recorded_obs}
        self._channel_of = {index: name for name, index in kept.items()}
        self._index_of = kept | obs
        stored = jax.eval_shape(lambda leaves: [_stored(leaf) for leaf in leaves], self._types)
        _, row = traced.out_info
        self.channels = packing.layout_of({name: row[name] for name in [*kept, *row]})
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(indices)]
        self.obs_paths: dict[str, str] = {name: paths[index] for name, index in obs.items()}
        self._path_of = {i: paths[i] for i in self._live if i not in self._channel_of}
        self.resume = packing.layout_of({path: stored[i] for i, path in self._path_of.items()})
        self.state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in stored) // num_envs

    def input_types(self, num_envs: int) -> Inputs:
        """Returns inputs to trace with, for one device's envs or for all."""
        task = self.task
        positions = np.zeros(1, np.int32)
        per_env = task.randomised.fields, positions, self.data_type.qvel
        fields, envs, qvel_noise = self._shapes_of(per_env, num_envs)
        never = np.False_, np.False_
        return Inputs(
            self.no_overrides, Noise(), task.policy.params, fields, envs, qvel_noise, never
        )

    def take_over(self, old: "Program", memory: Memory, slot: jax.Array) -> Memory:
        """Converts the memory of a program with the same channels, to continue from `slot`.

        With other options, the engine may carry more derived quantities from one step to the next.
        Those start at zero.
        """
        kept = jax_arrays.load(old.resume, memory.resume, slot, self.num_envs)
        blank = self.allocate(len(next(iter(memory.channels.values()))))
        row = jax_arrays.load(self.resume, blank.resume, slot, self.num_envs)
        resume = packing.write(self.resume, blank.resume, slot, row | kept)
        return memory._replace(resume=resume, workspace=blank.workspace)

    def allocate(self, capacity: int) -> Memory:
        return Memory(
            jax_arrays.allocate(self.channels, capacity, self.num_envs),
            jax_arrays.allocate(self.resume, capacity, self.num_envs),
            {i: jnp.zeros_like(self._types[i]) for i in self._workspace},
        )

    def start(self, memory: Memory, keys: jax.Array, fields: Fields) -> Memory:
        """Resets every env, and writes row 0."""
        leaves = self.reset_leaves(fields, keys)
        first_row = self._per_env(
            lambda carry: transition.row(self.task, carry, self.recorded_obs, after_reset=True)
        )
        return self._write(memory, 0, leaves, first_row(fields, self._tree.unflatten(leaves)))

    def step(
        self, memory: Memory, slot: jax.Array, count: jax.Array, inputs: Inputs
    ) -> tuple[Memory, jax.Array]:
        """Takes `count` steps from the row in `slot`. Also returns a scalar to wait on.

        The loop's length is an argument, so one compiled program serves every count.
        """
        capacity = next(iter(memory.channels.values())).shape[0]

        def body(
            index: jax.Array, loop: tuple[Memory, jax.Array, Known]
        ) -> tuple[Memory, jax.Array, Known]:
            memory, slot, live = loop
            known = memory.workspace | live
            known |= self._restart({i: known[i] for i in self._restarted}, inputs.fields)
            leaves, qvel = self._filled(known), self._index_of["qvel"]
            at_first, at_reset = inputs.add_qvel_noise
            is_noisy = (at_first & (index == 0)) | (at_reset & live[self._done_index][:, None])
            leaves[qvel] = jnp.where(is_noisy, leaves[qvel] + inputs.qvel_noise, leaves[qvel])
            leaves, row = self._advance(leaves, inputs)
            slot = (slot + 1) % capacity
            return self._write(memory, slot, leaves, row), slot, {i: leaves[i] for i in live}

        loop = (memory, slot, self._load(memory, slot))
        memory, slot, _ = jax.lax.fori_loop(0, count, body, loop)
        return memory, slot

    def wake(self, memory: Memory, slot: jax.Array, fields: Fields) -> Memory:
        """Fills the workspace from the row in `slot`, for an engine that `needs_waking`."""
        carry = self._tree.unflatten(self._filled(memory.workspace | self._load(memory, slot)))
        leaves = jax.tree.leaves(
            self._per_env(lambda c: transition.wake(self.task, c))(fields, carry)
        )
        return memory._replace(workspace={i: leaves[i] for i in self._workspace})

    def amend(
        self,
        blocks: jax_arrays.Blocks,
        slot: jax.Array,
        envs: jax.Array,
        values: Row,
        own: jax.Array,
    ) -> jax_arrays.Blocks:
        """Overwrites channels of some `envs` in `slot`, and computes their `health` again.

        `own` has the positions of this device's envs. Envs of other devices are skipped.
        """
        row = jax_arrays.load(self.channels, blocks, slot, self.num_envs)
        envs = jnp.where(envs < own[0], self.num_envs, envs - own[0])
        row |= {name: row[name].at[envs].set(value, mode="drop") for name, value in values.items()}
        other_bits = row["health"] & (0xFF ^ DIVERGED)
        row["health"] = other_bits | divergence(row, leading=1)
        return packing.write(self.channels, blocks, slot, row)

    def fitting(self, channels: _HostRow, resume: _HostRow) -> tuple[_HostRow, _HostRow]:
        """Returns those entries of another source's row that fit this program's two layouts."""

        def fit(layout: Layout, values: _HostRow) -> _HostRow:
            return {
                name: np.asarray(values[name], field.dtype)
                for name, field in layout.fields.items()
                if name in values and np.shape(values[name]) == field.shape
            }

        # If the source does not say how its episode began, the task's own reset does not either.
        unknown = {name: np.full(self.channels.fields[name].shape, np.nan) for name in AFTER_RESET}
        channels, resume = {**unknown, **channels}, dict(resume)
        # The source may have kept an observation in the other of the two places.
        for name, path in self.obs_paths.items():
            if path in resume and name in self.recorded_obs:
                channels[name] = resume[path]
            elif name in channels:
                resume.setdefault(path, channels[name])
        return fit(self.channels, channels), fit(self.resume, resume)

    def start_from(self, memory: Memory, channels: Row, resume: Row) -> Memory:
        """Gives every env the same values in row 0."""

        def with_values(
            layout: Layout, blocks: jax_arrays.Blocks, values: Row
        ) -> jax_arrays.Blocks:
            row = jax_arrays.load(layout, blocks, jnp.int32(0), self.num_envs)
            row |= {
                name: jnp.broadcast_to(value, row[name].shape) for name, value in values.items()
            }
            return packing.write(layout, blocks, 0, row)

        return memory._replace(
            channels=with_values(self.channels, memory.channels, channels),
            resume=with_values(self.resume, memory.resume, resume),
        )

    def reset_leaves(self, fields: Fields, keys: jax.Array) -> Leaves:
        return self._widened_leaves(self._start(fields, keys))

    def follow(self, leaves: Leaves, fields: Fields, params: Any, before: Row, row: Row) -> Leaves:
        """Leads one env's task from the recorded row `before` to the recorded `row`.

        The task takes the row's action, and `mjx.step` gives it the row's state. So it computes
        the row's observation, and it and the policy remember what they would have. The `leaves`
        and `fields` have an env axis of length 1. The rows have only `followed` channels.
        """
        overrides = self.no_overrides
        if "action" in row:
            values = overrides.values | {"action": row["action"]}
            overrides = InputOverrides(np.int32(0), values, overrides.active | {"action": True})
        parts = {part: row[part] for part in PARTS if part in row}

        def step(carry: Carry) -> Carry:
            with patching.on_this_thread(
                mjx, "step", lambda model, data: mjx.forward(model, data.replace(**parts))
            ):
                carry = transition.step(self.task, carry, params, overrides, Noise(), jnp.int32(0))
            return self._tree.unflatten(self._widened_leaves(carry))

        known = {self._index_of[name]: value[None] for name, value in before.items()}
        carry = self._tree.unflatten([known.get(i, leaf) for i, leaf in enumerate(leaves)])
        return jax.tree.leaves(self._per_env(step)(fields, carry))

    def followed(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the channels of one env's recorded `rows` that fit the task's own."""
        types = {name: self._types[i] for name, i in self._index_of.items()}
        return {
            name: rows[name].astype(like.dtype)
            for name, like in types.items()
            if name in (rows.dtype.names or ()) and rows[name].shape[1:] == like.shape[1:]
        }

    def reset_at_row(self, reset: Leaves, at_own: Leaves, at_row: Leaves) -> Leaves:
        """Returns what a reset would have given if it had drawn the state of a recorded row.

        A task's reset cannot be given a state, but its step can. `at_own` and `at_row` are the
        `reset` after `follow` with its own state and with the row's. What is equal in the two, such
        as a counter, does not depend on the state, and so keeps the value of the reset.
        """
        indices: Carry = self._tree.unflatten(range(len(reset)))
        leaves = list(reset)
        for i in {*self._index_of.values(), *self._path_of} & {*jax.tree.leaves(indices.state)}:
            leaves[i] = jnp.where(at_own[i] == at_row[i], reset[i], at_row[i])
        return leaves

    def first_env(self, leaves: Leaves) -> tuple[Row, Row]:
        """Returns the channels and the `resume` that the leaves have of their first env."""
        channels = {name: leaves[i][0] for name, i in self._index_of.items()}
        return channels, {path: _stored(leaves[i])[0] for i, path in self._path_of.items()}

    def _obs_to_record(self, first: Carry) -> list[str]:
        task = self.task
        obs = transition.observations(task, first) if task.recipe.obs else {}
        numeric = {n: leaf for n, leaf in obs.items() if getattr(leaf.dtype, "kind", "V") in "biuf"}
        own_channels = self._per_env(lambda carry: transition.own_channels(task, carry.state))
        own = jax.eval_shape(own_channels, self._shapes_of(task.randomised.fields), first)
        return list(signals.unreplaced(numeric, own))

    def _shapes_of(self, tree: Any, num_envs: int | None = None) -> Any:
        """Returns the shapes and dtypes of per-env arrays, with the env axis set to `num_envs`."""
        envs = num_envs or self.num_envs
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((envs, *a.shape[1:]), a.dtype), tree)

    def _per_env(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Maps a function over envs, each with its own model. The result takes the fields first."""
        task = self.task

        def with_own_model(own: Fields, *arguments: Any) -> Any:
            with tracing_env(task, own):
                return function(*arguments)

        # With `jit` inside, the task's Python runs once however many envs it is mapped over.
        return jax.vmap(jax.jit(with_own_model))

    def _trace(self, inputs: Inputs) -> jax.stages.Traced:
        """Traces the step. Widens a leaf's dtype if, say, a reset gives 0 and a step gives 0.5."""
        while True:
            self._types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self._types]
            traced = self._advance.trace(self._types, inputs)
            stepped, _ = traced.out_info
            if all(a.dtype == b.dtype for a, b in zip(self._types, stepped, strict=True)):
                return traced
            self._types = stepped

    def _filled(self, known: Known) -> Leaves:
        """Returns all leaves, with zeros for those not in `known`, which are never read."""
        return [known[i] if i in known else jnp.zeros_like(t) for i, t in enumerate(self._types)]

    def _widened_leaves(self, carry: Carry) -> Leaves:
        pairs = zip(jax.tree.leaves(carry), self._types, strict=True)
        return [_widened(leaf, like) for leaf, like in pairs]

    @jax.named_scope("batchstudio.restart")
    def _restart(self, known: Known, fields: Fields) -> Known:
        """Resets the envs that have ended, a group at a time, and computes no reset for the rest.

        With thousands of envs, a few end in nearly every step.
        """

        def restart_group(known: Known) -> Known:
            # Unused places in the group point past the last env, so their results are dropped.
            (envs,) = jnp.nonzero(
                known[self._done_index], size=self._group_size, fill_value=self.num_envs
            )
            own_fields, keys = jax.tree.map(
                lambda array: array.at[envs].get(mode="clip"), (fields, known[self._key_index])
            )
            fresh = self.reset_leaves(own_fields, keys)
            return {i: leaf.at[envs].set(fresh[i], mode="drop") for i, leaf in known.items()}

        return jax.lax.while_loop(lambda known: known[self._done_index].any(), restart_group, known)

    def _advance_leaves(self, leaves: Leaves, inputs: Inputs) -> tuple[Leaves, Row]:
        """Steps every env."""

        def step(carry: Carry, env: jax.Array) -> tuple[Carry, Row]:
            carry = transition.step(
                self.task, carry, inputs.params, inputs.overrides, inputs.noise, env
            )
            carry = self._tree.unflatten(self._widened_leaves(carry))
            return carry, transition.row(self.task, carry, self.recorded_obs)

        carry, row = self._per_env(step)(inputs.fields, self._tree.unflatten(leaves), inputs.envs)
        return jax.tree.leaves(carry), row

    @jax.named_scope("batchstudio.write")
    def _write(self, memory: Memory, slot: jax.Array | int, leaves: Leaves, row: Row) -> Memory:
        resume = {path: _stored(leaves[i]) for i, path in self._path_of.items()}
        return memory._replace(
            channels=packing.write(self.channels, memory.channels, slot, row),
            resume=packing.write(self.resume, memory.resume, slot, resume),
            workspace={i: leaves[i] for i in self._workspace},
        )

    def _load(self, memory: Memory, slot: jax.Array) -> Known:
        """Returns the live leaves of the row in `slot`."""
        row = jax_arrays.load(self.channels, memory.channels, slot, self.num_envs)
        resume = jax_arrays.load(self.resume, memory.resume, slot, self.num_envs)
        return {
            i: row[self._channel_of[i]]
            if i in self._channel_of
            else _restored(resume[self._path_of[i]], self._types[i])
            for i in self._live
        }


def _live_inputs(jaxpr: core.Jaxpr, num_leaves: int, always: set[int]) -> list[int]:
    """Returns the leaves on which any later row depends, and those that are `always` needed.

    The jaxpr's first `num_leaves` inputs and outputs are the leaves; its other outputs are the row.
    """
    live = [index in always for index in range(num_leaves)]
    while True:
        _, used = partial_eval.dce_jaxpr(jaxpr, live + [True] * (len(jaxpr.outvars) - num_leaves))
        needed = [used[index] or index in always for index in range(num_leaves)]
        if needed == live:
            return [index for index, is_live in enumerate(live) if is_live]
        live = needed


def _is_key(leaf: _Shaped) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _widened(leaf: jax.Array, like: _Shaped) -> jax.Array:
    return leaf if _is_key(leaf) else leaf.astype(jnp.promote_types(leaf.dtype, like.dtype))


def _stored(leaf: jax.Array) -> jax.Array:
    """Returns a leaf as plain numbers. A typed key from `jax.random.key` becomes its raw data."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _restored(stored: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.random.wrap_key_data(stored, dtype=like.dtype) if _is_key(like) else stored

"""`JaxDriver`, which drives a task that is written in JAX for one env, in one compiled program.

It needs nothing of `steppers`, so it also runs in a trainer that has another version of MJX.
"""

import abc
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from mujoco import mjx

from batchstudio.analysis.history import History
from batchstudio.base import long_jobs, patching
from batchstudio.evaluation.driver import MAX_OBS_NUMBERS, Cues, Driver, ObsChange, Trial, cued
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model import jax_models
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import Models
from batchstudio.history.origin import Origin
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import jax_channels
from batchstudio.history.schema import state as integration
from batchstudio.history.schema.row import EpisodeTotals, complete

# The program returns to Python this often, so that progress shows and Ctrl-C is heard.
_MAX_STEPS_IN_A_CALL = 25

Arrays = dict[str, jax.Array]


class _Envs(NamedTuple):
    """The batch between two steps.

    Attributes:
        leaves: Those of the task's state.
        recent: The last observations as `[lags, envs, numbers]`, the newest first.
        episodes: How many episodes each env has ended.
        after_reset: The channels `AFTER_RESET`.
    """

    leaves: list[jax.Array]
    memory: Any
    keys: jax.Array
    recent: Arrays
    done: jax.Array
    episodes: jax.Array
    totals: EpisodeTotals[jax.Array]
    after_reset: Arrays


class _Constants(NamedTuple):
    """What stays the same in a trial. `starts` has the leaves that a new episode restores."""

    params: Any
    fields: Any
    obs: dict[str, ObsChange]
    starts: dict[int, jax.Array]


class JaxDriver(Driver):
    """A subclass gives the task and the policy, each for one env.

    Attributes:
        params: The policy's weights.
    """

    params: Any = None

    def __init__(self, origin: Origin, base: Any, fields: Arrays, seed: int) -> None:
        """Takes the `mjx.Model` that all envs start from, and the fields that are each one's own.

        The models of `origin` have each env's differences from the nominal model.
        """
        self.model, self.dt = origin.models.nominal, origin.dt
        self.num_envs = len(origin.models.env_ids)
        self._origin, self._base, self._fields = origin, jax_models.by_name(base), dict(fields)
        self._keys = jax.random.split(jax.random.PRNGKey(seed), self.num_envs)
        self._start = self._per_env(self.reset)
        self._first = jax.eval_shape(self._start, self._fields, self._keys)
        self._types, self._tree = jax.tree.flatten(self._first)
        # A state in which each leaf is replaced by its index.
        self._index = index = self._tree.unflatten(range(len(self._types)))
        data = self.data_of(index)
        self._parts = {p: getattr(data, p) for p in integration.PARTS if hasattr(data, p)}
        self._obs = jax_channels.observations(index.obs)
        self.obs_sizes = {
            name: size
            for name, at in self._obs.items()
            if jnp.issubdtype(self._types[at].dtype, jnp.floating)
            and 0 < (size := math.prod(self._types[at].shape[1:])) <= MAX_OBS_NUMBERS
        }
        command = index.info.get("command")
        self._commands = {"command": command} if isinstance(command, int) else {}
        self.input_shapes = {n: self._types[at].shape[1:] for n, at in self._commands.items()}

    @abc.abstractmethod
    def with_model(self, own: Arrays) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which the task is traced, with one env's own fields."""

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> Any:
        """Returns one env's first state."""

    @abc.abstractmethod
    def step(self, state: Any, action: jax.Array) -> Any:
        """Returns one env's next state."""

    @abc.abstractmethod
    def act(self, params: Any, obs: Any, memory: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        """Returns one env's action, and the policy's next memory."""

    def initial_memory(self) -> Any:
        return ()

    def data_of(self, state: Any) -> Any:
        return state.data

    def other_channels(self, state: Any) -> Arrays:
        """Returns more channels of one env. `health` has the bits that only the engine knows."""
        return {}

    def compiled(self, programs: Sequence[jax.stages.Lowered]) -> list[jax.stages.Compiled]:
        return [each.compile() for each in programs]

    def can_vary(self, field: str) -> bool:
        return field in self._base

    def read_by_policy(self) -> Collection[str]:
        obs = jax.tree.map(lambda each: jnp.zeros(each.shape[1:], each.dtype), self._first.obs)
        memory = self.initial_memory()
        traced = jax.make_jaxpr(lambda obs: self.act(self.params, obs, memory, self._keys[0]))(obs)
        _, is_used = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars))
        pairs = zip(self._obs, is_used, strict=True)
        return [name for name, used in pairs if used and name in self.obs_sizes]

    def prepare(self, fields: Collection[str], max_lag: int, steps: int) -> None:
        for name in sorted({*fields} - self._fields.keys()):
            own = jnp.asarray(self._base[name])
            self._fields[name] = jnp.broadcast_to(own, (self.num_envs, *own.shape))
        self._edited, self._max_lag, self._steps = fields, max_lag, steps
        self._in_a_call = max(n for n in range(1, _MAX_STEPS_IN_A_CALL + 1) if steps % n == 0)
        self._programs: Sequence[Callable[..., Any]] = ()
        self._step = self._per_env(self._stepped)
        # A reset may give the integer 0 where a step gives 0.5.
        action = jnp.zeros((self.num_envs, self.action_size))
        stepped, _ = jax.eval_shape(self._step, self._fields, self._first, action, {})
        self._types = jax.tree.leaves(stepped)

    def roll(self, trial: Trial) -> Iterator[History]:
        fields = trial.edited(
            {name: np.asarray(v)[trial.seeds] for name, v in self._fields.items()}
        )
        start = fields, self._keys[trial.seeds], np.int32(trial.first_age)

        def cues(first: int) -> Cues:
            return jax.tree.map(lambda each: each[first : first + self._in_a_call], trial.cues)

        if not self._programs:
            envs, starts = jax.eval_shape(self._begin, *start, cues(0))
            constants = _Constants(self.params, fields, trial.obs, starts)
            lowered = (
                jax.jit(self._begin).lower(*start, cues(0)),
                jax.jit(self._advance).lower(envs, constants, cues(0)),
            )
            self._programs = self.compiled(lowered)
        begin, advance = self._programs
        envs, starts = begin(*start, cues(0))
        constants = jax.device_put(_Constants(self.params, fields, trial.obs, starts))
        with long_jobs.counting(trial.title, trial.steps, "step") as count:
            for first in range(0, trial.steps, self._steps):
                blocks = []
                for step in range(first, first + self._steps, self._in_a_call):
                    envs, rows = advance(envs, constants, cues(step))
                    blocks.append(jax.device_get(rows))
                    count(self._in_a_call)
                rows = {name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]}
                yield self._history(rows, first, trial.seeds, fields)

    def _history(self, rows: Fields, first: int, seeds: np.ndarray, fields: Fields) -> History:
        own = {name: values[seeds] for name, values in self._origin.models.fields.items()}
        own |= {name: fields[name] for name in self._edited}
        models = Models(lambda: self.model, lambda: own, np.arange(self.num_envs))
        origin = dataclasses.replace(self._origin, models=models)
        return History(MemoryStore.of_channels(origin, rows, first))

    def _per_env(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Maps a function over envs, each with its own model. The result takes the fields first."""

        def with_own_model(own: Arrays, *arguments: Any) -> Any:
            with self.with_model(own):
                return function(*arguments)

        return jax.vmap(jax.jit(with_own_model))

    def _stepped(self, state: Any, action: jax.Array, forces: Arrays) -> tuple[Any, Arrays]:
        own_step = mjx.step

        # A task may write forces of its own, so the cues are imposed just before the physics.
        def step(model: mjx.Model, data: mjx.Data) -> mjx.Data:
            imposed = {name: cued(getattr(data, name), each) for name, each in forces.items()}
            return own_step(model, data.replace(**imposed))

        with patching.on_this_thread(mjx, "step", step):
            state = jax.tree.map(jnp.asarray, self.step(state, action))
        return state, self.other_channels(state)

    def _typed(self, state: Any) -> list[jax.Array]:
        pairs = zip(jax.tree.leaves(state), self._types, strict=True)
        return [
            leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype) for leaf, like in pairs
        ]

    def _flat_obs(self, leaves: list[jax.Array]) -> Arrays:
        return {n: leaves[self._obs[n]].reshape(self.num_envs, -1) for n in self.obs_sizes}

    def _fresh_memory(self) -> Any:
        return jax.vmap(lambda _: jax.tree.map(jnp.asarray, self.initial_memory()))(self._keys)

    def _begin(
        self, fields: Arrays, keys: jax.Array, age: jax.Array, cues: Cues
    ) -> tuple[_Envs, dict[int, jax.Array]]:
        leaves, index = self._typed(self._start(fields, keys)), self._index
        for name, at in self._commands.items():
            leaves[at] = cued(leaves[at], cues.inputs[name][0])
        restored = jax.tree.leaves((self._parts, index.obs, index.done, index.metrics, index.info))
        zeros = jnp.zeros(self.num_envs, jnp.int32)
        envs = _Envs(
            leaves,
            self._fresh_memory(),
            # A `split` of these keys would repeat those that the task draws from them.
            jax.vmap(functools.partial(jax.random.fold_in, data=0x5EED))(keys),
            {
                n: jnp.stack([obs] * (self._max_lag + 1))
                for n, obs in self._flat_obs(leaves).items()
            },
            done=zeros > 0,
            episodes=zeros,
            totals=EpisodeTotals(zeros + age, jnp.zeros(self.num_envs)),
            after_reset={n: leaves[self._parts[p]] for n, p in naming.AFTER_RESET.items()},
        )
        return envs, {at: leaves[at] for at in restored}

    def _advance(self, envs: _Envs, constants: _Constants, cues: Cues) -> tuple[_Envs, Arrays]:
        def step(envs: _Envs, cue: Cues) -> tuple[_Envs, Arrays]:
            envs, action = self._acted(self._restarted(envs, constants), constants)
            return self._after(envs, constants, cued(action, cue.action), cue)

        return jax.lax.scan(step, envs, cues)

    def _restarted(self, envs: _Envs, constants: _Constants) -> _Envs:
        """Gives each env that is done the first state of another, so that no reset is computed."""

        def where_done(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(envs.done.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        leaves, source = list(envs.leaves), jnp.arange(self.num_envs) + envs.episodes
        for at, start in constants.starts.items():
            leaves[at] = where_done(start[source % self.num_envs], leaves[at])
        return envs._replace(
            leaves=leaves,
            memory=jax.tree.map(where_done, self._fresh_memory(), envs.memory),
            totals=envs.totals.restarted(envs.done),
            after_reset={
                name: where_done(leaves[self._parts[part]], envs.after_reset[name])
                for name, part in naming.AFTER_RESET.items()
            },
        )

    def _acted(self, envs: _Envs, constants: _Constants) -> tuple[_Envs, jax.Array]:
        keys = jax.vmap(lambda key: jax.random.split(key, 2 + len(self.obs_sizes)))(envs.keys)
        leaves, recent = list(envs.leaves), {}
        for place, (name, obs) in enumerate(self._flat_obs(leaves).items(), 2):
            recent[name] = jnp.concatenate([obs[None], envs.recent[name][:-1]])
            draw = functools.partial(jax.random.normal, shape=obs.shape[1:])
            seen = constants.obs[name].seen(recent[name], jax.vmap(draw)(keys[:, place]))
            leaves[self._obs[name]] = seen.reshape(leaves[self._obs[name]].shape)
        obs = jax.tree.map(leaves.__getitem__, self._index.obs)
        act = functools.partial(self.act, constants.params)
        action, memory = jax.vmap(act)(obs, envs.memory, keys[:, 1])
        return envs._replace(memory=memory, keys=keys[:, 0], recent=recent), action

    def _after(
        self, envs: _Envs, constants: _Constants, action: jax.Array, cue: Cues
    ) -> tuple[_Envs, Arrays]:
        """Takes the task's step, imposes the cues, and returns the envs and their row."""
        state = self._tree.unflatten(envs.leaves)
        state, others = self._step(constants.fields, state, action, cue.forces)
        leaves = self._typed(state)
        for name, at in self._commands.items():
            leaves[at] = cued(leaves[at], cue.inputs[name])
        leaves[self._parts["qvel"]] += cue.push
        state = self._tree.unflatten(leaves)
        totals, has_ended = envs.totals.after_step(state.reward), state.done != 0
        is_over = totals.steps >= (self.episode_length or math.inf)
        row = {name: leaves[at] for name, at in (self._parts | self._obs).items()}
        row |= naming.of_state(state) | envs.after_reset | others
        row |= {"action": action, "done": has_ended, "truncated": is_over & ~has_ended}
        row = complete(row, totals, integration.defaults(self.model), others.get("health", 0))
        done = row["done"]
        for name in cue.state.keys() & self._parts.keys():
            at = self._parts[name]
            leaves[at] = cued(leaves[at], cue.state[name].reshape(leaves[at].shape))
            # An env whose state is set goes on from that.
            done &= jnp.isnan(cue.state["time"])
        episodes = envs.episodes + done
        return envs._replace(leaves=leaves, done=done, episodes=episodes, totals=totals), row

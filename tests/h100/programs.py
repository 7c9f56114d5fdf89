"""Compiles each of our device programs for the card, and counts what it would cost there."""

import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import batchstudio as bs
from batchstudio.base.recipe import Recipe
from batchstudio.history.ring import jax_arrays, packing
from batchstudio.history.ring.jax_arrays import JaxArrays
from batchstudio.history.ring.queries import ConditionTable
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.ring.totals import Summing, sum_bins
from batchstudio.history.store import Query
from batchstudio.rl.policies import policy_loader
from batchstudio.rl.tasks import task_loader
from batchstudio.steppers import breakpoints, compiling, transition
from batchstudio.steppers.engines import warp_patches
from batchstudio.steppers.program import Program
from tests.h100 import card
from tests.h100.hlo import Module

ENVS, HISTORY = 4096, 5.0
MAX_SCRATCH = 0.05


class Cost(NamedTuple):
    """`kernels` and `waits` leave out the task's own. `scratch` and `physics` are shares of the ring."""

    kernels: int
    waits: int
    copies: list[str]
    scratch: float
    physics: float = 0.0


def traced(name, backend):
    """Returns a task's program, and the rows of its ring."""
    recipe = Recipe(name, backend=backend)
    name, env = task_loader.resolve(recipe, ENVS)
    task = task_loader.make_task(recipe, name, env, policy_loader.resolve(None, env, False))
    with warp_patches.no_overflow_warnings():
        return Program(task, ENVS, "gpu"), packing.capacity_for(HISTORY, float(env.dt))


def step(program, capacity, donate=True):
    with warp_patches.no_overflow_warnings():
        lowered = compiling.lower_step(program, card.OnCard(ENVS, donate), capacity)
    held = jax.eval_shape(lambda: program.allocate(capacity))
    blocks = [*held.channels.values(), *held.resume.values()]
    cost = _cost(lowered.compile(), blocks, looped=True)
    if cost.scratch > MAX_SCRATCH and not cost.copies:
        return cost._replace(physics=_physics_bytes(program) / _size(blocks))
    return cost


def queries(program, capacity):
    layout = program.channels
    blocks = card.placed(jax.eval_shape(lambda: jax_arrays.allocate(layout, capacity, ENVS)))
    ring = RingStore(None, layout, JaxArrays(blocks), np.arange(ENVS))
    asked = {
        "rows": [Query.GRID, Query.ROWS, "qpos", "health"],
        "health": [Query.HEALTH_BITS],
        "rank": [Query.RANK, Query.RANK_OF_ONE_STEP],
        "percentiles": [Query.BANDS],
        "outliers": [Query.OUTLIERS],
    }
    compiled = {name: [p for q in each for p in ring.programs(q)] for name, each in asked.items()}
    summing = Summing(layout, ring.arrays.total_bins)
    compiled["totals"] = ring.compile(sum_bins, summing, np.zeros(3, np.int32))
    compiled["breakpoint"] = breakpoints.compiled_test(ring, None, ConditionTable.blank())
    return {
        name: Cost(*map(max, zip(*(_cost(p, blocks.values()) for p in each), strict=True)))
        for name, each in compiled.items()
    }


def probe(model, method, donate=True):
    """`method` is `write` or `append`. The scan's own work is a kernel for each of its arrays."""
    data = {
        "qpos": np.zeros((ENVS, model.nq), np.float32),
        "qvel": np.zeros((ENVS, model.nv), np.float32),
    }

    def channels(data):
        return {"reward": data["qvel"][:, 0], "done": data["qpos"][:, 0] > 0.5}

    def turn(carry, _):
        tape, data = carry[0], jax.tree.map(jnp.cos, carry[1])
        return (getattr(recorder, method)(tape, data, **channels(data)), data), None

    def train(carry):
        return jax.lax.scan(turn, carry, length=32)[0]

    with (
        tempfile.TemporaryDirectory() as folder,
        bs.Probe(model, f"{folder}/probe", HISTORY, 0.02, log=folder, answer_every=16) as recorder,
    ):
        tape = jax.eval_shape(lambda: recorder.init(data, **channels(data)))
        compiled = card.jit(train, donate_argnums=0 if donate else ()).lower((tape, data)).compile()
    return _cost(compiled, tape.blocks.values(), looped=True)


def _cost(compiled, blocks, looped=False):
    module = Module(compiled.as_text())
    ours = [
        each for each in (module.one_turn() if looped else module.whole()) if not each.is_the_tasks
    ]
    return Cost(
        sum(each.launches for each in ours),
        sum(each.waits for each in ours),
        [each.text.strip()[:160] for each in module.copies(blocks)],
        compiled.memory_analysis().temp_size_in_bytes / _size(blocks),
    )


def _physics_bytes(program):
    """Returns what the task's step holds in a loop with nothing of ours: its state and its scratch."""
    task = program.task

    def run(states, actions):
        return jax.lax.fori_loop(0, 2, lambda _, s: jax.vmap(task.env.step)(s, actions), states)

    def first(key):
        state = transition.start(task, key, ENVS).state
        return task.env.step(state, jnp.zeros(task.env.action_size))

    with warp_patches.no_overflow_warnings():
        states = jax.eval_shape(jax.vmap(first), np.zeros((ENVS, 2), np.uint32))
        lowered = card.jit(run, donate_argnums=0).lower(
            states, np.zeros((ENVS, task.env.action_size), np.float32)
        )
    sizes = lowered.compile().memory_analysis()
    # An opaque engine's data is in our arguments too, and so is no part of our scratch.
    return sizes.temp_size_in_bytes + (0 if task.engine.opaque else sizes.output_size_in_bytes)


def _size(blocks):
    return sum(block.size * block.dtype.itemsize for block in blocks)

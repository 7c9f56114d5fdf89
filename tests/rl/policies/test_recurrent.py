"""A policy with memory, whose action is worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import batchstudio as bs
from tests.support.tasks import Counter


def remembering(obs, memory, rng):
    """Gives how many steps it has seen, and a little of a random walk."""
    memory = {"count": memory["count"] + 1, "walk": memory["walk"] + jax.random.uniform(rng, (1,))}
    return memory["count"] + memory["walk"] / 100, memory


POLICY = bs.Recurrent(remembering, {"count": 0, "walk": np.zeros(1)})


def test_memory_starts_afresh_with_each_episode_and_a_rewind_and_a_branch_repeat_it(tmp_path):
    sim = bs.Simulation(Counter(5), policy=f"{__file__}:POLICY", num_envs=3)
    sim.step(12)
    actions = sim.history.read("action", 1).ravel()
    assert actions.astype(int).tolist() == [0, *np.arange(12) % 5 + 1]
    sim.history.save(tmp_path / "a")
    sim.rewind(7)
    sim.step(5)
    assert (sim.history.read("action", 1).ravel() == actions).all()
    for twin in (
        bs.branch(sim, 1, 7),
        bs.branch(bs.open(tmp_path / "a"), 1, 7, task=Counter(5), policy=POLICY),
    ):
        twin.step(5)
        assert (twin.history.read("action").ravel() == actions[7:]).all()


@pytest.mark.parametrize(
    ("step", "initial", "message"),
    [
        (lambda obs, memory, rng: jnp.zeros(1), 0, "did not return an action and a memory"),
        (lambda obs, memory, rng: (obs, jnp.zeros(3)), np.zeros(2), r"shapes \(3,\), but its"),
        (lambda obs, rng: obs, 0, r"Recurrent takes step\(obs, memory, rng\)"),
        (remembering, "none", "initial memory"),
    ],
)
def test_a_mistake_is_named(step, initial, message):
    with pytest.raises(bs.Error, match=message):
        bs.Simulation(Counter(), policy=bs.Recurrent(step, initial))


def test_another_policy_in_a_branch_starts_with_its_own_memory():
    counting = bs.Recurrent(lambda obs, memory, rng: (memory, memory + 1), jnp.zeros(1))
    sim = bs.Simulation(Counter(9), policy=counting, num_envs=1)
    sim.step(4)
    twin = bs.branch(sim, 0, 3, policy=bs.Recurrent(counting.step, jnp.full(1, 50.0)))
    twin.step(2)
    assert twin.history.read("action").ravel()[1:].tolist() == [50, 51]

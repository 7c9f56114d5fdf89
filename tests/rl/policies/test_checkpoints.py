"""Brax's checkpoints, against Brax's own inference."""

import functools
import importlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.rl.tasks.cartpole import Cartpole
from batchstudio.viewer.events import CheckpointEvent
from tests.support import compiles

pytestmark = pytest.mark.slow


class Drifting(Cartpole):
    """A cartpole with no physics to compile. Its observation follows the action."""

    def step(self, state, action):
        return state._replace(obs=0.9 * state.obs + 0.1 * action)


def with_obs(state):
    return {"obs": state.obs}


def save(folder, step, algorithm="ppo", obs=None, actions=1, diverged=None, **network):
    """Saves random weights as Brax's trainer does, and returns Brax's policy for them."""
    from brax.training.acme import running_statistics, specs

    networks, checkpoint = (
        importlib.import_module(f"brax.training.agents.{algorithm}.{name}")
        for name in ("networks", "checkpoint")
    )
    obs = jnp.zeros(4) if obs is None else obs
    spec = jax.tree.map(lambda x: specs.Array(x.shape, jnp.dtype("float32")), obs)
    key = jax.random.PRNGKey(step)
    seen = jax.tree.map(lambda x: 0.1 + 0.3 * jax.random.normal(key, (50, *x.shape)), obs)
    if diverged:
        seen[diverged] *= np.nan
    normaliser = running_statistics.update(running_statistics.init_state(spec), seen)
    factory = functools.partial(getattr(networks, f"make_{algorithm}_networks"), **network)
    size = len(obs) if algorithm == "sac" else jax.tree.map(lambda x: x.shape, obs)
    made = factory(size, actions, preprocess_observations_fn=running_statistics.normalize)
    params = normaliser, made.policy_network.init(key)
    config = checkpoint.network_config(size if algorithm == "sac" else spec, actions, True, factory)
    checkpoint.save(folder, step, params, config)
    return lambda obs: networks.make_inference_fn(made)(params, True)(obs, key)[0]


def assert_acts_as(sim, brax_policy):
    sim.step(3)
    history = sim.history
    obs = {n[4:]: history.read(n)[-4:-1] for n in history.channels if n.startswith("obs")}
    expected = brax_policy(obs.get("", obs))
    assert np.ptp(expected) > 1e-3
    # After a fall, the policy sees the new episode's first observation, which is in no row.
    seen = ~history.read("done")[-4:-1]
    np.testing.assert_allclose(history.read("action")[-3:][seen], expected[seen], atol=1e-5)


@pytest.mark.parametrize(
    ("backend", "algorithm"), [("mjx", "ppo"), ("warp", "ppo"), ("mjx", "sac")]
)
def test_it_acts_as_brax_does_and_switches_without_a_compile(tmp_path, backend, algorithm):
    old, new = (save(tmp_path, step, algorithm) for step in (900, 1000))
    task = Drifting() if algorithm == "sac" else "cartpole"
    sim = bs.Simulation(task, backend=backend, num_envs=5, policy=tmp_path, channels=with_obs)
    assert_acts_as(sim, new)
    with compiles.counted() as compiled:
        sim.load_checkpoint(tmp_path / "000000000900")
        sim.step(1)
    assert compiled == []
    assert_acts_as(sim, old)


def test_dict_observations_reach_the_policy_by_its_key(tmp_path):
    class Privileged(Drifting):
        def reset(self, rng):
            return self._split(super().reset(rng))

        def step(self, state, action):
            return self._split(super().step(state._replace(obs=state.obs["state"]), action))

        def _split(self, state):
            return state._replace(obs={"seen": state.obs[:3], "state": state.obs})

    obs = {"seen": jnp.zeros(3), "state": jnp.zeros(4)}
    policy = save(tmp_path, 1, obs=obs, policy_obs_key="seen", activation=jax.nn.relu)
    assert_acts_as(bs.Simulation(Privileged(), policy=str(tmp_path), channels=with_obs), policy)


def test_stochastic_actions_scatter_round_the_likeliest(tmp_path):
    policy = save(tmp_path, 1)
    sim = bs.Simulation(
        Drifting(), num_envs=2000, policy=tmp_path, stochastic=True, channels=with_obs
    )
    sim.step(1)
    miss = sim.history.read("action")[1] - policy(sim.history.read("obs")[0])
    assert abs(np.median(miss)) < 0.06 < np.std(miss)


def test_the_window_follows_training_and_passes_over_what_is_half_written(tmp_path, show):
    run, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    first = save(run, 1)
    sim = bs.Simulation("cartpole", num_envs=5, policy=run, channels=with_obs)
    window = show(sim)

    def until(condition):
        window.until(lambda: (state := window.controls.checkpoints) and condition(state))

    save(elsewhere, 3)
    config = elsewhere / "000000000003" / "ppo_network_config.json"
    config.write_text(config.read_text()[:40])
    (elsewhere / "000000000003").rename(run / "000000000003")
    second = save(run, 2)
    until(lambda state: state.current.name == "000000000002")
    assert len(window.controls.checkpoints.offered) == 2
    assert_acts_as(sim, second)

    save(run, 4, policy_hidden_layer_sizes=(8,))
    until(lambda state: "another network" in state.problem)
    assert_acts_as(sim, second)

    window.controls.choose_checkpoint(CheckpointEvent(run / "000000000001"))
    until(lambda state: not state.following and not state.problem)
    assert_acts_as(sim, first)


def cut_the_weights(path):
    for file in path.rglob("*/d/*"):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize(
    ("saved", "damage", "message"),
    [
        ({"obs": np.zeros(48), "actions": 12}, None, "size 48 and action size 12.*has 4 and 1"),
        ({"actions": 2}, None, "size 4 and action size 2.*has 4 and 1"),
        ({"obs": {"state": np.zeros(4)}}, None, "{state: 4}.*has 4 and 1"),
        ({}, shutil.rmtree, "no checkpoint in"),
        ({}, lambda path: (path / "ppo_network_config.json").unlink(), "cut off"),
        ({}, lambda path: (path / "_METADATA").write_text("{"), "cut off or damaged"),
        ({}, cut_the_weights, "cut off or damaged"),
    ],
)
def test_a_bad_checkpoint_is_refused_before_the_compile(tmp_path, caplog, saved, damage, message):
    save(tmp_path, 1, **saved)
    if damage:
        damage(tmp_path / "000000000001")
    with compiles.counted() as compiled, pytest.raises(bs.Error, match=message):
        bs.Simulation("cartpole", policy=tmp_path)
    assert "jit(step)" not in compiled
    assert "Event loop" not in caplog.text


def test_braxs_own_loader_fails_on_its_own_checkpoint(tmp_path):
    """When this fails, `rl/checkpoints.py` need no longer rebuild the networks."""
    from brax.training.agents.ppo import checkpoint

    save(tmp_path, 1)
    with pytest.raises(KeyError):
        checkpoint.load_policy(tmp_path / "000000000001")


def test_weights_that_are_not_finite_are_said_to_be_so(tmp_path):
    save(
        tmp_path,
        100,
        policy_network_kernel_init_fn=jax.nn.initializers.constant,
        policy_network_kernel_init_kwargs={"value": np.nan},
    )
    with pytest.warns(UserWarning, match="000000000100 are not finite"):
        bs.Simulation(Drifting(), num_envs=1, policy=tmp_path)


@pytest.mark.filterwarnings("error:.*are not finite")
def test_a_nan_that_only_the_critic_saw_is_not_held_against_the_policy(tmp_path):
    class Privileged(Drifting):
        def reset(self, rng):
            state = super().reset(rng)
            return state._replace(obs={"state": state.obs})

        def step(self, state, action):
            return state

    obs = {"state": jnp.zeros(4), "critic": jnp.zeros(2)}
    brax_policy = save(tmp_path, 1, obs=obs, diverged="critic")
    sim = bs.Simulation(Privileged(), num_envs=1, policy=tmp_path)
    sim.step(1)
    seen = {"state": sim.history.read("obs/state")[0]}
    assert np.isfinite(brax_policy(seen)).all()
    np.testing.assert_allclose(sim.history.read("action")[1], brax_policy(seen), atol=1e-5)

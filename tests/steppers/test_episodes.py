"""Resets, truncation, pushes, the user's channels and health."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from mujoco import mjx

import batchstudio as bs
from tests.support.tasks import Counter
from tests.support.trainers import heavier


def test_a_done_row_holds_the_fall_and_the_next_is_a_new_episode():
    sim = bs.Simulation(Counter(limit=3), num_envs=2)
    sim.step(7)
    read = lambda name: sim.history.read(name, 1).ravel().tolist()  # noqa: E731
    assert read("qpos") == [0, 1, 2, 3, 1, 2, 3, 1]
    assert read("done") == [False, False, False, True, False, False, True, False]
    assert read("episode_step") == [0, 1, 2, 3, 1, 2, 3, 1]
    assert not any(read("truncated"))
    tags = read("metrics/tag")
    assert tags[0] == tags[3] != tags[4] == tags[6] != tags[7]
    assert sim.history.episodes() == [
        bs.Episode(env, steps, 6.0, False) for steps in (range(1, 4), range(4, 7)) for env in (0, 1)
    ]


@pytest.mark.slow
def test_a_cartpole_that_is_left_alone_is_recorded_lying_down():
    sim = bs.Simulation("cartpole", num_envs=4, policy="zero")
    sim.step(150)
    episodes = [each for each in sim.history.episodes() if each.steps[-1] < 150]
    assert {each.env for each in episodes} == {0, 1, 2, 3}
    for env, steps, *_ in episodes:
        before, fall, after = np.abs(sim.history.read("qpos", env, steps[-1] + np.arange(-1, 2)))
        assert after[0, 1] < 0.3 < before[0, 1] <= 0.8 < fall[0, 1]


@pytest.mark.parametrize(("limit", "truncated"), [(3, False), (4, True)])
def test_a_fall_on_the_last_step_is_no_truncation(limit, truncated):
    sim = bs.Simulation(Counter(limit), num_envs=1, episode_length=3, history=0.1)
    sim.step(4)
    assert sim.history.steps == range(3, 5)
    assert sim.history.episodes() == [bs.Episode(0, range(1, 4), 6.0, truncated)]


def test_each_env_is_first_reset_with_its_share_of_the_seed():
    sim = bs.Simulation(Counter(), num_envs=3, seed=7)
    keys = jax.random.split(jax.random.PRNGKey(7), 3)
    assert sim.history.read("metrics/tag")[0].tolist() == [jax.random.uniform(k) for k in keys]


class Lottery(Counter):
    """An episode lasts 1 to 6 steps, as its reset draws. The reset reads the env's own model."""

    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self, on_reset=lambda key: None):
        self.mj_model = mujoco.MjModel.from_xml_string(self.xml)
        self._mjx_model, self.dt, self.limit = mjx.put_model(self.mj_model), 0.1, 6
        self._on_reset = on_reset

    def reset(self, rng):
        self._on_reset(rng)
        state = super().reset(rng)
        qpos = jax.random.randint(rng, (1,), 0, 6).astype(float)
        metrics = {"mass": self.mjx_model.body_mass[1]}
        return state._replace(data=state.data.replace(qpos=qpos), metrics=metrics)


def test_envs_that_are_out_of_phase_each_restart_with_their_own_key_and_model():
    sim = bs.Simulation(Lottery(), num_envs=300, randomize=heavier, seed=5)
    sim.step(12)
    history = sim.history
    assert history.read("done")[1:].sum(axis=1).min() > 32
    for env in (0, 31, 32, 170, 299):
        key, expected, qpos = jax.random.split(jax.random.PRNGKey(5), 300)[env], [], 6
        for _ in range(12):
            if qpos == 6:
                qpos, key = (
                    int(jax.random.randint(key, (1,), 0, 6)[0]),
                    jax.random.fold_in(key, 0x5EED),
                )
            qpos, key = qpos + 1, jax.random.split(key)[0]
            expected.append(qpos)
        assert history.read("qpos", env)[1:].ravel().tolist() == expected
        assert (history.read("metrics/mass", env) == history.frame(env).model.body_mass[1]).all()


def test_a_restart_computes_no_reset_for_the_whole_batch():
    resets = []
    task = Lottery(lambda key: jax.debug.callback(lambda key: resets.append(key), key))
    task.limit = 1e9
    sim = bs.Simulation(task, num_envs=200)
    sim.step(1)
    sim.batch.end_episodes(np.array([7, 150]))
    jax.effects_barrier()
    resets.clear()
    sim.step(3)
    assert np.flatnonzero(sim.history.read("episode_step", steps=4)[0] == 3).tolist() == [7, 150]
    assert len(resets) == 32


def test_a_push_is_recorded_reaches_one_env_and_ends(counter):
    counter.batch.set_overrides(2, xfrc_applied=np.array([[0.0] * 6, [10.0] + [0.0] * 5]))
    counter.step(2)
    counter.batch.clear_overrides()
    counter.step(1)
    assert counter.history.read("qpos", steps=3).ravel().tolist() == [3, 3, 23, 3, 3]
    assert counter.history.read("xfrc_applied", 2)[:, 0, 1, 0].tolist() == [0, 10, 10, 0]


def test_an_env_that_diverges_is_marked_and_disturbs_no_other(puck):
    puck.step(10)
    calm = puck.history.snapshot()
    puck.rewind(4)
    for env, force in [(3, np.nan), (5, 1e11)]:
        puck.batch.set_overrides(env, xfrc_applied=np.array([[0.0] * 6, [force] + [0.0] * 5]))
        puck.step(1)
    puck.batch.clear_overrides()
    puck.step(4)
    assert puck.history.read("health", 3).ravel().tolist() == [0] * 5 + [1] * 6
    assert puck.history.read("health", 5).ravel().tolist() == [0] * 6 + [2] + [0] * 4
    others = [env for env in range(12) if env not in (3, 5)]
    for name in calm.channels:
        assert puck.history.read(name, others).tobytes() == calm.read(name, others).tobytes()


def test_the_users_channels_keep_their_types_and_nest_by_slashes():
    def channels(state):
        count = state.data.qpos[0]
        return {"a": {"b": count.astype(jnp.int8), "c": jnp.full((2, 3), count, jnp.float16)}}

    sim = bs.Simulation(Counter(), num_envs=2, channels=channels)
    sim.step(2)
    assert sim.history.channels["a/c"] == (2, 3)
    np.testing.assert_array_equal(sim.history.read("a/b", 0), np.int8([[0], [1], [2]]), strict=True)
    frame = sim.history.frame(1)
    np.testing.assert_array_equal(frame.channels["a/c"], np.full((2, 3), 2, "f2"), strict=True)


class Shapeless(Counter):
    def step(self, state, action):
        return state._replace(info={"late": 1.0})


class Broken(Counter):
    def step(self, state, action):
        return state.missing


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (Counter, {"channels": lambda s: {"qpos": s.obs}}, "'qpos' is taken"),
        (Counter, {"channels": lambda s: {"health": s.obs}}, "'health' is taken"),
        (Counter, {"channels": lambda s: s.obs}, "not a dict"),
        (Counter, {"channels": lambda s: {"name": "text"}}, "channels function failed"),
        (Counter, {"policy": lambda obs, rng: jnp.zeros(3)}, r"shape \(3,\).*takes \(1,\)"),
        (Counter, {"policy": lambda obs: obs}, "policy failed.*argument"),
        (Counter, {"keyframe": "home"}, "for model files"),
        (Counter, {"num_envs": 2.5}, "whole number"),
        (Counter, {"history": float("nan")}, "finite"),
        (Shapeless, {}, r"disagree on state.info\['late'\]"),
        (Broken, {}, r"step failed at .*test_episodes.py:\d+: AttributeError"),
        (object, {}, "not an Env: it has no reset"),
    ],
)
def test_a_fault_in_the_users_code_is_named(task, options, message):
    with pytest.raises(bs.Error, match=message):
        bs.Simulation(task(), **options)

"""`reset_qpos` and `reset_qvel`, against the state that the trainer itself had after each reset."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import batchstudio as bs
from tests.support.tasks import Counter
from tests.support.trainers import MODEL

STEPS, ENVS = 45, 4


def loop():
    """Yields each step's row, and the `qpos` with which each env's episode has really begun."""
    rng = np.random.default_rng(0)
    qpos = began = rng.random((ENVS, 1), np.float32)
    for _ in range(STEPS):
        done = rng.random(ENVS) < [0, 0.1, 0.4, 1]
        yield {"qpos": qpos + 1, "done": done, "reset_qpos": qpos, "reset_qvel": -qpos}, began
        drawn = rng.random((ENVS, 1), np.float32)
        qpos, began = (np.where(done[:, None], drawn, each) for each in (qpos + 1, began))


def stacked(rows):
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("form", ["numpy", "jax", "blocks", "tape"])
def test_every_row_has_its_episodes_start_also_when_that_has_left_the_ring(form, tmp_path):
    rows, began = zip(*loop(), strict=True)
    with bs.Probe(MODEL, "starts", 2.0, 0.1) as probe:
        tape, write = None, jax.jit(probe.write)
        if form == "blocks":
            probe.recorder.begin_blocks(rows[0], stacked)
        elif form == "tape":
            tape = probe.init(rows[0])
        for row in rows:
            if form == "blocks":
                probe.recorder.add(row)
            elif form == "tape":
                tape = write(tape, row)
            else:
                probe.record(jax.tree.map(jnp.asarray, row) if form == "jax" else row)
        probe.history(tape).save(tmp_path / "saved.zarr")
    saved = bs.open(tmp_path / "saved.zarr")
    assert saved.steps == range(24, STEPS)
    np.testing.assert_array_equal(saved.read("reset_qpos"), began[24:])
    np.testing.assert_array_equal(saved.read("reset_qvel"), -np.array(began[24:]))


class Scattered(Counter):
    def reset(self, rng):
        state = super().reset(rng)
        drawn = jax.random.uniform(rng, (1,))
        data = state.data.replace(qpos=drawn, qvel=-drawn)
        return state._replace(data=data, obs=drawn)


@pytest.mark.parametrize("full_reset", [False, True])
def test_wrap_records_the_state_that_the_auto_reset_has_left(full_reset):
    from mujoco_playground import State, wrapper

    class Task(Scattered):
        def reset(self, rng):
            data, obs, *_ = super().reset(rng)
            return State(data, obs, jnp.zeros(()), jnp.zeros(()), {}, {})

        def step(self, state, action):
            data = state.data.replace(qpos=state.data.qpos + 0.4, qvel=state.data.qvel * 2)
            return state.replace(data=data, done=(data.qpos[0] > 1.5).astype(float))

    task = Task(limit=3)
    with bs.Probe(task.mj_model, "starts") as probe:
        env = probe.wrap(wrapper.wrap_for_brax_training)(task, full_reset=full_reset)
        state = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), ENVS))
        step, began = jax.jit(env.step), [state.data.qpos]
        for _ in range(12):
            state = step(state, jnp.zeros((ENVS, 1)))
            began.append(np.where(state.done[:, None], state.data.qpos, began[-1]))
        history = probe.history(state.info["batchstudio_tape"])
        assert history.read("done").sum(axis=0).min() >= 3
        np.testing.assert_array_equal(history.read("reset_qpos"), began[:-1])
        np.testing.assert_array_equal(history.read("reset_qvel"), -np.array(began[:-1]))


class Started(Scattered):
    """It keeps the pose that its reset has drawn among its metrics."""

    def reset(self, rng):
        state = super().reset(rng)
        return state._replace(metrics={"drawn": state.data.qpos})


def test_a_simulation_records_the_start_of_every_episode():
    sim = bs.Simulation(Started(limit=3), num_envs=2, policy="zero")
    sim.step(10)
    drawn = sim.history.read("metrics/drawn")
    assert len(np.unique(drawn)) == 8
    np.testing.assert_array_equal(sim.history.read("reset_qpos"), drawn)
    np.testing.assert_array_equal(sim.history.read("reset_qvel"), -drawn)


def test_a_loop_may_give_the_state_only_after_a_reset_and_it_outlasts_a_new_ring(caplog):
    with bs.Probe(MODEL, "late", dt=0.1) as probe:
        for step in range(5):
            row = {"qpos": np.zeros((1, 1)), "done": [step == 1], "m": [0 if step < 4 else 0.5]}
            probe.record(row, reset_qpos=[[7.0]] if step == 2 else None)
        found = probe.history().read("reset_qpos").ravel()
    np.testing.assert_array_equal(found, [np.nan, np.nan, 7, 7, 7])
    assert not caplog.messages

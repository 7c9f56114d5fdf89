"""Observations, the bit of `health` for a signal that is not finite, and incidents by origin."""

import jax.numpy as jnp
import numpy as np
import pytest

import batchstudio as bs
from tests.support.findings import place
from tests.support.tasks import Counter
from tests.support.trainers import MODEL


class Sensing(Counter):
    """Its second observation is infinite at step 3, and its reward is NaN at step 5."""

    @property
    def component_names(self):
        return {"obs/policy": ["place", "nearness"]}

    def reset(self, rng):
        state = super().reset(rng)
        return state._replace(obs=self._obs(state.data.qpos))

    def step(self, state, action):
        state = super().step(state, action)
        qpos = state.data.qpos
        return state._replace(obs=self._obs(qpos), reward=jnp.where(qpos[0] == 5, jnp.nan, 1))

    def _obs(self, qpos):
        return {"policy": jnp.append(qpos, 1 / (qpos - 3)), "critic": 2 * qpos}


def test_a_task_records_its_observations_and_marks_the_bad_ones():
    sim = bs.Simulation(Sensing(), num_envs=2, policy="zero")
    assert sim.run_until("nan(obs)", steps=9)[:2] == (0, 3)
    assert sim.run_until("nan(reward)", steps=9)[:2] == (0, 5)
    history = sim.history
    assert history.read("obs/critic", 1).ravel().tolist() == [0, 2, 4, 6, 8, 10]
    assert history.read("health", 1).ravel().tolist() == [0, 0, 0, 16, 0, 16]
    assert [hit[:2] for hit in history.failures()] == [(0, 3), (1, 3)]
    assert place(history.explain()[0]) == ("not_finite", 0, 3, "obs/policy", "nearness")
    assert history.frame(0, 3).data.xpos[1, 0] == 3


def test_observations_that_are_left_out_are_still_checked():
    sim = bs.Simulation(Sensing(), num_envs=2, policy="zero", obs=False)
    sim.step(4)
    assert not [name for name in sim.history.channels if name.startswith("obs")]
    assert sim.history.read("health", 0).ravel().tolist() == [0, 0, 0, 16, 0]
    assert "an observation that is not recorded" in sim.history.explain()[0].text


class Seeing(Counter):
    def reset(self, rng):
        return super().reset(rng)._replace(obs=jnp.zeros(100_000))

    def step(self, state, action):
        return super().step(state, action)._replace(obs=jnp.repeat(state.data.qpos, 100_000))


def test_observations_give_way_where_the_ring_would_not_fit(monkeypatch):
    monkeypatch.setattr("batchstudio.history.ring.jax_devices.free_bytes", lambda *_: 50 << 20)
    with pytest.warns(UserWarning, match="obs"):
        sim = bs.Simulation(Seeing(), num_envs=4, history=10.0, policy="zero")
    assert "obs" not in sim.history.channels


def test_a_bare_model_has_no_observations(arm):
    assert "obs" not in arm.history.channels


def record(folder, plant, steps=40, envs=20):
    """Returns a probe's history and its incidents. `plant(step, row)` changes a row in place."""
    with bs.Probe(MODEL, "signals", 2.0, dt=0.1, incidents=folder) as probe:
        for step in range(steps):
            widths = {"qpos": 1, "action": 1, "obs": 4, "extra": 2}
            row = {name: np.zeros((envs, width)) for name, width in widths.items()}
            row["reward"] = np.zeros(envs)
            plant(step, row)
            probe.record({"qpos": row.pop("qpos")}, **row)
        history = probe.history().snapshot()
    return history, sorted(path.name for path in folder.glob("*.zarr"))


@pytest.mark.parametrize(("channel", "expected"), [("reward", 1), ("obs", 1), ("extra", 0)])
def test_a_bad_signal_alone_is_a_failure_and_an_incident(tmp_path, channel, expected):
    def plant(step, row):
        row[channel][6] = np.nan if step == 30 else 0

    history, saved = record(tmp_path, plant)
    assert saved == ["signals-env6-step30.zarr"] * expected
    assert [hit[:2] for hit in history.failures()] == [(6, 30)] * expected


def test_what_follows_from_one_observation_is_one_incident(tmp_path, caplog):
    def plant(step, row):
        row["obs"][7, 2] = np.nan if step >= 25 else 0
        row["action"][7] = row["qpos"][7] = np.nan if step >= 26 else 0
        if step >= 30:
            row["action"][:] = row["qpos"][:] = np.nan

    _, saved = record(tmp_path, plant)
    assert saved == ["signals-env7-step25.zarr"]
    assert "Env 7 turned unhealthy (obs[2] is NaN) at step 25" in caplog.text
    (finding,) = bs.open(tmp_path / saved[0]).explain()
    assert place(finding) == ("not_finite", 7, 25, "obs", 2)


def test_envs_that_turn_at_once_leave_room_for_a_later_incident(tmp_path):
    def plant(step, row):
        row["action"][:] = np.nan if step == 5 else 0
        row["reward"][15] = np.nan if step == 35 else 0

    _, saved = record(tmp_path, plant)
    assert saved == ["signals-env0-step5.zarr", "signals-env15-step35.zarr"]
    (finding,) = bs.open(tmp_path / saved[0]).explain()
    assert "20 envs went bad" in finding.text and "weights are the likely cause" in finding.text


def test_a_signal_that_keeps_turning_leaves_room_for_another_fault(tmp_path):
    def plant(step, row):
        if 1 <= step <= 18:
            row["obs"][step, 2] = np.nan
        row["qpos"][0] = np.nan if step == 30 else 0

    _, saved = record(tmp_path, plant)
    repeats = [f"signals-env{each}-step{each}.zarr" for each in (1, 18, 3, 4)]
    assert saved == ["signals-env0-step30.zarr", *repeats]

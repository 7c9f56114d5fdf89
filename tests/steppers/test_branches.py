"""Breakpoints and branches, against the rows of the run that they come from."""

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.schema import state
from tests.support.tasks import Counter
from tests.support.trainers import heavier


@pytest.mark.parametrize(
    "condition",
    [
        "abs(qpos[1]) > 0.16 and episode_step > 30",
        lambda row: (abs(row["qpos"][1]) > 0.16) & (row["episode_step"] > 30),
    ],
)
def test_a_breakpoint_stops_on_the_first_row_that_meets_it(cartpole, monkeypatch, condition):
    cartpole.step(100)
    lean = np.abs(cartpole.history.read("qpos")[..., 1])
    met = (lean > 0.16) & (cartpole.history.read("episode_step") > 30)
    rising = np.argwhere(met[1:] & ~met[:-1]) + np.array([1, 0])
    firsts = rising[np.unique(rising[:, 0], return_index=True)[1]][:3].tolist()
    assert len(firsts) == 3

    cartpole.batch.reset()
    rewind, reached = cartpole.batch.rewind, []
    monkeypatch.setattr(
        cartpole.batch,
        "rewind",
        lambda step: (reached.append(cartpole.history.steps[-1] - step), rewind(step)),
    )
    for step, env in firsts:
        hit = cartpole.run_until(condition, 1000)
        assert (hit.env, hit.step, cartpole.history.steps[-1]) == (env, step, step)
        assert hit.value in (1.0, lean[step, env])
    assert min(reached) > 0


def test_a_breakpoint_that_is_never_met_takes_all_the_steps(counter):
    assert counter.run_until("unhealthy or ends early", 500) is None
    assert counter.history.steps[-1] == 500
    with pytest.raises(bs.Error, match=r"The condition failed at .*test_branches.*KeyError"):
        counter.run_until(lambda row: row["rewad"] < 0, 5)


def rows(history, env, steps, names=(*state.PARTS, "reward", "done", "action")):
    return {name: history.read(name, env, steps)[:, 0] for name in names}


@pytest.fixture(scope="module")
def windy():
    """A task with random keys and randomised models, whose episodes end within the ring."""
    sim = bs.Simulation("cartpole", num_envs=6, history=2.0, randomize=heavier, episode_length=130)
    sim.step(150)
    return sim


def test_a_branch_of_the_same_size_repeats_every_bit_and_leaves_its_source_alone(windy, tmp_path):
    windy.history.save(tmp_path / "run")
    before = windy.history.snapshot().store._rows.tobytes()
    for source in (windy.history, bs.open(tmp_path / "run")):
        twin = bs.branch(source, env=4, step=110, num_envs=6)
        for _ in range(2):
            twin.batch.reset()
            twin.step(40)
            for env in (0, 5):
                np.testing.assert_equal(
                    rows(twin.history, env, range(41)), rows(source, 4, range(110, 151))
                )
        assert twin.history.frame(0).model.body_mass[1] == source.frame(4).model.body_mass[1]
    assert windy.history.snapshot().store._rows.tobytes() == before


@pytest.mark.slow
def test_a_branch_fans_out_after_row_0_and_reports_who_failed(windy):
    twin = bs.branch(windy, 4, 60, num_envs=64, noise=1.5)
    twin.step(60)
    history = twin.history
    assert (history.read("qvel", steps=0) == windy.history.read("qvel", 4, 60)).all()
    assert history.read("qvel", steps=1)[0, :, 0].std() == pytest.approx(1.5, rel=0.3)
    assert (
        history.read("qfrc_applied", steps=1) == windy.history.read("qfrc_applied", 4, 61)
    ).all()
    failed = (history.read("done") & ~history.read("truncated")).any(axis=0)
    assert sorted(hit.env for hit in history.failures()) == np.flatnonzero(failed).tolist()
    assert 0 < failed.sum() < 64
    ghost = bs.overlays.draw(history.frame(9, 30), ["ghost"]).shapes[0]
    np.testing.assert_allclose(ghost.start, windy.history.frame(4, 90).data.geom_xpos[ghost.geom])


@pytest.mark.parametrize("backend", ["mjx", pytest.param("warp", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_branch_of_one_env_stays_close_on_either_backend(windy, backend):
    twin = bs.branch(windy.history.snapshot(envs=[2]), 2, 70, backend=backend)
    twin.step(25)
    assert twin.history.frame(0).contacts.source == backend
    np.testing.assert_allclose(
        twin.history.read("qpos"), windy.history.read("qpos", 2, range(70, 96)), atol=1e-3
    )


@pytest.mark.slow
def test_a_branch_takes_another_policy_option_and_field(windy):
    mass = 3 * windy.history.frame(1).model.body_mass
    twin = bs.branch(
        windy, 1, 70, policy="zero", options={"gravity": "0 0 9.81"}, fields={"body_mass": mass}
    )
    twin.step(20)
    frame = twin.history.frame(0)
    assert not frame.channels["ctrl"].any()
    assert (frame.model.opt.gravity[2], windy.history.frame(1).model.opt.gravity[2]) == (
        9.81,
        -9.81,
    )
    np.testing.assert_allclose(frame.model.body_mass, mass, rtol=1e-6)
    assert bs.cross_check(twin.history, 0, 0).gap.max() < 1e-3


@pytest.mark.slow
def test_without_the_tasks_state_the_inputs_are_replayed_until_they_end(windy):
    names = "time", "qpos", "qvel", "ctrl", "qfrc_applied", "done"
    arrays = {name: windy.history.read(name, steps=range(100, 151)) for name in names}
    source = bs.from_arrays(windy.history.frame(3).model, dt=0.02, **arrays)
    with pytest.warns(UserWarning, match="replays the recorded inputs, for 25 steps"):
        twin = bs.branch(source, 3, 5)
    twin.step(30)
    np.testing.assert_allclose(
        twin.history.read("qpos", 0, range(26)), source.read("qpos", 3, range(5, 31)), atol=1e-3
    )
    assert [(each.steps[-1], each.truncated) for each in twin.history.episodes()] == [(25, True)]
    for last in (30, -1):
        with pytest.raises(bs.Error, match="no recorded inputs to replay after step"):
            bs.branch(source, 3, last)
    with pytest.warns(UserWarning, match="no exact rerun"):
        twin = bs.branch(source, 3, 5, task="cartpole")
    twin.step(5)
    assert twin.history.read("reward", 0, 5) > 0.9
    np.testing.assert_array_equal(twin.history.read("qpos", 0, 0), source.read("qpos", 3, 5))


@pytest.mark.slow
def test_a_recording_runs_no_code_that_it_names(counter, tmp_path):
    counter.step(3)
    counter.history.save(tmp_path / "run")
    source = bs.open(tmp_path / "run")
    source.store.origin.recipe.update(task="tests.support.tasks:Counter", policy="os:abort")
    with pytest.warns(UserWarning, match="replays"):
        bs.branch(source, 0, 1)
    twin = bs.branch(source, 0, 1, task=Counter())
    twin.step(5)
    assert twin.history.frame(0).channels["qpos"] == 6


@pytest.mark.slow
def test_a_bare_model_takes_another_timestep(arm):
    sim = arm
    sim.batch.amend(np.array([1]), {"qpos": [[0.5, 0.25]]})
    sim.step(30)
    twin = bs.branch(sim, 1, 10, options={"timestep": 0.005, "integrator": "implicitfast"})
    twin.step(40)
    assert twin.history.dt == 0.005
    assert 0 < np.abs(twin.history.frame(0).data.qpos - sim.history.frame(1).data.qpos).max() < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": 3}, "Step 3 is not in this history"),
        ({"noise": -1}, "noise must be"),
        ({"options": {"gravty": 1}}, "Did you mean 'gravity'"),
        ({"options": {"gravity": 1}}, "takes a value like"),
        ({"options": {"solver": "best"}}, "one of pgs, cg, newton"),
        ({"options": {"timestep": 0.1}}, "The task sets its own step"),
        ({"fields": {"body_mass": [1]}}, "must have the shape"),
        ({"task": "arm"}, "another model"),
    ],
)
def test_branch_refuses_bad_input(windy, arguments, message):
    with pytest.raises(bs.Error, match=message):
        bs.branch(windy, 0, **arguments)

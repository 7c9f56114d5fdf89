"""The meaning of observations, against the code that made them, and the names that follow."""

import itertools
import threading

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.meaning import observations
from batchstudio.link import address
from tests.support import walker, walker_obs
from tests.support.running import until
from tests.support.walker_obs import clean, flat, noisy, older

XYZ = ["x", "y", "z"]
NAMES = [
    *(f"{term}.{axis}" for term in ("base_lin_vel", "base_ang_vel", "gravity") for axis in XYZ),
    *(f"{term}.{joint}" for term in ("joint_pos", "joint_vel") for joint in walker.JOINTS),
    *(f"last_action.{joint}_drive" for joint in walker.JOINTS),
    *("command.forward", "command.left", "command.turn"),
]
POLICIES = pytest.mark.parametrize("policy", ["random", "trot"])


def terms_of(rows, obs):
    return {each.name: each for each in observations.of(walker.history(rows, obs=obs))}


def names_of(rows, obs):
    history = walker.history(rows, obs=obs)
    return history.store.origin.component_names("obs", obs.shape[2:])


def each(term, attribute):
    return [getattr(component, attribute) for component in term.components]


@POLICIES
@pytest.mark.parametrize("level", [0, 1])
def test_every_number_of_a_usual_observation_is_named(policy, level):
    rows = walker_obs.rows(policy)
    assert names_of(rows, flat(noisy(clean(rows), level))) == NAMES


@POLICIES
def test_scale_offset_lag_and_noise(policy):
    rows = walker_obs.rows(policy)
    terms = noisy(clean(rows))
    bias = np.random.default_rng(0).uniform(-0.015, 0.015, (1, 10, 8))
    terms |= {"rates": 0.05 * older(terms["rates"], 2), "angles": terms["angles"] + bias}
    terms |= {"previous": older(terms["previous"], 1), "wish": terms["wish"] * [2, 2, 0.25]}
    found = terms_of(rows, flat(terms))
    lags = {"base_lin_vel": 0.25, "base_ang_vel": 0.25, "joint_vel": 2, "last_action": 1}
    assert {name: found[name].lag for name in lags} == lags
    assert found["base_lin_vel"].site == "imu"
    np.testing.assert_allclose(each(found["joint_vel"], "scale"), 0.05, rtol=0.03)
    np.testing.assert_allclose(each(found["joint_vel"], "noise"), 0.075 / 3**0.5, rtol=0.1)
    np.testing.assert_allclose(each(found["joint_pos"], "offset"), -walker.HOME, atol=0.02)
    np.testing.assert_allclose(each(found["joint_pos"], "noise"), 0.03 / 3**0.5, rtol=0.1)
    np.testing.assert_allclose(each(found["command"], "scale"), [2, 2, 0.25], rtol=1e-4)


@POLICIES
def test_joints_in_another_order_and_other_frames(policy):
    rows, order = walker_obs.rows(policy), [0, 2, 4, 6, 1, 3, 5, 7]
    terms = noisy(clean(rows))
    obs = [terms["angles"][..., order], walker_obs.world_velocity(rows), rows["sensors"][..., 6:]]
    found = terms_of(rows, np.dstack([*obs, rows["qvel"][..., :3]]))
    assert list(found) == ["joint_pos", "base_ang_vel_world", "toe", "base_lin_vel_world"]
    assert each(found["joint_pos"], "part") == [walker.JOINTS[joint] for joint in order]


@pytest.mark.parametrize("frames", [3, 10])
def test_a_stack_of_past_frames(frames):
    rows = walker_obs.rows()
    terms = noisy({name: clean(rows)[name] for name in ("gyro", "angles", "previous", "wish")})
    names = names_of(rows, np.dstack([older(flat(terms), lag) for lag in range(frames)]))
    assert len(set(names)) == len(names)
    assert not any(map(str.isdecimal, names))
    assert names[3::22] == [f"joint_pos{f'_lag{n}' * (n > 0)}.hip_fl" for n in range(frames)]


@POLICIES
def test_what_is_something_else_stays_unknown(policy):
    rows, rng = walker_obs.rows(policy), np.random.default_rng(7)
    angles, rates = rows["qpos"][..., 7:], rows["qvel"][..., 6:]
    others = [
        walker.KP * (rows["ctrl"] - angles) - walker.KD * rates,
        np.abs(rates),
        rates > 0,
        rates[..., :4] + angles[..., 4:] * 20,
        rng.normal(size=rates.shape),
        rng.normal(size=rates.shape).cumsum(axis=0),
        np.broadcast_to(rng.normal(size=(10, 5)), (100, 10, 5)),
        np.zeros_like(rates),
        np.full_like(rates, np.nan),
    ]
    names = names_of(rows, np.dstack([*others, flat(noisy(clean(rows)))]))
    size = len(names) - len(NAMES)
    assert names == [*map(str, range(size)), *NAMES]


def test_a_clip_does_not_hide_the_meaning():
    rows = walker_obs.rows()
    (term,) = terms_of(rows, np.clip(2 * rows["qvel"][..., 6:], -1, 1)).values()
    assert (term.quantity, set(each(term, "clip"))) == ("joint_vel", {(-1, 1)})
    np.testing.assert_allclose(each(term, "scale"), 2)


def test_the_next_episodes_observation_in_a_last_row_does_no_harm():
    rows = walker_obs.rows()
    obs = np.where(rows["done"][..., None], 0, flat(clean(rows)))
    assert names_of(rows, obs) == NAMES


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_too_few_rows_give_no_names(steps):
    rows = {name: each[:steps, :1] for name, each in walker_obs.rows().items()}
    assert all(map(str.isdecimal, names_of(rows, flat(clean(rows)))))


def test_names_and_indices_both_work_in_queries(tmp_path):
    rows = walker_obs.rows()
    obs = flat(noisy(clean(rows)))
    walker.history(rows, obs=obs).save(tmp_path / "walk.zip")
    history = bs.open(tmp_path / "walk.zip")
    highest = obs[..., 18].max()
    for component in ("joint_vel.knee_fl", 18, "18"):
        assert history.rank("obs", "max", 1, component=component)[0].value == highest
    norm = history.rank("obs", "max", 1, component="gravity")[0].value
    assert norm == pytest.approx(np.linalg.norm(obs[..., 6:9], axis=2).max())
    # One row is too few to find them again.
    copy = history.snapshot([3], range(7, 8))
    assert copy.rank("obs", component="joint_vel.knee_fl")[0].value == obs[7, 3, 18]


def test_names_are_found_only_when_asked_for_and_once(monkeypatch):
    calls, find = [], observations.names
    monkeypatch.setattr(observations, "names", lambda store: calls.append(store) or find(store))
    rows = walker_obs.rows()
    history = walker.history(rows, obs=flat(clean(rows)))
    history.rank("obs", component=3), history.rank("qpos", component="hip_fl"), history.frame(0)
    assert not calls
    history.rank("obs", component="gravity.x"), history.rank("obs", component="gravity.y")
    assert len(calls) == 1


def test_a_nan_is_reported_by_name():
    rows = walker_obs.rows()
    obs = flat(noisy(clean(rows)))
    obs[60:, 2, 4] = np.nan
    (finding,) = (f for f in walker.history(rows, obs=obs).explain() if f.kind == "not_finite")
    assert finding.component == "base_ang_vel.y"
    assert "obs[base_ang_vel.y]" in finding.text


def test_a_trainers_breakpoint_takes_a_name_that_the_trainer_never_works_out(monkeypatch):
    threads, find = [], observations.names
    monkeypatch.setattr(
        observations, "names", lambda store: threads.append(threading.get_ident()) or find(store)
    )
    rows = walker_obs.rows()
    obs, stop = flat(clean(rows)), threading.Event()

    def train():
        for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(range(100))):
            state = {name: rows[name][step] for name in ("qpos", "qvel")}
            probe.record(state, obs=obs[step], done=rows["done"][step])

    with bs.Probe(walker.model(), name="unnamed", dt=walker.DT) as probe:
        trainer = threading.Thread(target=train)
        trainer.start()
        try:
            until(lambda: "unnamed" in address.running(), "the socket")
            history = bs.open("unnamed")
            until(lambda: len(history.steps) > 200, "the rows")
            limit = 0.999 * obs[..., 18].max()
            with history.paused(until=f"obs[joint_vel.knee_fl] > {limit}") as hit:
                assert hit.value == obs[hit.step % 100, hit.env, 18] > limit
        finally:
            stop.set()
            trainer.join()
    assert threads == [threading.get_ident()]

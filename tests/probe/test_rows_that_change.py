"""Rows that differ from the first: in their types, in their channels, and in what `time` shows."""

import contextlib
import re

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import batchstudio as bs

MODEL = mujoco.MjModel.from_xml_string(
    '<mujoco><worldbody><body><joint/><geom size=".1"/></body></worldbody></mujoco>'
)
ENVS = 3
LOOPS = pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])


def each_env(value, dtype=None):
    return np.full(ENVS, value, dtype)


def pose(step, xp=np):
    return {"qpos": xp.full((ENVS, 1), step, np.float32)}


def record(probe, rows, xp=np):
    for step, row in enumerate(rows):
        probe.record(pose(step, xp) | row)
    return probe.history()


@pytest.mark.parametrize(
    ("xp", "first", "later"),
    [
        (np, [0] * ENVS, [0.7] * ENVS),
        (np, each_env(False), each_env(5)),
        (np, each_env(True), each_env(0.7, np.float32)),
        (np, each_env(1, np.int8), each_env(2**60 + 1)),
        (np, each_env(0.5, np.float32), each_env(1 + 1e-12)),
        (np, each_env(0.7), each_env(0)),
        (jnp, each_env(0, np.int32), each_env(0.7, np.float32)),
        (jnp, each_env(0.5, np.float32), each_env(1 + 1e-12)),
    ],
)
def test_a_channel_keeps_every_value_whatever_its_first_type(xp, first, later, caplog):
    values = [first] * 7 + [later, first, later]
    with bs.Probe(MODEL, "types", 0.5, 0.1) as probe:
        rows = [{"metrics": {"m": m}, "id": each_env(2**31 - 1, np.int32)} for m in values]
        history = record(probe, rows, xp)
        assert history.read("metrics/m").tolist() == [np.asarray(m).tolist() for m in values[4:]]
        assert history.read("qpos", 0).ravel().tolist() == [4, 5, 6, 7, 8, 9]
        assert history.read("episode_step", 0).ravel().tolist() == [5, 6, 7, 8, 9, 10]
        assert history.read("id").dtype == np.int32 and (history.read("id") == 2**31 - 1).all()
    assert not caplog.messages


def test_a_tape_made_with_integers_takes_floats_in_a_scan():
    ids = jnp.full(ENVS, 2**31 - 1)
    with bs.Probe(MODEL, "types", 1.0, 0.1) as probe:
        tape = probe.init(pose(0), metrics={"m": jnp.zeros(ENVS, int), "b": ids < 0, "id": ids})

        def step(tape, value):
            metrics = {"m": jnp.full(ENVS, value), "b": jnp.full(ENVS, -value), "id": ids}
            return probe.write(tape, pose(0), metrics=metrics), None

        tape, _ = jax.lax.scan(step, tape, jnp.array([0.75, 1.5]))
        history = probe.history(tape).snapshot()
    assert history.read("metrics/m", 0).ravel().tolist() == [0.75, 1.5]
    assert history.read("metrics/b", 0).ravel().tolist() == [-0.75, -1.5]
    assert (history.read("metrics/id") == 2**31 - 1).all()


@LOOPS
def test_what_a_row_lacks_is_nan_and_no_incident(xp, tmp_path):
    whole = {"reward": each_env(2), "count": each_env(2**31 - 1), "obs": each_env(1.0)}
    with bs.Probe(MODEL, "missing", dt=0.1, incidents=tmp_path) as probe:
        history = record(probe, [{}, whole, {"reward": None}, whole], xp).snapshot()
    for name, (value, *_) in whole.items():
        np.testing.assert_array_equal(history.read(name, 0).ravel(), [np.nan, value] * 2)
    np.testing.assert_array_equal(history.read("episode_reward", 0).ravel(), [np.nan, 2, np.nan, 4])
    assert not history.read("health").any() and not list(tmp_path.iterdir())
    assert not [each for each in history.explain() if each.severity != "note"]


def test_a_ranking_passes_over_the_steps_that_have_no_reward():
    with bs.Probe(MODEL, "ranked", dt=0.1) as probe:
        history = record(probe, [{"reward": np.array([3, 1, 2])}, {}, {"reward": each_env(5)}])
        for each in (history, history.snapshot(), bs.open("ranked")):
            assert each.rank("reward", "mean") == [(1, 2, 3), (2, 2, 3.5), (0, 2, 4)]
        probe.record(pose(3), reward=np.array([0, 0, np.nan]))
        assert [hit[:2] for hit in history.rank("reward")] == [(2, 3), (0, 3), (1, 3)]


def test_a_nan_of_the_trainers_own_still_counts_in_a_late_channel(tmp_path):
    with bs.Probe(MODEL, "late", dt=0.1, incidents=tmp_path) as probe:
        history = record(probe, [{}, {"rewards": np.array([1, np.nan, 1])}])
        assert [hit[:2] for hit in history.failures()] == [(1, 1)]
    assert len(list(tmp_path.iterdir())) == 1


def test_a_viewer_is_not_shown_rows_in_their_old_types():
    with bs.Probe(MODEL, "viewed", dt=0.1) as probe:
        probe.record(pose(0), m=each_env(0))
        early = bs.open("viewed")
        probe.record(pose(1), m=each_env(0.7))
        with pytest.raises(bs.Error, match="Attach to it again"):
            early.read("m")
        assert bs.open("viewed").read("m", 0).ravel().tolist() == [0, 0.7]


def timed(step, dt=0.02):
    """The first env is reset in every step, and the others have run for a while."""
    return {"time": np.array([dt, 9 + step * dt, 12 + step * dt], np.float32)}


@LOOPS
def test_time_gives_dt_and_the_ring_has_the_seconds_asked_for(xp, tmp_path, capsys):
    with bs.Probe(MODEL, "timed", 1.0) as probe:
        probe.record(pose(0, xp) | timed(-1))
        viewer = bs.open("timed") if xp is np else None
        history = record(probe, map(timed, range(70)), xp)
        assert history.steps == range(20, 71)
        history.save(tmp_path / "saved.zarr")
        assert viewer is None or (viewer.steps, viewer.dt) == (history.steps, 0.02)
    assert history.dt == bs.open(tmp_path / "saved.zarr").dt == 0.02
    (line,) = re.findall("batchstudio: the ring.*", capsys.readouterr().err)
    assert "keeps 1 s of 3 envs" in line


@pytest.mark.parametrize(
    ("given", "advance", "expected"), [(None, 0, 0.002), (0.5, 0.02, 0.5), (None, 0.0025, 0.0025)]
)
def test_dt_is_not_guessed(given, advance, expected):
    with bs.Probe(MODEL, "timed", 20 * expected, given) as probe:
        history = record(probe, [{"time": each_env(step * advance)} for step in range(30)])
        assert (history.dt, len(history.steps)) == (expected, 21)


@pytest.mark.parametrize("form", ["write", "append", "append, and never answer"])
def test_a_tapes_time_gives_dt_to_its_history_and_its_incidents(form, tmp_path):
    rows = [pose(np.nan if step == 3 else 0) | timed(step) for step in range(4)]
    with contextlib.closing(bs.Probe(MODEL, "timed", 0.1, incidents=tmp_path)) as probe:
        tape, step = probe.init(rows[0]), jax.jit(getattr(probe, form.split(",")[0]))
        for row in rows:
            tape = step(tape, row)
        if form == "append":
            assert probe.history(tape).dt == 0.02
            tape = probe.answer(tape)
        jax.block_until_ready(tape)
    (saved,) = tmp_path.iterdir()
    assert bs.open(saved).dt == 0.02

"""What `log=` keeps, against NumPy on the same numbers, in each form of the probe."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
import zarr

import batchstudio as bs
from tests.support import logged
from tests.support.findings import of_run
from tests.support.logged import DT, ENVS, MODEL
from tests.support.running import Command, until


def in_jax_loop(probe, table):
    logged.record(probe, jax.device_put(table))


def in_scan(method, length):
    def train(probe, table):
        def turn(tape, row):
            return getattr(probe, method)(tape, row), None

        @jax.jit
        def run(tape, some):
            tape, _ = jax.lax.scan(turn, tape, some)
            return probe.answer(tape) if method == "append" else tape

        tape = probe.init({name: each[0] for name, each in table.items()})
        for start in range(0, len(table["qpos"]), length):
            tape = run(tape, {name: each[start : start + length] for name, each in table.items()})
        jax.block_until_ready(tape)

    return train


FORMS = {
    "numpy": logged.record,
    "jax": in_jax_loop,
    "write": in_scan("write", 300),
    "append": in_scan("append", 30),
}


def expected(values, every):
    means = np.nanmean(values.reshape(-1, every, values.shape[1]), axis=1, dtype=float)
    return np.percentile(means, [5, 50, 95], axis=1).T


def size_of(folder):
    sizes = 0
    for file in folder.rglob("*.*"):
        with contextlib.suppress(FileNotFoundError):
            sizes += file.stat().st_size
    return sizes


@pytest.mark.parametrize("form", FORMS)
def test_the_curves_cover_every_step_and_the_clips_have_the_right_envs(tmp_path, form):
    # The interval is three times as long as the ring, and the dip lies between two points.
    table = logged.rows(600, dips=[range(333, 345)])
    table["metrics/sometimes"] = np.where(table["truncated"], table["reward"], np.nan)
    with bs.Probe(MODEL, history=1.0, dt=DT, log=tmp_path, log_every=150) as probe:
        FORMS[form](probe, table)
    run = bs.Run(tmp_path)
    for name in ("reward", "metrics/reward/speed", "metrics/sometimes"):
        steps, values = run.curve(name)
        assert steps.tolist() == [149, 299, 449, 599]
        np.testing.assert_allclose(values, expected(table[name], 150), rtol=1e-5)
    assert (run.curve("episodes/length")[1][1:] == 40).all()
    _, ended = run.episodes()
    assert list(ended) == ["out of steps"]
    assert (ended["out of steps"] == table["truncated"].reshape(4, -1).sum(axis=1)).all()

    assert [clip.why for clip in run.clips] == ["periodic", "periodic", "dip", "periodic"]
    first, _, dip, *_ = run.clips
    # The envs are ranked over whole bins of 8 steps.
    order = table["reward"][96:144].mean(axis=0).argsort()
    assert list(first.files.envs) == order[[0, 1, 2, 3, 5, 6, 10, 11]].tolist()
    assert (first.step, first.history.steps[-1], first.worst_env) == (149, 149, order[0])
    assert {332, 333} < set(dip.history.steps) and dip.worst_env == 5
    for clip in run.clips:
        own = np.ix_(clip.history.steps, clip.history.env_ids)
        np.testing.assert_array_equal(clip.history.read("reward"), table["reward"][own])
    assert dip.history.frame(5).data.xpos[1, 0] == dip.step / 1024
    assert len(list((tmp_path / "models").iterdir())) == 1
    stored = zarr.open_group(zarr.storage.ZipStore(first.files.paths[0]), mode="r")
    assert stored["channels/qpos"][-1, 0, 0] == 149 / 1024


def test_the_last_steps_of_a_short_run_are_kept(tmp_path):
    table = logged.rows(70)
    run = logged.log(tmp_path / "loop", table)
    np.testing.assert_allclose(run.curve("reward")[1], expected(table["reward"], 70), rtol=1e-5)
    assert [(clip.step, clip.why) for clip in run.clips] == [(69, "periodic")]
    with bs.Probe(MODEL, history=1.0, dt=DT, log=tmp_path / "tape") as probe:
        in_scan("append", 35)(probe, table)
    assert [clip.step for clip in bs.Run(tmp_path / "tape").clips] == [69]


def test_rows_that_leave_the_ring_before_an_answer_are_said_to_be_lost(tmp_path, caplog):
    with bs.Probe(MODEL, history=1.0, dt=DT, log=tmp_path, log_every=100) as probe:
        in_scan("append", 100)(probe, logged.rows(200))
    assert bs.Run(tmp_path).curve("reward")[0].tolist() == [99, 199]
    assert sum("The log lacks 49 steps" in text for text in caplog.messages) == 1


def test_tags_go_with_every_later_clip_and_incident(tmp_path):
    table, began = logged.rows(50), time.time()
    options = {"log": tmp_path / "run", "incidents": tmp_path / "found", "log_every": 50}
    with bs.Probe(MODEL, history=1.0, dt=DT, **options) as probe:
        logged.record(probe, table)
        probe.tag(train_step=np.int64(7), checkpoint=tmp_path / "é", rate=np.float32(0.5), gone=1)
        probe.tag(gone=None)
        with pytest.raises(bs.Error, match="The tag policy must be"):
            probe.tag(policy=object())
        table["qpos"] = np.where(np.arange(ENVS)[:, None] == 3, np.nan, table["qpos"])
        logged.record(probe, table)
    first, incident, last = bs.Run(tmp_path / "run").clips
    (loose,) = bs.Run(tmp_path / "found").clips
    assert first.tags.keys() == {"task", "wall_time"} and first.tags["task"] == "ball"
    assert (incident.why, incident.step, loose.why, loose.step) == ("incident", 50) * 2
    for clip in (incident, last, loose):
        assert began - 1 < clip.tags.pop("wall_time") < time.time() + 1
        wanted = {"task": "ball", "train_step": 7, "checkpoint": f"{tmp_path}/é", "rate": 0.5}
        assert clip.tags == wanted


def test_the_limit_thins_periodic_clips_evenly_and_keeps_dips_and_incidents(tmp_path, monkeypatch):
    table, limit, sizes = logged.rows(3000, dips=[range(300, 320)]), 400_000, []
    table["reward"][50, 2] = np.nan
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *a: (sizes.append(size_of(tmp_path)), replace(*a)))
    clips = logged.log(tmp_path, table, log_every=75, log_limit=limit).clips
    assert 0.9 * limit < max(sizes) <= limit and size_of(tmp_path) <= limit
    assert [clip.why for clip in clips if clip.why != "periodic"] == ["incident", "dip"]
    periodic = [clip.step for clip in clips if clip.why == "periodic"]
    assert (periodic[0], periodic[-1]) == (74, 2999) and 6 < len(periodic) < 20
    assert np.diff(periodic).max() <= 2 * np.diff(periodic).mean()
    assert len(bs.Run(tmp_path).curve("reward")[0]) == 40


def test_a_limit_too_small_for_a_clip_keeps_the_curves_and_says_so(tmp_path, caplog):
    run = logged.log(tmp_path, logged.rows(200), log_every=50, log_limit=8000)
    assert (len(run.curve("reward")[0]), run.clips) == (4, []) and size_of(tmp_path) <= 8000
    assert sum("raise log_limit" in text for text in caplog.messages) == 1


@pytest.mark.parametrize("form", ["numpy", "write"])
def test_a_resumed_run_goes_on_in_the_same_folder(tmp_path, form):
    logged.log(tmp_path, logged.rows(130), log_every=100)
    table = logged.rows(100, seed=1)
    table["reward"][60, 4] = np.inf
    with bs.Probe(MODEL, history=1.0, dt=DT, log=tmp_path, log_every=100) as probe:
        with pytest.raises(bs.Error, match="A trainer that is running keeps its log"):
            bs.Probe(MODEL, "second", log=tmp_path)
        FORMS[form](probe, table)
    run = bs.Run(tmp_path)
    assert run.curve("reward")[0].tolist() == [99, 129, 299]
    assert [clip.step for clip in run.clips] == [99, 129, 260, 299]
    assert np.isinf(run.clips[2].history.read("reward", 4, 260)).all()
    assert len(list((tmp_path / "models").iterdir())) == 1


@pytest.mark.parametrize(("envs", "tolerance"), [(12, 1e-5), (400, 0.01)])
def test_several_ranks_make_one_run(tmp_path, monkeypatch, envs, tolerance):
    table = logged.rows(400, envs, dips=[range(300, 320)])
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (1, 0):
        monkeypatch.setenv("RANK", str(rank))
        own = {name: np.split(each, 2, axis=1)[rank] for name, each in table.items()}
        run = logged.log(tmp_path, own, log_every=200)
    np.testing.assert_allclose(run.curve("reward")[1], expected(table["reward"], 200), tolerance)
    assert run.episodes()[1]["out of steps"].sum() == table["truncated"].sum()
    first, (dip,) = run.clips[0], (clip for clip in run.clips if clip.why == "dip")
    assert first.history.env_ids[0] < envs // 2 <= first.history.env_ids[-1]
    assert (dip.why, dip.worst_env, len(of_run(run))) == ("dip", 5, 1)


@pytest.mark.slow
def test_after_a_kill_at_any_moment_the_run_opens_and_goes_on(tmp_path):
    folder, counted = tmp_path / "run", 0
    for seed, how in enumerate([signal.SIGKILL] * 3 + [signal.SIGTERM]):
        with Command(tmp_path, folder, program=("-m", "tests.support.logged")) as trainer:
            until(lambda: (folder / "clips").exists(), "a clip")
            run = bs.Run(folder)
            until(lambda: len(run.clips) > counted, "more clips")  # noqa: B023
            time.sleep(random.Random(seed).random() / 3)
            counted = len(run.clips)
            assert run.reader.read().is_live and trainer.interrupt(how) == -how
        run = bs.Run(folder)
        assert len(run.clips) >= counted and not run.reader.read().is_live
        counted = len(run.clips)
        assert (np.diff(run.curve("reward")[0]) > 0).all()
        for clip in run.clips[-2:]:
            assert clip.history.frame(clip.worst_env).data.qpos[0] == clip.step % 100 / 1024


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log_every": 0}, "log_every must be"),
        ({"log_limit": "2G"}, "log_limit, in bytes, must be"),
        ({"log": __file__}, "is a file"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(bs.Error, match=message):
        bs.Probe(MODEL, **{"log": tmp_path / "run"} | options)
    assert not list(tmp_path.iterdir())


ENDS_WHILE_A_CLIP_IS_WRITTEN = """
import sys, threading, mujoco, numpy as np, batchstudio as bs
from batchstudio.history.recording import writer

began, closing, zipped = threading.Event(), threading.Event(), writer.in_memory
writer.in_memory = lambda *arguments: (began.set(), closing.wait(60), zipped(*arguments))[2]
model = mujoco.MjModel.from_xml_string("<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>")
probe = bs.Probe(model, "ending", log=sys.argv[1], log_every=32)
probe.recorder.at_close(closing.set)
for step in range(32):
    probe.record({"qpos": np.full((2, 1), float(step))}, reward=np.zeros(2))
assert began.wait(60)
"""


@pytest.mark.slow
def test_a_clip_that_is_being_written_when_the_script_ends_is_kept(tmp_path):
    subprocess.run(
        [sys.executable, "-c", ENDS_WHILE_A_CLIP_IS_WRITTEN, tmp_path / "run"], check=True
    )
    (clip,) = bs.Run(tmp_path / "run").clips
    assert clip.history.read("qpos")[:, 0, 0].tolist() == list(range(32))

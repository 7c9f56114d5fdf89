"""Which incidents are kept, however many there are, and what `explain` makes of them."""

import jax
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.probe.clips import ClipSaver
from tests.support.trainers import MODEL

ENVS = 32
FORMS = ["record", *(pytest.param(each, marks=pytest.mark.slow) for each in ("write", "answer"))]


def rows_of(steps):
    """Returns healthy `[steps, envs, ...]` channels, for a test to plant its faults in."""
    widths = {"qpos": 1, "qvel": 1, "action": 1, "obs": 24}
    rows = {name: np.zeros((steps, ENVS, width), np.float32) for name, width in widths.items()}
    rows["reward"] = np.ones((steps, ENVS), np.float32)
    return rows | {"done": np.zeros((steps, ENVS), bool)}


def diverge(rows, steps):
    """Has one env after another diverge, and be reset at once."""
    steps = np.asarray(steps)
    envs = np.arange(len(steps)) % ENVS
    rows["qvel"][steps, envs], rows["done"][steps, envs] = 1e12, True


def feed(probe, rows, form="record"):
    def row(step):
        return {name: values[step] for name, values in rows.items()}

    if form == "record":
        for step in range(len(rows["qpos"])):
            probe.record(row(step))
        return
    add = probe.write if form == "write" else probe.append

    @jax.jit
    def scan(tape, some):
        tape = jax.lax.scan(lambda tape, each: (add(tape, each), None), tape, some)[0]
        return tape if form == "write" else probe.answer(tape)

    tape = probe.init(row(0))
    for start in range(0, len(rows["qpos"]), 40):
        tape = jax.block_until_ready(scan(tape, row(slice(start, start + 40))))


def train(folder, rows, form="record", option="log", **options):
    with bs.Probe(MODEL, dt=0.02, **{option: folder}, **options) as probe:
        feed(probe, rows, form)
    return bs.Run(folder)


def incidents(run):
    return [clip.step for clip in run.clips if clip.why == "incident"]


def origins(run):
    return {each.step: each for each in run.explain() if each.kind == "not_finite"}


@pytest.mark.parametrize("option", ["log", "incidents"])
def test_repeats_make_way_for_the_nan_that_ends_the_run(tmp_path, option):
    rows = rows_of(240)
    diverge(rows, [10, 40, 70, 100, 130, 160, 190])
    rows["action"][200:] = rows["qpos"][200:] = np.nan
    run = train(tmp_path, rows, option=option, max_incidents=3)
    assert incidents(run) == [10, 190, 200]
    assert "weights are the likely cause" in origins(run)[200].text


@pytest.mark.parametrize("form", FORMS)
def test_a_second_nan_of_one_env_is_the_origin(tmp_path, form):
    """Both of its faults come between two checks, and then it stays bad."""
    rows = rows_of(80)
    rows["qvel"][50, 3], rows["done"][50, 3] = 1e12, True
    rows["reward"][53:, 3] = rows["action"][56:] = np.nan
    run = train(tmp_path, rows, form, "incidents", answer_every=16)
    assert incidents(run) == [50, 53]
    found = origins(run)
    assert [(step, each.env, each.channel) for step, each in found.items()] == [
        (50, 3, "qvel"),
        (53, 3, "reward"),
    ]


@pytest.mark.parametrize("form", FORMS)
def test_a_flood_costs_little_and_hides_nothing(tmp_path, form, caplog, monkeypatch):
    copies, copy = [], ClipSaver.copy
    monkeypatch.setattr(ClipSaver, "copy", lambda *a, **k: copies.append(1) or copy(*a, **k))
    rows = rows_of(280)
    diverge(rows, range(230))
    rows["reward"][100, 20] = np.nan
    run = train(tmp_path, rows, form, "incidents", max_incidents=3, answer_every=16)
    assert incidents(run) == [0, 100, 229]
    assert (origins(run)[100].env, origins(run)[100].channel) == (20, "reward")
    assert len(caplog.messages) < 10 and len(copies) < 40
    assert "at step 229. That has happened 230 times" in caplog.messages[-1]


def test_a_nan_right_after_a_reset_is_an_origin_but_an_env_that_stays_bad_is_one(tmp_path):
    rows = rows_of(40)
    rows["qvel"][10, 3], rows["done"][10, 3], rows["reward"][11, 3] = 1e12, True, np.nan
    rows["qpos"][20:, 4], rows["done"][20:, 4] = np.nan, True
    rows["qvel"][30:, 5], rows["qpos"][31:, 5], rows["action"][32:, 5] = 1e12, np.nan, np.nan
    run = train(tmp_path, rows, option="incidents")
    assert incidents(run) == [10, 11, 20, 30] and list(origins(run)) == [10, 11]
    assert "at 3 steps, from step 10 to step 30" in origins(run)[10].text


def test_a_signal_that_was_harmless_before_is_the_origin_later(tmp_path):
    rows = rows_of(640)
    rows["obs"][10:250:10, 20] = np.where(np.eye(24), np.nan, 0)
    rows["obs"][600, 20, 23] = rows["action"][605:] = np.nan
    found = origins(train(tmp_path, rows, max_incidents=3))
    assert (found[600].env, found[600].component) == (20, 23)
    assert list(found) == [600] and "5 steps later, the actions of 32 envs" in found[600].text
    assert not any("weights" in each.text for each in found.values())


def test_a_nan_on_one_rank_is_the_origin_of_the_actions_of_another(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        rows = rows_of(40)
        rows["reward"][20, 4], rows["action"][24:] = np.nan if rank else 1, np.nan
        run = train(tmp_path, rows, option="incidents")
    (finding,) = origins(run).values()
    assert (finding.env, finding.channel) == (ENVS + 4, "reward")
    assert "4 steps later, the actions" in finding.text


def test_the_newest_repeat_is_written_while_training_goes_on(tmp_path):
    rows = rows_of(120)
    diverge(rows, range(0, 40, 4))
    with bs.Probe(MODEL, dt=0.02, incidents=tmp_path, max_incidents=2) as probe:
        feed(probe, rows)
        assert incidents(bs.Run(tmp_path)) == [0, 36]


def test_only_its_own_files_are_deleted(tmp_path):
    rows = rows_of(20)
    diverge(rows, range(0, 20, 4))
    train(tmp_path, rows, option="incidents", max_incidents=2)
    earlier = set(tmp_path.iterdir())
    train(tmp_path, rows, option="incidents", max_incidents=2)
    assert earlier < set(tmp_path.iterdir()) and incidents(bs.Run(tmp_path)) == [0, 0, 16, 16]


def test_an_env_that_has_diverged_can_meet_the_condition_once(tmp_path):
    rows = rows_of(40)
    diverge(rows, [5])
    rows["reward"][[20, 30], 0] = -5
    assert incidents(train(tmp_path, rows, option="incidents", when="reward < -1")) == [5, 20]


def test_the_newest_incident_is_kept_in_a_log_that_is_full(tmp_path):
    rows = rows_of(40)
    diverge(rows, [5, 10])
    rows["reward"][30, 7] = np.nan
    assert origins(train(tmp_path, rows, log_limit=2000))[30].env == 7

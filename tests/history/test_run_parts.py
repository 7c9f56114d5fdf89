"""Each start of a job is one part of its run, and the curves are marked where they change."""

import json
import os
import socket
import time

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.probe import run_start
from tests.support import logged


@pytest.fixture
def rank(tmp_path, monkeypatch):
    """Returns a function that makes the probe of one of two ranks, which has a reward of its own."""

    def start(number, steps, close=True, **variables):
        for name, value in {"WORLD_SIZE": 2, "RANK": number, **variables}.items():
            monkeypatch.setenv(name, str(value))
        probe = bs.Probe(logged.MODEL, history=0.2, dt=0.02, log=tmp_path, log_every=100)
        for _ in range(steps):
            probe.record({"qpos": np.zeros((4, 1))}, reward=np.full(4, 1 + number / 64))
        if close:
            probe.close()
        return probe

    return start


MARKS = "resume", "missing_rank"


def outline(folder):
    return [(p.first_step, p.last_step, p.missing) for p in bs.Run(folder).parts]


def marks(folder):
    findings = bs.Run(folder).explain()
    found = [(each.kind, each.severity, each.step) for each in findings if each.kind in MARKS]
    assert len(found) == len(bs.Run(folder).marks)
    return found


@pytest.mark.parametrize(
    "sign",
    [
        "rank 0 first",
        "a later process",
        "MASTER_PORT",
        "SLURM_RESTART_COUNT",
        "TORCHELASTIC_RESTART_COUNT",
    ],
)
def test_a_restart_after_a_rank_died_early_is_a_new_part(rank, tmp_path, monkeypatch, sign):
    rank(0, 100)
    if sign == "a later process":
        now = time.time()
        os.utime(next(tmp_path.glob("journals/*")), (now - 1, now - 1))
        monkeypatch.setattr(run_start, "_start_of_process", lambda: now)
    elif sign.isupper():
        monkeypatch.setenv(sign, "7")
    order = (0, 1) if sign == "rank 0 first" else (1, 0)
    with rank(order[0], 100, close=False):
        rank(order[1], 100)
    assert outline(tmp_path) == [(0, 99, {1: 0}), (100, 199, {})]
    assert marks(tmp_path) == [("missing_rank", "warning", 0), ("resume", "note", 100)]
    assert bs.Run(tmp_path).curve("reward")[1][:, 2].tolist() == [1, 1 + 1 / 64]


@pytest.mark.parametrize(("silence", "parts"), [(10, [0, 0]), (600, [0, 1])])
def test_a_late_rank_joins_a_host_whose_lock_it_cannot_see_unless_that_is_silent(
    rank, tmp_path, monkeypatch, silence, parts
):
    rank(0, 0)
    (journal,) = tmp_path.glob("journals/*")
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    os.utime(journal, (time.time() - silence,) * 2)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    monkeypatch.setattr(run_start, "_start_of_process", time.time)
    rank(1, 0, TORCHELASTIC_RESTART_COUNT=1)
    assert sorted(int(path.name[4]) for path in tmp_path.glob("journals/*")) == parts


def test_a_dead_rank_is_a_warning_and_gets_no_point_of_its_own(rank, tmp_path, capsys):
    with rank(0, 300, close=False):
        rank(1, 130)
    run = bs.Run(tmp_path)
    steps, values = run.curve("reward")
    assert (steps.tolist(), values[:, 2].tolist()) == ([99, 199, 299], [1 + 1 / 64] * 2 + [1])
    assert [point.step for point in run.parts[0].points[1]] == [99, 129]
    assert marks(tmp_path) == [("missing_rank", "warning", 130)]
    assert cli.main(["info", str(tmp_path)]) == 0
    assert "Rank 1 of 2 recorded nothing from step 130" in capsys.readouterr().out
    assert cli.main(["info", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parts"][0]["missing"] == {"1": 130}


def test_ranks_that_lag_or_stop_a_few_steps_apart_are_not_missing(rank, tmp_path):
    with rank(1, 1, close=False) as slow:
        rank(0, 230)
        assert outline(tmp_path) == [(0, 229, {})]
        for _ in range(223):
            slow.record({"qpos": np.zeros((4, 1))}, reward=np.ones(4))
    assert bs.Run(tmp_path).curve("reward")[0].tolist() == [99, 199, 229]
    assert marks(tmp_path) == []


def test_a_probe_in_the_first_rank_alone_is_no_warning(rank, tmp_path):
    rank(0, 100)
    assert marks(tmp_path) == [("missing_rank", "note", 0)]


@pytest.mark.parametrize(
    ("size", "checkpoint", "went_back"),
    [(".2", 100, None), (".3", 100, None), (".2", 60, (99, 60))],
)
def test_a_resume_says_whether_the_model_or_the_count_has_changed(
    tmp_path, size, checkpoint, went_back
):
    other = mujoco.MjModel.from_xml_string(logged.XML.replace('size=".2"', f'size="{size}"'))
    for model, first in ((logged.MODEL, 0), (other, checkpoint)):
        with bs.Probe(model, history=0.2, dt=0.02, log=tmp_path, log_every=100) as probe:
            for step in range(first, first + 100):
                probe.tag(train_step=step)
                probe.record({"qpos": np.zeros((4, 1))}, reward=np.ones(4))
    run = bs.Run(tmp_path)
    assert (run.parts[1].has_other_model, run.parts[1].went_back) == (size != ".2", went_back)
    assert marks(tmp_path) == [("resume", "note", 100)]
    text = run.marks[0].text
    assert ("another model" in text, "went back" in text) == (size != ".2", bool(went_back))

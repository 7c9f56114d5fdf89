"""What is on the disk while a trainer takes no step, and so survives a kill."""

import threading

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.probe import run_log
from tests.support import logged
from tests.support.running import until


@pytest.mark.parametrize(("ranks", "last_step"), [(1, 299), (2, 255)])
def test_a_trainer_that_pauses_gets_a_first_point(tmp_path, monkeypatch, ranks, last_step):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setattr(run_log, "_EARLY_SECONDS", np.inf)
    monkeypatch.setattr(run_log, "_FIRST_POINT_SECONDS", 0.0)
    has_paused, ensure = threading.Event(), run_log.RunLog._ensure_first_point
    monkeypatch.setattr(
        run_log.RunLog, "_ensure_first_point", lambda log: has_paused.wait() and ensure(log)
    )
    table = logged.rows(400)
    with bs.Probe(logged.MODEL, dt=logged.DT, log=tmp_path) as probe:
        logged.record(probe, {name: each[:300] for name, each in table.items()})
        has_paused.set()
        (clip,) = until(lambda: bs.Run(tmp_path).clips, "the first clip")
        own = np.ix_(clip.history.steps, clip.history.env_ids)
        np.testing.assert_array_equal(clip.history.read("reward"), table["reward"][own])
        logged.record(probe, {name: each[300:] for name, each in table.items()})
    steps, values = bs.Run(tmp_path).curve("reward")
    assert steps.tolist() == [last_step, 399]
    means = [part.mean(axis=0) for part in np.split(table["reward"], [last_step + 1])]
    np.testing.assert_allclose(values[:, 1], np.median(means, axis=1), rtol=1e-5)


def test_the_newest_repeat_is_written_when_the_steps_stop(tmp_path, caplog):
    # In such a flood the rows are checked once in 16 steps, and the last of these is due.
    table = logged.rows(43)
    table["reward"][2::2, 7] = np.nan
    with bs.Probe(logged.MODEL, dt=logged.DT, log=tmp_path) as probe:
        logged.record(probe, table)
        until(lambda: 42 in [clip.step for clip in bs.Run(tmp_path).clips], "the newest repeat")
    lines = [each for each in caplog.messages if "batchstudio replay" in each]
    assert ["batchstudio save" in each for each in lines] == [True] + [False] * (len(lines) - 1)

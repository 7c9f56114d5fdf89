"""Which falls of a curve are dips, and what `explain` says of one."""

import pytest

import batchstudio as bs
from tests.support import logged
from tests.support.findings import of_run, place


def test_explain_names_the_step_the_term_and_the_reason(tmp_path):
    table = logged.rows(1500, 32, dips=[range(500, 560)], falls=[range(1000, 1100)])
    run = logged.log(tmp_path, table, 2.0)
    reward, length = of_run(run)
    assert place(reward)[:4] == ("dip", 5, 500, "metrics/reward/speed")
    assert "at step 500, and came back after 60 steps" in reward.text
    assert "speed from 1.12 to -0.0312" in reward.text
    assert "alive" not in reward.text and "tripped" not in reward.text
    assert "The mean episode length fell from 40 to" in length.text and "terms" not in length.text
    assert abs(length.step - 1000) < 5 and "in 1,000 steps: tripped from 0 to" in length.text
    clips = [clip for clip in run.clips if clip.why == "dip"]
    assert [{500, 1000} & set(clip.history.steps) for clip in clips] == [{500}, {1000}]


def test_a_dip_has_the_trainers_step_of_its_start_and_a_click_in_it_opens_its_clip(tmp_path):
    table = logged.rows(800, dips=[range(490, 620)])
    with bs.Probe(logged.MODEL, history=4.0, dt=logged.DT, log=tmp_path, log_every=300) as probe:
        for step in range(800):
            probe.tag(train_step=10 * step)
            probe.record({name: each[step] for name, each in table.items()})
    run = bs.Run(tmp_path)
    assert "at step 490 (the trainer's step 4,900)" in of_run(run)[0].text
    index = run.reader.read()
    assert [index.nearest_clip(step).why for step in (300, 492, 615)] == ["periodic", "dip", "dip"]


def test_a_damaged_incident_does_not_hide_the_dips(tmp_path):
    run = logged.eventful(tmp_path)
    next(tmp_path.glob("clips/*incident*")).write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="An incident is left out"):
        assert [each.kind for each in of_run(run)] == ["dip"]

"""Which stretches a log keeps, and what `explain` says of a dip."""

from unittest import mock

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.runs import fine_curves
from batchstudio.probe import run_log
from tests.support import logged
from tests.support.findings import of_run, place
from tests.support.running import until


def test_explain_names_the_step_the_term_and_the_reason(tmp_path):
    table = logged.rows(1500, 32, dips=[range(500, 560)], falls=[range(1000, 1100)])
    run = logged.log(tmp_path, table, 2.0)
    reward, length = of_run(run)
    assert place(reward)[:4] == ("dip", 5, 500, "metrics/reward/speed")
    assert "at step 500, and came back after 60 steps" in reward.text
    assert "speed from 1.12 to -0.0312" in reward.text
    assert "alive" not in reward.text and "tripped" not in reward.text
    assert "Episodes became shorter" in length.text and "terms" not in length.text
    assert (length.values["level"], length.values["value"]) == pytest.approx((0, 200), abs=20)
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
    assert [index.nearest_clip(step).why for step in (250, 492, 520)] == ["periodic", "dip", "dip"]


def test_the_fine_curves_are_robust_means_of_every_eight_steps(tmp_path):
    # No point, read or turn of the ring falls on the end of a bin.
    table = logged.rows(400, 50, falls=[range(100, 200)])
    table["reward"][203, 7] = -1e6
    table["reward"][300:330, 9] = np.nan
    fine = logged.log(tmp_path, table, log_every=75).reader.read().fine
    assert fine.steps.tolist() == list(range(0, 400, 8))

    def by_bin(name):
        return np.ma.masked_invalid(table[name].reshape(50, 8, 50).astype(float)).mean(axis=1)

    ordered = [np.sort(each.compressed()) for each in by_bin("reward")]
    wanted = {
        fine_curves.BATCH: [each[1:-1].mean() for each in ordered],
        fine_curves.TAIL: [each[1:4].mean() for each in ordered],
        fine_curves.LOWEST: [each[0] for each in ordered],
        fine_curves.FAILED: by_bin("done").mean(axis=1),
        fine_curves.REASONS + "out of steps": by_bin("truncated").mean(axis=1),
        "metrics/reward/speed": by_bin("metrics/reward/speed").mean(axis=1),
    }
    for name, values in wanted.items():
        np.testing.assert_allclose(fine.curves[name], values, rtol=1e-5, err_msg=name)


def test_an_interval_keeps_its_deepest_sag_after_the_ring_has_moved_on(tmp_path):
    table = logged.rows(2000, 64)
    for first, loss in ((300, 0.1), (900, 0.15), (1500, 0.12)):
        table["reward"][first : first + 20] -= loss
        table["reward"][first : first + 20, first // 100 + 30] -= 0.5
    run = logged.log(tmp_path, table)
    clip = run.clip(run.reader.read().nearest_clip(910))
    assert {899, 900, 915} < set(clip.history.steps) and 900 <= clip.files.focus < 920
    assert (clip.why, clip.worst_env, of_run(run)) == ("periodic", 39, [])


@pytest.mark.parametrize("envs", [[4], [4, 9]])
def test_a_few_envs_that_fall_are_kept_but_one_is_no_dip(tmp_path, envs):
    table = logged.rows(1000, 32)
    table["reward"][500:600, envs] = 0
    run = logged.log(tmp_path, table)
    (clip,) = run.clips
    assert {499, 500} < set(clip.history.steps) and sorted(clip.files.envs[: len(envs)]) == envs
    assert [(each.step, each.env in envs) for each in of_run(run)] == [(500, True)] * (
        len(envs) - 1
    )


@pytest.mark.parametrize("loss", [0.4, 1.5])
def test_a_fall_that_lasts_leaves_room_for_a_later_dip(tmp_path, loss):
    table = logged.rows(2000, 40)
    table["reward"][400:, :4] = 0
    table["reward"][1300:1340] -= loss
    run = logged.log(tmp_path, table)
    assert [each.step for each in of_run(run)] == [400, 1300]
    clips = [set(clip.history.steps) for clip in run.clips if clip.why == "dip"]
    assert [steps & {400, 1300} for steps in clips] == [{400}, {1300}]


def test_the_start_of_each_episode_does_not_crowd_out_a_shallower_dip(tmp_path):
    table, phase = logged.rows(2400, 16), np.arange(2400)[:, None] % 200
    table["truncated"] = np.broadcast_to(phase == 199, table["done"].shape)
    table["reward"] *= np.minimum(phase / 40, 1).astype(np.float32)
    table["reward"][1700:1740] *= 0.6
    run = logged.log(tmp_path, table)
    (dip,) = of_run(run)
    (clip,) = (each for each in run.clips if each.why == "dip")
    assert abs(dip.step - 1700) < 4 and 1710 in clip.history.steps


def test_each_clip_has_sixteen_envs_that_are_drawn_whatever_they_did(tmp_path):
    clips = logged.log(tmp_path, logged.rows(160, 400), 0.2, log_every=8).clips
    assert all(len(set(clip.sample) & set(clip.history.env_ids)) == 16 for clip in clips)
    # An env's reward grows with its index, so a choice by the reward would show in these counts.
    counts, _ = np.histogram([env for clip in clips for env in clip.sample], 4, (0, 400))
    assert counts.sum() == 320 and counts.min() > 55


def test_a_slow_trainer_gets_its_first_points_and_clips_early(tmp_path, monkeypatch):
    table, now = logged.rows(300), [0.0]
    monkeypatch.setattr(run_log, "_EARLY_SECONDS", 20.0)
    monkeypatch.setattr(run_log, "time", mock.Mock(monotonic=lambda: 1000 + now[0]))
    for name, seconds in (("slow", 0.5), ("fast", 0.05)):
        with bs.Probe(logged.MODEL, dt=logged.DT, log=tmp_path / name, log_every=200) as probe:
            for step in range(300):
                now[0] = step * seconds
                probe.record({key: each[step] for key, each in table.items()})
    slow, fast = bs.Run(tmp_path / "slow"), bs.Run(tmp_path / "fast")
    assert slow.curve("reward")[0].tolist() == [c.step for c in slow.clips] == [63, 127, 199, 299]
    assert fast.curve("reward")[0].tolist() == [199, 299]


def test_a_damaged_incident_does_not_hide_the_dips(tmp_path):
    run = logged.eventful(tmp_path)
    next(tmp_path.glob("clips/*incident*")).write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="An incident is left out"):
        assert [each.kind for each in of_run(run)] == ["dip"]


def test_each_of_six_dips_in_one_interval_has_its_clip(tmp_path):
    dips = [range(first, first + 30) for first in range(300, 2000, 300)]
    run = logged.log(tmp_path, logged.rows(2000, 32, dips=dips), 2.0)
    clips = [clip for clip in run.clips if clip.why == "dip"]
    assert len(of_run(run)) == len(clips) == 6
    assert all(dip[15] in clip.history.steps for dip, clip in zip(dips, clips, strict=True))


def test_a_dip_that_begins_just_before_a_point_gets_the_clip_that_has_most_of_it(tmp_path):
    run = logged.log(tmp_path, logged.rows(800, dips=[range(490, 600)]), 5.0, log_every=100)
    assert [clip.step for clip in run.clips if clip.why == "dip"] == [599]


def test_a_dip_names_a_change_or_a_resume_at_its_start_and_no_other(tmp_path):
    table = logged.rows(2400, dips=[range(500, 560), range(1200, 1260), range(1600, 2400)])
    for steps in (range(1600), range(1600, 2400)):
        with bs.Probe(logged.MODEL, dt=logged.DT, log=tmp_path, log_every=400) as probe:
            for step in steps:
                probe.tag(settings={"weight": 1.0 if step < 498 else 2.0})
                probe.record({name: each[step] for name, each in table.items()})
    changed, plain, resumed = (e.text for e in bs.Run(tmp_path).explain() if e.kind == "dip")
    assert "At step 498, the setting weight changed from 1.0 to 2.0." in changed
    assert "It began when training was resumed, at step 1,600." in resumed
    assert "setting" not in plain + resumed and "resumed" not in plain + changed


@pytest.mark.parametrize(("shift", "count"), [(0, 0), (90, 8)])
def test_severe_falls_that_recur_are_dips_unless_they_come_at_equal_distances(
    tmp_path, shift, count
):
    firsts = [400 * n + shift * (n % 2) for n in range(1, 9)]
    table = logged.rows(3500, dips=[range(first, first + 30) for first in firsts])
    assert [each.step for each in of_run(logged.log(tmp_path, table))] == firsts[:count]


def test_a_sparse_reward_that_stops_for_good_is_one_dip(tmp_path):
    reward = np.random.default_rng(0).random((4000, 64)) < 0.01
    reward[2500:] = False
    table = {"qpos": np.zeros((4000, 64, 1)), "reward": reward.astype(float)}
    (dip,) = of_run(logged.log(tmp_path, table))
    assert abs(dip.step - 2500) < 64 and not dip.values["has_recovered"]


def test_a_sag_is_on_the_disk_long_before_its_interval_ends(tmp_path):
    with bs.Probe(logged.MODEL, history=1.0, dt=logged.DT, log=tmp_path) as probe:
        logged.record(probe, logged.rows(700, dips=[range(500, 530)]))
        until(lambda: bs.Run(tmp_path).clips, "the sag's clip")
        (early,) = bs.Run(tmp_path).clips
        assert early.history.read("reward").min() < 0 and not bs.Run(tmp_path).curves
    assert [(each.step, each.why) for each in bs.Run(tmp_path).clips] == [(early.step, "dip")]

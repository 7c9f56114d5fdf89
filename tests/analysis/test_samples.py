"""What is said of a batch from one of its clips rests on the envs that were drawn at random."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats

import batchstudio as bs
from batchstudio import cli
from batchstudio.api.source_factory import SourceFactory
from batchstudio.history import summary
from tests.support import logged
from tests.support.logged import DT, MODEL
from tests.support.running import ROOT

STEPS, ENVS = 40, 400


def table(seed=0, gain=0.0):
    """Returns a batch in which eight envs trip, earn far less and have a command of their own."""
    rng = np.random.default_rng(seed)
    is_bad = np.arange(ENVS) % 50 == 7
    reward = gain + rng.normal(1, 0.1, ENVS) - 50 * is_bad + np.zeros((STEPS, 1))
    done = np.zeros((STEPS, ENVS), bool)
    done[20, is_bad] = True
    command = np.tile(rng.random(ENVS) + 5 * is_bad, (STEPS, 1))[..., None]
    qpos = np.zeros((STEPS, ENVS, 1))
    return {"qpos": qpos, "reward": reward, "done": done, "command": command}


def clip_of(folder, rows):
    return logged.log(folder, rows).clips[-1]


def with_sample(history, path, sample):
    """Returns a copy of a history, as a clip with that sample."""
    history.save(path)
    group = json.loads((path / "zarr.json").read_text())
    group["attributes"]["batchstudio"]["sample"] = sample
    (path / "zarr.json").write_text(json.dumps(group))
    return bs.open(path)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return clip_of(tmp_path_factory.mktemp("run"), table())


def test_two_clips_of_the_same_envs_are_paired_on_their_sample(clip, tmp_path, capsys, show):
    other = clip_of(tmp_path, table(1, 0.2))
    assert len(clip.sample) == 16 < clip.history.num_envs
    a, b = (rows["reward"][0, clip.sample] for rows in (table(), table(1, 0.2)))
    found = bs.compare(clip.history, other.history)
    assert found.paired and found.num_envs == (16, 16)
    assert found.reward[3:] == pytest.approx(stats.ttest_rel(b, a).confidence_interval(), abs=1e-5)
    assert cli.main(["compare", str(clip.files.paths[0]), str(other.files.paths[0])]) == 0
    assert "only the sample of envs drawn at random counts" in capsys.readouterr().out
    window = show(SourceFactory(clip.history, other.history))
    window.open_panel("batch")
    assert window.report.comparison == found


@pytest.mark.parametrize("shared", [0, 1, 7])
def test_samples_of_mostly_other_envs_are_compared_whole_and_unpaired(tmp_path, shared):
    samples = list(range(8, 24)), list(range(24 - shared, 40 - shared))
    tables = table(), table(1, 0.2)
    a, b = (
        with_sample(bs.from_arrays(MODEL, dt=DT, **rows), tmp_path / name, sample)
        for rows, name, sample in zip(tables, "ab", samples, strict=True)
    )
    first, second = (rows["reward"][0, s] for rows, s in zip(tables, samples, strict=True))
    found = bs.compare(a, b)
    assert not found.paired and found.num_envs == (16, 16) and found.failures[:2] == (0, 0)
    welch = stats.ttest_ind(second, first, equal_var=False).confidence_interval()
    assert found.reward[3:] == pytest.approx(welch, abs=1e-5)


def test_clips_that_overlap_by_a_few_steps_are_each_compared_whole(clip):
    early, late = (clip.history.snapshot(steps=steps) for steps in (range(22), range(18, 40)))
    found = bs.compare(early, late)
    assert not found.paired and "steps 0 to 21, and the second 16 envs over steps 18" in found.note


def test_a_clip_is_paired_with_its_whole_batch(clip):
    found = bs.compare(clip.history, bs.from_arrays(MODEL, dt=DT, **table(gain=0.5)))
    assert found.paired and found.num_envs == (16, 16)
    assert found.reward.difference == pytest.approx(0.5)


def test_the_sample_outlasts_saving_and_a_choice_of_envs(clip, tmp_path):
    picked = np.setdiff1d(clip.history.env_ids, clip.sample).tolist()
    for index, (envs, count) in enumerate([(None, 16), (picked + clip.sample[:5], 5), (picked, 0)]):
        clip.history.save(tmp_path / f"{index}.zip", envs=envs)
        for each in (bs.open(tmp_path / f"{index}.zip"), clip.history.snapshot(envs=envs)):
            if count:
                assert bs.compare(each, each).num_envs == (count, count)
            else:
                with pytest.raises(bs.Error, match="picked for how they did"):
                    bs.compare(clip.history, each)


def test_a_clip_of_two_ranks_has_the_samples_of_both(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    probes = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        probes.append(bs.Probe(MODEL, dt=DT, log=tmp_path))
        logged.record(probes[-1], table())
    for probe in probes:
        probe.close()
    joined = bs.Run(tmp_path).clips[-1]
    assert np.bincount(np.array(joined.sample) // ENVS).tolist() == [16, 16]
    assert bs.compare(joined.history, joined.history).num_envs == (32, 32)


@pytest.mark.parametrize("envs", [3, 16])
def test_a_clip_of_a_small_batch_is_compared_whole(tmp_path, envs):
    small = clip_of(tmp_path, logged.rows(STEPS, envs=envs)).history
    assert bs.compare(small, small).num_envs == (envs, envs)


def test_an_incident_of_an_older_run_is_refused_and_its_ghost_has_no_verdict(tmp_path, show):
    shutil.unpack_archive(ROOT / "tests/history/runs/run1.zip", tmp_path)
    run = bs.Run(next(tmp_path.rglob("run.json")).parent)
    incident = next(each for each in run.clips if each.why == "incident")
    assert incident.sample == []
    with pytest.raises(bs.Error, match="picked for how they did"):
        bs.compare(incident.history, incident.history)
    window = show(SourceFactory(incident.history, incident.history))
    window.open_panel("batch")
    assert window.report.comparison is None and "ghost" in window.controls.overlays.names


def test_a_damaged_sample_is_refused(clip, tmp_path):
    with pytest.raises(bs.Error, match="its sample cannot be right"):
        with_sample(clip.history, tmp_path / "clip", "all")


def test_counts_and_bands_leave_out_the_picked_envs(clip, tmp_path, show):
    history = clip.history
    failed = [hit.env for hit in history.failures()]
    typical = np.setdiff1d(history.env_ids, failed).tolist()[:16]
    assert len(failed) >= 4 and summary.of(history.store)["sample"] == clip.sample
    calm = with_sample(history, tmp_path / "clip", typical)
    assert summary.of(calm.store)["episodes"]["ended"] == 0
    assert {each.kind for each in calm.explain()}.isdisjoint({"termination", "reward_term"})
    assert "termination" in {each.kind for each in calm.explain(failed[0])}
    expected = np.percentile(table()["reward"][0, typical], [5, 50, 95])
    assert calm.percentiles("reward", (5, 50, 95))[0] == pytest.approx(expected)

    # The picked envs that failed are held against the sample, and the other picked envs left out.
    (cause,) = calm.causes()
    assert cause.others == pytest.approx(table()["command"][0, typical].mean())
    window = show(SourceFactory(calm))
    window.controls.seek(STEPS - 1)
    view = window.open_panel("debug").causes
    window.until(lambda: view.query.result)
    window.frame(2)
    assert view.query.result.causes == [cause]


@pytest.mark.parametrize("envs", [8, 40])
def test_what_all_envs_do_is_a_warning_in_a_run_as_in_a_recording(tmp_path, envs):
    action = np.tile([[[1.0]], [[-1.0]]], (STEPS, envs, 1))
    rows = {"qpos": np.zeros_like(action), "action": action}
    sources = logged.log(tmp_path, rows), bs.from_arrays(MODEL, dt=DT, **rows)
    found = [[e.severity for e in each.explain() if e.kind == "chatter"] for each in sources]
    assert found == [["warning"], ["warning"]]

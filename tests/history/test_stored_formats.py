"""Recordings of formats 3 and 4 and runs of formats 1 and 2, as a release wrote them, open whole."""

import json
import math
import shutil
import warnings
import zipfile

import mujoco
import numpy as np
import pytest
import zarr

import batchstudio as bs
from batchstudio import cli
from tests.support import logged
from tests.support import stored_files as stored
from tests.support.findings import of_run
from tests.support.running import ROOT

ENVS = range(2 * stored.ENVS_PER_RANK)


@pytest.fixture
def run_path(tmp_path):
    shutil.unpack_archive(ROOT / "tests/history/runs/run1.zip", tmp_path / "run")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield tmp_path / "run"


def assert_has_its_rows_and_models(history):
    for name, values in stored.rows(history.steps, history.env_ids).items():
        np.testing.assert_array_equal(history.read(name), values)
    for env in history.env_ids:
        for step in (history.steps[0], history.steps[-1]):
            assert history.frame(env, step).model.body("sled").mass == stored.mass(env, step)


def test_a_zip_with_shards_opens():
    path = ROOT / "tests/history/recording/format3.zip"
    assert b"sharding_indexed" in zipfile.ZipFile(path).read("channels/qpos/zarr.json")
    history = bs.open(path)
    assert (history.steps, history.env_ids) == (range(stored.SHARDED_STEPS), [0, 1])
    assert_has_its_rows_and_models(history)


@pytest.mark.parametrize(("form", "plugins"), [("mjb", 1), ("mjz", 1), ("index", 0)])
def test_a_format_4_recording_opens_from_each_form_of_its_model(tmp_path, form, plugins):
    shutil.unpack_archive(ROOT / "tests/history/recording/format4.zip", tmp_path)
    if form != "mjb":
        zarr.open_array(tmp_path / "model/mjb")[8:16] = 99
    if form == "index":
        shutil.rmtree(tmp_path / "model/mjz")
    history = bs.open(tmp_path)
    assert (history.steps, history.env_ids) == (stored.SHORT_STEPS, [0, 1])
    with warnings.catch_warnings(record=True, action="always") as warned:
        model = history.frame(0).model
    assert ["the plugin of actuator" in str(each.message) for each in warned] == [True][plugins:]
    assert (model.nplugin, model.geom_friction[0, 0]) == (plugins, stored.EDITED_FRICTION)
    assert_has_its_rows_and_models(history)


def test_a_format_3_recording_is_rebuilt_by_another_version(tmp_path):
    shutil.unpack_archive(ROOT / "tests/history/recording/format3.zip", tmp_path)
    shutil.rmtree(tmp_path / "model/mjb")
    assert_has_its_rows_and_models(bs.open(tmp_path))


def test_a_resumed_run_has_clips_of_both_formats_that_share_the_old_model(run_path):
    with bs.Probe(mujoco.MjModel.from_xml_string(stored.XML), dt=stored.DT, log=run_path) as probe:
        probe.record({"qpos": np.ones((2, 1))})
    first, *_, last = bs.Run(run_path).clips
    assert_has_its_rows_and_models(first.history)
    assert last.step >= stored.END_STEP and last.history.frame(0).data.body("sled").xpos[0] == 1
    assert len(list(run_path.glob("models/*"))) == 1


def test_a_run_has_the_curves_of_both_ranks_and_both_starts(run_path):
    run = bs.Run(run_path)
    steps, values = run.curve("reward")
    assert steps.tolist() == [199, 399, 599, 799, 999]
    reward = stored.rows(range(stored.END_STEP), ENVS)["reward"].reshape(5, stored.EVERY, -1)
    expected = np.percentile(np.nanmean(reward, axis=1), [5, 50, 95], axis=1).T
    np.testing.assert_allclose(values, expected, rtol=1e-5)
    assert run.episodes()[1]["out of steps"].tolist() == [60] * 5


def test_a_run_has_its_clips_tags_and_findings(run_path):
    run = bs.Run(run_path)
    rare = [(clip.step, clip.why) for clip in run.clips if clip.why != "periodic"]
    assert len(run.clips) == 7 and rare == [(524, "dip"), (stored.NAN_STEP, "incident")]
    for clip in run.clips:
        assert clip.history.env_ids == ([stored.NAN_ENV] if clip.why == "incident" else [*ENVS])
        assert_has_its_rows_and_models(clip.history)
        assert math.isnan(clip.tags["kl"]) and clip.tags["best"] == -math.inf
        assert (clip.tags["train_step"], clip.tags["note"]) == (10 * clip.step, "größer")
    found = [(each.kind, each.step) for each in of_run(run) if each.kind != "resume"]
    assert found == [("not_finite", stored.NAN_STEP), ("dip", stored.DIP.start)]


def test_a_run_of_format_2_has_its_curves_setup_clips_and_findings(tmp_path):
    shutil.unpack_archive(ROOT / "tests/history/runs/run2.zip", tmp_path)
    run = bs.Run(tmp_path)
    reward = stored.rows(range(stored.END_STEP), ENVS)["reward"].reshape(5, stored.EVERY, -1)
    expected = np.percentile(np.nanmean(reward, axis=1), [5, 50, 95], axis=1).T
    np.testing.assert_allclose(run.curve("reward")[1], expected, rtol=1e-5)
    assert run.curve("learner/kl")[1][:, 1].tolist() == [point / 64 for point in range(5)]
    assert run.setup.command == "python train.py"
    assert run.setup.changes == ((stored.CHANGE_STEP, "weights.speed", 1, 2),)
    assert [clip.why for clip in run.clips if clip.why != "periodic"] == ["dip", "incident"]
    for clip in run.clips:
        assert_has_its_rows_and_models(clip.history)
    assert {(each.kind, each.step) for each in of_run(run)} == {
        ("not_finite", stored.NAN_STEP),
        ("dip", stored.DIP.start),
        ("resume", stored.RESUME_STEP),
    }


def test_a_resumed_run_gets_the_newest_format_and_a_newer_one_is_refused(run_path):
    logged.log(run_path, logged.rows(10))
    assert json.loads((run_path / "run.json").read_text()) == {"batchstudio_run": 2}
    assert [part.has_other_model for part in bs.Run(run_path).parts] == [False, False, True]
    (run_path / "run.json").write_text('{"batchstudio_run": 3}')
    with pytest.raises(bs.Error, match=r"format 3.*up to format 2.*newer"):
        bs.Run(run_path)


def test_a_line_of_an_unknown_kind_is_no_damage_but_one_of_no_kind_is(run_path):
    journal = run_path / "journals/part0-rank0of2.jsonl"
    start, rest = journal.read_text().split("\n", 1)
    journal.write_text(f'{start}\n{{"kind":"weather","sky":"blue"}}\n{rest}')
    assert len(bs.Run(run_path).curve("reward")[0]) == 5
    journal.write_text(f'{start}\n{{"kind":7,"step":3}}\n{rest}')
    with pytest.warns(UserWarning, match="damaged. 1 of its lines"):
        assert len(bs.Run(run_path).curve("reward")[0]) == 5


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_tags_that_are_not_finite_are_written_as_valid_json_and_come_back(tmp_path, capsys):
    table = logged.rows(800, dips=[range(500, 530)])
    table["metrics/reward/alive"][500:530] = np.nan
    with bs.Probe(logged.MODEL, history=1.0, dt=0.02, log=tmp_path, log_every=400) as probe:
        probe.tag(kl=np.float32("nan"), bounds={"x": [-math.inf, math.inf]}, word="NaN")
        logged.record(probe, table)
    for line in next(tmp_path.glob("journals/*")).read_text().splitlines():
        strict(line)
    clips = bs.Run(tmp_path).clips
    assert [clip.why for clip in clips] == ["periodic", "incident", "dip"]
    for clip in clips:
        strict(zipfile.ZipFile(clip.files.paths[0]).read("zarr.json"))
        for tags in (clip.tags, clip.history.store.origin.tags):
            assert math.isnan(tags["kl"]) and tags["word"] == "NaN"
            assert tags["bounds"] == {"x": [-math.inf, math.inf]}
    assert cli.main(["info", str(tmp_path), "--json"]) == 0
    assert strict(capsys.readouterr().out)["clips"][0]["tags"]["kl"] is None


def test_compare_knows_a_clip_whose_header_does_not_say_that_its_envs_were_picked(tmp_path):
    clip = logged.log(tmp_path / "run", logged.rows(100, 64), log_every=100).clips[-1]
    clip.history.save(tmp_path / "clip")
    group = json.loads((tmp_path / "clip/zarr.json").read_text())
    del group["attributes"]["batchstudio"]["sample"]
    (tmp_path / "clip/zarr.json").write_text(json.dumps(group))
    whole = bs.open(ROOT / "tests/history/recording/format3.zip")
    assert bs.compare(whole, whole).paired
    with pytest.raises(bs.Error, match="picked for how they did"):
        bs.compare(whole, bs.open(tmp_path / "clip"))

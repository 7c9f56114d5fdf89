"""`batchstudio save` makes one file that opens where the run is not."""

import re
import shlex
import shutil

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support import logged


@pytest.fixture
def table(tmp_path, monkeypatch, caplog):
    """Makes the run `a run` of two ranks, with an incident at step 130. Returns its rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {"WORLD_SIZE": "2", **cli.os.environ})
    table = logged.rows(200)
    table["reward"][130, 9] = np.nan
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        with bs.Probe(logged.MODEL, history=1.0, dt=0.02, log="a run", log_every=100) as probe:
            probe.tag(note="größer")
            logged.record(probe, {k: np.split(v, 2, axis=1)[rank] for k, v in table.items()})
    return table


def test_a_clip_is_saved_with_its_ranks_model_and_tags(table, caplog):
    run = bs.Run("a run")
    clip = [each for each in run.clips if each.why == "periodic"][-1]
    assert cli.main(["save", str(clip.files.paths[1]), "--out", "path.zip"]) == 0
    assert cli.main(["save", "a run", "--step", str(clip.step), "--out", "step.zip"]) == 0
    assert cli.main(["save", "a run", "--out", "default.zip"]) == 0
    line = caplog.get_records("setup")[-1].getMessage()
    _, *logged_words = shlex.split(re.search("`(batchstudio save .*)`", line)[1])
    assert cli.main(logged_words) == 0
    shutil.rmtree("a run")
    for name in ("path.zip", "step.zip", "default.zip", logged_words[-1]):
        history, is_incident = bs.open(name), name not in ("path.zip", "step.zip")
        assert history.env_ids == ([9] if is_incident else list(range(logged.ENVS)))
        own = np.ix_(history.steps, history.env_ids)
        np.testing.assert_array_equal(history.read("reward"), table["reward"][own])
        assert history.frame(9).data.xpos[1, 0] == history.steps[-1] / 1024
        tags = history.store.origin.tags
        assert (tags["why"], tags["note"]) == ("incident" if is_incident else "periodic", "größer")


def test_a_mistake_or_a_lone_clip_gets_one_message(table, capsys):
    shutil.copy(bs.Run("a run").clips[0].files.paths[0], "lone.zip")
    for words, message in {
        "save lone.zip --out x.zip": "`batchstudio save CLIP --out FILE.zip` makes one file",
        "save 'a run' --step 200 --out x.zip": "which has steps 0 to 199",
        "save lone.zip --step 3 --out x.zip": "--step chooses a clip of a run",
        "save 'a run' --out lone.zip": "--force",
        "save 'a run' --out x.html": "batchstudio render",
    }.items():
        assert cli.main(shlex.split(words)) == 2
        assert message in capsys.readouterr().err


def test_a_saved_incident_says_which_env_met_the_condition(tmp_path, capsys):
    table = logged.rows(100)
    table["reward"][60, 4] = -9
    logged.log(tmp_path / "run", table, when="reward < -5")
    assert cli.main(["save", str(tmp_path / "run"), "--out", str(tmp_path / "one.zip")]) == 0
    (found,) = (f for f in bs.open(tmp_path / "one.zip").explain() if f.kind == "incident")
    assert (found.env, found.step) == (4, 60) and "met the probe's condition" in found.text
    assert cli.main(["info", str(tmp_path / "one.zip")]) == 0
    assert "as a run's incident clip, whose worst env is 4" in capsys.readouterr().out

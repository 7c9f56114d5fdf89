"""The commands that take a run: `info` and `explain`, and the mistakes of all of them."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support import logged


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return logged.eventful(tmp_path_factory.mktemp("run"))


def test_info_and_explain(run, capsys):
    assert cli.main(["info", str(run.path)]) == 0
    text = capsys.readouterr().out
    for words in ("up to 799, in 4 points", "at step 500", "at step 700", "train_step 7,990"):
        assert words in text
    assert cli.main(["explain", str(run.path), "--json"]) == 0
    found = [(f["kind"], f["env"], f["step"]) for f in json.loads(capsys.readouterr().out)]
    assert found == [("not_finite", 9, 700), ("dip", 5, 500), ("not_examined", None, None)]


def test_an_env_with_no_clip_can_be_explained_if_the_run_counts_its_envs(run, tmp_path, capsys):
    unkept = min(set(range(logged.ENVS)) - {e for clip in run.clips for e in clip.files.envs})
    assert cli.main(["explain", str(run.path), f"--env={unkept}"]) == 0
    assert "No fault or warning in " in capsys.readouterr().out
    shutil.copytree(run.path, uncounted := tmp_path / "a")
    (journal,) = (uncounted / "journals").iterdir()
    journal.write_text(journal.read_text().replace(',"envs":12', ""))
    assert [cli.main(["explain", str(uncounted), f"--env={env}"]) for env in (9, 99)] == [0, 2]


def test_a_moved_run_opens_and_a_damaged_line_loses_only_itself(run, tmp_path):
    shutil.copytree(run.path, moved := tmp_path / "a b")
    (journal,) = (moved / "journals").iterdir()
    start, point, setup, config, clip, *rest = journal.read_bytes().splitlines(keepends=True)
    outside = clip.replace(b'"step000', b'"../step000')
    journal.write_bytes(
        b"".join([start, point[:40] + b"\n", setup, config, outside, *rest, b'{"kind":'])
    )
    with pytest.warns(UserWarning, match="2 of its lines are left out"):
        damaged = bs.Run(moved / ".." / "a b")
        assert damaged.curve("reward")[0].tolist() == [399, 599, 799]
        assert damaged.clips[0].history.frame(0).data.xpos[1, 0] == 399 / 1024


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("render RUN --out a.png", "is a run, which has many clips"),
        ("explain RUN --env 12", "Env 12 is not in this run, which has envs 0 to 11."),
        ("explain RUN --env=-1", "Env -1 is not in this run"),
        ("publish RUN", "Say where to publish"),
        ("publish nowhere --tensorboard a", "does not exist"),
        ("publish . --tensorboard a", "is not a run"),
        ("publish RUN --tensorboard clip.zip", "Cannot write to"),
        ("replay clip.zip", "Copy the whole run"),
        ("run --no-log --log-every 5 -- true", "Leave out --no-log"),
        ("run --log a --log-limit lots -- true", "no number of bytes"),
        ("run --log clip.zip -- true", "is a file"),
    ],
)
def test_a_mistake_gets_one_message(run, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(os.environ))
    shutil.copy(run.clips[0].files.paths[0], "clip.zip")
    assert cli.main(words.replace("RUN", str(run.path)).split()) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["clip.zip"]


def test_reading_a_run_loads_no_jax(run):
    script = (
        "import batchstudio as b, sys; b.Run(sys.argv[1]).explain(); print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, run.path]) == b"False\n"

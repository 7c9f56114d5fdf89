"""The commands that take a run: `info`, `explain` and `publish`."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support import logged
from tests.support.running import Command, until


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return logged.eventful(tmp_path_factory.mktemp("run"))


def events_in(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), {"scalars": 0, "images": 0, "tensors": 0}).Reload()


def test_info_and_explain(run, capsys):
    assert cli.main(["info", str(run.path)]) == 0
    text = capsys.readouterr().out
    for words in ("up to 799, in 4 points", "at step 500", "at step 700", "train_step 7,990"):
        assert words in text
    assert cli.main(["explain", str(run.path), "--json"]) == 0
    found = [(f["kind"], f["env"], f["step"]) for f in json.loads(capsys.readouterr().out)]
    assert found == [("not_finite", 9, 700), ("dip", 5, 500)]


def test_an_env_with_no_clip_can_be_explained_if_the_run_counts_its_envs(run, tmp_path, capsys):
    unkept = min(set(range(logged.ENVS)) - {e for clip in run.clips for e in clip.files.envs})
    assert cli.main(["explain", str(run.path), f"--env={unkept}"]) == 0
    assert capsys.readouterr().out == "Nothing was found.\n"
    shutil.copytree(run.path, uncounted := tmp_path / "a")
    (journal,) = (uncounted / "journals").iterdir()
    journal.write_text(journal.read_text().replace(',"envs":12', ""))
    assert [cli.main(["explain", str(uncounted), f"--env={env}"]) for env in (9, 99)] == [0, 2]


def test_a_moved_run_opens_and_a_damaged_line_loses_only_itself(run, tmp_path):
    shutil.copytree(run.path, moved := tmp_path / "a b")
    (journal,) = (moved / "journals").iterdir()
    start, point, clip, *rest = journal.read_bytes().splitlines(keepends=True)
    outside = clip.replace(b'"step000', b'"../step000')
    journal.write_bytes(b"".join([start, point[:40] + b"\n", outside, *rest, b'{"kind":']))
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
        ("run --log-every 5 -- true", "Give --log a folder too"),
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


@pytest.mark.slow
def test_tensorboard_and_wandb_get_curves_videos_and_findings_at_the_trainers_steps(run, tmp_path):
    words = "publish", run.path, "--tensorboard", tmp_path / "board"
    offline = {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "0"}
    for more in (["--wandb"], []):
        with Command(tmp_path, *words, *more, **offline) as command:
            assert command.process.wait(600) == 0
    events = events_in(tmp_path / "board")
    median = events.Scalars("batchstudio/reward/p50")
    assert [each.step for each in median] == [1990, 3990, 5990, 7990]
    np.testing.assert_allclose([each.value for each in median], run.curve("reward")[1][:, 1])
    videos = events.Images("batchstudio/videos/periodic")
    assert [(v.step, v.encoded_image_string[:3]) for v in videos] == [
        (m.step, b"GIF") for m in median
    ]
    (text,) = events.Tensors("batchstudio/findings/not_finite")
    assert b"reward of env 9" in text.tensor_proto.string_val[0]
    assert len(events.Tensors("batchstudio/findings/dip")) == 1

    from wandb.proto import wandb_internal_pb2

    (folder,) = tmp_path.glob("wandb/offline-run-*")
    assert len(list(folder.rglob("*.mp4"))) == 6 and len(list(folder.rglob("*.html"))) == 2
    # The file has a header of 7 bytes, and so has each record, with its length at bytes 4 and 5.
    data, at, rows = next(folder.glob("*.wandb")).read_bytes()[: 1 << 15], 7, []
    while (end := at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")) < len(data):
        items = wandb_internal_pb2.Record.FromString(data[at + 7 : end]).history.item
        rows.append({"/".join(each.nested_key) or each.key: each.value_json for each in items})
        at = end
    points = [row for row in rows if "batchstudio/reward/p50" in row]
    assert [int(row["train_step"]) for row in points] == [1990, 3990, 5990, 7990]
    assert float(points[2]["batchstudio/reward/p50"]) == run.curve("reward")[1][2, 1]


@pytest.mark.slow
def test_publish_follows_a_trainer_and_ends_with_it(tmp_path):
    folder, board = tmp_path / "run", tmp_path / "board"
    probe = bs.Probe(logged.MODEL, history=1.0, dt=logged.DT, log=folder, log_every=50)
    words = "publish", folder, "--tensorboard", board, "--no-videos"
    with probe, Command(tmp_path, *words) as command:
        logged.record(probe, logged.rows(50))
        until(lambda: board.exists() and events_in(board).Tags()["scalars"], "the first point")
        logged.record(probe, logged.rows(50))
        probe.close()
        assert command.process.wait(60) == 0
    assert [each.step for each in events_in(board).Scalars("batchstudio/reward/p5")] == [49, 99]


def test_reading_a_run_loads_no_jax(run):
    script = (
        "import batchstudio as b, sys; b.Run(sys.argv[1]).explain(); print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, run.path]) == b"False\n"

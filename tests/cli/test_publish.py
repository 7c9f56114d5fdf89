"""`publish`, as TensorBoard's own server and W&B's offline files show it."""

import collections
import contextlib
import cProfile
import itertools
import json
import os
import pathlib
import pstats
import shutil
import subprocess
import tempfile

import grpc
import numpy as np
import pytest
import tensorboard_data_server
from tensorboard import context
from tensorboard.data import grpc_provider

import batchstudio as bs
from batchstudio import cli
from batchstudio.api import publishing
from batchstudio.history.runs import run_folder
from tests.support import logged
from tests.support.findings import of_run
from tests.support.running import ROOT, Command, until

MEDIAN = "batchstudio/reward/p50"
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "0"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return logged.eventful(tmp_path_factory.mktemp("run"))


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))


@pytest.fixture
def videos(monkeypatch):
    """Makes each video at once, and lists the steps of their clips."""
    made = []

    def render(history, **_):
        made.append(history.steps[-1])
        return np.zeros((1, 8, 8, 3), np.uint8)

    monkeypatch.setattr(publishing.rendering, "render", render)
    return made


def publish(run, board, *more):
    return cli.main(["publish", str(run), "--tensorboard", str(board), *more])


def shown(board):
    """Returns the `(step, value)` pairs that TensorBoard keeps, by their folder and their tag.

    `EventAccumulator` would not do, since it keeps the points that the server erases.
    """
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as closing:
        port = pathlib.Path(temporary, "port")
        words = f"--logdir={board}", "--reload=once", "--port=0", f"--port-file={port}", "--verbose"
        server = closing.enter_context(
            subprocess.Popen(
                [tensorboard_data_server.server_binary(), *words, "--die-after-stdin"],
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        )
        closing.callback(server.terminate)
        assert any(b"Finished load cycle" in line for line in server.stderr)
        address = f"localhost:{until(lambda: port.read_text().strip(), 'the port', every=0.01)}"
        channel = closing.enter_context(
            grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        )
        data = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))
        request, found = context.RequestContext(), collections.defaultdict(dict)
        for plugin, read, value in [
            ("scalars", data.read_scalars, lambda each: each.value),
            ("text", data.read_tensors, lambda each: " ".join(each.numpy.item().decode().split())),
            (
                "images",
                data.read_blob_sequences,
                lambda each: data.read_blob(request, blob_key=each.values[-1].blob_key),
            ),
        ]:
            runs = read(request, experiment_id="", plugin_name=plugin, downsample=1000)
            for name, tags in runs.items():
                found[name] |= {t: [(e.step, value(e)) for e in each] for t, each in tags.items()}
        return dict(found)


def steps_of(pairs):
    return [step for step, _ in pairs]


def write_part(path, counts, first_value=0):
    """Adds one start of training to a run. It has a point for each of the trainer's steps."""
    run_folder.create(path)
    part = len(run_folder.journal_paths(path))
    lines = [run_folder.Start(0, "node")]
    for value, count in enumerate(counts, first_value):
        tags = {"train_step": count, "wall_time": float(value)}
        lines.append(run_folder.Point(value, 1, tags, {"reward": [value] * 3}, {}, {}))
    lines.append(run_folder.End(0))
    run_folder.journal_path(path, part, 0, 1).write_bytes(b"".join(map(run_folder.to_line, lines)))


def wandb_rows(path):
    """Returns the rows of an offline run. Only those in the file's first block are read."""
    from wandb.proto import wandb_internal_pb2

    # The file has a header of 7 bytes, and so has each record, with its length at bytes 4 and 5.
    data, at, rows = next(path.glob("*.wandb")).read_bytes()[: 1 << 15], 7, []
    while (end := at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")) < len(data):
        items = wandb_internal_pb2.Record.FromString(data[at + 7 : end]).history.item
        rows.append({"/".join(e.nested_key) or e.key: json.loads(e.value_json) for e in items})
        at = end
    return list(filter(None, rows))


@pytest.mark.slow
def test_tensorboard_and_wandb_get_curves_videos_and_findings_at_the_trainers_steps(run, tmp_path):
    words = "publish", run.path, "--tensorboard", tmp_path / "board", "--wandb"
    trainers = {
        "WANDB_RUN_ID": "trainer",
        "WANDB_RESUME": "must",
        "WANDB_SWEEP_ID": "sweep",
        "WANDB_SERVICE": f"3-1-unix-{tmp_path}/ended",
    }
    with Command(tmp_path, *words, WANDB_DIR=str(tmp_path), **OFFLINE, **trainers) as command:
        assert command.process.wait(600) == 0
    steps, medians = [1990, 3990, 5990, 7990], run.curve("reward")[1][:, 1]
    board = shown(tmp_path / "board")["."]
    np.testing.assert_allclose(board[MEDIAN], np.transpose([steps, medians]))
    videos = board["batchstudio/videos/periodic"]
    # The third interval's clip is the dip's.
    assert [(step, gif[:3]) for step, gif in videos] == [(steps[n], b"GIF") for n in (0, 1, 3)]
    ((step, text),) = board["batchstudio/findings/not_finite"]
    assert step == 7000 and "reward of env 9" in text
    assert steps_of(board["batchstudio/findings/dip"]) == [5000]

    (ours,) = (tmp_path / "wandb").iterdir()
    assert not ours.name.endswith("-trainer")
    assert len(list(ours.rglob("*.mp4"))) == 5 and len(list(ours.rglob("*.html"))) == 2
    points = [(row["train_step"], row[MEDIAN]) for row in wandb_rows(ours) if MEDIAN in row]
    assert points == list(zip(steps, medians, strict=True))


@pytest.mark.slow
def test_a_wandb_run_in_the_same_process_keeps_its_name_and_goes_on(tmp_path):
    script = """
import sys, wandb
from batchstudio import cli
trainer = wandb.init(name="mine")
assert cli.main(["publish", sys.argv[1], "--wandb"]) == 0
assert wandb.run is trainer and (trainer.id, trainer.name) == ("trainer", "mine")
wandb.log({"loss": 1})
wandb.finish()
"""
    write_part(tmp_path / "run", [10, 20])
    variables = OFFLINE | {"WANDB_DIR": str(tmp_path), "WANDB_RUN_ID": "trainer"}
    with Command(tmp_path, tmp_path / "run", program=("-c", script), **variables) as command:
        assert command.process.wait(300) == 0
    trainers = (tmp_path / "wandb" / "latest-run").resolve()
    (ours,) = set(tmp_path.glob("wandb/offline-run-*")) - {trainers}
    assert [row.get("loss") for row in wandb_rows(trainers)] == [1]
    assert [row["train_step"] for row in wandb_rows(ours)] == [10, 20]


@pytest.mark.parametrize("after_each_part", [False, True])
@pytest.mark.parametrize(
    ("parts", "steps"),
    [
        pytest.param([[100, 200], [300, 400]], [100, 200, 300, 400], id="the count goes on"),
        pytest.param(
            [[100, 200, 250], [100, 200], [30]], [100, 200, 250, 350, 450, 480], id="Brax"
        ),
        pytest.param([[80, 160, 240], [180, 260]], [80, 160, 240, 320, 400], id="a checkpoint"),
        pytest.param([[0, 0, 10], [10, 10, 20]], [0, 1, 10, 11, 12, 20], id="equal steps"),
    ],
)
def test_no_point_is_erased(tmp_path, parts, steps, after_each_part):
    run, board, done = tmp_path / "run", tmp_path / "board", 0
    for counts in parts:
        write_part(run, counts, done)
        done += len(counts)
        if after_each_part or done == len(steps):
            assert publish(run, board) == 0
    (curves,) = shown(board).values()
    assert curves[MEDIAN] == [(step, value) for value, step in enumerate(steps)]
    assert [count for _, count in curves["batchstudio/train_step"]] == [*itertools.chain(*parts)]
    resumes = [number for number, counts in enumerate(parts) for _ in counts]
    assert [number for _, number in curves["batchstudio/resumes"]] == resumes


def test_a_users_findings_are_published_once(run, tmp_path, own_checks):
    bs.check(lambda history: bs.Finding("of_clips", "note", "Always.", step=-1))
    bs.check(of="run", title="Run")(lambda run: bs.Finding("of_run", "note", "Of no step."))
    assert (
        publish(run.path, tmp_path, "--no-videos")
        == publish(run.path, tmp_path, "--no-videos")
        == 0
    )
    board = shown(tmp_path)["."]
    assert steps_of(board["batchstudio/findings/of_clips"]) == [1990]
    assert board["batchstudio/findings/of_run"] == [(7990, "Of no step.")]


def test_no_finding_or_video_is_erased_by_one_at_the_same_or_an_earlier_step(tmp_path, videos):
    run, board = tmp_path / "run", tmp_path / "board"
    for envs in ({3: "reward", 7: "metrics/reward/speed"}, {5: "metrics/reward/alive"}):
        table = logged.rows(200)
        for env, signal in envs.items():
            table[signal][20 * env + 10, env] = np.nan
        with bs.Probe(logged.MODEL, history=1.0, dt=logged.DT, log=run, log_every=200) as probe:
            # The trainer's step is the same in both incidents, and counts from 0 after the resume.
            probe.tag(train_step=50 * len(envs))
            logged.record(probe, table)
        assert publish(run, board, "--no-videos") == 0
    assert publish(run, board) == publish(run, board) == 0
    found, clips = shown(board)["."], bs.Run(run).clips
    *expected, resume = [finding.text for finding in of_run(bs.Run(run))]
    assert found["batchstudio/findings/resume"] == [(150, resume)]
    assert found["batchstudio/findings/not_finite"] == [
        *zip([100, 101, 150], expected, strict=True)
    ]
    assert steps_of(found["batchstudio/videos/incident"]) == [100, 101, 150]
    assert steps_of(found["batchstudio/videos/periodic"]) == steps_of(found[MEDIAN]) == [100, 150]
    assert videos == [clip.step for clip in clips]


def test_a_video_that_failed_is_tried_again_by_the_next_publish(run, tmp_path, monkeypatch, videos):
    def fail(*_, **__):
        raise bs.Error("There is no EGL.")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="no EGL"):
        patch.setattr(publishing.rendering, "render", fail)
        assert publish(run.path, tmp_path) == 0
    assert publish(run.path, tmp_path) == 0
    assert videos == [clip.step for clip in run.clips]


def test_each_run_has_a_folder_of_its_own_even_if_it_is_moved(tmp_path, capsys):
    first, second, board = tmp_path / "a", tmp_path / "b", tmp_path / "board"
    write_part(first, [10, 20])
    write_part(second, [5], first_value=7)
    assert publish(first, board) == 0 and not capsys.readouterr().err
    assert publish(second, board) == 0 and "batchstudio-2" in capsys.readouterr().err
    write_part(second, [15], first_value=8)
    assert publish(second.rename(tmp_path / "c"), board) == publish(first, board) == 0
    medians = {name: curves[MEDIAN] for name, curves in shown(board).items()}
    assert medians == {".": [(10, 0), (20, 1)], "batchstudio-2": [(5, 7), (15, 8)]}


def test_deleted_events_are_written_again(tmp_path):
    write_part(tmp_path / "run", [10, 20])
    board = tmp_path / "board"
    assert publish(tmp_path / "run", board) == 0
    for path in board.glob("events*"):
        path.unlink()
    assert publish(tmp_path / "run", board) == 0
    assert shown(board)["."][MEDIAN] == [(10, 0), (20, 1)]


# Its clips are empty files.
@pytest.mark.filterwarnings("ignore:A clip is left out")
def test_the_work_grows_no_faster_than_the_run(tmp_path, monkeypatch):
    def calls(points):
        run = tmp_path / str(points)
        write_part(run, range(points))
        (run / run_folder.CLIPS).mkdir()
        with run_folder.journal_path(run, 0, 0, 1).open("ab") as journal:
            for step in range(points):
                (run / run_folder.CLIPS / f"{step}.zip").touch()
                clip = run_folder.SavedClip(
                    step, run_folder.PERIODIC, {}, f"{step}.zip", [0], 0.0, step
                )
                journal.write(run_folder.to_line(clip))
            journal.write(run_folder.to_line(run_folder.End(points)))
        with cProfile.Profile() as profile:
            assert publish(run, run / "board") == 0
        return pstats.Stats(profile).total_calls

    monkeypatch.setattr(publishing.Follower, "_publish_video", lambda *_: None)
    few, more, most = calls(1), calls(100), calls(400)
    assert most - few < 4.2 * (more - few)


@pytest.mark.slow
def test_publish_follows_a_trainer_and_ends_with_it(tmp_path, capsys):
    run, board = tmp_path / "run", tmp_path / "board"
    probe = bs.Probe(logged.MODEL, history=1.0, dt=logged.DT, log=run, log_every=50)
    with probe, Command(tmp_path, "publish", run, "--tensorboard", board, "--no-videos") as command:
        logged.record(probe, logged.rows(50))
        until(lambda: board.exists() and shown(board), "the first point", every=1)
        assert publish(run, board, "--once") == 2
        assert "Another publish is writing" in capsys.readouterr().err
        logged.record(probe, logged.rows(50))
        probe.close()
        assert command.process.wait(60) == 0
    assert steps_of(shown(board)["."][MEDIAN]) == [49, 99]


def test_a_follower_that_saw_a_later_rank_first_knows_the_points_as_any_other_does(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "history" / "runs" / "run1.zip", tmp_path)
    first = run_folder.journal_path(tmp_path, 0, 0, 2)
    hidden, run = first.rename(tmp_path / "hidden"), bs.Run(tmp_path)
    assert run.curves
    hidden.rename(first)
    assert run.reader.read().points == bs.Run(tmp_path).reader.read().points

"""What a probe must never do to the trainer that it is a guest in."""

import json
import os
import resource
import signal
import socket
import threading
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.api import trainers
from batchstudio.history import measures
from batchstudio.link import address, live_clips, server, trainer_controls, wire
from batchstudio.link.trainer_controls import Availability, Mode, TrainerControls
from batchstudio.probe import settings
from batchstudio.probe import tape as tapes
from tests.support.running import Command, until
from tests.support.trainers import MODEL


def row(step, envs=3):
    return {"qpos": np.full((envs, 1), step, np.float32)}


@pytest.fixture
def running():
    """Returns a function that starts a trainer on a thread, whose `qpos` is the step."""
    stop, started = threading.Event(), []

    def start(name, **options):
        probe = bs.Probe(MODEL, name, 50.0, 0.1, **options)
        probe.record(row(0))

        def train():
            for step in range(1, 10**9):
                if stop.wait(0.002):
                    return
                probe.record(row(step))

        started.append((probe, threading.Thread(target=train)))
        started[-1][1].start()
        return probe

    yield start
    stop.set()
    for probe, thread in started:
        probe.close()
        thread.join()


def goes_on(probe):
    newest = probe.history().steps[-1]
    until(lambda: probe.history().steps[-1] > newest + 5, "training to go on", 30)


@pytest.mark.slow
def test_a_windows_pause_and_breakpoint_last_only_while_somebody_looks(
    running, monkeypatch, caplog
):
    monkeypatch.setattr(trainer_controls, "_UNSEEN_SECONDS", 1.0)
    probe, history = running("watched"), bs.open("watched")
    controls = TrainerControls(history.store, history.trainer)

    def looking(condition):
        until(lambda: controls.mark_seen() or condition(), "the window")

    controls.choose(Mode.PAUSE)
    looking(lambda: controls.paused)
    steps, end = probe.history().steps, time.monotonic() + 2
    looking(lambda: time.monotonic() > end)
    assert probe.history().steps == steps
    goes_on(probe)
    assert list(controls.notices) == ["Training goes on, because nobody was looking at the window."]

    controls.condition = "qpos > 1e9"
    looking(lambda: history.trainer.has_breakpoint)
    until(lambda: not history.trainer.has_breakpoint, "the breakpoint to end")
    controls.condition = "qpos > 0"
    goes_on(probe)
    looking(lambda: controls.waiting_hit)
    goes_on(probe)
    controls.close()
    who = f"a window (process {os.getpid()} on {socket.gethostname()})"
    pauses = [text for text in caplog.messages if text.startswith("Training is paused")]
    assert pauses[:2] == [
        f"Training is paused by {who}.",
        f"Training is paused by the breakpoint of {who}.",
    ]


def test_a_clip_answers_what_was_ordered_and_costs_one_pause(running, monkeypatch):
    running("ordering")
    history = bs.open("ordering")
    controls, trainer = TrainerControls(history.store, history.trainer), history.trainer
    store, pauses, pause = controls.store, [], trainer.pause
    monkeypatch.setattr(trainer, "pause", lambda *given: pauses.append(given) or pause(*given))
    middle = live_clips.BandsQuery(measures.checked(store.layout, "qpos"), (50,))

    with pytest.raises(bs.Error, match="not in this clip"):
        bs.History(store).percentiles("qpos", [50])
    assert store.ordered_queries() == []
    first = store.revision
    assert store.order(middle) is Availability.COMING
    until(lambda: controls.mark_seen() or store.revision > first, "the next clip")
    assert store.order(middle) is Availability.READY
    assert bs.History(store).percentiles("qpos", [50]).ravel().tolist() == list(store.steps)
    assert len(pauses) == 1

    controls.choose(Mode.HOLD)
    assert store.order(middle._replace(percents=(5,))) is Availability.MISSING
    controls.close()


def test_a_pause_is_logged_and_shown_by_info_and_a_read_is_not(running, caplog, capsys):
    running("logged")
    history = bs.open("logged")
    history.snapshot()
    assert caplog.messages == []
    with history.paused():
        assert cli.main(["info", "logged"]) == 0
        assert f"by a Python program (process {os.getpid()}" in capsys.readouterr().out
    assert [text[:21] for text in caplog.messages] == [
        "Training is paused by",
        "Training goes on, aft",
    ]
    assert cli.main(["info", "logged", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["paused_by"] == []


def test_a_slow_answer_does_not_end_a_pause(running, monkeypatch):
    probe, history = running("slow"), bs.open("slow", timeout=0.2)
    store, may_answer = probe.history().store, threading.Event()
    request = store.request
    monkeypatch.setattr(store, "request", lambda *given: may_answer.wait() and request(*given))
    with history.paused():
        steps = history.steps
        with pytest.raises(bs.Error, match="busy or stopped"):
            history.read("qpos")
        may_answer.set()
        history.trainer.clients[0].timeout = 30
        time.sleep(0.3)
        assert history.read("qpos", 0).ravel().tolist() == list(steps)
        assert probe.history().steps == steps
    goes_on(probe)


def test_it_answers_with_many_files_open_and_leaves_warnings_alone(running):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    try:
        running("many files")
        assert bs.open("many files").num_envs == 3
    finally:
        for file in files:
            os.close(file)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(3):
            warnings.warn("once", stacklevel=1)
            time.sleep(0.6 * server._TICK_SECONDS)
    assert len(shown) == 1


def test_a_viewer_too_many_is_told_so(running):
    running("crowded")
    path, links = address.running()["crowded"], []
    # The check that the trainer is alive has a connection too, which may take a moment to end.
    while len(links) < 32:
        links.append(address.connect(path, 30))
        wire.send(links[-1], {"op": "status"})
        if "error" in wire.receive(links[-1], 9999):
            links.pop().close()
    with pytest.raises(bs.Error, match="room for only 32 viewers"):
        bs.open("crowded")
    for link in links:
        link.close()


@pytest.mark.parametrize("name", ["歩行の学習その一回", "学" * 72, "a/b %2F.1", "é" * 40])
def test_a_name_is_any_text(running, name):
    running(name)
    assert list(address.running()) == [name]
    assert bs.open(name).num_envs == 3


def test_ranks_and_sweeps_get_their_own_names_and_can_be_joined(running, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    probes = []
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        probes.append(running("go1", model={"body_mass": np.full((3, 2), rank + 1.0)}))
    assert [probe.name for probe in probes] == list(trainers.find(None)) == ["go1.0", "go1.1"]
    assert bs.open("go1.1").env_ids == [3, 4, 5]
    joined = bs.open("go1")
    with joined.paused(until="qpos > 60.5") as hit:
        assert hit.env in (0, 3) and hit.step == hit.value > 60
        steps = np.array(joined.steps)
        np.testing.assert_array_equal(joined.read("qpos")[..., 0], np.tile(steps[:, None], 6))
        np.testing.assert_array_equal(joined.percentiles("qpos", [50])[:, 0], steps)
        assert [hit.env for hit in joined.rank("qpos")] == list(range(6))
        assert [joined.frame(env).model.body_mass[1] for env in (2, 3)] == [1, 2]
    stranger = running("mixed")
    monkeypatch.setenv("RANK", "0")
    assert (stranger.name, running("mixed").name) == ("mixed.1", "mixed.0")
    ports = iter(range(1000))
    monkeypatch.setattr(settings, "job_id", lambda: str(next(ports)))
    with pytest.raises(bs.Error, match="different jobs"):
        bs.open("mixed")
    assert address.without_rank("lr0.001") == "lr0.001"
    monkeypatch.delenv("WORLD_SIZE")
    with bs.Probe(MODEL) as first, bs.Probe(MODEL) as second:
        assert (first.name, second.name) == ("trainer", "trainer-2")


def test_a_rank_that_is_behind_reaches_the_step_of_anothers_hit(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    probes = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        probes.append(bs.Probe(MODEL, "uneven", 50.0, 0.1))
        probes[-1].record(row(0))
    ahead, behind = probes
    joined = bs.open("uneven")

    def train():
        until(lambda: joined.trainer.has_breakpoint, "the breakpoint")
        ahead.record(row(9))
        until(lambda: joined.trainer.hit, "the hit")
        time.sleep(0.3)
        behind.record(row(1))

    (thread := threading.Thread(target=train)).start()
    with ahead, behind, joined.paused(until="qpos > 5") as hit:
        assert (hit.env, hit.step) == (0, 1)
        assert joined.read("qpos", steps=[1]).ravel().tolist() == [9, 9, 9, 1, 1, 1]
    thread.join()


def test_a_channel_in_the_dict_may_have_a_name_like_a_part_of_the_state():
    extra = {"actions": np.ones((3, 4)), "ctrl_cost": np.ones(3), "qpos_ref": np.ones((3, 1))}
    with bs.Probe(MODEL, "names") as probe:
        probe.record(row(0) | extra)
        assert set(extra) < set(probe.history().channels)


def test_a_condition_that_raises_later_loses_no_row_and_no_divergence(tmp_path, caplog):
    with bs.Probe(MODEL, "raising", incidents=tmp_path, when=lambda c: int(c["qpos"][0]) > 9) as p:
        for step in (0, 1, np.nan, 3):
            p.record(row(step, envs=1))
        assert p.history().read("incident").ravel().tolist() == [False] * 4
    (saved,) = tmp_path.iterdir()
    assert np.isnan(bs.open(saved).read("qpos").ravel()).tolist() == [False, False, True]
    assert caplog.text.count("counts as not met") == 1


def test_a_channel_that_changes_is_logged_once_and_training_goes_on(caplog):
    ones = np.ones((3, 2), np.float32)
    with bs.Probe(MODEL, "changing") as probe:
        probe.record(row(0), obs=ones, count=np.ones(3, int))
        for _ in range(2):
            probe.record(row(1), obs=2 * ones, count=np.full(3, 2.5), new=ones, health="fine")
            probe.record(row(2), obs=np.ones((3, 4)), count=np.ones(3, int))
            probe.record(row(3))
            probe.record(row(4, envs=5), obs=ones, count=np.ones(3, int))
            probe.record(None)
        history = probe.history()
    assert history.read("qpos", 0).ravel().tolist() == [0, 1, 2, 3, 1, 2, 3]

    np.testing.assert_array_equal(history.read("obs", 0)[:4, 0, 0], [1, 2, np.nan, np.nan])
    np.testing.assert_array_equal(history.read("count", 0).ravel()[:4], [1, 2.5, 1, np.nan])
    assert not history.read("health").any()
    for words in ("(yours) was not in", "now (3, 4)", "(3,), and is now missing", "now (5, 1)"):
        assert sum(words in text for text in caplog.messages) == 1


def test_a_dict_of_data_may_have_channels(caplog):
    extras = {"reward": np.arange(3.0), "action": np.ones((3, 1)), "xpos": 0, "log_dir": "runs"}
    with bs.Probe(MODEL, "dict") as probe:
        for step in range(2):
            probe.record(row(step) | extras)
        history = probe.history()
    assert history.read("episode_reward").tolist() == [[0, 1, 2], [0, 2, 4]]
    assert "action" in history.channels and "xpos" not in history.channels
    (line,) = caplog.messages
    assert line.startswith("The data's 'log_dir' is not recorded.")


@pytest.mark.parametrize("when", [lambda row: jnp.abs(row["qpos"][0]) > 1.5, "abs(qpos) > 1.5"])
def test_failed_saves_and_frequent_conditions_leave_room_for_a_nan(tmp_path, when):
    (folder := tmp_path / "incidents").touch()
    qpos = np.zeros((8, 1), np.float32)
    with bs.Probe(MODEL, "p", incidents=folder, when=when, max_incidents=2) as probe:
        for env in range(8):
            if env == 3:
                folder.unlink()
            qpos[env] = np.nan if env == 7 else 2
            probe.record({"qpos": qpos})
    names = sorted(path.name for path in folder.iterdir())
    assert names == ["p-env0-step0.zarr", "p-env6-step6.zarr", "p-env7-step7.zarr"]


@pytest.mark.parametrize("form", ["numpy", "jax", "tape"])
def test_rows_stay_in_order_while_the_count_starts_over(form, tmp_path, monkeypatch):
    """A lap is 2**29 rows in use. Here it is 22, and a tape starts just short of step 2**31."""
    monkeypatch.setattr(tapes, "_LAP_ROWS", 22)
    first = 2**31 - 50 if form == "tape" else 0
    with bs.Probe(MODEL, "long", 1.0, 0.1, incidents=tmp_path, answer_every=2) as probe:
        if form == "tape":
            write, tape = jax.jit(probe.write), probe.init(row(0))
            write.lower(tape, row(0))
            probe.recorder.session._devices[0].next_first = first
        for step in range(120):
            data = row(step)
            data["qpos"][1:] = np.where(step >= np.array([[43], [66]]), np.nan, step)
            if form == "tape":
                history = probe.history(tape := jax.block_until_ready(write(tape, data)))
            else:
                probe.record(jax.tree.map(jnp.asarray, data) if form == "jax" else data)
                history = probe.history()
            steps = range(max(step - 10, 0), step + 1)
            assert history.steps == range(first + steps.start, first + steps.stop)
            assert history.read("qpos", 0).ravel().tolist() == list(steps)
    saved = [bs.open(path) for path in sorted(tmp_path.iterdir())]
    assert [(each.env_ids, each.steps[-1] - first) for each in saved] == [([1], 43), ([2], 66)]
    assert saved[1].read("qpos").ravel()[-3:-1].tolist() == [64, 65]


ENDING = """
import hashlib, multiprocessing, os, signal, sys, time
import mujoco, numpy as np
import batchstudio as bs

folder, how = sys.argv[1:]
model = mujoco.MjModel.from_xml_string('<mujoco><worldbody><body><joint/><geom size="1"/></body></worldbody></mujoco>')

def handler(*_):
    print("handler saw", os.listdir(folder), flush=True)
    os._exit(7)

def train():
    if how == "handler":
        signal.signal(signal.SIGTERM, handler)
    probe = bs.Probe(model, "ending", history=9000, incidents=folder, answer_every=10**6)
    probe.record({"qpos": np.array([[0.0], [np.nan]])})
    if how == "worker":
        raise ValueError("The worker failed.")
    # A worker's SIGTERM is its own.
    (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[99])).start()
    time.sleep(0.2)
    child.terminate()
    child.join()
    assert child.exitcode == (7 if how == "handler" else -signal.SIGTERM) and not os.listdir(folder)
    assert "PJRT_NPROC" not in os.environ and "jax" not in sys.modules
    print("ready", flush=True)
    if how == "long call":
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
    while True:
        probe.record({"qpos": np.zeros((2, 1))})

if how == "worker":
    (worker := multiprocessing.get_context("fork").Process(target=train)).start()
    worker.join()
    sys.exit(worker.exitcode)
train()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "status"),
    [("loop", -signal.SIGTERM), ("long call", -signal.SIGTERM), ("handler", 7), ("worker", 1)],
)
def test_a_pending_incident_is_saved_however_the_trainer_ends(tmp_path, monkeypatch, how, status):
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    (folder := tmp_path / "incidents").mkdir()
    with Command(tmp_path, folder, how, program=("-c", ENDING)) as trainer:
        if how != "worker":
            trainer.wait_for("ready")
            trainer.process.terminate()
        assert trainer.process.wait(60) == status
        assert how != "handler" or "handler saw ['ending-env1-step0.zarr']" in trainer.output
    assert bs.open(folder / "ending-env1-step0.zarr").read("health").tolist() == [[1]]


def test_closing_restores_the_signal_handling(tmp_path):
    def state():
        signal.set_wakeup_fd(wakeup := signal.set_wakeup_fd(-1))
        return signal.getsignal(signal.SIGTERM), wakeup

    before = state()
    with bs.Probe(MODEL, "plain"):
        assert state() == before
    with bs.Probe(MODEL, "watchful", incidents=tmp_path):
        assert state() != before
    assert state() == before

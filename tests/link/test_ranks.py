"""A viewer of a job whose ranks wait for each other in collectives."""

import contextlib
import os
import socket
import subprocess
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.link import address, trainer_controls
from batchstudio.link.trainer_controls import Mode, TrainerControls
from batchstudio.probe import session
from tests.support.running import ROOT, Command, until
from tests.support.trainers import MODEL


def newest_steps(history):
    """Returns each rank's newest step, from a connection that pauses nothing."""
    history.trainer.poll()
    return [client.status["steps"][1] - 1 for client in history.trainer.clients]


def goes_on(history):
    steps = max(newest_steps(history))
    until(lambda: min(newest_steps(history)) > steps + 20, "all ranks to go on", 60, 0.02)


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    """Yields the history of two ranks. In the end, neither may have been read while it ran."""
    folder, ranks = tmp_path_factory.mktemp("gloo"), []
    python = ROOT / ".venv" / "probe-3.11" / "bin" / "python"
    words = [python, "-P", ROOT / "tests" / "support" / "ranked_trainer.py", "gloo", folder, "8"]
    with contextlib.ExitStack() as stack:
        for rank in "01":
            job = {"RANK": rank, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": ""}
            process = subprocess.Popen(words, env=os.environ | job, stdout=subprocess.PIPE)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        until(lambda: {"gloo.0", "gloo.1"} <= set(address.running()), "both ranks")
        yield bs.open("gloo")
        (folder / "stop").touch()
        for process in ranks:
            assert process.communicate(timeout=60)[0] == b"finished with 0 unsafe reads\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gloo", "gloo.0", "gloo.1", "{}/gloo.sock", "{}/gloo.0.sock"])
def test_all_ranks_stop_at_one_step_whichever_are_read(gloo, name):
    history = bs.open(name.format(address.folder()))
    assert history.num_envs == (6 if name.endswith(("gloo", "gloo.sock")) else 3)
    for _ in range(4):
        with history.paused():
            assert newest_steps(gloo) == [history.steps[-1]] * 2
            assert (
                history.read("qpos")[-1].ravel().tolist() == [history.steps[-1]] * history.num_envs
            )
            assert history.trainer.has_all_ranks
        qpos = history.read("qpos")[..., 0]
        assert (np.diff(qpos, axis=0) == 1).all() and not np.ptp(qpos, axis=1).any()
    goes_on(gloo)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rank"), [("gloo", 0), ("gloo", 1), ("gloo.1", 1)])
def test_a_hit_in_one_rank_stops_all_at_one_step(gloo, name, rank):
    history = bs.open(name)
    with history.paused():
        step = history.steps[-1] + 50
    with history.paused(until=f"qpos >= {step} and rank == {rank}") as hit:
        assert hit.env == 3 * rank and hit.step == hit.value >= step
        assert newest_steps(gloo) == [history.steps[-1]] * 2
    goes_on(gloo)


@pytest.mark.slow
def test_a_hit_behind_a_held_clip_stops_all_ranks(gloo):
    history = bs.open("gloo")
    controls = TrainerControls(history.store, history.trainer)
    controls.choose(Mode.HOLD)
    history.trainer.has_all_ranks = False
    controls.condition = "rank == 1"
    until(lambda: controls.mark_seen() or history.trainer.has_all_ranks, "both ranks to stop")
    first, second = newest_steps(gloo)
    assert first == second
    controls.close()
    goes_on(gloo)


@pytest.mark.slow
def test_all_ranks_go_on_when_the_viewer_dies(gloo, tmp_path):
    script = "import time, batchstudio as bs\nwith bs.open('gloo').paused():\n print(1, flush=True); time.sleep(99)"
    with Command(tmp_path, program=("-c", script)) as viewer:
        viewer.wait_for("1\n")
    goes_on(gloo)


@pytest.fixture
def job(monkeypatch):
    """Returns a function that starts ranks on threads, with a collective after every fourth step."""
    stop, started = threading.Event(), []

    def start(name, form, total=2, steps_ahead=0):
        monkeypatch.setenv("WORLD_SIZE", str(total))
        collective = threading.Barrier(2)

        def train(probe, add, step):
            with contextlib.suppress(threading.BrokenBarrierError):
                while not stop.wait(0.001):
                    add(step := step + 1)
                    if step % 4 == 0:
                        collective.wait()

        for rank in (0, 1):
            monkeypatch.setenv("RANK", str(rank))
            probe = bs.Probe(MODEL, name, 20.0, 0.1, answer_every=1)
            add = adder(probe, form)
            for step in range(1 + rank * steps_ahead):
                add(step)
            thread = threading.Thread(target=train, args=[probe, add, step])
            started.append((probe, collective, thread))
        for _, _, thread in started[-2:]:
            thread.start()
        return bs.open(name)

    yield start
    stop.set()
    for probe, collective, thread in started:
        collective.abort()
        probe.close()
        thread.join()


def adder(probe, form):
    """Returns a function that adds the row of a step."""
    xp, tapes, write = np if form == "numpy" else jnp, [], jax.jit(probe.write)

    def add(step):
        row = {"qpos": xp.full((3, 1), step, np.float32)}
        if form != "tape":
            return probe.record(row)
        tapes[:] = [write(tapes[0] if tapes else probe.init(row), row)]
        return tapes[0].check_state.block_until_ready()

    return add


@pytest.mark.parametrize("form", ["numpy", "jax", pytest.param("tape", marks=pytest.mark.slow)])
def test_every_form_stops_its_ranks_at_one_step(job, form):
    history = job("lockstep", form)
    for until_ in (None, None, None, "qpos > 0"):
        with history.paused(until_):
            assert newest_steps(history) == [history.steps[-1]] * 2
            assert history.read("qpos")[-1].ravel().tolist() == [history.steps[-1]] * 6
    goes_on(history)


def test_only_a_pause_of_the_whole_job_may_last(job, monkeypatch):
    monkeypatch.setattr(session, "MAX_ALONE_SECONDS", 1.0)
    whole, part = job("whole", "numpy"), job("part", "numpy", total=3)
    with whole.paused():
        steps = whole.steps
        with part.paused():
            goes_on(bs.open("part"))
            with pytest.raises(bs.Error, match="lacked some of the job's ranks"):
                part.read("qpos")
        assert whole.read("qpos", 0).ravel().tolist() == list(steps)
    assert part.read("qpos").shape[1] == 6


def test_all_ranks_go_on_when_one_has_lost_its_connection(job):
    history = job("broken", "numpy")
    with history.paused():
        history.trainer.clients[1]._disconnect()
        goes_on(bs.open("broken"))


def test_a_rank_is_read_by_its_name_even_if_the_ranks_never_meet(job):
    joined = job("uneven", "jax", steps_ahead=40)
    first = bs.open("uneven.0", timeout=2)
    with first.paused():
        assert first.read("qpos", 0).ravel().tolist() == list(first.steps)
        assert not first.trainer.has_all_ranks
    with pytest.raises(bs.Error, match="is busy"):
        bs.open("uneven", timeout=0.5).read("qpos")
    goes_on(joined)


@pytest.mark.parametrize("wanted", [Mode.PAUSE, "a hit"])
def test_training_goes_on_after_any_exception_in_the_windows_thread(job, monkeypatch, wanted):
    history = job("failing", "numpy")
    controls = TrainerControls(history.store, history.trainer)
    monkeypatch.setattr(trainer_controls, "copy_clip", lambda *_: 1 / 0)
    if wanted is Mode.PAUSE:
        controls.choose(wanted)
    else:
        controls.condition = "qpos > 0"
    until(lambda: controls.mark_seen() or controls.notices, "the failure")
    assert "ZeroDivisionError" in controls.notices[0] and not controls.paused
    controls.condition = None
    goes_on(bs.open("failing"))
    monkeypatch.undo()
    controls.choose(Mode.PAUSE)
    until(lambda: controls.mark_seen() or controls.paused, "the next pause")
    controls.close()


NAMED = """
import sys, time, mujoco, batchstudio as bs
probe = bs.Probe(mujoco.MjModel.from_xml_string("<mujoco/>"), "array")
time.sleep(99)
"""


@pytest.mark.slow
def test_a_name_that_another_process_has_gets_a_number_and_is_printed(tmp_path, capsys):
    with Command(tmp_path, program=("-c", NAMED)) as first:
        first.wait_for("array listens")
        with bs.Probe(MODEL, "array") as second:
            path = address.running()["array-2"]
            assert second.name == "array-2"
    said = f"batchstudio: array-2 listens on {socket.gethostname()} at {path}\n"
    assert said in capsys.readouterr().err


def test_the_ranks_of_a_job_get_one_number_in_whatever_order_they_start(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")

    def start(job, rank):
        monkeypatch.setenv("MASTER_PORT", job)
        monkeypatch.setenv("RANK", rank)
        return stack.enter_context(bs.Probe(MODEL))

    with contextlib.ExitStack() as stack:
        first, second, third = start("1", "0"), start("2", "1"), start("3", "0")
        assert [first.name, second.name, third.name] == ["trainer.0", "trainer-2.1", "trainer-3.0"]
        first.close()
        assert [start("3", "1").name, start("2", "0").name] == ["trainer-3.1", "trainer-2.0"]

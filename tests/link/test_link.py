"""A trainer in one process, and viewers that behave well and badly in others."""

import contextlib
import json
import os
import signal
import stat
import struct
import time

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.link import address, wire
from tests.support import trainers
from tests.support.running import Command, until

pytestmark = pytest.mark.slow

TRAINER = ("-m", "tests.support.trainers")
FORMS = {"loop": ("loop", 1, 1), "scan": ("scan", 1, 4), "pmap": ("scan", 2, 3)}


def devices(count, optimised=False):
    flags = "" if optimised else os.environ["XLA_FLAGS"]
    return {
        "XLA_FLAGS": f"{flags} --xla_force_host_platform_device_count={count}".strip(),
        "JAX_PLATFORMS": "cpu",
    }


@contextlib.contextmanager
def training(folder, name, form):
    """Yields once it steps. At the end it is asked to stop, and must do so in good order."""
    program, count, every = FORMS[form]
    words = program, f"name={name}", f"stop={folder / 'stop'}", f"answer_every={every}"
    with Command(folder, *words, program=TRAINER, **devices(count)) as trainer:
        until(lambda: trainer.process.poll() is not None or name in address.running(), "the socket")
        bs.open(name, timeout=120)
        yield trainer
        if trainer.process.poll() is None:
            (folder / "stop").touch()
            assert trainer.process.wait(60) == 0
            assert trainer.output.endswith("loaded []\nfinished\n")
            assert name not in address.running()


@pytest.fixture(scope="module", params=FORMS)
def name(request, tmp_path_factory):
    with training(tmp_path_factory.mktemp("trainer"), request.param, request.param):
        yield request.param


def goes_on(name):
    history = bs.open(name)
    newest = history.steps[-1]
    until(lambda: history.steps[-1] > newest + 50, "training to go on", 30)


def expected(steps):
    return trainers.position(np.array(steps)[:, None], np.arange(trainers.ENVS))


def test_each_read_is_one_moment_of_what_was_computed(name):
    history, firsts = bs.open(name), set()
    for _ in range(40):
        qpos = history.read("qpos")[..., 0]
        firsts.add(first := int(qpos[0, 0]))
        np.testing.assert_array_equal(qpos, expected(range(first, first + len(qpos))))
        copy = history.snapshot(envs=[11, 2])
        np.testing.assert_array_equal(copy.read("reward"), -expected(copy.steps)[:, [2, 11]])
    assert len(firsts) > 10
    assert (history.num_envs, history.dt) == (12, 0.1)
    empty = history.read("ctrl")
    assert (empty.shape[1:], empty.dtype.kind) == ((12, 0), "f")


def test_a_pause_holds_while_several_viewers_search(name, tmp_path):
    history, other = bs.open(name), bs.open(name)
    until(lambda: history.steps.start, "the ring to wrap")
    with history.paused():
        steps = history.steps
        with other.paused():
            assert other.frame(7).data.qpos[0] == expected(steps)[-1, 7]
        time.sleep(0.3)
        assert history.steps == other.steps == steps
        assert history.rank("reward", k=2) == [
            (e, steps[-1], -expected(steps)[-1, e]) for e in (11, 10)
        ]
        assert [hit.env for hit in history.rank("qpos", "mean", 99)] == list(range(12))
        middle = np.percentile(expected(steps), [5, 50, 95], axis=1).T
        np.testing.assert_allclose(history.percentiles("qpos"), middle, rtol=1e-6)
        ends = {(e, k) for k in steps for e in range(12) if (k + e) % 7 == 0}
        assert {(each.env, each.steps[-1]) for each in history.episodes()} == ends
        history.save(tmp_path / "all.zarr")
    np.testing.assert_array_equal(
        bs.open(tmp_path / "all.zarr").read("qpos")[..., 0], expected(steps)
    )
    goes_on(name)
    with pytest.raises(IndexError, match="is not in this history"):
        history.frame(0, steps[0])


def test_a_breakpoint_stops_the_trainer_on_the_first_row_that_meets_it(name):
    history = bs.open(name)
    with history.paused():
        step = history.steps[-1] + 3000
    with history.paused(until=f"qpos >= {step} and done") as hit:
        assert hit[:2] == (-step % 7, step)
        assert history.frame(hit.env, hit.step).channels["done"]
    goes_on(name)


def test_info_and_the_socket_file(name, capsys):
    assert cli.main(["info", name, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["num_envs"] == 12
    assert bs.render(bs.open(name), size=(16, 16)).shape[1:] == (16, 16, 3)
    path = address.running()[name]
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)] == [0o600, 0o700]
    path.unlink()
    until(path.exists, "the socket to be made again", 20)


VIEWER = """
import sys, time, batchstudio as bs
history = bs.open(sys.argv[1])
with history.paused() if sys.argv[2] == "pause" else open(sys.executable):
    print("there", flush=True)
    while True:
        history.snapshot() if sys.argv[2] == "read" else time.sleep(1)
"""


@pytest.mark.parametrize(
    ("does", "fate"),
    [("read", signal.SIGKILL), ("pause", signal.SIGKILL), ("pause", signal.SIGSTOP)],
)
def test_training_goes_on_when_a_viewer_dies_or_hangs(name, tmp_path, does, fate):
    with Command(tmp_path, name, does, program=("-c", VIEWER)) as viewer:
        viewer.wait_for("there")
        viewer.process.send_signal(fate)
        goes_on(name)


PAUSE = {"op": "pause", "seconds": 2, "who": "a test", "announce": False}


def head(version=wire.VERSION, text=2, payload=0):
    return struct.pack("<4sIQQ", b"BSTU", version, text, payload)


def test_training_goes_on_after_garbage_and_unread_answers(name):
    path, nonsense = address.running()[name], b'{"op": "rows", "arrays": {"steps": ["O", [1]]}}'
    for sent, said in [
        (np.random.default_rng(0).bytes(999), "not batchstudio"),
        (head(payload=1 << 60), "past the limit"),
        (head(version=99), "protocol version 99"),
        (head(text=len(nonsense)) + nonsense, "cannot be read"),
    ]:
        with address.connect(path, 30) as link:
            wire.send(link, PAUSE)
            wire.receive(link, 9999)
            link.sendall(sent)
            assert said in wire.receive(link, 9999)["error"]
            goes_on(name)
    with address.connect(path, 1) as link:
        wire.send(link, PAUSE)
        with pytest.raises(TimeoutError):
            while True:
                wire.send(link, {"op": "model", "mujoco_version": "4.2.0"})
        goes_on(name)


@pytest.mark.parametrize(("ahead", "age"), [(1, "an older"), (-1, "a newer")])
def test_a_viewer_of_another_release_gets_one_message_with_the_fix(
    name, monkeypatch, capsys, ahead, age
):
    trainers_version = wire.VERSION
    with monkeypatch.context() as patch:
        patch.setattr(wire, "VERSION", trainers_version + ahead)
        assert cli.main(["info", name]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert f"{age} batchstudio, with protocol version {trainers_version}." in message
    assert f"version {trainers_version + ahead}. Install the same release" in message
    goes_on(name)


def test_a_pause_outlasts_the_lease_and_a_killed_trainer_is_said_to_be_gone(tmp_path):
    with training(tmp_path, "doomed", "loop") as trainer:
        history = bs.open("doomed")
        with history.paused():
            copy = history.snapshot()
            time.sleep(wire.LEASE_SECONDS + 1)
            assert history.snapshot().steps == copy.steps
        history.trainer.clients[0].timeout = 1
        trainer.process.send_signal(signal.SIGSTOP)
        # The signal takes a moment to stop every thread.
        os.waitpid(trainer.process.pid, os.WUNTRACED)
        with pytest.raises(bs.Error, match="busy or stopped"):
            history.read("qpos")
        trainer.process.kill()
        trainer.process.wait()
        with pytest.raises(bs.Error, match="is gone"):
            history.read("qpos")
    assert "is gone" in history._repr_html_()
    with pytest.raises(bs.Error, match=r"No trainer answers at .* check the tunnel"):
        bs.open(address.folder() / "doomed.sock")
    assert copy.frame(3).data.qpos[0] == expected(copy.steps)[-1, 3]
    assert os.path.exists(address.folder() / "doomed.sock")
    bs.Probe(trainers.MODEL, "doomed").close()

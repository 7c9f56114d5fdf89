"""What the command line takes, and how it refuses the rest."""

import json
import os
import socket
import subprocess
import sys

import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.viewer.hosts import launch
from tests.support import compiles, running
from tests.support.running import Command

BODY = "<mujoco>{}<worldbody>{}</worldbody></mujoco>"
CYLINDER = '<body><freejoint/><geom type="cylinder" size="1 1"/></body>'
ROPE = '<flexcomp name="rope" type="grid" count="3 1 1" dim="1"><edge equality="true"/></flexcomp>'
FILES = {
    "cut.xml": "<mujoco><worldbody>",
    "empty.xml": "",
    "noise.mjb": "not a model",
    "mesh.xml": BODY.format(
        '<asset><mesh file="gone.stl"/></asset>', '<geom type="mesh" mesh="gone"/>'
    ),
    "still.xml": BODY.format("", '<geom size="1"/>'),
    "pair.xml": BODY.format("", '<geom type="box" size="1 1 1"/>' + CYLINDER),
    "flex.xml": BODY.format("", ROPE),
    "ball.xml": BODY.format("", '<body><joint/><geom size="1"/></body>'),
    "mine.py": "def wide(obs, rng):\n    return obs\ndef pair(obs, rng):\n    return obs, {}\n",
    "pgs.xml": BODY.format('<option solver="PGS"/>', '<body><joint/><geom size="1"/></body>'),
    "typo.py": "def (",
}


@pytest.fixture
def viewed(monkeypatch, tmp_path):
    """What would have been shown."""
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    # `attach` hides the GPU from its process.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    calls = []
    monkeypatch.setattr(
        launch, "run", lambda factory, window: calls.append((factory.first(), window))
    )
    return calls


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--env gone.xml", "gone.xml does not exist"),
        ("--env cut.xml", "Cannot load the model cut.xml: XML"),
        ("--env empty.xml", "Cannot load the model empty.xml"),
        ("--env noise.mjb", "Cannot load the model noise.mjb"),
        ("--env mesh.xml", "gone.stl"),
        ("--env ./", "is a folder"),
        ("--env quadraped", "Did you mean 'quadruped'?"),
        ("--env pair.xml", "mjGEOM_CYLINDER, mjGEOM_BOX"),
        ("--env flex.xml", "lacks: Flex"),
        ("--env still.xml", "Nothing in this model can move"),
        ("--env ball.xml --keyframe home", "Unknown keyframe 'home'"),
        ("--env nowhere:make", "No module named 'nowhere'"),
        ("--env typo.py:make", "SyntaxError"),
        ("--num-envs 0", "--num-envs must be a whole number, 1 or more"),
        ("--num-envs many", "--num-envs: invalid int value: 'many'"),
        ("--history -1", "--history must be a finite number, 0 or more"),
        ("--history=inf", "--history must be a finite number"),
        ("--env cartpole --history 1e12", "It fits with --history"),
        ("--env cartpole --num-envs 2000000000", "--num-envs"),
        ("--env cartpole --policy mine.py:wide", "shape (4,), but cartpole takes (1,)"),
        ("--env cartpole --policy mine.py:wid", "Did you mean 'wide'?"),
        ("--env cartpole --policy randon", "Did you mean 'random'?"),
        ("--env cartpole --policy mine.py", "mine.py:function"),
        ("--env cartpole --policy mine.py:pair", "A policy is fn(obs, rng) -> action"),
        ("--env pgs.xml", 'use solver="Newton"'),
        ("--env CartpoleBalance --set ctrl_dt=0.001", "at most ctrl_dt"),
        ("--env CartpoleBalance --set sim_dt=0", "sim_dt must be above 0"),
        ("--env ball.xml --backend warp --naconmax 2000000000", "Lower --naconmax"),
        ("--backend mjz", "Did you mean 'mjx'?"),
        ("--viewer studio", "no display"),
        ("--overlays command,comet", "Unknown overlay 'comet'"),
        ("--num-envs 3 --devices 0", "--devices must be"),
        ("--num-hosts 2", "--distributed HOST:PORT"),
        ("--port 70000", "65535"),
        ("--num-env 3", "Did you mean '--num-envs'"),
        ("robot.xml", "goes after --env"),
    ],
)
def test_bad_input_gets_one_message_before_any_long_compile(viewed, capfd, words, message):
    with compiles.counted() as compiled:
        assert cli.main(words.split()) == 2
    out, err = capfd.readouterr()
    assert message in err
    # Warp's own C code says that there is no CUDA driver.
    lines = [line for line in err.splitlines() if not line.startswith("Warp CUDA")]
    assert (out, len(lines), viewed) == ("", 1, [])
    assert "jit(step)" not in compiled


def test_a_breakpoint_that_does_not_parse_is_pointed_at_before_any_compile(viewed, capsys):
    with compiles.counted() as compiled:
        assert cli.main(["--break", "reward <> 1"]) == 2
    assert capsys.readouterr().err.endswith("\n  reward <> 1\n          ^\n")
    assert compiled == []


def test_a_port_in_use_is_refused(viewed, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert cli.main(["--port", str(port)]) == 2
    assert f"Port {port} is in use" in capsys.readouterr().err


def test_options_take_either_spelling(viewed):
    words = "view --env=tests.support.tasks:Counter --num_envs=3 --history 0.5 --episode_length 2"
    with compiles.counted() as compiled:
        assert cli.main([*words.split(), "--overlays="]) == 0
    ((playable, window),) = viewed
    playable.batch.step(9)
    history = bs.History(playable.store)
    assert "jit(step)" in compiled
    assert (history.num_envs, history.steps) == (3, range(4, 10))
    assert [episode.steps[-1] for episode in history.episodes()[::3]] == [4, 6, 8]
    assert (window.viewer, window.port, window.public, window.overlays.names) == (
        "web",
        None,
        False,
        (),
    )


def test_help_and_the_import_load_no_engine():
    script = (
        "import atexit, sys, batchstudio, batchstudio.cli\n"
        "atexit.register(lambda: print({'jax', 'mujoco'} & set(sys.modules)))\n"
        "batchstudio.cli.main(['--help'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "--num-envs" in printed
    assert printed.endswith("set()\n")


@pytest.mark.slow
def test_output_that_nobody_reads_ends_without_a_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "batchstudio", "doctor"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert done.returncode == 141 and "Traceback" not in done.stderr


@pytest.mark.slow
def test_ctrl_c_during_a_compile_exits_without_a_traceback(tmp_path):
    with Command(tmp_path, XDG_CACHE_HOME=str(tmp_path)) as command:
        command.wait_for("Compiling the mjx step of .* quadruped envs")
        assert command.interrupt() == 130
        assert "Traceback" not in command.output


@pytest.mark.slow
def test_bench_prints_json_with_each_figure_beside_its_reference(capsys, monkeypatch):
    monkeypatch.setattr("batchstudio.bench.throughput._ROUNDS", 2)
    monkeypatch.setattr("batchstudio.bench.ring._BREAKPOINT_ROUNDS", 2)
    monkeypatch.setattr("batchstudio.bench.window._FRAMES", 10)
    monkeypatch.setattr("batchstudio.bench.window._PACING_SECONDS", 0.2)
    monkeypatch.setattr("batchstudio.bench.window._PACING_SETTLE_SECONDS", 0.0)
    only = "--only=pacing,throughput,memory,overlays,searching,panels"
    words = "bench --json --env=tests.support.tasks:Counter --backend=mjx --history=2"
    assert cli.main([*words.split(), only]) == 0
    report = json.loads(capsys.readouterr().out)
    figures = {figure["key"]: figure for figure in report["figures"]}
    for key in (
        "throughput_gpu" if report["device"] == "cpu" else "throughput_cpu",
        "throughput_warp",
    ):
        absent = figures.pop(key)
        assert (absent["ratio"], absent["met"]) == ("not measured", None)
    assert {"busy_20", "bytes_held", "overlays", "rank", "breakpoint", "frame_many"} < set(figures)
    for figure in figures.values():
        assert figure["ratio"] == figure["value"] / figure["beside"] > 0


@pytest.mark.slow
def test_a_sweep_measures_each_way_and_draws_them(tmp_path, capsys):
    words = "bench --sweep --json --env=tests.support.tasks:Counter --minutes=0 --out"
    assert cli.main([*words.split(), str(tmp_path / "plot.svg")]) == 0
    points = json.loads(capsys.readouterr().out)
    assert [(point["backend"], point["num_envs"]) for point in points] == [("mjx", 64)] * 4
    assert all(0 < point["low"] <= point["rate"] <= point["high"] for point in points)
    assert all(point["way"] in (tmp_path / "plot.svg").read_text() for point in points)
    assert cli.main([*words.split(), str(tmp_path / "plot.svg")]) == 2


def test_ctrl_c_inside_a_callback_of_the_garbage_collector_is_not_lost(tmp_path):
    script = """
import gc, signal, sys, time
from batchstudio import cli

def interrupt(*_):
    gc.callbacks.clear()
    signal.raise_signal(signal.SIGINT)

def run(_):
    gc.callbacks.append(interrupt)
    gc.collect()
    time.sleep(20)

cli._COMMANDS["doctor"] = cli._COMMANDS["doctor"]._replace(run=run)
sys.exit(cli.main(["doctor"]))
"""
    with running.Command(tmp_path, program=("-c", script)) as command:
        assert command.process.wait(60) == 130
        assert command.output.strip() == "Interrupted."

"""`run --record`: the rows against the script's own account of its calls and steps."""

import json
import os
import signal
import subprocess
import sys

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import batchstudio as bs
from batchstudio.trainers.deployment import journal
from tests.support.running import ROOT, WITHOUT_WARP, Command, virtual_display

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "tests" / "support" / "deploy_script.py"
WITH_TORCH, OLDEST = (
    ROOT / ".venv" / each / "bin" / "python" for each in ("probe-3.11", "probe-3.3")
)
PENDULUM = """
import mujoco, numpy as np
model = mujoco.MjModel.from_xml_string('''<mujoco><worldbody><body><joint name="j" axis="0 1 0"/>
  <geom size=".1" pos=".5 0 0"/></body></worldbody><actuator><motor joint="j"/></actuator></mujoco>''')
data = mujoco.MjData(model)
"""
SESSION = """
import numpy as np, onnx, onnxruntime
graph = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]>
  g (float[2] x) => (float[1] y) { s = ReduceSum(x)  y = Cos(s) }''')
session = onnxruntime.InferenceSession(graph.SerializeToString())
def act(*obs):
    return session.run(["y"], {"x": np.float32(obs)})[0]
"""


def start(folder, *words, **environment):
    command = ["env", "--default-signal=INT", *map(str, words)]
    environment = os.environ | WITHOUT_WARP | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def run(folder, *words, **environment):
    return start(folder, sys.executable, "-m", "batchstudio", "run", *words, **environment)


def record(folder, style, path="rows.zip"):
    """Returns the command's result, the recording and the script's own arrays."""
    python = sys.executable if style.startswith("onnx") else WITH_TORCH
    done = run(folder, "--record", path, "--", python, SCRIPT, *style.split())
    assert "recorded 12 calls" in done.stderr, done.stderr
    assert "left out" not in done.stderr and "may end" not in done.stderr
    return done, bs.open(folder / path), dict(np.load(folder / "own.npz"))


def record_code(folder, code, *options, **environment):
    words = *options, "--record", "rows.zip", "--", sys.executable, "-c", code
    return run(folder, *words, **environment)


def rows(history, channel):
    return history.read(channel)[:, 0]


def model_of(history):
    return history.store.origin.models.nominal


def assert_rows_are_the_scripts(history, own, obs="obs"):
    for part in ("qpos", "qvel", "time"):
        assert_array_equal(rows(history, part), own[part])
    assert_array_equal(rows(history, obs)[:, :9], own["obs"])
    assert_array_equal(rows(history, "action"), [np.zeros(3), *own["output"][:-1]])
    stepped = own["steps"] > 0
    last = own["steps"][stepped] - 1
    assert_array_equal(rows(history, "ctrl")[stepped], own["ctrl"][last])
    assert_array_equal(rows(history, "qvel_before")[stepped], own["qvel_before"][last])
    substeps = own["ctrl"][last[:, None] + np.arange(-3, 1)]
    assert_array_equal(rows(history, "ctrl_substeps")[stepped], substeps)
    assert not rows(history, "ctrl")[~stepped].any() and not rows(history, "health").any()
    assert history.dt == 0.02


@pytest.mark.parametrize(
    "style",
    [
        "call_first warm_zeros warm_noise",
        "call_first ghost",
        "step_first warm_zeros",
        "step_first warm_noise",
        "step_first warm_real",
        "step_first warm_often",
        "primed",
        "thread",
        "split",
        "callback warm_noise",
        "native",
    ],
)
def test_each_loop_gives_a_row_for_each_call_that_acts(tmp_path, style):
    done, history, own = record(tmp_path, f"onnx {style}")
    assert done.returncode == 0
    assert_rows_are_the_scripts(history, own, "obs/x")
    assert {each for each in history.channels if each.startswith("obs")} == {"obs/x", "obs/goal"}
    assert_array_equal(rows(history, "episode_step"), range(12))
    assert history.store.origin.tags["policy"] == str(tmp_path / "policy.onnx")
    assert_array_equal(model_of(history).dof_damping, [0.1, 0.3, 0.1])
    assert "batchstudio explain rows.zip --against RUN" in done.stderr
    assert not (tmp_path / "batchstudio-runs").exists()


@pytest.mark.parametrize(
    ("network", "size", "file"),
    [
        ("jit.forward", 9, "policy.pt"),
        ("forward", 9, "weights.pt"),
        ("normaliser", 9, "weights.pt"),
        ("compiled", 9, "weights.pt"),
        ("layers", 9, "weights.pt"),
        ("lstm", 9, None),
        ("encoder", 12, None),
    ],
)
def test_the_policy_is_found_among_the_modules_of_a_light_install(tmp_path, network, size, file):
    _, history, own = record(tmp_path, f"{network} call_first")
    assert_rows_are_the_scripts(history, own)
    assert rows(history, "obs").shape == (12, size)
    assert history.store.origin.tags.get("policy") == (file and str(tmp_path / file))


@pytest.mark.parametrize("style", ["onnx callback", "jit split"])
def test_recording_changes_no_result(tmp_path, style):
    _, history, recorded = record(tmp_path, style)
    assert_array_equal(rows(history, "qpos"), recorded["qpos"])
    python = sys.executable if style.startswith("onnx") else WITH_TORCH
    (tmp_path / "own.npz").unlink()
    start(tmp_path, python, SCRIPT, *style.split())
    with np.load(tmp_path / "own.npz") as plain:
        assert {n: v.tobytes() for n, v in plain.items()} == {
            n: v.tobytes() for n, v in recorded.items()
        }


@pytest.mark.parametrize(
    "style",
    [
        "call_first reset",
        "step_first teleport",
        "call_first new_data",
        "step_first new_data",
        "callback push",
    ],
)
def test_a_reset_begins_an_episode_and_a_push_does_not(tmp_path, style):
    _, history, own = record(tmp_path, f"onnx {style}")
    steps = range(12) if "push" in style else [*range(7), *range(5)]
    assert_array_equal(rows(history, "episode_step"), steps)
    assert_array_equal(np.flatnonzero(rows(history, "state_was_set")), [0, 7])
    assert_array_equal(rows(history, "qpos"), own["qpos"])
    assert_array_equal(rows(history, "obs/x"), own["obs"])
    assert history.dt == 0.02 and not rows(history, "health").any()


@pytest.mark.parametrize(
    ("ending", "status"),
    [("raise", 1), ("_exit", 3), ("segfault", -11), ("interrupt", -2)],
)
def test_the_rows_and_the_status_outlive_the_script(tmp_path, ending, status):
    done, history, own = record(tmp_path, f"onnx step_first {ending}", "rows.zarr")
    assert done.returncode == status and (tmp_path / "rows.zarr").is_dir()
    assert_rows_are_the_scripts(history, own, "obs/x")


def test_sigterm_ends_a_script_in_mujocos_viewer_and_keeps_its_rows(tmp_path):
    code = f"""{PENDULUM}{SESSION}
import itertools, mujoco.viewer
ticks = itertools.count(1)
def control(model, data):
    if (tick := next(ticks)) % 5 == 0:
        data.ctrl = act(*data.qpos, *data.qvel)
    if tick == 200:
        print("far enough", flush=True)
mujoco.set_mjcb_control(control)
mujoco.viewer.launch(model, data)
"""
    words = "run", "--record", tmp_path / "rows.zip", "--", sys.executable, "-c", code
    with virtual_display() as display, Command(tmp_path, *words, DISPLAY=display) as command:
        command.wait_for("far enough\n")
        assert command.interrupt(signal.SIGTERM) == -signal.SIGTERM
    history = bs.open(tmp_path / "rows.zip")
    qpos, qvel, ctrl = (rows(history, each) for each in ("qpos", "qvel", "ctrl"))
    assert len(qpos) >= 30 and history.dt == 0.01
    assert_array_equal(rows(history, "obs"), np.float32(np.hstack([qpos, qvel])))
    assert_array_equal(rows(history, "action")[1:], ctrl[1:])
    data = mujoco.MjData(model_of(history))
    data.qpos, data.qvel, data.ctrl = qpos[20], qvel[20], ctrl[21]
    mujoco.mj_step(model_of(history), data, 5)
    assert_array_equal(data.qpos, qpos[21])


def test_a_policy_that_runs_beside_the_physics_gets_whole_states(tmp_path):
    code = f"""{PENDULUM}{SESSION}
import threading, time
def decide():
    for _ in range(60):
        act(*data.qpos, *data.qvel)
        seen = data.time
        while data.time < seen + 0.005:
            time.sleep(0)
thread = threading.Thread(target=decide)
thread.start()
states = []
while thread.is_alive():
    states.append([data.time, *data.qpos, *data.qvel])
    mujoco.mj_step(model, data)
np.save("states.npy", states)
"""
    assert record_code(tmp_path, code).returncode == 0
    history = bs.open(tmp_path / "rows.zip")
    found = np.column_stack([rows(history, each) for each in ("time", "qpos", "qvel")])
    assert len(found) == 60
    assert set(map(tuple, found)) <= set(map(tuple, np.load(tmp_path / "states.npy")))


def test_mujocos_own_reset_is_a_fault_and_no_new_episode(tmp_path):
    loop = """
for call in range(12):
    data.ctrl = act(*data.qpos, *data.qvel)
    data.qfrc_applied = 1e30 * (call == 5)
    mujoco.mj_step(model, data, 5)
"""
    record_code(tmp_path, PENDULUM + SESSION + loop)
    history = bs.open(tmp_path / "rows.zip")
    assert_array_equal(np.flatnonzero(rows(history, "health")), [6])
    assert_array_equal(rows(history, "episode_step"), range(12))
    assert "policy" not in history.store.origin.tags


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("pass", "The command took no step"),
        (PENDULUM + "mujoco.mj_step(model, data)", "stepped MuJoCo, but called no policy"),
        (SESSION + "act(1, 2)", "called a network, but took no step"),
    ],
    ids=["neither", "no policy", "no step"],
)
def test_one_message_says_why_there_is_no_row(tmp_path, code, cause):
    done = record_code(tmp_path, code + "\nraise SystemExit(4)", "--json")
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("batchstudio:")]
    assert done.returncode == 4 and cause in message and not list(tmp_path.iterdir())
    problems = [message.removeprefix("batchstudio: ")]
    assert json.loads(done.stdout) == {"status": 4, "path": None, "rows": 0, "problems": problems}


def test_the_oldest_mujoco_is_followed(tmp_path):
    # That environment has no library for networks, so this one stands in for onnxruntime.
    (tmp_path / "onnxruntime.py").write_text(
        "class OrtValue: pass\n"
        "class InferenceSession:\n"
        "    def __init__(self, path): pass\n"
        "    def run(self, names, feed): return [feed['x'][:1] + 1]\n"
    )
    loop = """
import onnxruntime
session = onnxruntime.InferenceSession("p.onnx")
for _ in range(12):
    data.ctrl = session.run(["y"], {"x": np.append(data.qpos, data.qvel)})[0]
    mujoco.mj_step(model, data, 5)
"""
    run(tmp_path, "--record", "rows.zip", "--", OLDEST, "-c", PENDULUM + loop)
    history = bs.open(tmp_path / "rows.zip")
    assert_array_equal(rows(history, "ctrl")[1:], rows(history, "qpos")[:-1] + 1)


def test_a_file_is_replaced_only_with_force_and_only_by_rows(tmp_path):
    (path := tmp_path / "rows.zip").write_text("precious")
    done = record_code(tmp_path, "print('started')")
    assert done.returncode == 2 and "--force" in done.stderr and not done.stdout
    assert (
        record_code(tmp_path, "pass", "--force").returncode == 0 and path.read_text() == "precious"
    )
    code = PENDULUM + SESSION + "act(1, 2); mujoco.mj_step(model, data)"
    assert json.loads(record_code(tmp_path, code, "--force", "--json").stdout)["rows"] == 1
    assert_array_equal(rows(bs.open(path), "obs"), [[1, 2]])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--record a.zip --history 0", "--history is for training"),
        ("--record a.csv", ".zarr or .zip"),
        ("--force", "--force replaces the file of --record"),
    ],
)
def test_options_that_do_not_fit_are_refused_before_the_script_starts(tmp_path, options, cause):
    done = run(tmp_path, *options.split(), "--", "echo", "started")
    assert done.returncode == 2 and cause in done.stderr and not done.stdout


def test_without_record_no_library_is_patched(tmp_path):
    code = "import mujoco, sys; print(type(mujoco.mj_step).__name__, 'batchstudio' in sys.modules)"
    done = run(tmp_path, "--no-log", "--", sys.executable, "-c", code)
    assert done.stdout == "builtin_function_or_method False\n" and "give --record" in done.stderr


def test_a_journal_that_is_cut_short_has_its_whole_entries(tmp_path):
    for number in range(2):
        facts = {
            "number": number,
            "network": "n",
            "label": "n",
            "file": None,
            "site": 0,
            "clock": 0,
        }
        journal.append(str(tmp_path), journal.CALL, facts, inputs={"x": np.ones(4)}, outputs={})
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for size in range(len(whole) // 2, len(whole)):
        path.write_bytes(whole[:size])
        (call,) = journal.ScriptJournal(path).calls
        assert_array_equal(call.inputs["x"], np.ones(4))


def test_a_motors_network_and_a_brief_policy_are_left_out_and_named(tmp_path):
    loop = """
onnx.save(graph, "stand.onnx"), onnx.save(graph, "walk.onnx"), onnx.save(graph, "motor.onnx")
stand, walk, motor = (onnxruntime.InferenceSession(f"{n}.onnx") for n in ("stand", "walk", "motor"))
for call in range(16):
    obs = np.float32([*data.qpos, *data.qvel])
    target = (stand if call < 4 else walk).run(None, {"x": obs})[0]
    for _ in range(5):
        data.ctrl = motor.run(None, {"x": np.float32([*(target - data.qpos), 1])})[0]
        mujoco.mj_step(model, data)
"""
    done = record_code(tmp_path, PENDULUM + SESSION + loop)
    assert "recorded 12 calls of walk.onnx, at 100 Hz" in done.stderr
    assert "the calls of motor.onnx and stand.onnx were left out" in done.stderr


def test_a_robot_that_is_held_in_place_stays_in_one_episode(tmp_path):
    loop = """
for _ in range(12):
    data.qpos = 0.5
    data.ctrl = act(*data.qpos, *data.qvel)
    mujoco.mj_step(model, data, 5)
"""
    record_code(tmp_path, PENDULUM + SESSION + loop)
    assert_array_equal(rows(bs.open(tmp_path / "rows.zip"), "episode_step"), range(12))


def test_a_journal_that_cannot_be_written_does_not_stop_the_script(tmp_path):
    loop = """
import resource
for call in range(12):
    if call == 5:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    data.ctrl = act(*data.qpos, *data.qvel)
    mujoco.mj_step(model, data, 5)
print(round(data.time, 6))
"""
    done = record_code(tmp_path, PENDULUM + SESSION + loop)
    assert (done.returncode, done.stdout) == (0, "0.12\n")
    assert "recorded 5 calls" in done.stderr and "may end before the script" in done.stderr

"""Newton's solver under `watch` and `batchstudio run`, with only the probe installed beside it."""

import json
import subprocess

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.model import anatomy
from tests.support.running import ROOT

pytestmark = pytest.mark.slow

BIN = ROOT / ".venv" / "probe-newton" / "bin"
LOOPS = [BIN / "python", ROOT / "tests" / "support" / "newton_loops.py"]
LEGS = ["front_left", "front_right", "rear_left", "rear_right"]
# The seconds from one row to the next, in each of the loops.
DT = {"eager": 0.004, "captured_before": 0.02, "settled_first": 0.012} | dict.fromkeys(
    ["captured_after", "annotated", "fixed", "alone", "heights", "mesh"], 0.016
)


class Cases:
    """What the loops have saved, on a device of Warp's."""

    def __init__(self, folder, device):
        subprocess.run([*LOOPS, "cases", device], cwd=folder, check=True)
        self.folder, self.found = folder, json.loads((folder / "found.json").read_text())

    def __getitem__(self, name):
        """Returns a loop's rows, and Newton's own values."""
        return bs.open(self.folder / f"{name}.zip"), np.load(self.folder / f"{name}.npz")

    def assert_rows_are_newtons(self, name):
        history, own = self[name]
        assert history.dt == pytest.approx(DT[name])
        np.testing.assert_allclose(history.read("xpos")[:, :, 1:], own["xpos"], atol=1e-6)
        np.testing.assert_array_equal(history.read("qpos")[..., -4:], own["joint_q"][..., -4:])


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("newton"), "cpu")


def problems(history):
    return [each.text for each in history.explain() if each.severity != "note"]


def were_set(history):
    return np.argwhere(history.read("state_was_set")).tolist()


@pytest.mark.parametrize("name", DT)
def test_the_rows_are_newtons_own_states_and_c_mujoco_repeats_them(cases, name):
    cases.assert_rows_are_newtons(name)
    history, own = cases[name]
    # On a terrain, Newton has found the contacts.
    limit = 1e-2 if name in ("heights", "mesh") else 1e-5
    for env in range(own["xpos"].shape[1]):
        check = bs.cross_check(history, env, history.steps[0])
        assert check.parted is None and np.nanmax(check.step_gap) < limit
    assert not problems(history)


@pytest.mark.gpu
@pytest.mark.warp
def test_cuda_graphs_give_newtons_own_states(tmp_path):
    cases = Cases(tmp_path, "cuda")
    for name in DT:
        cases.assert_rows_are_newtons(name)
    assert were_set(cases["annotated"][0]) == [[13, 1]]


def test_targets_forces_and_a_moved_body_are_in_the_rows(cases):
    history, own = cases["eager"]
    np.testing.assert_array_equal(history.read("ctrl"), own["targets"])
    on_joints, on_bodies = history.read("qfrc_applied"), history.read("xfrc_applied")
    assert np.argwhere(on_joints).tolist() == [[step, 0, 7] for step in range(20, 60)]
    assert np.argwhere(on_bodies).tolist() == [[20, 2, 1, 0]]
    assert (on_joints.max(), on_bodies.max()) == (0.5, 3)
    assert were_set(history) == [[40, 1]]


def test_each_env_has_its_own_model_from_the_step_after_notify(cases):
    history, _ = cases["eager"]
    before, after = ([history.frame(env, step).model for env in range(3)] for step in (49, 50))
    light = before[0].body("torso").mass[0]
    assert [model.body("torso").mass[0] for model in before] == [light] * 3
    assert [model.body("torso").mass[0] for model in after] == [light, light, 9]
    assert [model.opt.gravity[2] for model in after] == pytest.approx([-9.81, -5, -9.81])
    assert after[1].geom("rear_left_leg").friction[0] == pytest.approx(0.4)
    assert before[1].geom("rear_left_leg").friction[0] == 1


def test_steps_in_python_make_rows_as_long_as_the_graphs_and_uneven_ones_are_left_out(cases):
    history, _ = cases["captured_after"]
    assert were_set(history) == [[40, 1], [46, 0], [46, 1], [46, 2]]
    by_substep = history.read("ctrl_substeps")
    assert np.flatnonzero(np.ptp(by_substep, axis=2).any(axis=(1, 2))).tolist() == [40]
    [(case, text)] = cases.found["warnings"]
    assert case == "captured_after" and "left out one of 5 x 0.004 s" in text


def test_a_graph_from_before_watch_does_not_claim_that_nothing_set_the_state(cases):
    history, _ = cases["captured_before"]
    assert "state_was_set" not in history.channels
    assert [bs.cross_check(history, env, 0).restarts for env in range(3)] == [(), (20,), ()]


def test_the_ring_begins_again_for_longer_rows_and_the_log_goes_on(cases):
    history, _ = cases["settled_first"]
    assert history.steps == range(40, 80)
    assert history.frame(0, 40).model.opt.timestep == pytest.approx(0.004)
    clips = [bs.open(path) for path in sorted(cases.folder.glob("settled/clips/*.zip"))]
    assert {(clip.steps[0] >= 40, round(clip.dt, 6)) for clip in clips} == {
        (False, 0.002),
        (True, 0.012),
    }


def test_record_ends_each_row_and_adds_the_users_channels(cases):
    history, own = cases["annotated"]
    for name in ("reward", "done"):
        np.testing.assert_array_equal(history.read(name), own[name])
    np.testing.assert_array_equal(history.read("obs/actor"), own["xpos"][:, :, 0])
    assert were_set(history) == [[13, 1]]
    assert history.read("episode_step")[13].tolist() == [14, 1, 14]
    starts = history.read("reset_qpos")[[0, -1], :, :3]
    np.testing.assert_allclose(starts, [own["start"][:, :3]] * 2, atol=1e-6)


def test_the_model_has_short_names_and_shows_a_visual_mesh_in_place_of_its_collider(cases):
    frame = cases["eager"][0].frame(1, 0)
    model, data = frame.model, frame.data
    assert [model.joint(index).name for index in range(5)] == ["root", *LEGS]
    assert [model.actuator(index).name for index in range(4)] == LEGS
    hidden = np.flatnonzero(~anatomy.shown(model))
    assert [model.geom(geom).name for geom in hidden] == ["torso"]
    shell, torso = model.geom("torso_visual"), data.body("torso")
    assert shell.contype == shell.conaffinity == 0
    assert shell.rgba == pytest.approx([0.9, 0.1, 0.1, 1])
    placed = data.geom(shell.id)
    vertices = model.mesh_vert @ placed.xmat.reshape(3, 3).T + placed.xpos
    in_torso = (vertices - torso.xpos) @ torso.xmat.reshape(3, 3)
    np.testing.assert_allclose(in_torso[[0, 3]], [(0.4, 0, 0), (-0.2, 0, 0.2)], atol=1e-6)


@pytest.mark.parametrize("name", ["heights", "mesh"])
def test_on_a_hollow_terrain_the_contacts_are_as_deep_as_newtons(cases, name):
    history, own = cases[name]
    frame = history.frame(0, history.steps[-1])
    mujoco.mj_forward(frame.model, frame.data)
    assert own["distances"].min() < 0
    assert frame.data.contact.dist.min() == pytest.approx(own["distances"].min(), abs=5e-4)


def test_watching_changes_no_bit_and_leaves_nothing_behind(cases):
    plain, watched = cases.found["states"]
    assert plain == watched
    assert cases.found["is_freed"] and cases.found["is_unhooked"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("c_mujoco", "use_mujoco_cpu=True cannot be recorded"),
        ("capturing", "A graph is being captured"),
        ("rows_of_a_capture", "no history yet"),
        ("other_data", "probe.record(solver"),
        ("unbatched", "reward is not batched"),
    ],
)
def test_a_mistake_is_named(cases, mistake, words):
    assert words in cases.found[mistake]


def run_command(program):
    options = ["--name", "table", "--log", "run", "--log-every", "64"]
    return [BIN / "batchstudio", "run", *options, "--", *LOOPS, program, "cpu"]


def test_run_records_an_unchanged_loop_for_a_viewer_and_in_its_log(tmp_path):
    (tmp_path / "wait").touch()
    with subprocess.Popen(
        run_command("unchanged"),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            assert "stepped\n" in process.stdout
            history = bs.open("table", timeout=60).snapshot()
        finally:
            (tmp_path / "wait").unlink()
            summary = process.stdout.read()
    assert process.returncode == 0 and "No fault or warning in " in summary
    own = np.load(tmp_path / "own.npz")["xpos"]
    np.testing.assert_allclose(history.read("xpos")[:, :, 1:], own, atol=1e-6)
    assert history.dt == pytest.approx(0.016) and not history.read("state_was_set").any()


def test_run_leaves_the_solver_and_the_log_to_a_scripts_own_probe(tmp_path):
    command = run_command("with_own_probe")
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ended.stderr.count(" listens ") == 1
    [clip] = tmp_path.glob("*/clips/*.zip")
    assert clip.parts[-3] == "run" and bs.open(clip).read("reward").all()


def test_run_warns_of_a_nan_in_a_graph(tmp_path):
    ended = subprocess.run(run_command("diverging"), cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0 and "No fault" not in ended.stderr
    [fault] = [each for each in bs.Run(tmp_path / "run").explain() if each.severity == "fault"]
    assert (fault.env, fault.step) == (2, 45)

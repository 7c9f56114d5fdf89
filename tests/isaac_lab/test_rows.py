"""The rows of Isaac Lab's stock tasks, against Isaac Lab's own tensors."""

import functools
import pathlib
import subprocess

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.meaning import actions

GO2, ROUGH = "Isaac-Velocity-Flat-UnitreeGo2", "Isaac-Velocity-Rough-UnitreeGo2"
ARM, HUMANOID, CARTPOLE = "Isaac-Reach-UR10", "Isaac-Humanoid", "Isaac-Cartpole-Direct"
TASKS = [GO2, ROUGH, ARM, HUMANOID, CARTPOLE, "Isaac-Ant-Direct"]


@pytest.fixture(scope="module")
def watched(in_isaac_lab, tmp_path_factory):
    @functools.cache
    def of(task, *options):
        folder, program = (
            tmp_path_factory.mktemp(task),
            pathlib.Path(__file__).with_name("watched.py"),
        )
        command = ["python", "-P", program, task, folder, *options]
        done = subprocess.run(command, capture_output=True, **in_isaac_lab)
        assert done.returncode == 0 and "batchstudio cannot" not in done.stderr, done.stderr
        return bs.open(folder / "rows.zarr"), dict(np.load(folder / "own.npz"))

    return of


@pytest.mark.parametrize("task", TASKS)
def test_the_rows_are_isaac_labs_own_tensors_from_before_the_reset(watched, task):
    history, own = watched(task)
    assert (history.steps, history.store.origin.task) == (range(80), task)
    assert own["done"].any() and not history.read("health").any()
    channels = [name for name in own if name in history.channels]
    assert {"action", "obs/policy", "reward", "done"} <= set(channels)
    assert ("terrain_level" in channels) == (task == ROUGH)
    assert not [name for name in own if "/" in name and name not in channels]
    assert "Direct" in task or sum(name.startswith("metrics/reward/") for name in channels) > 4
    for name in channels:
        np.testing.assert_array_equal(history.read(name), own[name], name)
    going_on = ~own["done"]
    np.testing.assert_array_equal(
        history.read("episode_step")[going_on], own["episode_length"][going_on]
    )
    model = history.frame(0).model
    joints = [model.joint(name) for name in own["joints"]]
    positions = history.read("qpos")[..., [joint.qposadr[0] for joint in joints]]
    np.testing.assert_allclose(positions, own["joint_pos"], atol=1e-6)
    velocities = history.read("qvel")[..., [joint.dofadr[0] for joint in joints]]
    np.testing.assert_allclose(velocities, own["joint_vel"], atol=1e-5)
    places = history.read("xpos")[:, :, [model.body(name).id for name in own["bodies"]]]
    np.testing.assert_allclose(places, own["body_pos"], atol=2e-5)


@pytest.mark.parametrize("task", [ARM, HUMANOID, CARTPOLE])
def test_the_cross_check_agrees_with_the_rows(watched, task):
    history, _ = watched(task)
    for env in history.env_ids:
        check = bs.cross_check(history, env, 11)
        assert len(check.steps) > 5 and not check.restarts and check.step_gap.max() < 1e-5
        assert check.verdict.startswith("C MuJoCo does the same.")


def test_an_explicit_actuator_is_a_motor_with_its_torque_in_every_physics_step(watched):
    history, own = watched(GO2)
    model = history.frame(0).model
    motors = [model.actuator(name).id for name in own["joints"]]
    np.testing.assert_allclose(history.read("ctrl")[..., motors], own["effort"], atol=1e-5)
    assert not history.read("qfrc_applied").any()
    assert (history.dt, model.opt.timestep) == pytest.approx((0.02, 0.0025))
    assert model.actuator("FL_calf_joint").forcerange == pytest.approx([-45.43, 45.43])
    # In the air, where Newton's contacts play no part, C MuJoCo takes the same steps.
    check = bs.cross_check(history, 0, 10, count=3)
    assert check.step_gap.max() < 1e-5
    law = actions.of(history)[0]
    assert (law.kp, law.kd, law.scale) == pytest.approx((25, 0.5, 0.25), rel=0.02)


def test_the_cross_check_says_whose_contacts_the_rows_have(watched):
    assert "Newton has found the contacts" in watched(GO2)[1]["verdict"].item()
    other = watched(HUMANOID)[1]["verdict"].item()
    assert other.startswith("They part") and "Newton" not in other


def test_each_row_has_the_mass_that_was_drawn_for_its_episode(watched):
    history, own = watched(GO2)
    base = list(own["bodies"]).index("base")
    masses = [
        [history.frame(env, step).model.body("base").mass[0] for env in history.env_ids]
        for step in history.steps
    ]
    assert len(np.unique(masses)) > 2 * len(history.env_ids)
    np.testing.assert_allclose(masses, own["body_mass"][..., base], rtol=1e-6)


def test_a_push_is_marked_and_rounding_is_not(watched):
    pushed, still = (watched(task)[0] for task in (GO2, HUMANOID))
    for history, is_pushed in (pushed, True), (still, False):
        was_set, begins = history.read("state_was_set"), history.read("episode_step") == 1
        assert was_set[1:][begins[1:]].all()
        assert 0 < was_set[~begins].mean() < 0.1 if is_pushed else not was_set[~begins].any()


def test_observations_and_actions_have_the_tasks_names(watched):
    history, own = watched(GO2)
    names = history.store.origin.given_names
    assert list(names("action", (12,))) == list(own["joints"])
    # The history is ordered by time, so the newest command is the second half of its term.
    obs, newest = list(names("obs/policy", (96,))), [f"velocity_commands.{n}" for n in (3, 4, 5)]
    observed = history.read("obs/policy")[20:25, :, [obs.index(name) for name in newest]]
    np.testing.assert_array_equal(observed, history.read("command")[21:26])


def test_the_setup_has_the_config_and_the_step_of_a_curriculums_change(watched):
    history, own = watched(GO2)
    assert history.setup.settings["actions.joint_pos.scale"] == 0.25
    assert not history.setup.is_of_mjlab
    ((step, key, old, new),) = history.setup.changes
    assert (key, old, new) == ("rewards.action_rate_l2.weight", -0.005, -0.5)
    charged = np.abs(own["metrics/reward/action_rate_l2"]).mean(axis=1)
    assert charged[step] > 20 * charged[step - 1]


def test_a_robot_has_its_visual_meshes_and_their_colours(watched):
    model = watched(GO2)[0].frame(0).model
    shell = model.geom("base_visual")
    assert (shell.type, shell.contype, shell.conaffinity) == (mujoco.mjtGeom.mjGEOM_MESH, 0, 0)
    assert shell.rgba[0] > shell.rgba[1] > shell.rgba[2]


@pytest.mark.parametrize("task", [GO2, CARTPOLE])
def test_the_rows_are_the_same_where_a_graph_replays_the_physics(watched, task):
    (eager, _), (replayed, _) = watched(task), watched(task, "graph")
    for name in eager.channels:
        np.testing.assert_array_equal(replayed.read(name), eager.read(name), name)

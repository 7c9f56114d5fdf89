"""Model files, the user's factories and policies, and how the built-in tasks behave."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.base.recipe import BUILT_IN_TASKS, Recipe
from batchstudio.history.model import model_files
from batchstudio.rl.tasks import task_loader
from tests.support.tasks import SLIDER

MOTOR = SLIDER.replace("<joint", '<joint name="j"').replace(
    "</mujoco>",
    """<actuator><motor joint="j" ctrlrange="2 5"/></actuator>
    <keyframe><key name="far" qpos="7" qvel="1"/></keyframe></mujoco>""",
)
TETRAHEDRON = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"


@pytest.mark.slow
def test_a_model_with_no_actuators_falls_from_a_path_with_spaces_and_accents(tmp_path):
    path = tmp_path / "mes modèles" / "bille légère.xml"
    path.parent.mkdir()
    path.write_text(
        "<mujoco><worldbody><body><freejoint/><geom size='1'/></body></worldbody></mujoco>"
    )
    with pytest.warns(UserWarning, match="policy has no effect, because the model has no actu"):
        sim = bs.Simulation(str(path), num_envs=2, policy="random")
    sim.step(100)
    assert sim.history.frame(1).data.qvel[2] == pytest.approx(-9.81 * 0.2, rel=1e-4)
    assert "reward" not in sim.history.channels


@pytest.mark.slow
def test_a_bare_model_starts_at_its_keyframe_and_acts_within_ctrlrange():
    model = mujoco.MjModel.from_xml_string(MOTOR)
    sim = bs.Simulation(model, num_envs=400, policy="random", keyframe="far", reset_noise=0.5)
    sim.step(2)
    first_speeds, ctrl = sim.history.read("qvel", steps=0), sim.history.read("ctrl", steps=[1, 2])
    assert (sim.history.read("qpos", steps=0) == 7).all()
    assert (first_speeds.mean(), first_speeds.std()) == pytest.approx((1, 0.5), abs=0.08)
    assert 2 <= ctrl.min() < 2.1 and 4.9 < ctrl.max() <= 5
    assert len(np.unique(ctrl)) > 790


def test_a_task_and_a_policy_come_from_the_users_file(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "from tests.support.tasks import Counter\n"
        "def make(backend):\n    return Counter(limit=len(backend))\n"
        "def act(obs, rng):\n    return 10 * obs\n"
    )
    monkeypatch.chdir(tmp_path)
    sim = bs.Simulation("own.py:make", policy="own:act", num_envs=1)
    sim.step(4)
    assert sim.history.read("action").ravel().tolist() == [0, 0, 10, 20, 0]


@pytest.mark.parametrize("suffix", [".xml", ".mjb", ".mjz", ".urdf"])
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_every_kind_of_model_file_loads(tmp_path, suffix, case):
    (tmp_path / "shape.obj").write_text(TETRAHEDRON)
    (tmp_path / "m.xml").write_text(
        '<mujoco><asset><mesh file="shape.obj"/></asset><worldbody>'
        '<body><joint/><geom type="mesh" mesh="shape"/></body></worldbody></mujoco>'
    )
    (tmp_path / "m.urdf").write_text(
        '<robot name="m"><link name="a"/><link name="b"><collision><geometry>'
        '<mesh filename="shape.obj"/></geometry></collision></link><joint name="j" '
        'type="continuous"><parent link="a"/><child link="b"/></joint></robot>'
    )
    spec = mujoco.MjSpec.from_file(str(tmp_path / "m.xml"))
    mujoco.mj_saveModel(spec.compile(), str(tmp_path / "m.mjb"))
    spec.encode(str(tmp_path / "m.mjz"))
    if suffix in (".mjb", ".mjz"):
        (tmp_path / "shape.obj").unlink()
    model = model_files.load((tmp_path / f"m{suffix}").rename(tmp_path / f"n{case(suffix)}"))
    assert (model.nv, model.nmeshvert) == (1, 4)


def test_a_built_in_name_is_not_hidden_by_a_file(tmp_path, monkeypatch):
    (tmp_path / "cartpole").write_text("")
    monkeypatch.chdir(tmp_path)
    assert task_loader.resolve(Recipe("cartpole"))[1].mj_model.nv == 2


def test_most_cartpoles_stay_up(cartpole):
    cartpole.step(100)
    assert np.median(cartpole.history.read("metrics/lean", steps=100)) < 0.15


@pytest.mark.slow
def test_most_quadrupeds_follow_their_commands_and_a_few_fall(quadruped):
    quadruped.step(500)
    history = quadruped.history
    assert 1 <= len({episode.env for episode in history.episodes()}) <= 8

    qpos, qvel, command = (history.read(name) for name in ("qpos", "qvel", "command"))
    w, x, y, z = np.moveaxis(qpos[..., 3:7], -1, 0)
    yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    forward = np.cos(yaw) * qvel[..., 0] + np.sin(yaw) * qvel[..., 1]
    assert np.median(np.abs(forward - command[..., 0])) < 0.12
    assert np.median(np.abs(qvel[..., 5] - command[..., 2])) < 0.2
    assert np.ptp(command[..., 0]) > 0.8


def test_a_recording_can_name_every_built_in_task_and_no_other():
    assert tuple(task_loader.BUILT_IN) == BUILT_IN_TASKS

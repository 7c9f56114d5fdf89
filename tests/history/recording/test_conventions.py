"""The axes, the step's length and the order of quaternions, as read from simulated motion."""

import functools

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli

STOOL_XML = """<mujoco><option timestep=".005"/><worldbody><geom type="plane" size="0 0 1"/>
<body pos="0 0 .32"><freejoint/><geom type="box" size=".25 .12 .04"/>
<geom type="capsule" size=".02" fromto=".2 .1 0 .2 .1 -.3"/>
<geom type="capsule" size=".02" fromto=".2 -.1 0 .2 -.1 -.3"/>
<geom type="capsule" size=".02" fromto="-.2 .1 0 -.2 .1 -.3"/>
<geom type="capsule" size=".02" fromto="-.2 -.1 0 -.2 -.1 -.3"/>
<body pos="0 0 .1"><joint name="arm" damping=".02"/><geom size=".04" pos=".15 0 0"/></body>
</body><body mocap="true"/></worldbody></mujoco>"""
STOOL = mujoco.MjModel.from_xml_string(STOOL_XML)
PENDULUM = mujoco.MjModel.from_xml_string(
    """<mujoco><option timestep=".005"/><worldbody><body><joint axis="0 1 0"/>
    <geom size=".05" pos="0 0 -.5"/></body></worldbody></mujoco>"""
)
TO_XYZW = [0, 1, 2, 4, 5, 6, 3, 7]
DT = 0.02


def start(data, kind, env, random):
    mujoco.mj_resetData(STOOL, data)
    data.qvel[6] = 3
    if kind != "identical":
        data.qvel += random.normal(size=7) * (1e-3 if kind == "nearly identical" else 0.5)
    if kind == "on a grid":
        data.qpos[:2] = 2 * (env // 4), 2 * (env % 4)
    if kind == "any heading":
        mujoco.mju_euler2Quat(data.qpos[3:7], [0, 0, random.uniform(-np.pi, np.pi)], "xyz")
    if kind == "tumbling":
        data.qpos[2:7] = 0.6, *random.normal(size=4)
        data.qvel *= 8
    if kind in POSES:
        data.qpos[3:7] = POSES[kind]
    mujoco.mj_normalizeQuat(STOOL, data.qpos)


POSES = {"upside down": (0, 1, 0, 0), "turned round": (0, 0, 0, 1), "lying": (0, 0, 1, 1)}
KINDS = ["identical", "nearly identical", "noisy", "resets", "on a grid", "any heading", "tumbling"]


@functools.cache
def simulated(kind):
    """Returns `qpos` and `qvel` of 60 steps of 10 envs."""
    data, random = mujoco.MjData(STOOL), np.random.default_rng(0)
    qpos, qvel = np.zeros((60, 10, 8)), np.zeros((60, 10, 7))
    for env in range(10):
        for step in range(60):
            if step == 0 or (kind == "resets" and random.random() < 0.08):
                start(data, kind, env, random)
            qpos[step, env], qvel[step, env] = data.qpos, data.qvel
            mujoco.mj_step(STOOL, data, 4)
    return qpos, qvel


@pytest.mark.parametrize("shape", [(60, 10), (10, 10), (60, 2), (60, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_motion_shows_the_axes(kind, shape):
    qpos, qvel = (each[: shape[0], : shape[1]] for each in simulated(kind))
    for arrays in ({"qpos": qpos}, {"qpos": qpos, "qvel": qvel}):
        for given in (arrays, {name: each.swapaxes(0, 1) for name, each in arrays.items()}):
            np.testing.assert_array_equal(bs.from_arrays(STOOL, **given).read("qpos"), qpos)


def test_qvel_shows_the_axes_of_a_short_rollout():
    qpos, qvel = (each[3:6].swapaxes(0, 1) for each in simulated("tumbling"))
    assert bs.from_arrays(STOOL, qpos=qpos, qvel=qvel).num_envs == 10


def test_a_diverged_env_does_not_hide_the_axes():
    qpos = simulated("noisy")[0].copy()
    qpos[5:, 0], qpos[20:, 3] = np.nan, np.inf
    assert bs.from_arrays(STOOL, qpos=qpos.swapaxes(0, 1)).num_envs == 10


@pytest.mark.parametrize("envs", [2, 8, 200])
def test_where_nothing_moves_the_steps_come_first(envs):
    for poses in (np.zeros(envs), np.arange(envs), np.random.default_rng(0).normal(0, 0.1, envs)):
        qpos = np.broadcast_to(poses[:, None], (8, envs, 1))
        assert bs.from_arrays(PENDULUM, qpos=qpos).num_envs == envs


def swings(angles):
    """Returns 40 steps of small swings from some angles, as `[steps, envs, 1]`."""
    return np.cos(4.4 * DT * np.arange(40))[:, None, None] * angles[:, None]


def test_an_even_sweep_over_the_envs_is_no_motion():
    qpos = swings(np.linspace(0.1, 0.2, 64))
    for given in (qpos, qpos.swapaxes(0, 1)):
        assert bs.from_arrays(PENDULUM, qpos=given).num_envs == 64


@pytest.mark.parametrize(
    "starts", [[0, 0.001], [0, 0.2, 0.5], [0, 0.1, 0.2, 0.3], [0.2, 0, 0.3, 0.1]]
)
def test_a_steady_motion_is_no_sweep(starts):
    qpos = DT * np.arange(50)[:, None, None] + np.array(starts)[:, None]
    assert bs.from_arrays(PENDULUM, qpos=qpos).num_envs == len(starts)


CARTPOLE = mujoco.MjModel.from_xml_string(
    """<mujoco><option timestep=".02"/><worldbody><body><joint type="slide" axis="1 0 0"/>
    <geom size=".05"/><body><joint axis="0 1 0"/><geom size=".05" pos="0 0 .3"/></body></body>
    </worldbody></mujoco>"""
)
SWEEPS = {
    "even": lambda envs: np.linspace(0.1, 1, envs),
    "from rest": lambda envs: np.linspace(0, 1, envs),
    "logarithmic": lambda envs: np.geomspace(0.01, 2, envs),
    "sorted": lambda envs: np.sort(np.random.default_rng(0).uniform(0, 1, envs)),
    "periodic": lambda envs: 0.5 * np.sin(np.linspace(0.3, 6.3, envs)),
}


@pytest.mark.parametrize(("steps", "envs"), [(5, 64), (16, 64), (100, 64), (200, 16)])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_sweep_is_never_misread_and_opens_where_it_shows_that_the_steps_are_first(
    sweep, steps, envs
):
    qpos = np.zeros((steps, envs, 2))
    for env, angle in enumerate(SWEEPS[sweep](envs)):
        data = mujoco.MjData(CARTPOLE)
        data.qpos[1] = angle
        for step in range(steps):
            qpos[step, env] = data.qpos
            mujoco.mj_step(CARTPOLE, data)

    def envs_in(given):
        try:
            return bs.from_arrays(CARTPOLE, qpos=given).num_envs
        except bs.Error as error:
            assert "--axes" in str(error)
            return None

    is_clear = sweep in ("even", "from rest") or (steps >= 100 and sweep != "periodic")
    assert envs_in(qpos) in ([envs] if is_clear else [envs, None])
    assert envs_in(qpos.swapaxes(0, 1)) in (envs, None)


def test_poses_that_flow_along_both_axes_need_the_option(tmp_path):
    qpos = swings(0.2 + 0.1 * np.sin(np.linspace(0, 6, 64)))
    np.savez(tmp_path / "a.npz", qpos=qpos)
    with pytest.raises(bs.Error, match=r"40 steps of 64 envs, or 40 envs of 64 steps.*--axes"):
        bs.open(tmp_path / "a.npz", model=PENDULUM)
    assert bs.open(tmp_path / "a.npz", model=PENDULUM, axes="envs,steps").num_envs == 40
    assert bs.from_arrays(PENDULUM, qpos=qpos, time=DT * np.arange(40)).num_envs == 64


@pytest.mark.parametrize("kind", KINDS)
def test_qvel_gives_a_missing_dt_and_a_tag_says_what_is_not_known(kind):
    qpos, qvel = simulated(kind)
    given = {"estimated": {"qvel": qvel}, "assumed": {}, "": {"dt": 0.1}}
    for (word, more), dt in zip(given.items(), (DT, 0.005, 0.1), strict=True):
        history = bs.from_arrays(STOOL, qpos=qpos, **more)
        assert history.dt == pytest.approx(dt)
        shown = history._repr_html_()
        assert f"dt is {word}" in shown if word else "dt is" not in shown


@pytest.mark.parametrize("kind", [*KINDS, *POSES])
def test_quaternions_in_mujocos_order_are_never_refused(kind):
    qpos, qvel = simulated(kind)
    parts = np.s_[:], np.s_[:1], np.s_[::12], np.s_[:, 1:2], np.s_[:4, :2], np.s_[[-1] * 30, :1]
    for part in parts:
        for more in ({}, {"qvel": qvel[part]}):
            history = bs.from_arrays(STOOL, qpos=qpos[part], axes="steps,envs", dt=DT, **more)
            np.testing.assert_array_equal(history.read("qpos"), qpos[part])


@pytest.mark.parametrize(
    ("kind", "has_qvel", "sign"),
    [
        ("noisy", True, "they turn as qvel says"),
        ("tumbling", True, "they turn as qvel says"),
        ("any heading", False, "every env starts upright"),
        ("lying", False, "the bodies rest on what is under them"),
        ("turned round", False, "the bodies rest on what is under them"),
    ],
)
def test_quaternions_with_w_last_are_refused_until_their_order_is_given(kind, has_qvel, sign):
    qpos, qvel = simulated(kind)
    given = {"qpos": qpos[..., TO_XYZW], "qvel": qvel if has_qvel else None, "dt": DT}
    with pytest.raises(bs.Error, match=f"{sign}.*--quat-order xyzw"):
        bs.from_arrays(STOOL, **given)
    as_is = bs.from_arrays(STOOL, **given, quat_order="wxyz")
    np.testing.assert_array_equal(as_is.read("qpos"), given["qpos"])
    given["mocap_quat"] = np.broadcast_to([0.6, 0, 0, 0.8], (60, 10, 4))
    converted = bs.from_arrays(STOOL, **given, quat_order="xyzw")
    np.testing.assert_array_equal(converted.read("qpos"), qpos)
    assert converted.frame(0, 0).data.mocap_quat.tolist() == [[0.8, 0.6, 0, 0]]


@pytest.mark.parametrize("dt", [DT, None])
@pytest.mark.parametrize("speed", [0.2, -10, 60, 200, 310])
def test_a_pitch_shows_the_order_unless_it_is_so_fast_that_it_seems_to_go_backwards(speed, dt):
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><option gravity="0 0 0"/><worldbody><body><freejoint/><geom size="1"/></body>'
        "</worldbody></mujoco>"
    )
    data, qpos = mujoco.MjData(model), np.zeros((40, 7))
    data.qvel[4] = speed
    for pose in qpos:
        pose[:] = data.qpos
        mujoco.mj_step(model, data, 10)
    # Some tools change a quaternion's sign from one step to the next.
    qpos[::2, 3:] *= -1
    given = {"qvel": np.tile(data.qvel, (40, 1)), "dt": dt}
    np.testing.assert_array_equal(
        bs.from_arrays(model, qpos=qpos, **given).read("qpos")[:, 0], qpos
    )
    if speed <= (60 if dt else 10):
        with pytest.raises(bs.Error, match="they turn as qvel says"):
            bs.from_arrays(model, qpos=qpos[:, TO_XYZW[:7]], **given)


def test_the_range_of_a_ball_joint_shows_the_order():
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><body><joint type="ball" range="0 60"/><geom size="1"/></body>'
        "</worldbody></mujoco>"
    )
    assert bs.from_arrays(model, qpos=[[0.96, 0, 0, 0.28]]).num_envs == 1
    with pytest.raises(bs.Error, match="ball joints stay within their ranges"):
        bs.from_arrays(model, qpos=[[0, 0, 0.28, 0.96]])


def test_a_rollout_with_w_last_is_compared_with_a_recording(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    qpos = simulated("any heading")[0]
    (tmp_path / "stool.xml").write_text(STOOL_XML)
    bs.from_arrays(STOOL, qpos=qpos, dt=DT).save("b.zip")
    np.savez("a.npz", qpos=qpos[..., TO_XYZW], dt=DT)
    np.savez("says.npz", qpos=qpos[..., TO_XYZW], dt=DT, quat_order="xyzw")

    def output(*words, status=0):
        assert cli.main([*words, "--model", "stool.xml"]) == status
        return "".join(capsys.readouterr())

    same = output("compare", "b.zip", "b.zip")
    assert "--quat-order xyzw" in output("compare", "a.npz", "b.zip", status=2)
    assert output("compare", "a.npz", "b.zip", "--quat-order", "xyzw") == same
    assert output("compare", "says.npz", "b.zip") == same
    assert "Choose from: wxyz, xyzw" in output("info", "a.npz", "--quat-order", "zyx", status=2)
    assert "are for rollouts" in output("info", "b.zip", "--quat-order", "xyzw", status=2)

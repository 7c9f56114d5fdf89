"""The cross-check in C MuJoCo, and what it blames."""

import dataclasses

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.model import mujoco_log
from batchstudio.history.schema import state
from tests.support import scenes
from tests.support.tasks import bare_arm


def altered(change):
    model = bare_arm()
    history, _ = scenes.stepped(model, 60, every=2, ctrl=[0.5, 0.1])
    arrays = {name: history.read(name) for name in ("qpos", "qvel", "ctrl")}
    change(arrays)
    return bs.from_arrays(model, dt=history.dt, **arrays)


def test_the_cross_check_finds_where_the_rows_leave_c_mujoco():
    same = bs.cross_check(altered(lambda arrays: None), 0, 5)
    assert (same.steps, same.parted) == (range(5, 61), None)
    assert same.gap.max() < 1e-9 and "model's doing" in same.verdict

    def jump(arrays):
        arrays["qpos"][30:] += 0.1
        arrays["state_was_set"] = np.zeros((61, 1), bool)

    jumped = bs.cross_check(altered(jump), 0, 5)
    assert jumped.parted == 30 and "within one step" in jumped.verdict
    assert jumped.gap[25] == pytest.approx(0.1) == jumped.step_gap[25]

    lost = bs.cross_check(altered(lambda arrays: arrays["qvel"][40:].fill(np.nan)), 0, 5)
    assert lost.parted == 40 and "C MuJoCo does not" in lost.verdict
    with pytest.raises(bs.Error, match="earlier step"):
        bs.cross_check(altered(lambda arrays: None), 0, 60)


def test_the_cross_check_blames_a_model_that_diverges_in_double_precision_too():
    stiff = "<mujoco><worldbody><body><joint type='slide' stiffness='1e12' springref='1'/><geom size='.1'/></body></worldbody></mujoco>"
    sim = bs.Simulation(mujoco.MjModel.from_xml_string(stiff), num_envs=1)
    sim.step(20)
    assert "diverges too" in bs.cross_check(sim.history, 0, 0).verdict


def test_mjx_follows_c_mujoco_on_the_cartpole(cartpole):
    cartpole.step(40)
    found = bs.cross_check(cartpole.history, 3, 10)
    assert 0 < found.step_gap.max() < 1e-5 and found.parted is None


def test_a_bad_input_is_blamed_before_the_model():
    def plant(arrays):
        arrays["obs"] = np.zeros((61, 1, 4))
        arrays["obs"][39, 0, 2] = arrays["ctrl"][40:] = arrays["qpos"][40:] = np.nan

    verdict = bs.cross_check(altered(plant), 0, 5).verdict
    assert "obs[2] is NaN at step 39, and then ctrl[actuator0] is NaN at step 40" in verdict

    def push(arrays):
        arrays["qfrc_applied"] = np.zeros((61, 1, 2))
        arrays["qfrc_applied"][38, 0, 1], arrays["qpos"][40:] = 1e9, np.nan

    assert "qfrc_applied[b] is 1e+09 at step 38" in bs.cross_check(altered(push), 0, 5).verdict


def test_rows_that_lack_a_part_are_told_so():
    assert "Record qvel" in bs.cross_check(altered(lambda a: a.pop("qvel")), 0, 5).verdict
    assert "record ctrl" in bs.cross_check(altered(lambda a: a.pop("ctrl")), 0, 5).verdict


@pytest.mark.parametrize(
    ("timestep", "every", "dt", "expected"),
    [
        (0.005, 1, 0.005, "timestep of 0.005 s far better than the model's 0.01 s"),
        (0.005, 1, None, "timestep of 0.005 s far better than the model's 0.01 s"),
        (0.005, 2, 0.01, "timestep of 0.005 s far better"),
        (0.005, 4, 0.02, "timestep of 0.005 s far better"),
        (0.02, 1, 0.02, "timestep of 0.02 s far better"),
        (0.007, 1, 0.007, "timestep of 0.007 s far better"),
        (0.01, 4, 0.01, "dt=0.04"),
    ],
)
def test_another_timestep_is_named(timestep, every, dt, expected):
    made_with = bare_arm()
    made_with.opt.timestep = timestep
    history, _ = scenes.stepped(made_with, 250, every=every, ctrl=[2.0, 0.5])
    arrays = {name: history.read(name).astype(np.float32) for name in ("qpos", "qvel", "ctrl")}
    assert expected in bs.cross_check(bs.from_arrays(bare_arm(), dt=dt, **arrays), 0, 0).verdict


def test_chaos_is_not_blamed_on_the_timestep():
    model = bare_arm()
    model.opt.gravity[:] = 1e-3, 0, 30
    history, _ = scenes.stepped(model, 70, every=10, ctrl=[1e-3, 0])
    arrays = {name: history.read(name).astype(np.float32) for name in ("qpos", "qvel", "ctrl")}
    found = bs.cross_check(bs.from_arrays(model, dt=0.1, **arrays), 0, 10)
    assert "sensitive to small differences" in found.verdict


def test_another_timestep_is_named_though_the_body_is_mostly_at_rest():
    xml = """<mujoco><option timestep="{}"/><worldbody><geom type="plane" size="0 0 1"/>
    <body pos="0 0 .3"><freejoint/><geom type="box" size=".1 .1 .1"/></body></worldbody></mujoco>"""
    made_with, given = (mujoco.MjModel.from_xml_string(xml.format(dt)) for dt in (0.005, 0.01))
    history, _ = scenes.stepped(made_with, 250)
    arrays = {name: history.read(name).astype(np.float32) for name in ("qpos", "qvel")}
    assert "timestep of 0.005 s" in bs.cross_check(bs.from_arrays(given, **arrays), 0, 0).verdict


def test_a_model_that_differs_in_every_step_is_not_called_sensitive():
    made_with = bare_arm()
    made_with.actuator_gear *= 1.3
    history, _ = scenes.stepped(made_with, 100, every=2, ctrl=[2.0, 0.5])
    arrays = {name: history.read(name).astype(np.float32) for name in ("qpos", "qvel", "ctrl")}
    found = bs.cross_check(bs.from_arrays(bare_arm(), dt=0.02, **arrays), 0, 0)
    assert "made with this model" in found.verdict


SCENE = """<mujoco><option timestep="0.005" {option}/><worldbody>
  <geom type="plane" size="0 0 1"/>
  <body name="paddle" mocap="true" pos="-.25 1 .1"><geom type="box" size=".1 .3 .09"/></body>
  <body pos="0 1 .1"><freejoint/><geom type="box" size=".1 .1 .1"/></body>
  <body pos="0 0 1"><joint name="arm" axis="0 1 0" damping=".05"/>
    <geom type="capsule" fromto="0 0 0 .3 0 0" size=".03"/></body>
</worldbody><actuator><position joint="arm" kp="20" kv="1" {actuator}/></actuator></mujoco>"""
MOTION = ("qpos", "qvel", "ctrl")


def scene(option="", actuator=""):
    return mujoco.MjModel.from_xml_string(SCENE.format(option=option, actuator=actuator))


def rolled_out(model, meddle=lambda data, step, substep: None, count=40):
    """Returns every part of the state. `meddle` is called before each physics step, and after."""
    data, rows = mujoco.MjData(model), []
    for step in range(count + 1):
        ctrls = np.zeros((4, 1))
        for substep in range(4 if step else 0):
            data.ctrl = np.sin(step)
            meddle(data, step, substep)
            ctrls[substep] = data.ctrl
            mujoco.mj_step(model, data)
        meddle(data, step, "after")
        parts = {part: np.array(getattr(data, part)) for part in state.PARTS}
        rows.append(parts | {"ctrl_substeps": ctrls})
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def checked(model, arrays, names, step=0):
    history = bs.from_arrays(model, dt=0.02, **{name: arrays[name] for name in names})
    return bs.cross_check(history, 0, step)


def blames(verdict):
    return "look at the engine" in verdict.lower() or "timestep" in verdict


def moving_paddle(data, step, substep):
    if substep == 0:
        data.mocap_pos[0, 0] += 0.01


def wind(data, step, substep):
    data.xfrc_applied[2, 0] = 200 * (step > 10)


def torque(data, step, substep):
    data.qfrc_applied[6] = 1.0


def delayed(data, step, substep):
    if substep in (0, 1):
        data.ctrl = np.sin(step - 1)


def python_pd(data, step, substep):
    if substep != "after":
        data.ctrl = np.sin(step) + 0.5 * (np.sin(step) - data.qpos[7]) - 0.05 * data.qvel[6]


def tumbling(data, step, substep):
    if step == 0:
        data.qvel[:6] = 1, 0, 0, 0, 8, 3


@pytest.mark.parametrize(
    ("lacking", "settings", "meddle"),
    [
        ("act", {"actuator": 'timeconst="0.1"'}, wind),
        ("history", {"actuator": 'delay="0.03" nsample="10"'}, wind),
        ("qacc_warmstart", {"option": 'solver="PGS" iterations="2"'}, tumbling),
        ("mocap_pos", {}, moving_paddle),
        ("xfrc_applied", {}, wind),
        ("qfrc_applied", {}, torque),
        ("ctrl_substeps", {}, delayed),
        ("ctrl_substeps", {}, python_pd),
    ],
)
def test_what_a_true_rollout_lacks_is_named_and_with_it_the_two_agree(lacking, settings, meddle):
    model = scene(**settings)
    arrays = rolled_out(model, meddle)
    verdict = checked(model, arrays, MOTION, 5).verdict
    assert lacking in verdict and not blames(verdict)
    # A torque on a driven joint does what a change of its ctrl would.
    assert ("ctrl_substeps" in verdict) == (lacking in ("ctrl_substeps", "qfrc_applied"))
    assert ("qacc_warmstart" in verdict) == (lacking == "qacc_warmstart")
    whole = checked(model, arrays, arrays, 5)
    assert whole.gap.max() < 1e-9 and not whole.restarts


def test_rows_that_have_the_ctrl_of_the_next_step_are_told_so():
    arrays = rolled_out(scene())
    arrays["ctrl"] = np.roll(arrays["ctrl"], -1, axis=0)
    assert "ctrl of the step that follows" in checked(scene(), arrays, MOTION).verdict


def test_a_ctrl_substeps_of_another_shape_is_refused():
    arrays = rolled_out(scene(), count=3)
    arrays["ctrl_substeps"] = arrays["ctrl_substeps"][..., 0]
    with pytest.raises(bs.Error, match=r"one ctrl for each physics step, as \(4, 1\)"):
        checked(scene(), arrays, arrays)


@pytest.mark.parametrize(
    ("when", "part", "index", "change"),
    [(0, "qpos", 0, 0.2), ("after", "qpos", 7, 1.0), (0, "qvel", 1, 2.0), ("after", "qvel", 6, 9)],
)
def test_the_check_starts_again_where_the_task_has_set_the_state(when, part, index, change):
    def meddle(data, step, substep):
        if (step, substep) == (20, when):
            getattr(data, part)[index] += change

    found = checked(scene(), rolled_out(scene(), meddle), MOTION)
    assert (found.restarts, found.parted) == ((20,), None)
    assert found.gap.max() < 1e-6 and "At step 20, the state was set" in found.verdict


def test_a_small_move_is_recognised_by_the_new_goal_that_comes_with_it():
    def meddle(data, step, substep):
        data.qpos[7] += 0.05 * ((step, substep) == (20, 0))

    arrays = rolled_out(scene(), meddle)
    for drawn_at, restarts in ((20, (20,)), (25, ())):
        arrays["command_goal"] = np.repeat(np.arange(41.0)[:, None] >= drawn_at, 3, axis=1) * 1.0
        assert checked(scene(), arrays, (*MOTION, "command_goal")).restarts == restarts


def test_an_engine_that_really_differs_is_blamed_though_ctrl_changes_in_every_step():
    def kicking(data, step, substep):
        # An error in the forces of one physics step, which no row shows.
        data.qfrc_applied[6] = 40 * ((step, substep) == (20, 1))

    arrays = rolled_out(scene(), kicking)
    rows = bs.from_arrays(scene(), dt=0.02, **{name: arrays[name] for name in state.PARTS})
    assert "no qfrc_applied" in bs.cross_check(rows, 0, 0).verdict
    rows.store.origin = dataclasses.replace(rows.store.origin, backend="warp")
    found = bs.cross_check(rows, 0, 0)
    assert (found.parted, found.restarts) == (20, ()) and blames(found.verdict)


@pytest.mark.parametrize("is_delayed", [False, True])
def test_servos_on_another_engine_are_suspected_of_a_delay_only_if_that_fits(is_delayed):
    other = scene()
    other.dof_damping[6] += 0 if is_delayed else 0.5
    arrays = rolled_out(other, *[delayed] * is_delayed)
    rows = bs.from_arrays(scene(), dt=0.02, **{name: arrays[name] for name in state.PARTS})
    rows.store.origin = dataclasses.replace(rows.store.origin, backend="mjx")
    verdict = bs.cross_check(rows, 0, 5).verdict
    assert ("ctrl_substeps" in verdict, blames(verdict)) == (is_delayed, not is_delayed)


def test_rows_in_which_c_mujoco_has_reset_itself_are_told_so():
    def blow(data, step, substep):
        data.qfrc_applied[6] = 1e14 * ((step, substep) == (20, 1))

    stiff = scene()
    stiff.jnt_stiffness[1] = 2e4
    with mujoco_log.captured_warnings():
        blown, unstable = rolled_out(scene(), blow), rolled_out(stiff)
    found = checked(scene(), blown, (*MOTION, "time"))
    assert found.steps == range(20) and "has reset itself at step 20" in found.verdict
    assert "has reset itself at step 20" in checked(scene(), blown, blown, 19).verdict
    step = np.flatnonzero(np.diff(unstable["time"]) <= 0)[0] + 1
    assert f"reset itself at step {step}" in checked(stiff, unstable, (*MOTION, "time")).verdict
    assert "it has reset itself there" in checked(stiff, unstable, MOTION).verdict
    verdict = checked(scene(), blown, MOTION).verdict
    assert "reset itself at step 20" in verdict and not blames(verdict)

    blown["done"] = np.arange(41) == 19
    assert "reset" not in checked(scene(), blown, (*MOTION, "time", "done")).verdict


@pytest.mark.slow
def test_a_replay_follows_each_ctrl_and_a_moved_body_or_says_what_it_lacks():
    def meddle(data, step, substep):
        delayed(data, step, substep)
        data.qpos[0] += 0.2 * ((step, substep) == (20, 0))

    arrays = rolled_out(scene(), meddle)
    with pytest.warns(UserWarning, match="At step 20, the state was set") as notes:
        twin = bs.branch(bs.from_arrays(scene(), **arrays), 0, 0, backend="mujoco")
    twin.step(40)
    np.testing.assert_allclose(twin.history.read("qpos")[:, 0], arrays["qpos"], atol=1e-5)
    found = bs.cross_check(twin, 0, 0)
    assert (found.restarts, found.parted) == ((20,), None)
    assert "cannot repeat" not in str(notes[0].message)
    del arrays["ctrl_substeps"]
    with pytest.warns(UserWarning, match="cannot repeat the rows.*ctrl_substeps"):
        bs.branch(bs.from_arrays(scene(), **arrays), 0, 0, backend="mujoco")


@pytest.mark.parametrize(("version", "agrees"), [("3.12.0", True), ("4.1.0", False)])
def test_a_clamped_joint_keeps_its_implicit_damping_if_the_rows_mujoco_did(version, agrees):
    model = mujoco.MjModel.from_xml_string("""<mujoco>
      <option integrator="implicitfast" timestep="0.004"/><worldbody><body>
        <joint name="j" actuatorfrcrange="-87 87"/>
        <inertial pos="0 0 0" mass="1" diaginertia=".01 .01 .01"/></body></worldbody>
      <actuator><position joint="j" kp="800" kv="40"/></actuator></mujoco>""")
    ctrl, qpos, qvel = np.zeros((3, 20, 1))
    ctrl[1:, 0] = np.random.default_rng(0).normal(size=19)
    for step in range(1, 20):
        force = np.clip(800 * (ctrl[step] - qpos[step - 1]) - 40 * qvel[step - 1], -87, 87)
        qvel[step] = qvel[step - 1] + 0.004 * force / (0.01 + 0.004 * 40)
        qpos[step] = qpos[step - 1] + 0.004 * qvel[step]
    rows = {"qpos": qpos, "qvel": qvel, "ctrl": ctrl, "state_was_set": np.zeros(20, bool)}
    history = bs.from_arrays(model, dt=0.004, **rows)
    history.store.origin = dataclasses.replace(history.store.origin, mujoco_version=version)
    assert (bs.cross_check(history, 0, 0).step_gap.max() < 1e-6) == agrees

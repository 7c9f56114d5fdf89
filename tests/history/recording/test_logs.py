"""A robot's log opens with the rows that were logged, however its table was written."""

import datetime
import json
import re

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support.robot_logs import (
    DT,
    JOINTS,
    MODEL,
    XML,
    at_control_rate,
    by_joint,
    motion,
    named,
    write,
)

ROWS = at_control_rate(motion())
TIME, QPOS, QVEL, CTRL = (ROWS[name] for name in ("time", "qpos", "qvel", "ctrl"))
PLAIN = {"time": TIME, **by_joint("{}", QPOS[:, 7:])}
IMU = named("imu_q{}", "wxyz", QPOS[:, 3:7]) | named("gyro_{}", "xyz", QVEL[:, 3:6])


@pytest.fixture
def opened(tmp_path):
    def open_(columns, model=MODEL, **options):
        return bs.open(write(tmp_path / "lab.csv", columns), model=model, **options)

    return open_


def read(history, channel):
    return history.read(channel)[:, 0]


def tags(history):
    return history.store.origin.tags


@pytest.mark.parametrize(
    "forms",
    [
        ("{}_pos", "{}_vel", "{}_target", "{}_tau"),
        ("{}", "{}_dq", "{}_q_des", "{}_tau_est"),
        ("q_{}", "dq_{}", "cmd_{}", "torque_{}"),
        ("robot/{}_joint.position", "robot/{}_joint.velocity", "{}_joint_cmd", "{}_joint.effort"),
        ("/joint_states/{}/position", "/joint_states/{}/velocity", "target/{}", "effort[{}]"),
        ("go1_{} (rad)", "go1_{} [rad/s]", "{} DesiredPos", "{} Torque (Nm)"),
    ],
)
@pytest.mark.parametrize("case", [str, str.upper])
def test_columns_are_matched_by_name_in_any_order(opened, forms, case):
    values = QPOS[:, 7:], QVEL[:, 6:], CTRL, 3 * CTRL
    columns = {"t": TIME}
    for form, each in zip(forms, values, strict=True):
        columns |= named(form, map(case, JOINTS), each)
    # None of these is a position, a velocity, a target or a torque.
    for form in ("{}_kp", "temperature/{}", "{}_dq_des", "{}_pos_error", "{}_whatever"):
        columns |= by_joint(form, 0 * CTRL + 40)
    order = np.random.default_rng(0).permutation(list(columns))
    history = opened({name: columns[name] for name in order})
    np.testing.assert_array_equal(read(history, "qpos")[:, 7:], QPOS[:, 7:])
    np.testing.assert_array_equal(read(history, "qvel")[:, 6:], QVEL[:, 6:])
    np.testing.assert_array_equal(read(history, "joint_target"), CTRL)
    np.testing.assert_array_equal(read(history, "joint_torque"), 3 * CTRL)
    assert tags(history)["logged"] == "joint_pos,joint_vel,joint_target,joint_torque"
    assert history.store.origin.given_names("joint_target", (12,)) == JOINTS
    assert read(history, "column/hip_fl_kp").tolist() == [40] * len(TIME)


def chain(*names):
    bodies = "".join(f'<body><joint name="{name}"/><geom size=".1"/></body>' for name in names)
    return mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{bodies}</worldbody></mujoco>")


@pytest.mark.parametrize(
    ("joints", "columns"),
    [
        (("robot/FL_hip_joint", "robot/FR_hip_joint"), ("fl_hip", "FrHip")),
        (("go1_left", "go1_right"), ("left", "right")),
        (("joint1", "joint11"), ("joint_1", "joint11_q")),
        (("knee", "knee_2"), ("knee", "knee_2")),
        (("left/elbow", "right/elbow"), ("left_elbow", "right_elbow")),
        (("hip_x", "hip_y"), ("hip_x", "hip_y")),
        (("base", "torso_joint"), ("base_pos", "torso")),
    ],
)
def test_a_joint_is_told_from_one_with_a_like_name(opened, joints, columns):
    table = {"obs_0": [7, 7], "obs_1": [8, 8], columns[1]: [0.3, 0.4], columns[0]: [0.1, 0.2]}
    history = opened(table, chain(*joints))
    assert read(history, "qpos").tolist() == [[0.1, 0.3], [0.2, 0.4]]
    assert read(history, "obs").tolist() == [[7, 8], [7, 8]]


def test_what_has_no_column_is_said_and_not_made_up(opened):
    history = opened(
        {name: PLAIN[name] for name in PLAIN if name != "knee_fl"} | {"hip_fl_cmd": TIME}
    )
    assert json.loads(tags(history)["unlogged_joints"]) == ["knee_fl"]
    assert "none for knee_fl" in tags(history)["columns"]["joint_pos"]
    assert np.isnan(read(history, "joint_target")).all(axis=0).tolist() == [
        name != "hip_fl" for name in JOINTS
    ]
    assert tags(history)["logged"] == "joint_pos,joint_target"
    np.testing.assert_allclose(read(history, "qvel")[:, 7], np.gradient(QPOS[:, 8], DT), atol=1e-9)


@pytest.mark.parametrize(
    "columns",
    [
        IMU,
        named("imu.orientation.{}", "xyzw", QPOS[:, [4, 5, 6, 3]])
        | named("imu.angular_velocity.{}", "xyz", QVEL[:, 3:6]),
        named("base_quat_{}", "wxyz", 2 * QPOS[:, 3:7])
        | named("gyro_{} (deg/s)", "xyz", np.degrees(QVEL[:, 3:6])),
        named("quat_{}", "0123", QPOS[:, 3:7]) | named("base_ang_vel[{}]", "012", QVEL[:, 3:6]),
    ],
)
def test_the_base_is_read(opened, columns):
    others = named("foot_pos_{}", "xyz", QPOS[:, 7:10]) | named("acc_{}", "xyz", QPOS[:, 7:10])
    history = opened(PLAIN | others | columns | named("base_{}", "xyz", QPOS[:, :3]))
    np.testing.assert_allclose(read(history, "qpos"), QPOS, atol=1e-12)
    np.testing.assert_allclose(read(history, "qvel")[:, 3:6], QVEL[:, 3:6], atol=1e-12)
    assert tags(history)["logged"] == "joint_pos,base_quat,base_ang_vel,base_pos"
    assert len(history.frame(0, 100).contacts)
    assert history.read("penetration").max() > 0


def test_euler_angles_are_those_of_ros(opened):
    from scipy.spatial.transform import Rotation

    angles = np.outer(TIME, [0.1, -0.2, 0.9])
    history = opened(PLAIN | named("imu_{}", ["roll", "pitch", "yaw"], angles))
    found = Rotation.from_quat(read(history, "qpos")[:, [4, 5, 6, 3]])
    np.testing.assert_allclose(found.as_euler("xyz"), angles, atol=1e-9)


def test_a_numbered_quaternion_that_is_upright_in_both_orders_needs_its_order(opened):
    columns = PLAIN | named("quat_{}", "0123", QPOS[:, [4, 5, 6, 3]])
    with pytest.raises(bs.Error, match="do not say which is w"):
        opened(columns)
    history = opened(columns, quat_order="xyzw")
    np.testing.assert_allclose(read(history, "qpos")[:, 3:7], QPOS[:, 3:7], atol=1e-12)


def test_degrees_are_converted_if_they_are_named_and_otherwise_refused(opened):
    history = opened({"t": TIME} | by_joint("{}_deg", np.degrees(QPOS[:, 7:])))
    np.testing.assert_allclose(read(history, "qpos")[:, 7:], QPOS[:, 7:])
    with pytest.raises(bs.Error, match=r"too much for radians.*knee_fl_deg"):
        opened({"t": TIME} | by_joint("{}", np.degrees(QPOS[:, 7:])))


def test_without_a_position_the_base_is_in_the_air_and_contacts_are_unknown(opened, tmp_path):
    tumbling = np.outer(np.cos(TIME), [1, 0, 0, 0]) + np.outer(np.sin(TIME), [0, 0, 1, 0])
    history = opened(PLAIN | named("q{}", "wxyz", tumbling))
    qpos, data = read(history, "qpos"), mujoco.MjData(MODEL)
    assert np.ptp(qpos[:, :3], axis=0).tolist() == [0, 0, 0]
    for data.qpos in qpos:
        mujoco.mj_forward(MODEL, data)
        assert 0 not in MODEL.geom_bodyid[data.contact.geom]
    history.save(tmp_path / "saved.zip")
    for each in (history, bs.open(tmp_path / "saved.zip")):
        assert "nothing is known about contacts" in each.frame(0, 5).contacts.note
        assert not any("contact" in name or name == "penetration" for name in each.derived)
        for channel in ("penetration", "contact(world)"):
            with pytest.raises(bs.Error, match="nothing is known about contacts"):
                each.read(channel)


@pytest.mark.parametrize("base", [{}, IMU, IMU | named("base_{}", "xyz", QPOS[:, :3] - 0.1)])
def test_a_healthy_log_has_no_fault_and_says_what_was_not_examined(opened, base):
    noisy = QVEL[:, 6:] + np.random.default_rng(0).normal(0, 0.5, CTRL.shape)
    policy = named("obs_{}", range(24), np.hstack([noisy, 0 * CTRL]))
    policy |= named("action_{}", range(12), CTRL)
    (note,) = opened(PLAIN | base | by_joint("{}_vel", noisy) | policy).explain()
    assert note.kind == "not_examined"
    assert "Contacts, gait and actuators were not examined" in note.text


def test_a_nan_in_a_log_is_found(opened):
    obs = np.where(np.arange(len(TIME)) == 70, np.nan, TIME)
    first, *_ = opened(PLAIN | {"obs_0": obs}).explain()
    assert (first.kind, first.step) == ("not_finite", 70)
    first, *_ = opened(PLAIN | {"hip_fl": obs}).explain()
    assert first.step == 70
    assert "look at the sensor" in first.text


def test_a_log_is_not_cross_checked(opened):
    with pytest.raises(bs.Error, match="A log has no ctrl"):
        bs.cross_check(opened(PLAIN), 0, 0)


START = datetime.datetime(2025, 3, 14, 23, 59, 59, tzinfo=datetime.UTC)
MOMENTS = [START + datetime.timedelta(milliseconds=20 * row) for row in range(len(TIME))]
TICKS = np.arange(len(TIME))


@pytest.mark.parametrize(
    "clock",
    [
        {"Time": TIME - 7},
        {"timestamp": 1_760_000_000.123 + TIME},
        {"timestamp": 1_760_000_000_123 + 20 * TICKS},
        {"t": 1_760_000_000_123_456 + 20_000 * TICKS},
        {"%time": 1_760_000_000_123_456_789 + 20_000_000 * TICKS},
        {"time": 5000 + 20 * TICKS},
        {"time": 20_000 * TICKS},
        {"time (\xb5s)": 20_000 * TICKS, "wall_time": 3 * TIME},
        {"stamp.sec": 100 + TICKS // 50, "stamp.nanosec": TICKS % 50 * 20_000_000},
        {"time": [each.isoformat() for each in MOMENTS]},
        {"time": [f"{each:%Y-%m-%d %H:%M:%S,%f}" for each in MOMENTS]},
        {
            "time": [
                f"{each + datetime.timedelta(hours=9):%d.%m.%Y %H:%M:%S.%f}" for each in MOMENTS
            ]
        },
        {"time": [f"{each:%H:%M:%S.%f}" for each in MOMENTS]},
    ],
)
def test_the_time_has_any_origin_and_unit(opened, clock):
    history = opened(clock | by_joint("{}", QPOS[:, 7:]))
    assert history.dt == pytest.approx(DT, abs=1e-7)
    np.testing.assert_allclose(read(history, "time"), TIME, atol=1e-6)


def test_a_time_that_may_count_the_rows_needs_its_unit_or_dt(opened):
    with pytest.raises(bs.Error, match=r"rises by 1 in a row.*time_ms"):
        opened(PLAIN | {"time": TICKS})
    assert opened(PLAIN | {"time": TICKS}, dt=0.05).dt == 0.05
    assert opened({"time_ms": TICKS, "hip_fl": TIME}).dt == 0.001


def test_uneven_rows_keep_their_times_and_their_values(opened):
    stamps = TIME + np.random.default_rng(0).uniform(-0.003, 0.003, len(TIME))
    kept = np.delete(TICKS, [30, *range(80, 95)])
    written = np.insert(kept, 10, kept[10])
    written[[50, 51]] = written[[51, 50]]
    columns = PLAIN | {"time": stamps, "obs[0]": TICKS, "action_0": TICKS + 1000}
    history = opened({name: each[written] for name, each in columns.items()})
    assert history.dt == pytest.approx(DT, rel=0.005)
    np.testing.assert_allclose(read(history, "time"), stamps[kept] - stamps[0], atol=1e-12)
    np.testing.assert_array_equal(read(history, "qpos")[:, 7:], QPOS[kept, 7:])
    assert read(history, "obs")[:, 0].tolist() == kept.tolist()
    # The action that led to a row is not known after a gap.
    begins = np.isin(kept, [0, 31, 95])
    assert read(history, "action")[:, 0].tolist() == np.where(begins, 0, kept + 999).tolist()
    assert (read(history, "episode_step") == 0).tolist() == begins.tolist()
    assert "gaps: 2" in tags(history)["columns"]["time"]


@pytest.mark.parametrize(
    ("stamps", "order"),
    [(TICKS // 5 / 10, TICKS), (TICKS % 100 * DT, TICKS), (TIME, TICKS[::-1])],
    ids=["coarse", "restarted", "newest first"],
)
def test_a_poor_clock_gives_the_same_rows(opened, stamps, order):
    history = opened({name: each[order] for name, each in (PLAIN | {"time": stamps}).items()})
    np.testing.assert_allclose(read(history, "time"), TIME, atol=1e-9)
    np.testing.assert_array_equal(read(history, "qpos")[:, 7:], QPOS[:, 7:])


def test_rows_that_arrive_in_bursts_have_no_gaps(opened):
    history = opened(PLAIN | {"time": TICKS // 3 * 3 * DT + TICKS % 3 * 1e-4})
    assert history.dt == pytest.approx(DT, rel=0.02)
    assert read(history, "episode_step").tolist() == TICKS.tolist()


def test_an_empty_cell_is_interpolated_only_in_a_measurement(opened):
    cells = [0.1, "", "n/a", 0.4]
    history = opened({"t": TIME[:4], "hip_fl": cells, "hip_fl_cmd": cells, "obs_0": cells})
    np.testing.assert_allclose(read(history, "qpos")[:, 8], [0.1, 0.2, 0.3, 0.4])
    assert read(history, "joint_target")[:, 1].tolist() == [0.1, 0.1, 0.1, 0.4]
    assert read(history, "obs")[:, 0].tolist() == [0.1, 0.1, 0.1, 0.4]


TEXT = "time,hip_fl,mode,knee_fl\n0.00,0.5,stand,-1.25\n0.02,0.625,walk,-1.5\n0.04,0.75,walk,-1e0\n"
GERMAN = TEXT.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace(",", "\t").encode(),
        TEXT.replace(",", "   ").encode(),
        TEXT.replace(",", " | ").encode(),
        TEXT.replace(",", ", ").replace("\n", ",\r\n").encode(),
        GERMAN.encode("utf-8-sig"),
        GERMAN.replace(";", "\t").encode("utf-16"),
        re.sub(r"[^;\n]+", r'"\g<0>"', GERMAN).replace(";", ",").encode(),
        f"Prüfstand 3, 14.03.2025\nrate;50\n\n{GERMAN}".encode("cp1252"),
        f"kp,20,20,20,20\n{TEXT}".encode(),
        f"The third try on the new floor\n{TEXT.replace(',', ' ')}".encode(),
        GERMAN.replace("0,00", "980").replace("0,02", "1.000").replace("0,04", "1.020").encode(),
        GERMAN.replace("0,0", "0.0").encode(),
        f"sep=;\n{GERMAN}".encode(),
        (
            "# " + TEXT.replace("\n0.02", "\n\n,,,\n# paused, for 3 s\n#0.01,9,walk,9\n0.02")
        ).encode(),
        TEXT.replace("\n0.00", "\ns,rad,,rad\n0.00").encode(),
        TEXT.replace("\n0.04", "\ntime,hip_fl,mode,knee_fl\n0.04").encode(),
        f"{TEXT}0.06,0.8".encode(),
        TEXT.replace("walk", '"walk, ""fast"""').replace("-", "\u2212").encode(),
    ],
)
def test_another_spelling_of_a_table_gives_the_same_rows(tmp_path, data):
    (tmp_path / "lab.CSV").write_bytes(data)
    history = bs.open(tmp_path / "lab.CSV", model=MODEL)
    assert read(history, "qpos")[:, 8:10].tolist() == [[0.5, -1.25], [0.625, -1.5], [0.75, -1]]
    assert history.dt == DT


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no row of numbers"),
        ("time,hip_fl\n", "has no row of numbers"),
        (GERMAN.replace(";", ","), r"Line 2 .* has 7 cells, and the header has 4.*semicolons"),
        (TEXT.replace("0.625,", ""), "Line 3 .* has 3 cells"),
        (TEXT.replace("0.625", "0.6x"), "Line 3 .* '0.6x' in the column 'hip_fl'"),
        (TEXT.replace("knee_fl", "HIP_FL"), "'hip_fl' and 'HIP_FL' both"),
        (f"{TEXT}time,knee_fl,mode,hip_fl\n0.06,0,walk,0\n", "Line 5 .* second header"),
        ("t,q_0,q_1\n0,1,2\n0.1,1,2\n", "No column .* are t, q_0, q_1, and the joints are roll_fl"),
        ("t,hip_fl,qx,qy,qz\n0,1,0,0,0\n", "3 columns of base_quat.* needs 4"),
        ("t,hip_fl,obs_0,obs_2\n0,1,0,0\n", "Number 1 is missing"),
        ("t,hip_fl\n5,1\n5,2\n", "never changes"),
        ("t,hip_fl\n01/02/2025 23:59:59.9,1\n02/02/2025 00:00:00.0,2\n", "Line 2 .* not a date"),
        ("0.5,1,2\n0.5,1,2\n", "no header, and 3 columns.* the 19 of this model's qpos"),
    ],
)
def test_an_unclear_table_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "lab.csv").write_text(text)
    with pytest.raises(bs.Error, match=cause):
        bs.open(tmp_path / "lab.csv", model=MODEL)


def test_a_table_with_no_header_is_qpos(tmp_path):
    path = tmp_path / "motion.csv"
    np.savetxt(path, QPOS, delimiter=",", header="A walk")
    history = bs.open(path, model=MODEL, dt=DT)
    np.testing.assert_array_equal(read(history, "qpos"), QPOS)
    np.testing.assert_allclose(read(history, "qvel")[:, 6:], np.gradient(QPOS[:, 7:], DT, axis=0))
    assert "assumed" in tags(bs.open(path, model=MODEL))["columns"]["time"]
    np.savetxt(path, np.column_stack([TIME, QPOS]))
    assert bs.open(path, model=MODEL).dt == DT


def test_a_motion_with_w_last_is_refused_until_its_order_is_given(tmp_path):
    path, qpos = tmp_path / "motion.csv", QPOS + np.eye(19)[2]
    qpos[:, 3:7] = np.outer(np.cos(TIME / 2), [1, 0, 0, 0]) + np.outer(
        np.sin(TIME / 2), [0, 0, 0, 1]
    )
    np.savetxt(path, qpos[:, [0, 1, 2, 4, 5, 6, 3, *range(7, 19)]], delimiter=",")
    with pytest.raises(bs.Error, match="only then the base is upright"):
        bs.open(path, model=MODEL, dt=DT)
    history = bs.open(path, model=MODEL, dt=DT, quat_order="xyzw")
    np.testing.assert_array_equal(read(history, "qpos"), qpos)
    np.testing.assert_allclose(read(history, "qvel")[:, 3:6], [[0, 0, 1]] * len(TIME), atol=1e-9)


def mjlab_motion():
    """Returns the arrays that mjlab's `csv_to_npz` saves, from MuJoCo's own kinematics."""
    data, found = mujoco.MjData(MODEL), {"pos": [], "quat": [], "ang_vel": [], "lin_vel": []}
    for data.qpos, data.qvel in zip(QPOS, QVEL, strict=True):
        mujoco.mj_forward(MODEL, data)
        speeds = np.zeros((MODEL.nbody, 6))
        for body, speed in enumerate(speeds):
            mujoco.mj_objectVelocity(MODEL, data, mujoco.mjtObj.mjOBJ_XBODY, body, speed, 0)
        for name, each in zip(
            found, (data.xpos, data.xquat, speeds[:, :3], speeds[:, 3:]), strict=True
        ):
            found[name].append(each[1:].copy())
    bodies = {f"body_{name}_w": np.float32(each) for name, each in found.items()}
    return {"fps": [50], "joint_pos": QPOS[:, 7:], "joint_vel": QVEL[:, 6:], **bodies}


def test_a_motion_of_mjlab_opens_and_one_of_another_order_or_robot_is_not_taken_for_it(tmp_path):
    path, arrays = tmp_path / "motion.npz", mjlab_motion()
    np.savez(path, **arrays)
    history = bs.open(path, model=MODEL)
    assert history.dt == DT
    np.testing.assert_allclose(read(history, "qpos"), QPOS, atol=1e-6)
    np.testing.assert_allclose(read(history, "qvel"), QVEL, atol=1e-6)
    with pytest.raises(bs.Error, match=r"\(150, 12\), and this model needs \(steps, the 2 joints"):
        bs.open(path, model=chain("a", "b"))
    by_level = QPOS[:, 7:].reshape(-1, 4, 3).swapaxes(1, 2).reshape(-1, 12)
    np.savez(path, **arrays | {"joint_pos": by_level})
    with pytest.warns(UserWarning, match="in another order"):
        bs.open(path, model=MODEL)


def test_a_run_or_a_recording_gives_the_model(tmp_path):
    with bs.Probe(MODEL, history=0.2, dt=DT, log=tmp_path / "run") as probe:
        for qpos in QPOS[:20]:
            probe.record({"qpos": qpos[None]})
    path = write(tmp_path / "lab.csv", PLAIN)
    for name in ("saved.zip", "saved.zarr"):
        bs.from_arrays(MODEL, qpos=QPOS, dt=DT).save(tmp_path / name)
    for name in ("run", "saved.zip", "saved.zarr"):
        history = bs.open(path, model=tmp_path / name)
        np.testing.assert_array_equal(read(history, "qpos")[:, 7:], QPOS[:, 7:])
        assert bs.from_arrays(str(tmp_path / name), qpos=QPOS).channels["ctrl"] == (12,)
        assert bs.Run(tmp_path / "run", model=tmp_path / name).clips[-1].history.num_envs == 1
    with pytest.raises(bs.Error, match="neither a run nor a recording"):
        bs.open(path, model=tmp_path / "run" / "journals")
    with pytest.raises(bs.Error, match="is a table, which has no model"):
        bs.open(path)


def test_a_command_prints_what_was_matched_beside_its_json(tmp_path, capfd):
    path = write(tmp_path / "lab.csv", PLAIN | IMU | {"volts\x1b[2J": TIME})
    assert cli.main(["info", str(path), "--model", str(XML), "--json"]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["num_steps"] == len(TIME)
    assert re.search(r"joint_pos +12 of 12 joints", printed.err)
    assert re.search(r"base_quat +imu_qw, imu_qx, imu_qy, imu_qz", printed.err)
    assert re.search(r"not matched +volts\\x1b", printed.err)


def test_the_window_shows_a_log(opened, show):
    window = show(opened(PLAIN | IMU), overlays="contacts")
    window.until(lambda: any("nothing is known about contacts" in n for n in window.scene_notes))

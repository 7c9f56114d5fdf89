"""A log and a simulation of the same targets are aligned, and a known lag and offset are found."""

import json

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support.robot_logs import (
    DT,
    JOINTS,
    MODEL,
    at_control_rate,
    by_joint,
    motion,
    write,
)

PHYSICS = MODEL.opt.timestep
LAGS = np.array([0, 0.036, 0, 0.012, 0, 0, 0, 0, -0.008, 0, 0, 0])
OFFSETS = np.array([0, 0.05, 0, 0, 0, -0.02, 0, 0, 0, 0, 0, 0])
START = 0.7


def recording(rows):
    """Returns the rows as we record them: each with the `ctrl` that led to it."""
    rows = at_control_rate(rows)
    ctrl = np.roll(rows["ctrl"], 1, axis=0)
    return bs.from_arrays(MODEL, qpos=rows["qpos"], ctrl=ctrl, ctrl_substeps=ctrl[:, None], dt=DT)


def robot(rows, time, lags=LAGS):
    """Returns the columns of a robot whose joints are late and off, and whose encoders are noisy."""
    late = [
        np.interp(time - lag, rows["time"], rows["qpos"][:, 7 + j]) for j, lag in enumerate(lags)
    ]
    noise = np.random.default_rng(0).normal(0, 0.001, (len(time), 12))
    targets = rows["ctrl"][((time + 1e-9) / PHYSICS).astype(int)]
    columns = by_joint("{}_q", np.transpose(late) + OFFSETS + noise) | by_joint("{}_des", targets)
    return {"timestamp": 1.76e9 + time} | columns


@pytest.fixture
def log(tmp_path):
    return lambda columns: bs.open(write(tmp_path / "lab.csv", columns), model=MODEL)


def of_joints(found, field):
    return np.array([getattr(found.joints[name], field) for name in JOINTS], float)


TIMES = {
    "the same rate": np.arange(START, 2.7, DT),
    "faster": np.arange(START, 2.7, 0.004),
    "uneven": START
    + np.delete(
        np.cumsum([0, *np.random.default_rng(1).uniform(0.002, 0.008, 400)]), range(100, 140)
    ),
}


@pytest.mark.parametrize("time", TIMES.values(), ids=TIMES)
@pytest.mark.parametrize("sign", [1, -1], ids=["log second", "log first"])
def test_a_known_lag_and_offset_are_found(log, time, sign):
    rows = motion()
    found = bs.compare(*[recording(rows), log(robot(rows, time))][::sign])
    assert (found.aligned_by, found.note) == ("targets", "")
    # A logger that is not in step with the controller sees each target half a row late.
    late = np.diff(time).mean() / 2 if time is TIMES["uneven"] else 0
    assert found.shift == pytest.approx(-sign * (START - late), abs=0.001)
    np.testing.assert_allclose(of_joints(found, "lag"), sign * (LAGS - late), atol=0.002)
    np.testing.assert_allclose(of_joints(found, "offset"), sign * OFFSETS, atol=0.001)
    np.testing.assert_allclose(of_joints(found, "gain"), 1, atol=0.02)
    assert of_joints(found, "residual").max() < 0.002
    exact = np.interp(time, rows["time"], rows["qpos"][:, 8])
    error = robot(rows, time)["hip_fl_q"] - exact
    assert next(iter(found.joints)) == "hip_fl"
    assert found.joints["hip_fl"].error == pytest.approx(np.sqrt(np.mean(error**2)), rel=0.05)
    assert found.joints["hip_fl"].peak == pytest.approx(np.abs(error).max(), rel=0.05)


def test_a_delay_of_all_joints_is_a_lag_only_if_the_targets_show_it(log):
    rows = motion()
    columns = robot(rows, TIMES["faster"], [0.03] * 12)
    np.testing.assert_allclose(
        of_joints(bs.compare(recording(rows), log(columns)), "lag"), 0.03, atol=0.002
    )
    found = bs.compare(recording(rows), log({n: c for n, c in columns.items() if "_des" not in n}))
    assert found.aligned_by == "positions"
    assert "is in the shift, and not in the lags" in found.note
    assert found.shift == pytest.approx(0.03 - START, abs=0.002)


@pytest.mark.parametrize("by", [0, 1], ids=["before the step", "after the step"])
def test_it_does_not_matter_when_a_users_loop_takes_its_rows(log, by):
    own = at_control_rate(motion())
    ctrl = np.roll(own["ctrl"], by, axis=0)
    rollout = bs.from_arrays(MODEL, qpos=own["qpos"], qvel=own["qvel"], ctrl=ctrl, dt=DT)
    found = bs.compare(rollout, log(robot(motion(), TIMES["faster"])))
    np.testing.assert_allclose(of_joints(found, "lag"), LAGS, atol=0.002)


def rhythm(time):
    return MODEL.key_ctrl[0] + 0.1 * np.sin(4 * np.pi * time + np.arange(12))


def test_targets_that_repeat_are_said_to_and_a_mirrored_or_still_joint_has_no_lag(log):
    rows = motion(targets=rhythm)
    columns = robot(rows, np.arange(0.1, 2.9, 0.004))
    columns["knee_hr_q"] *= -1
    columns["knee_fl_q"] = 0 * columns["knee_fl_q"] - 1.6
    del columns["roll_hr_q"]
    found = bs.compare(recording(rows), log(columns))
    assert found.shift == pytest.approx(-0.1, abs=0.001)
    assert "The targets repeat" in found.note
    assert "only one has them: roll_hr" in found.note
    assert found.joints["hip_fl"].lag == pytest.approx(0.036, abs=0.002)
    assert (found.joints["knee_hr"].lag, found.joints["knee_fl"].lag) == (None, None)
    assert found.joints["knee_hr"].gain == pytest.approx(-1, abs=0.02)


def test_other_targets_give_no_lag(log):
    found = bs.compare(recording(motion(targets=rhythm)), log(robot(motion(), TIMES["faster"])))
    assert found.aligned_by == "starts"
    assert "Their targets are not the same" in found.note
    assert {each.lag for each in found.joints.values()} == {None}


def test_a_log_that_is_too_short_is_refused(log):
    with pytest.raises(bs.Error, match="The second has 5 rows"):
        bs.compare(recording(motion()), log(robot(motion(), TIMES["faster"][:5])))


def test_the_command_takes_the_model_of_the_recording_and_compares_two_tables(tmp_path, capfd):
    rows, saved = motion(), str(tmp_path / "sim.zip")
    recording(rows).save(saved)
    lab = str(write(tmp_path / "lab.csv", robot(rows, TIMES["faster"])))
    assert cli.main(["compare", saved, lab]) == 0
    (line,) = [each for each in capfd.readouterr().out.splitlines() if each.startswith("hip_fl")]
    assert line.split()[4:6] == ["+36", "ms"]

    own = at_control_rate(rows)
    columns = (
        {"t": own["time"]} | by_joint("{}", own["qpos"][:, 7:]) | by_joint("{}_cmd", own["ctrl"])
    )
    table = str(write(tmp_path / "sim.csv", columns))
    assert cli.main(["compare", lab, table, "--model", saved, "--json"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert found["shift"] == pytest.approx(START, abs=0.001)
    assert found["joints"]["hip_fl"]["lag"] == pytest.approx(-0.036, abs=0.002)

"""What a step of mjlab's Go1 costs, and the channels that only such a task has."""

import json
import subprocess

import numpy as np
import pytest

import batchstudio as bs
from tests.support.running import ROOT

pytestmark = pytest.mark.slow

PYTHON = ROOT / ".venv" / "probe-3.11" / "bin" / "python"


def result_of(program, folder):
    command = [PYTHON, "-P", ROOT / "tests" / "support" / "mjlab_go1.py", program, folder]
    return json.loads(subprocess.check_output(command, cwd=folder, text=True).splitlines()[-1])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The rows, mjlab's own tensors at the end and at the start of each step, and the messages."""
    folder = tmp_path_factory.mktemp("go1")
    messages = result_of("channels", folder)
    own, starts = (dict(np.load(folder / f"{name}.npz")) for name in ("own", "starts"))
    return bs.open(folder / "rows.zarr"), own, starts, messages, folder


def test_a_step_takes_at_most_12_operations_and_a_16th_of_a_wait(tmp_path):
    found = result_of("costs", tmp_path)
    assert list(found) == ["default", "random resets", "breakpoint"]
    for case, (steps, operations, waits) in found.items():
        assert 6 * steps < sum(operations.values()) <= 12 * steps, case
        assert 0 < sum(waits.values()) <= steps / 16, (case, waits)


@pytest.mark.parametrize(
    "name",
    [
        "encoder_bias/robot",
        "terrain_level",
        "terrain_type",
        "metrics/twist/error_vel_xy",
        "metrics/twist/error_vel_yaw",
        "metrics/mean_action_acc",
        "metrics/reward/action_rate_l2",
    ],
)
def test_a_channel_is_mjlabs_own_tensor_from_before_the_reset(recorded, name):
    history, own, *_ = recorded
    assert len(np.unique(own[name])) > 1
    np.testing.assert_array_equal(history.read(name), own[name])


def test_an_encoders_bias_goes_by_its_joint(recorded):
    history, own, *_ = recorded
    worst, *_ = history.rank("encoder_bias/robot", component="FR_thigh_joint", reduce="min")
    assert worst.value == own["encoder_bias/robot"][..., 1].min()


def test_every_row_of_an_episode_has_the_state_right_after_its_reset(recorded):
    history, own, starts, *_ = recorded
    for part in ("qpos", "qvel"):
        expected = starts[part].copy()
        for step, goes_on in enumerate(~own["done"][:-1], 1):
            expected[step, goes_on] = expected[step - 1, goes_on]
        assert (expected != starts[part]).any()
        np.testing.assert_array_equal(history.read(f"reset_{part}"), expected)


def test_each_row_has_the_model_that_its_physics_had(recorded):
    history, _, starts, *_ = recorded
    assert len(np.unique(starts["body_ipos"][:32, 3], axis=0)) > 3
    for step in history.steps:
        fields = history.store.origin.models.fields_of(np.arange(6), step)
        for name in ("geom_friction", "body_ipos"):
            np.testing.assert_allclose(fields[name], starts[name][step], 1e-6, 1e-9, err_msg=name)


def test_a_term_that_mjlab_turns_into_0_is_an_incident_that_names_it(recorded):
    history, own, _, messages, folder = recorded
    name = "metrics/reward/shaky"
    assert own[name][40, 2] == own[name][45, 5] == 0
    expected = own[name].copy()
    expected[40, 2], expected[45, 5] = np.nan, np.inf
    np.testing.assert_array_equal(history.read(name), expected)
    np.testing.assert_array_equal(history.read("reward"), own["reward"])
    assert np.argwhere(history.read("health")).tolist() == [[40, 2], [45, 5]]
    saved = sorted(path.stem for path in (folder / "incidents").iterdir())
    assert saved == ["go1-env2-step40", "go1-env5-step45"]
    assert any(f"({name} is NaN) at step 40" in message for message in messages)
    finding = bs.open(folder / "incidents" / "go1-env2-step40.zarr").explain()[0]
    assert f"{name} of env 2 turned NaN" in finding.text and "So did" not in finding.text

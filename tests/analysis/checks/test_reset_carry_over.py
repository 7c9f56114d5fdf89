"""What outlives a reset, and what only seems to."""

import numpy as np
import pytest

from tests.support import stool

MODEL = stool.model()


@pytest.fixture(scope="module")
def healthy():
    return stool.rows(MODEL)


def with_obs(arrays, lag, is_cleared, after_reset=False):
    """Adds an observation of the pose and of the action of `lag` rows before."""
    qpos, last = arrays["qpos"], np.roll(arrays["action"], lag, axis=0)
    is_new = arrays["episode_step"] <= lag
    if after_reset:
        is_new = is_new | arrays["truncated"]
        qpos = np.where(arrays["truncated"][..., None], np.roll(qpos, -1, axis=0), qpos)
    last = np.where(is_new[..., None] & is_cleared, 0, last)
    return arrays | {"obs": np.concatenate([qpos[..., :2], last], axis=2)}


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("share", [0, 1])
def test_a_velocity(exact, share):
    def reset(data, old, _env, rng):
        data.qvel[:3] = share * old.qvel[:3] + (1 - share) * rng.normal(0, 0.2, 3)
        data.qpos[2] += 0.05

    found = stool.found(MODEL, stool.rows(MODEL, reset, exact=exact))
    assert list(found) == ["reset/outlives/velocity"] * share
    assert all(each.component.startswith("root.") for each in found.values())


def test_a_loop_that_records_the_new_episodes_state_with_done_is_none(healthy):
    early = {name: np.roll(healthy[name], 1, axis=0) for name in ("truncated", "episode_step")}
    assert stool.found(MODEL, healthy | early) == {}


@pytest.mark.parametrize(("lag", "after_reset"), [(1, False), (0, True), (1, True)])
@pytest.mark.parametrize("is_cleared", [False, True])
def test_the_last_action_in_the_observation(healthy, lag, after_reset, is_cleared):
    found = stool.found(MODEL, with_obs(healthy, lag, is_cleared, after_reset))
    assert list(found) == ["reset/outlives/last_action"] * (not is_cleared)
    assert all((f.channel, f.severity) == ("obs", "warning") for f in found.values())


def test_an_episodes_own_last_observation_may_have_its_last_action(healthy):
    assert stool.found(MODEL, with_obs(healthy, 0, False)) == {}


def test_where_each_env_gets_its_first_pose_again_as_in_brax_it_is_a_note():
    def reset(data, _old, env, _rng):
        data.qpos[:2] = env / 10

    arrays = with_obs(stool.rows(MODEL, reset, exact=True), 1, False)
    (finding,) = stool.found(MODEL, arrays).values()
    assert finding.severity == "note" and "full_reset" in finding.text


@pytest.mark.parametrize("is_cleared", [False, True])
@pytest.mark.parametrize("topic", ["activation", "control", "last_action"])
def test_the_state_of_an_actuator_a_filter_or_a_delay(topic, is_cleared):
    model = stool.model(servo='dyntype="filter" dynprm=".1"' * (topic == "activation"))
    waiting = np.zeros(4)

    def reset(data, old, _env, _rng):
        data.act, data.ctrl = old.act * (not is_cleared), old.ctrl * (not is_cleared)
        waiting[:] *= not is_cleared

    def control(data, action):
        data.ctrl = {"control": 0.7 * data.ctrl + 0.05 * action, "last_action": waiting}.get(
            topic, 0.1 * action
        )
        waiting[:] = 0.1 * action

    found = stool.found(model, stool.rows(model, reset, control=control))
    assert list(found) == [f"reset/outlives/{topic}"] * (not is_cleared)


def test_a_script_that_goes_on_through_the_reset_is_none(healthy):
    phases = np.random.default_rng(0).uniform(0, 6, (8, 4))
    action = np.sin(np.arange(100)[:, None, None] / 9 + phases)
    assert (
        stool.found(MODEL, healthy | {"action": action, "ctrl": action.clip(-0.8, 0.8) / 9}) == {}
    )


@pytest.mark.parametrize("channel", ["obs", "qpos"])
def test_a_nan_that_outlives_the_reset_comes_before_its_origin(healthy, channel):
    arrays = {name: each.copy() for name, each in with_obs(healthy, 0, True).items()}
    arrays[channel][70:90, 3, 1] = np.nan
    assert [each.kind for each in stool.found(MODEL, arrays).values()] == ["not_finite"]
    arrays[channel][70:, 3, 1] = np.nan
    outlives, origin = stool.found(MODEL, arrays).values()
    assert (outlives.key, outlives.env, outlives.step) == ("reset/outlives/nan", 3, 90)
    assert (origin.kind, origin.step) == ("not_finite", 70)
    assert ("qacc_warmstart" in outlives.text) == (channel == "qpos")


@pytest.mark.parametrize(("channel", "rows"), [("action", np.s_[70:]), ("obs", np.s_[60:, 3])])
def test_spoilt_weights_and_a_nan_that_each_start_makes_do_not_outlive_it(healthy, channel, rows):
    arrays = {name: each.copy() for name, each in with_obs(healthy, 0, True).items()}
    arrays[channel][rows] = np.nan
    assert [each.kind for each in stool.found(MODEL, arrays).values()] == ["not_finite"]


def test_a_velocity_that_ends_each_episode_within_two_steps():
    def reset(data, old, _env, rng):
        data.qpos[:3] = 0, 0, 0.5
        data.qvel[:2] = old.qvel[:2] if old.time else rng.uniform(3, 4, 2)

    arrays = stool.rows(MODEL, reset, lambda data: data.qpos[0] > 0.1, steps=20)
    assert list(stool.found(MODEL, arrays)) == ["reset/outlives/velocity"]


def test_a_velocity_that_follows_a_scripts_ctrl_through_the_reset_is_none(healthy):
    ctrl = np.sin(np.arange(100)[:, None, None] / 16 + np.arange(32).reshape(8, 4))
    qvel = np.concatenate([healthy["qvel"][..., :6], ctrl], axis=2)
    assert stool.found(MODEL, healthy | {"ctrl": ctrl, "action": ctrl, "qvel": qvel}) == {}

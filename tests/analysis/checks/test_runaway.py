"""A runaway is named at its env and step, before what follows from it."""

import numpy as np
import pytest

import batchstudio as bs
from tests.support import logged
from tests.support.driven import found, hinge

MODEL = hinge('position kp="1"')
STEPS, ENVS = 120, 12


def rows(unstable=(), gain=1.3, steps=STEPS, start=60, stop=STEPS):
    """The last action is `obs[2]`. For a while, some envs' policies answer it with a larger one."""
    random = np.random.default_rng(0)
    action, obs = random.normal(size=(steps, ENVS, 1)), random.normal(size=(steps, ENVS, 4))
    for step in range(start, stop):
        action[step, unstable] = gain * np.maximum(np.abs(action[step - 1, unstable]), 1)
    obs[..., 2] = action[..., 0]
    return {"qpos": 0 * action, "qvel": 0 * action, "action": action, "obs": obs}


@pytest.mark.parametrize("gain", [1.08, 1.5])
@pytest.mark.parametrize("envs", [[7], list(range(ENVS))])
def test_an_action_that_feeds_back_is_one_finding(envs, gain):
    history = bs.from_arrays(MODEL, **rows(envs, gain))
    (finding,) = found(history).values()
    assert (finding.key, finding.severity) == ("runaway/action", "fault")
    assert finding.env in envs and 55 <= finding.step < 90 and finding.values["envs"] == len(envs)
    assert "own last action in obs[" in finding.text and "scale" not in finding.text
    assert finding.values["peak"] == pytest.approx(history.read("action").max())
    assert bool(found(history, env=3)) == (3 in envs)


def test_it_comes_before_the_nan_that_it_ends_in():
    arrays = rows([7], 2)
    arrays["action"][100:, 7] = arrays["obs"][100:, 7] = np.nan
    first, second, *_ = bs.from_arrays(MODEL, **arrays).explain()
    assert (first.kind, second.kind) == ("runaway", "not_finite") and "step 100" in first.text


def test_a_state_that_simply_diverges_is_no_runaway():
    arrays = rows()
    arrays["qvel"][50:53, 7, 0] = 1e3, 1e8, np.nan
    assert not found(bs.from_arrays(MODEL, **arrays))


@pytest.mark.parametrize(
    ("channel", "size", "topic"),
    [
        ("action", 300, "action"),
        ("qvel", 2000, "velocity"),
        ("obs", 1e5, "observation"),
        ("action", 12, None),
        ("qvel", 100, None),
        ("obs", 500, None),
    ],
)
def test_a_spike_is_found_and_an_impact_is_not(channel, size, topic):
    arrays = rows()
    arrays[channel][40, 5, 0] = -size
    places = [(f.topic, f.env, f.step) for f in found(bs.from_arrays(MODEL, **arrays)).values()]
    assert places == [(topic, 5, 40)] * bool(topic)


def test_an_observation_that_drives_the_action_is_the_cause():
    arrays = rows()
    arrays["obs"][40, 5, 0], arrays["action"][41, 5] = 1e6, 1e4
    assert list(found(bs.from_arrays(MODEL, **arrays))) == ["runaway/observation"]


@pytest.mark.parametrize("power", [1, 2])
def test_a_ramp_in_every_env_is_no_runaway(power):
    arrays = rows()
    arrays["obs"][..., 0] = arrays["action"][..., 0] = np.arange(STEPS)[:, None] ** power
    assert not found(bs.from_arrays(MODEL, **arrays))


def log(folder, table):
    with bs.Probe(logged.MODEL, history=2.0, dt=0.02, log=folder, log_every=100) as probe:
        for step in range(len(table["qpos"])):
            probe.tag(checkpoint=f"saved_at_{step // 40 * 40}")
            probe.record({name: each[step] for name, each in table.items()})
    return bs.Run(folder)


@pytest.mark.parametrize("has_actions", [True, False])
def test_a_run_names_a_checkpoint_before_it_and_needs_only_the_curves(tmp_path, has_actions):
    table = rows([7], steps=400, start=230, stop=290)
    penalty = -0.01 * table["action"][..., 0] ** 2
    table |= {"metrics/reward/action_size": penalty, "metrics/reward/alive": 1 + 0 * penalty}
    table["reward"] = 1 + penalty
    if not has_actions:
        del table["action"], table["obs"]
    first, *others = log(tmp_path, table).explain()
    assert first.topic == ("action" if has_actions else "term/action_size")
    assert (
        224 <= first.step < 250 and "The last checkpoint before it is saved_at_160." in first.text
    )
    assert "saved_at_280" not in first.text and {each.severity for each in others} == {"note"}


@pytest.mark.parametrize("steps", [slice(203, 204), slice(203, None)])
def test_a_spike_or_a_new_weight_in_the_curves_is_no_runaway(tmp_path, steps):
    table = logged.rows(400)
    table["metrics/reward/speed"][steps] *= -1e5
    assert not found(log(tmp_path, table))


def test_one_pole_that_falls_among_balanced_ones_is_no_runaway():
    qvel = np.random.default_rng(0).normal(0, 0.02, (STEPS, ENVS, 1))
    qvel[50:80, 3, 0] = 0.05 * 1.2 ** np.arange(30)
    arrays = {"qpos": 0 * qvel, "qvel": qvel, "obs": np.degrees(qvel)}
    assert not found(bs.from_arrays(MODEL, **arrays))
    assert not found(bs.from_arrays(MODEL, qpos=0 * qvel, qvel=qvel, action=-5 * qvel))
    arrays = {name: np.repeat(each[:, 3:4], ENVS, axis=1) for name, each in arrays.items()}
    assert not found(bs.from_arrays(MODEL, **arrays))


def test_wide_noise_and_a_force_that_comes_and_goes_are_no_runaway():
    action = np.random.default_rng(0).normal(0, 40, (30, 2000, 1))
    assert not found(bs.from_arrays(MODEL, axes="steps,envs", qpos=0 * action, action=action))
    arrays = rows()
    arrays["obs"][:, 4, 0] += 400 * np.exp(-(((np.arange(STEPS) - 60) / 8) ** 2))
    assert not found(bs.from_arrays(MODEL, **arrays))

"""The `command` findings, on puppets that obey or disobey in known ways."""

import dataclasses

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.checks import command, gait
from batchstudio.history.setup import TrainingSetup
from tests.support import walkers

MODEL, BIPED = walkers.puppet(), walkers.puppet(walkers.TWO, walkers.SOLE)
COMMANDS = walkers.commands(16, standing=3)
STILL = walkers.walk(MODEL, 0 * COMMANDS, lift=0)


def warnings_of(history):
    checks = command.command_never_given, command.command_not_obeyed
    found = [finding for check in checks for finding in check(history)]
    return [finding for finding in found if finding.severity != "note"]


def topics(history):
    return [finding.topic for finding in warnings_of(history)]


def moving(velocity, given=COMMANDS, model=MODEL):
    return walkers.history(model, walkers.walk(model, velocity), given)


def with_origin(history, **changes):
    history.store.origin = dataclasses.replace(history.store.origin, **changes)
    return history


@pytest.mark.parametrize(
    ("gains", "topic", "component"),
    [
        ([0, 0, 0], "stands_still", 0),
        ([0.3, 0.3, 0.3], "stands_still", 0),
        ([1, 0, 1], "ignores", 1),
        ([1, 1, 0.3], "ignores", 2),
        ([1, 1, -1], "reverses", 2),
        ([-1, 1, 1], "reverses", 0),
    ],
)
def test_an_axis_that_is_not_followed_is_named(gains, topic, component):
    (finding,) = warnings_of(moving(COMMANDS * gains))
    assert (finding.topic, finding.channel, finding.component) == (topic, "command", component)
    name = ("forward", "left", "turn")[component]
    assert name in finding.text
    assert finding.values[f"{name}_gain"] == pytest.approx(gains[component], abs=0.02)


def test_good_and_middling_tracking_are_no_fault():
    assert not topics(moving(COMMANDS)) and not topics(moving(COMMANDS * [0.6, 0.4, 0.9]))
    assert not topics(walkers.trot())


def test_an_untrained_or_idle_policy_need_not_obey():
    noise = np.random.default_rng(0).normal(size=STILL["action"].shape)
    for action in (noise, 0 * noise):
        assert not topics(walkers.history(MODEL, STILL | {"action": action}, COMMANDS))


def test_a_biped_may_wander_at_rest_more_than_a_quadruped():
    (finding,) = warnings_of(moving(np.add(COMMANDS, [0.15, 0, 0])))
    assert finding.topic == "at_rest" and finding.env < 3
    assert finding.values["speed"] == pytest.approx(0.15, abs=0.01)
    assert not topics(moving(np.add(COMMANDS, [0.15, 0, 0]), model=BIPED))
    assert topics(moving(np.add(COMMANDS, [0.4, 0, 0]), model=BIPED)) == ["at_rest"]


def test_other_kinds_of_command_are_not_judged_as_velocities():
    headings = np.arange(16)
    world = (COMMANDS[:, 0] + 1j * COMMANDS[:, 1]) * np.exp(1j * headings)
    straight = COMMANDS * [1, 1, 0]
    assert not topics(moving(straight, np.column_stack([world.real, world.imag, 0 * headings])))
    with_heading = np.column_stack([COMMANDS[:, :2], np.angle(np.exp(1j * headings))])
    assert not topics(moving(straight, with_heading))
    assert not topics(moving(COMMANDS * [1, 0, 1], COMMANDS[:, [0, 2]]))
    goals = walkers.walk(MODEL, straight, steps=200)["qpos"][-1, :, :2]
    assert not topics(moving(straight, goals))
    assert not topics(walkers.history(MODEL, STILL, np.add(COMMANDS, [0, 0, 1])))


def test_a_command_that_is_nearly_always_zero():
    for standing in (16, 13):
        (finding,) = warnings_of(moving(*[walkers.commands(16, standing)] * 2))
        assert finding.topic == "never_given" and "observation/dead/command" in finding.explains
        assert finding.values["share"] == standing / 16
    assert not topics(moving(*[np.tile([0.5, 0, 0], (16, 1))] * 2))


def test_a_few_standing_envs_are_a_fault_only_if_the_settings_say_so():
    few = np.zeros((2, 3))
    assert not topics(moving(few, few))
    for key, value in (("twist.rel_standing_envs", 1.0), ("command_config.a", [0, 0, 0])):
        history = with_origin(moving(few, few), setup=TrainingSetup(settings={key: value}))
        (finding,) = warnings_of(history)
        assert key in finding.text


def test_a_command_that_is_drawn_in_every_step():
    drawn = np.random.default_rng(0).uniform(-1, 1, (130, 16, 3))
    assert topics(walkers.history(MODEL, STILL, drawn)) == ["never_held"]


@pytest.mark.parametrize(("length", "expected"), [(900, ["never_redrawn"]), (100, [])])
def test_a_trainers_command_that_outlasts_long_episodes(tmp_path, length, expected):
    qpos = np.tile(MODEL.qpos0, (6, 1))
    with bs.Probe(MODEL, dt=10 * walkers.DT, log=tmp_path / "run") as probe:
        for step in range(1, 201):
            probe.tag(train_step=step)
            done = np.full(6, 10 * step % length == 0)
            probe.record({"qpos": qpos}, done=done, command=COMMANDS[-6:], reward=np.ones(6))
        assert topics(probe.history().snapshot()) == expected
    found = command.command_never_redrawn(bs.Run(tmp_path / "run"))
    assert [finding.topic for finding in found] == expected


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("shape", [(), (1,), (2,), (4,), (2, 3)])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300, 1])
def test_odd_rows_raise_nothing(shape, value):
    rows = walkers.walk(MODEL, COMMANDS[-4:])
    rows["command"] = np.ones((130, 4, *shape), type(value))
    for each in rows.values():
        each[50:, 1] = value
    for steps in (1, 2, 130):
        history = walkers.history(MODEL, {name: each[:steps] for name, each in rows.items()})
        topics(history), list(gait.gait(history))


def test_slow_robots_that_all_set_out_from_the_origin_are_not_on_their_way_to_a_goal():
    given = COMMANDS * [1, 0.02, 0]
    channels = walkers.walk(MODEL, 0.25 * given, steps=170)
    time = walkers.DT * np.arange(len(channels["qpos"]))[:, None]
    channels["qpos"][..., 0], channels["qpos"][..., 1] = 0.25 * given[:, 0] * time, 0
    channels["qpos"][..., 3:7] = 1, 0, 0, 0
    assert topics(walkers.history(MODEL, channels, given)) == ["stands_still"]

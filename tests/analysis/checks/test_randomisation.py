"""Randomisers that compound or miss a twin, envs that are identical, and what `info` says."""

import json

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli

LEG = """<body name="{0}" pos="0 {1} 0"><joint name="{0}" damping="1"/>
<geom name="{0}_foot" size=".05" pos="0 {1} -.3" mass="1"/></body>"""
MODEL = mujoco.MjModel.from_xml_string(
    f"""<mujoco><worldbody><geom name="floor" type="plane" size="1 1 1"/>
<body name="torso" pos="0 0 1"><joint type="slide"/><geom name="torso" size=".1" mass="5"/>
{LEG.format("left", 0.2)}{LEG.format("right", -0.2)}</body></worldbody></mujoco>"""
)
ENVS, STEPS, LENGTH = 16, 120, 20


def found(history):
    return [each for each in history.explain() if each.kind == "randomisation"]


def redrawn(draw, seed=0, envs=ENVS):
    """Returns a history in which each reset gives the torso `draw(rng, mass, env)`."""
    rng, mass = np.random.default_rng(seed), np.tile(MODEL.body_mass, (envs, 1))
    mass[:, 1] = [draw(rng, 5.0, env) for env in range(envs)]
    with bs.Probe(MODEL, history=10.0, dt=0.02, model={"body_mass": mass}) as probe:
        for step in range(STEPS):
            done = (step + np.arange(envs)) % LENGTH == LENGTH - 1
            probe.record({"qpos": 0.01 * rng.normal(size=(envs, 3))}, done=done)
            for env in np.flatnonzero(done):
                mass[env, 1] = draw(rng, mass[env, 1], env)
            if done.any():
                probe.set_models({"body_mass": mass[done]}, envs=np.flatnonzero(done))
        return probe.history().snapshot()


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, mass, env: mass * rng.uniform(0.98, 1.02),
        lambda rng, mass, env: mass + rng.uniform(0, 1),
    ],
)
def test_a_draw_that_builds_on_the_last_compounds(draw):
    (finding,) = found(redrawn(draw))
    assert (finding.topic, finding.severity) == ("compounds/body_mass", "fault")
    assert "mass of torso" in finding.text and finding.values["correlation"] > 0.7


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, mass, env: 5 * rng.uniform(0.5, 1.5),
        lambda rng, mass, env: (1 + env) * rng.uniform(0.9, 1.1),
        lambda rng, mass, env: max(mass + rng.choice([-1, 1]), 1),
    ],
    ids=["fresh", "jitter about its own", "ladder"],
)
@pytest.mark.parametrize("seed", range(3))
def test_other_draws_do_not(draw, seed):
    assert found(redrawn(draw, seed)) == []


def with_fields(field, where, values):
    rng, own = np.random.default_rng(0), np.array([getattr(MODEL, field)] * ENVS)
    own[:, *where] = values
    with bs.Probe(MODEL, dt=0.02, model={field: own}) as probe:
        for _ in range(5):
            probe.record({"qpos": 0.01 * rng.normal(size=(ENVS, 3))})
        return probe.history().snapshot()


DRAWS = np.random.default_rng(1).uniform(0.4, 1.2, (ENVS, 2))


@pytest.mark.parametrize(
    ("field", "where", "name"),
    [
        ("geom_friction", (2, 0), "friction of right_foot"),
        ("body_mass", (3,), "mass of left"),
        ("dof_damping", (1,), "damping of right"),
    ],
)
def test_a_twin_that_is_left_out_is_named(field, where, name):
    (finding,) = found(with_fields(field, where, DRAWS[:, 0]))
    assert finding.topic == f"missed_twin/{field}" and finding.text.startswith(f"The {name} is 1 ")


@pytest.mark.parametrize(
    ("field", "where", "values"),
    [
        ("geom_friction", ([2, 3], 0), DRAWS),
        ("geom_friction", (0, 0), DRAWS[:, 0]),
        ("body_mass", (1,), 5 * DRAWS[:, 0]),
        ("dof_damping", (1,), np.arange(ENVS) != 3),
        ("body_mass", (1,), 5 * 1.25),
    ],
    ids=["both", "the floor", "the torso", "one broken joint", "a value that was typed"],
)
def test_what_has_no_twin_or_has_both_drawn_is_quiet(field, where, values):
    assert found(with_fields(field, where, values)) == []


def test_one_draw_for_all_envs_is_named():
    (finding,) = found(with_fields("body_mass", (1,), 5 * DRAWS[0, 0]))
    assert finding.topic == "identical" and "mass of torso" in finding.text


def batch(seeds, commands=None, starts=None):
    """Returns envs with their own actions. Their commands and starts come from their seeds."""
    rng = np.random.default_rng(99)
    draws = np.stack([np.random.default_rng(each).uniform(-1, 1, (6, 3)) for each in seeds], 1)
    held = np.repeat(draws, LENGTH, axis=0)
    rows = {name: 0.01 * rng.normal(size=held.shape) for name in ("qpos", "qvel", "action")}
    rows["done"] = np.broadcast_to(np.arange(STEPS)[:, None] % LENGTH == LENGTH - 1, held.shape[:2])
    if commands:
        rows["command"] = commands(held)
    if starts:
        rows["reset_qpos"] = rows["reset_qvel"] = starts(0.01 * held)
    return bs.from_arrays(MODEL, dt=0.02, **rows)


def test_envs_with_one_seed_share_their_commands_or_their_starts():
    same, own = [0] * ENVS, range(ENVS)
    assert "their commands" in found(batch(same, commands=np.copy))[0].text
    assert "episodes begin" in found(batch(same, starts=np.copy))[0].text
    assert found(batch(own, np.copy, np.copy)) == []
    # A person has typed these commands, and these starts are a fixed pose or one of a few.
    assert found(batch(same, lambda held: held.round(1), np.zeros_like)) == []
    assert found(batch(own, starts=lambda held: 0.01 * (held[..., :1] > 0) + 0 * held)) == []


@pytest.mark.parametrize(("is_driven", "topics"), [(True, ["identical"]), (False, [])])
def test_copies_are_a_warning_if_a_policy_drives_them(is_driven, topics):
    one = np.random.default_rng(0).normal(size=(STEPS, 1, 3)) + np.zeros((ENVS, 1))
    history = bs.from_arrays(MODEL, dt=0.02, qpos=0.01 * one, action=one * is_driven)
    assert [each.topic for each in found(history)] == topics


@pytest.mark.parametrize(
    ("copy_of", "is_typed", "topics"),
    [
        (np.arange(ENVS) % 4, False, ["identical"]),
        (np.arange(ENVS) % 4, True, []),
        (np.maximum(np.arange(ENVS), 4), False, []),
    ],
    ids=["workers with the same seeds", "a grid of commands", "the envs that are told to stand"],
)
def test_groups_of_copies(copy_of, is_typed, topics):
    rows = np.random.default_rng(0).normal(size=(STEPS, ENVS, 3))[:, copy_of]
    command = np.broadcast_to(rows[0].round(1) if is_typed else rows[0], rows.shape)
    history = bs.from_arrays(MODEL, dt=0.02, qpos=0.01 * rows, action=rows, command=command)
    assert [each.topic for each in found(history)] == topics


def test_info_gives_the_ranges_that_were_drawn(tmp_path, capsys):
    factors = np.linspace(0.9, 1.1, ENVS)[:, None]
    with_fields("body_mass", (slice(1, 4),), MODEL.body_mass[1:] * factors).save(tmp_path / "a.zip")
    assert cli.main(["info", str(tmp_path / "a.zip")]) == 0
    assert "mass of torso, left and right: 0.9 to 1.1 times nominal" in capsys.readouterr().out
    with_fields("geom_friction", (2, 0), DRAWS[:, 0]).save(tmp_path / "b.zip")
    assert cli.main(["info", str(tmp_path / "b.zip"), "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)["randomised"]
    assert (found["what"], found["of"]) == ("friction", ["left_foot"])
    assert [found["low"], found["high"]] == pytest.approx(np.sort(DRAWS[:, 0])[[0, -1]])

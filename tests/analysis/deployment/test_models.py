"""A deployment's model against training's, with each difference written into its MJCF."""

import dataclasses
import functools

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.deployment import models
from batchstudio.analysis.deployment.pair import Pair
from batchstudio.analysis.history import History
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model.models import Models
from tests.support.walker import HOME, JOINTS, LEGS

ENVS, LIMIT = 12, 12
SIZES = {"qpos": "nq", "qvel": "nv", "ctrl": "nu"}
SERVO = f'position kp="40" kv="0.8" forcerange="-{LIMIT} {LIMIT}"'
MOTOR = f'motor gear="4" ctrlrange="-{LIMIT / 4} {LIMIT / 4}"'


def mjcf(prefix="", legs=tuple(LEGS), actuator=SERVO):
    bodies = "".join(
        f"""<body name="thigh_{leg}" pos="{LEGS[leg][0]} {LEGS[leg][1]} 0">
          <joint name="{prefix}hip_{leg}" range="-1 2"/><geom fromto="0 0 0 0 0 -0.15" mass="0.5"/>
          <body name="shank_{leg}" pos="0 0 -0.15"><joint name="{prefix}knee_{leg}" range="-2.5 0"/>
            <geom fromto="0 0 0 0 0 -0.1" mass="0.2"/><!--{leg}-->
            <geom name="{leg}" class="foot" mass="0.1" pos="0 0 -0.15"/><!--/{leg}--></body></body>"""
        for leg in legs
    )
    actuators = "".join(f'<{actuator} joint="{prefix}{name}"/>' for name in JOINTS)
    return f"""<mujoco><compiler angle="radian"/><option timestep="0.005" integrator="implicitfast"/>
      <default><joint axis="0 1 0" armature="0.02" damping="0.2" frictionloss="0.3"/>
        <geom type="capsule" size="0.02" contype="0" conaffinity="0"/>
        <default class="foot"><geom type="sphere" contype="1" priority="1" friction="0.8"/></default>
      </default>
      <worldbody><geom name="floor" type="plane" size="0 0 1" conaffinity="1" friction="1"/>
        <body name="torso" pos="0 0 0.27"><freejoint/>
          <geom type="box" size="0.2 0.1 0.04" mass="5"/>{bodies}</body></worldbody>
      <actuator>{actuators}</actuator></mujoco>"""


def edited(*changes, **options):
    text = mjcf(**options)
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return mujoco.MjModel.from_xml_string(text)


def stepped(model, steps=40, envs=1, substeps=4, scale=0.4, clip=np.inf, sign=1, zero=0):
    """Steps a script whose `sign` and `zero` are those of the first hip."""
    joints = model.actuator_trnid[:, 0]
    at, rate, home = model.jnt_qposadr[joints], model.jnt_dofadr[joints], HOME[: model.nu]
    signs, zeros = np.ones(model.nu), np.zeros(model.nu)
    signs[0], zeros[0] = sign, zero
    actions = np.random.default_rng(0).normal(size=(steps, envs, model.nu))
    rows = {n: np.zeros((steps, envs, getattr(model, s))) for n, s in SIZES.items()}
    for env in range(envs):
        data = mujoco.MjData(model)
        data.qpos[at] = signs * home + zeros
        for step in range(steps):
            data.ctrl = target = signs * (home + scale * actions[step, env]) + zeros
            if not model.actuator_biastype.any():
                torque = 40 * (target - data.qpos[at]) - 0.8 * data.qvel[rate]
                data.ctrl = torque.clip(-clip, clip) / model.actuator_gear[:, 0]
            mujoco.mj_step(model, data, substeps)
            for name, values in rows.items():
                values[step, env] = getattr(data, name)
    dt = substeps * model.opt.timestep
    return bs.from_arrays(
        model, dt=dt, axes="steps,envs", quat_order="wxyz", action=actions, **rows
    )


def with_origin(history, **changes):
    origin = dataclasses.replace(history.store.origin, **changes)
    return History(MemoryStore.of_channels(origin, {n: history.read(n) for n in history.channels}))


@functools.cache
def training(seed=None):
    """With a seed, the torso has 4 to 7 kg, and the feet a friction of 0.4 to 1."""
    if seed is None:
        return stepped(edited(prefix="robot/"), envs=ENVS)
    model, rng = training().store.origin.models.nominal, np.random.default_rng(seed)
    mass, friction = np.tile(model.body_mass, (ENVS, 1)), np.tile(model.geom_friction, (ENVS, 1, 1))
    mass[:, 1] = rng.uniform(4, 7, ENVS)
    friction[:, model.geom_priority > 0, 0] = rng.uniform(0.4, 1, (ENVS, 1))
    fields = {"body_mass": mass, "geom_friction": friction}
    return with_origin(training(), models=Models(lambda: model, lambda: fields, np.arange(ENVS)))


def found(model, clips=None, **script):
    return list(models.findings(Pair(stepped(model, **script), clips or [training()])))


def only(findings, topic):
    assert [(each.topic, each.severity != "note") for each in findings] == [(topic, True)]
    return findings[0]


def test_another_file_of_the_same_robot_has_no_finding():
    welded = [f"<!--{leg}-->" for leg in LEGS], [f"<!--/{leg}-->" for leg in LEGS]
    changes = [x for old in welded[0] for x in (old, "<body>")]
    changes += [x for old in welded[1] for x in (old, "</body>")]
    changes += ["thigh_", "upper", 'pos="0 0 0.27"', 'pos="1 2 0.27" euler="0 0 1"']
    changes += [
        "</worldbody>",
        '<body pos="3 0 1"><freejoint/><geom class="foot" mass="9"/></body></worldbody>',
    ]
    changes += ['timestep="0.005"', 'timestep="0.002"']
    model = edited(*changes, prefix="go_", legs=tuple(LEGS)[::-1], actuator=MOTOR)
    assert model.nbody == training().store.origin.models.nominal.nbody + 5
    assert found(model, substeps=10) == []


@pytest.mark.parametrize(
    "change",
    [
        ('mass="5"', 'mass="5.2"'),
        ('armature="0.02"', 'armature="0.022"'),
        ('frictionloss="0.3"', 'frictionloss="0.33"'),
        ('friction="0.8"', 'friction="0.75"'),
        ('friction="1"', 'friction="0.1"'),
        ('range="-1 2"', 'range="-1.02 2"'),
        ('damping="0.2"', 'damping="2"'),
        ("<option", '<option gravity="0 0 -9.8"'),
    ],
)
def test_what_does_not_matter_has_no_finding(change):
    assert found(edited(*change)) == []


HIP = 'name="hip_fl" range="-1 2"'
PAIRS = "".join(f'<pair geom1="floor" geom2="{leg}" friction="0.2 0.2"/>' for leg in LEGS)


@pytest.mark.parametrize(
    ("changes", "topic", "trained", "own"),
    [
        (('mass="5"', 'mass="8"'), "mass", 5, 8),
        (('mass="5"', 'mass="10"', 'mass="0.', 'mass="1.'), "mass", 8.2, 25.2),
        (('mass="0.1"', 'mass="0.18"'), "mass", 0.3, 0.38),
        (('mass="5"', 'mass="5" pos="0.05 0 0"'), "centre_of_mass", 0, 50),
        (('armature="0.02"', 'armature="0.1"'), "armature", 0.02, 0.1),
        (('frictionloss="0.3"', 'frictionloss="2"'), "frictionloss", 0.3, 2),
        (('range="-1 2"', 'range="-1 0.7"'), "range", [-1, 2], [-1, 0.7]),
        ((' range="-1 2"', ""), "range", [-1, 2], [-np.inf, np.inf]),
        (("-12 12", "-5 5"), "force_limit", 12, 5),
        (("-12 12", "-50 50"), "force_limit", 12, 50),
        (('axis="0 1 0"', 'axis="0 1 0" actuatorfrcrange="-4 4"'), "force_limit", 12, 4),
        (("<option", '<option gravity="0 0 -5"'), "gravity", -9.81, -5),
        ((HIP, 'name="hip_fl" range="-2 1" axis="0 -1 0"'), "axis", [0, 1, 0], [0, -1, 0]),
        ((HIP, 'name="hip_fl" range="-0.7 2.3" ref="0.3"'), "zero", 0, 0.3),
        (('name="shank_fl"', 'name="shank_fl" euler="0 0.2 0"', 'knee_fl" range="-2.5 0',
          'knee_fl" range="-2.7 -0.2'), "zero", 0, -0.2),
    ],
)  # fmt: skip
def test_one_mistake_is_one_finding_with_both_values(changes, topic, trained, own):
    finding = only(found(edited(*changes)), f"model/{topic}")
    np.testing.assert_allclose(finding.values["training"], trained, atol=1e-6)
    np.testing.assert_allclose(finding.values["deployment"], own, atol=1e-6)


@pytest.mark.parametrize(
    "changes",
    [
        ('friction="0.8"', 'friction="0.3"'),
        ('priority="1"', "", 'friction="1"', 'friction="2"'),
        ('friction="1"', 'friction="0.1" priority="2"'),
        ('priority="1"', 'priority="1" condim="1"'),
        ("<actuator>", f"<contact>{PAIRS}</contact><actuator>"),
    ],
)
def test_the_friction_is_that_of_mujocos_own_contacts(changes):
    data = mujoco.MjData(model := edited(*changes))
    mujoco.mj_forward(model, data)
    real = data.contact.friction[0, 0] * (data.contact.dim[0] > 1)
    assert only(found(model), "model/friction").values["deployment"] == pytest.approx(real)


def test_the_impact_grows_with_the_difference():
    impacts = [found(edited('mass="5"', f'mass="{m}"'))[0].values["impact"] for m in (6, 8, 15)]
    assert impacts == sorted(set(impacts))


def test_the_ends_of_a_drawn_range_are_fine_though_no_env_had_them():
    ends = [
        stepped(edited('mass="5"', f'mass="{mass}"', 'friction="0.8"', f'friction="{friction}"'))
        for mass, friction in [(4, 0.4), (7, 1), (10, 0.15)]
    ]
    for seed in range(10):
        low, high, beyond = ([*models.findings(Pair(each, [training(seed)]))] for each in ends)
        assert low == high == []
        assert [each.topic for each in beyond] == ["model/mass", "model/friction"]


def test_earlier_clips_count():
    heavy = edited('mass="5"', 'mass="6.5"')
    only(found(heavy), "model/mass")
    assert found(heavy, [training(), training(0)]) == []


def test_a_script_may_make_up_for_an_axis_and_a_zero():
    model = edited(HIP, 'name="hip_fl" range="-1.7 1.3" axis="0 -1 0" ref="0.3"')
    assert found(model, sign=-1, zero=0.3) == []


def test_without_a_limit_in_the_model_the_torques_decide():
    model = edited(actuator="motor")
    assert only(found(model), "model/force_limit").values["deployment"] == np.inf
    assert only(found(model, clip=5), "model/force_limit").values["deployment"] == 5
    assert found(model, clip=LIMIT) == []
    assert [each.kind for each in found(model, scale=0.01)] == ["not_examined"]


def test_a_range_that_no_row_reaches_is_a_note():
    assert [each.severity for each in found(edited('range="-1 2"', 'range="-0.8 2"'))] == ["note"]


def test_the_rate_and_the_timestep():
    finding = only(found(edited(), substeps=2), "rate")
    assert (finding.values["training"], finding.values["deployment"]) == (0.02, 0.01)
    only(found(edited('timestep="0.005"', 'timestep="0.02"'), substeps=1), "model/timestep")
    only(found(edited('timestep="0.005"', 'timestep="0.02"'), substeps=2), "rate")
    assert found(edited('timestep="0.005"', 'timestep="0.01"'), substeps=2) == []


def test_a_missing_joint_is_a_finding_and_a_renamed_one_is_not():
    joint, drive = '<joint name="knee_hr" range="-2.5 0"/>', f'<{SERVO} joint="knee_hr"/>'
    assert "knee_hr" in only(found(edited(joint, "", drive, "")), "model/joints").text
    assert [each.kind for each in found(edited("knee_hr", "elbow"))] == ["not_examined"]
    assert [e.kind for e in found(edited("knee_", "a", "hip_", "b"))] == ["not_examined"]


def test_other_legs_are_not_taken_for_other_zeros():
    (note,) = found(edited('pos="0 0 -0.15"><joint', 'pos="0.05 0 -0.2"><joint'))
    assert note.is_left_out and "different places" in note.text


def test_the_model_of_a_log_is_not_compared():
    log = with_origin(
        stepped(edited('mass="5"', 'mass="9"'), substeps=1), tags={"logged": "joint_pos"}
    )
    assert [each.kind for each in models.findings(Pair(log, [training()]))] == ["not_examined"]

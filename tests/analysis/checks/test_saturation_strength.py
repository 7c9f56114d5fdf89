"""Gains and force limits are held against the load that real physics shows."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from tests.support.driven import STANCE, around, found, noise, quadruped, rollout


@pytest.mark.parametrize(
    ("options", "topic"), [({"kp": 4, "kv": 0.3}, "weak_gains"), ({"limit": 2}, "force_limit")]
)
def test_a_robot_that_cannot_stand_is_told_why(options, topic):
    (finding,) = found(rollout(quadruped(**options), around())).values()
    assert finding.topic == topic and finding.component.startswith("knee")
    standing = rollout(quadruped(kp=400, kv=5), around(), noise(0), envs=1)
    load = np.abs(standing.read("actuator_force")[-1, 0, 1::2]).mean()
    assert finding.values["load"] == pytest.approx(load, rel=0.3)


def test_soft_gains_are_fine_if_the_policy_stands_on_them():
    standing = rollout(quadruped(kp=400, kv=5), around(), noise(0), envs=1)
    force = standing.read("actuator_force")[-1, 0]

    def leaning(step, random, size):
        return force / 6 / 0.25 + 0.1 * random.normal(size=size)

    assert not found(rollout(quadruped(kp=6), around(), leaning))


def test_a_pd_law_in_the_script_is_judged_too():
    def law(action, data):
        return 4 * (STANCE + action / 4 - data.qpos[7:]) - 0.2 * data.qvel[6:]

    assert list(found(rollout(quadruped(motors=True), law))) == ["saturation/weak_gains"]


@pytest.mark.parametrize(
    ("kp", "gravcomp", "is_weak"), [(5, 0, True), (5, 1, False), (50, 0, False)]
)
def test_an_arm_carries_its_own_weight(kp, gravcomp, is_weak):
    model = mujoco.MjModel.from_xml_string(f"""<mujoco><worldbody><body gravcomp="{gravcomp}">
      <joint name="shoulder" axis="0 1 0" damping="1"/><geom size=".05" pos=".5 0 0" mass="1"/>
      </body></worldbody><actuator><position joint="shoulder" kp="{kp}"/></actuator></mujoco>""")
    findings = found(rollout(model, around(0), substeps=10))
    assert list(findings) == ["saturation/weak_gains"] * is_weak
    assert all(each.values["load"] == pytest.approx(9.81 / 2, 0.01) for each in findings.values())


def test_one_env_with_weak_gains_is_found():
    models = [quadruped(kp=40 - 38 * (env == 5)) for env in range(8)]
    parts = [rollout(model, around(), envs=1) for model in models]
    fields = {n: [getattr(m, n) for m in models] for n in ("actuator_gainprm", "actuator_biasprm")}
    names = "qpos", "qvel", "ctrl", "action"
    arrays = {n: np.concatenate([part.read(n) for part in parts], axis=1) for n in names}
    with bs.Probe(models[0], dt=0.02, model=fields) as probe:
        for step in range(100):
            probe.record({name: values[step] for name, values in arrays.items()})
        history = probe.history().snapshot()
    (finding,) = found(history).values()
    assert (finding.topic, finding.env) == ("weak_gains", 5) and not found(history, env=4)

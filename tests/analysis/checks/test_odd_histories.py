"""No built-in check fails or warns on a history that is tiny, broken or lacks channels."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.measures import drives

LEG = """
<body pos="{x} 0 0"><joint name="hip{x}" axis="0 1 0" range="-40 40"/>
  <geom type="capsule" fromto="0 0 0 0 0 -.2" size=".02"/></body>"""
BODIES = {
    "ball": ('<body pos="0 0 .1"><freejoint/><geom size=".1"/></body>', ""),
    "ball joint": (
        '<body pos="0 0 1"><joint name="j" type="ball"/><geom size=".1"/></body>',
        '<motor joint="j"/>',
    ),
    "walker": (
        '<body pos="0 0 .22"><freejoint/><geom type="box" size=".2 .1 .03"/>'
        f"{LEG.format(x=0.15)}{LEG.format(x=-0.15)}</body>"
        '<body mocap="true" pos="1 0 1"><geom size=".02"/></body>',
        '<position joint="hip0.15" kp="20" forcerange="-5 5"/><motor joint="hip-0.15"/>',
    ),
}
SPOILERS = {
    "zeros": np.zeros_like,
    "all NaN": lambda values: values * np.nan,
    "later infinite": lambda values: np.concatenate([values[:30], values[30:] + np.inf]),
    "huge": lambda values: values * np.float32(1e36),
}


def rollout(body, steps, envs):
    """Returns a model, and random rows with every channel that the checks read."""
    bodies, actuators = BODIES[body]
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><worldbody><geom type="plane" size="1 1 1"/>{bodies}</worldbody>'
        f"<actuator>{actuators}</actuator></mujoco>"
    )
    random = np.random.default_rng(0)
    sizes = {"qpos": [model.nq], "qvel": [model.nv], "ctrl": [model.nu], "action": [model.nu]}
    sizes |= {"obs": [9], "command": [3], "reward": [], "metrics/reward/a": []}
    rows = {
        name: random.normal(0, 0.02, (steps, envs, *shape)).astype(np.float32)
        for name, shape in sizes.items()
    }
    rows["qpos"] += model.qpos0.astype(np.float32)
    return model, rows | {"done": random.random((steps, envs)) < 0.03}


def failures(model, rows):
    history = bs.from_arrays(model, dt=0.02, axes="steps,envs", quat_order="wxyz", **rows)
    found = [*history.explain(), *history.explain(env=0)]
    return [each.text for each in found if each.kind == "check_failed"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(("steps", "envs"), [(1, 1), (2, 9), (12, 1), (80, 9)])
def test_any_size(body, steps, envs):
    model, rows = rollout(body, steps, envs)
    assert not failures(model, rows)
    assert not failures(model, {"qpos": rows["qpos"]})


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("channels", ["qpos qvel", "action ctrl", "obs command", "reward"])
def test_any_values(channels, spoiler):
    model, rows = rollout("walker", 80, 9)
    spoilt = [name for name in rows if set(name.split("/")) & set(channels.split())]
    assert not failures(model, rows | {name: SPOILERS[spoiler](rows[name]) for name in spoilt})


def test_a_built_in_check_that_fails_leaves_the_others_their_findings(monkeypatch):
    model, rows = rollout("walker", 12, 2)
    rows["obs"][5:, 1] = np.nan
    monkeypatch.setattr(drives, "_linear_actuators", lambda _: 1 / 0)
    found = bs.from_arrays(model, dt=0.02, axes="steps,envs", **rows).explain()
    assert {"not_finite", "check_failed"} <= {each.kind for each in found}

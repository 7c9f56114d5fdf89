"""A stool on four hinged legs in a loop of C MuJoCo, in which a test can plant a fault."""

import mujoco
import numpy as np

import batchstudio as bs

DT, HEIGHT = 0.02, 0.3
_LEG = """
<body name="leg{0}" pos="{1} {2} 0"><joint name="hip{0}" axis="0 1 0" range="-30 30" armature=".01"/>
  <geom name="leg{0}" type="capsule" fromto="0 0 0 0 0 -.28" size=".02"/></body>"""
FLOOR = '<geom name="floor" type="plane" size="1 1 1"/>'


def model(ground=FLOOR, head="", servo=""):
    """Returns the stool, which is 0.5 m long. `head` is further MJCF, and `servo` attributes."""
    corners = [(0.2, 0.15), (0.2, -0.15), (-0.2, 0.15), (-0.2, -0.15)]
    legs = "".join(_LEG.format(index, *each) for index, each in enumerate(corners))
    servos = "".join(
        f'<general joint="hip{index}" gainprm="20" biastype="affine" biasprm="0 -20 -1" {servo}/>'
        for index in range(4)
    )
    return mujoco.MjModel.from_xml_string(f"""
<mujoco><option timestep="0.005" integrator="implicitfast"/>{head}
  <worldbody>{ground}
    <body name="seat" pos="0 0 {HEIGHT}"><freejoint name="root"/>
      <geom name="seat" type="box" size=".25 .12 .03"/>{legs}</body>
  </worldbody>
  <actuator>{servos}</actuator>
</mujoco>""")


def rows(model, reset=None, fails=None, control=None, limit=30, steps=100, envs=8, exact=False):
    """Returns `[steps, envs, ...]` channels.

    Args:
        model: The stool.
        reset: `fn(data, old, env, rng)` changes a new episode's state. `old` is the last one's.
        fails: `fn(data)` says whether the term `fell` ends the episode.
        control: `fn(data, action)` sets `ctrl`.
        limit: The steps of an episode.
        steps: How many rows there are.
        envs: How many envs there are.
        exact: Whether the state right after each reset is recorded.
    """
    rng, found = np.random.default_rng(0), []
    for env in range(envs):
        data, old, age, own = mujoco.MjData(model), mujoco.MjData(model), 0, []
        for _ in range(steps):
            if not age:
                data, old = old, data
                mujoco.mj_resetData(model, data)
                data.qpos[:2] = rng.uniform(-0.3, 0.3, 2)
                if reset:
                    reset(data, old, env, rng)
                start = {"reset_qpos": data.qpos.copy(), "reset_qvel": data.qvel.copy()}
            action = rng.normal(size=model.nu)
            if control:
                control(data, action)
            else:
                data.ctrl = 0.1 * action
            mujoco.mj_step(model, data, 4)
            age += 1
            fell = bool(fails and fails(data))
            row = {part: getattr(data, part).copy() for part in ("qpos", "qvel", "ctrl", "act")}
            row |= {"action": action, "done": fell, "truncated": age >= limit and not fell}
            own.append(
                row | {"termination/fell": fell, "episode_step": age} | (start if exact else {})
            )
            age *= not (fell or age >= limit)
        found.append(own)
    return {n: np.array([[r[n] for r in own] for own in found]).swapaxes(0, 1) for n in found[0][0]}


def found(model, arrays, env=None):
    """Returns the findings of the kinds that are about episodes, by their keys."""
    kinds = ("termination", "reset", "penetration", "not_finite")
    findings = bs.from_arrays(model, dt=DT, axes="steps,envs", **arrays).explain(env)
    return {each.key: each for each in findings if each.kind in kinds}

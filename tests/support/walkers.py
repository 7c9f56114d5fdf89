"""Robots that walk: puppets whose every measure is known, and a quadruped in real physics."""

import functools

import mujoco
import numpy as np

import batchstudio as bs

DT, STRIDE, HEIGHT, RADIUS, LIFT = 0.02, 0.4, 0.4, 0.03, 0.06
SPHERE = '<geom name="foot{0}" size="0.03"/>'
SOLE = "".join(
    f'<geom type="capsule" size="0.03" fromto="-0.06 {y} 0 0.1 {y} 0"/>' for y in (-0.02, 0.02)
)
FOUR = (0.2, 0.1), (0.2, -0.1), (-0.2, -0.1), (-0.2, 0.1)
TWO = (0, 0.1), (0, -0.1)
PLANAR = '<joint type="slide" axis="1 0 0"/><joint type="slide"/><joint axis="0 1 0"/>'


def puppet(hips=FOUR, foot=SPHERE, friction=1.0, root="<freejoint/>", extra="", world=""):
    """Returns a model whose feet slide in x, y and z from their hips, and turn about y."""
    joints = "".join(f'<joint type="slide" axis="{a}"/>' for a in ("1 0 0", "0 1 0", "0 0 1"))
    legs = "".join(
        f'<body name="leg{i}" pos="{x} {y} {RADIUS - HEIGHT}">{joints}'
        f'<joint axis="0 1 0" range="-90 90"/>{foot.format(i)}</body>'
        for i, (x, y) in enumerate(hips)
    )
    return mujoco.MjModel.from_xml_string(
        f'<mujoco><default><geom friction="{friction}"/></default><worldbody>'
        f'<geom name="floor" type="plane" size="0 0 1"/><body name="trunk" pos="0 0 {HEIGHT}">'
        f'{root}<geom size="0.05"/>{legs}{extra}</body></worldbody>{world}</mujoco>'
    )


def commands(envs=12, standing=0, seed=0):
    drawn = np.random.default_rng(seed).uniform(-1, 1, (envs, 3)) * [1, 0.6, 0.8]
    drawn[:standing] = 0
    return drawn


def walk(model, velocity, steps=130, lift=LIFT, slip=0.0, raised=0.0, rolls=False):
    """Returns the channels of puppets that move at `[envs, 3]` forward, left and turn.

    `lift`, `slip` and `raised` may have a value for each foot. A foot in stance slides forward at
    `slip`, or rolls at that speed. One that is `raised` stays so high above the ground.
    """
    legs = [body for body in range(model.nbody) if model.body(body).name.startswith("leg")]
    hips = model.body_pos[legs, 0] + 1j * model.body_pos[legs, 1]
    time = DT * np.arange(steps)[:, None, None]
    speed, turn = (velocity[:, 0] + 1j * velocity[:, 1])[:, None], velocity[:, 2:] + 1e-9

    def base(when):
        heading = np.exp(1j * (turn * when + np.arange(len(turn))[:, None]))
        return speed * heading * (1 - np.exp(-1j * turn * when)) / (1j * turn), heading

    def foothold(when):
        place, heading = base(when)
        return place + heading * hips

    phase = (time / STRIDE + np.arange(len(legs)) / 2 + 0.01) % 1
    landed, swing = time - phase * STRIDE, (2 * phase - 1).clip(0)
    place, heading = base(time)
    slid = slip * np.minimum(phase, 0.5) * STRIDE * (1 - swing)
    middle = landed + STRIDE / 4
    feet = (1 - swing) * foothold(middle) + swing * foothold(middle + STRIDE)
    local = (feet + slid * base(middle)[1] - place) / heading - hips
    height = lift * np.sin(np.pi * swing) + raised - 0.001
    joints = np.stack(
        np.broadcast_arrays(local.real, local.imag, height, rolls * slid / RADIUS), -1
    )
    qpos = np.tile(model.qpos0, (steps, len(velocity), 1))
    first = model.jnt_qposadr[model.body_jntadr[legs[0]]]
    qpos[..., first : first + 4 * len(legs)] = joints.reshape(steps, len(velocity), -1)
    if first == 7:
        half = np.sqrt(heading)
        qpos[..., [0, 1, 3, 6]] = np.concatenate([place.real, place.imag, half.real, half.imag], -1)
    else:
        qpos[..., 0] = velocity[:, 0] * time[..., 0]
    return {"qpos": qpos, "action": np.sin(2 * np.pi * phase) + np.zeros_like(place.real)}


def history(model, channels, command=None):
    if command is not None:
        shape = *channels["qpos"].shape[:2], command.shape[-1]
        channels = channels | {"command": np.broadcast_to(command, shape)}
    return bs.from_arrays(model, dt=DT, axes="steps,envs", quat_order="wxyz", **channels)


@functools.cache
def trot(friction=0.9, lame_lift=0.07):
    """Returns the history of a trot in C MuJoCo. The last leg is lifted by `lame_lift`."""
    legs = "".join(
        f'<body pos="{x} {2 * y} 0"><joint name="hip{i}"/><geom fromto="0 0 0 0 0 -0.2"/>'
        f'<body pos="0 0 -0.2"><joint name="knee{i}"/><geom fromto="0 0 0 0 0 -0.18"/>'
        f'<geom name="paw{i}" type="sphere" size="0.025" pos="0 0 -0.2"/></body></body>'
        for i, (x, y) in enumerate(FOUR)
    )
    servos = "".join(
        f'<position joint="{j}{i}" kp="120"/>' for i in range(4) for j in ("hip", "knee")
    )
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><option timestep="0.004"/><default><joint axis="0 1 0" damping="1.5" '
        f'armature="0.02"/><geom type="capsule" size="0.012" friction="{friction}"/></default>'
        '<worldbody><geom type="plane" size="0 0 1"/><body pos="0 0 0.31"><freejoint/>'
        f'<geom type="box" size="0.2 0.07 0.04" mass="6"/>{legs}</body></worldbody>'
        f"<actuator>{servos}</actuator></mujoco>"
    )
    speeds = np.array([0.4, 0.5, 0.6, 0.7])
    phase = (DT * np.arange(150)[:, None, None] / STRIDE + np.arange(4) / 2) % 1
    swing = (2 * phase - 1).clip(0)
    along = np.where(phase < 0.5, 0.5 - 2 * phase, -0.5 * np.cos(np.pi * swing))
    x = along * speeds[:, None] * STRIDE / 2 - 0.015
    z = 0.29 - np.array([0.07, 0.07, 0.07, lame_lift]) * np.sin(np.pi * swing)
    bend = np.arccos(np.hypot(x, z) / 0.4)
    action = np.stack([bend - np.arctan2(x, z), -2 * bend], axis=-1).reshape(150, 4, 8)
    qpos = np.zeros((150, 4, model.nq))
    for env in range(4):
        data = mujoco.MjData(model)
        data.qpos[7:] = action[0, env]
        for step in range(150):
            data.ctrl = action[step, env]
            mujoco.mj_step(model, data, 5)
            qpos[step, env] = data.qpos
    return history(model, {"qpos": qpos, "action": action}, speeds[:, None] * [1, 0, 0])

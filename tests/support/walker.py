"""A small legged robot with an IMU, stepped in C MuJoCo, whose script the test writes."""

import functools

import mujoco
import numpy as np

import batchstudio as bs

DT, SUBSTEPS = 0.02, 4
LEGS = {"fl": (0.2, 0.1), "fr": (0.2, -0.1), "hl": (-0.2, 0.1), "hr": (-0.2, -0.1)}
JOINTS = [f"{part}_{leg}" for leg in LEGS for part in ("hip", "knee")]
HOME = np.tile([0.6, -1.2], 4)
KP, KD, DAMPING = 40.0, 0.8, 0.2
SERVO = f'position kp="{KP}" kv="{KD}"'
_LINK = 'fromto="0 0 0 0 0 -0.15"'


@functools.cache
def model(actuator=SERVO):
    legs = "".join(
        f"""<body pos="{x} {y} 0"><joint name="hip_{leg}"/><geom {_LINK}/>
        <body pos="0 0 -0.15"><joint name="knee_{leg}"/><geom {_LINK} contype="1"/>
        <site name="foot_{leg}" pos="0 0 -0.15"/></body></body>"""
        for leg, (x, y) in LEGS.items()
    )
    actuators = "".join(f'<{actuator} name="{name}_drive" joint="{name}"/>' for name in JOINTS)
    return mujoco.MjModel.from_xml_string(f"""<mujoco>
    <option timestep="{DT / SUBSTEPS}" integrator="implicitfast"/>
    <default><joint axis="0 1 0" armature="0.02" damping="{DAMPING}"/>
      <geom type="capsule" size="0.02" contype="0" conaffinity="0"/>
    </default>
    <worldbody><geom type="plane" size="0 0 1" conaffinity="1"/>
      <body name="torso" pos="0 0 0.27"><freejoint/>
        <geom fromto="-0.2 0 0 0.2 0 0" size="0.05" contype="1"/>
        <site name="imu" pos="0.1 0.03 0.04"/>{legs}
      </body>
    </worldbody>
    <actuator>{actuators}</actuator>
    <sensor><gyro name="gyro" site="imu"/><velocimeter name="speed" site="imu"/>
      <framepos name="toe" objtype="site" objname="foot_fl" reftype="site" refname="imu"/>
    </sensor></mujoco>""")


def random_actions(steps=100, envs=6):
    return np.random.default_rng(0).normal(size=(steps, envs, len(JOINTS)))


def trot_actions(steps=100, envs=6):
    """Diagonal legs move together, with a little of the noise that training adds."""
    phase = 0.35 * np.arange(steps)[:, None, None] + np.arange(envs)[:, None]
    phase = phase + np.repeat([0, np.pi, np.pi, 0], 2) + np.tile([0, 1.5], 4)
    return np.sin(phase) + 0.05 * random_actions(steps, envs)


def servo_targets(data, actions):
    return HOME + 0.25 * actions[-1]


def rollout(actions, script=servo_targets, actuator=SERVO, episode=50, every_substep=False):
    """Returns `[steps, envs, ...]` channels. `script(data, the episode's actions)` gives `ctrl`.

    `sensors` and `imu_xmat` are as `mj_step` leaves them, and so are one physics step old.
    """
    robot, rng, envs = model(actuator), np.random.default_rng(1), []
    data = mujoco.MjData(robot)

    def reset():
        mujoco.mj_resetData(robot, data)
        yaw = rng.uniform(-1.5, 1.5)
        data.qpos[3:] = [np.cos(yaw), 0, 0, np.sin(yaw), *HOME]
        data.ctrl[:] = HOME * (actuator == SERVO)
        mujoco.mj_forward(robot, data)
        return rng.uniform(-1, 1, 3)

    for own in actions.swapaxes(0, 1):
        rows, command = [], reset()
        for step, action in enumerate(own):
            for substep in range(SUBSTEPS):
                if every_substep or not substep:
                    data.ctrl[:] = script(data, own[step - step % episode : step + 1])
                mujoco.mj_step(robot, data)
            row = {name: np.copy(getattr(data, name)) for name in ("qpos", "qvel", "ctrl", "time")}
            done = (step + 1) % episode == 0
            row |= {"action": action, "done": done, "truncated": done, "command": command}
            row |= {"sensors": data.sensordata.copy(), "imu_xmat": data.site("imu").xmat.copy()}
            rows.append(row)
            command = reset() if done else command
        envs.append(rows)
    return {
        name: np.array([[row[name] for row in rows] for rows in envs]).swapaxes(0, 1)
        for name in envs[0][0]
    }


def history(rows, actuator=SERVO, **more):
    kept = {name: each for name, each in rows.items() if name not in ("sensors", "imu_xmat")}
    return bs.from_arrays(model(actuator), dt=DT, axes="steps,envs", **kept | more)

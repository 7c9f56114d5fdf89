"""A correct deployment script, as a user writes one: C MuJoCo, onnxruntime and some constants.

Each stage is a method or a constant, so a mistake is a subclass that replaces one of them. Nothing
here comes from batchstudio. Joints are in the policy's order, until they are written to `ctrl`.
"""

import collections
from typing import ClassVar

import mujoco
import numpy as np
import onnxruntime


class Script:
    """What the two robots share. `folder` has the robot's model files and policies."""

    model_file = "servos.xml"
    policy_file = "policy.onnx"
    timestep = 0.005
    decimation = 4
    history = 1
    reads_sensors = False
    is_noisy = False

    def __init__(self, folder):
        self.model = mujoco.MjModel.from_xml_path(str(folder / self.model_file))
        self.model.opt.timestep = self.timestep
        self.edit_model(self.model)
        self.data = mujoco.MjData(self.model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(str(folder / self.policy_file), options)
        self.qpos_ids = np.array([self.model.joint(name).qposadr[0] for name in self.joints])
        self.qvel_ids = np.array([self.model.joint(name).dofadr[0] for name in self.joints])
        self.ctrl_ids = np.array([self.model.actuator(name).id for name in self.joints])
        self.rng = np.random.default_rng(0)
        self.calls = 0
        self.reset()

    def edit_model(self, model):
        """Changes the model before its data is made."""

    def reset(self):
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[2] = self.height
        self.data.qpos[self.qpos_ids] = self.default_pose
        mujoco.mj_forward(self.model, self.data)
        self.action, self.target = np.zeros(12), self.default_pose.copy()
        self.frames = collections.deque(maxlen=self.history)

    # The sensors. After `mj_step`, their values are one physics step old.

    def sensor(self, *names):
        return np.concatenate([self.data.sensor(name).data for name in names])

    def read_quat(self):
        return self.sensor("imu_quat") if self.reads_sensors else self.data.qpos[3:7].copy()

    def read_angles(self):
        if self.reads_sensors:
            return self.sensor(*(f"{name}_pos" for name in self.joints))
        return self.data.qpos[self.qpos_ids]

    def read_rates(self):
        if self.reads_sensors:
            return self.sensor(*(f"{name}_vel" for name in self.joints))
        return self.data.qvel[self.qvel_ids]

    def to_body(self, vector):
        quat = self.read_quat()
        twice = 2 * np.cross(vector, quat[1:])
        return vector + quat[0] * twice + np.cross(twice, quat[1:])

    # The terms of the observation, before their noise and their scales.

    def ang_vel(self):
        return self.sensor("imu_ang_vel") if self.reads_sensors else self.data.qvel[3:6].copy()

    def lin_vel(self):
        if self.reads_sensors:
            return self.sensor("imu_lin_vel")
        lever = np.cross(self.data.qvel[3:6], self.model.site("imu").pos)
        return self.to_body(self.data.qvel[:3]) + lever

    def gravity(self):
        return self.to_body(np.array([0.0, 0.0, -1.0]))

    def command(self):
        return np.array([0.5, 0.1, 0.4])

    def joint_pos(self):
        return self.read_angles() - self.default_pose

    def joint_vel(self):
        return self.read_rates()

    def last_action(self):
        return self.action

    # The observation and the policy.

    def term(self, name):
        value = getattr(self, name)()
        if self.is_noisy:
            value = value + self.noise.get(name, 0) * self.rng.uniform(-1, 1, value.shape)
        return value * self.scales.get(name, 1.0)

    def remember(self, frame):
        """Adds a dict of terms to the history. An episode's first frame fills all of it."""
        self.frames.extend([frame] * (1 if self.frames else self.history))

    def stack(self):
        """Returns the history term by term, and each term's oldest value first."""
        return np.concatenate([frame[name] for name in self.terms for frame in self.frames])

    def observe(self):
        self.remember({name: self.term(name) for name in self.terms})
        return self.stack()

    def infer(self, obs):
        return self.session.run(None, {"obs": obs[None].astype(np.float32)})[0][0]

    # The targets and the PD law.

    def targets(self, action):
        return self.default_pose + self.action_scale * action

    def torques(self):
        angles, rates = self.data.qpos[self.qpos_ids], self.data.qvel[self.qvel_ids]
        return self.kp * (self.target - angles) - self.kd * rates

    def actuate(self):
        has_motors = self.model_file == "motors.xml"
        self.data.ctrl[self.ctrl_ids] = self.torques() if has_motors else self.target

    # The loop.

    def decide(self):
        self.action = self.infer(self.observe())
        self.target = self.targets(self.action)
        self.calls += 1

    def control(self, step):
        """Is called before each physics step."""
        if step % self.decimation == 0:
            self.decide()
        self.actuate()

    def run(self, calls):
        step = 0
        while self.calls < calls:
            self.control(step)
            mujoco.mj_step(self.model, self.data)
            step += 1


class Quadruped(Script):
    """batchstudio's quadruped, with the servos of its own model, read from `qpos` and `qvel`."""

    robot = "quadruped"
    joints = tuple(
        f"{part}_{leg}" for leg in ("fl", "fr", "hl", "hr") for part in ("roll", "hip", "knee")
    )
    height = 0.3
    default_pose = np.tile([0.0, 0.8, -1.6], 4)
    action_scale = 0.25
    kp, kd = 90.0, 0.0
    stride_seconds = 0.36
    terms = (
        *("ang_vel", "lin_vel", "gravity", "command"),
        *("joint_pos", "joint_vel", "last_action", "clock"),
    )
    scales: ClassVar = {
        "ang_vel": 0.25,
        "lin_vel": 2.0,
        "command": (2.0, 2.0, 0.25),
        "joint_vel": 0.05,
    }
    noise: ClassVar = {
        "ang_vel": 0.2,
        "lin_vel": 0.1,
        "gravity": 0.05,
        "joint_pos": 0.01,
        "joint_vel": 1.5,
    }

    def clock(self):
        angle = 2 * np.pi * self.data.time / self.stride_seconds
        return np.array([np.sin(angle), np.cos(angle)])


class Go1(Script):
    """mjlab's Go1, with motors and sensors. The model has its left legs first, unlike the policy."""

    robot = "go1"
    model_file = "motors.xml"
    reads_sensors = True
    history = 3
    joints = tuple(
        f"{leg}_{part}_joint"
        for leg in ("FR", "FL", "RR", "RL")
        for part in ("hip", "thigh", "calf")
    )
    height = 0.3
    default_pose = np.tile([0.1, 0.9, -1.8, -0.1, 0.9, -1.8], 2)
    # These have the three decimals that mjlab writes into an ONNX file.
    action_scale = np.tile([0.373, 0.373, 0.249], 4)
    kp = np.tile([15.895, 15.895, 35.764], 4)
    kd = np.tile([1.012, 1.012, 2.277], 4)
    terms = ("lin_vel", "ang_vel", "gravity", "joint_pos", "joint_vel", "last_action", "command")
    scales: ClassVar = {}
    noise: ClassVar = {
        "lin_vel": 0.5,
        "ang_vel": 0.2,
        "gravity": 0.05,
        "joint_pos": 0.01,
        "joint_vel": 1.5,
    }


class FromCallback(Script):
    """Controls from `mjcb_control`, as Playground's scripts do. There the sensors are fresh."""

    def run(self, calls):
        step = 0
        mujoco.set_mjcb_control(lambda model, data: self.control(step))
        try:
            while self.calls < calls:
                mujoco.mj_step(self.model, self.data)
                step += 1
        finally:
            mujoco.set_mjcb_control(None)

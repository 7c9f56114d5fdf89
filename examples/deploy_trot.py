"""Runs `trot.onnx` in plain MuJoCo, as a script does before a robot gets it. It has a mistake."""

import pathlib

import mujoco
import numpy as np
import onnxruntime

MODEL = pathlib.Path(__file__).parents[1] / "batchstudio/rl/tasks/models/quadruped.xml"
LEGS = ["fr", "fl", "hr", "hl"]
JOINTS = [f"{joint}_{leg}" for leg in LEGS for joint in ("roll", "hip", "knee")]
DEFAULT_POSE, ACTION_SCALE = np.tile([0.0, 0.8, -1.6], 4), 0.25
COMMAND, STRIDE_SECONDS, DECIMATION = [0.4, 0.0, 0.5], 0.36, 4

model = mujoco.MjModel.from_xml_path(str(MODEL))
data = mujoco.MjData(model)
mujoco.mj_resetDataKeyframe(model, data, model.key("stand").id)
policy = onnxruntime.InferenceSession("trot.onnx")
positions = [model.joint(name).qposadr[0] for name in JOINTS]
actuators = [model.actuator(name).id for name in JOINTS]
turned = 0.0

while data.time < 4:
    to_world = np.empty(9)
    mujoco.mju_quat2Mat(to_world, data.qpos[3:7])
    angle = 2 * np.pi * data.time / STRIDE_SECONDS
    terms = [data.qvel[:3] @ to_world.reshape(3, 3), data.qvel[3:6], COMMAND]
    terms += [data.qpos[positions] - DEFAULT_POSE, [np.sin(angle), np.cos(angle)]]
    (actions,) = policy.run(None, {"obs": np.concatenate(terms, dtype=np.float32)[None]})
    data.ctrl[actuators] = DEFAULT_POSE + ACTION_SCALE * actions[0]
    mujoco.mj_step(model, data, DECIMATION)
    turned += data.qvel[5] * DECIMATION * model.opt.timestep

print(f"It was told to turn by {COMMAND[2] * data.time:.1f} rad, and turned by {turned:.1f} rad.")

"""Trains a pole to stand with PyTorch on plain MuJoCo Warp, and records it with a probe.

Run it where mujoco-warp, torch and batchstudio-probe are installed, and then `batchstudio attach`.
Each env tries its own noisy copy of a linear policy, and the best copies are averaged.
"""

import argparse

import mujoco
import mujoco_warp
import torch
import warp

import batchstudio as bs

MODEL = """
<mujoco model="pole">
  <option timestep="0.02"/>
  <worldbody>
    <light pos="0 -1 2"/>
    <geom type="plane" size="0 0 1" contype="0" conaffinity="0"/>
    <body name="pole" pos="0 0 0.1">
      <joint name="tilt" axis="0 1 0"/>
      <geom type="capsule" fromto="0 0 0 0 0 0.6" size="0.03" mass="1" rgba="0.9 0.5 0.1 1"/>
    </body>
  </worldbody>
  <actuator><motor name="torque" joint="tilt" ctrlrange="-5 5"/></actuator>
</mujoco>
"""
EPISODE_STEPS = 50

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--envs", type=int, default=256)
parser.add_argument("--rounds", type=int, default=200)
options = parser.parse_args()

mj_model = mujoco.MjModel.from_xml_string(MODEL)
model = mujoco_warp.put_model(mj_model)
data = mujoco_warp.make_data(mj_model, nworld=options.envs)
# These tensors share Warp's memory.
qpos, qvel, ctrl, time = (warp.to_torch(a) for a in (data.qpos, data.qvel, data.ctrl, data.time))

torch.manual_seed(0)
gains = torch.zeros(2, device=qpos.device)
probe = bs.Probe(mj_model, name="pole", history=5.0)

for _ in range(options.rounds):
    tried = gains + 2 * torch.randn(options.envs, 2, device=qpos.device)
    returns = torch.zeros(options.envs, device=qpos.device)
    restart = torch.ones_like(returns, dtype=torch.bool)
    for step in range(1, EPISODE_STEPS + 1):
        qpos[:] = torch.where(restart[:, None], 0.2 * torch.randn_like(qpos), qpos)
        qvel[restart], time[restart] = 0, 0
        ctrl[:] = (tried * torch.cat([qpos, qvel], dim=1)).sum(dim=1, keepdim=True)
        mujoco_warp.step(model, data)

        fell = qpos[:, 0].abs() > 1
        reward = qpos[:, 0].cos() - 10.0 * fell
        out_of_steps = ~fell & (step == EPISODE_STEPS)
        # Record before the restart, so that an episode keeps its last pose.
        probe.record(
            data,
            action=ctrl,
            reward=reward,
            done=fell,
            truncated=out_of_steps,
            termination={"fell": fell},
        )
        returns += reward
        restart = fell
    gains = tried[returns.topk(max(options.envs // 8, 1)).indices].mean(dim=0)
    print(f"mean return {returns.mean():.1f}")

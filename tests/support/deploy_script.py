"""A deployment script that knows nothing of batchstudio, in many styles that its words choose.

Usage: deploy_script.py NETWORK LOOP [EXTRA ...]. In the current folder it keeps `own.npz`, with its
own account of each call and of each physics step.
"""

import ctypes
import os
import resource
import signal
import sys
import threading

import mujoco
import numpy as np
from mujoco import mj_step

XML = """
<mujoco model="arm">
  <option timestep="0.005" integrator="implicitfast"/>
  <default><joint axis="0 1 0" damping="0.1" armature="0.02"/><geom size="0.05" contype="0"/></default>
  <worldbody>
    <body pos="0 0 1"><joint name="a"/><geom pos="0.2 0 0"/>
      <body pos="0.2 0 0"><joint name="b"/><geom pos="0.2 0 0"/>
        <body pos="0.2 0 0"><joint name="c"/><geom pos="0.2 0 0"/></body>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="a"/><motor joint="b"/><motor joint="c"/></actuator>
</mujoco>
"""
NETWORK, LOOP, *EXTRAS = sys.argv[1:]
CALLS, SUBSTEPS, RESET_AT = 12, 4, 7
RNG = np.random.default_rng(0)
OWN = {
    name: [] for name in ("qpos", "qvel", "time", "obs", "output", "steps", "ctrl", "qvel_before")
}


def onnx_policy():
    import onnx
    import onnxruntime

    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        policy (float[1, 3] h, float[1, 9] x, float[1, 3] goal) => (float[1, 3] h_out, float[1, 3] y) {
            a = MatMul(x, w)  b = Add(a, h)  c = Add(b, goal)  y = Tanh(c)  h_out = Sin(a)
        }""")
    weights = RNG.normal(size=(9, 3)).astype(np.float32) / 3
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(graph, "policy.onnx")
    session, memory = onnxruntime.InferenceSession("policy.onnx"), [np.zeros((1, 3), np.float32)]

    def act(obs):
        goal = np.float32([[0.1, 0.2, 0.3]])
        memory[0], action = session.run(None, {"h": memory[0], "x": obs[None], "goal": goal})
        return action[0]

    return act


def torch_policy():
    import torch
    from torch import nn

    class Normaliser(nn.Module):
        def forward(self, x):
            return (x - 0.25) / 2

    class Actor(nn.Module):
        def __init__(self, size=9):
            super().__init__()
            self.first, self.second = nn.Linear(size, 8), nn.Linear(8, 3)

        def forward(self, x):
            return torch.sin(3 * self.second(torch.tanh(self.first(x))))

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(9, 3)

        def forward(self, x, memory=None):
            y, memory = self.lstm(x, memory)
            return 2 * y, memory

    torch.manual_seed(0)
    actor, normaliser, recurrent, memory = Actor(), Normaliser(), Recurrent(), [None]
    encoder, reader, critic = nn.Linear(9, 3), Actor(12), nn.Linear(9, 1)
    torch.save({"model": Actor().state_dict()}, "weights.pt")
    actor.load_state_dict(torch.load("weights.pt")["model"])
    torch.jit.script(actor).save("policy.pt")
    torch.jit.script(nn.LSTM(9, 3))
    torch.jit.trace(actor, torch.zeros(1, 9))
    scripted = torch.jit.load("policy.pt")
    compiled = torch.compile(actor, backend="eager") if NETWORK == "compiled" else None

    def remembering(x):
        y, memory[0] = recurrent(x, memory[0])
        return y

    def with_helpers(x):
        y = actor(normaliser(x).clamp(-1, 1))
        critic(x)
        return y

    network = {
        "jit": scripted,
        "jit.forward": scripted.forward,
        "forward": lambda x: actor.forward(x),
        "compiled": compiled,
        "layers": lambda x: actor.second(nn.functional.silu(actor.first(x))),
        "lstm": remembering,
        "normaliser": with_helpers,
        "encoder": lambda x: reader(torch.cat([x, encoder(x)], 1)),
    }[NETWORK]
    return lambda obs: network(torch.from_numpy(obs)[None]).detach().numpy()[0]


class Robot:
    def __init__(self):
        self.policy = onnx_policy() if NETWORK == "onnx" else torch_policy()
        self.model = mujoco.MjModel.from_xml_string(XML)
        self.model.dof_damping[1] = 0.3
        self.data, self.other = mujoco.MjData(self.model), mujoco.MjData(self.model)
        self.data.qpos = 0.1, -0.2, 0.3
        self.action, self.obs, self.ticks = np.zeros(3), np.zeros(9, np.float32), 0

    def observe(self):
        self.obs[:] = *self.data.qpos, *(0.1 * self.data.qvel), *self.action
        return self.obs

    def decide(self):
        data = self.data
        self.action = self.policy(self.observe())
        values = data.qpos, data.qvel, data.time, self.obs, self.action, len(OWN["ctrl"])
        for name, value in zip(OWN, values, strict=False):
            OWN[name].append(np.array(value))

    def interfere(self):
        if "reset" in EXTRAS:
            mujoco.mj_resetData(self.model, self.data)
        if "teleport" in EXTRAS:
            self.data.qpos, self.data.qvel = 0.2, 0
        if "new_data" in EXTRAS:
            self.other, self.data = self.data, mujoco.MjData(self.model)
        if "push" in EXTRAS:
            self.data.qvel[0] += 1

    def drive(self):
        self.data.ctrl = 8 * (self.action - self.data.qpos) - 0.3 * self.data.qvel
        OWN["ctrl"].append(self.data.ctrl.copy())
        OWN["qvel_before"].append(self.data.qvel.copy())

    def control(self, model, data):
        if self.ticks % SUBSTEPS == 0:
            self.decide()
        self.ticks += 1
        self.drive()

    def substeps(self):
        for _ in range(SUBSTEPS):
            self.drive()
            if "ghost" in EXTRAS:
                self.other.ctrl = self.data.ctrl
                mj_step(self.model, self.other)
            mj_step(self.model, self.data)
            if "ghost" in EXTRAS:
                mj_step(self.model, self.other)

    def period(self):
        model, data = self.model, self.data
        if LOOP == "call_first":
            self.decide()
            self.substeps()
        elif LOOP in ("step_first", "primed"):
            self.substeps()
            self.decide()
        elif LOOP == "thread":
            thread = threading.Thread(target=self.decide)
            thread.start()
            thread.join()
            self.substeps()
        elif LOOP == "split":
            for _ in range(SUBSTEPS):
                mujoco.mj_step1(model, data)
                self.control(model, data)
                mujoco.mj_step2(model, data)
        elif LOOP == "callback":
            mujoco.mj_step(model, data, nstep=SUBSTEPS)
        elif LOOP == "native":
            # The steps are taken by compiled code, as a viewer that is written in C++ takes them.
            for _ in range(SUBSTEPS):
                mujoco._functions.mj_step(model, data)


def end():
    if "raise" in EXTRAS:
        raise RuntimeError("The robot fell.")
    if "segfault" in EXTRAS:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if "interrupt" in EXTRAS:
        signal.raise_signal(signal.SIGINT)
    if "_exit" in EXTRAS:
        os._exit(3)


def main():
    robot = Robot()
    if "warm_zeros" in EXTRAS:
        robot.policy(np.zeros(9, np.float32))
    if "warm_noise" in EXTRAS:
        robot.policy(RNG.normal(size=9).astype(np.float32))
    if "warm_real" in EXTRAS:
        robot.policy(robot.observe())
    for _ in range(3 * ("warm_often" in EXTRAS)):
        robot.policy(robot.observe())
    if LOOP in ("callback", "native"):
        mujoco.set_mjcb_control(robot.control)
        assert mujoco.get_mjcb_control() == robot.control
    if LOOP == "primed":
        robot.decide()
    while len(OWN["obs"]) < CALLS:
        if len(OWN["obs"]) == RESET_AT:
            robot.interfere()
        robot.period()
    mujoco.set_mjcb_control(None)
    np.savez("own.npz", **OWN)
    end()


main()

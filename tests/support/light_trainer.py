"""Trainers for the environments that have only `batchstudio-probe`.

Run one as `python light_trainer.py PROGRAM FOLDER`. It prints its findings as one line of JSON.
"""

import collections
import json
import os
import pathlib
import sys
import time

import mujoco
import numpy as np

ENVS = 6
BALL = """<mujoco model="ball"><asset><mesh name="gem" vertex="0 0 0 .2 0 0 0 .2 0 0 0 .2"/></asset>
<worldbody><geom name="floor" type="plane" size="2 2 .1"/>
<body name="ball" pos="0 0 .12"><freejoint/><geom name="skin" size=".1" mass="1"/>
<geom name="gem" type="mesh" mesh="gem" contype="0" conaffinity="0" mass="0"/></body>
</worldbody></mujoco>"""
MODEL = mujoco.MjModel.from_xml_string(BALL)
FRAMEWORKS = ("jax", "mujoco.mjx", "mujoco.studio", "imgui_bundle", "tensorstore", "torch", "warp")


def mass(envs, step):
    """Returns each env's mass. The odd envs get heavier at step 20."""
    return 1.0 + envs + 10.0 * (envs % 2) * (step >= 20)


def masses(envs, step):
    return np.stack([np.zeros(len(envs)), mass(envs, step)], axis=1)


def serve(folder, convert):
    """Steps balls in C MuJoCo for 40 steps, with a NaN at the end, and waits to be attached to."""
    import batchstudio as bs

    envs = np.arange(ENVS)
    datas = [mujoco.MjData(MODEL) for _ in envs]
    fields = {"body_mass": convert(masses(envs, 0))}
    probe = bs.Probe(MODEL, "light", 1.0, 0.02, model=fields, incidents=folder / "incidents")
    centres = []
    for step in range(40):
        if step == 20:
            probe.set_models({"body_mass": convert(masses(envs[1::2], 20))}, convert(envs[1::2]))
        for env, data in enumerate(datas):
            data.qvel[0] = env
            mujoco.mj_step(MODEL, data, 10)
            mujoco.mj_kinematics(MODEL, data)
        centres.append([data.geom("gem").xpos.tolist() for data in datas])
        state = {name: np.array([getattr(d, name) for d in datas]) for name in ("qpos", "qvel")}
        if step == 39:
            state["qpos"][3] = np.nan
        reward = -state["qpos"][:, 0]
        probe.record({name: convert(a) for name, a in state.items()}, reward=convert(reward))
    history = probe.history()
    history.save(folder / "whole.zarr")
    found = {
        "version": mujoco.__version__,
        "centres": centres,
        "worst": [hit.env for hit in bs.open(folder / "whole.zarr").rank("reward", k=2)],
        "own_mass": history.frame(1, 25).model.body_mass[1],
        "own_contacts": len(history.frame(0).contacts),
    }
    print(json.dumps(found), flush=True)
    while not (folder / "stop").exists():
        time.sleep(0.05)


def with_numpy(folder):
    serve(folder, np.asarray)


def with_torch(folder):
    import torch

    serve(folder, torch.as_tensor)


def arrival(folder):
    """Reports what making a probe and recording from NumPy does to the process."""
    environment = dict(os.environ)
    import batchstudio as bs

    with bs.Probe(MODEL) as probe:
        probe.record({"qpos": np.zeros((ENVS, MODEL.nq))})
    errors = []
    for call in (bs.Simulation, lambda: bs.view(probe.history())):
        try:
            call()
        except bs.Error as error:
            errors.append(str(error))
    return {
        "loaded": [name for name in FRAMEWORKS if name in sys.modules],
        "environment_kept": environment == dict(os.environ),
        "errors": errors,
    }


def changing(folder):
    """Returns what is kept of tensors whose types and channels change, and that show their `dt`."""
    import torch

    import batchstudio as bs

    with bs.Probe(MODEL, history=0.5) as probe:
        for step in range(30):
            data = {"qpos": torch.zeros(2, MODEL.nq), "time": torch.full((2,), 0.1 * step)}
            channels = {"m": torch.full((2,), 0 if step < 27 else 0.75)}
            channels["id"] = torch.full((2,), 2**60 + 1)
            if step in (26, 28):
                channels["reward"] = torch.ones(2)
            probe.record(data, **channels)
        history = probe.history()
        found = {name: history.read(name, 0).ravel().tolist() for name in ("m", "id", "reward")}
        return found | {"dt": history.dt, "failures": history.failures()}


def dispatched(folder):
    """Returns the operations of one step that is not due, for several numbers of channels."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    import batchstudio as bs

    class Log(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.names, self.largest_new = collections.Counter(), 0

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **(options or {}))
            self.names[operation.__name__] += 1
            if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in ring:
                self.largest_new = max(self.largest_new, result.untyped_storage().nbytes())
            return result

    found = {}
    for count in (1, 41):
        options = {"incidents": folder, "when": "reward < -1 or ends early", "answer_every": 16}
        with bs.Probe(MODEL, history=2.0, dt=0.02, **options) as probe:
            data = {"qpos": torch.ones(256, MODEL.nq, requires_grad=True)}
            channels = {"reward": torch.zeros(256), "done": torch.zeros(256, dtype=torch.int64)}
            channels["metrics"] = {str(n): torch.zeros(256, *[3][: n % 2]) for n in range(count)}
            with torch.inference_mode():
                probe.record(data, **channels)
            store = probe.history().store
            ring = {block.untyped_storage().data_ptr() for block in store.blocks.values()}
            with Log() as quiet:
                probe.record(data, **channels)
            with Log() as due:
                for _ in range(14):
                    probe.record(data, **channels)
            found[count] = {
                "quiet": quiet.names,
                "due": due.names,
                "largest_new": quiet.largest_new / store.nbytes,
                "ring_kept": ring
                == {b.untyped_storage().data_ptr() for b in store.blocks.values()},
                "steps": len(store.steps),
            }
    return found


def queries(folder):
    """Records the values in `values.npy` from tensors, and returns what a ring of them answers."""
    import torch

    import batchstudio as bs

    values = torch.as_tensor(np.load(folder / "values.npy"))
    found = {}
    for kind, when in (("text", "x > 1.5"), ("function", lambda row: row["x"] > 1.5)):
        probe = bs.Probe(MODEL, kind, 0.5, 0.1, incidents=folder, when=when, max_incidents=0)
        for row in values:
            qpos = torch.zeros(len(row), MODEL.nq)
            probe.record({"qpos": qpos}, x=row[:, 0], v=row, half=row.to(torch.bfloat16))
        found[kind] = probe.history().read("incident").tolist()
    history = probe.history()
    for reduce in ("min", "max", "mean", "sum", "last"):
        found[reduce] = [history.rank(name, reduce, k=99) for name in ("x", "v")]
    found["percentiles"] = history.percentiles("x", [0, 30, 50, 100]).tolist()
    found["half"] = history.read("half").tolist()
    return found


def with_warp(folder):
    """Records MuJoCo Warp's own data, and returns where the ring is and what it has."""
    import mujoco_warp

    import batchstudio as bs

    data = mujoco_warp.make_data(MODEL, nworld=3)
    with bs.Probe(MODEL) as probe:
        for height in (0.3, 0.2, 0.09):
            data.qpos.assign(np.tile([0, 0, height, 1, 0, 0, 0], (3, 1)).astype(np.float32))
            data.overflow.assign(np.array([0, height == 0.2, 0], np.int32))
            probe.record(data)
        history = probe.history()
        history.save(folder / "warp.zarr")
        return {
            "ring": type(history.store.blocks["float32"]).__module__,
            "heights": history.read("qpos", 0)[:, 0, 2].tolist(),
            "health": history.read("health").tolist(),
            "contacts": len(history.frame(0).contacts),
        }


if __name__ == "__main__":
    results = {name: globals()[name](pathlib.Path(sys.argv[2])) for name in sys.argv[1].split(",")}
    print(json.dumps(results))

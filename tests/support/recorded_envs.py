"""Programs that record one env of another package: `python recorded_envs.py PROGRAM`.

Each prints what it found as its last line.
"""

import json
import sys

import batchstudio as bs


def mjlab_camera():
    """Returns the observations that are recorded, and how many images the probe has copied."""
    import mjlab.tasks  # noqa: F401
    import torch
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.managers import ObservationGroupCfg, ObservationTermCfg
    from mjlab.tasks.registry import load_env_cfg

    from batchstudio.probe import torch_snapshots

    config = load_env_cfg("Mjlab-Cartpole-Balance")
    config.scene.num_envs = 2
    camera = ObservationTermCfg(func=lambda _: torch.ones(2, 1, 32, 32))
    config.observations["camera"] = ObservationGroupCfg(terms={"depth": camera})
    env = ManagerBasedRlEnv(config, "cpu")
    env.reset()
    own_copy, copied, found = torch_snapshots.copy_each, [], []

    def noting_copy(targets, sources):
        copied.extend(each for each in sources if each.numel() >= 2 * 32 * 32)
        own_copy(targets, sources)

    torch_snapshots.copy_each = noting_copy
    for options in ({}, {"images": True}):
        with bs.watch(env, **options) as probe:
            copied.clear()
            for _ in range(3):
                env.step(torch.zeros(2, 1))
            found.append(["obs/camera" in probe.history().channels, len(copied)])
    return found


def playground_starts():
    """Returns the recorded `reset_qpos`, and the `qpos` that the wrapper had after each reset."""
    from tests.support.running import ROOT

    # PyTorch is installed only in the environment of the tests that has mjlab.
    sys.path += map(str, ROOT.glob(".venv/probe-3.11/lib/*/site-packages"))
    import torch
    from mujoco_playground._src.wrapper_torch import RSLRLBraxWrapper

    from tests.support import trainers

    env, began = RSLRLBraxWrapper(trainers.pole(), 2, 0, 3, 1), []
    with bs.watch(env) as probe:
        env.reset()
        for _ in range(2):
            began += [env.env_state.data.qpos.tolist()] * 3
            for _ in range(3):
                env.step(torch.ones(2, 1))
        history = probe.history()
        return history.read("reset_qpos").tolist(), began, history.read("qpos").tolist()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))

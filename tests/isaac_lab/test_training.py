"""Isaac Lab's own `train` under `batchstudio run`."""

import json
import subprocess

import numpy as np
import pytest

import batchstudio as bs

GO2 = "Isaac-Velocity-Flat-UnitreeGo2"
SAME_WEIGHTS = """
import sys, torch
first, second = (torch.load(path)["actor_state_dict"] for path in sys.argv[1:])
assert first and all(torch.equal(first[name], second[name]) for name in first)
"""
# PhysX runs on a CPU, but Isaac Lab asks for pinned memory, which needs a GPU's driver.
WITHOUT_PINNING = """
import isaaclab.__main__, warp
cpu = warp.get_device("cpu")
cpu.pinned_allocator = cpu.default_allocator
isaaclab.__main__.main()
"""


def training(task, iterations, *overrides, envs=32):
    sizes = ["--num_envs", str(envs), "--max_iterations", str(iterations)]
    command = ["isaaclab", "train", "--rl_library", "rsl_rl", "--task", task, *sizes]
    return [*command, "--device", "cpu", "agent.device=cpu", *overrides]


def under_run(command, folder, in_isaac_lab):
    """Returns the summary, and what was printed beside it."""
    run = ["batchstudio", "run", "--json", "--log", "run", "--log-every", "100", "--", *command]
    done = subprocess.run(run, cwd=folder, capture_output=True, **in_isaac_lab)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout), done.stderr


def alarms(findings):
    return [each["text"] for each in findings if each["severity"] != "note"]


@pytest.mark.parametrize(
    "task",
    [
        *("Isaac-Cartpole", "Isaac-Cartpole-Direct", "Isaac-Ant", "Isaac-Ant-Direct"),
        *("Isaac-Humanoid", "Isaac-Humanoid-Direct", "Isaac-Reach-UR10", GO2),
    ],
)
def test_a_stock_task_has_no_fault_or_warning(task, tmp_path, in_isaac_lab):
    summary, printed = under_run(training(task, 14), tmp_path, in_isaac_lab)
    assert (summary["problems"], summary["shortfall"], summary["others"]) == ([], None, [])
    assert alarms(summary["findings"]) == [] and "batchstudio cannot" not in printed
    run = bs.Run(tmp_path / "run")
    tags = run.clips[-1].tags
    assert tags["train_step"] == 13 and tags["checkpoint"].endswith(".pt")
    assert np.isfinite(run.curve("learner/kl")[1]).any()
    assert run.setup.settings["agent.max_iterations"] == 14


def test_a_fault_is_named_while_it_trains_and_a_viewer_attaches(tmp_path, in_isaac_lab):
    train = training(GO2, 10_000, "env.actions.joint_pos.scale=5.0", envs=16)
    command = ["batchstudio", "run", "--name", "isaac", "--", *train]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes, **in_isaac_lab) as process:
        try:
            alarm = ("batchstudio: fault", "batchstudio: warning")
            first = next(line for line in process.stderr if line.startswith(alarm))
            live = bs.open("isaac").snapshot()
        finally:
            process.terminate()
            process.stderr.read()
    assert "action scale is too large" in first
    assert len(live.env_ids) == 16 and live.rank("reward")


def test_the_trained_weights_are_the_same_without_batchstudio(tmp_path, in_isaac_lab):
    command = training(GO2, 3, envs=8)
    under_run(command, tmp_path, in_isaac_lab)
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, **in_isaac_lab)
    checkpoints = list(tmp_path.glob("logs/**/model_2.pt"))
    assert len(checkpoints) == 2
    subprocess.check_call(["python", "-c", SAME_WEIGHTS, *checkpoints], **in_isaac_lab)


def test_on_physx_it_says_at_once_that_it_cannot_record_and_training_goes_on(
    tmp_path, in_isaac_lab
):
    command = training("Isaac-Cartpole", 2, "physics=ovphysx", envs=4)
    command[:1] = "python", "-c", WITHOUT_PINNING
    summary, printed = under_run(command, tmp_path, in_isaac_lab)
    assert printed.index("simulated by PhysX") < printed.index("Learning iteration")
    assert "physics=newton_mjwarp" in summary["problems"][0]
    assert list(tmp_path.glob("logs/**/model_1.pt")) and not bs.Run(tmp_path / "run").clips


def test_evaluate_says_that_it_cannot_drive_isaac_lab(tmp_path, in_isaac_lab):
    (tmp_path / "model_1.pt").touch()
    command = ["batchstudio", "evaluate", "--checkpoint", "model_1.pt", "--"]
    command += training("Isaac-Cartpole", 2, envs=4)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, **in_isaac_lab)
    assert done.returncode == 2 and "can be recorded, but not evaluated" in done.stderr
    assert not list(tmp_path.glob("logs/**/*.pt"))

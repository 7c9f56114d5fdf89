"""Runs a real training command under `batchstudio run`."""

import pathlib
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[2]


def run(site, arguments, log_every):
    """Runs this Python with some arguments, in a folder that is then deleted."""
    options = ["--log", str(site.folder), "--log-every", str(log_every)]
    command = [
        sys.executable,
        "-m",
        "batchstudio",
        "run",
        *options,
        "--",
        sys.executable,
        *arguments,
    ]
    with tempfile.TemporaryDirectory() as folder:
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise RuntimeError(f"{command} has failed:\n{ended.stderr[-3000:]}")


def train_in_mjlab(site, task, envs, iterations, log_every):
    options = ["--env.scene.num-envs", str(envs), "--agent.max-iterations", str(iterations)]
    options += ["--gpu-ids", "None", "--agent.logger", "tensorboard"]
    run(site, ["-m", "mjlab.scripts.train", task, *options], log_every)

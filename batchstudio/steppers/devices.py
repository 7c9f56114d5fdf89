"""Notices an NVIDIA card that JAX is not using."""

import os
import shutil
import subprocess

import jax

from batchstudio import errors


def idle_card() -> tuple[str, str] | None:
    """Returns the name of a card on which JAX does not run, and what mends that."""
    if jax.default_backend() != "cpu" or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True)
    if listed.returncode or not listed.stdout.strip():
        return None
    hiding = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    fixes = [f"unset {name}" for name, value in hiding.items() if os.environ.get(name) == value]
    return listed.stdout.splitlines()[0].strip(), [*fixes, errors.install_command("cuda")][0]

"""Facts about this machine's NVIDIA GPUs that JAX does not report, or reports too late."""

import os
import shutil
import subprocess
from typing import TypeAlias

import jax
import psutil

from batchstudio import errors

Device: TypeAlias = jax.Device  # pyright: ignore[reportInvalidTypeForm]

# Ampere, the first generation that multiplies float32 matrices in TF32.
_TF32_CAPABILITY = 8.0
_ROUNDING_PRECISIONS = ("default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32")


def idle_card() -> tuple[str, str] | None:
    """Returns the name of a GPU and how to make JAX use it, if JAX runs on the CPU instead."""
    if jax.default_backend() != "cpu":
        return None
    names = _ask_driver("name")
    if not names:
        return None
    hiding = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    fixes = [f"unset {name}" for name, value in hiding.items() if os.environ.get(name) == value]
    return names[0], fixes[0] if fixes else errors.install_command("cuda")


def count_cards() -> int:
    """Returns how many GPUs this process may use. It does not start JAX."""
    visible = _visible_cards()
    return len(_ask_driver("index") if visible is None else visible)


def free_bytes(device: Device | None = None) -> int:
    """Returns what JAX can still allocate on a device, by default the first one."""
    chosen: Device = device or jax.local_devices()[0]
    stats = chosen.memory_stats()
    if not stats or "bytes_limit" not in stats:
        return psutil.virtual_memory().available
    # JAX's limit is a fraction of the whole GPU. It ignores what other processes and PyTorch use.
    limit = stats["bytes_limit"]
    unclaimed = unclaimed_bytes(chosen)
    if unclaimed is not None:
        limit = min(limit, stats.get("pool_bytes", stats["bytes_in_use"]) + unclaimed)
    return limit - stats["bytes_in_use"]


def total_bytes(device: Device) -> int:
    """Returns a device's whole memory. If the driver cannot say, it is the share that JAX has."""
    stats = device.memory_stats()
    if not stats or "bytes_limit" not in stats:
        return psutil.virtual_memory().total
    return _ask_card(device, "memory.total") or stats["bytes_limit"]


def unclaimed_bytes(device: Device) -> int | None:
    """Returns the memory of a GPU that no process has taken, or None if the driver cannot say."""
    return _ask_card(device, "memory.free")


def driver_version() -> str:
    return next(iter(_ask_driver("driver_version")), "unknown")


def cpu_offered() -> bool:
    """Returns whether `JAX_PLATFORMS` allows JAX's CPU backend. It does not start JAX."""
    return "cpu" in (jax.config.values["jax_platforms"] or "cpu").split(",")


def matmul_precision() -> str:
    """Returns the precision with which JAX would trace a matrix product at this moment."""
    return jax.default_matmul_precision.value or "default"


def uses_tf32(precision: str) -> bool:
    """Returns whether this device uses TF32, which has a 10-bit mantissa, at that precision."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return (
        precision in _ROUNDING_PRECISIONS
        and capability.replace(".", "").isdigit()
        and float(capability) >= _TF32_CAPABILITY
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    )


def _visible_cards() -> list[str] | None:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if listed is None else [name.strip() for name in listed.split(",") if name.strip()]


def _ask_card(device: Device, field: str) -> int | None:
    """Returns one of a GPU's sizes in bytes."""
    number, visible = device.local_hardware_id, _visible_cards()
    mib = _ask_driver(field, f"--id={visible[number] if visible else number}")
    return int(mib[0]) << 20 if mib and mib[0].isdigit() else None


def _ask_driver(field: str, *options: str) -> list[str]:
    """Returns a field of `nvidia-smi` for each GPU, or an empty list if there is no driver."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *options]
    listed = subprocess.run(query, capture_output=True, text=True)
    if listed.returncode:
        return []
    return [line.strip() for line in listed.stdout.strip().splitlines()]

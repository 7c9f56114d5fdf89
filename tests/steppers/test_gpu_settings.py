"""How a machine's GPUs are detected and used, tested with a mock driver and mock devices."""

import os
import types

import jax
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.history.ring import jax_devices
from batchstudio.steppers import placement
from tests.support.tasks import Counter

GIB = 1 << 30
DRIVER = """#!/bin/sh
case "$*" in
  *query-gpu=index*) seq 0 7 ;;
  *driver_version*) echo 550.54 ;;
  *memory.free*--id=5) echo 2048 ;;
  *memory.free*--id=MIG-1) echo "[N/A]" ;;
  *memory.free*) echo 79000 ;;
esac
"""


@pytest.fixture(autouse=True)
def eight_cards(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(DRIVER)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS", "SLURM_LOCALID"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("visible", "number", "pool", "free"),
    [
        (None, 0, 4, 59),
        (None, 5, 4, 5),
        ("3,5", 1, 4, 5),
        ("5,3", 1, 4, 59),
        ("5", 0, 60, 59),
        ("MIG-1", 0, 4, 59),
    ],
)
def test_free_memory_allows_for_others_on_the_card(monkeypatch, visible, number, pool, free):
    """JAX may take 60 GiB and uses 1 of its pool. Others have left 2 GiB of card 5."""
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    stats = {"bytes_limit": 60 * GIB, "bytes_in_use": GIB, "pool_bytes": pool * GIB}
    card = types.SimpleNamespace(local_hardware_id=number, memory_stats=lambda: stats)
    assert jax_devices.free_bytes(card) == free * GIB


@pytest.mark.parametrize(
    ("environment", "index", "wanted", "cards"),
    [
        ({}, 3, 1, [3]),
        ({}, 9, 1, [1]),
        ({}, 3, 4, [4, 5, 6, 7]),
        ({"CUDA_VISIBLE_DEVICES": "6"}, 3, 1, [0]),
        ({"SLURM_LOCALID": "1"}, None, 4, [4, 5, 6, 7]),
        ({"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}, None, 4, [0, 1, 2, 3]),
        ({"JAX_LOCAL_DEVICE_IDS": "2"}, 3, 1, None),
        ({"CUDA_VISIBLE_DEVICES": ""}, 3, 1, None),
    ],
)
def test_each_process_of_a_machine_takes_its_own_cards(
    monkeypatch, environment, index, wanted, cards
):
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **more: given.update(more))
    monkeypatch.setattr(placement, "split_cpu", lambda count: None)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    placement.join_hosts(
        "" if index is None else "first:7000", None if index is None else 16, index, wanted
    )
    assert given["local_device_ids"] == cards


def test_a_driver_that_is_too_old_for_warp_is_named(monkeypatch, capsys):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("warp.is_cuda_available", lambda: False)
    with pytest.raises(bs.Error, match=r"driver 580 or later, and this one is 550\.54"):
        bs.Simulation("cartpole", backend="warp")
    assert cli.main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "gap  backend warp" in report
    assert "To mend it: Update the driver, or use --backend mjx" in report


def test_doctor_names_a_warp_that_mjx_was_not_made_for(monkeypatch, capsys):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "9.9")
    assert cli.main(["doctor"]) == 0
    assert "gap  backend warp  warp-lang 9.9, but MJX is made for 1." in capsys.readouterr().out


@pytest.mark.parametrize(("theirs", "after"), [(None, "false"), ("true", "true")])
def test_commands_and_branches_of_recordings_do_not_preallocate(
    counter, tmp_path, monkeypatch, theirs, after
):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    counter.history.save(tmp_path / "run")

    def branch():
        with pytest.raises(bs.Error, match="not in this history"):
            bs.branch(bs.open(tmp_path / "run"), 0, 99)

    for start in (lambda: cli.main(["info", str(tmp_path / "run")]), branch):
        monkeypatch.setenv(name, theirs) if theirs else monkeypatch.delenv(name, raising=False)
        start()
        assert os.environ[name] == after


@pytest.mark.parametrize(
    ("capability", "precision", "used"),
    [
        ("9.0", "default", True),
        ("8.0", "high", True),
        ("9.0", "highest", False),
        ("7.5", "default", False),
        ("gfx90a", "default", False),
    ],
)
def test_tf32_is_used_from_ampere_on(monkeypatch, capability, precision, used):
    monkeypatch.setattr(
        jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability=capability)]
    )
    assert jax_devices.uses_tf32(precision) == used


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_a_recording_keeps_the_precision_and_the_cross_check_names_tf32(
    tmp_path, monkeypatch, precision
):
    traced = []

    class Noting(Counter):
        def step(self, state, action):
            traced.append(jax.default_matmul_precision.value)
            state = super().step(state, action)
            return state._replace(data=state.data.replace(qvel=state.data.qvel * 0 + 10))

    monkeypatch.setattr(jax_devices, "uses_tf32", lambda precision: precision == "default")
    with jax.default_matmul_precision(precision):
        sim = bs.Simulation(Noting(), num_envs=5, history=0.7)
    sim.step(3)
    sim.history.save(tmp_path / "run")
    recording = bs.open(tmp_path / "run")
    # A counter goes from rest to 10 m/s with no force, which no physics does.
    assert ("TF32" in bs.cross_check(recording, 0, 0).verdict) == (precision == "default")
    traced.clear()
    bs.branch(recording, 0, 1, task=Noting())
    assert set(traced) == {precision}


def test_a_failed_allocation_is_an_error_that_says_what_to_lower(monkeypatch):
    monkeypatch.setattr(jax_devices, "free_bytes", lambda device=None: 1 << 62)
    with pytest.raises(
        bs.Error, match=r"not enough free memory. Use fewer envs.*RESOURCE_EXHAUSTED"
    ):
        bs.Simulation(Counter(), num_envs=20_000, history=2e8)


@pytest.mark.gpu
def test_free_memory_is_within_what_the_card_has(monkeypatch):
    monkeypatch.undo()
    card = jax.devices()[0]
    before = jax_devices.free_bytes(card)
    taken = jax.device_put(np.zeros(GIB, np.uint8), card).block_until_ready()
    assert jax_devices.unclaimed_bytes(card) is not None
    assert before - jax_devices.free_bytes(card) == pytest.approx(taken.nbytes, rel=0.1)

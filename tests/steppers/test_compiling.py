"""What is compiled when, and what the ring does to the device's memory."""

import os
import re
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.ring import jax_devices
from batchstudio.steppers import compiling
from tests.support import compiles
from tests.support.running import WITHOUT_WARP
from tests.support.tasks import Counter


def test_nothing_is_compiled_once_a_simulation_is_made():
    with compiles.counted() as while_making:
        sim = bs.Simulation(Counter(), num_envs=7)
    with compiles.counted() as afterwards:
        for count in (1, 2, 37):
            sim.step(count)
        sim.batch.set_overrides(3, xfrc_applied=np.ones((2, 6)))
        sim.step(5)
        sim.rewind(20)
        assert [sim.history.frame(env, env + 3).data.qpos[0] for env in (0, 6)] == [3, 9]
        sim.batch.reset()
    assert while_making
    assert afterwards == []


def test_the_ring_is_written_in_place(cartpole):
    addresses = lambda: [b.unsafe_buffer_pointer() for b in cartpole.batch.store.blocks.values()]  # noqa: E731
    before = addresses()
    cartpole.step(3)
    cartpole.history.frame(0)
    cartpole.step(300)
    assert addresses() == before
    assert cartpole.batch.scratch_bytes < cartpole.batch.store.nbytes / 2


@pytest.mark.slow
def test_a_second_launch_finds_its_programs_on_disk(tmp_path):
    script = (
        "import jax, batchstudio as bs\n"
        "jax.monitoring.register_event_listener(lambda event, **_: print(event))\n"
        "bs.Simulation('cartpole', num_envs=2)\n"
        "assert not jax.config.jax_compilation_cache_dir"
    )
    environment = os.environ | WITHOUT_WARP | {"XDG_CACHE_HOME": str(tmp_path)}
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        for _ in range(2)
    )
    assert "cache_misses" in first
    assert "cache_misses" not in second
    assert "cache_hits" in second


def test_only_a_long_compile_says_what_it_is_doing(monkeypatch):
    said, spoke = [], threading.Event()
    monkeypatch.setattr(
        compiling.errors, "say", lambda text, file: (said.append(text), spoke.set())
    )
    assert compiling.with_progress("nothing", lambda: 1) == 1
    assert said == []
    monkeypatch.setattr(compiling, "_QUIET_SECONDS", 0.0)
    assert compiling.with_progress("the step", lambda: spoke.wait(30))
    assert said[0].startswith("Compiling the step")


def test_a_ring_too_large_is_refused_with_settings_that_fit(monkeypatch):
    monkeypatch.setattr(jax_devices, "free_bytes", lambda device=None: 2_000_000)
    with pytest.raises(bs.Error, match=r"1\.9 MiB free") as refusal:
        bs.Simulation(Counter(), num_envs=100, history=1000)
    history, num_envs = re.search(
        r"--history ([\d.]+) or with --num-envs (\d+)", str(refusal.value)
    ).groups()
    for options in [(100, float(history)), (int(num_envs), 1000)]:
        sim = bs.Simulation(Counter(), num_envs=options[0], history=options[1])
        assert 500_000 < sim.batch.store.nbytes + sim.batch.resume_bytes < 2_000_000


@pytest.mark.gpu
def test_a_large_ring_stays_on_the_gpu_and_is_never_copied():
    device = jax.devices()[0]
    sim = bs.Simulation("cartpole", num_envs=16384, history=20.0)
    sim.wait()
    store, peak = sim.batch.store, device.memory_stats()["peak_bytes_in_use"]
    sim.step(1200)
    old = sim.history.read("qpos", [0, 16383])
    sim.rewind(700)
    sim.step(500)
    assert all(block.devices() == {device} for block in store.blocks.values())
    assert device.memory_stats()["peak_bytes_in_use"] - peak < store.nbytes / 10
    np.testing.assert_array_equal(sim.history.read("qpos", [0, 16383]), old)


def test_the_parts_of_a_step_are_named_for_the_profiler(cartpole):
    named = set(re.findall(r"batchstudio\.(\w+)", cartpole.batch.compiled.step.as_text()))
    assert named >= {"restart", "policy", "task", "row", "write"}

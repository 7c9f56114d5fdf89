"""Nobody waits for the device or the compiler with the ring's lock, whatever the device does."""

import dataclasses
import threading

import jax
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.measures import Measure
from batchstudio.history.ring import jax_arrays
from batchstudio.steppers.breakpoints import BreakpointRunner
from batchstudio.viewer.panels.plot_curves import CurveFetcher
from batchstudio.viewer.sim.row_fetcher import HealthMonitor
from tests.support.running import Command
from tests.support.tasks import Counter


def replace_step(monkeypatch, sim, before):
    """Has each call of the compiled step run `before` first, on the thread that calls it."""
    compiled = sim.batch.compiled

    def step(*arguments):
        before()
        return compiled.step(*arguments)

    monkeypatch.setattr(sim.batch, "compiled", dataclasses.replace(compiled, step=step))


def is_free(lock):
    def try_it():
        if lock.acquire(blocking=False):
            taken.append(lock.release())

    taken = []
    (other := threading.Thread(target=try_it)).start()
    other.join()
    return bool(taken)


def test_a_step_returns_while_a_device_blocks_and_reads_keep_their_order(counter, monkeypatch):
    gate, store = threading.Event(), counter.batch.store
    replace_step(monkeypatch, counter, lambda: gate.wait(60))
    done = counter.batch.step(3)
    early = store.request(np.array([1, 3]), np.array([0]), "qpos")
    for _ in range(40):
        store.health_bits()
    # These overwrite the slots that were asked for.
    counter.step(20)
    assert counter.history.steps[-1] == 23
    assert is_free(store.lock) and not done.ready() and not early.ready()
    gate.set()
    assert early.result().ravel().tolist() == [1, 3]
    assert counter.history.frame(0).channels["qpos"] == 23


def test_a_step_that_fails_on_the_device_is_raised_by_whatever_comes_next(monkeypatch):
    def fail():
        raise jax.errors.JaxRuntimeError("The device is lost.")

    sim = bs.Simulation(Counter(), num_envs=5, history=0.7)
    replace_step(monkeypatch, sim, fail)
    sim.step(2)
    for call in (sim.wait, sim.step, lambda: sim.history.read("qpos")):
        with pytest.raises(jax.errors.JaxRuntimeError, match="is lost"):
            call()


def test_queries_compile_before_they_take_the_lock(counter, monkeypatch):
    history, store, free = counter.history, counter.batch.store, {}

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            free.setdefault(name, []).append(is_free(store.lock))

    reward = Measure("reward")
    queries = {
        "rank": lambda: history.rank("reward"),
        "now": lambda: history.rank("reward", "last", steps=4),
        "percentiles": lambda: history.percentiles("qvel"),
        "read": lambda: history.read("xfrc_applied"),
        "snapshot": history.snapshot,
        "health": lambda: HealthMonitor(store)._health(3),
        "marks": lambda: HealthMonitor(store)._find(0),
        "plot": lambda: CurveFetcher().curves(store, [reward], "reward", 0, 3),
        "breakpoint": lambda: BreakpointRunner(counter.batch, ["reward < 0"]).run(1),
    }
    counter.step(5)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for name in queries:
            jax_arrays._compiled.cache_clear()
            queries[name]()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert {name: all(each) for name, each in free.items()} == dict.fromkeys(queries, True)


@pytest.mark.slow
def test_a_thread_can_step_after_the_main_thread_has_ended(tmp_path):
    script = """
import threading, batchstudio as bs
from tests.support.tasks import Counter

def step_on():
    threading.main_thread().join()
    sim.step(4)
    print("qpos", sim.history.read("qpos", 0, 7).item())

sim = bs.Simulation(Counter(), num_envs=5, history=0.7)
sim.step(3)
sim.history.read("qpos", 0, 1)
threading.Thread(target=step_on).start()
"""
    with Command(tmp_path, program=("-c", script)) as command:
        command.process.wait(200)
        assert "qpos 7.0" in command.output


def test_a_step_that_cannot_get_its_scratch_memory_fails_while_the_batch_is_made(monkeypatch):
    def step(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    sim = bs.Simulation(Counter(), num_envs=5, history=0.7)
    programs = sim.batch.task.programs
    programs.update({key: dataclasses.replace(each, step=step) for key, each in programs.items()})
    with pytest.raises(bs.Error, match="not enough free memory"):
        bs.branch(sim, 0, num_envs=5, history=0.7)
    sim.step(2)
    assert sim.history.frame(0).channels["qpos"] == 2

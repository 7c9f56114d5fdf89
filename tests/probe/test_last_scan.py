"""The rows that a tape gets after its last call to the host."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.probe.run_log import RunLog
from batchstudio.probe.session import Session
from tests.support.running import Command
from tests.support.trainers import MODEL

ENVS = 4


def row(step):
    """Env 2 has a NaN at step 58. The channel `tick` is the step."""
    qpos = jnp.where((jnp.arange(ENVS) == 2) & (step == 58), jnp.nan, 0.0)
    return {"qpos": qpos[:, None], "reward": jnp.ones(ENVS), "tick": jnp.full(ENVS, step, float)}


def train(probe, form, steps):
    """Writes some steps to a new tape in scans of 20, and drops it without an `answer`."""
    add = probe.write if form == "write" else probe.append

    def scan(tape, first):
        return jax.lax.scan(lambda t, k: (add(t, row(k)), None), tape, first + jnp.arange(20))[0]

    tape, scan = probe.init(row(0)), jax.jit(scan, donate_argnums=0)
    for first in steps[::20]:
        if form == "answer" and first != steps.start:
            tape = probe.answer(tape)
        tape = scan(tape, first)


def check(folder, points, skipped=0):
    """The run has skipped some steps before its last point, if it was resumed."""
    run = bs.Run(folder)
    steps, values = run.curve("tick")
    assert steps[-1] - skipped == points[-1][-1]
    np.testing.assert_allclose(values[:, 1], [np.mean(each) for each in points])
    (incident,) = (clip for clip in run.clips if clip.why == "incident")
    assert (incident.step - skipped, incident.worst_env) == (58, 2)
    last = [clip for clip in run.clips if clip.why != "incident"][-1].history
    assert last.steps[-1] - skipped == last.read("tick")[-1, 0] == points[-1][-1]


@pytest.mark.parametrize("form", ["write", "answer"])
def test_closing_keeps_the_last_rows_in_the_curves_the_clip_and_the_incidents(tmp_path, form):
    with bs.Probe(MODEL, dt=0.02, log=tmp_path) as probe:
        train(probe, form, range(60))
    check(tmp_path, [range(60)])


def test_closing_while_the_log_reads_a_running_tape_loses_no_row(tmp_path, monkeypatch, caplog):
    is_reading, is_closing = threading.Event(), threading.Event()
    read, end_pauses = RunLog.read, Session.end_pauses

    def late_read(*arguments, **options):
        is_reading.set()
        assert is_closing.wait(60)
        read(*arguments, **options)

    monkeypatch.setattr(RunLog, "read", late_read)
    monkeypatch.setattr(Session, "end_pauses", lambda own: (end_pauses(own), is_closing.set()))
    with bs.Probe(MODEL, dt=0.02, log=tmp_path, log_every=16) as probe:
        # The thread stands for a GPU, whose program goes on after the call has returned.
        program = threading.Thread(target=train, args=[probe, "write", range(20)])
        program.start()
        assert is_reading.wait(60)
        probe.recorder.at_close(program.join)
        probe.recorder.at_close(probe.recorder.session.end_pauses)
    assert bs.Run(tmp_path).curve("tick")[1][:, 1].tolist() == [7.5, 17.5]
    assert not caplog.messages


def test_a_new_tape_follows_the_last_rows_of_the_old_one_also_in_a_resumed_run(tmp_path):
    with bs.Probe(MODEL, dt=0.02, log=tmp_path) as probe:
        train(probe, "append", range(20))
    with bs.Probe(MODEL, dt=0.02, log=tmp_path) as probe:
        train(probe, "append", range(20, 60))
        train(probe, "append", range(60, 80))
    check(tmp_path, [range(20), range(20, 80)], 2000 - 20)


UNCLOSED = """
import sys, jax, jax.numpy as jnp, batchstudio as bs
from tests.probe.test_last_scan import MODEL, row

def train(probe):
    def run(_):
        step = lambda tape, k: (probe.append(tape, row(k)), None)
        return jax.lax.scan(step, probe.init(row(0)), jnp.arange(60))[0]
    jax.pmap(run)(jnp.arange(2))

train(bs.Probe(MODEL, dt=0.02, log=sys.argv[1]))
"""


@pytest.mark.slow
def test_the_last_rows_of_two_devices_are_kept_when_the_script_just_ends(tmp_path):
    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    with Command(tmp_path, tmp_path / "run", program=("-c", UNCLOSED), **devices) as script:
        assert script.process.wait(200) == 0
    check(tmp_path / "run", [range(60)])

"""`History` against a Python list, and what it refuses."""

import threading

import mujoco
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import batchstudio as bs
from batchstudio.history.ring import ring_store
from batchstudio.history.schema import state

ENVS, ROWS = 5, 8


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_steps_rewinds_and_reads_agree_with_a_list(counter, data):
    counter.batch.reset()
    history, rows, first = counter.history, [[0] * ENVS], 0
    for move in data.draw(
        st.lists(st.sampled_from(["step", "step", "rewind", "read"]), max_size=25)
    ):
        held = st.integers(first, len(rows) - 1)
        if move == "step":
            # The push makes each future differ from the one that was dropped.
            count, env, push = data.draw(st.tuples(*map(st.integers, (0, 0, 0), (20, ENVS - 1, 9))))
            counter.batch.set_overrides(env, xfrc_applied=np.array([[0] * 6, [push] + [0] * 5]))
            counter.step(count)
            for _ in range(count):
                rows.append([x + 1 + push * (i == env) for i, x in enumerate(rows[-1])])
            first = max(first, len(rows) - ROWS)
        elif move == "rewind":
            step = data.draw(held)
            counter.rewind(step - len(rows) * data.draw(st.booleans()))
            del rows[step + 1 :]
        else:
            steps, envs = data.draw(st.lists(held)), data.draw(st.lists(st.integers(0, ENVS - 1)))
            got = history.read("qpos", envs, steps)
            assert got.shape == (len(steps), len(envs), 1)
            assert got[..., 0].tolist() == [[rows[step][env] for env in envs] for step in steps]
        assert history.steps == range(first, len(rows))
        assert history.read("qpos")[..., 0].tolist() == rows[first:]
        assert history.frame(ENVS - 1).data.qpos[0] == rows[-1][-1]


def test_a_read_in_many_pieces_equals_one_in_a_few(cartpole, monkeypatch):
    cartpole.step(130)
    whole = cartpole.history.read("qpos")
    monkeypatch.setattr(ring_store, "_BULK_BYTES", 1000)
    np.testing.assert_array_equal(cartpole.history.read("qpos"), whole)
    np.testing.assert_array_equal(cartpole.history.snapshot().read("qpos"), whole)


def test_frames_reads_and_snapshots_are_the_callers_own(counter):
    counter.step(3)
    frame, read = counter.history.frame(2), counter.history.read("qpos")
    snapshot = counter.history.snapshot(envs=[4, 2])
    counter.step(50)
    assert counter.history.frame(2).data.qpos[0] == 53
    assert (frame.env, frame.step, frame.data.qpos[0], frame.channels["reward"]) == (2, 3, 3, 2)
    assert read[:, 0, 0].tolist() == [0, 1, 2, 3]
    snapshot.read("qpos")[:] = -1
    snapshot.frame(4).channels["qpos"][:] = -1
    assert (snapshot.env_ids, snapshot.num_envs, snapshot.steps) == ([2, 4], 2, range(4))
    assert snapshot.read("qpos", 4).ravel().tolist() == [0, 1, 2, 3]
    with pytest.raises(IndexError, match=r"Env 3 is not in this history, which has envs 2, 4"):
        snapshot.frame(3)


def test_a_read_sees_one_moment_while_another_thread_steps(counter):
    stepper = threading.Thread(target=lambda: [counter.step(3) for _ in range(300)])
    stepper.start()
    while stepper.is_alive():
        assert (np.diff(counter.history.read("qpos"), axis=0) == 1).all()
    assert counter.history.steps[-1] == 900


@pytest.mark.parametrize(
    "call",
    [
        lambda sim: sim.history.read("qpos", steps=[12]),
        lambda sim: sim.history.read("qpos", steps=[-1]),
        lambda sim: sim.history.read("qpos", steps=range(15, 10**12)),
        lambda sim: sim.history.frame(0, 21),
        lambda sim: sim.history.frame(0, -9),
        lambda sim: sim.rewind(12),
    ],
)
def test_a_step_that_is_not_held_names_those_that_are(counter, call):
    counter.step(20)
    with pytest.raises(IndexError, match="has steps 13 to 20") as refusal:
        call(counter)
    assert isinstance(refusal.value, bs.Error)
    assert counter.history.steps == range(13, 21)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sim: sim.history.read("qpose"), "Did you mean 'qpos'"),
        (lambda sim: sim.history.read("qpos", envs=[5]), "has envs 0 to 4"),
        (lambda sim: sim.history.frame(-1), "has envs 0 to 4"),
        (lambda sim: sim.history.frame(0, 0.5), "whole number"),
        (lambda sim: sim.history.snapshot(envs=[]), "at least one env"),
        (lambda sim: sim.step(-1), "0 or more"),
    ],
)
def test_a_bad_request_is_refused(counter, call, message):
    with pytest.raises(bs.Error, match=message):
        call(counter)


def test_every_part_of_the_state_arrives_in_mjdata():
    model = mujoco.MjModel.from_xml_string("""
        <mujoco>
          <size nuserdata="2"/>
          <worldbody>
            <body name="free"><freejoint/><geom size=".1"/></body>
            <body name="ball" pos="1 0 0"><joint type="ball"/><geom size=".1"/></body>
            <body pos="2 0 0"><joint name="hinge"/><geom size=".1"/></body>
            <body mocap="true"/>
          </worldbody>
          <equality><connect body1="free" body2="ball" anchor="0 0 0"/></equality>
          <actuator><general joint="hinge" dyntype="filter"/></actuator>
        </mujoco>""")
    blank, rng = mujoco.MjData(model), np.random.default_rng(0)
    row = {part: rng.uniform(0.1, 1, np.shape(getattr(blank, part))) for part in state.PARTS}
    row |= {"eq_active": np.array([False]), "health": np.uint8(0)}
    state.load(model, blank, row)
    for part in state.PARTS:
        np.testing.assert_array_equal(getattr(blank, part), row[part], part)
    np.testing.assert_array_equal(blank.xpos[[1, 4]], [row["qpos"][:3], row["mocap_pos"][0]])

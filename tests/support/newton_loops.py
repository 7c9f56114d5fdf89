"""A user's loops over Newton, to run where that is: `python newton_loops.py PROGRAM DEVICE`.

`cases` saves each probe's rows as `CASE.zip`, and Newton's own values as `CASE.npz`.
"""

import contextlib
import gc
import json
import logging
import pathlib
import sys
import tempfile
import time
import weakref

import newton  # pyright: ignore[reportMissingImports]
import numpy as np
import warp as wp
from newton_scenes import TIMESTEP, Loop

import batchstudio as bs

NAME, CASES = "newton-case", []


class Notes(dict):
    """Newton's own values at each row that a case expects."""

    def add(self, loop, **values):
        coordinates = loop.state.joint_q.numpy().reshape(loop.model.world_count, -1)
        for name, value in {"xpos": loop.positions(), "joint_q": coordinates, **values}.items():
            self.setdefault(name, []).append(np.array(value))


def case(function):
    CASES.append((function.__name__, function, {}))


def edit(array, world, change, worlds=3):
    """Changes one world's part of one of Newton's arrays."""
    values = array.numpy().copy()
    change(values.reshape(worlds, -1, *values.shape[1:])[world])
    array.assign(values)


def lift(loop, world):
    edit(loop.state.joint_q, world, lambda own: np.put(own, 2, 0.35))


def launch(loop, graph, notes, count):
    for step in range(count):
        loop.aim(step)
        wp.capture_launch(graph)
        notes.add(loop)


@case
def eager(loop, notes):
    probe = bs.watch(loop.solver, NAME)
    for step in range(60):
        loop.aim(step)
        if step == 20:
            edit(loop.control.joint_f, 0, lambda own: np.put(own, 7, 0.5))
            edit(loop.state.body_f, 2, lambda own: np.put(own, 0, 3.0))
        if step == 40:
            lift(loop, 1)
        if step == 50:
            edit(loop.model.body_mass, 2, lambda own: np.put(own, 0, 9.0))
            loop.model.shape_material_mu.fill_(0.4)
            loop.model.set_gravity((0.0, 0.0, -5.0), world=1)
            loop.solver.notify_model_changed(newton.ModelFlags.ALL)
        loop.step()
        notes.add(loop, targets=loop.control.joint_target_q.numpy().reshape(3, -1)[:, -4:])
    return probe


@case
def captured_after(loop, notes):
    probe = bs.watch(loop.solver, NAME)
    loop.step(2)
    graph = loop.captured(4)
    other = wp.zeros(1)
    with wp.ScopedCapture() as capture:
        other.fill_(1.0)
    launch(loop, graph, notes, 40)
    wp.capture_launch(capture.graph)
    lift(loop, 1)
    for step in range(4):
        loop.aim(step)
        loop.step()
    notes.add(loop)
    launch(loop, graph, notes, 5)
    # These steps fit no row.
    loop.step()
    wp.capture_launch(graph)
    launch(loop, graph, notes, 5)
    return probe


@case
def captured_before(loop, notes):
    loop.step()
    graph = loop.captured(5)
    probe = bs.watch(loop.solver, NAME)
    launch(loop, graph, notes, 20)
    lift(loop, 1)
    launch(loop, graph, notes, 20)
    return probe


@case
def settled_first(loop, notes):
    probe = bs.watch(loop.solver, NAME, log="settled", log_every=16)
    loop.step(40, TIMESTEP / 2)
    launch(loop, loop.captured(3), notes, 40)
    return probe


@case
def annotated(loop, notes):
    probe = bs.watch(loop.solver, NAME)
    graph, reward = loop.captured(2), wp.zeros(3)
    start = wp.clone(loop.state.joint_q)
    for step in range(30):
        loop.aim(step)
        wp.capture_launch(graph)
        wp.capture_launch(graph)
        reward.assign(loop.positions()[:, 0, 2].copy())
        done = np.array([False, step == 12, False])
        probe.record(loop.solver, reward=reward, done=done, obs={"actor": loop.positions()[:, 0]})
        notes.add(loop, reward=reward.numpy(), done=done)
        if done[1]:
            first = start.numpy().reshape(3, -1)[1]
            edit(loop.state.joint_q, 1, lambda own, first=first: np.copyto(own, first))
    notes["start"] = start.numpy().reshape(3, -1)
    return probe


def _plain(loop, notes):
    probe = bs.watch(loop.solver, NAME)
    launch(loop, loop.captured(4), notes, 40)
    return probe


for _name, _options in {
    "fixed": {"is_fixed": True},
    "alone": {"worlds": 1},
    "heights": {"ground": "heights", "use_mujoco_contacts": False},
    "mesh": {"ground": "mesh", "use_mujoco_contacts": False},
}.items():
    CASES.append((_name, _plain, _options))


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except bs.Error as error:
        return str(error)
    return None


def guards():
    """Returns the errors of some mistakes, and what the probe leaves behind."""
    own_launch, loop = wp.capture_launch, Loop()
    loop.step()
    found = {"c_mujoco": error_of(bs.watch, Loop(worlds=1, use_mujoco_cpu=True).solver)}
    with wp.ScopedCapture():
        found["capturing"] = error_of(bs.watch, loop.solver, NAME)
    with bs.watch(loop.solver, NAME) as probe:
        loop.captured(2)
        found["rows_of_a_capture"] = error_of(probe.history)
        loop.step()
        found["other_data"] = error_of(probe.record, loop.solver.mjw_data)
        found["unbatched"] = error_of(probe.record, loop.solver, reward=np.zeros(2))
        solver, loop = weakref.ref(loop.solver), None
        gc.collect()
        found["is_freed"] = solver() is None
    return found | {"is_unhooked": wp.capture_launch is own_launch}


def states(is_watched):
    """Returns the bytes of the last state of a short loop."""
    loop = Loop()
    with bs.watch(loop.solver, NAME) if is_watched else contextlib.nullcontext():
        loop.step(3)
        launch(loop, loop.captured(2), Notes(), 40)
    return [each.numpy().tobytes().hex() for each in (loop.state.body_q, loop.state.joint_qd)]


def cases():
    warnings = []
    handler = logging.Handler()
    handler.emit = lambda record: warnings.append([name, record.getMessage()])
    logging.getLogger("batchstudio").addHandler(handler)
    for name, function, options in CASES:
        loop, notes = Loop(**options), Notes()
        with function(loop, notes) as probe:
            probe.history().save(f"{name}.zip")
        data = loop.solver.mjw_data
        contacts = np.flatnonzero(data.contact.worldid.numpy()[: data.nacon.numpy()[0]] == 0)
        np.savez(name, **notes, distances=data.contact.dist.numpy()[contacts])
    name = "guards"
    found = guards() | {"states": [states(False), states(True)], "warnings": warnings}
    pathlib.Path("found.json").write_text(json.dumps(found))


def unchanged():
    """Knows nothing of batchstudio. It ends once the file `wait` has gone."""
    loop, notes = Loop(), Notes()
    launch(loop, loop.captured(4), notes, 128)
    np.savez("own", **notes)
    print("stepped", flush=True)
    while pathlib.Path("wait").exists():
        time.sleep(0.05)


def diverging():
    loop = Loop()
    graph = loop.captured(4)
    for step in range(60):
        if step == 45:
            edit(loop.control.joint_f, 2, lambda own: np.put(own, 7, np.nan))
        wp.capture_launch(graph)


def speed():
    """Prints the share of their speed that some loops keep. It is no test."""
    for worlds, kind in [
        (64, "step"),
        (1, "graph"),
        (64, "graph"),
        (64, "record"),
        (1024, "graph"),
    ]:
        plain, watched = _times(worlds, kind)
        print(f"{worlds} worlds, {kind}: {plain * 1e3:.2f} ms, share {plain / watched:.3f}")


def _times(worlds, kind):
    """Returns the CPU seconds of a row, without a probe and with one."""
    plain, watched, unhooked = Loop(worlds), Loop(worlds), wp.capture_launch
    with tempfile.TemporaryDirectory() as log, bs.watch(watched.solver, NAME, log=log) as probe:
        graphs = [] if kind == "step" else [plain.captured(4), watched.captured(4)]
        reward, obs = np.zeros(worlds), watched.state.joint_q.reshape((worlds, -1))
        clock = np.zeros((32 + min(32768 // worlds, 512), 3))
        for row in clock:
            row[0] = time.process_time()
            unhooked(graphs[0]) if graphs else plain.step()
            row[1] = time.process_time()
            wp.capture_launch(graphs[1]) if graphs else watched.step()
            if kind == "record":
                probe.record(watched.solver, reward=reward, done=reward > 0, obs=obs)
            row[2] = time.process_time()
    return np.diff(clock[32:]).mean(axis=0)


def with_own_probe():
    loop = Loop()
    with bs.Probe(loop.solver.mj_model, dt=TIMESTEP) as probe:
        for _ in range(40):
            loop.step()
            probe.record(loop.solver.mjw_data, reward=np.ones(3))


if __name__ == "__main__":
    wp.set_device(sys.argv[2])
    globals()[sys.argv[1]]()

"""Logs a curve with a probe's default options, and holds the run's dips against its true events."""

import contextlib
import itertools
import json
import os
import shutil
import zlib
from typing import NamedTuple
from unittest import mock

import numpy as np

import batchstudio as bs
from tests.dips.curves import CURVES
from tests.dips.training import UPDATE_STEPS, Event
from tests.support import logged

# A dip's step may be this far from the start of its event.
_NEAR_STEPS = 64
# A clip shows an event if one of its envs is well into it for this many rows.
_SHOWN_ROWS = 8
_CHECKPOINT_UPDATES = 50


class Score(NamedTuple):
    """One run's result. `missed` and `false` have a sentence for each mistake."""

    steps: int
    found: int
    missed: list[str]
    false: list[str]


def generate(name, seed):
    return CURVES[name](np.random.default_rng([seed, zlib.crc32(name.encode())]))


def score(name, seed, folder):
    """Judges a curve's run in a folder. It writes the run first, unless it is there already."""
    path, truth = folder / f"{name}-{seed}", folder / f"{name}-{seed}.json"
    if not truth.exists():
        shutil.rmtree(path, ignore_errors=True)
        training = generate(name, seed)
        truth.write_text(json.dumps([training.steps, write(training, path)]))
    steps, events = json.loads(truth.read_text())
    return judge(bs.Run(path), steps, [Event(*each) for each in events])


def write(training, path):
    """Logs a training, and returns its events with the steps that they have in the run."""
    starts, shifts, updates = [0, *map(int, training.resumes)], [], 0
    for start, stop in itertools.pairwise([*starts, training.steps]):
        shifts.append(_write_part(training, path, range(start, stop), updates) - start)
        updates += (stop - start) // UPDATE_STEPS
        updates -= updates % _CHECKPOINT_UPDATES

    def step_of(row):
        return row + shifts[np.searchsorted(starts, row, side="right") - 1]

    return [e._replace(first=step_of(e.first), last=step_of(e.last)) for e in training.events]


def _write_part(training, path, rows, updates):
    """Logs the rows from one start of training to its end, and returns the first one's step."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(_probe(training, path, r)) for r in range(training.ranks)]
        first_step = probes[0].recorder.next_step
        for count, row in enumerate(rows):
            if row == training.death:
                probes.pop().close()
            for probe in probes:
                if count % UPDATE_STEPS == 0:
                    probe.tag(train_step=updates + count // UPDATE_STEPS)
                probe.recorder.add(row)
    return first_step


def _probe(training, path, rank):
    """Returns a rank's probe. It takes rows in blocks as mjlab's does, which is much faster."""
    count = training.envs // training.ranks

    def unpack(rows):
        block = np.s_[rows[0] : rows[-1] + 1, rank * count : (rank + 1) * count]
        return {
            # No dip is judged by the pose, so it can tell `_shows` which rows are of an event.
            "qpos": training.harm[block].reshape(-1, 1),
            "reward": training.reward[block].ravel().astype(np.float32),
            "done": training.done[block].ravel(),
            "truncated": training.truncated[block].ravel(),
        }

    with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(training.ranks)):
        probe = bs.Probe(logged.MODEL, f"dips-{os.getpid()}", dt=logged.DT, log=path)
        probe.recorder.begin_blocks(0, unpack)
    return probe


def judge(run, steps, events):
    """An event takes one dip. Any other dip is false, even a second one of the same event."""
    dips = [finding for finding in run.explain() if finding.kind == "dip"]
    clips = [clip.history for clip in run.clips if clip.why == "dip"]
    missed = []
    for event in events:
        during = [dip for dip in dips if event.first - _NEAR_STEPS <= dip.step <= event.last]
        dip = min(during, key=lambda dip: dip.step, default=None)
        dips = [other for other in dips if other is not dip]
        what = f"the event of steps {event.first:,} to {event.last:,}"
        if dip is None or dip.severity == "note":
            missed.append(f"No warning of {what}.")
        elif dip.step > event.first + event.onset + _NEAR_STEPS:
            missed.append(f"Step {dip.step:,} is too late for {what}.")
        elif not any(_shows(history, event) for history in clips):
            missed.append(f"No dip's clip shows {what}.")
    return Score(steps, len(events) - len(missed), missed, [f"False: {dip.text}" for dip in dips])


def _shows(history, event):
    steps = np.asarray(history.steps)
    is_during = (event.first <= steps) & (steps <= event.last)
    is_harmed = (history.read("qpos")[..., 0] >= 0.5) & is_during[:, None]
    if event.is_of_falls:
        return (is_harmed & history.read("done") & ~history.read("truncated")).any()
    return is_harmed.sum(axis=0).max() >= _SHOWN_ROWS

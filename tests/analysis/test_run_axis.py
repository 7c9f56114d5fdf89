"""The x axis of a run is what its trainer counts, also over a resume."""

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis import run_axis
from tests.support import logged


def index_of(folder, count, **settings):
    with bs.Probe(logged.MODEL, history=1.0, dt=logged.DT, log=folder, log_every=100) as probe:
        for step in range(200):
            probe.tag(settings=settings, **({"train_step": count(step)} if count else {}))
            probe.record({"qpos": np.zeros((2, 1))}, reward=np.ones(2))
    return bs.Run(folder).reader.read()


def test_the_axis_counts_iterations_and_goes_on_where_the_count_goes_back(tmp_path):
    for first in (50, 0):
        index = index_of(tmp_path, lambda s, f=first: f + s // 20, agent={"num_steps_per_env": 20})
    (axis,) = run_axis.axes_of(index)
    assert axis.unit == "iteration"
    assert axis.count_at([0, 100, 200, 390]) == pytest.approx([50, 55, 60, 69.5], abs=0.06)
    assert axis.step_at(55) == 100


def test_runs_that_do_not_both_count_are_laid_along_their_probes_steps(tmp_path):
    counted, plain = index_of(tmp_path / "a", lambda step: 7 * step), index_of(tmp_path / "b", None)
    assert run_axis.axes_of(counted)[0].count_at(150) == pytest.approx(1050)
    assert [(a.unit, a.count_at(150)) for a in run_axis.axes_of(counted, plain)] == [
        ("step", 150)
    ] * 2

"""How `bench` prints its figures."""

import json

import numpy as np
import pytest

from batchstudio import cli
from batchstudio.bench.harness import Figure, ratio_interval


@pytest.mark.parametrize("as_json", [False, True])
def test_a_figure_is_printed_before_the_next_one_is_measured(as_json, capsys, monkeypatch):
    between = []

    def measure(_):
        yield Figure("first", "ours / bare", 3.0, 4.0, "ms", at_least=0.9, interval=(0.7, 0.8))
        between.append(capsys.readouterr())
        yield Figure("second", "on a GPU / bare", None, None, "ms")

    monkeypatch.setattr("batchstudio.bench.ring.measure_memory", measure)
    words = "bench --only=memory --env=tests.support.tasks:Counter --backend=mjx --history=2"
    assert cli.main(words.split() + ["--json"] * as_json) == 0
    (early,), late = between, capsys.readouterr()
    shown = " ".join((early.err if as_json else early.out).split())
    assert "0.75 >= 0.9 MISSED ours / bare: 3 / 4 ms (95% interval: 0.700 to 0.800)" in shown
    if as_json:
        figures = json.loads(early.out + late.out)["figures"]
        assert [figure["ratio"] for figure in figures] == [0.75, "not measured"]
    else:
        assert "on a GPU / bare: not measured" in late.out


def test_an_interval_covers_the_true_ratio_and_is_not_widened_by_a_drifting_machine():
    random, intervals = np.random.default_rng(0), []
    for _ in range(100):
        drift = random.uniform(1, 2, 30)
        above, below = drift * random.normal(1, 0.02, (2, 30))
        intervals.append(ratio_interval(0.98 * above, below))
    low, high = np.transpose(intervals)
    assert 85 <= ((low < 0.98) & (high > 0.98)).sum() < 100 and (high - low).max() < 0.04

"""`compare` of two runs says what differs, and nothing of two that differ only by chance."""

import itertools
import json
import subprocess

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support import logged
from tests.support.running import ROOT


def train(folder, seed, steps=640, pace=1, slip=0.1, kl=0.01, every=128, first=0, **options):
    """Logs a policy whose speed rises with the trainer's count, which grows by `pace` a step."""
    table, rng = logged.rows(steps, seed=seed, **options), np.random.default_rng(seed)
    counts = first + pace * np.arange(steps)
    table["metrics/reward/speed"] *= (0.2 + counts[:, None] / 640).astype(np.float32)
    table["metrics/reward/slip"] = -rng.exponential(slip, (steps, logged.ENVS))
    table["metrics/reward/rare"] = 5.0 * (rng.random((steps, logged.ENVS)) < 0.002)
    table["metrics/height"] = rng.normal(0, 1, logged.ENVS) + 0 * table["reward"]
    table["reward"] = sum(each for name, each in table.items() if "reward/" in name)
    with bs.Probe(logged.MODEL, history=2.0, dt=logged.DT, log=folder, log_every=every) as probe:
        for step, count in enumerate(counts.tolist()):
            settings = {"weights": {"slip": slip}, "stage": count // 1000, "limit": float("nan")}
            probe.tag(train_step=count, settings=settings)
            probe.record({name: each[step] for name, each in table.items()})
            if step % 16 == 0:
                probe.log_learner(kl=kl * rng.lognormal(0, 0.3))
    return bs.Run(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base"), 0)


def test_runs_that_differ_only_in_their_seeds_are_alike(base, tmp_path):
    runs = [base, *(train(tmp_path / str(seed), seed) for seed in (1, 2, 3))]
    for a, b in itertools.combinations(runs, 2):
        found = bs.compare(a, b)
        assert found.is_alike and not found.settings, str(found)
        assert str(found).startswith("The runs are alike")


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"steps": 1500, "every": 300}, range(480, 640)),
        ({"steps": 1500, "every": 2000}, range(480, 640)),
        ({"steps": 640, "pace": 2}, range(240, 320)),
        ({"steps": 640, "first": 320}, range(240, 320)),
    ],
)
def test_a_run_that_has_come_further_is_compared_where_the_other_ends(
    base, tmp_path, options, steps
):
    found = bs.compare(base, train(tmp_path, 1, **options))
    assert found.is_alike and not found.settings, str(found)
    assert found.steps[1].start == pytest.approx(steps.start, abs=2)
    assert found.steps[1].stop == pytest.approx(steps.stop, abs=2)
    assert "The second goes on to" in found.note


def test_what_moved_is_named_with_its_setting_in_both_installs(base, tmp_path, capsys):
    other = train(tmp_path, 1, slip=0.6, kl=0.05)
    assert cli.main(["compare", str(base.path), str(other.path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["settings"] == {"weights.slip": [0.1, 0.6]} and not found["is_alike"]
    assert list(found["terms"]) == ["slip"] and not found["endings_differ"]
    assert [found["terms"]["slip"][run] for run in "ab"] == pytest.approx([-0.1, -0.6], rel=0.1)
    assert list(found["curves"])[:2] == ["reward", "learner/kl"]
    program = ROOT / ".venv" / "probe-3.3" / "bin" / "batchstudio"
    text = subprocess.check_output([program, "compare", base.path, other.path], text=True)
    assert text.startswith("Settings that differ:\n  weights.slip: 0.1 -> 0.6\n")


def test_endings_and_findings_that_only_one_has(base, tmp_path, own_checks):
    @bs.check(of="run")
    def trips(run):
        yield bs.Finding("both", "warning", f"In {run.path}.")
        yield bs.Finding("trips", "fault" if "tripped" in run.episodes()[1] else "note", "Trips.")

    found = bs.compare(base, train(tmp_path, 1, falls=[range(640)]))
    assert found.endings_differ and found.endings["tripped"] == (0, pytest.approx(0.9, abs=0.05))
    assert found.curves["episodes/failed"].b == pytest.approx(0.2, rel=0.15)
    kinds = [[each.kind for each in own] for own in (found.only_a, found.only_b)]
    assert "trips" in kinds[1] and not {"trips", "both"} & set(kinds[0]) and "both" not in kinds[1]


def test_a_run_is_compared_only_with_a_run_that_has_rows(base, tmp_path, capsys):
    assert cli.main(["compare", str(base.clips[0].files.paths[0]), str(base.path)]) == 2
    assert "is a run, and the other is not" in capsys.readouterr().err
    bs.Probe(logged.MODEL, log=tmp_path).close()
    with pytest.raises(bs.Error, match="has no rows yet"):
        bs.compare(base, bs.Run(tmp_path))


@pytest.mark.parametrize("steps", [1, 9])
def test_a_run_of_a_few_steps_and_no_reward_can_be_compared(base, tmp_path, steps):
    short = logged.log(tmp_path, {"qpos": np.zeros((steps, 1, 1))})
    assert bs.compare(short, short).is_alike
    assert bs.compare(base, short).settings["weights.slip"] == (0.1, None)


def test_a_gap_that_opens_late_in_the_compared_steps_counts(base, tmp_path):
    found = bs.compare(base, train(tmp_path, 1, dips=[range(560, 640)]))
    assert found.curves["reward"].b < found.curves["reward"].a and list(found.terms) == ["speed"]

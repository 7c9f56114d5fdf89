"""What needs no task: the conditions' syntax, the choice of a checkpoint, and a report's folder."""

import json

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.api import pages
from batchstudio.evaluation import comparing, conditions
from batchstudio.rendering import document
from tests.support import logged

ENVS = 128


def test_conditions_are_read_as_users_type_them():
    typed = conditions.parse([" friction , delay = 0 : 0.1", "body_ipos[torso, 0] += 0:-0.2,"])
    assert [(each.key, each.operation, each.span) for each in typed] == [
        ("friction", "=", None),
        ("delay", "=", (0, 0.1)),
        ("body_ipos[torso,0]", "+=", (0, -0.2)),
    ]
    assert conditions.parse("friction mass") == conditions.parse("friction,mass")
    assert conditions.parse("none") == [] and conditions.parse("all") == conditions.parse(None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--conditions frictoin", "Did you mean 'friction'"),
        ("--conditions delay=0:nan", "two finite numbers"),
        ("--conditions delay=1", "Cannot read the condition"),
        ("--conditions gain*=1:2", "takes only a range"),
        ("--conditions push=-1:2", "not be below 0"),
        ("--seconds 0", "above 0"),
        ("--checkpoint model.pt", "command that trained it"),
        ("--checkpoint model.pt -- train", "model.pt does not exist"),
        ("-- train", "which weights"),
        ("--checkpoint . --env cartpole -- train", "Leave out --env"),
        ("--checkpoint . -- true", "ended before it came to train"),
        ("--env Mjlab-Cartpole-Balance", "-- train Mjlab-Cartpole-Balance"),
    ],
)
def test_bad_options_get_one_message_and_no_folder(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["evaluate", *words.split()]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def episodes(rng, mean, failing=0.0):
    returns = mean + rng.normal(size=ENVS)
    return {"failed": rng.random(ENVS) < failing, "mean_reward": returns / 10, "return": returns}


def test_a_lead_is_beyond_chance_only_if_it_is_real():
    rng = np.random.default_rng(0)
    alike = [{str(n): episodes(rng, 5) for n in range(6)} for _ in range(100)]
    assert sum(comparing.ranked(each)["is_beyond_chance"] for each in alike) <= 5
    choice = comparing.ranked(alike[0] | {"good": episodes(rng, 6), "last": episodes(rng, 5)})
    assert (choice["best"], choice["is_beyond_chance"]) == ("good", True)


def test_a_checkpoint_that_fails_to_escape_a_cost_does_not_win():
    rng = np.random.default_rng(0)
    tried = {"lasts": episodes(rng, -10), "quits": episodes(rng, -2, failing=0.9)}
    assert comparing.ranked(tried)["best"] == "lasts"


def test_the_intervals_cover_the_truth():
    rng = np.random.default_rng(0)
    found = [comparing.measures(episodes(rng, 5, 0.05))["intervals"] for _ in range(400)]
    for name, truth in (("failure_rate", 0.05), ("mean_return", 5)):
        assert (
            0.92 < np.mean([low <= truth <= high for low, high in (e[name] for e in found)]) < 0.98
        )


def report(name="task"):
    own = episodes(np.random.default_rng(0), 5)
    data = {"task": name, "policy": name, "backend": "mjx", "seed": 0, "num_envs": ENVS}
    data |= {"seconds": 1.0, "clip": "clips/own.zip", "findings": [], "notes": [name]}
    data |= {"relies_on": {name: 0.5}, **comparing.measures(own)}
    clip = bs.from_arrays(logged.MODEL, qpos=np.zeros((3, 1, 1)), dt=0.02)
    return bs.Evaluation.of(data, {"clips/own.zip": clip})


def test_a_report_replaces_only_a_report_and_only_by_force(tmp_path):
    report("first").write(tmp_path / "a", force=False)
    (tmp_path / "a" / "mine.txt").write_text("kept")
    with pytest.raises(bs.Error, match="--force"):
        report().write(tmp_path / "a", force=False)
    report("second").write(tmp_path / "a", force=True)
    assert bs.Evaluation(tmp_path / "a")["task"] == "second"
    assert (tmp_path / "a" / "mine.txt").read_text() == "kept"
    (tmp_path / "b" / "clips").mkdir(parents=True)
    (tmp_path / "b" / "report.json").write_text("{}")
    for folder in (tmp_path, tmp_path / "b"):
        with pytest.raises(bs.Error, match="other files than a report"):
            report().write(folder, force=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "damaged"), ('{"format": 1}', "damaged"), ("[]", "damaged"), ('{"format": 9}', "later")],
)
def test_a_damaged_report_is_named(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(bs.Error, match=message):
        bs.Evaluation(tmp_path)


def test_names_stay_text_and_a_page_without_3d_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(document, "has_3d", lambda: False)
    found = report("<script>$x^$\x1b")
    found.write(tmp_path, force=False)
    pages.add_to_report(found)
    text = (tmp_path / "index.html").read_text()
    assert (
        "<script>" not in text and "&lt;script&gt;$x^$" in text and "\x1b" not in text + str(found)
    )
    assert f"batchstudio render {tmp_path} --out" in text and "<iframe" not in text


def test_a_report_cannot_name_a_clip_outside_its_folder(tmp_path):
    report().write(tmp_path, force=False)
    data = json.loads((tmp_path / "report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(data | {"clip": "../other.zip"}))
    with pytest.raises(bs.Error, match="has no clip"):
        bs.render(bs.Evaluation(tmp_path), tmp_path / "page.html")

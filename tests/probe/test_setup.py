"""What a probe keeps of a training's setup: its config, its command, and its learner's curves."""

import argparse
import dataclasses
import enum
import functools
import json
import logging
import math
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from ml_collections import ConfigDict

import batchstudio as bs
from batchstudio import cli
from batchstudio.probe import configs, invocation, redaction
from tests.support import logged

ROW = {"qpos": np.zeros((2, 1)), "reward": np.ones(2)}


def probe_of(folder, **options):
    return bs.Probe(logged.MODEL, history=1.0, dt=logged.DT, log=folder, **options)


class Gait(enum.Enum):
    TROT = 1


@dataclasses.dataclass
class Action:
    scale: float = 0.5


class RelativeAction(Action): ...


class Stateful:
    def __init__(self):
        self.began = time.time()

    def step(self): ...


class InClassAttributes:
    gain = 3

    def __init__(self):
        self.damping, self._cache = 0.1, object()


def test_a_config_of_any_make_is_flattened_to_plain_values(tmp_path):
    config = {
        "task": ConfigDict({"noise": {"level": 1.0}, "range": (-1, 1)}),
        "args": argparse.Namespace(seed=np.int64(3), out=tmp_path, gait=Gait.TROT, rest=None),
        "stages": [{"step": 0}, Action()],
        "feet": {"FR", "FL", "RR", "RL"},
        "reward": functools.partial(math.hypot, 2, weight=np.float32(0.5)),
        "objects": {
            "env": Stateful(),
            "bare": object(),
            "class": Action,
            "old": InClassAttributes(),
        },
        "ids": slice(None),
        "pose": np.eye(2),
        "empty": {},
    }
    config["itself"] = config
    assert configs.flattened(config) == {
        "task.noise.level": 1.0,
        "task.range": [-1, 1],
        "args.seed": 3,
        "args.out": str(tmp_path),
        "args.gait": "TROT",
        "args.rest": None,
        "stages.0.step": 0,
        "stages.1.scale": 0.5,
        "feet": ["FL", "FR", "RL", "RR"],
        "reward.func": "math.hypot",
        "reward.0": 2,
        "reward.weight": 0.5,
        "objects.env": f"{__name__}.Stateful",
        "objects.bare": "builtins.object",
        "objects.class": f"{__name__}.Action",
        "objects.old.gain": 3,
        "objects.old.damping": 0.1,
        "ids": "slice(None, None, None)",
        "pose": [[1, 0], [0, 1]],
        "empty": {},
        "itself": "builtins.dict",
    }


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Action(0.5 + n),
        lambda n: [Action, RelativeAction][n](),
        lambda n: [np.sin, np.cos][n],
        lambda n: np.r_[np.zeros(10**6), n],
        lambda n: [*range(10**4), n],
        lambda n: [{"step": step + n} for step in range(300)],
        lambda n: "x" * 10**5 + str(n),
    ],
)
def test_settings_differ_only_if_their_configs_do_and_stay_small(make):
    first, same, other = (configs.flattened({"part": make(n)}) for n in (0, 0, 1))
    assert first == same != other and len(json.dumps(first)) < 200


@pytest.mark.parametrize(
    "command",
    [
        "--wandb-key=S3CRET",
        "--wandb-key|S3CRET",
        "--agent.api_token|S3CRET and more",
        "WANDB_API_KEY=S3CRET",
        "+logger.apiKey=S3CRET and more",
        "--db=postgres://me:S3CRET@host/runs",
        "--url=https://host/a?x=1&token=S3CRET",
        '--config={"password": "so S3CRET"}',
        "-c|export HF_TOKEN='S3CRET' && wandb login S3CRET; train --password S3CRET",
        "-H|Authorization: Bearer S3CRET",
        "--from|hf_S3CRETS3CRETS3CRETS3CRET",
        "--any|from-S3CRET-variable",
    ],
)
def test_a_commands_secrets_are_hidden_and_the_rest_is_kept(command, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "from-S3CRET-variable")
    monkeypatch.setenv("PWD", "/home/me/lab")
    rest = ["--policy-obs-key", "state", "--max-tokens=4", "--keyframe", "home", "/home/me/lab/a:b"]
    kept = redaction.of_command(["train", *command.split("|"), *rest])
    assert "S3CRET" not in " ".join(kept) and "more" not in " ".join(kept)
    assert [kept[0], *kept[-len(rest) :]] == ["train", *rest]


def test_no_file_of_a_run_has_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "a b.py", "--wandb-key=S3CRET"])
    plain = {"policy_obs_key": "state", "key": 7, "use_token": True, "monkey": "big"}
    with probe_of(tmp_path) as probe:
        probe.tag(settings={"api_token": "S3CRET", "credentials": {"user": ["S3CRET"]}, **plain})
        probe.record(ROW)
    run = bs.Run(tmp_path)
    for setup in (run.setup, run.clips[0].history.setup):
        assert setup.command == "python 'a b.py' '--wandb-key=<hidden>'"
        assert setup.settings == {"api_token": "<hidden>", "credentials.user": "<hidden>", **plain}
    assert not any(b"S3CRET" in each.read_bytes() for each in tmp_path.rglob("*.*"))


def test_the_folder_and_the_commit_are_kept_with_whether_it_was_edited(tmp_path, monkeypatch):
    def git(*words):
        who = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *who, *words], text=True).strip()

    def found():
        with probe_of(None) as probe:
            probe.record(ROW)
            setup = probe.history().setup
        return setup.folder, setup.commit, setup.is_dirty

    monkeypatch.setattr(invocation, "_WAIT_SECONDS", 60)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "train.py"), False)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    assert found() == (str(tmp_path), None, None)
    (tmp_path / "train.py").write_text("1")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "a")
    (tmp_path / "untracked.log").touch()
    assert found() == (str(tmp_path), git("rev-parse", "HEAD"), False)
    (tmp_path / "train.py").write_text("22")
    assert found()[2] is True
    monkeypatch.setenv("PATH", "")
    assert found() == (str(tmp_path), None, None)


def test_a_git_that_hangs_does_not_hold_the_trainer(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "gate")
    (tmp_path / "git").write_text(f"#!/bin/sh\nread line < {tmp_path}/gate; rm $0; echo $line\n")
    (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(invocation, "_WAIT_SECONDS", 0.01)
    with probe_of(None) as probe:
        probe.record(ROW)
        assert probe.history().setup.commit is None
        (tmp_path / "gate").write_text("abc\n")


def train(probe, steps, weights):
    for step in range(steps):
        if step in weights:
            probe.tag(settings={"reward": {"speed": weights[step]}})
        probe.record(ROW)


def test_a_change_has_its_step_in_the_run_in_its_clips_and_across_a_resume(tmp_path, capsys):
    config = {"layers": {f"number_{n}": n for n in range(500)}, "reward": {"speed": 0}}
    for scale, weights in ((0.5, {0: 1, 130: 2, 140: 2, 250: 3}), (0.25, {0: 3})):
        with probe_of(tmp_path, log_every=100) as probe:
            probe.tag(settings={**config, "scale": scale}, policy_obs="obs/actor")
            train(probe, 300, weights)
    run = bs.Run(tmp_path)
    speed = [(130, "reward.speed", 1, 2), (250, "reward.speed", 2, 3)]
    assert list(run.setup.changes) == [*speed, (300, "scale", 0.5, 0.25)]
    assert run.setup.changed(100, 299) == [(130, "reward.speed", 1, 3)]
    assert run.setup.changed(131, 249) == []
    assert [run.setup.at(step).settings["reward.speed"] for step in (129, 130)] == [1, 2]
    for clip in run.clips:
        wanted, own = run.setup.at(clip.step), clip.history.setup
        assert clip.tags["settings"] == own.settings == wanted.settings
        assert own.policy_obs == wanted.policy_obs == ("obs/actor",)
    for journal in tmp_path.glob("journals/*"):
        assert journal.read_text().count("number_499") == 1
    cli.main(["info", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "reward.speed from 1 to 3" in printed and "number_" not in printed
    cli.main(["info", "--json", str(tmp_path)])
    assert capsys.readouterr().out.count("number_499") == 1


def test_a_weight_that_changes_at_every_step_does_not_fill_the_journal(tmp_path):
    with probe_of(tmp_path, log_every=500) as probe:
        train(probe, 1000, {step: step for step in range(1000)})
    changes = bs.Run(tmp_path).setup.changes
    assert len(changes) < 100 and (changes[0].step, changes[-1].step) == (1, 999)
    assert [each.step for each in changes] == [each.new for each in changes]
    assert [each.old for each in changes] == [0, *(each.new for each in changes[:-1])]


def test_a_plain_save_has_the_changes_up_to_its_last_row(tmp_path):
    with bs.Probe(logged.MODEL, "changing", history=1.0, dt=logged.DT) as probe:
        train(probe, 5, {0: 1.0})
        attached = bs.open("changing")
        train(probe, 20, {5: 2.0, 15: math.inf})
        probe.tag(train_step=7, settings={})
        early = probe.history().snapshot()
        for name, history in (("own", probe.history()), ("attached", attached)):
            history.save(tmp_path / f"{name}.zip")
            history.save(tmp_path / f"{name}-part.zip", steps=range(15))
        train(probe, 1, {0: 4.0})
    changes = ((10, "reward.speed", 1.0, 2.0), (20, "reward.speed", 2.0, math.inf))
    assert early.setup.changes == changes
    for name in ("own", "attached"):
        whole, part = bs.open(tmp_path / f"{name}.zip"), bs.open(tmp_path / f"{name}-part.zip")
        assert (whole.setup.changes, whole.store.origin.tags["train_step"]) == (changes, 7)
        assert (part.setup.changes, part.setup.settings) == (changes[:1], {"reward.speed": 2.0})
    # The window saves its clip in this way, also when the trainer has died.
    assert attached.store.origin.at(24).setup.changes == changes


def test_a_watcher_finds_each_write_to_a_config_and_compares_no_array():
    class DeviceArray:
        __dlpack__ = __eq__ = __array__ = None
        __hash__ = object.__hash__

    term = argparse.Namespace(weight=1.0, params={"range": [0, 1], "bias": DeviceArray()})
    watcher = configs.ConfigWatcher({"term": term, "other": Action()})
    assert watcher.changed() == {}
    term.params["range"][1], term.params["bias"] = 2, DeviceArray()
    assert watcher.changed() == {"term.weight": 1.0, "term.params.range": [0, 2]}
    term.weight = 3.0
    assert (watcher.changed()["term.weight"], watcher.changed()) == (3.0, {})


def test_the_learners_curves_have_their_means_and_keep_what_is_not_finite(tmp_path, caplog):
    updates = {10: (0.01, 1.0), 20: (0.03, 3.0), 210: (0.1, math.inf), 220: (0.1, 1.0)}
    with probe_of(tmp_path, log_every=100) as probe, caplog.at_level(logging.WARNING):
        for step in range(400):
            if step in updates:
                probe.log_learner(kl=updates[step][0], value_loss=np.full(3, updates[step][1]))
            probe.record(ROW)
        # The update that ends a run comes after its last row.
        probe.log_learner(value_loss=math.nan)
        with pytest.raises(bs.Error, match="kl is a str"):
            probe.log_learner(kl="0.1")
    run = bs.Run(tmp_path)
    steps, kl = run.curve("learner/kl")
    assert (steps // 100).tolist() == [0, 2] and kl[:, 1] == pytest.approx([0.02, 0.1])
    np.testing.assert_array_equal(run.curve("learner/value_loss")[1][:, 1], [2, np.inf, np.nan])

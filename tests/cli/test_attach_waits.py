"""`attach` may be started before the trainer."""

import contextlib
import os
import threading
import time
from unittest import mock

import batchstudio as bs
from batchstudio import cli
from batchstudio.api import trainers
from batchstudio.viewer.hosts import launch
from tests.support import logged


def test_attach_waits_for_its_trainer_and_names_the_others_once(monkeypatch, capsys):
    # `attach` hides the GPU from its process.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    shown, may_start, polls = [], threading.Event(), iter(range(10**6))

    def sleep(_):
        if next(polls) == 3:
            may_start.set()
        time.sleep(0.01)

    def train():
        may_start.wait(60)
        with bs.Probe(logged.MODEL, "walk", 1.0, logged.DT) as probe:
            while not shown:
                logged.record(probe, logged.rows(1))
                time.sleep(0.01)

    monkeypatch.setattr(trainers, "time", mock.Mock(sleep=sleep))
    monkeypatch.setattr(launch, "prepare", lambda options: options)
    monkeypatch.setattr(launch, "run", lambda factory, _: shown.append(factory.first()))
    with bs.Probe(logged.MODEL, "walker", 1.0, logged.DT) as other, contextlib.ExitStack() as end:
        logged.record(other, logged.rows(2, envs=3))
        (trainer := threading.Thread(target=train)).start()
        end.callback(trainer.join)
        end.callback(shown.append, None)
        assert cli.main(["attach", "walk"]) == 0
        shown[0].trainer.close()
    assert len(shown[0].store.env_ids) == logged.ENVS
    said = capsys.readouterr().err
    assert said.count("Waiting for a trainer named 'walk'") == 1
    assert said.count("Running now: walker. Did you mean 'walker'?") == 1

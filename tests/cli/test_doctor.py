"""`doctor`, and the notice about a card that JAX does not use."""

import os

import jax
import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support import running
from tests.support.tasks import Counter


def test_an_idle_card_is_reported_at_start_and_by_doctor(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Example Card\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.warns(UserWarning, match=r"not on the Example Card.*batchstudio\[cuda\]"):
        bs.Simulation(Counter())
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert cli.main(["doctor"]) == 0
    report = capsys.readouterr().out
    for words in (
        "does not use the Example Card",
        "unset JAX_PLATFORMS",
        "warp-lang 1",
        "no display",
    ):
        assert words in report


@pytest.mark.slow
def test_doctor_names_a_software_renderer(tmp_path):
    with (
        running.virtual_display() as display,
        running.Command(tmp_path, "doctor", warp=True, DISPLAY=display) as command,
    ):
        assert command.process.wait(120) == 0
        assert "is software" in command.output

"""`make gpu`, on a machine where JAX has only the CPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.running import ROOT


@pytest.mark.slow
def test_it_writes_one_file_and_does_not_pass_for_tests_that_were_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    # A GPU machine's own Python has no tools for the window's tests.
    (tmp_path / "playwright.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    words = "--env=tests.support.tasks:Counter", f"--out={tmp_path}/out", "--sections", "memory"
    done = subprocess.run(
        [sys.executable, "-m", "tests.on_gpu", *words], cwd=ROOT, capture_output=True, text=True
    )
    results = json.loads((tmp_path / "out").read_text())
    assert (done.returncode, done.stderr.splitlines()[-1]) == (
        1,
        "These did not pass or did not finish: tests.",
    )
    assert set(results["tests"]["tests"].values()) == {"skipped: needs a GPU"}
    assert (results["memory"]["device"], results["memory"]["figures"][0]["ratio"]) == ("cpu", 1)

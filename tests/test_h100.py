"""Our device programs as XLA compiles them for an H100. See `tests/h100`."""

import re

import pytest

from tests.support.running import ROOT, STARTUP, Command

pytestmark = pytest.mark.slow

COMPILER = ROOT / ".venv" / "cuda-compiler"


def check(folder, *words):
    """Returns the exit status, the names of the programs that were compiled, and the output."""
    assert COMPILER.is_dir(), "XLA's compiler for CUDA is missing. Run: make .venv/cuda-compiler"
    flags = {"PYTHONPATH": f"{COMPILER}:{ROOT}:{STARTUP}", "XLA_FLAGS": ""}
    warp = "--backend=warp" in words
    with Command(folder, *words, program=("-m", "tests.h100"), warp=warp, **flags) as command:
        status = command.process.wait(800)
        return status, re.findall(r"^(\w+) +\d+ +\d+ ", command.output, re.M), command.output


def test_the_mjx_step_the_probe_and_the_queries_are_lean(tmp_path):
    status, compiled, output = check(tmp_path)
    assert status == 0, output
    assert compiled == [
        "step",
        "write",
        "append",
        "rows",
        "health",
        "rank",
        "percentiles",
        "outliers",
        "totals",
        "breakpoint",
    ]


def test_the_warp_step_is_lean(tmp_path):
    status, compiled, output = check(tmp_path, "--backend=warp", "--only=step")
    assert (status, compiled) == (0, ["step"]), output


def test_the_check_fails_without_donation(tmp_path):
    words = "--env=tests.support.tasks:Counter", "--only", "step", "probe", "--no-donation"
    status, _, output = check(tmp_path, *words)
    assert status == 1
    for name in ("step", "write", "append"):
        assert f"{name} copies the ring" in output

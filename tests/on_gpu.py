"""Runs the tests marked `gpu` and the benchmark's GPU sections, and writes one file of results.

Run it with `make gpu`. The file is written after each part, and a part that would run past the
time limit is stopped and marked so, so whatever happens there are results to read.
"""

import argparse
import importlib.util
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from xml.etree import ElementTree

# The most telling come first. Each run of the benchmark is a process, and compiles its task once.
SECTIONS = ("log", "restarts", "throughput,memory,fetching,searching,contacts", "training")
NEEDS = dict.fromkeys(("log", "training"), "mujoco_playground")
# Users train with JAX's defaults, so these tests do not get the suite's own.
DEFAULTS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_FLAGS": ""}


def run(words, seconds, **environment):
    """Returns a command's output, or raises `SubprocessError` if it fails or runs out of time."""
    command, timeout = [sys.executable, "-m", *words], max(seconds, 0.1)
    return subprocess.check_output(
        command, env=os.environ | environment, timeout=timeout, text=True
    )


def tests(seconds):
    marks = "gpu" if importlib.util.find_spec("warp") else "gpu and not warp"
    with tempfile.TemporaryDirectory() as folder:
        report = pathlib.Path(folder, "report.xml")
        files = [
            str(p) for p in pathlib.Path("tests").rglob("test_*.py") if "mark.gpu" in p.read_text()
        ]
        try:
            print(
                run(
                    ["pytest", "-q", "-m", marks, f"--junitxml={report}", *files],
                    seconds,
                    **DEFAULTS,
                )
            )
        except subprocess.CalledProcessError as error:
            print(error.output)
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        outcomes = {
            case.get("name"): [f"{each.tag}: {each.get('message')}" for each in case]
            for case in cases
        }
    passed = bool(outcomes) and not any(outcomes.values())
    return {
        "ok": passed,
        "tests": {name: "; ".join(found) or "passed" for name, found in outcomes.items()},
    }


def bench(sections, options, seconds):
    if (module := NEEDS.get(sections)) and not importlib.util.find_spec(module):
        return {"ok": True, "not measured": f"{module} is not installed"}
    output = run(["batchstudio", "bench", "--json", f"--only={sections}", *options], seconds)
    return {"ok": True, **json.loads(output)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `bench`.")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("gpu-results.json"))
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--sections", nargs="*", default=SECTIONS)
    options, for_bench = parser.parse_known_args()
    deadline, results = time.monotonic() + 60 * options.minutes, {}
    for part in ("tests", *options.sections):
        began = time.monotonic()
        try:
            left = deadline - began
            results[part] = tests(left) if part == "tests" else bench(part, for_bench, left)
        except subprocess.TimeoutExpired:
            results[part] = {"ok": False, "not measured": "the time ran out"}
        except subprocess.CalledProcessError as error:
            results[part] = {
                "ok": False,
                "not measured": f"it failed with status {error.returncode}",
            }
        results[part]["seconds"] = round(time.monotonic() - began)
        options.out.write_text(json.dumps(results, indent=2) + "\n")
    failed = [part for part, result in results.items() if not result["ok"]]
    print(f"The results are in {options.out}.")
    sys.exit(f"These did not pass or did not finish: {', '.join(failed)}." if failed else None)


if __name__ == "__main__":
    main()

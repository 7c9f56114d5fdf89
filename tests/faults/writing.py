"""Writes the runs of one file of cases: `python -m tests.faults.writing HALF FAMILY CACHE ...`.

It lists the cases in `CACHE/HALF/FAMILY.json`, so that scoring imports no trainer. A run counts
once `CACHE/HALF/NAME.txt` has been written, with the measurement that shows its fault.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import importlib
import io
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
import traceback

from tests.faults.cases import NotPlantedError, Site
from tests.faults.commands import ROOT

HALVES = ("tune", "held")
# Each file of a half, with the Python that it needs. The slowest comes first.
FAMILIES = {
    "in_mjlab": ROOT / ".venv" / "probe-3.11" / "bin" / "python",
    "in_playground": sys.executable,
    "in_own_loop": sys.executable,
}


def add_options(parser):
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--quick", action="store_true", help="only the test suite's cases")
    parser.add_argument("--menagerie", type=pathlib.Path, help="a copy of MuJoCo Menagerie")
    parser.add_argument("--policies", type=pathlib.Path, help="a folder of trained policies")


def is_chosen(name, is_quick, options):
    return any(part in name for part in options.only) and (is_quick or not options.quick)


def write_halves(options):
    """Writes the runs that the cache lacks, two files at a time. Returns whether all went well."""
    given = [str(options.cache.absolute()), "--only", *options.only, *["--quick"] * options.quick]
    for name in ("menagerie", "policies"):
        if path := getattr(options, name):
            given += [f"--{name}", str(path.absolute())]
    commands = [
        [python, "-m", "tests.faults.writing", half, family, *given]
        for family, python in FAMILIES.items()
        for half in options.half
    ]
    with tempfile.TemporaryDirectory() as sockets, concurrent.futures.ThreadPoolExecutor(2) as pool:
        # The runs are short, so compiling quickly matters more than running quickly.
        defaults = {"XLA_FLAGS": "--xla_backend_optimization_level=0", "PJRT_NPROC": "4"}
        own = {"XDG_RUNTIME_DIR": sockets, "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
        env = defaults | os.environ | own
        codes = pool.map(lambda command: subprocess.call(command, cwd=ROOT, env=env), commands)
        return not any(list(codes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half")
    parser.add_argument("family")
    parser.add_argument("cache", type=pathlib.Path)
    add_options(parser)
    options = parser.parse_args()
    cases = importlib.import_module(f"tests.faults.{options.half}.{options.family}").CASES
    folder = options.cache.absolute() / options.half
    folder.mkdir(parents=True, exist_ok=True)
    listed = [dataclasses.asdict(dataclasses.replace(case, write=None)) for case in cases]
    (folder / f"{options.family}.json").write_text(json.dumps(listed, indent=1))
    has_failed = False
    for case in cases:
        is_possible = all(getattr(options, need) for need in case.needs)
        is_written = (folder / f"{case.name}.txt").exists()
        if is_chosen(case.name, case.is_quick, options) and is_possible and not is_written:
            has_failed |= not write(
                case, Site(folder / case.name, options.menagerie, options.policies)
            )
    return has_failed


def write(case, site):
    """Returns whether the run was written. One case that fails does not stop the others."""
    shutil.rmtree(site.folder, ignore_errors=True)
    shutil.rmtree(site.checkpoints, ignore_errors=True)
    site.folder.with_suffix(".zip").unlink(missing_ok=True)
    began = time.monotonic()
    try:
        # The trainers print tables of their configs.
        with contextlib.redirect_stdout(io.StringIO()):
            measurement = case.write(site) or ""
    except NotPlantedError as error:
        print(f"{case.name} is not what it claims: {error}", flush=True)
        return False
    except Exception:
        print(f"{case.name} could not be written:\n{traceback.format_exc()}", flush=True)
        return False
    site.folder.with_suffix(".txt").write_text(measurement)
    print(f"wrote {case.name} in {time.monotonic() - began:.0f} s. {measurement}", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())

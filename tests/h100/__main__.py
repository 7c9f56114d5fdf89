"""Compiles our device programs for an H100, and fails if one would be wasteful there.

Run it with `make h100`, or `make h100 ARGS="--env robot.xml --backend warp"`. Nothing is run.
"""

import argparse
import pathlib
import re
import sys

from tests.h100 import programs

DOCS = pathlib.Path(__file__).parents[2] / "docs" / "reference" / "performance.md"
MAX_PROBE_KERNELS = 15


def stated_waits():
    """Returns each program's waits as the table in the docs has them."""
    table = DOCS.read_text().partition("## Compiled for an H100")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\|[^|]*\| (\d+) \|", table, re.MULTILINE)
    return {name: int(waits) for name, waits in rows}


def faults(name, cost):
    if cost.copies:
        yield f"{name} copies the ring: {cost.copies[0]}"
    if cost.scratch - cost.physics > programs.MAX_SCRATCH:
        yield f"{name} takes {cost.scratch:.1%} of the ring as scratch, and the physics {cost.physics:.1%}."
    if cost.waits > (stated := stated_waits().get(name, 0)):
        yield f"{name} waits for the host {cost.waits} times, and the docs say {stated}."
    if name in ("write", "append") and cost.kernels > MAX_PROBE_KERNELS:
        yield f"{name} launches {cost.kernels} kernels, and may launch {MAX_PROBE_KERNELS}."


def costs(options):
    program, capacity = programs.traced(options.env, options.backend)
    if "step" in options.only:
        yield "step", programs.step(program, capacity, options.donate)
    if "probe" in options.only:
        for method in ("write", "append"):
            yield method, programs.probe(program.task.env.mj_model, method, options.donate)
    if "queries" in options.only:
        yield from programs.queries(program, capacity).items()


def main():
    parts = ["step", "probe", "queries"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="quadruped")
    parser.add_argument("--backend", default="mjx")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--no-donation", dest="donate", action="store_false", help="to see it fail")
    found = []
    print(f"{'program':12}{'kernels':>8}{'waits':>8}{'scratch':>9}{'physics':>9}")
    for name, cost in costs(parser.parse_args()):
        physics = f"{cost.physics:9.1%}" if cost.physics else ""
        print(f"{name:12}{cost.kernels:8}{cost.waits:8}{cost.scratch:9.1%}{physics}", flush=True)
        found += faults(name, cost)
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()

"""`batchstudio bench`."""

import argparse
import json
from typing import TYPE_CHECKING

from batchstudio.cli import arguments

if TYPE_CHECKING:
    from batchstudio.bench.figure import Figure

SUMMARY = "Measure our cost beside the bare engine, in one run."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_simulation(parser)
    parser.add_argument("--only", metavar="A,B", help="some sections, such as throughput,memory")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(parsed: argparse.Namespace) -> None:
    from batchstudio import bench

    setup, figures = bench.run(arguments.simulation(parsed), parsed.only)
    if parsed.json:
        print(json.dumps(setup | {"figures": [figure.as_json() for figure in figures]}, indent=2))
        return
    print("\n" + ", ".join(f"{name} {value}" for name, value in setup.items()) + "\n")
    table = [("what", "ratio", "target", "measured"), *map(_cells, figures)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _cells(figure: "Figure") -> tuple[str, str, str, str]:
    target = ""
    if figure.at_least or figure.at_most:
        target = f">= {figure.at_least:g}" if figure.at_least else f"<= {figure.at_most:g}"
    if figure.value is None or figure.beside is None:
        return figure.what, figure.as_json()["ratio"], target, ""
    verdict = {None: "", True: " met", False: " MISSED"}[figure.met]
    both = " / ".join(
        f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in (figure.value, figure.beside)
    )
    return figure.what, f"{figure.ratio:.3g}", target + verdict, f"{both} {figure.unit}"

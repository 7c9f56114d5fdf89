"""`batchstudio bench`."""

import argparse
import pathlib
import shutil
from typing import TYPE_CHECKING

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.cli import arguments, output

if TYPE_CHECKING:
    from batchstudio.bench.harness import Figure

SUMMARY = "Measure our cost beside the bare engine, in one run."

_TRAINERS = {"--mjlab": "mjlab", "--isaac-lab": "Isaac Lab", "--sb3": "Stable-Baselines3"}


def add_options(parser: arguments.Parser) -> None:
    arguments.add_simulation(parser)
    parser.add_argument("--only", metavar="A,B", help="some sections, such as throughput,memory")
    for option, trainer in _TRAINERS.items():
        parser.add_argument(option, metavar="PYTHON", help=f"a Python with {trainer} and the probe")
    output.add_json(parser, "the figures")
    add = parser.add_argument_group("sweep").add_argument
    add(
        "--sweep",
        action="store_true",
        help="measure throughput from 64 to 16,384 envs, and plot it",
    )
    add("--minutes", type=float, default=20.0, help="after which no size is begun (default: 20)")
    add("--out", default="sweep.png", metavar="FILE", help="the plot (default: sweep.png)")
    add("--force", action="store_true", help="replace it if it exists")


def run(parsed: argparse.Namespace) -> output.Printout:
    arguments.check_simulation(parsed)
    if parsed.sweep:
        return _sweep(parsed)
    given = {option: getattr(parsed, option[2:].replace("-", "_")) for option in _TRAINERS}
    pythons = {option: python for option, python in given.items() if python is not None}
    for option, python in pythons.items():
        if not shutil.which(python):
            raise errors.Error(f"{option} needs a Python program, and {python} is none.")
    from batchstudio import bench

    figures = []

    def show(figure: "Figure") -> None:
        figures.append(figure.as_json())
        print(_line(figure), flush=True)

    setup = bench.run(arguments.simulation(parsed), parsed.only, pythons, show)
    text = "\n" + ", ".join(f"{name} {value}" for name, value in setup.items())
    return output.Printout(setup | {"figures": figures}, text)


def _sweep(parsed: argparse.Namespace) -> output.Printout:
    path = pathlib.Path(parsed.out).expanduser()
    minutes = validation.not_negative("--minutes", parsed.minutes)
    validation.names_among("kind of file", [path.suffix.lower()], (".png", ".svg", ".pdf"))
    if not path.parent.is_dir():
        raise errors.Error(f"The folder {path.parent} does not exist. Check the path.")
    if path.is_dir() or (path.exists() and not parsed.force):
        raise errors.exists(path)
    validation.check_writable(path)
    options = arguments.simulation(parsed)
    from batchstudio.bench import throughput

    points = throughput.sweep(options, minutes)
    table = [("backend", "envs", "way", "env-steps/s", "quartiles", "share")]
    for backend, envs, way, rate, low, high, share in points:
        quartiles = f"{low:,.0f} to {high:,.0f}"
        table.append((backend, f"{envs:,}", way, f"{rate:,.0f}", quartiles, f"{share:.2f}"))
    # The figures took minutes, so they are printed even if the plot fails.
    print(output.table(table), flush=True)
    throughput.plot_sweep(points, options.get("task", "quadruped"), path)
    return output.Printout([point._asdict() for point in points])


def _line(figure: "Figure") -> str:
    """Returns a figure as text: its ratio, its target, what it is, and what was measured."""
    target = ""
    if figure.at_least or figure.at_most:
        target = f">= {figure.at_least:g}" if figure.at_least else f"<= {figure.at_most:.3g}"
    target += {None: "", True: " met", False: " MISSED"}[figure.met]
    if figure.value is None or figure.beside is None or figure.ratio is None:
        return f"{'-':>8}  {target:<16} {figure.what}: not measured"
    both = " / ".join(
        f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in (figure.value, figure.beside)
    )
    line = f"{figure.ratio:>8.3g}  {target:<16} {figure.what}: {both} {figure.unit}"
    if figure.interval is None:
        return line
    low, high = figure.interval
    return f"{line} (95% interval: {low:.3f} to {high:.3f})"

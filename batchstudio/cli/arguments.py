"""The parser, and the options that several commands share.

Wrong options are refused here, before a command loads JAX and Warp, which takes seconds.
"""

import argparse
import dataclasses
import os
import pathlib
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from batchstudio import errors
from batchstudio.base import machine, validation
from batchstudio.base.recipe import Recipe
from batchstudio.cli import output
from batchstudio.viewer.options import VIEWERS, WindowOptions

if TYPE_CHECKING:
    from batchstudio.analysis.history import History
    from batchstudio.api.runs import Run
    from batchstudio.evaluation.report import Evaluation


class _Version(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[str] | None,
        option_string: str | None = None,
    ) -> None:
        name = machine.LIGHT if machine.has_only_probe() else machine.FULL
        print(f"{name} {machine.version_of(name)}")
        parser.exit()


class Parser(argparse.ArgumentParser):
    """Parses one command's options, with hyphens or underscores, and raises our own errors."""

    def __init__(self, command: str, summaries: Mapping[str, str]) -> None:
        listing = "\n".join(f"  {name:12}{summary}" for name, summary in summaries.items())
        # `batchstudio --help` shows the help of `view`, so that one also lists the commands.
        others = f"\n\ncommands (view if none is given):\n{listing}" if command == "view" else ""
        super().__init__(
            prog=f"batchstudio {command}",
            description=summaries[command] + others,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
        self._takes_command = self._may_take_command = False

    def add_command(self, description: str) -> None:
        """Takes another program's command after the options. Its words are not changed."""
        self._takes_command = True
        self.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help=description)

    def add_optional_command(self) -> None:
        """Takes the words after `--`, if there is one, as `command`. Sources may come before it."""
        self._may_take_command = True

    def read(self, words: list[str]) -> argparse.Namespace:
        """Parses the arguments. For an unknown option, the error suggests the nearest ones."""
        names = [str(each.metavar) for each in self._get_positional_actions()]
        self.usage = " ".join(["%(prog)s", *names, "[options]"])
        if self._takes_command:
            self.usage = "%(prog)s [options] -- COMMAND..."
        command: list[str] = []
        if self._may_take_command:
            self.usage += " [-- COMMAND...]"
            if "--" in words:
                words, command = words[: words.index("--")], words[words.index("--") + 1 :]
            self.set_defaults(command=command)
        spelled = [re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), word) for word in words]
        parsed, rest = self.parse_known_args(spelled)
        if rest and rest[0].startswith("-"):
            known = [name for name in self._option_string_actions if name.startswith("--")]
            raise errors.unknown("option", rest[0].partition("=")[0], known)
        if rest:
            self.error(f"{rest[0]!r} belongs to no option")
        if self._takes_command:
            command = words[len(words) - len(parsed.command) :]
            parsed.command = command[1:] if command[:1] == ["--"] else command
        return parsed

    def error(self, message: str) -> NoReturn:
        raise errors.Error(f"{message}. See `{self.prog} --help`.")


def add_simulation(parser: Parser, but: Sequence[str] = (), **helps: str) -> None:
    """Adds the options that `simulation` reads. One that is left out keeps the API's default.

    `but` has the fields of `Recipe` that get no option, and `helps` other texts for some.
    """
    group = parser.add_argument_group("simulation", argument_default=argparse.SUPPRESS)
    for field in dataclasses.fields(Recipe):
        if field.name not in but and (settings := dict(field.metadata)):
            settings["help"] = helps.get(field.name, settings["help"])
            flag = settings.pop("flag", f"--{field.name.replace('_', '-')}")
            group.add_argument(flag, dest=field.name, **settings)
    parser.set_defaults(distributed=None, num_hosts=None, host_index=None)
    if "devices" not in but:
        _add_distributed(parser)


def _add_distributed(parser: Parser) -> None:
    add = parser.add_argument_group("several hosts").add_argument
    add(
        "--distributed",
        nargs="?",
        const="",
        metavar="HOST:PORT",
        help="share the envs among hosts, which meet there (default: as the cluster says)",
    )
    add("--num-hosts", type=int, metavar="N", help="how many there are")
    add("--host-index", type=int, metavar="I", help="which this one is, from 0")


def check_simulation(parsed: argparse.Namespace) -> None:
    """Checks the options of `add_simulation`, as far as that needs no JAX."""
    recipe = Recipe(**_simulation_options(parsed))
    if recipe.backend == "warp":
        validation.require_extra("warp", "The warp backend", "warp")
    _check_hosts(parsed.distributed, parsed.num_hosts, parsed.host_index)
    # A plugin's file runs before the task is loaded, and may register it or extend `sys.path`.
    if "plugins" not in parsed:
        from batchstudio.rl import choices

        choices.check(recipe)


def _check_hosts(address: str | None, count: int | None, index: int | None) -> None:
    if (address, count, index) == (None, None, None):
        return
    if address is None or (address and not re.fullmatch(r".+:\d{1,5}", address)):
        raise errors.Error("Give the address at which the hosts meet: --distributed HOST:PORT.")
    if count is not None:
        validation.whole_number("--num-hosts", count, 1)
        validation.whole_number("--host-index", index, 0, count - 1)


def simulation(parsed: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments for a `Simulation`. In a distributed run, it first joins the others."""
    given = _simulation_options(parsed)
    hosts = parsed.distributed, parsed.num_hosts, parsed.host_index
    if hosts != (None, None, None):
        from batchstudio.steppers import placement

        placement.join_hosts(*hosts, given.get("devices", 1))
    return given


def _simulation_options(parsed: argparse.Namespace) -> dict[str, Any]:
    flags = [field.name for field in dataclasses.fields(Recipe) if field.metadata]
    given = {name: getattr(parsed, name) for name in flags if name in parsed}
    return given | {"settings": dict(given.get("settings", ()))}


def add_window(parser: Parser) -> None:
    """Adds the options that `window` reads."""
    add = parser.add_argument_group("window", argument_default=argparse.SUPPRESS).add_argument
    add("--viewer", metavar="|".join(VIEWERS), help="auto picks the one that suits the display")
    add("--port", type=int, metavar="P", help="of the web viewer (default: first free from 8080)")
    add(
        "--public",
        action="store_true",
        help="open the web viewer to the network, for those who have its address",
    )
    add(
        "--overlays",
        metavar="A,B",
        help="those that start on (default: command), and SETTING=VALUE",
    )
    add("--plugins", metavar="A.py,B.py", help="files with Studio plugins")
    add(
        "--hot-reload",
        nargs="?",
        const="all",
        metavar="WHAT",
        help="load again when saved: all, plugins, model or plugins' class names",
    )
    add(
        "--break",
        dest="breakpoints",
        action="append",
        metavar="CONDITION",
        help='stop when an env meets it: "reward < -1", unhealthy, "ends early"',
    )
    add("--minimal", action="store_true", help="only the scene, the timeline and plugins' panels")
    add_checks(parser)


def window(parsed: argparse.Namespace) -> WindowOptions:
    """Returns the window's options, after the checks that take no time."""
    names = [field.name for field in dataclasses.fields(WindowOptions)]
    options = WindowOptions(**{name: getattr(parsed, name) for name in names if name in parsed})
    load_checks(parsed)
    _check_window(options)
    return options


def _check_window(options: WindowOptions) -> None:
    """Checks the window's options, as far as that needs neither a display nor the plugins."""
    options.check()
    from batchstudio.overlays.registry import Choice

    if not options.plugins:
        # A plugin's file may register overlays.
        Choice.parse(options.overlays)
        validation.names_among(
            "value of --hot-reload:", options.hot_reload, ["all", "plugins", "model"]
        )
    elif not os.path.isfile(listed := str(options.plugins)):
        for name in filter(None, map(str.strip, listed.split(","))):
            validation.check_file("The plugin file", pathlib.Path(name).expanduser())


def add_checks(parser: Parser) -> None:
    """Adds the option that `load_checks` reads."""
    parser.add_argument(
        "--checks",
        action="append",
        default=[],
        metavar="FILE.py",
        help="a file with checks of your own, to run beside the built-in ones",
    )


def load_checks(parsed: argparse.Namespace) -> None:
    """Runs the files of `--checks`, so that their checks are registered."""
    for path in (pathlib.Path(each).expanduser() for each in parsed.checks):
        from batchstudio.analysis.checks import registry
        from batchstudio.rl import choices

        validation.check_file("The file of checks", path)
        if path.suffix != ".py":
            raise errors.Error(f"--checks takes a Python file, which ends in .py, not {path}.")
        before = registry.registered()
        try:
            with errors.user_errors("Its code"):
                module = choices.run_file(str(path))
        except (errors.Error, SystemExit) as error:
            cause = error if isinstance(error, errors.Error) else "Its code calls sys.exit."
            raise errors.Error(f"Cannot load the checks in {path}. {cause}") from error
        after = registry.registered()
        if after == before and all(each.function.__module__ != module.__name__ for each in after):
            raise errors.Error(f"{path} has no check. Put @batchstudio.check above a function.")


def add_source(parser: Parser) -> None:
    """Adds the arguments that `source` reads."""
    parser.add_argument(
        "source",
        nargs="+",
        metavar="SOURCE",
        help="a recording or several hosts', a run, a trainer's name, a rollout or a CSV log",
    )
    add_reading(parser)


def add_reading(parser: Parser) -> None:
    """Adds the options that say how `source` reads a rollout."""
    add = parser.add_argument
    add("--model", metavar="PATH", help="a model file, a run or a recording, whose model is used")
    add("--axes", metavar="steps,envs|envs,steps", help="the order of a rollout's first axes")
    add("--dt", type=float, metavar="SECONDS", help="the length of a rollout's or a log's steps")
    add("--quat-order", metavar="wxyz|xyzw", help="the order of a rollout's quaternions")


def _reading(parsed: argparse.Namespace, path: str) -> dict[str, Any]:
    """Returns those options of `add_reading` that are meant for one of a command's sources."""
    from batchstudio.api import sources
    from batchstudio.history.recording.logs.tables import is_table

    given = {name: getattr(parsed, name) for name in ("model", "axes", "dt", "quat_order")}
    given = {name: value for name, value in given.items() if value is not None}
    others = map(vars(parsed).get, ("ghost", "a", "b", "against"))
    named = [each for each in (*getattr(parsed, "source", ()), *others) if each]
    bare = [each for each in named if sources.needs_model(pathlib.Path(each))]
    has_table = any(is_table(pathlib.Path(each)) for each in bare)
    if path in bare:
        # A table that is held against a run or a recording can have that one's model.
        having = [each for each in named if each not in bare and has_table]
        return {"model": having[0], **given} if having else given
    # If a rollout is compared with a recording, the options are for the rollout alone.
    if bare:
        return {} if has_table else {"model": parsed.model}
    return given


def source(parsed: argparse.Namespace, path: str | None = None) -> "History":
    """Opens the recording, trainer, rollout or log at `path`, or else that of the arguments."""
    from batchstudio.api import sources
    from batchstudio.history.schema.channels import COLUMNS

    first = path or parsed.source[0]
    history = sources.open(path or parsed.source, **_reading(parsed, first))
    origin = history.store.origin
    if origin.logged and isinstance(columns := origin.tags.get(COLUMNS), dict):
        lines = output.headed({name: str(text) for name, text in columns.items()})
        errors.say(f"The columns of {origin.task}:\n{textwrap.indent(lines, '  ')}\n", sys.stderr)
    return history


def run_or_source(parsed: argparse.Namespace, path: str | None = None) -> "Run | History":
    """Like `source`, but a run's folder is opened too."""
    from batchstudio.api.runs import Run
    from batchstudio.history.runs import run_index

    first = path or parsed.source[0]
    folder, options = pathlib.Path(first).expanduser(), _reading(parsed, first)
    is_alone = (path or len(parsed.source) == 1) and options.keys() <= {"model"}
    if is_alone and run_index.is_run(folder):
        return Run(folder, **options)
    return source(parsed, path)


def any_source(parsed: argparse.Namespace, path: str | None = None) -> "Evaluation | Run | History":
    """Like `run_or_source`, but a report of `evaluate` is opened too."""
    from batchstudio.evaluation import report

    folder = pathlib.Path(path or parsed.source[0]).expanduser()
    return report.Evaluation(folder) if report.is_report(folder) else run_or_source(parsed, path)


def envs(text: str) -> list[int]:
    """Parses a list of envs and half-open ranges, such as `0,3,8:12`."""
    found: list[int] = []
    for part in text.replace(" ", "").strip(",").split(","):
        match = re.fullmatch(r"(\d{1,9})(?::(\d{1,7}))?", part)
        if not match:
            raise argparse.ArgumentTypeError(f"{part!r} is neither an env's number nor A:B")
        start, stop = match.groups()
        found += range(int(start), int(stop) if stop else int(start) + 1)
    return found


def steps(text: str) -> slice:
    """Parses one step, or a half-open range such as `10:20` or `::5`."""
    match = re.fullmatch(r"(\d+)|(\d*):(\d*)(?::([1-9]\d*))?", text.replace(" ", ""))
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a step nor A:B")
    one, start, stop, stride = (int(part) if part else None for part in match.groups())
    return slice(start, stop, stride or 1) if one is None else slice(one, one + 1, 1)


def steps_in(chosen: slice | None, present: range) -> range:
    """Returns the steps that `steps` has parsed. An end that is left out is that of `present`."""
    if chosen is None:
        return present
    start = present.start if chosen.start is None else chosen.start
    stop = present.stop if chosen.stop is None else chosen.stop
    if start >= stop:
        raise errors.Error(
            f"--steps chooses no step. There are steps {present.start} to {present.stop - 1}, and "
            "in A:B, B is left out."
        )
    return range(start, stop, chosen.step)

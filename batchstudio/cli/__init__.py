"""The command line. Each command loads what it needs when it runs, so `--help` answers at once."""

import argparse
import contextlib
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from batchstudio import errors
from batchstudio.base import machine
from batchstudio.cli import (
    arguments,
    bench,
    doctor,
    explain,
    in_trainer,
    info,
    output,
    querying,
    reporting,
    run,
    showing,
    writing,
)


class _Command(NamedTuple):
    summary: str
    run: Callable[[argparse.Namespace], output.Printout | int | None]
    add_options: Callable[[arguments.Parser], None] = output.add_json


_COMMANDS = {
    "view": _Command(showing.VIEW_SUMMARY, showing.view, showing.add_view_options),
    "record": _Command(writing.RECORD_SUMMARY, writing.record, writing.add_record_options),
    "replay": _Command(showing.REPLAY_SUMMARY, showing.replay, showing.add_replay_options),
    "run": _Command(run.SUMMARY, run.run, run.add_options),
    "attach": _Command(showing.ATTACH_SUMMARY, showing.attach, showing.add_attach_options),
    "info": _Command(info.SUMMARY, info.run, info.add_options),
    "explain": _Command(explain.SUMMARY, explain.run, explain.add_options),
    "read": _Command(querying.READ_SUMMARY, querying.read, querying.add_read_options),
    "rank": _Command(querying.RANK_SUMMARY, querying.rank, querying.add_rank_options),
    "cross-check": _Command(
        querying.CROSS_CHECK_SUMMARY, querying.cross_check, querying.add_cross_check_options
    ),
    "evaluate": _Command(
        in_trainer.EVALUATE_SUMMARY, in_trainer.evaluate, in_trainer.add_evaluate_options
    ),
    "branch": _Command(in_trainer.BRANCH_SUMMARY, in_trainer.branch, in_trainer.add_branch_options),
    "compare": _Command(
        reporting.COMPARE_SUMMARY, reporting.compare, reporting.add_compare_options
    ),
    "save": _Command(writing.SAVE_SUMMARY, writing.save, writing.add_save_options),
    "render": _Command(writing.RENDER_SUMMARY, writing.render, writing.add_render_options),
    "publish": _Command(writing.PUBLISH_SUMMARY, writing.publish, writing.add_publish_options),
    "bench": _Command(bench.SUMMARY, bench.run, bench.add_options),
    "envs": _Command(reporting.ENVS_SUMMARY, reporting.envs),
    "doctor": _Command(doctor.SUMMARY, doctor.run),
}
_IN_LIGHT_INSTALL = (
    "run",
    "info",
    "explain",
    "read",
    "rank",
    "cross-check",
    "evaluate",
    "branch",
    "compare",
    "save",
    "doctor",
)
# These have an exit status of their own, and return no `Printout`.
_PRINT_THEIR_OWN = ("run", "explain")
# The exit statuses that a shell reports for SIGINT and SIGPIPE.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141
_RESEND_SECONDS = 0.05
_GC_THRESHOLD = 50_000


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    warnings.formatwarning = lambda message, *_, **__: errors.printable(
        f"batchstudio: warning: {message}\n"
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack a letter of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imports and tracing create millions of long-lived objects, so collect garbage less often.
    gc.set_threshold(_GC_THRESHOLD)
    try:
        name, parsed = parse(sys.argv[1:] if argv is None else argv)
        # The command of `run` must get the user's environment, and has the GPU to itself.
        if name != "run":
            machine.turn_off_preallocation()
        if name not in _IN_LIGHT_INSTALL:
            machine.require_full_install(f"The command {name}")
        with _no_lost_interrupts():
            status = _run(name, parsed)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as with `| head`. A normal exit would try to flush again.
        os._exit(_EXIT_BROKEN_PIPE)
    except errors.Error as error:
        print(f"batchstudio: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        # A compile cannot be stopped, and a normal exit would wait for it.
        os._exit(_EXIT_INTERRUPTED)


def _run(name: str, parsed: argparse.Namespace) -> int:
    as_json = getattr(parsed, "json", False) and name not in _PRINT_THEIR_OWN
    with output.stdout_to_stderr() if as_json else contextlib.nullcontext():
        result = _COMMANDS[name].run(parsed)
    if not isinstance(result, output.Printout):
        return result or 0
    result.show(as_json)
    return 0


def parse(argv: Sequence[str]) -> tuple[str, argparse.Namespace]:
    """Returns the name of the command, which is `view` if none is given, and its arguments."""
    words = list(argv)
    name = words.pop(0) if words and not words[0].startswith("-") else "view"
    if name not in _COMMANDS:
        error = errors.unknown("command", name, _COMMANDS)
        raise errors.Error(f"{error} A task or a model file goes after --env.")
    parser = arguments.Parser(name, {key: each.summary for key, each in _COMMANDS.items()})
    _COMMANDS[name].add_options(parser)
    return name, parser.read(words)


@contextlib.contextmanager
def _no_lost_interrupts() -> Iterator[None]:
    """Sends Ctrl-C again if Python had to ignore it.

    That happens when it arrives inside a callback of the garbage collector, and JAX has one.
    """
    previous_hook = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            # A signal that is sent from here would be raised inside this hook, and lost again.
            threading.Timer(_RESEND_SECONDS, os.kill, [os.getpid(), signal.SIGINT]).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook

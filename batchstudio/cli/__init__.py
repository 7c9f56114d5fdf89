"""The command line. Each command loads what it needs when it runs, so `--help` answers at once."""

import contextlib
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

from batchstudio import errors
from batchstudio.base import machine
from batchstudio.cli import (
    arguments,
    attach,
    bench,
    compare,
    doctor,
    envs,
    explain,
    info,
    publish,
    record,
    render,
    replay,
    run,
    view,
)

_COMMANDS = {
    "view": view,
    "record": record,
    "replay": replay,
    "run": run,
    "attach": attach,
    "info": info,
    "explain": explain,
    "compare": compare,
    "render": render,
    "publish": publish,
    "bench": bench,
    "envs": envs,
    "doctor": doctor,
}
_IN_LIGHT_INSTALL = ("run", "info", "explain", "doctor")
# The exit statuses that a shell reports for SIGINT and SIGPIPE.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141
_RESEND_SECONDS = 0.05
_GC_THRESHOLD = 50_000


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, `view` if none is named, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    name = words.pop(0) if words and not words[0].startswith("-") else "view"
    warnings.formatwarning = lambda message, *_, **__: errors.printable(
        f"batchstudio: warning: {message}\n"
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack a letter of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imports and tracing create millions of long-lived objects, so collect garbage less often.
    gc.set_threshold(_GC_THRESHOLD)
    # The command of `run` must get the user's environment, and has the GPU to itself.
    if name != "run":
        machine.turn_off_preallocation()
    try:
        if name not in _COMMANDS:
            error = errors.unknown("command", name, _COMMANDS)
            raise errors.Error(f"{error} A task or a model file goes after --env.")
        command = _COMMANDS[name]
        parser = arguments.Parser(name, {key: each.SUMMARY for key, each in _COMMANDS.items()})
        command.add_options(parser)
        parsed = parser.read(words)
        if name not in _IN_LIGHT_INSTALL:
            machine.require_full_install(f"The command {name}")
        with _no_lost_interrupts():
            command.run(parsed)
        sys.stdout.flush()
        return 0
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

"""Gives a trainer's env a probe through its adapter: for `watch`, and under `batchstudio run`."""

import contextlib
import functools
import shlex
import sys
import weakref
from types import ModuleType
from typing import Any

from batchstudio import errors
from batchstudio.api.probe import Probe
from batchstudio.link import address
from batchstudio.link.server import names_in_this_process
from batchstudio.probe import settings
from batchstudio.probe.faults import LOG
from batchstudio.probe.recorder import Recorder
from batchstudio.trainers import adapter as adapters
from batchstudio.trainers import default_log, launch
from batchstudio.trainers.adapter import Adapter

# The env of each open probe.
_envs: dict[Probe, weakref.ref[object]] = {}


def watch(
    env: object,
    name: str = "trainer",
    history: float | None = None,
    *,
    adapter: type[Adapter] | None = None,
    **options: Any,
) -> Probe:
    """Records every step of an env from now on, and lets viewers attach.

    Go on using the env as before. An env has one probe, so this closes any that it has already.

    Args:
        env: An env of mjlab, Isaac Lab or Gymnasium, a vector env, Newton's solver, Playground's
            `RSLRLBraxWrapper`, or any other env that has an `Adapter`. It may be inside wrappers
            that give it as `unwrapped`.
        name: The name by which `attach` finds the trainer.
        history: The least number of simulated seconds that the ring keeps, as for `Probe`.
        adapter: The adapter to use. The default is the one that is installed for the env's class.
        **options: The other options of `Probe`, such as `incidents` and `when`.

    Returns:
        The probe. Closing it ends the recording, and so does closing an env that can be
        closed.
    """
    if adapter is None:
        env, adapter = adapters.find(env)
    else:
        env = adapters.unwrapped(env, adapters.checked(adapter, repr(adapter)))
    if found := sorted(options.keys() & {"dt", "model"}):
        raise errors.Error(f"watch reads {found[0]}= from the env. Leave it out.")
    core = getattr(env, "unwrapped", env) if adapter.keeps_wrappers else env
    for earlier, reference in list(_envs.items()):
        if reference() is core:
            LOG.warning("This env is watched again, so its probe %r is closed.", earlier.name)
        if reference() is core or reference() is None:
            earlier.close()
    description = adapter.describe(env)
    if not isinstance(description, settings.EnvDescription):
        raise errors.Error(
            f"{adapter.__name__}.describe must return a batchstudio.EnvDescription, not "
            f"{type(description).__name__}."
        )
    # Under `run`, this probe takes the place of the one that has kept the log so far.
    if (given := launch.Launch.of_this_process()) and options.get("log") is None:
        options |= default_log.options_of(given)
    # A clip takes as long to save as dozens of steps of a small batch do.
    options.setdefault("log_every", max(settings.LOG_EVERY, 4 * description.min_steps))
    with contextlib.ExitStack() as on_error:
        probe = on_error.enter_context(Probe(description.model, name, history, **options))
        probe.recorder.describe(description)
        adapter(env, probe.recorder).attach()
        _envs[probe] = weakref.ref(core)
        on_error.pop_all()
    probe.recorder.at_close(lambda: _envs.pop(probe))
    return probe


def patch(module: ModuleType) -> None:
    """Has each env of a trainer's module watched. `sitecustomize` calls it after the import."""
    if (given := launch.Launch.of_this_process()) and given.job:
        from batchstudio.api import takeover

        takeover.prepare(module, given, watch)
        return
    with launch.reporting_errors():
        adapter = adapters.load(module.__name__)
        with errors.user_errors(f"{adapter.__name__}.patch"):
            adapter.patch(module, functools.partial(_start, adapter))


def _start(adapter: type[Adapter], env: object) -> Recorder | None:
    """Watches an env with the options of `run`. If that fails, training goes on without a probe."""
    with launch.reporting_errors(), errors.user_errors(adapter.__name__):
        given = launch.Launch.of_this_process()
        assert given is not None
        options = {**given.options, **default_log.options_of(given)}
        probe = watch(env, _free_name(given.name), adapter=adapter, **options)
        _say_how_to_attach(probe)
        return probe.recorder
    return None


def _free_name(name: str) -> str:
    """Returns the run's name, with a number if this process has several envs at once."""
    own, suffix = names_in_this_process(), settings.this_rank().suffix
    return next(each for each in address.numbered(name) if each + suffix not in own)


def _say_how_to_attach(probe: Probe) -> None:
    """Of several ranks, only the first says it."""
    rank = settings.this_rank()
    if not rank.number:
        joined = address.without_rank(probe.name) if rank.suffix else probe.name
        command = f"batchstudio attach {shlex.quote(joined)}"
        errors.say(f"batchstudio: recording. To see the envs, run: {command}", sys.stderr)

"""Refuses a command's wrong options before it loads JAX and Warp, which takes seconds."""

import argparse
import os
import pathlib
import re

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.viewer.options import WindowOptions

BACKENDS = ("mjx", "warp", "mujoco")


def simulation(parsed: argparse.Namespace) -> None:
    """Checks the options from `arguments.add_simulation`."""
    given = vars(parsed)
    validation.batch_numbers(given)
    validation.names_among("backend", [given.get("backend", BACKENDS[0])], BACKENDS)
    if given.get("backend") == "warp":
        validation.require_extra("warp", "The warp backend", "warp")
    _hosts(parsed.distributed, parsed.num_hosts, parsed.host_index)
    # A plugin's file runs before the task is loaded, and may register it or extend `sys.path`.
    if "plugins" not in given:
        _task_and_policy(parsed)


def window(options: WindowOptions) -> None:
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


def _hosts(address: str | None, count: int | None, index: int | None) -> None:
    if (address, count, index) == (None, None, None):
        return
    if address is None or (address and not re.fullmatch(r".+:\d{1,5}", address)):
        raise errors.Error("Give the address at which the hosts meet: --distributed HOST:PORT.")
    if count is not None:
        validation.whole_number("--num-hosts", count, 1)
        validation.whole_number("--host-index", index, 0, count - 1)


def _task_and_policy(parsed: argparse.Namespace) -> None:
    from batchstudio.history.model import model_files
    from batchstudio.rl import choices, references

    given = vars(parsed)
    task, keyframe = given.get("task", "quadruped"), given.get("keyframe")
    has_own_start = keyframe is not None or bool(given.get("reset_noise"))
    choices.check_task(task, has_settings="settings" in given, has_own_start=has_own_start)
    if path := choices.model_path(task):
        model = model_files.load(path)
        if keyframe is not None:
            choices.keyframe_id(model, keyframe)
    policy, randomize = given.get("policy"), given.get("randomize")
    # A module may be found only once the user's code before it has run, as one beside its file is.
    if not (references.is_reference(task) and references.names_module(policy)):
        choices.check_policy(policy, "stochastic" in given, given.get("policy_obs"))
    if not references.names_module(randomize):
        choices.check_randomiser(randomize)

"""Switches the policy between checkpoints while the batch runs, and the panel that does it."""

import concurrent.futures
import dataclasses
import functools
import pathlib
import time

from mujoco.studio import messages, plugin

from batchstudio import errors
from batchstudio.rl import checkpoints
from batchstudio.viewer import widgets, worker
from batchstudio.viewer.widgets import Widgets

_POLL_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class CheckpointsSnapshot(messages.Snapshot):
    """What is on offer, and what is in use."""

    offered: tuple[pathlib.Path, ...]
    current: pathlib.Path
    following: bool
    problem: str


@dataclasses.dataclass(frozen=True)
class CheckpointEvent(messages.Event):
    """Asks for one checkpoint, or with None for the newest from now on."""

    path: pathlib.Path | None


class Switcher(plugin.SimPlugin):
    """Lists and loads on a thread of its own, since a checkpoint may be on a slow disk."""

    def __init__(self, policy: checkpoints.CheckpointPolicy) -> None:
        self._policy = policy
        self._wanted = None if policy.newest_wanted else policy.path
        self._pending: concurrent.futures.Future[CheckpointsSnapshot] | None = None
        self._due = 0.0
        self._failed: tuple[object, str] = None, ""

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_choice(self, event: CheckpointEvent) -> None:
        self._wanted, self._due = event.path, 0.0

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_pre_step(self, _: messages.PreStepEvent) -> None:
        if self._pending is not None and self._pending.done():
            self.handle.send_to_viewer(self._pending.result())
            self._pending = None
        if self._pending is None and time.monotonic() >= self._due:
            self._pending = worker.start(functools.partial(self._look, self._wanted))
            self._due = time.monotonic() + _POLL_SECONDS

    def _look(self, wanted: pathlib.Path | None) -> CheckpointsSnapshot:
        """One that fails is tried again when it grows: it may be a copy that is still arriving."""
        policy, problem = self._policy, ""
        offered = tuple(checkpoints.complete_in(policy.folder))
        target = wanted or (offered[-1] if offered else policy.path)
        if target != policy.path:
            try:
                version = target, sum(file.stat().st_size for file in target.rglob("*"))
            except OSError:
                version = object()
            try:
                if version == self._failed[0]:
                    problem = self._failed[1]
                else:
                    policy.load(target)
            except errors.Error as error:
                problem = str(error)
                self._failed = version, problem
        return CheckpointsSnapshot(offered, policy.path, wanted is None, problem)


def draw(ui: Widgets, state: CheckpointsSnapshot) -> CheckpointEvent | None:
    """Returns what the user has just asked for."""
    ui.heading("Policy")
    newest_first = state.offered[::-1]
    picked = ui.choice("checkpoint", _name(state.current), list(map(_name, newest_first)), 12.5)
    ui.tip(str(state.current))
    following = ui.checkbox("newest", "Follow the newest", state.following)
    if state.problem:
        ui.text(state.problem, widgets.DANGER, wrap=True)
    if picked is not None:
        return CheckpointEvent(newest_first[picked])
    if following != state.following:
        return CheckpointEvent(None if following else state.current)
    return None


def _name(path: pathlib.Path) -> str:
    return f"after {int(path.name):,} steps" if path.name.isdecimal() else path.name

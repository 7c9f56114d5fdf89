"""Switches the policy between checkpoints while the batch runs."""

import concurrent.futures
import functools
import pathlib
import time

from mujoco.studio import messages, plugin

from batchstudio import errors
from batchstudio.rl.policies import checkpoints
from batchstudio.viewer.events import CheckpointEvent, CheckpointsSnapshot
from batchstudio.viewer.sim import worker

_POLL_SECONDS = 1.0


class CheckpointSwitcher(plugin.SimPlugin):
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

"""Switches the policy between checkpoints while the batch runs."""

import concurrent.futures
import functools
import pathlib
import time

from mujoco.studio import messages, plugin

from batchstudio import errors
from batchstudio.rl.policies.stored_policy import StoredPolicy
from batchstudio.viewer import jobs
from batchstudio.viewer.events import CheckpointEvent, CheckpointsSnapshot

_POLL_SECONDS = 1.0


class CheckpointSwitcher(plugin.SimPlugin):
    """Lists and loads checkpoints on a worker thread, since they may be on a slow disk."""

    def __init__(self, policy: StoredPolicy) -> None:
        self._policy = policy
        self._wanted = None if policy.newest_wanted else policy.path
        self._pending: concurrent.futures.Future[CheckpointsSnapshot] | None = None
        self._due = 0.0
        self._failed_version: object = None
        self._failure = ""

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_choice(self, event: CheckpointEvent) -> None:
        self._wanted, self._due = event.path, 0.0

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_pre_step(self, _: messages.PreStepEvent) -> None:
        if self._pending is not None and self._pending.done():
            self.handle.send_to_viewer(self._pending.result())
            self._pending = None
        if self._pending is None and time.monotonic() >= self._due:
            self._pending = jobs.start(functools.partial(self._refresh, self._wanted))
            self._due = time.monotonic() + _POLL_SECONDS

    def _refresh(self, wanted: pathlib.Path | None) -> CheckpointsSnapshot:
        """Lists the checkpoints, and loads `wanted`, or the newest if that is None.

        A checkpoint that fails to load is tried again when its size changes, since it may be a copy
        that is not yet complete.
        """
        policy, problem = self._policy, ""
        offered = tuple(policy.offered())
        target = wanted or (offered[-1] if offered else policy.path)
        if target != policy.path:
            try:
                version = target, sum(file.stat().st_size for file in (target, *target.rglob("*")))
            except OSError:
                version = object()  # It equals no earlier version, so the load is tried.
            try:
                if version == self._failed_version:
                    problem = self._failure
                else:
                    policy.load(target)
            except errors.Error as error:
                problem = str(error)
                self._failed_version, self._failure = version, problem
        return CheckpointsSnapshot(offered, policy.path, wanted is None, problem or policy.problem)

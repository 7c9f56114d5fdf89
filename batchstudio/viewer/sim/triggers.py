"""Handles the keys that restart envs and fire launchers."""

from collections.abc import Callable

import numpy as np
from mujoco.studio import messages, plugin

from batchstudio.steppers import launchers
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.player import Player
from batchstudio.viewer.events import LaunchEvent, NoticeEvent, RestartEvent
from batchstudio.viewer.sim import editor


class Triggers(plugin.SimPlugin):
    """Restarts envs and fires launchers.

    Both actions overwrite the newest row, so the history stays, and a rerun from that row repeats
    them.
    """

    def __init__(self, player: Player) -> None:
        self._player = player

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_restart(self, event: RestartEvent) -> None:
        if self._act(event.position, Batch.end_episodes) and self._player.paused:
            self._player.step_once()

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_launch(self, event: LaunchEvent) -> None:
        self._act(event.position, lambda batch, envs: launchers.fire(batch, event.launchers, envs))

    def _act(self, position: int | None, act: Callable[[Batch, np.ndarray], None]) -> bool:
        batch, refusal = self._player.batch, editor.refusal(self._player)
        if batch is None or refusal:
            self.handle.send_to_viewer(NoticeEvent(refusal))
            return False
        envs = np.arange(len(batch.store.env_ids)) if position is None else np.array([position])
        act(batch, envs)
        return True

"""The sim thread's side of the window: feeds Studio's batch grid, and reports to our panels."""

import copy
import time
from typing import Any

import mujoco
import numpy as np
from mujoco.studio import batch_fields, batch_source, messages, plugin

from batchstudio import overlays
from batchstudio.history import state
from batchstudio.history.history import History
from batchstudio.overlays import subject
from batchstudio.steppers.player import Player
from batchstudio.viewer.report import Cell, OverlaysSnapshot, Report
from batchstudio.viewer.selector import Selector, Shown
from batchstudio.viewer.watch import Watch

_DEFAULT_SHOWN = 9
_NOTICE_SECONDS = 5.0
_POSE = ("qpos", "mocap_pos", "mocap_quat")


class Source(plugin.SimPlugin, batch_source.BatchSource):
    """A history as Studio's `BatchSource`. Studio's index of a sim is its position in `env_ids`."""

    def __init__(self, history: History, player: Player, overlay_names: tuple[str, ...]) -> None:
        self._player = player
        self._store = player.store
        self._selector = Selector(history)
        self._watch = Watch(self._store)
        self._overlays = overlay_names
        self._selected = 0
        self._shown: Shown | None = None
        self._cells: dict[int, Cell] = {}
        self._poses = np.zeros(0)
        self._looks: tuple[list[int], dict[str, np.ndarray]] = [], {}
        self._notice, self._notice_until = "", 0.0

    @property
    def nsim(self) -> int:
        return len(self._store.env_ids)

    @property
    def active_sim(self) -> int:
        return self._selected

    @property
    def default_shown_nsim(self) -> int:
        return _DEFAULT_SHOWN

    def set_active_sim(self, sim: int | None, model: Any, data: Any) -> None:
        self._selected = min(sim or 0, self.nsim - 1)

    def model_fields(self, model: Any, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the shown envs' own sizes, colours and frames."""
        if ids.tolist() != self._looks[0]:
            models, envs = self._store.origin.models, self._store.env_ids[ids]
            drawn = models.fields.keys() & batch_fields.SUPPORTED_MODEL_FIELDS
            fields = {name: models.fields[name][envs] for name in drawn}
            if "geom_rgba" in fields:
                # Studio draws a geom's material in place of its colour.
                own = (fields["geom_rgba"] != models.nominal.geom_rgba).any(axis=-1)
                materials: Any = fields.get("geom_matid", models.nominal.geom_matid)
                fields["geom_matid"] = np.where(own, -1, materials)
            self._looks = ids.tolist(), fields
        return self._looks[1]

    def states(self, model: Any, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """Returns the shown envs' poses. Only this call knows which they are, so it does it all."""
        player = self._player
        shown = self._selector.show(ids, player.cursor)
        if shown is not self._shown:
            self._take(shown, ids)
        pose = shown.poses[ids.tolist().index(self._selected)]
        mujoco.mj_copyData(self.handle.data, model, pose.data)
        steps = self._store.steps
        self.handle.send_to_viewer(
            Report(
                steps=steps,
                step=shown.step,
                paused=player.paused,
                replaying=player.cursor < steps[-1],
                speed=player.speed,
                steps_per_second=player.steps_per_second,
                cells=self._cells,
                findings=self._watch.look(self._selected, player.cursor),
                notice=self._notice if time.monotonic() < self._notice_until else "",
            )
        )
        return self._poses, messages.BATCH_STATE_SIG

    def status(self, ids: np.ndarray) -> np.ndarray:
        health = np.array([self._cells[position].channels["health"] for position in ids.tolist()])
        return np.where(health & state.DIVERGED, int(mujoco.mjtWarning.mjWARN_BADQPOS), 0)

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_init(self, _: plugin.SimInitEvent) -> None:
        self.handle.batch = self
        # A copy, since Studio writes the user's edits into the model that it is given.
        self.handle.set_model(copy.copy(self._store.origin.models.nominal))

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_overlays(self, snapshot: OverlaysSnapshot) -> None:
        self._overlays, self._shown = snapshot.names, None

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_load_model(self, _: messages.LoadModelEvent) -> bool:
        self._refuse("To load another model, start again with --env.")
        return True

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_state_edit(self, _: messages.StateEvent) -> bool:
        self._refuse("The state cannot be edited. To push a body, play and Ctrl-drag it.")
        return True

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_option_edit(self, _: messages.MjOptionSnapshot) -> bool:
        unchanged = copy.copy(self._store.origin.models.nominal.opt)
        self.handle.send_to_viewer(messages.MjOptionSnapshot(unchanged))
        self._refuse("Physics settings are compiled in. Change them in the model.")
        return True

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_controls(self, controls: messages.StepControlSnapshot) -> None:
        if controls.noise_scale:
            self._refuse("Control noise is not applied to a batch. Try --policy random.")

    def _refuse(self, notice: str) -> None:
        self._notice, self._notice_until = notice, time.monotonic() + _NOTICE_SECONDS

    def _take(self, shown: Shown, positions: np.ndarray) -> None:
        self._shown = shown
        self._cells = {
            position: Cell(
                frame.channels,
                overlays.draw(frame, self._overlays),
                subject.crown(pose.model, pose.data),
            )
            for position, frame, pose in zip(
                positions.tolist(), shown.frames, shown.poses, strict=True
            )
        }
        rows = [[pose.channels[part].ravel() for part in _POSE] for pose in shown.poses]
        self._poses = np.array([np.concatenate(row) for row in rows], np.float64)

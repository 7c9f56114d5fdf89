"""Mirrors the selected env in the sim thread's `MjData`, and sends edits of it to the device.

An edit of the state is written into the env's newest row. An edit of an input becomes an override.
Like an input in an `MjData`, it stays until it is written again or another env is selected.
"""

import collections

import mujoco
import numpy as np
from mujoco.studio import messages, plugin

from batchstudio.history.base_history import Frame
from batchstudio.history.schema import state
from batchstudio.steppers.player import STEP_PRIORITY, Player
from batchstudio.steppers.transition import FORCES
from batchstudio.viewer.events import ClearOverridesEvent, NoticeEvent, PullSnapshot, SteerEvent

STATE = tuple(part for part in state.PARTS if part not in (*FORCES, "ctrl", "qacc_warmstart"))
"""The parts of the integration state that an edit overwrites."""

_XFRC = int(mujoco.mjtState.mjSTATE_XFRC_APPLIED)


def refusal(player: Player) -> str:
    """Returns why the row at the cursor cannot be edited, or an empty string if it can."""
    if player.batch is None:
        return "This history is only played, and cannot be edited."
    if player.cursor < player.store.steps[-1]:
        return "The past cannot be edited. Press Resume from here first."
    return ""


class Editor(plugin.SimPlugin):
    """Finds edits by comparing the `MjData` with what it last wrote there.

    Attributes:
        position: The selected env's position in `env_ids`.
        overrides: The user's overrides of its inputs, by their names in `InputOverrides`.
        stale: Whether the data must be filled again, though the row is the same.
        pull: The Ctrl-drag that is in progress, if any.
    """

    def __init__(self, player: Player, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self._player = player
        self._model, self._data = model, data
        self.position = 0
        self.overrides: dict[str, np.ndarray] = {}
        self.stale = True
        self.pull: mujoco.MjvPerturb | None = None
        self._applied_model: mujoco.MjModel | None = None
        self._baseline = self._parts()
        self._pending_steer: SteerEvent | None = None
        self._shown_force_hashes: collections.deque[int] = collections.deque(maxlen=1024)

    def select(self, position: int) -> None:
        if position != self.position:
            self._apply_edits()
            self.position, self.stale = position, True
            self._set_overrides({})
            self._steer()

    def show(self, frame: Frame) -> None:
        """Fills the data with a frame of the selected env, and the model with that env's values."""
        models = frame.origin.models
        # The same object means the same values, since `Models` keeps the ones that it has built.
        if frame.model is not self._applied_model:
            self._applied_model = frame.model
            models.apply_fields(self._model, frame.env, frame.step, but=models.options)
        row = dict(frame.channels)
        if "action" in self.overrides and not self._in_the_past:
            action = self.overrides["action"]
            row["ctrl"] = np.where(np.ma.getmaskarray(action), row["ctrl"], np.ma.getdata(action))
        if row["xfrc_applied"].any():
            self._shown_force_hashes.append(hash(row["xfrc_applied"].astype(float).tobytes()))
        state.load(self._model, self._data, row)
        # Studio runs forward passes of its own, which then begin at the converged solution.
        self._data.qacc_warmstart = self._data.qacc
        self._baseline, self.stale = self._parts(), False

    def reset(self, keyframe: int | None) -> None:
        """Runs after a reset of the batch. Studio has set the data to the keyframe, if any."""
        batch = self._player.batch
        if batch is not None and keyframe is not None and keyframe >= 0:
            parts = self._parts()
            batch.amend(np.arange(len(batch.store.env_ids)), {name: parts[name] for name in STATE})
        self._set_overrides(
            {name: value for name, value in self.overrides.items() if name == "command"}
        )

    @messages.handler(priority=STEP_PRIORITY + 1)
    def _on_step(self, _: messages.StepEvent) -> None:
        self._apply_edits()
        if self.pull is not None and not self._player.paused:
            # The drag is a spring, so its force is computed for every step. At the window's frame
            # rate, it would be unstable and throw the body.
            self._data.xfrc_applied[:] = 0.0
            mujoco.mjv_applyPerturbForce(self._model, self._data, self.pull)
            self._push(self._data.xfrc_applied.copy())

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_pull(self, snapshot: PullSnapshot) -> None:
        self.pull = snapshot.perturb

    @messages.handler(priority=messages.Priority.INTERNAL + 1)
    def _on_state(self, event: messages.StateEvent) -> None:
        """Tells the user why an edit from the window will have no effect."""
        batch, reason = self._player.batch, refusal(self._player)
        if batch and not batch.task.bare and event.state_sig == mujoco.mjtState.mjSTATE_CTRL:
            reason = "On a task, the policy owns ctrl."
        if reason:
            self.handle.send_to_viewer(NoticeEvent(reason))

    @messages.handler(priority=messages.Priority.INTERNAL + 1)
    def _on_perturb(self, snapshot: messages.PerturbSnapshot) -> bool:
        """Applies the window's forces, unless they only repeat those of a row that was shown.

        Studio sends its forces on every frame. While paused, they are the shown row's own.
        """
        if snapshot.state_sig != _XFRC or snapshot.state.size != self._data.xfrc_applied.size:
            return False
        if self.pull is not None or hash(snapshot.state.tobytes()) in self._shown_force_hashes:
            return True
        if snapshot.state.any() or "xfrc_applied" in self.overrides:
            self._push(snapshot.state.reshape(-1, 6).copy())
        return True

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_steer(self, event: SteerEvent) -> None:
        # The event may arrive before the selection of its env, so it waits for that.
        self._pending_steer = event
        self._steer()

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_clear_overrides(self, _: ClearOverridesEvent) -> None:
        self._set_overrides({})
        self.stale = True

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_exit(self, _: messages.ExitEvent) -> None:
        # The simulation outlives the window, which may be closed in the middle of a push.
        self._set_overrides({})

    @property
    def _in_the_past(self) -> bool:
        return self._player.cursor < self._player.store.steps[-1]

    def _parts(self) -> dict[str, np.ndarray]:
        return {part: np.array(getattr(self._data, part)) for part in (*STATE, *FORCES, "ctrl")}

    def _push(self, xfrc: np.ndarray) -> None:
        self._data.xfrc_applied = self._baseline["xfrc_applied"] = xfrc
        self._set_overrides(self.overrides | {"xfrc_applied": xfrc})
        self.stale = True

    def _steer(self) -> None:
        if self._pending_steer is not None and self._pending_steer.position == self.position:
            self._set_overrides(self.overrides | {"command": self._pending_steer.command})
            self._pending_steer = None

    def _apply_edits(self) -> None:
        before, current = self._baseline, self._parts()
        batch = self._player.batch
        edited = {
            name: value
            for name, value in current.items()
            if value.tobytes() != before[name].tobytes()
        }
        if not edited:
            return
        self._baseline, self.stale = current, True
        if batch is None or self._in_the_past:
            return
        overrides = dict(self.overrides)
        for name in edited.keys() & FORCES:
            changed = current[name] != before[name]
            overrides[name] = np.where(changed, current[name], overrides.get(name, 0.0))
        if "ctrl" in edited and batch.task.bare:
            # The masked elements of an action are those that the user does not override.
            masked = np.ma.getmaskarray(overrides["action"]) if "action" in overrides else True
            unchanged = current["ctrl"] == before["ctrl"]
            overrides["action"] = np.ma.array(current["ctrl"], mask=masked & unchanged)
        self._set_overrides(overrides)
        if values := {name: edited[name] for name in STATE if name in edited}:
            batch.amend(np.array([self.position]), values)

    def _set_overrides(self, overrides: dict[str, np.ndarray]) -> None:
        if self._player.batch is not None:
            self.overrides = {
                name: v for name, v in overrides.items() if name not in FORCES or v.any()
            }
            self._player.batch.set_overrides(self.position, **self.overrides)

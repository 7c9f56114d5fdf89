"""Makes the sim thread's `MjData` the selected env, and takes what is written there to the device.

The state is written into the env's newest row. Inputs are held, as they would stay in an `MjData`,
until they are written again or another env is selected.
"""

import collections
from typing import Any

import mujoco
import numpy as np
from mujoco.studio import messages, plugin

from batchstudio.history.frame import Frame
from batchstudio.history.schema import state
from batchstudio.steppers.overrides import FORCES
from batchstudio.steppers.player import Player
from batchstudio.steppers.plugin import STEP_PRIORITY
from batchstudio.viewer.events import ClearOverridesEvent, NoticeEvent, PullSnapshot, SteerEvent

STATE = tuple(part for part in state.PARTS if part not in (*FORCES, "ctrl", "qacc_warmstart"))
"""The parts of the integration state that an edit overwrites."""

_XFRC = int(mujoco.mjtState.mjSTATE_XFRC_APPLIED)


def refusal(player: Player) -> str:
    """Returns why the row at the cursor cannot be edited, or nothing."""
    if player.batch is None:
        return "This history is only played, and cannot be edited."
    past = player.cursor < player.store.steps[-1]
    return "The past cannot be edited. Press Resume from here first." * past


class Editor(plugin.SimPlugin):
    """Finds edits by comparing the data with what it last put there.

    Attributes:
        position: The selected env.
        held: Its inputs that are the user's, by their names in `InputOverrides`.
        stale: Whether the data must be filled again, though the row is the same.
        pull: The drag that is going on, if any.
    """

    def __init__(self, player: Player, model: Any, data: Any) -> None:
        self._player = player
        self._model, self._data = model, data
        self.position = 0
        self.held: dict[str, np.ndarray] = {}
        self.stale = True
        self.pull: Any = None
        self._dressed: int | None = None
        self._seen = self._parts()
        self._steering: SteerEvent | None = None
        self._echoes: collections.deque[int] = collections.deque(maxlen=1024)

    def select(self, position: int) -> None:
        if position != self.position:
            self._absorb()
            self.position, self.stale = position, True
            self._hold({})
            self._steer()

    def show(self, frame: Frame) -> None:
        """Fills the data with a frame of the selected env, and the model with that env's values."""
        models = self._player.store.origin.models
        if frame.env != self._dressed:
            self._dressed = frame.env
            models.dress(self._model, frame.env, models.options)
        row = dict(frame.channels)
        if "action" in self.held and not self._in_the_past:
            action = self.held["action"]
            row["ctrl"] = np.where(np.ma.getmaskarray(action), row["ctrl"], np.ma.getdata(action))
        if row["xfrc_applied"].any():
            self._echoes.append(hash(row["xfrc_applied"].astype(float).tobytes()))
        state.load(self._model, self._data, row)
        self._seen, self.stale = self._parts(), False

    def reset(self, keyframe: int | None) -> None:
        """Follows a reset of the batch. Studio has put the data at the keyframe, if any."""
        batch = self._player.batch
        if batch is not None and keyframe is not None and keyframe >= 0:
            parts = self._parts()
            batch.amend(np.arange(len(batch.store.env_ids)), {name: parts[name] for name in STATE})
        self._hold({name: value for name, value in self.held.items() if name == "command"})

    @messages.handler(priority=STEP_PRIORITY + 1)
    def _on_step(self, _: messages.StepEvent) -> None:
        self._absorb()
        if self.pull is not None and not self._player.paused:
            # The drag is a spring. Worked out at the window's pace, it would fling the body.
            self._data.xfrc_applied[:] = 0.0
            mujoco.mjv_applyPerturbForce(self._model, self._data, self.pull)
            self._push(self._data.xfrc_applied.copy())

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_pull(self, snapshot: PullSnapshot) -> None:
        self.pull = snapshot.perturb

    @messages.handler(priority=messages.Priority.INTERNAL + 1)
    def _on_state(self, event: messages.StateEvent) -> None:
        """Says why an edit from the window will come to nothing."""
        batch, reason = self._player.batch, refusal(self._player)
        if batch and not batch.task.bare and event.state_sig == mujoco.mjtState.mjSTATE_CTRL:
            reason = "On a task, the policy owns ctrl."
        if reason:
            self.handle.send_to_viewer(NoticeEvent(reason))

    @messages.handler(priority=messages.Priority.INTERNAL + 1)
    def _on_perturb(self, snapshot: messages.PerturbSnapshot) -> bool:
        """Studio sends the window's forces on every frame: while paused, a row's own."""
        if snapshot.state_sig != _XFRC or snapshot.state.size != self._data.xfrc_applied.size:
            return False
        if self.pull is not None or hash(snapshot.state.tobytes()) in self._echoes:
            return True
        if snapshot.state.any() or "xfrc_applied" in self.held:
            self._push(snapshot.state.reshape(-1, 6).copy())
        return True

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_steer(self, event: SteerEvent) -> None:
        # It may overtake the selection that it belongs to.
        self._steering = event
        self._steer()

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_hand_back(self, _: ClearOverridesEvent) -> None:
        self._hold({})
        self.stale = True

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_exit(self, _: messages.ExitEvent) -> None:
        # The simulation outlives the window, which may be closed in the middle of a push.
        self._hold({})

    @property
    def _in_the_past(self) -> bool:
        return self._player.cursor < self._player.store.steps[-1]

    def _parts(self) -> dict[str, np.ndarray]:
        return {part: np.array(getattr(self._data, part)) for part in (*STATE, *FORCES, "ctrl")}

    def _push(self, xfrc: np.ndarray) -> None:
        self._data.xfrc_applied = self._seen["xfrc_applied"] = xfrc
        self._hold(self.held | {"xfrc_applied": xfrc})
        self.stale = True

    def _steer(self) -> None:
        if self._steering is not None and self._steering.position == self.position:
            self._hold(self.held | {"command": self._steering.command})
            self._steering = None

    def _absorb(self) -> None:
        seen, now, batch = self._seen, self._parts(), self._player.batch
        edited = {name: now[name] for name in now if now[name].tobytes() != seen[name].tobytes()}
        if not edited:
            return
        self._seen, self.stale = now, True
        if batch is None or self._in_the_past:
            return
        held = dict(self.held)
        for name in edited.keys() & FORCES:
            held[name] = np.where(now[name] != seen[name], now[name], held.get(name, 0.0))
        if "ctrl" in edited and batch.task.bare:
            free = np.ma.getmaskarray(held["action"]) if "action" in held else True
            held["action"] = np.ma.array(now["ctrl"], mask=free & (now["ctrl"] == seen["ctrl"]))
        self._hold(held)
        if values := {name: edited[name] for name in STATE if name in edited}:
            batch.amend(np.array([self.position]), values)

    def _hold(self, held: dict[str, np.ndarray]) -> None:
        if self._player.batch is not None:
            self.held = {name: v for name, v in held.items() if name not in FORCES or v.any()}
            self._player.batch.hold(self.position, **self.held)

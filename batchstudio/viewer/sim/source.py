"""Supplies Studio's batch grid with poses, and our panels with reports, from the sim thread."""

import concurrent.futures
import functools
import logging
import time
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.studio import batch_source, messages, plugin, viewer_handle

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.history.base_history import Frame
from batchstudio.history.forward import ForwardPass
from batchstudio.history.model import anatomy
from batchstudio.history.schema import state
from batchstudio.overlays import Canvas
from batchstudio.overlays.registry import Choice
from batchstudio.rendering import appearance
from batchstudio.rendering.footprint import Footprint
from batchstudio.steppers.breakpoints import Breakpoint
from batchstudio.steppers.player import STEP_PRIORITY, Player
from batchstudio.viewer import jobs, studio_internals, user_plugins
from batchstudio.viewer.batch_factory import Playable
from batchstudio.viewer.events import Cell, OverlaysSnapshot, Report
from batchstudio.viewer.sim.editor import Editor
from batchstudio.viewer.sim.row_fetcher import HealthMonitor, RowFetcher, ShownRows

_DEFAULT_SHOWN = 9
_DRAW_SECONDS = 1 / 70
_STEP_EVENTS = messages.PreStepEvent, messages.StepEvent, messages.PostStepEvent

_LOG = logging.getLogger("batchstudio")


class Source(plugin.SimPlugin, batch_source.BatchSource):
    """A history as Studio's `BatchSource`. Studio's index of a sim is its position in `env_ids`.

    Attributes:
        editor: Mirrors the selected env in the handle's `MjData`.
    """

    def __init__(
        self,
        player: Player,
        handle: viewer_handle.ViewerHandle,
        breakpoints: list[Breakpoint],
        playable: Playable,
        original: Playable | None,
    ) -> None:
        self.handle = handle
        self._breakpoints = breakpoints
        self._playable = playable
        self._original = original
        self.editor = Editor(player, handle.model, handle.data)
        self._player = player
        self._store = player.store
        self._model = handle.model
        self._footprint = Footprint.of(self._store.origin.models.nominal)
        self._row_fetcher = RowFetcher(History(self._store), playable.trainer)
        self._health_monitor = HealthMonitor(self._store, playable.trainer)
        self._overlay_drawer = _OverlayDrawer()
        self._ids = np.arange(min(_DEFAULT_SHOWN, self.nsim))
        self._drawn: ShownRows | None = None
        self._next_draw_at = 0.0
        self._cells: dict[int, Cell] = {}
        self._poses = np.zeros(0)
        self._appearance: appearance.Appearance = {}
        self._appearance_key: object = None
        self._stepped = True
        self._shown = self._row_fetcher.show(self._ids, player.cursor)
        self._fetch(wait=True)
        self._on_reload(messages.HotReloadEvent(()))

    @property
    def nsim(self) -> int:
        return len(self._store.env_ids)

    @property
    def active_sim(self) -> int:
        return self.editor.position

    @property
    def default_shown_nsim(self) -> int:
        return _DEFAULT_SHOWN

    def set_active_sim(self, sim: int | None, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        position = min(sim or 0, self.nsim - 1)
        moved = position != self.active_sim
        self.editor.select(position)
        self._ids = studio_internals.shown_ids(self.handle)
        if moved:
            self._drawn = None
            self._fetch(wait=True)

    def reset(self, model: mujoco.MjModel, data: mujoco.MjData, key: int | None = None) -> None:
        self.editor.reset(key)
        self._fetch(wait=True)

    def model_fields(self, model: mujoco.MjModel, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the shown envs' own sizes, colours and frames, with the overlays' changes."""
        player, positions = self._player, ids.tolist()
        if positions != list(self._cells):
            self._shown, self._drawn = self._row_fetcher.show(ids, player.cursor), None
        if self._overlay_drawer.has_more:
            self._drawn = None
        # In lockstep there may be a new row far more often than a new picture.
        due = self._drawn is None or player.paused or time.monotonic() > self._next_draw_at
        if self._shown is not self._drawn and due:
            self._draw(self._shown, positions)
        return self._appearance

    def states(self, model: mujoco.MjModel, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """Returns the shown envs' poses, and sends the panels a `Report`.

        Studio calls it after `model_fields`.
        """
        player, steps, positions = self._player, self._store.steps, ids.tolist()
        assert self._drawn is not None
        self.handle.send_to_viewer(
            Report(
                model=self._model,
                store=self._store,
                trainer=self._playable.trainer,
                steppable=player.batch is not None,
                steps=steps,
                step=self._drawn.step,
                revision=self._drawn.revision,
                paused=player.paused,
                replaying=player.cursor < steps[-1],
                stepped_by_plugin=not self._stepped,
                speed=player.speed,
                steps_per_second=player.steps_per_second,
                cells=self._cells,
                health_report=self._health_monitor.poll(self.active_sim, player.cursor),
                overridden=tuple(self.editor.overrides),
                unread=self._drawn.unread,
                problem=self._drawn.problem,
                breakpoints=tuple(self._breakpoints),
                original=self._original,
                clip=self._playable.clip,
                comparison=self._playable.comparison,
                findings=self._playable.findings,
            )
        )
        poses = self._poses
        if not self._stepped:
            poses, slot = poses.copy(), positions.index(self.active_sim)
            mujoco.mj_getState(model, self.handle.data, poses[slot], messages.BATCH_STATE_SIG)
        self._stepped = False
        return poses, messages.BATCH_STATE_SIG

    def status(self, ids: np.ndarray) -> np.ndarray:
        health = np.array([self._cells[position].channels["health"] for position in ids.tolist()])
        return np.where(health & state.DIVERGED, int(mujoco.mjtWarning.mjWARN_BADQPOS), 0)

    @messages.handler(priority=STEP_PRIORITY - 1)
    def _on_step(self, _: messages.StepEvent) -> None:
        """Fetches the rows after a step.

        If a user's plugin consumes the event, this does not run, and the `MjData` stays as that
        plugin left it.
        """
        self._stepped = True
        self._fetch(wait=self._player.lockstep or self._store.revision != self._shown.revision)

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_reload(self, _: messages.HotReloadEvent) -> None:
        self._user_handles_steps = user_plugins.handles(
            studio_internals.sim_registry(self.handle).plugins, *_STEP_EVENTS
        )

    @messages.handler(priority=messages.Priority.CRITICAL)
    def _on_pre_step(self, _: messages.PreStepEvent) -> None:
        self._player.lockstep = self._user_handles_steps or self.editor.pull is not None

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_overlays(self, snapshot: OverlaysSnapshot) -> None:
        self._overlay_drawer.choice, self._drawn = snapshot.choice, None

    def _fetch(self, *, wait: bool) -> None:
        before, editor = self._shown, self.editor
        self._shown = self._row_fetcher.show(self._ids, self._player.cursor, wait=wait)
        if self._shown is not before or editor.stale:
            editor.show(self._shown.poses[self._ids.tolist().index(editor.position)])

    def _draw(self, shown: ShownRows, positions: list[int]) -> None:
        began = time.monotonic()
        canvases = [self._overlay_drawer.draw(frame) for frame in shown.frames]
        footprint, active = self._footprint, positions.index(self.active_sim)
        points = np.array(
            [footprint.ground_point(pose.model, pose.kinematics) for pose in shown.poses]
        )
        hidden = footprint.covering(points, active)
        self._cells = {
            position: Cell(
                frame.channels,
                canvas.table(),
                tuple(canvas.notes),
                tuple(canvas.labels),
                anatomy.label_point(pose.model, pose.kinematics),
                point,
                appearance.caster_poses(self._store.origin.models.nominal, pose.kinematics),
                is_hidden,
            )
            for position, frame, pose, canvas, point, is_hidden in zip(
                positions, shown.frames, shown.poses, canvases, points, hidden, strict=True
            )
        }
        self._update_appearance(
            positions, shown.step, [canvas.changed_fields for canvas in canvases]
        )
        # Slow overlays get at most half of the thread's time, so that stepping keeps its pace.
        self._drawn = shown
        self._next_draw_at = began + max(_DRAW_SECONDS, 2 * (time.monotonic() - began))
        parts = [pose.channels[part] for pose in shown.poses for part in state.POSE]
        self._poses = np.concatenate(parts, axis=None, dtype=float).reshape(len(positions), -1)

    def _update_appearance(
        self, positions: list[int], step: int, painted: list[appearance.Appearance]
    ) -> None:
        """Replaces the dict of model fields, but only if its contents would change.

        Studio sends the fields to the viewer again whenever it is given a different dict.
        """
        content = [{name: value.tobytes() for name, value in each.items()} for each in painted]
        models, envs = self._store.origin.models, self._store.env_ids[positions].tolist()
        versions = [models.last_change(env, step) for env in envs]
        hidden = [self._cells[position].is_hidden for position in positions]
        key = positions, self.active_sim, content, models, versions, hidden
        if key == self._appearance_key:
            return
        self._appearance_key = key
        fields = appearance.of(models, envs, step, painted)
        active = positions.index(self.active_sim)
        appearance.stagger_floors(models.nominal, fields, len(positions), active)
        if self._footprint.is_shared:
            appearance.share_terrain(
                models.nominal, fields, self._footprint.scenery, hidden, active
            )
        # A browser keeps the last value of a field that is left out, so send it the original.
        for name in self._appearance.keys() - fields.keys():
            fields[name] = np.array([getattr(models.nominal, name)] * len(positions))
        self._appearance = fields


class _ContactsWarmUp(NamedTuple):
    """The first call for a frame's contacts, which compiles the engine's forward pass."""

    forward: ForwardPass
    future: concurrent.futures.Future[Any]


class _OverlayDrawer:
    """Draws the chosen overlays. One that fails leaves a note, and the others are still drawn.

    Attributes:
        choice: What to draw.
    """

    def __init__(self) -> None:
        self.choice = Choice()
        self._contacts: _ContactsWarmUp | None = None
        self._contacts_skipped = False
        self._logged: set[tuple[str, type]] = set()

    @property
    def has_more(self) -> bool:
        """Whether contacts were skipped in the last drawing, and are ready to be drawn."""
        return (
            self._contacts_skipped and self._contacts is not None and self._contacts.future.done()
        )

    def draw(self, frame: Frame) -> Canvas:
        choice, notes = self.choice, []
        self._contacts_skipped = "contacts" in choice.names and not self._has_contacts(frame)
        if self._contacts_skipped:
            choice = choice.switched("contacts", on=False)
            notes.append("Compiling the contacts. They will show in a moment.")
        canvas = choice.draw(frame, functools.partial(self._failed, notes))
        canvas.notes += notes
        return canvas

    def _has_contacts(self, frame: Frame) -> bool:
        """Returns whether the contact pass is compiled, and starts that on a worker if needed."""
        origin = frame.origin
        if self._contacts is None or self._contacts.forward is not origin.forward:
            self._contacts = _ContactsWarmUp(
                origin.forward,
                jobs.start(lambda: origin.contacts_of(frame.env, frame.step, frame.channels)),
            )
        return self._contacts.future.done()

    def _failed(self, notes: list[str], name: str, error: Exception) -> None:
        expected = isinstance(error, errors.Error)
        notes.append(f"{name}: {error if expected else errors.describe(error)}")
        if not expected and (name, type(error)) not in self._logged:
            self._logged.add((name, type(error)))
            _LOG.error("The overlay %s failed. Its repeats are not shown.", name, exc_info=error)

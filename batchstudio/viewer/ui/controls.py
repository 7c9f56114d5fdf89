"""The actions that the user can take in the window. Widgets and keys both call them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mujoco.studio import messages, sim, ux, viewer_protocol

from batchstudio.analysis.checks.registry import Finding
from batchstudio.analysis.history import History
from batchstudio.history.region import span
from batchstudio.history.schema.channels import GHOST
from batchstudio.link.trainer_controls import Mode
from batchstudio.overlays.registry import COLOUR_MODES, Choice
from batchstudio.steppers import player
from batchstudio.viewer.events import (
    BackEvent,
    BranchEvent,
    Cell,
    CheckpointEvent,
    CheckpointsSnapshot,
    CompareEvent,
    OverlaysSnapshot,
    Report,
    RestartEvent,
)
from batchstudio.viewer.options import WindowOptions
from batchstudio.viewer.panels import save_dialog
from batchstudio.viewer.panels.interventions import Breakpoints, LauncherList, Steering
from batchstudio.viewer.panels.run_strip import RunStrip
from batchstudio.viewer.scene.camera import KeyframeCamera
from batchstudio.viewer.scene.grid import Grid
from batchstudio.viewer.ui.question import Loss
from batchstudio.viewer.ui.workspace import Workspace

SPEEDS = (0.02, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, math.inf)
HELP, CAMERAS = "batchstudio.help", "batchstudio.cameras"


class Controls:
    """The window's state and actions for one batch. It is used only on the viewer thread.

    As in Studio, envs are identified by their positions in `env_ids`.

    Attributes:
        trainer: The controls of the trainer, if the window is attached to one.
        run: The strip of the run that the rows belong to, if any.
        workspace: What the user has set up in the panels.
        report: The latest report from the sim thread.
        follow: Whether the camera keeps the selected env in sight.
        env_problem: What was wrong with the env number that the user typed, if anything.
        checkpoints: If the policy is a checkpoint, that one and the others in its folder.
        branch_problem: Why the last branch could not be made, if it could not.
        needs_ghost: Whether the ghost overlay has been switched on for a branch or a comparison.
        ranking: The envs in the heat map's present order, the worst first.
        wanted_plot: The channel, the component and the finding that Plots is to show first.
    """

    def __init__(
        self,
        viewer: viewer_protocol.Viewer,
        options: WindowOptions,
        report: Report,
        in_studios_app: bool,
        run: RunStrip | None,
        workspace: Workspace,
    ) -> None:
        self.run = run
        self.workspace = workspace
        self.in_studios_app = in_studios_app
        self._viewer = viewer
        self.store = report.store
        self.trainer = report.trainer
        self.history = History(report.store)
        self.steppable = report.steppable
        self.report = report
        self.follow = True
        self.env_problem = ""
        self.checkpoints: CheckpointsSnapshot | None = None
        self.steering = Steering(viewer)
        self.keyframe_camera = KeyframeCamera(viewer)
        self.launcher_list = LauncherList(
            viewer, self.store.origin.models.nominal, options.launchers
        )
        # While the selected env is shown alone, the envs that the grid had before.
        self._grid_before: list[int] = []
        self._is_restored = False
        self.saver = workspace.saver
        self.upload_image = viewer.upload_image
        self.branch_problem = ""
        self.ranking = np.zeros(0, int)
        self.wanted_plot: tuple[str | None, str | int | None, Finding] | None = None
        self.needs_ghost = self.store.is_branch or GHOST + "qpos" in self.store.layout.fields
        self.breakpoints = Breakpoints(viewer, report)
        self.choose_overlays(
            options.overlays.switched("ghost", on=True) if self.needs_ghost else options.overlays
        )

    def update(self, report: Report) -> None:
        """Stores a new report from the sim thread, and updates the command sliders from it."""
        self.report = report
        if self.trainer is not None:
            self.trainer.store.mark_drawn(report.revision)
        if self.steppable:
            self.steering.follow(report, self.selected)

    @property
    def grid(self) -> Grid:
        return self._viewer.batch

    @property
    def selected(self) -> int:
        return self.grid.active_sim or 0

    @property
    def selected_env(self) -> int:
        """The selected env's index in the whole batch."""
        return int(self.store.env_ids[self.selected])

    @property
    def selected_cell(self) -> Cell | None:
        """The selected env's cell, or None if its row has not arrived or could not be read."""
        return None if self.selected in self.report.unread else self.report.cells.get(self.selected)

    @property
    def num_envs(self) -> int:
        return len(self.store.env_ids)

    @property
    def readable(self) -> np.ndarray | None:
        """The envs whose rows can be read, or None if all can. A trainer's clip has only some."""
        return None if self.trainer is None else self.trainer.readable

    @property
    def takes_clips(self) -> bool:
        """Whether a trainer's next clip can come. If this ends, what was ordered will not."""
        return self.trainer is not None and self.trainer.can_fetch

    @property
    def way_to_all_envs(self) -> str:
        """A sentence that says how to get at the envs that `readable` lacks."""
        is_gone = self.trainer is not None and self.trainer.mode is Mode.GONE
        return "The trainer is gone." if is_gone else "Pause training for all."

    @property
    def is_paused(self) -> bool:
        """Whether no rows are being added, as in a recording or a batch that replays its past."""
        return self.store.fixed or self.report.paused or (self.steppable and self.report.replaying)

    def can_steer(self) -> bool:
        """Whether there is a command to steer, and Studio's flying camera is not using the keys."""
        return self.steering.command is not None and self._viewer.camera_index != ux.FREE_CAMERA_IDX

    def select(self, position: int) -> None:
        """Selects an env, wrapping around at the ends, and turns the grid to its page."""
        position %= self.num_envs
        self.env_problem = ""
        if position != self.selected:
            self._viewer.perturb.active = 0
            is_shown = position in self.grid.shown_ids()
            self._show(position, () if is_shown else self._page(position, self.grid.shown_nsim))

    def jump(self, position: int, step: int | None = None) -> None:
        """Selects an env and, if a step is given, pauses on that step.

        An env that is not in the grid takes the cell of the env that was selected.
        """
        if position not in (shown := self.grid.shown_ids().tolist()):
            self.fill([position if each == self.selected else each for each in shown], position)
        self.select(position)
        if step is not None:
            self.seek(step)

    def fill(self, positions: list[int], selected: int | None = None) -> None:
        """Fills the grid with these envs, and selects `selected`, or by default the first."""
        self._viewer.perturb.active = 0
        self._show(positions[0] if selected is None else selected, positions)

    def jump_to_mark(self, by: int) -> None:
        """Pauses on the selected env's next mark (`by=1`) or previous mark (`by=-1`).

        A mark is a step at which an episode ended, the env turned unhealthy or it had an incident.
        """
        found, step = self.report.health_report, self.report.step
        marks = np.concatenate(
            [found.ended, found.truncated, found.became_unhealthy, found.incidents]
        )
        marks = marks[(by * (marks - step) > 0) & (marks >= self.report.steps[0])]
        if found.position == self.selected and len(marks):
            self.seek(int(marks.min() if by > 0 else marks.max()))

    def go_to_clip(self, by: int) -> None:
        """Opens the run's next clip (`by=1`) or its previous one (`by=-1`)."""
        if self.run is not None:
            self.run.open(self.run.neighbour(by))

    def branch(self, arguments: dict[str, Any], step: int) -> None:
        """Branches from the selected env at a step."""
        self.branch_problem = ""
        self.seek(step)
        where = {"env": self.selected_env, "step": step}
        self._viewer.send_to_sim(BranchEvent(arguments | where, self.selected))

    def follow_trainer(self, mode: Mode) -> None:
        """Sets how the attached trainer is shown."""
        trainer = self.trainer
        assert trainer is not None

        def choose() -> None:
            trainer.choose(mode)
            if mode is Mode.LIVE:
                self._viewer.send_to_sim(messages.RequestPauseEvent(sim.PauseState.UNPAUSED))

        if not trainer.live and mode not in (Mode.HOLD, trainer.mode):
            self.ask(Loss.CLIP, choose)
        else:
            choose()

    def ask(self, loss: Loss, action: Callable[[], None]) -> None:
        """Takes an action that loses rows, once the user agrees. A recording has none to lose."""
        has_rows_to_lose = {
            Loss.BRANCH: self.steppable and self.store.origin.parent is not None,
            Loss.COMPARISON: True,
            Loss.CLIP: self.trainer is not None,
            # A batch or a trainer's clip may be waiting behind a comparison or a run's clip.
            Loss.RELOAD: self.steppable or self.trainer is not None or self.report.can_go_back,
        }
        if has_rows_to_lose.get(loss, self.steppable):
            self.workspace.question.ask(loss, action)
        else:
            action()

    def start_saving(self) -> None:
        """Pauses on what is shown, so that it stays, and opens the Save dialog for it."""
        self.seek(self.report.step)
        if self.trainer is not None and not self.trainer.paused:
            # A pause that the trainer has yet to answer would bring another clip.
            self.trainer.choose(Mode.HOLD)
        scopes = save_dialog.scopes(self.selected, self.grid.positions, self.readable)
        self.saver.open(
            save_dialog.SaveSource(self.history, self.report.step, self.overlays, scopes)
        )

    def go_back(self) -> None:
        """Leaves a branch or a comparison, and shows the batch that it was made from."""
        loss = Loss.COMPARISON if self.store.origin.has_ghost else Loss.BRANCH
        self.ask(loss, lambda: self._viewer.send_to_sim(BackEvent()))

    def select_typed(self, text: str) -> None:
        """Selects the env with the typed index in the whole batch, or sets `env_problem`."""
        ids = self.store.env_ids.tolist()
        digits = text.strip().replace(",", "")
        if digits.isdecimal() and len(digits) < 20 and int(digits) in ids:
            self.select(ids.index(int(digits)))
        else:
            here = span(self.store.env_ids)
            self.env_problem = f"There is no env {text.strip()!r} here. The envs are {here}."

    def show(self, count: int) -> None:
        """Sets how many envs the grid shows."""
        self._show(self.selected, self._page(self.selected, count))

    @property
    def is_close_up(self) -> bool:
        return bool(self._grid_before) and self.grid.shown_nsim == 1

    def toggle_close_up(self) -> None:
        """Shows the selected env alone and close up, or else the grid as it was before."""
        if self.is_close_up:
            selected, positions = self.selected, self._grid_before
            self._grid_before = []
            self.fill(positions if selected in positions else [selected, *positions[1:]], selected)
        else:
            self._grid_before = self.grid.shown_ids().tolist()
            self.fill([self.selected])

    def remember_view(self) -> None:
        """Notes the grid and the close-up, for `restore_view` of this store and of the next."""
        if self._is_restored and self.grid.nsim == self.num_envs:
            shown = self._grid_before if self.is_close_up else self.grid.shown_ids().tolist()
            self.workspace.grids[self.store] = shown, self.selected
            self.workspace.is_close_up = self.is_close_up

    def restore_view(self) -> None:
        """Once, shows the grid that this store had, and stays in a close-up if there was one."""
        if self._is_restored:
            return
        self._is_restored = True
        if kept := self.workspace.grids.get(self.store):
            shown, selected = kept
            self.fill(shown if selected in shown else [selected, *shown[1:]], selected)
        if self.workspace.is_close_up:
            self.toggle_close_up()

    @property
    def colour_mode(self) -> str:
        return next((name for name in self.overlays.names if name in COLOUR_MODES), "")

    def choose_overlays(self, choice: Choice) -> None:
        self.overlays = choice
        self._viewer.send_to_sim(OverlaysSnapshot(choice))

    def switch_overlay(self, name: str, on: bool | None = None) -> None:
        """Switches an overlay on or off. With `on=None` it toggles the overlay."""
        was_on = name in self.overlays.names
        if on != was_on:
            self.choose_overlays(self.overlays.switched(name, on=not was_on))

    def set_colour_mode(self, mode: str) -> None:
        """Switches to one of `COLOUR_MODES`, or off with an empty string."""
        self.switch_overlay(mode or self.colour_mode, bool(mode))

    def next_colour_mode(self) -> None:
        """Switches to the next way of colouring bodies, or off after the last one."""
        modes = ("", *COLOUR_MODES, "")
        self.set_colour_mode(modes[modes.index(self.colour_mode) + 1])

    def restart(self, position: int | None) -> None:
        """Starts a new episode in the env at that position, or in all envs if it is None."""
        self._viewer.send_to_sim(RestartEvent(position))

    def choose_checkpoint(self, choice: CheckpointEvent | CompareEvent) -> None:
        self._viewer.send_to_sim(choice)

    def toggle_pause(self) -> None:
        self._keep_clip()
        state = sim.PauseState.UNPAUSED if self.report.paused else sim.PauseState.NORMAL_PAUSED
        self._viewer.send_to_sim(messages.RequestPauseEvent(state))

    def seek(self, step: int) -> None:
        self._keep_clip()
        self._viewer.send_to_sim(player.SeekEvent(step))

    def step_back(self) -> None:
        self._keep_clip()
        self._viewer.send_to_sim(player.StepBackEvent())

    def step_forward(self) -> None:
        self._keep_clip()
        self._viewer.send_to_sim(messages.SingleStepEvent())

    def set_speed(self, speed: float) -> None:
        self._viewer.send_to_sim(player.SpeedEvent(speed))

    def slow_down(self) -> None:
        self.set_speed(max((s for s in SPEEDS if s < self.report.speed), default=SPEEDS[0]))

    def speed_up(self) -> None:
        self.set_speed(min((s for s in SPEEDS if s > self.report.speed), default=SPEEDS[-1]))

    def toggle_panel(self, name: str = HELP) -> None:
        if panel := self._viewer.hosted_gui(name):
            panel.open = not panel.open

    def turn_camera(self, by: int | None) -> None:
        """Switches to the model's next (1) or previous (-1) camera, or to the free one (None)."""
        viewer = self._viewer
        index = -1 if by is None else viewer.camera.fixedcamid + by
        if not 0 <= index < viewer.model.ncam:
            index = ux.TUMBLE_CAMERA_IDX
            viewer.camera.fixedcamid = -1
        viewer.camera_index = ux.set_camera(viewer.model, viewer.camera, index)

    def resume_here(self) -> None:
        # The cursor must not move on while the question is open.
        self.seek(self.report.step)
        self.ask(Loss.RESUME, lambda: self._viewer.send_to_sim(player.ResumeHereEvent()))

    def reset(self) -> None:
        self.ask(Loss.RESET, lambda: self._viewer.send_to_sim(messages.ResetEvent()))

    def _keep_clip(self) -> None:
        """Holds a trainer's clip at once. The sim thread might do so only after the next came."""
        if self.trainer is not None and self.trainer.keep_clip():
            self._viewer.send_to_sim(player.SeekEvent(self.report.step))

    def _page(self, position: int, count: int) -> range:
        """Returns the page of `count` envs that has the env at that position."""
        first = max(min(position - position % max(count, 1), self.num_envs - count), 0)
        return range(first, first + count)

    def _show(self, selected: int, positions: Sequence[int]) -> None:
        """Selects an env and, if `positions` has any, fills the grid with those envs."""
        viewer, grid = self._viewer, self.grid
        with viewer.send_if_changes(grid.select_snapshot):
            grid.set_active_sim(selected, viewer.model, viewer.data)
            if positions:
                grid.set_shown_ids_csv(",".join(map(str, positions)), viewer.model, viewer.data)

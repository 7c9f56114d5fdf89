"""The Batch panel: which envs are shown, which one is selected, and the values in its row."""

import numpy as np

from batchstudio.history.schema import state
from batchstudio.viewer.panels import checkpoint_picker, comparison_banner
from batchstudio.viewer.panels.branch_banner import BranchBanner
from batchstudio.viewer.panels.episode_counts import EpisodeCounts
from batchstudio.viewer.panels.heat_map import HeatMap
from batchstudio.viewer.ui import status, widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

_SHOWN_COUNTS = (1, 4, 9, 16, 25, 36, 64)
_READOUT = ("episode_step", "episode_reward")
_MAX_UNHEALTHY = 8
_BUTTONS_PER_LINE = 4
_MAX_VALUES = 6


class BatchPanel:
    """The Batch panel. It is a class because some of its parts keep state."""

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.heat_map = HeatMap(controls)
        self.episodes = EpisodeCounts(controls)
        self.banner = BranchBanner(controls)

    def draw(self, ui: Widgets) -> None:
        controls = self._controls
        self.banner.draw(ui)
        comparison_banner.draw(ui, controls)
        _draw_selection(ui, controls)
        if controls.num_envs > 1:
            ui.heading("Every env")
            self.heat_map.draw(ui)
        _draw_unhealthy(ui, controls)
        if controls.checkpoints:
            choice = checkpoint_picker.draw(ui, controls.checkpoints)
            if choice:
                controls.choose_checkpoint(choice)
        _draw_readout(ui, controls)
        controls.steering.draw(ui, controls.report.overridden)
        self.episodes.draw(ui)

    def close(self) -> None:
        self.heat_map.query.close()
        self.episodes.query.close()
        self.banner.query.close()


def _draw_selection(ui: Widgets, controls: Controls) -> None:
    ui.label("Env")
    ui.same_line(3.5)
    if ui.button(widgets.PREVIOUS, "Previous env (Up)", width=1.8):
        controls.select(controls.selected - 1)
    ui.same_line()
    typed = ui.entry("env", str(controls.store.env_ids[controls.selected]), 4.2)
    if typed is not None:
        controls.select_typed(typed)
        if controls.env_problem:
            ui.keep_focus()
    ui.tip("Type an env's number, and press Enter")
    ui.same_line()
    if ui.button(widgets.NEXT, "Next env (Down)", width=1.8):
        controls.select(controls.selected + 1)
    ui.same_line()
    if ui.button("?", "Keys and mouse (F1)", width=1.5):
        controls.toggle_panel()
    ui.error(controls.env_problem)

    total = controls.num_envs
    counts = sorted({min(count, total) for count in _SHOWN_COUNTS})
    ui.label("Show")
    ui.same_line(3.5)
    options = [f"{count} of {total:,}" for count in counts]
    picked = ui.choice("shown", f"{min(controls.grid.shown_nsim, total)} of {total:,}", options, 9)
    if picked is not None:
        controls.show(counts[picked])
    controls.follow = ui.checkbox("follow", "Follow the selected env", controls.follow)


def _draw_unhealthy(ui: Widgets, controls: Controls) -> None:
    positions = np.concatenate(state.by_gravity(controls.report.health_report.health))
    if not len(positions):
        return
    ui.heading(f"Unhealthy: {len(positions):,}")
    for index, position in enumerate(positions[:_MAX_UNHEALTHY].tolist()):
        if index % _BUTTONS_PER_LINE:
            ui.same_line()
        if ui.button(str(controls.store.env_ids[position]), "Select it", width=3.2):
            controls.jump(position)


def _draw_readout(ui: Widgets, controls: Controls) -> None:
    cell = controls.report.cells.get(controls.selected)
    if cell is None or controls.selected in controls.report.unread:
        return
    ui.heading("Selected env")
    with ui.table("readout"):
        text, colour = status.health_label(cell.channels)
        ui.row("state", text or "running", colour)
        if last_end := _last_end(controls):
            ui.row("last ended", last_end)
        if "command" in cell.channels and controls.steering.command is None:
            ui.row("command", _format_values(cell.channels["command"]))
        for name in _READOUT:
            if name in cell.channels:
                ui.row(name, _format_values(cell.channels[name]))


def _last_end(controls: Controls) -> str:
    """Returns why the selected env's previous episode ended, if that is known."""
    found, cursor = controls.report.health_report, controls.report.step
    earlier = [step for step in found.reasons if step < cursor]
    return found.reasons[max(earlier)] if earlier and found.position == controls.selected else ""


def _format_values(values: np.ndarray) -> str:
    shown = [
        f"{value:.2f}" if isinstance(value, float) and abs(value) < 1e6 else f"{value:.7g}"
        for value in values.ravel()[:_MAX_VALUES].tolist()
    ]
    return " ".join(shown) + (" ..." if values.size > _MAX_VALUES else "")

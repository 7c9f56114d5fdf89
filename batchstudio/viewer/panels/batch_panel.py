"""The Batch panel: which envs are shown, which one is selected, and the values in its row."""

import pathlib

import numpy as np

from batchstudio.analysis.compare import NO_SAMPLE
from batchstudio.history import episodes, region
from batchstudio.history.base_history import Hit
from batchstudio.history.schema import state
from batchstudio.viewer.events import CheckpointEvent, CompareEvent
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels.heat_map import HeatMap
from batchstudio.viewer.ui import status, widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

_SHOWN_COUNTS = (1, 4, 9, 16, 25, 36, 64)
_READOUT = ("episode_step", "episode_reward")
_MAX_UNHEALTHY = 8
_BUTTONS_PER_LINE = 4
_MAX_VALUES = 6

_MAX_WORSE_ENVS = 4

# A batch waits while its episodes are counted, so only this many envs count while it runs.
_MAX_RUNNING_ENVS = 1024
_MAX_REASONS = 6


class BatchPanel:
    """The Batch panel.

    Attributes:
        failures: Finds the copies of a branch that have failed.
        episodes: Counts the episodes that have ended, and says how many envs it has counted.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.heat_map = HeatMap(controls)
        self.failures: BackgroundQuery[list[Hit]] = BackgroundQuery(rest=0.3)
        self.episodes: BackgroundQuery[tuple[episodes.EndingCounts, int]] = BackgroundQuery(
            rest=1.0
        )

    def draw(self, ui: Widgets) -> None:
        controls = self._controls
        self._draw_branch(ui)
        _draw_comparison(ui, controls)
        _draw_selection(ui, controls)
        if controls.num_envs > 1:
            ui.heading("Every env")
            self.heat_map.draw(ui)
        _draw_unhealthy(ui, controls)
        _draw_checkpoints(ui, controls)
        _draw_readout(ui, controls)
        controls.steering.draw(ui, controls.report.overridden)
        self._draw_episodes(ui)

    def close(self) -> None:
        for query in (self.heat_map.query, self.episodes, self.failures):
            query.close()

    def branch_outcome(self) -> str:
        """Returns how many of a branch's copies have failed so far."""
        controls, store = self._controls, self._controls.store
        parent = store.origin.parent
        assert parent is not None
        failed = self.failures.poll(None, controls.history.failures, (store.revision, store.steps))
        # With no task to end an episode, a fall goes unnoticed.
        verb = "diverged" if parent.replayed_steps else "failed"
        seconds = (len(store.steps) - 1) * store.origin.dt
        if failed is None:
            return f"Counting the copies that have {verb}..."
        return f"{len(failed):,} of {controls.num_envs:,} {verb} in {seconds:.1f} s."

    def _draw_branch(self, ui: Widgets) -> None:
        """Shows all that the banner may have no room for."""
        parent = self._controls.store.origin.parent
        if parent is None:
            return
        ui.text("This branch", widgets.ACCENT)
        for sentence in (*parent.changes, parent.note.partition(" To run")[0]):
            if sentence:
                ui.note(sentence)
        ui.imgui.Separator()

    def _draw_episodes(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        is_paused = controls.is_paused
        found = self.episodes.poll(
            is_paused, lambda: self._count_episodes(is_paused), (store.revision, store.steps)
        )
        if found is None or self.episodes.problem:
            return
        counts, envs = found
        ui.heading(f"Episodes ended: {counts.ended:,}")
        with ui.table("episodes"):
            for reason, count in counts.reasons.most_common(_MAX_REASONS):
                ui.row(f"{count:,}", reason)
        for name, success in counts.successes.items():
            rates = episodes.success_text(*(count / counts.ended for count in success))
            ui.text(f"{name.rpartition('/')[2]}: {rates}", wrap=True)
        if len(store.sample):
            ui.note(f"In the {envs:,} envs that were drawn at random.")
        elif envs < controls.num_envs:
            way = controls.way_to_all_envs if controls.trainer else "Pause to count all."
            ui.note(f"In {envs:,} envs. {way}")

    def _count_episodes(self, is_paused: bool) -> tuple[episodes.EndingCounts, int]:
        controls, store = self._controls, self._controls.store
        among = store.sample if len(store.sample) else controls.readable
        if among is None and not is_paused:
            among = np.arange(min(controls.num_envs, _MAX_RUNNING_ENVS))
        store.warm(*episodes.ending_channels(store.layout))
        with region.everything(store, among) as rows:
            return episodes.count_endings(rows), len(rows.positions)


def _draw_selection(ui: Widgets, controls: Controls) -> None:
    ui.label("Env")
    ui.same_line(3.5)
    if ui.button(widgets.PREVIOUS, "Previous env (Up)", width=1.8):
        controls.select(controls.selected - 1)
    ui.same_line()
    typed = ui.entry("env", str(controls.selected_env), 4.2)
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
    health = controls.report.health_report.health
    if not np.count_nonzero(health):
        return
    positions = np.concatenate(state.by_severity(health))
    ui.heading(f"Unhealthy: {len(positions):,}")
    for index, position in enumerate(positions[:_MAX_UNHEALTHY].tolist()):
        if index % _BUTTONS_PER_LINE:
            ui.same_line()
        if ui.button(str(controls.store.env_ids[position]), "Select it", width=3.2):
            controls.jump(position)


def _draw_readout(ui: Widgets, controls: Controls) -> None:
    if (cell := controls.selected_cell) is None:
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


def _draw_comparison(ui: Widgets, controls: Controls) -> None:
    comparison = controls.report.comparison
    if comparison is None:
        if controls.store.origin.has_ghost:
            ui.text(NO_SAMPLE, widgets.WARNING, wrap=True)
        return
    ui.text("Compared with the ghost", widgets.ACCENT)
    for sentence in comparison.sentences():
        is_caveat = not comparison.paired and sentence == comparison.note
        ui.text(sentence, widgets.WARNING if is_caveat else None, wrap=True)
    if comparison.paired:
        worse, better = len(comparison.worse), len(comparison.better)
        ui.note(f"The ghost does worse in {worse:,} envs, better in {better:,}.")
    for index, (env, step, change) in enumerate(comparison.worse[:_MAX_WORSE_ENVS]):
        cells = (0.7, f"env {env}"), (5.0, widgets.number(change)), (9.2, f"step {step:,}")
        if ui.item(f"worse{index}", cells, env == controls.selected_env):
            controls.jump(int(np.searchsorted(controls.store.env_ids, env)), step)
        ui.tip("Go to the step at which the two part")
    ui.note("Only the scene, the heat map and the plots have the ghost.")
    ui.imgui.Separator()


def _draw_checkpoints(ui: Widgets, controls: Controls) -> None:
    if (checkpoints := controls.checkpoints) is None:
        return
    ui.heading("Policy")
    current, newest_first = checkpoints.current, checkpoints.offered[::-1]
    names = list(map(_checkpoint_name, newest_first))
    if (picked := ui.choice("checkpoint", _checkpoint_name(current), names, 12.5)) is not None:
        controls.choose_checkpoint(CheckpointEvent(newest_first[picked]))
    ui.tip(str(current))
    following = ui.checkbox("newest", "Follow the newest", checkpoints.following)
    if following != checkpoints.following:
        controls.choose_checkpoint(CheckpointEvent(None if following else current))
    if others := [path for path in newest_first if path != current]:
        second = ui.choice("second", "Compare with...", list(map(_checkpoint_name, others)), 12.5)
        ui.tip("Runs the batch from its start with both, and draws the second as a ghost")
        if second is not None:
            controls.choose_checkpoint(CompareEvent(others[second]))
    ui.error(checkpoints.problem)


def _checkpoint_name(path: pathlib.Path) -> str:
    return f"after {int(path.name):,} steps" if path.name.isdecimal() else path.name

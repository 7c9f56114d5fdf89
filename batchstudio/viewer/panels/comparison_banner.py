"""The top of the Batch panel while two histories are compared."""

import numpy as np

from batchstudio.analysis.compare.comparison import NO_SAMPLE
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

_MAX_LISTED = 4


def draw(ui: Widgets, controls: Controls) -> None:
    comparison = controls.report.comparison
    if comparison is None:
        if controls.store.origin.has_ghost:
            ui.text(NO_SAMPLE, widgets.WARNING, wrap=True)
        return
    ui.text("Compared with the ghost", widgets.ACCENT)
    for sentence in comparison.sentences():
        ui.text(
            sentence,
            None if comparison.paired or sentence != comparison.note else widgets.WARNING,
            wrap=True,
        )
    if comparison.paired:
        worse, better = len(comparison.worse), len(comparison.better)
        ui.text(
            f"The ghost does worse in {worse:,} envs, better in {better:,}.",
            widgets.MUTED,
            wrap=True,
        )
    for index, (env, step, change) in enumerate(comparison.worse[:_MAX_LISTED]):
        cells = (0.7, f"env {env}"), (5.0, widgets.number(change)), (9.2, f"step {step:,}")
        if ui.item(f"worse{index}", cells, env == controls.selected_env):
            controls.jump(int(np.searchsorted(controls.store.env_ids, env)), step)
        ui.tip("Go to the step at which the two part")
    ui.text("Only the scene, the heat map and the plots have the ghost.", widgets.MUTED, wrap=True)
    if controls.report.can_go_back and ui.button(f"{widgets.PREVIOUS} Back to the batch"):
        controls.go_back()
    ui.imgui.Separator()

"""The part of the Batch panel that gives the episodes by reason, and the rate of success."""

import numpy as np

from batchstudio.history import region, tally
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

# A batch waits while its episodes are counted, so only this many envs count while it runs.
_MAX_RUNNING_ENVS = 1024
_MAX_REASONS = 6


class EpisodeCounts:
    """Counts the episodes that have ended in the history.

    Attributes:
        query: Its result is the counts, and the number of envs that were counted.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.query: BackgroundQuery[tuple[tally.Tally, int]] = BackgroundQuery(rest=1.0)

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        is_still = controls.is_still
        found = self.query.poll(
            is_still, lambda: self._count(is_still), (store.revision, store.steps)
        )
        if found is None or self.query.problem:
            return
        counts, envs = found
        ui.heading(f"Episodes ended: {counts.ended:,}")
        with ui.table("episodes"):
            for reason, count in counts.reasons.most_common(_MAX_REASONS):
                ui.row(f"{count:,}", reason)
        for name, success in counts.successes.items():
            rates = tally.success_text(*(count / counts.ended for count in success))
            ui.text(f"{name.rpartition('/')[2]}: {rates}", wrap=True)
        if envs < controls.num_envs:
            way = controls.way_to_all_envs if controls.trainer else "Pause to count all."
            ui.text(f"In {envs:,} envs. {way}", widgets.MUTED, wrap=True)

    def _count(self, is_still: bool) -> tuple[tally.Tally, int]:
        controls, store = self._controls, self._controls.store
        among = controls.readable
        if among is None and not is_still:
            among = np.arange(min(controls.num_envs, _MAX_RUNNING_ENVS))
        store.warm(*tally.needed_channels(store.layout))
        with region.everything(store, among) as rows:
            return tally.of(rows), len(rows.positions)

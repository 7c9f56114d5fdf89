"""The names of unnamed observations in the window, which never waits for them."""

import threading

from batchstudio.analysis.meaning import observations
from batchstudio.viewer.ui.workspace import Picked
from tests.support import walker, walker_obs


def test_a_plot_shows_an_index_until_its_name_has_been_found(show, monkeypatch):
    may_finish, find = threading.Event(), observations.names
    monkeypatch.setattr(observations, "names", lambda store: may_finish.wait(60) and find(store))
    rows = walker_obs.rows()
    window = show(walker.history(rows, obs=walker_obs.flat(walker_obs.clean(rows))))
    plots = window.open_panel("plots")
    plots.plots.clear()
    by_index, by_name = plots.add("obs", 18).picker, plots.add("obs", "gravity.x").picker
    window.frame(3)
    assert (by_index.name, by_name.component) == ("18", None)
    may_finish.set()
    window.until(lambda: (by_index.name, by_name.component) == ("joint_vel.knee_fl", 6))
    assert by_name.picked == Picked("obs", "6")

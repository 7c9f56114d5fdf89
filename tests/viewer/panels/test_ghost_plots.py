"""In a comparison, each plot shows the ghost, or says that the ghost has no such channel."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.api.source_factory import SourceFactory
from batchstudio.viewer.panels import plot_curves
from tests.support import scenes

BALL = """<mujoco><worldbody><geom name="floor" type="plane" size="1 1 1"/>
<body name="{name}" pos="0 0 .1"><joint type="slide" axis="0 0 1"/><geom size=".1" mass="{mass}"/>
</body></worldbody></mujoco>"""
ROWS = np.arange(11.0)


def resting(mass, name="ball", **channels):
    model = mujoco.MjModel.from_xml_string(BALL.format(mass=mass, name=name))
    return scenes.stepped(model, len(ROWS) - 1, every=50, **channels)[0]


def plotted(window, channel, component=None):
    """Returns a new plot's lines by name, and its notes."""
    panel = window.open_panel("plots")
    plot = panel.add(channel, component)
    query = panel.derived_query if plot.picker.is_derived else panel.query
    window.until(lambda: query.problem or plot in (query.result or {}))
    assert not query.problem
    window.frame(2)
    curves = query.result[plot]
    return {each.name: each.values.tolist() for each in curves.series}, list(curves.notes)


def test_the_plots_of_several_metrics_have_both_sides(show):
    first = resting(1, metrics={"reward": {"up": ROWS, "old": 2 * ROWS}, "speed": 3 * ROWS})
    second = resting(1, metrics={"reward": {"up": -ROWS, "new": 4 * ROWS}, "speed": 5 * ROWS})
    window = show(SourceFactory(first, second))
    lines, notes = plotted(window, plot_curves.TERMS)
    factors = {"up": 1, "old": 2, "up (ghost)": -1, "new (ghost)": 4}
    assert lines == {name: (factor * ROWS).tolist() for name, factor in factors.items()}
    assert notes == ["The ghost has no old."]
    lines, _ = plotted(window, plot_curves.METRICS)
    assert (lines["speed"][1], lines["speed (ghost)"][1], len(lines)) == (3, 5, 6)
    lines, notes = plotted(window, "metrics/reward/old")
    assert (len(lines), notes) == (1, ["The ghost has no metrics/reward/old."])

    lines, notes = plotted(show(first), plot_curves.METRICS)
    assert (lines.keys(), notes) == ({"reward/up", "reward/old", "speed"}, [])


def test_a_saved_comparison_plots_its_ghost_or_says_why_not(show, tmp_path):
    first, second = (resting(1, metrics={"speed": k * ROWS}) for k in (3, 5))
    show(SourceFactory(first, second)).controls.history.save(tmp_path / "both.zarr")
    window = show(bs.open(tmp_path / "both.zarr"))
    for channel in (plot_curves.METRICS, "metrics/speed"):
        lines, notes = plotted(window, channel)
        assert (list(lines.values()), notes) == ([(k * ROWS).tolist() for k in (3, 5)], [])
    assert plotted(window, "qpos", 0)[1] == ["Plot ghost/qpos to see the ghost's."]
    _, notes = plotted(window, "contact(ball, floor)")
    assert notes == ["The saved ghost has no contact(ball, floor)."]


def test_the_ghosts_contact_force_is_its_own_weight(show):
    window = show(SourceFactory(resting(1), resting(3)))
    lines, notes = plotted(window, "contact(ball, floor)")
    own, ghost = (values[-1] for values in lines.values())
    assert (own, ghost, notes) == (pytest.approx(9.81, 0.01), pytest.approx(3 * 9.81, 0.01), [])
    for history, has_note in ((window.controls.history, True), (resting(1), False)):
        assert (
            any("ghost" in n for n in bs.overlays.draw(history.frame(0), ["contacts"]).notes)
            == has_note
        )

    window = show(SourceFactory(resting(1), resting(3, name="rock")))
    lines, notes = plotted(window, "contact(ball, floor)")
    assert (len(lines), notes) == (1, ["The ghost has no contact(ball, floor)."])


def test_a_component_and_an_image_have_the_ghosts_too(show):
    dark, wide = np.zeros((11, 8, 8, 3), np.uint8), np.arange(33.0).reshape(11, 3)
    first = resting(1, camera=dark, obs=wide)
    window = show(SourceFactory(first, resting(1, camera=dark + 200, obs=-wide[:, :2])))
    lines, notes = plotted(window, "obs", 1)
    assert (lines["ghost"], notes) == ((-wide[:, 1]).tolist(), [])
    lines, notes = plotted(window, "obs", 2)
    assert len(lines) == 1 and notes[0].startswith("The ghost's obs has no ")
    pixels = window.open_panel("plots").plots[0].pixels
    assert (pixels[0, 0, 0], pixels[0, -1, 0]) == (0, 200)


def test_a_saved_comparison_has_the_rows_of_both(show, tmp_path):
    window = show(SourceFactory(resting(1, reward=ROWS), resting(1, reward=-ROWS)))
    window.controls.start_saving()
    assert not window.write(tmp_path / "both.zarr")
    saved = bs.open(tmp_path / "both.zarr")
    assert saved.read("reward").ravel().tolist() == ROWS.tolist()
    assert saved.read("ghost/reward").ravel().tolist() == (-ROWS).tolist()

"""What a chart hands to ImGui: lines that keep their width, away from the labels, computed once."""

from unittest import mock

import numpy as np

from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves, Series
from batchstudio.viewer.ui.widgets import Area

EM = 16


def widgets():
    ui = mock.Mock(em=EM, text_colour=(0, 0, 0, 1), text_width=lambda text: 8 * len(text))
    ui.area.return_value = Area(0, 0, 300, 120, (0, 0), False, False, False)
    ui.painter().points.side_effect = np.array
    return ui, ui.painter()


def spiky(count):
    values = np.zeros(count)
    values[[40, 42, 44]], values[[89, 91]] = 5, np.nan
    bands = np.tile([-1.0, 0, 1], (count, 1))
    bands[10] = -900, 800, 900
    return Curves(range(count), [Series("force", values, COLOURS[0])], bands)


def test_a_spike_keeps_its_height_and_has_no_corner_that_imgui_would_thin_out():
    for count in (200, 5000):
        ui, paint = widgets()
        Chart(0.02).draw(ui, "chart", spiky(count), 0, 7.5)
        own = [call.args[0] for call in paint.line.call_args_list if call.args[1] == COLOURS[0]]
        # The value between the two NaNs is a line too.
        assert len(own) == 3 and min(map(len, own)) >= 2
        assert np.ptp(own[0][:, 1]) > 0.8 * (120 - 3.3 * EM)
        for line in own:
            moves = np.diff(line, axis=0)
            assert ((moves[:-1] * moves[1:]).sum(axis=1) >= 0).all()


def test_no_line_or_band_reaches_a_label():
    ui, paint = widgets()
    Chart(0.02).draw(ui, "chart", spiky(200), 0, 7.5)
    drawn = [call.args[0] for call in paint.line.call_args_list]
    drawn += [corners for call in paint.boxes.call_args_list for corners in call.args[:2]]
    heights = np.vstack(drawn)[:, 1]
    tops = {call.args[1]: call.args[0][1] for call in paint.text.call_args_list}
    assert {"-1", "5", "2 s"} <= tops.keys()
    assert all(top + EM < heights.min() or top > heights.max() for top in tops.values())


def test_pixels_are_computed_again_only_for_other_curves_or_another_size():
    (ui, paint), chart, curves = widgets(), Chart(0.02), spiky(200)

    def computes(curves, cursor):
        paint.points.reset_mock()
        chart.draw(ui, "chart", curves, cursor, 7.5)
        return paint.points.called

    assert computes(curves, 0) and not computes(curves, 50)
    ui.area.return_value = ui.area.return_value._replace(width=400)
    assert computes(curves, 50) and computes(spiky(200), 50)

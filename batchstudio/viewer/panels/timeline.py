"""The Timeline panel: the playback buttons, and a scrubber over the steps in the history."""

import math

from batchstudio.link.trainer_controls import Mode, TrainerControls
from batchstudio.viewer.panels import chart
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import SPEEDS, Controls
from batchstudio.viewer.ui.widgets import Colour, Widgets

_WIDE_EMS = 42


def draw(ui: Widgets, controls: Controls) -> None:
    if controls.run is not None:
        controls.run.draw(ui, controls.report)
    _draw_playback_buttons(ui, controls)
    has_step = _draw_time(ui, controls)
    _draw_scrubber(ui, controls, with_step=not has_step)


def _draw_playback_buttons(ui: Widgets, controls: Controls) -> None:
    report = controls.report
    is_narrow = ui.room < _WIDE_EMS * ui.em
    if ui.button(widgets.BACK, "One step back (Left)", width=2.2):
        controls.step_back()
    ui.same_line()
    icon, verb = (widgets.PLAY, "Play") if report.paused else (widgets.PAUSE, "Pause")
    if ui.button(f"{icon}###play", f"{verb} (Space)", width=3.2):
        controls.toggle_pause()
    ui.same_line()
    if ui.button(widgets.FORWARD, "One step on (Right)", width=2.2):
        controls.step_forward()
    ui.same_line()
    picked = ui.choice("speed", _speed_text(report.speed), _SPEED_TEXTS, 5)
    ui.tip("Speed, as a factor of real time")
    if picked is not None:
        controls.set_speed(SPEEDS[picked])
    if controls.steppable:
        ui.same_line()
        tip = "Drop every env's rows after the cursor, and step on from it"
        if ui.button("Resume" if is_narrow else "Resume from here", tip, enabled=report.replaying):
            controls.resume_here()
        ui.same_line()
        label = widgets.RESET if is_narrow else f"{widgets.RESET} Reset"
        if ui.button(label, "Start the whole batch again (Backspace)"):
            controls.reset()
    if controls.trainer is not None:
        _draw_trainer_buttons(ui, controls, controls.trainer)
    ui.same_line()
    corner = ui.imgui.GetCursorScreenPos()
    label = widgets.SAVE if is_narrow else f"{widgets.SAVE} Save"
    if ui.button(f"{label}###save", "Pause, and write a recording, a page or a video"):
        controls.saver.anchor = corner.x, corner.y
        controls.start_saving()


def _draw_time(ui: Widgets, controls: Controls) -> bool:
    """Draws the cursor's step beside the buttons, and returns whether it had room there."""
    report, dt = controls.report, controls.store.origin.dt
    time = f"  step {report.step:,}   {chart.format_seconds(report.step * dt, dt)}"
    if not _draw_first_that_fits(ui, [time, f" step {report.step:,}"], None):
        return False
    if controls.trainer is not None:
        if controls.trainer.mode is Mode.GONE:
            _draw_first_that_fits(ui, ["  the trainer is gone"], widgets.WARNING)
    elif report.replaying:
        behind = (report.steps[-1] - report.step) * dt
        _draw_first_that_fits(ui, [f"  {chart.format_seconds(behind, dt)} back"], widgets.MUTED)
    else:
        _draw_first_that_fits(ui, ["  newest row" if report.paused else "  live"], widgets.MUTED)
    return True


def _draw_first_that_fits(ui: Widgets, texts: list[str], colour: Colour | None) -> bool:
    ui.same_line()
    text = next((text for text in texts if ui.text_width(text) <= ui.room), "")
    ui.label(text, colour)
    return bool(text)


def _draw_trainer_buttons(ui: Widgets, controls: Controls, trainer: TrainerControls) -> None:
    mode = trainer.mode
    for each, label, tip in (
        (Mode.LIVE, "Live", "Play one fresh clip of the shown envs after another"),
        (Mode.HOLD, "Hold", "Keep this clip of the shown envs. Training goes on"),
        (Mode.PAUSE, "Pause training", "Stop the trainer, so that any env's past can be searched"),
    ):
        ui.same_line()
        if ui.button(label, tip, enabled=mode != Mode.GONE, is_active=each == mode):
            controls.follow_trainer(each)


def _draw_scrubber(ui: Widgets, controls: Controls, *, with_step: bool) -> None:
    report, em, dt = controls.report, ui.em, controls.store.origin.dt
    area, paint = ui.area("scrubber", 2.7), ui.painter()
    first, last = report.steps[0], report.steps[-1]
    left, width = area.x + em / 2, max(area.width - em, 1.0)
    middle = area.y + 0.8 * em

    def x_of(step: float) -> float:
        return left + width * min(max((step - first) / max(last - first, 1), 0), 1)

    # While live, the row on screen lags the newest by the steps that the device is working on.
    cursor = x_of(report.step if report.replaying else last)
    bar = 0.2 * em
    paint.box(
        (left, middle - bar), (left + width, middle + bar), widgets.faded(ui.text_colour, 0.15), bar
    )
    paint.box((left, middle - bar), (cursor, middle + bar), widgets.ACCENT, bar)

    ticks_begin = area.x
    if with_step:
        text = f"step {report.step:,}"
        paint.text((area.x, middle + 0.8 * em), text, ui.text_colour)
        ticks_begin += ui.text_width(text) + em
    for step, text in chart.time_ticks(first, last, dt, width / (7 * em)):
        x = x_of(step)
        paint.box((x, middle + 0.4 * em), (x + 1, middle + 0.75 * em), widgets.MUTED)
        size = ui.text_width(text)
        corner = min(max(x - size / 2, area.x), area.x + area.width - size), middle + 0.8 * em
        if corner[0] >= ticks_begin:
            paint.text(corner, text, widgets.MUTED)

    step_at_mouse = first + round(min(max((area.mouse[0] - left) / width, 0), 1) * (last - first))
    tip = f"step {step_at_mouse:,}"
    found = report.health_report
    if found.position == controls.selected:
        for steps, colour, what in (
            (found.truncated, widgets.MUTED, "the episode ran out of steps"),
            (found.ended, widgets.WARNING, "the episode ended"),
            (found.incidents, widgets.DANGER, "the env met the probe's condition"),
            (found.became_unhealthy, widgets.DANGER, "the env turned unhealthy"),
        ):
            in_history = [step for step in steps.tolist() if first <= step <= last]
            # Episodes may be shorter than a pixel, so each pixel is drawn once.
            for x, step in {round(x_of(step)): step for step in in_history}.items():
                paint.box((x - 1.5, middle - 0.7 * em), (x + 1.5, middle + 0.7 * em), colour, 1)
                if abs(area.mouse[0] - x) <= 2:
                    reason = found.reasons.get(step)
                    step_at_mouse = step
                    tip = f"step {step:,}: {what}" + (f" ({reason})" if reason else "")

    paint.disc((cursor, middle), 0.5 * em, widgets.ACCENT)
    paint.disc((cursor, middle), 0.25 * em, widgets.WHITE)
    if area.pressed:
        controls.seek(step_at_mouse)
    else:
        ui.tip(tip)


def _speed_text(speed: float) -> str:
    return "max" if math.isinf(speed) else f"{speed:.3g}\N{MULTIPLICATION SIGN}"


_SPEED_TEXTS = [_speed_text(speed) for speed in SPEEDS]

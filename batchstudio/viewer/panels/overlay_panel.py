"""The Overlays panel: each overlay's checkbox and key, and the settings of those that are on."""

from batchstudio.overlays import canvas, poses, registry
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import CAMERAS, Controls
from batchstudio.viewer.ui.memo import Memo
from batchstudio.viewer.ui.widgets import Widgets

# For each built-in overlay: its label, its key, and the prefix of its settings' names.
BUILT_IN = {
    "contacts": ("Contacts", "1", "contact_"),
    "hide_visuals": ("Hide visual geoms", "2", None),
    "collision": ("Collision geoms", "3", None),
    "joints": ("Joints", "4", "joint_"),
    "props": ("Props' collision geoms", "5", None),
    "tendons": ("Tendons", "7", "tendon_"),
    "sensors": ("Sensors", "8", "sensor_"),
    "trail": ("Trail", "", "trail_"),
    "ghost": ("Ghost", "", "ghost_"),
    "command": ("Command", "", None),
    "marker": ("Points from a channel", "", "marker_"),
}
_INDENT_EMS = 2.2
_VALUE_COLUMN_EMS = 7.0


class OverlayPanel:
    """The Overlays panel. In place of an overlay that these rows cannot have, it says why."""

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._lacks: Memo[dict[str, str]] = Memo()

    def draw(self, ui: Widgets) -> None:
        controls = self._controls
        lacks = self._lacks.get(controls.store.layout, self._find_lacks)
        for name, (label, key, prefix) in BUILT_IN.items():
            if name == "tendons":
                _draw_body_colours(ui, controls)
            if lacks.get(name):
                ui.note(lacks[name])
            elif _draw_switch(ui, controls, name, label, key) and prefix:
                _draw_settings(ui, controls, prefix)
        for name in list(registry.USERS):
            _draw_switch(ui, controls, name, name, "")
        _draw_camera(ui, controls)
        if controls.steppable:
            ui.heading("Launchers")
            controls.launcher_list.draw(ui, controls.selected)

    def close(self) -> None:
        """Does nothing, since it has no job."""

    def _find_lacks(self) -> dict[str, str]:
        history = self._controls.history
        return {
            "command": "" if poses.has_command(history.channels) else poses.NO_COMMAND,
            "marker": "" if poses.position_channels(history) else poses.NO_POSITIONS,
        }


def _draw_switch(ui: Widgets, controls: Controls, name: str, label: str, key: str) -> bool:
    """Draws an overlay's checkbox, and returns whether the overlay is on."""
    on = ui.checkbox(
        f"overlay{registry.names().index(name)}", label, name in controls.overlays.names
    )
    ui.hint(key)
    controls.switch_overlay(name, on)
    return on


def _draw_body_colours(ui: Widgets, controls: Controls) -> None:
    modes = ("off", *registry.COLOUR_MODES)
    mode = controls.colour_mode
    ui.label("Body colours")
    ui.same_line(_VALUE_COLUMN_EMS)
    if (picked := ui.choice("colours", mode or "off", modes, 6.5)) is not None:
        controls.set_colour_mode(modes[picked] if picked else "")
    ui.hint("6")
    if mode:
        _draw_settings(ui, controls, "sleep")


def _draw_settings(ui: Widgets, controls: Controls, prefix: str) -> None:
    """Draws a widget for each setting whose name starts with `prefix`."""
    for name, field in canvas.FIELDS.items():
        value = getattr(controls.overlays.settings, name)
        metadata = field.metadata
        if not name.startswith(prefix):
            continue
        ui.indent(_INDENT_EMS)
        if field.type is bool:
            new = ui.checkbox(name, metadata["label"], value)
        else:
            ui.label(metadata["label"], widgets.MUTED)
            ui.same_line(_VALUE_COLUMN_EMS)
            if field.type is str:
                new = _PICKERS[name](ui, controls, value)
            elif field.type is int:
                new = round(ui.slider(name, value, metadata["low"], metadata["high"], 0))
            else:
                decimals = 4 if metadata["high"] < 0.1 else 2
                new = ui.slider(name, value, metadata["low"], metadata["high"], decimals)
        if new != value:
            controls.choose_overlays(controls.overlays.set(**{name: new}))


def _pick_trail_bodies(ui: Widgets, controls: Controls, value: str) -> str:
    """Draws the drop-down of bodies, and returns the chosen names joined with `+`."""
    names = poses.body_names(controls.store.origin.models.nominal)[1:]
    chosen = [name for name in value.split("+") if name]
    shown = f"{len(chosen)} bodies" if len(chosen) > 1 else value or "the torso"
    options = [f"{widgets.TICK} {name}" if name in chosen else name for name in names]
    picked = ui.choice("trail_bodies", shown, options, 7.5)
    ui.tip("Pick a body to add it, and again to take it away")
    return value if picked is None else "+".join(sorted({*chosen} ^ {names[picked]}))


def _pick_ghost_pose(ui: Widgets, controls: Controls, value: str) -> str:
    """Draws the drop-down of poses, and returns a channel's name, or "" for an earlier pose."""
    channels = ["", *(name for name in poses.pose_channels(controls.history) if name != "qpos")]
    picked = ui.choice("ghost_channel", value or "earlier", ["earlier", *channels[1:]], 7.5)
    ui.tip("An earlier pose, or a channel that holds a qpos")
    return value if picked is None else channels[picked]


def _pick_marker_channel(ui: Widgets, controls: Controls, value: str) -> str:
    channels = poses.position_channels(controls.history)
    picked = ui.choice("marker_channel", value or "none", channels, 7.5)
    ui.tip("A channel that holds positions in the world, with or without quaternions")
    return value if picked is None else channels[picked]


_PICKERS = {
    "trail_bodies": _pick_trail_bodies,
    "ghost_channel": _pick_ghost_pose,
    "marker_channel": _pick_marker_channel,
}


def _draw_camera(ui: Widgets, controls: Controls) -> None:
    keyframe_camera = controls.keyframe_camera
    ui.heading("Camera")
    keyframe_camera.is_on = ui.checkbox("tour", "Keyframe camera", keyframe_camera.is_on)
    ui.tip("Glides through the saved views, or else through the model's cameras")
    ui.hint("O")
    if ui.button("Save view (K)", enabled=not keyframe_camera.is_on):
        keyframe_camera.save()
    if keyframe_camera.views:
        ui.same_line()
        if ui.button(f"Clear {len(keyframe_camera.views)}###views"):
            keyframe_camera.views.clear()
    if ui.button("Depth and masks", "Opens the Cameras panel"):
        controls.toggle_panel(CAMERAS)

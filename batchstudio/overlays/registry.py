"""The registry of built-in and user overlays, and `Choice`, the set that is switched on."""

import dataclasses
from collections.abc import Callable, Iterable

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.base_history import Frame
from batchstudio.history.schema import state
from batchstudio.overlays import ghosts, mechanics, poses, readings, surfaces
from batchstudio.overlays.canvas import Canvas, Settings, SettingValue

Overlay = Callable[[Frame, Canvas], None]

COLOUR_MODES = ("island", "instance", "semantic")
# In drawing order. Wireframes come last: they are many shapes, and a renderer that runs out of room
# drops the last shapes.
_BUILT_IN: dict[str, Overlay] = {
    "command": poses.command,
    "marker": poses.marker,
    "contacts": readings.contacts,
    "tendons": mechanics.tendons,
    "joints": mechanics.joints,
    "sensors": readings.sensors,
    "trail": poses.trail,
    "ghost": ghosts.ghost,
    "island": surfaces.island,
    "instance": surfaces.instance,
    "semantic": surfaces.semantic,
    "hide_visuals": surfaces.hide_visuals,
    "collision": surfaces.collision,
    "props": surfaces.props,
}
USERS: dict[str, Overlay] = {}


def names() -> list[str]:
    """Returns the names of all overlays, built-in and registered."""
    return list(_BUILT_IN | USERS)


def register(overlay: Overlay, name: str | None = None) -> Overlay:
    """Registers `fn(frame, canvas)` as an overlay, under its own name or under `name`.

    It can be used as a decorator. Registering a name again replaces the function.
    """
    if not callable(overlay):
        raise errors.Error(f"An overlay is fn(frame, canvas), not {type(overlay).__name__}.")
    name = getattr(overlay, "__name__", "") if name is None else name
    if name in _BUILT_IN:
        raise errors.Error(f"The overlay name {name!r} is taken. Give yours another.")
    if not name or name != name.strip() or set(name) & set(",="):
        raise errors.Error(f"{name!r} cannot be an overlay's name. Give one with no ',' or '='.")
    USERS[name] = overlay
    return overlay


def draw(frame: Frame, overlays: Iterable[str], **settings: SettingValue) -> Canvas:
    """Draws the named overlays for one frame. The canvas is empty if the state has diverged."""
    return Choice.parse(overlays, **settings).draw(frame)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The overlays that are switched on, and their settings."""

    names: tuple[str, ...] = ()
    settings: Settings = dataclasses.field(default_factory=Settings)

    @classmethod
    def parse(cls, given: "Iterable[str] | Choice", **settings: SettingValue) -> "Choice":
        """Parses overlay names and `setting=value` entries, in a list or comma-separated."""
        if isinstance(given, Choice):
            return given.set(**settings)
        choice = cls()
        for entry in given.split(",") if isinstance(given, str) else given:
            name, equals, value = (part.strip() for part in str(entry).partition("="))
            if equals:
                settings.setdefault(name, value)
            elif name:
                validation.names_among("overlay", [name], names())
                choice = choice.switched(name, on=True)
        return choice.set(**settings)

    def switched(self, name: str, *, on: bool) -> "Choice":
        """Returns a copy with one overlay on or off. A colour mode switches the others off."""
        excluded = COLOUR_MODES if on and name in COLOUR_MODES else (name,)
        others = tuple(other for other in self.names if other not in excluded)
        return dataclasses.replace(self, names=(*others, name) if on else others)

    def set(self, **settings: SettingValue) -> "Choice":
        return dataclasses.replace(self, settings=self.settings.changed(settings))

    def draw(self, frame: Frame, failed: Callable[[str, Exception], None] | None = None) -> Canvas:
        """Draws the chosen overlays.

        If `failed` is given, it gets the name and error of an overlay that raises, and the other
        overlays are still drawn.
        """
        canvas = Canvas(frame.model, self.settings)
        if int(frame.channels["health"]) & state.DIVERGED:
            if set(self.names) - {"command"}:
                canvas.note("This env has diverged, so no overlay is drawn.")
            return canvas
        for name, overlay in (_BUILT_IN | USERS).items():
            try:
                if name in self.names:
                    overlay(frame, canvas)
            except Exception as error:
                if failed is None:
                    raise
                failed(name, error)
        return canvas

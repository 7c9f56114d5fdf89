"""The overlays on offer, ours and the user's, and a choice among them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from batchstudio import checks, errors
from batchstudio.history.frame import Frame
from batchstudio.history.schema import state
from batchstudio.overlays import colours, command, contacts, joints, past, tendons, wireframes
from batchstudio.overlays.canvas import Canvas
from batchstudio.overlays.settings import Settings

Overlay = Callable[[Frame, Canvas], None]

COLOUR_MODES = ("island", "instance", "semantic")
# In the order of drawing. Wireframes are many shapes, and a host that runs out drops the last.
_OURS: dict[str, Overlay] = {
    "command": command.draw,
    "contacts": contacts.draw,
    "tendons": tendons.draw,
    "joints": joints.draw,
    "trail": past.trail,
    "ghost": past.ghost,
    "island": colours.island,
    "instance": colours.instance,
    "semantic": colours.semantic,
    "hide_visuals": colours.hide_visuals,
    "collision": wireframes.collision,
    "props": wireframes.props,
}
USERS: dict[str, Overlay] = {}


def names() -> list[str]:
    """Returns the overlays on offer."""
    return [*_OURS, *USERS]


def register(overlay: Overlay, name: str | None = None) -> Overlay:
    """Offers `fn(frame, canvas)` under its own name, or under `name`. It serves as a decorator.

    Registering a name again replaces the function.
    """
    if not callable(overlay):
        raise errors.Error(f"An overlay is fn(frame, canvas), not {type(overlay).__name__}.")
    name = getattr(overlay, "__name__", "") if name is None else name
    if name in _OURS:
        raise errors.Error(f"The overlay name {name!r} is taken. Give yours another.")
    if not name or name != name.strip() or set(name) & set(",="):
        raise errors.Error(f"{name!r} cannot be an overlay's name. Give one with no ',' or '='.")
    USERS[name] = overlay
    return overlay


def draw(frame: Frame, overlays: Iterable[str], **settings: Any) -> Canvas:
    """Returns the named overlays of one frame. A state that has diverged has nothing to draw."""
    return Choice.parse(overlays, **settings).draw(frame)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The overlays that are switched on, and their settings."""

    names: tuple[str, ...] = ()
    settings: Settings = dataclasses.field(default_factory=Settings)

    @classmethod
    def parse(cls, given: "Iterable[str] | Choice", **settings: Any) -> "Choice":
        """Reads a list or comma-separated text, of names and of `setting=value`."""
        if isinstance(given, Choice):
            return given.set(**settings)
        choice = cls()
        for entry in given.split(",") if isinstance(given, str) else given:
            name, equals, value = (part.strip() for part in str(entry).partition("="))
            if equals:
                settings.setdefault(name, value)
            elif name:
                choice = choice.switched(*checks.names_among("overlay", [name], names()), on=True)
        return choice.set(**settings)

    def switched(self, name: str, *, on: bool) -> "Choice":
        rivals = COLOUR_MODES if on and name in COLOUR_MODES else (name,)
        others = tuple(other for other in self.names if other not in rivals)
        return dataclasses.replace(self, names=(*others, name) if on else others)

    def set(self, **settings: Any) -> "Choice":
        return dataclasses.replace(self, settings=self.settings.changed(settings))

    def draw(self, frame: Frame, failed: Callable[[str, Exception], None] | None = None) -> Canvas:
        """Draws them all. With `failed`, one that raises is reported there, and the rest go on."""
        canvas = Canvas(frame.model, self.settings)
        if int(frame.channels["health"]) & state.DIVERGED:
            return canvas
        for name, overlay in (_OURS | USERS).items():
            try:
                if name in self.names:
                    overlay(frame, canvas)
            except Exception as error:
                if failed is None:
                    raise
                failed(name, error)
        return canvas

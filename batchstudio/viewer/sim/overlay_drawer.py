"""Draws the shown envs' overlays on the sim thread."""

import concurrent.futures
import functools
import logging
from typing import Any, NamedTuple

from batchstudio import errors
from batchstudio.history.forward import ForwardPass
from batchstudio.history.frame import Frame
from batchstudio.overlays import Canvas
from batchstudio.overlays.registry import Choice
from batchstudio.viewer import jobs

_LOG = logging.getLogger("batchstudio")


class _ContactsWarmUp(NamedTuple):
    """The first call for a frame's contacts, which compiles the engine's forward pass."""

    forward: ForwardPass
    future: concurrent.futures.Future[Any]


class OverlayDrawer:
    """Draws the chosen overlays. One that fails leaves a note, and the others are still drawn.

    Attributes:
        choice: What to draw.
    """

    def __init__(self) -> None:
        self.choice = Choice()
        self._contacts: _ContactsWarmUp | None = None
        self._contacts_skipped = False
        self._logged: set[tuple[str, type]] = set()

    @property
    def has_more(self) -> bool:
        """Whether contacts were skipped in the last drawing, and are ready to be drawn."""
        return (
            self._contacts_skipped and self._contacts is not None and self._contacts.future.done()
        )

    def draw(self, frame: Frame) -> Canvas:
        choice, notes = self.choice, []
        self._contacts_skipped = "contacts" in choice.names and not self._has_contacts(frame)
        if self._contacts_skipped:
            choice = choice.switched("contacts", on=False)
            notes.append("Compiling the contacts. They will show in a moment.")
        canvas = choice.draw(frame, functools.partial(self._failed, notes))
        canvas.notes += notes
        return canvas

    def _has_contacts(self, frame: Frame) -> bool:
        """Returns whether the contact pass is compiled, and starts that on a worker if needed."""
        origin = frame.origin
        if self._contacts is None or self._contacts.forward is not origin.forward:
            self._contacts = _ContactsWarmUp(
                origin.forward,
                jobs.start(lambda: origin.contacts_of(frame.env, frame.step, frame.channels)),
            )
        return self._contacts.future.done()

    def _failed(self, notes: list[str], name: str, error: Exception) -> None:
        expected = isinstance(error, errors.Error)
        notes.append(f"{name}: {error if expected else errors.describe(error)}")
        if not expected and (name, type(error)) not in self._logged:
            self._logged.add((name, type(error)))
            _LOG.error("The overlay %s failed. Its repeats are not shown.", name, exc_info=error)

"""Draws the shown envs' overlays on the sim thread."""

import concurrent.futures
import functools
import logging
from typing import Any

from batchstudio import errors
from batchstudio.history.frame import Frame
from batchstudio.history.store import Origin
from batchstudio.overlays import Canvas
from batchstudio.overlays.registry import Choice
from batchstudio.viewer.sim import worker

_LOG = logging.getLogger("batchstudio")


class OverlayDrawer:
    """An overlay that fails costs only itself, and says so in the panel.

    Attributes:
        choice: What to draw.
    """

    def __init__(self) -> None:
        self.choice = Choice()
        self._contacts: tuple[Origin, concurrent.futures.Future[Any]] | None = None
        self._left_out = False
        self._told: set[tuple[str, type]] = set()

    @property
    def has_more(self) -> bool:
        """Whether the same frames would now get something that they had to go without."""
        return self._left_out and self._contacts is not None and self._contacts[1].done()

    def draw(self, frame: Frame) -> Canvas:
        choice, notes = self.choice, []
        self._left_out = "contacts" in choice.names and not self._has_contacts(frame)
        if self._left_out:
            choice = choice.switched("contacts", on=False)
            notes.append("Compiling the contacts. They will show in a moment.")
        canvas = choice.draw(frame, functools.partial(self._failed, notes))
        canvas._notes += notes
        return canvas

    def _has_contacts(self, frame: Frame) -> bool:
        """The engine's pass is compiled beside the sim thread, which steps on meanwhile."""
        origin = frame._origin
        if self._contacts is None or self._contacts[0] is not origin:
            self._contacts = (
                origin,
                worker.start(lambda: origin.contacts(frame.env, frame.channels)),
            )
        return self._contacts[1].done()

    def _failed(self, notes: list[str], name: str, error: Exception) -> None:
        ours = isinstance(error, errors.Error)
        notes.append(f"{name}: {error if ours else errors.describe(error)}")
        if not ours and (name, type(error)) not in self._told:
            self._told.add((name, type(error)))
            _LOG.error("The overlay %s failed. Its repeats are not shown.", name, exc_info=error)

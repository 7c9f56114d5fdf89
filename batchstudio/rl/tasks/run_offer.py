"""What the tags of a Brax run's clip offer to a branch. Nothing runs until the user agrees."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from batchstudio.history.origin import Origin, Tags


class Offer(NamedTuple):
    """A Playground task's name and settings, and its checkpoint if that is on this machine."""

    task: str
    settings: Tags
    checkpoint: str


def of(origin: Origin) -> Offer | None:
    task, settings, path = (origin.tags.get(name) for name in ("task", "settings", "checkpoint"))
    # Tags may come from anyone, so they can name only a registered task and a folder of weights.
    if not (isinstance(task, str) and task.isalnum()):
        return None
    if not (isinstance(settings, Mapping) and "ctrl_dt" in settings):
        return None
    return Offer(task, settings, path if isinstance(path, str) and os.path.isdir(path) else "")

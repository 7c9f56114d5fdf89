"""The setup of each part of a run, and of the run as a whole."""

import dataclasses
import itertools
from collections.abc import Sequence

from batchstudio.history.origin import tags_and_setup
from batchstudio.history.runs.run_folder import Journal, SavedClip, SavedSetup
from batchstudio.history.setup import Change, TrainingSetup

Setups = dict[int, TrainingSetup]
"""The setups of a run's parts, by their first steps."""


def of_parts(journals: Sequence[Journal]) -> Setups:
    """Takes journals in the order of their parts and ranks. A part's lowest rank counts."""
    found: Setups = {}
    for _, ranks in itertools.groupby(journals, key=lambda journal: journal.part):
        for journal in ranks:
            if journal.start and (setup := _of_journal(journal)):
                found[journal.start.step] = setup
                break
    return found


def joined(setups: Setups) -> TrainingSetup:
    """Returns the newest setup, with all changes. What a resume has set differently is one too."""
    changes: list[Change] = []
    before = None
    for step, setup in setups.items():
        if before is not None:
            old, new = before.settings, setup.at(step).settings
            # Format 1 has no command, and only some of the settings.
            keys = {**old, **new} if before.command else filter(new.__contains__, old)
            every = (Change(step, key, old.get(key), new.get(key)) for key in keys)
            changes += [each for each in every if each.differs]
        changes += setup.changes
        before = setup
    return dataclasses.replace(before or TrainingSetup(), changes=tuple(changes))


def _of_journal(journal: Journal) -> TrainingSetup | None:
    if saved := [each for each in journal.entries if isinstance(each, SavedSetup)]:
        changes = (each for each in journal.entries if isinstance(each, Change))
        return TrainingSetup.from_json(saved[-1].setup).after(changes)
    # In format 1, each clip has the settings among its tags.
    clips = [each for each in journal.entries if isinstance(each, SavedClip)]
    return tags_and_setup({"tags": clips[-1].tags})[1] if clips else None

"""What the adapters of mjlab and Isaac Lab share. Both make an env of managers, in PyTorch."""

from collections.abc import Mapping
from typing import Any

from batchstudio.probe.configs import ConfigWatcher
from batchstudio.probe.recorder import Recorder
from batchstudio.trainers import hooks


def follow_curricula(env: Any, recorder: Recorder, terms: Mapping[str, object]) -> None:
    """Records each change to the configs of some terms, which go by their dotted keys."""
    watcher = ConfigWatcher(terms)

    def take_changes(*_: object, **__: object) -> None:
        if changed := watcher.changed():
            recorder.tagger.set(changed, recorder.next_step)

    # A step begins with this call, so a change gets the first step to which it applies.
    hooks.after(recorder, env.action_manager, "process_action", take_changes)

"""`TrainingSetup`: how a training run was set up, and which of its settings have changed since."""

import dataclasses
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from batchstudio.history.schema.json_text import Json

Settings = Mapping[str, Json]
"""A config's values by their dotted keys."""

_MAX_LISTED = 4


def longest_lags(settings: Settings) -> tuple[float | None, float | None]:
    """Returns mjlab's longest lag of the policy's inputs and of the actuators, where it has one.

    The first is in steps, and the second in physics steps.
    """

    def longest(pattern: str) -> float | None:
        values = (value for key, value in settings.items() if re.search(pattern, key))
        return max((each for each in values if isinstance(each, int | float)), default=None)

    return (
        longest(r"^observations\.(actor|policy)\..*delay_max_lag$"),
        longest(r"actuators.*delay_max_lag$"),
    )


class Change(NamedTuple):
    """A setting that has got another value. `step` is the first row to which `new` applies."""

    step: int
    key: str
    old: Json
    new: Json

    @property
    def differs(self) -> bool:
        # The second test is for NaN, which is unequal to itself.
        return self.old != self.new and repr(self.old) != repr(self.new)


@dataclasses.dataclass(frozen=True, repr=False)
class TrainingSetup:
    """How a training run was set up. What is not known is empty or None.

    Attributes:
        command: The command that started it, without its secrets.
        folder: The folder in which the command ran.
        commit: The git commit of its code.
        is_dirty: Whether files that git tracks differed from that commit.
        policy_obs: The channels of the observations that the policy reads.
        settings: The config, after all of the `changes`.
        changes: The changes of settings during training, the earliest first.
    """

    command: str = ""
    folder: str = ""
    commit: str | None = None
    is_dirty: bool | None = None
    policy_obs: tuple[str, ...] = ()
    settings: Settings = dataclasses.field(default_factory=dict)
    changes: tuple[Change, ...] = ()

    def at(self, step: int) -> "TrainingSetup":
        """Returns the setup as it was at a step, before the later changes."""
        undone = {each.key: each.old for each in reversed(self.changes) if each.step > step}
        if not undone:
            return self
        earlier = tuple(each for each in self.changes if each.step <= step)
        return dataclasses.replace(self, settings={**self.settings, **undone}, changes=earlier)

    def changed(self, first: int, last: int) -> list[Change]:
        """Returns one change for each setting that has changed at a step from `first` to `last`.

        It has the step of the first such change, and the values before and after all of them.
        """
        found: dict[str, Change] = {}
        for each in self.changes:
            if first <= each.step <= last:
                found[each.key] = found.get(each.key, each)._replace(new=each.new)
        return list(found.values())

    def after(self, changes: Iterable[Change]) -> "TrainingSetup":
        """Returns the setup with further changes."""
        every = tuple(sorted([*self.changes, *changes], key=lambda each: each.step))
        settings = {**self.settings, **{each.key: each.new for each in every}}
        return dataclasses.replace(self, settings=settings, changes=every)

    @property
    def is_of_mjlab(self) -> bool:
        """Whether the task is mjlab's, which runs only in its trainer's own process."""
        keys = self.settings.keys()
        # Isaac Lab's config is much the same, but for the place of its timestep.
        return {"decimation", "scene.num_envs"} <= keys and "sim.dt" not in keys

    def offer(self, words: Sequence[str]) -> str:
        """Returns a shell's line that gives the training command to one of batchstudio's own."""
        # The command may come from anyone, so no word of it may mean anything to the shell.
        try:
            command = shlex.split(self.command) or ["COMMAND"]
        except ValueError:
            command = ["COMMAND"]
        return shlex.join(["batchstudio", *words, "--", *command])

    def offer_to_branch(
        self, clip: str, env: int, step: int, checkpoint: str | None, *options: str
    ) -> str:
        given = ["--checkpoint", checkpoint, *options] if checkpoint else options
        return self.offer(["branch", clip, "--env", str(env), "--step", str(step), *given])

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "changes": [each._asdict() for each in self.changes]}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "TrainingSetup":
        """Undoes `to_json`. Earlier releases kept only the settings, and as nested dicts."""
        settings, commit, is_dirty = map(stored.get, ("settings", "commit", "is_dirty"))
        return cls(
            command=str(stored.get("command", "")),
            folder=str(stored.get("folder", "")),
            commit=None if commit is None else str(commit),
            is_dirty=None if is_dirty is None else bool(is_dirty),
            policy_obs=tuple(map(str, stored.get("policy_obs", ()))),
            settings=dotted(settings) if isinstance(settings, Mapping) else {},
            changes=tuple(
                Change(int(each["step"]), str(each["key"]), each["old"], each["new"])
                for each in stored.get("changes", ())
            ),
        )

    def lines(self) -> dict[str, str]:
        """Returns what the `info` command says of it, as lines of text by their headings."""
        changed = self.changed(0, self.changes[-1].step) if self.changes else []
        listed = [
            f"{each.key} from {each.old} to {each.new}, beginning at step {each.step:,}"
            for each in changed[:_MAX_LISTED]
        ]
        if len(changed) > _MAX_LISTED:
            listed.append(f"and {len(changed) - _MAX_LISTED:,} more")
        count, edits = len(self.settings), ", with uncommitted changes" if self.is_dirty else ""
        words = {
            "command": self.command,
            "folder": self.folder,
            "commit": self.commit and self.commit[:12] + edits,
            "policy": self.policy_obs and f"reads {', '.join(self.policy_obs)}",
            "settings": count and f"{count:,}, which --json lists",
            "changed": "; ".join(listed),
        }
        return {heading: text for heading, text in words.items() if text}

    def __repr__(self) -> str:
        return f"<TrainingSetup: {len(self.settings):,} settings, {len(self.changes):,} changes>"


def dotted(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of nested dicts by their dotted keys."""
    flat = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        flat |= dotted(value, f"{name}.") if isinstance(value, dict) and value else {name: value}
    return flat

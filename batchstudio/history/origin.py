"""`Origin`, which says what produced a history's rows."""

import dataclasses
import datetime
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from batchstudio.history import measures
from batchstudio.history.forward import Contacts, ForwardPass
from batchstudio.history.inferred_names import InferredNames
from batchstudio.history.kept import Kept
from batchstudio.history.model import model_files
from batchstudio.history.model.models import Models
from batchstudio.history.schema import channels, labels
from batchstudio.history.schema.json_text import Json
from batchstudio.history.setup import TrainingSetup

# The first release ran only on this version, and did not record it as `mujoco_version`.
_FIRST_RELEASE_MUJOCO = "4.2"

Tags = Mapping[str, Json]
TRAIN_STEP, WALL_TIME = "train_step", "wall_time"
"""The tags with the trainer's own step, and with the seconds since 1970."""
SETTINGS = "settings"
"""The tag with the settings of the `TrainingSetup`."""
NO_CONTACTS = "This log does not say where the robot is, so nothing is known about contacts."
_OF_COLUMNS = channels.COLUMNS, channels.UNLOGGED_JOINTS


@dataclasses.dataclass(frozen=True)
class Signals:
    """What is known about the signals of a history's rows.

    Attributes:
        in_health: Whether `health` says where they are not finite. The first release's did not.
        sees_obs: Whether the observations were checked, also where they are not recorded.
        obs_after_reset: Whether a row with `done` set has the next episode's first observation.
        has_truncated: Whether the source gives `truncated`. If not, a time-out is merely `done`.
    """

    in_health: bool = True
    sees_obs: bool = False
    obs_after_reset: bool = False
    has_truncated: bool = False


class IncidentMark(NamedTuple):
    """Why a probe has saved some rows.

    Attributes:
        step: The step of the incident.
        turned: How many envs had it in that step. The rows may have fewer. Recordings store
            it under this name.
        finite_before: How many envs of that device had no bad number in the step before.
    """

    step: int
    turned: int
    finite_before: int


@dataclasses.dataclass(eq=False)
class Parent:
    """The env that a branch was started from.

    Attributes:
        env: Its index in the whole batch.
        first_step: Its step that is the branch's row 0.
        dt: Its simulated seconds per step.
        rows: Its rows from that step on, as a structured array.
        replayed_steps: For how many steps the branch repeats recorded inputs. It is 0 if the branch
            runs the task.
        noise: The standard deviation of the noise that is added to `qvel` after row 0.
        note: How the branch differs from an exact rerun, if it does. Some of that is known only
            once the branch has been compiled.
        source: The name of the history that the env is in.
        changes: A sentence for each thing that the branch was told to do differently.
    """

    env: int
    first_step: int
    dt: float
    rows: np.ndarray
    replayed_steps: int
    noise: float
    note: str = ""
    source: str = ""
    changes: tuple[str, ...] = ()

    def channels_after(self, seconds: float) -> dict[str, np.ndarray] | None:
        """Returns the env's channels that long after the branch began, or None if not recorded."""
        index = round(seconds / self.dt)
        if not 0 <= index < len(self.rows):
            return None
        return {name: self.rows[name][index, ...] for name in self.rows.dtype.names or ()}

    def seconds_to_failure(self) -> float | None:
        """Returns how long after the branch began the env first failed, or None if it did not."""
        failed = measures.combined(measures.FAILED, self.rows[1:].__getitem__, self.rows.dtype)
        return (1 + int(failed.argmax())) * self.dt if failed.any() else None


@dataclasses.dataclass(frozen=True)
class Origin:
    """The models, the engine and the task that produced a store's rows.

    Attributes:
        models: Each env's `MjModel`.
        forward: Computes the contacts and the other derived quantities of rows.
        task: The task's name.
        backend: The engine's name.
        dt: Simulated seconds per step.
        seed: The simulation's seed, if it is known.
        recipe: How to build the task again, as JSON. It names no code of the user's.
        matmul_precision: JAX's `jax_default_matmul_precision` for the task, if it is known.
        tf32: Whether the device multiplied float32 matrices in TF32 at that precision.
        mujoco_version: The version of MuJoCo in the process that made the rows.
        remedies: The engine's advice for each bit of `health` whose cause an option can fix.
        parent: For a branch, the env that it came from.
        components: The task's own names for the numbers of some channels.
        incident: If the rows are an incident, what the probe knew about it.
        sample: If a probe has picked these envs for how they did, the ids of those that it drew at
            random instead. Only they stand for the batch. It is None for any other rows.
        kept: If the rows are of a run's clip, why the run has kept it.
        tags: What was known about the training run at the last row, as JSON.
        setup: How the training run was set up, as of the last row.
        live_tags: For a trainer's ring, it returns the tags and the setup at a step. See `at`.
        has_ghost: Whether the rows also have a second history's, under `channels.GHOST`.
        sides: In a comparison, the names of the rows' own history and of the second one.
        inferred: The names of the observations that the task has not named. Copies share them.
    """

    models: Models
    forward: ForwardPass
    task: str
    backend: str
    dt: float
    seed: int | None = None
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    matmul_precision: str | None = None
    tf32: bool = False
    mujoco_version: str = mujoco.__version__
    remedies: Mapping[int, str] = dataclasses.field(default_factory=dict)
    parent: Parent | None = None
    components: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    signals: Signals = dataclasses.field(default_factory=Signals)
    incident: IncidentMark | None = None
    sample: tuple[int, ...] | None = None
    kept: Kept | None = None
    tags: Tags = dataclasses.field(default_factory=dict)
    setup: TrainingSetup = dataclasses.field(default_factory=TrainingSetup)
    live_tags: Callable[[int], tuple[Tags, TrainingSetup]] | None = None
    has_ghost: bool = False
    sides: tuple[str, str] = "the first history", "the second history"
    inferred: InferredNames = dataclasses.field(default_factory=InferredNames, compare=False)

    @property
    def is_from_arrays(self) -> bool:
        """Whether the user has chosen the parts of the state. The rest have their defaults."""
        return self.backend == "mujoco" and self.seed is None

    @property
    def logged(self) -> frozenset[str]:
        """The quantities that a robot's log or a reference motion has. Other rows have none."""
        names = frozenset(str(self.tags.get(channels.LOGGED)).split(","))
        # A user's own tag may have the same name.
        return names if "joint_pos" in names else frozenset()

    @property
    def unlogged_joints(self) -> list[str]:
        """The names of the joints for which a robot's log has no position."""
        return json.loads(str(self.tags.get(channels.UNLOGGED_JOINTS, "[]"))) if self.logged else []

    @property
    def has_contacts(self) -> bool:
        """Whether contacts follow from the rows. They do not if a log lacks the base's position."""
        return not self.logged or "base_pos" in self.logged

    def at(self, step: int) -> "Origin":
        """Returns the origin of a fixed copy of some rows that end at a step."""
        if self.live_tags is not None:
            tags, setup = self.live_tags(step)
            return dataclasses.replace(self, tags=tags, setup=setup, live_tags=None).at(step)
        if (setup := self.setup.at(step)) is self.setup:
            return self
        return dataclasses.replace(self, tags={**self.tags, SETTINGS: setup.settings}, setup=setup)

    def component_names(self, channel: str, shape: tuple[int, ...]) -> list[str]:
        """Returns a name for each number of a channel, or its index as text.

        The first call for an observation that the task has not named reads some rows, to find out
        what it holds. A trainer's thread and the window's must use `given_names`.
        """
        return self.inferred.names(channel, self.given_names(channel, shape))

    def given_names(self, channel: str, shape: tuple[int, ...]) -> list[str]:
        """Returns only the task's or the model's names for a channel's numbers, or else indices."""
        return labels.components(self.models.nominal, self.components, channel, shape)

    def contacts_of(self, env: int, step: int, row: Mapping[str, np.ndarray]) -> Contacts:
        if not self.has_contacts:
            return dataclasses.replace(Contacts.none(self.backend), note=NO_CONTACTS)
        found = self.forward.contacts(self.models, env, step, row)
        notes = [self.version_note("The contacts are")]
        if self.is_from_arrays and row["ctrl"].size and not row["ctrl"].any():
            notes.append(
                "The forces are those for a ctrl of 0. If the actuators were driven, record ctrl."
            )
        return dataclasses.replace(found, note=" ".join(filter(None, notes)))

    def version_note(self, subject: str) -> str:
        """Returns a sentence that says so if another MuJoCo made the rows, and otherwise "".

        `subject` begins the sentence, as in "The contacts are".
        """
        if model_files.is_this_release(self.mujoco_version):
            return ""
        return (
            f"{subject} computed with MuJoCo {mujoco.__version__}, but the rows were made with "
            f"{self.mujoco_version}."
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the entries that a recording's header and a trainer's greeting share."""
        return {
            "task": self.task,
            "backend": self.backend,
            "dt": self.dt,
            "seed": self.seed,
            "recipe": dict(self.recipe),
            "matmul_precision": self.matmul_precision,
            "tf32": self.tf32,
            "mujoco_version": self.mujoco_version,
            "components": {name: list(each) for name, each in self.components.items()},
            "signals": dataclasses.asdict(self.signals),
            "incident": self.incident and self.incident._asdict(),
            "sample": None if self.sample is None else list(self.sample),
            "kept": self.kept and self.kept.to_json(),
            "tags": dict(self.tags),
            "setup": {name: v for name, v in self.setup.to_json().items() if name != SETTINGS},
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], models: Models, forward: ForwardPass) -> "Origin":
        """Undoes `to_json`. Earlier releases did not write all of the entries."""
        signals, incident = stored.get("signals") or {}, stored.get("incident")
        flags = [bool(signals.get(each.name)) for each in dataclasses.fields(Signals)]
        tags, setup = tags_and_setup(stored)
        # Without the entry, a clip is known by the probe's time stamp and the gaps among its envs.
        is_clip = WALL_TIME in tags and bool((np.diff(models.env_ids) != 1).any())
        sample = stored.get("sample", () if is_clip or incident else None)
        version = str(stored.get("mujoco_version", _FIRST_RELEASE_MUJOCO))
        return cls(
            models.from_version(version),
            forward,
            task=stored["task"],
            backend=stored["backend"],
            dt=float(stored["dt"]),
            seed=stored.get("seed"),
            recipe=stored.get("recipe", {}),
            matmul_precision=stored.get("matmul_precision"),
            tf32=bool(stored.get("tf32")),
            mujoco_version=version,
            components=stored.get("components", {}),
            signals=Signals(*flags),
            incident=IncidentMark(*map(incident.get, IncidentMark._fields)) if incident else None,
            sample=None if sample is None else tuple(e for e in sample if e in models.env_ids),
            kept=Kept.from_json(stored["kept"]) if stored.get("kept") else None,
            tags=tags,
            setup=setup,
        )


def tags_and_setup(stored: Mapping[str, Any]) -> tuple[Tags, TrainingSetup]:
    """Returns those two from the result of `Origin.to_json`."""
    tags = stored.get("tags", {})
    return tags, TrainingSetup.from_json({**stored.get("setup", {}), SETTINGS: tags.get(SETTINGS)})


def tags_text(tags: Tags, separator: str = ", ") -> str:
    """Returns the tags that say where in training a clip is, as text."""
    parts = []
    for name, value in tags.items():
        if name == WALL_TIME and isinstance(value, float) and 0 <= value < 1e11:
            parts.append(f"{datetime.datetime.fromtimestamp(value):%Y-%m-%d %H:%M:%S}")
        elif name not in ("task", SETTINGS, "action_repeat", *_OF_COLUMNS):
            parts.append(f"{name} {value:,}" if type(value) is int else f"{name} {value}")
    return separator.join(parts)

"""`Driver`, which steps a policy in its task, and `Trial`, which says what each env is to meet."""

import abc
import dataclasses
import pathlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis.history import History
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.schema.arrays import namespace

MAX_OBS_NUMBERS = 2048
"""A larger observation, such as an image, is never changed."""


class ObsChange(NamedTuple):
    """What happens to one observation on its way to the policy. Each array is `[envs, numbers]`.

    Attributes:
        lag: The steps by which each number is late.
        noise: The standard deviation of the Gaussian noise that is added to it.
        frozen: The value that takes its place, or NaN.
    """

    lag: Any
    noise: Any
    frozen: Any

    def seen(self, recent: Any, normal: Any) -> Any:
        """Returns what the policy gets, given `[lags, envs, numbers]` with the newest first."""
        xp = namespace(recent)
        late = xp.take_along_axis(recent, self.lag[None], axis=0)[0]
        return cued(late + self.noise * normal, self.frozen)


class Cues(NamedTuple):
    """What is imposed on the envs in each step, as `[steps, envs, ...]`. NaN imposes nothing.

    Attributes:
        action: It takes the place of the policy's.
        inputs: What the task otherwise chooses itself, such as its commands, by their channels.
        forces: `qfrc_applied` and `xfrc_applied` during the step's physics.
        push: What is added to `qvel` after that. It has 0 in place of NaN.
        state: Parts of the state, by their names. They are set once the step's row has been taken.
    """

    action: Any
    inputs: dict[str, Any]
    forces: dict[str, Any]
    push: Any
    state: dict[str, Any]


def cued(own: Any, cue: Any) -> Any:
    """Returns a cue where it is not NaN, and an env's own value elsewhere."""
    xp = namespace(own)
    return xp.where(xp.isnan(cue), own, xp.astype(cue, own.dtype))


class FieldEdit(NamedTuple):
    """A change to some numbers of a field, in the models of some envs.

    Attributes:
        where: A mask with the field's shape.
        operation: `=`, `*=` or `+=`.
        value: One number, or an array with the field's shape.
    """

    field: str
    envs: np.ndarray
    where: np.ndarray
    operation: str
    value: float | np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """One rollout of the whole batch, from a reset. Its arrays are filled in place.

    Attributes:
        title: What a progress bar calls it.
        seeds: `[envs]`. Envs with one seed start alike, and get the same random numbers.
        obs: The changes to each observation, by its channel.
        edits: The changes to the envs' own models.
        first_age: How many steps of their episodes the envs are to have behind them.
    """

    title: str
    seeds: np.ndarray
    cues: Cues
    obs: dict[str, ObsChange]
    edits: list[FieldEdit] = dataclasses.field(default_factory=list)
    first_age: int = 0

    @property
    def steps(self) -> int:
        return len(self.cues.action)

    @property
    def is_rerun(self) -> bool:
        """Whether the cues have the pushes that the task once made, so that it must make none."""
        return bool(self.cues.forces)

    def edited(self, own: Fields) -> dict[str, np.ndarray]:
        """Returns the envs' own `[envs, ...]` fields with the edits."""
        fields = {name: np.array(values) for name, values in own.items()}
        for field, envs, where, operation, value in self.edits:
            old = fields[field][envs].reshape(len(envs), *where.shape)
            new = {"=": value, "*=": old * value, "+=": old + value}[operation]
            fields[field][envs] = np.where(where, new, old).reshape(fields[field][envs].shape)
        return fields


class Driver(abc.ABC):
    """Steps a batch of a task's envs with a policy that takes its most likely action.

    Attributes:
        model: The nominal model.
        dt: The seconds in a step.
        episode_length: The steps after which the task ends an episode, if it does.
        obs_sizes: How many numbers each observation has that the policy may get, by its channel.
        input_shapes: The shape of each of the `Cues.inputs` that it takes.
    """

    model: mujoco.MjModel
    num_envs: int
    dt: float
    episode_length: int | None
    action_size: int
    obs_sizes: Mapping[str, int]
    input_shapes: Mapping[str, tuple[int, ...]]

    @abc.abstractmethod
    def load(self, checkpoint: pathlib.Path) -> None:
        """Gives the policy the weights of a checkpoint. Raises `Error` if they do not fit."""

    @abc.abstractmethod
    def checkpoints(self, path: pathlib.Path) -> list[pathlib.Path]:
        """Returns the checkpoint at a path, or else those in that folder, the oldest first."""

    @abc.abstractmethod
    def can_vary(self, field: str) -> bool:
        """Returns whether each env can have its own value of a field of the model."""

    @abc.abstractmethod
    def prepare(self, fields: Collection[str], max_lag: int, steps: int) -> None:
        """Gets ready for trials that edit those fields, and have up to that lag. Call it once.

        The length of each trial must be a multiple of `steps`.
        """

    @abc.abstractmethod
    def roll(self, trial: Trial) -> Iterator[History]:
        """Yields a trial's rows, `steps` at a time. An env whose episode ends begins another."""

    @abc.abstractmethod
    def drawn(self) -> Fields:
        """Returns `[draws, ...]` for each field of the model that training draws at random."""

    def read_by_policy(self) -> Collection[str]:
        """Returns those of `obs_sizes` on which the action depends."""
        return self.obs_sizes.keys()

    def trial(self, title: str, steps: int, seeds: np.ndarray) -> Trial:
        """Returns a trial that changes nothing yet."""

        def full(value: float, *shape: int) -> np.ndarray:
            return np.full(shape, value, np.float32)

        envs = self.num_envs
        cues = Cues(
            action=full(np.nan, steps, envs, self.action_size),
            inputs={n: full(np.nan, steps, envs, *s) for n, s in self.input_shapes.items()},
            forces={},
            push=full(0, steps, envs, self.model.nv),
            state={},
        )
        obs = {
            name: ObsChange(np.zeros((envs, n), int), full(0, envs, n), full(np.nan, envs, n))
            for name, n in self.obs_sizes.items()
        }
        return Trial(title, seeds, cues, obs)


def default_num_envs(has_accelerator: bool) -> int:
    return 1024 if has_accelerator else 128

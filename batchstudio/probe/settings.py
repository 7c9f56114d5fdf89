"""What a probe is told before it records: the env, the user's options, and its rank."""

import dataclasses
import os
import pathlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history import conditions
from batchstudio.history.model import model_files
from batchstudio.history.model.model_arrays import Fields
from batchstudio.probe.inputs import EngineInfo

DEFAULT_NAME = "trainer"
LOG_EVERY, LOG_LIMIT = 2000, 2 << 30
_MIN_LOG_LIMIT = 1 << 10
_HISTORY_SECONDS = 5.0


@dataclasses.dataclass(frozen=True, eq=False)
class EnvDescription:
    """What a trainer knows about the envs that it steps. Only `model` is needed.

    Attributes:
        model: The `MjModel`.
        dt: The seconds per step. By default the rows' `time` shows it, or else it is the timestep.
        task: The task's name. The default is the model's.
        settings: The task's config, such as a dict or a dataclass. It is flattened to dotted keys.
        action_repeat: How many of the task's own steps make one row. It becomes a tag too.
        components: The task's own names for the numbers of some channels.
        fields: The fields in which the envs' models differ, as `[envs, ...]` NumPy arrays by their
            `MjModel` names. If they cover only one device's envs, each device gets the same.
        obs_after_reset: Whether a row with `done` set has the next episode's first observation.
        engine: The engine, if the rows are arrays that were taken out of the engine's own data.
        policy_obs: The channels of the observations that the policy reads.
        min_steps: The least steps that the ring keeps by default, for a batch of a few envs.
            The log's default interval is then four times as long.
    """

    model: mujoco.MjModel
    dt: float | None = None
    task: str | None = None
    settings: object = None
    action_repeat: int | None = None
    components: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    fields: Fields = dataclasses.field(default_factory=dict)
    obs_after_reset: bool = False
    engine: EngineInfo | None = None
    policy_obs: Sequence[str] = ()
    min_steps: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.model, mujoco.MjModel):
            raise errors.Error(f"model must be an MjModel, not {type(self.model).__name__}.")
        if not self.step_seconds:
            raise errors.Error("dt is 0. It must be the seconds that one step takes.")
        channel_names(self.policy_obs)
        if not isinstance(self.components, Mapping):
            raise errors.Error("components must be a dict of lists of names, by channel.")
        for channel, names in self.components.items():
            if isinstance(names, str) or not all(isinstance(name, str) for name in names):
                raise errors.Error(f"components[{channel!r}] must be a list of names.")
        for name, values in self.fields.items():
            if not isinstance(values, np.ndarray) or not values.ndim:
                raise errors.Error(f"The field {name} must be a NumPy array of [envs, ...].")

    @property
    def step_seconds(self) -> float:
        return validation.not_negative(
            "dt", self.model.opt.timestep if self.dt is None else self.dt
        )

    @property
    def task_name(self) -> str:
        return self.task or model_files.name_of(self.model)


@dataclasses.dataclass(frozen=True)
class ProbeOptions:
    """The options that `Probe` describes. Creating this checks them."""

    name: str = DEFAULT_NAME
    history: float | None = None
    incidents: str | os.PathLike[str] | None = None
    when: str | Callable[..., Any] | None = None
    max_incidents: int = 16
    answer_every: int | None = None
    obs: bool = True
    images: bool = False
    log: str | os.PathLike[str] | None = None
    log_every: int = LOG_EVERY
    log_limit: int = LOG_LIMIT

    def __post_init__(self) -> None:
        validation.not_negative("history", self.seconds)
        if self.when is not None and not self.saves_incidents:
            raise errors.Error(
                "when= says what is an incident. Give incidents= or log= a folder too."
            )
        if isinstance(self.when, str):
            conditions.parse(self.when, None, None)
        if self.answer_every is not None:
            validation.whole_number("answer_every", self.answer_every, 1)
        if self.saves_incidents:
            validation.whole_number("max_incidents", self.max_incidents, 0)
        validation.whole_number("log_every", self.log_every, 1)
        validation.whole_number("log_limit, in bytes,", self.log_limit, _MIN_LOG_LIMIT, 2**63)

    @property
    def seconds(self) -> float:
        """The length of the ring, if there is room for it."""
        return _HISTORY_SECONDS if self.history is None else self.history

    @property
    def saves_incidents(self) -> bool:
        return self.incidents is not None or self.log is not None


def channel_names(policy_obs: object) -> tuple[str, ...]:
    """Returns the user's `policy_obs`, which is one name, several, or None."""
    names = [policy_obs] if isinstance(policy_obs, str) else policy_obs
    if not isinstance(names, list | tuple | None) or any(type(n) is not str for n in names or ()):
        raise errors.Error('policy_obs must be the names of channels, such as ["obs/actor"].')
    return tuple(names or ())


def absolute(path: str | os.PathLike[str]) -> pathlib.Path:
    """Returns a folder's path in a form that outlasts a change of the working folder."""
    return pathlib.Path(path).expanduser().absolute()


class Rank(NamedTuple):
    """This process's index among all `total` of them, and what is added to the trainer's name."""

    number: int = 0
    total: int = 1
    suffix: str = ""


def this_rank() -> Rank:
    """Returns the rank that `jax.distributed`, torchrun or PyTorch has given this process."""
    jax = sys.modules.get("jax")
    if jax is not None and jax.distributed.is_initialized():
        number = jax.process_index()
        return Rank(number, jax.process_count(), f".{number}" if number else "")
    number, total = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    group = sys.modules.get("torch.distributed")
    if not total and group is not None and group.is_available() and group.is_initialized():
        number, total = str(group.get_rank()), str(group.get_world_size())
    if number.isdecimal() and total.isdecimal() and int(total) > 1:
        return Rank(int(number), int(total), f".{int(number)}")
    return Rank()


def job_id() -> str:
    """Returns text that is the same for the ranks of one torchrun job, and differs between jobs."""
    return _variables("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")


def job_id_across_hosts() -> str:
    """Like `job_id`, for one start of a job. It has no address, since hosts may differ in that."""
    return _variables("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")


def _variables(*names: str) -> str:
    return ":".join(os.environ.get(name, "") for name in names)

"""`Adapter`, which is all that batchstudio knows of one trainer, and how the right one is found.

A package names its adapters in the entry points of the group `batchstudio.trainers`. The name of
each is the module that has the trainer's env class. So an adapter, and the framework that it needs,
is loaded only in a process that has imported its trainer.
"""

import abc
import functools
import inspect
import sys
from collections.abc import Callable
from importlib.metadata import EntryPoint
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Protocol

from batchstudio import errors
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.settings import EnvDescription
from batchstudio.trainers import hooks, launch

if TYPE_CHECKING:
    from batchstudio.evaluation.driver import Driver

Start = Callable[[Any], Recorder | None]
"""Begins to record an env. It never raises, and returns None if the env is not recorded."""


class Job(Protocol):
    """What a trainer does in place of learning. It is not for users' adapters."""

    seed: int

    def num_envs(self, default: int) -> int:
        """Returns how many envs it needs, given how many suit the trainer's device."""
        ...

    def record(self, env: object, seconds: float) -> Recorder:
        """Begins to record an env, with a ring of that length."""
        ...

    def run(self, make_driver: "Callable[[], Driver]") -> NoReturn:
        """Does the job, and ends the process before the rest of the script can write anything."""
        ...

    def refuse(self, cause: str) -> NoReturn:
        """Ends the process, and tells the user why."""
        ...


class Adapter(abc.ABC):
    """Describes one trainer's envs, and hands their rows to a recorder.

    For each env, batchstudio calls `describe`, makes a recorder from the description, makes an
    instance of this class, and calls its `attach`.

    Attributes:
        env_class: The name of the env's class, in the module that the entry point names.
        keeps_wrappers: Whether `env` is what the user has given, with its wrappers.
        leaves_log_to_script: Whether scripts with a `Probe` of their own import the module too.
            Such a probe then keeps the log of `run`, and `patch` must leave its envs alone.
        env: The env.
        recorder: Takes the rows.
    """

    env_class: ClassVar[str] = ""
    keeps_wrappers: ClassVar[bool] = False
    leaves_log_to_script: ClassVar[bool] = False

    def __init__(self, env: Any, recorder: Recorder) -> None:
        self.env = env
        self.recorder = recorder

    @classmethod
    @abc.abstractmethod
    def describe(cls, env: Any) -> EnvDescription:
        """Returns what the rows do not say: the model, the seconds per step, names and settings."""

    @abc.abstractmethod
    def attach(self) -> None:
        """Hooks the env, so that each step gives the recorder one row, before the auto-reset."""

    @classmethod
    def patch(cls, module: ModuleType, start: Start) -> None:
        """Has `start` called for each env, in a process of `batchstudio run`.

        It is called once, when the module has been imported. By default, an env is started as soon
        as the constructor of `env_class` has returned.
        """
        env_class = hooks.member(module, cls.env_class, "env_class")
        initialise = env_class.__init__

        @functools.wraps(initialise)
        def initialise_and_start(env: object, *arguments: object, **options: object) -> None:
            initialise(env, *arguments, **options)
            with launch.reporting_errors():
                # A subclass may have an adapter of its own, which waits for its own constructor.
                if find(env)[1] is cls:
                    start(env)

        env_class.__init__ = initialise_and_start

    @classmethod
    def take_over(cls, module: ModuleType, job: Job) -> None:
        """Has the trainer do a job in place of learning, for `evaluate` and `branch`.

        It is called instead of `patch`. By default, the job is refused as soon as there is an env.
        """
        cause = f"{module.__name__} can be recorded, but not evaluated or branched in."
        cls.patch(module, lambda _: job.refuse(cause))

    def after(self, owner: object, method: str, callback: Callable[..., object]) -> None:
        """Calls `callback(result, *arguments, **options)` after each call of an object's method.

        An exception in the callback is logged once, and training goes on.
        """
        hooks.after(self.recorder, owner, method, callback)

    def replace(self, owner: object, method: str, function: Callable[..., object]) -> None:
        """Calls `function` in place of one object's method, until the recorder is closed.

        The object's class is not changed. An exception in the function reaches the trainer.
        """
        hooks.replace(self.recorder, owner, method, function)


def load(module: str) -> type[Adapter]:
    """Returns the adapter that is installed for a trainer's module, which has been imported."""
    point = launch.entry_points().get(module)
    if point is None:
        raise errors.Error(
            f"{sys.executable} has no adapter for {module}. Install or upgrade the package that "
            "has it, such as batchstudio-probe, in that environment."
        )
    return _loaded(point)


def awaits_env(given: launch.Launch) -> bool:
    """Returns whether this process has imported a trainer for whose env `run` keeps its log."""
    try:
        imported = sys.modules.keys() & given.modules
        return not all(load(module).leaves_log_to_script for module in imported)
    except errors.Error:
        return True


def _loaded(point: EntryPoint) -> type[Adapter]:
    with errors.user_errors(f"Loading the adapter {point.value}"):
        adapter = point.load()
    return checked(adapter, point.value)


def checked(adapter: object, name: str) -> type[Adapter]:
    """Returns a user's adapter, or raises `Error` if it is none."""
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise errors.Error(f"The adapter {name} must be a subclass of batchstudio.Adapter.")
    if missing := sorted(adapter.__abstractmethods__):
        raise errors.Error(f"The adapter {name} must define {' and '.join(missing)}.")
    if inspect.isfunction(inspect.getattr_static(adapter, "describe")):
        raise errors.Error(f"The adapter {name} needs @classmethod above its describe.")
    return adapter


def unwrapped(env: object, adapter: type[Adapter]) -> object:
    """Returns the env inside the wrappers if only that is of the adapter's class, or else `env`."""
    if adapter.keeps_wrappers:
        return env
    for each in (env, getattr(env, "unwrapped", env)):
        if adapter.env_class in (base.__name__ for base in type(each).__mro__):
            return each
    return env


def find(env: object) -> tuple[object, type[Adapter]]:
    """Returns an env, or else the one inside its wrappers, with the adapter that is installed.

    That is the adapter of its class, or of the nearest base that has one. A broken adapter does not
    keep other trainers from being recorded: its error is raised only if no other takes the env.
    """
    points, by_class, problems = launch.entry_points(), {}, []
    for module in sorted(points.keys() & sys.modules.keys()):
        try:
            adapter = _loaded(points[module])
            if adapter.env_class:
                by_class[hooks.member(sys.modules[module], adapter.env_class, "env_class")] = (
                    adapter
                )
        except errors.Error as error:
            problems.append(error)
    is_wrapped = by_class.keys().isdisjoint(type(env).__mro__)
    given, env = env, getattr(env, "unwrapped", env) if is_wrapped else env
    for base in type(env).__mro__:
        if base in by_class:
            return given if by_class[base].keeps_wrappers else env, by_class[base]
    if problems:
        raise problems[0]
    raise errors.Error(
        f"watch has no adapter for {type(env).__name__}. {launch.known_trainers()} For Brax, use "
        "Probe.wrap. For a loop of your own, use Probe.record, or write a batchstudio.Adapter."
    )

"""`watch`, which puts a probe into an env of a trainer that batchstudio knows."""

import contextlib
import functools
import inspect
import itertools
import logging
import shlex
import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from batchstudio import errors
from batchstudio.api.probe import Probe
from batchstudio.probe.faults import LOG
from batchstudio.trainers.launch import WATCHED, Launch

if TYPE_CHECKING:
    from batchstudio.api.probe import Probe

_MJLAB_ENV = "ManagerBasedRlEnv"
_PLAYGROUND_WRAPPER = "RSLRLBraxWrapper"
# The env of each open probe.
_envs: dict[Probe, weakref.ref[object]] = {}


def watch(env: object, name: str = "trainer", history: float = 5.0, **options: Any) -> Probe:
    """Records every step of an env from now on, and lets viewers attach.

    Go on using the env as before. An env has one probe, so this closes any that it has already.

    Args:
        env: An mjlab env, bare or in its wrappers, or Playground's `RSLRLBraxWrapper`.
        name: The name by which `attach` finds the trainer.
        history: The least number of simulated seconds that the ring keeps.
        **options: The other options of `Probe`, such as `incidents` and `when`.

    Returns:
        The probe. Closing it ends the recording, and so does closing an mjlab env.
    """
    if not _has_base(env, _PLAYGROUND_WRAPPER):
        env = getattr(env, "unwrapped", env)
    if _has_base(env, _MJLAB_ENV):
        from batchstudio.trainers import mjlab
    elif _has_base(env, _PLAYGROUND_WRAPPER):
        pass
    else:
        raise errors.Error(
            f"watch takes an mjlab env or Playground's {_PLAYGROUND_WRAPPER}, and "
            f"{type(env).__name__} is neither. For Brax, use Probe.wrap. For a loop of your own, "
            "use Probe.record."
        )
    if found := sorted(options.keys() & {"dt", "model"}):
        raise errors.Error(f"watch reads {found[0]}= from the env. Leave it out.")
    for earlier, reference in list(_envs.items()):
        if reference() is env:
            LOG.warning("This env is watched again, so its probe %r is closed.", earlier.name)
        if reference() is env or reference() is None:
            earlier.close()
    with contextlib.ExitStack() as on_error:
        probe = on_error.enter_context(Probe(mjlab.model_of(env), name, history, **options))
        mjlab.attach(env, probe.recorder)
        on_error.pop_all()
    _envs[probe] = weakref.ref(env)
    probe.recorder.at_close(lambda: _envs.pop(probe))
    return probe


def _has_base(value: object, name: str) -> bool:
    """Returns whether a value's class, or a base of it, has that name. It imports nothing."""
    return any(each.__name__ == name for each in type(value).__mro__)


_LOG = logging.getLogger("batchstudio")
# The names that this process's open probes were asked to take.
_names_in_use: list[str] = []


def patch_mjlab(module: ModuleType) -> None:
    _watch_instances(module, "ManagerBasedRlEnv")


def patch_playground(module: ModuleType) -> None:
    _watch_instances(module, "RSLRLBraxWrapper")


def patch_brax(module: ModuleType) -> None:
    """Gives each call of one of Brax's `train` functions a probe."""
    with _contained():
        train = module.train
        signature = inspect.signature(train)

        @functools.wraps(train)
        def train_with_probe(*arguments: object, **options: object) -> object:
            call = signature.bind(*arguments, **options)
            with contextlib.ExitStack() as probes:
                with _contained():
                    call.arguments |= _recording_arguments(call.arguments, probes)
                return train(*call.args, **call.kwargs)

        vars(module)["train"] = train_with_probe


def _watch_instances(module: ModuleType, class_name: str) -> None:
    with _contained():
        env_class = getattr(module, class_name)
        initialise = env_class.__init__

        @functools.wraps(initialise)
        def initialise_and_watch(env: object, *arguments: object, **options: object) -> None:
            initialise(env, *arguments, **options)
            with _contained():
                name = _free_name()
                _announce(name, watch(env, name, **_options()))

        env_class.__init__ = initialise_and_watch


def _recording_arguments(given: dict[str, Any], probes: contextlib.ExitStack) -> dict[str, object]:
    """Returns the arguments of Brax's `train` that make it record, given the user's."""
    from brax.envs.wrappers import training

    from batchstudio.api.probe import Probe, apply_workarounds
    from batchstudio.trainers import brax

    apply_workarounds()
    env, name = given["environment"], _free_name()
    probe = probes.enter_context(Probe(brax._model_of(env), name, **_options()))
    if given.get("wrap_env", True):
        wrap_env: Callable[..., Any] = given.get("wrap_env_fn") or training.wrap
        changed: dict[str, object] = {
            "wrap_env_fn": brax.wrap(probe.tapes, wrap_env, None, _contained)
        }
    else:
        changed = {"environment": brax.wrap(probe.tapes, lambda: env, None, _contained)()}
    _announce(name, probe)
    return changed


def _launch() -> Launch:
    launch = Launch.of_this_process()
    assert launch is not None
    return launch


def _options() -> dict[str, Any]:
    """Returns the user's options. A second env that is open at once gets a log of its own."""
    options = dict(_launch().options)
    if "log" in options and _names_in_use:
        options["log"] = f"{options['log']}-{len(_names_in_use) + 1}"
    return options


def _free_name() -> str:
    """Returns the run's name, with a number if this process has several envs at once."""
    from batchstudio.probe import settings

    name = _launch().name
    if name == settings.DEFAULT_NAME:
        # A probe numbers this name by itself.
        return name
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(each for each in names if each not in _names_in_use)


def _announce(name: str, probe: "Probe") -> None:
    """Says how to attach. Of several ranks, only the first does."""
    from batchstudio.link import address
    from batchstudio.probe import settings

    _names_in_use.append(name)
    probe.recorder.at_close(lambda: _names_in_use.remove(name))
    _launch().report(WATCHED)
    rank = settings.this_rank()
    if not rank.number:
        joined = address.without_rank(probe.name) if rank.suffix else probe.name
        command = f"batchstudio attach {shlex.quote(joined)}"
        print(
            f"batchstudio: recording. To see the envs, run: {command}", file=sys.stderr, flush=True
        )


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, errors.Error) else errors.describe(error)
        _LOG.warning("batchstudio cannot record this env. Training goes on. %s", cause)
        _launch().report(cause)

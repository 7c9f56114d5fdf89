"""`watch`, which puts a probe into an env of a trainer that batchstudio knows."""

import contextlib
import weakref
from typing import Any

from batchstudio import errors
from batchstudio.probe.faults import LOG
from batchstudio.probe.probe import Probe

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

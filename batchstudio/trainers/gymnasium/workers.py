"""Reaches the envs that worker processes step, through the vector env's own pipes.

A row travels in the `info` of its step, and is taken out of that before the trainer sees it. So
it costs no further message, and nothing is asked of a worker that may have died.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from batchstudio import errors
from batchstudio.history.model.model_arrays import Fields
from batchstudio.trainers.gymnasium import tap
from batchstudio.trainers.hooks import Hook

_KEY, _VISITOR = "batchstudio_row", "batchstudio_visitor"

_T = TypeVar("_T")

_inboxes = weakref.WeakKeyDictionary[Any, list[tap.Row]]()
# In a worker, what a second probe has to undo.
_undo_here: list[Callable[[], None]] = []


def visit(
    envs: Any, call: Callable[..., Any], function: Callable[..., _T], *given: object
) -> list[_T]:
    """Returns `function(env, *given)` of each worker's env. `call` calls their envs' methods."""
    envs.set_attr(_VISITOR, _visit_here)
    results = list(call(_VISITOR, function, *given))
    for result in results:
        if isinstance(result, errors.Error):
            raise result
    return results


def _visit_here(function: Callable[..., object], *given: object) -> object:
    """Runs in a worker, which an exception would end. Only its loop knows the outermost wrapper."""
    try:
        env = sys._getframe(1).f_locals["env"]
        for layer in tap.layers(env):
            vars(layer).pop(_VISITOR, None)
        return function(env, *given)
    except Exception as error:
        return errors.Error(errors.cause_of(error))


def send_rows(env: Any, nominal: Fields, methods: Sequence[str]) -> None:
    """Has a worker's env add its row to the `info` that some of its methods return."""
    while _undo_here:
        _undo_here.pop()()
    own = tap.Tap(env, nominal)
    _undo_here.append(own.undo)

    def send(call: Callable[..., Any], *arguments: object, **options: object) -> tuple[Any, ...]:
        *result, info = call(*arguments, **options)
        return *result, {**info, _KEY: own.take()}

    for method in methods:
        _undo_here.append(Hook(env, method, functools.partial(send, getattr(env, method))).undo)


def inbox_of(envs: Any, receive: Callable[[Any, list[tap.Row]], None]) -> list[tap.Row]:
    """Returns the list with each worker's newest row, which the hook of `receive` keeps filled.

    That hook outlives the probe. A probe may close while the workers are busy or dead, so they
    cannot be told to stop sending.
    """
    if envs not in _inboxes:
        _inboxes[envs] = [(b"", {}, None)] * envs.num_envs
        receive(envs, _inboxes[envs])
    return _inboxes[envs]


def receive_from_subproc(envs: Any, inbox: list[tap.Row]) -> None:
    """Hooks Stable-Baselines3's `SubprocVecEnv`."""
    own = envs.step_wait

    def step_wait() -> object:
        result = own()
        inbox[:] = [info.pop(_KEY) for info in result[3]]
        return result

    Hook(envs, "step_wait", step_wait)


def receive_from_async(envs: Any, inbox: list[tap.Row]) -> None:
    """Hooks Gymnasium's `AsyncVectorEnv`, where it makes arrays of the workers' infos."""
    own = envs._add_info

    def add_info(infos: object, info: dict[str, Any], env: int) -> object:
        # If the env was reset in the same step, that step's row is the one in `final_info`.
        for each in (info, info.get("final_info") or {}):
            inbox[env] = each.pop(_KEY, inbox[env])
        return own(infos, info, env)

    Hook(envs, "_add_info", add_info)

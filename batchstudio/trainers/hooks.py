"""Hooks on the methods of one object of a trainer. They are undone when the recorder is closed."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from batchstudio import errors
from batchstudio.probe.recorder import Recorder


def after(recorder: Recorder, owner: object, method: str, callback: Callable[..., object]) -> None:
    """Calls `callback` after each call of a method, as `Adapter.after` describes."""
    own, faults = _method(owner, method), recorder.faults
    job = f"follow {type(owner).__name__}.{method}"

    def call_both(*arguments: object, **options: object) -> object:
        result = own(*arguments, **options)
        with faults.contained(job):
            callback(result, *arguments, **options)
        return result

    replace(recorder, owner, method, call_both)


def replace(
    recorder: Recorder, owner: object, method: str, function: Callable[..., object]
) -> None:
    """Calls `function` in place of a method, as `Adapter.replace` describes."""
    undo_at_close(recorder, Hook(owner, method, saving_on_error(recorder, function)).undo)


def undo_at_close(recorder: Recorder, method: Callable[[], None]) -> None:
    """Has a method called when the recorder is closed, if its object is still alive then."""
    # A recorder lives until it is closed, and must not keep an env's memory from being freed.
    undo = weakref.WeakMethod(method)

    def undo_if_alive() -> None:
        if alive := undo():
            alive()

    recorder.at_close(undo_if_alive)


def saving_on_error(recorder: Recorder, function: Callable[..., object]) -> Callable[..., object]:
    """Returns a function that saves what is pending before it passes an exception on.

    A launcher may keep the failed process alive for minutes, or kill it.
    """

    def call(*arguments: object, **options: object) -> object:
        try:
            return function(*arguments, **options)
        except Exception:
            recorder.save_pending()
            raise

    return call


class Hook(functools.partial[Any]):
    """An attribute of one object that takes the place of its method. A call adds no frame."""

    def __new__(cls, owner: object, name: str, function: Callable[..., object]) -> "Hook":
        return super().__new__(cls, function)

    def __init__(self, owner: object, name: str, function: Callable[..., object]) -> None:
        self._owner, self._name = owner, name
        self._own = _method(owner, name)
        self._was_inherited = name not in vars(owner)
        functools.update_wrapper(self, self._own, updated=())
        setattr(owner, name, self)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Gives a deep copy or a pickle of the owner its own method, and so no hook.

        With the hook, a step of the copy would step the env that is recorded.
        """
        return operator.getitem, ([self._own], 0)

    def undo(self) -> None:
        # If someone has wrapped the hook, or kept it, it stays there and only passes calls on.
        self.__setstate__((self._own, (), {}, vars(self)))  # pyright: ignore
        if vars(self._owner).get(self._name) is self:
            if self._was_inherited:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._own)


def _method(owner: object, name: str) -> Callable[..., object]:
    """Returns the method that is to be hooked, or raises `Error` if a hook would break training."""
    if not isinstance(name, str):
        raise errors.Error('A hook takes the name of a method, such as "step", not the method.')
    if isinstance(owner, type):
        raise errors.Error(f"A hook takes one object, such as self.env, not {owner!r}.")
    own = member(owner, name, "method")
    if not callable(own):
        raise errors.Error(f"{type(owner).__name__}.{name} is not a method, so it takes no hook.")
    return own


def member(owner: object, name: str, kind: str) -> Any:
    """Returns what an adapter has named, or raises `Error` if the trainer has no such thing."""
    if not hasattr(owner, name):
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        suggestion = errors.suggestion(name, dir(owner))
        raise errors.Error(f"{owner_name} has no {kind} {name!r}.{suggestion}")
    return getattr(owner, name)

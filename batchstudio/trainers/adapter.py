"""Has a trainer's objects call the probe, until the probe is closed."""

import functools
import weakref
from collections.abc import Callable

from batchstudio.probe.recorder import Recorder


class _Hook:
    """An attribute of one object that takes the place of its method."""

    def __init__(self, owner: object, name: str, function: Callable[..., object]) -> None:
        self._owner, self._name, self._function = owner, name, function
        self._own = getattr(owner, name)
        self._was_inherited = name not in vars(owner)
        functools.update_wrapper(self, self._own, updated=())
        setattr(owner, name, self)

    def __call__(self, *arguments: object, **options: object) -> object:
        return self._function(*arguments, **options)

    def undo(self) -> None:
        # If someone has wrapped the hook, or kept it, it stays there and only passes calls on.
        self._function = self._own
        if vars(self._owner).get(self._name) is self:
            if self._was_inherited:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._own)


def replace(recorder: Recorder, owner: object, name: str, function: Callable[..., object]) -> None:
    """Calls `function` in place of one object's method. The object's class is not changed."""
    # The probe lives until it is closed, and must not keep an env's memory from being freed.
    undo = weakref.WeakMethod(_Hook(owner, name, function).undo)

    @recorder.at_close
    def _undo_if_alive() -> None:
        if method := undo():
            method()


def after(
    recorder: Recorder, owner: object, name: str, job: str, callback: Callable[..., object]
) -> None:
    """Calls `callback` after each call of a method, with the same arguments.

    Its exceptions are logged. `job` completes the text "batchstudio cannot ...".
    """
    own = getattr(owner, name)

    def call_both(*arguments: object, **options: object) -> object:
        result = own(*arguments, **options)
        with recorder.faults.contained(job):
            callback(*arguments, **options)
        return result

    replace(recorder, owner, name, call_both)

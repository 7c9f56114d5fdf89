"""Replaces an attribute of a dependency for a while."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute inside a `with` block. Afterwards it has its old value, or none again."""
    before = vars(owner).copy()
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)


@contextlib.contextmanager
def on_this_thread(owner: object, name: str, function: Callable[..., object]) -> Iterator[None]:
    """Replaces a function inside a `with` block. Other threads still get the one that was there."""
    before, threads = getattr(owner, name), {threading.get_ident()}

    def dispatch(*arguments: object, **options: object) -> object:
        return (function if threading.get_ident() in threads else before)(*arguments, **options)

    with replaced(owner, name, dispatch):
        try:
            yield
        finally:
            # Another thread's block may overlap this one, and put `dispatch` back when it ends.
            threads.clear()

"""Patches MJX's calls into Warp, for the whole process."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

import jax

from batchstudio.base import patching

_P = ParamSpec("_P")

_silenced = contextvars.ContextVar("silenced", default=False)


@functools.cache
def apply() -> None:
    """Lets models with any sensor be traced, and keeps Warp's progress off stdout."""
    import warp
    from mujoco.mjx.warp import ffi

    warp.config.log_level = max(warp.config.log_level, warp.LOG_WARNING)
    make_call = ffi.jax_callable_variadic_tuple

    def make_patched_call(shim: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
        call = make_call(shim, **settings)
        names = list(inspect.signature(shim).parameters)

        def patched_call(*arguments: Any) -> Any:
            given = dict(zip(names, arguments, strict=False))
            if _silenced.get() and "opt__warn_overflow" in given:
                given["opt__warn_overflow"] = 0
            with patching.replaced(jax.ffi, "ffi_call", _without_wide_ints(jax.ffi.ffi_call)):
                return call(*given.values())

        return patched_call

    ffi.jax_callable_variadic_tuple = make_patched_call


@contextlib.contextmanager
def no_overflow_warnings() -> Iterator[None]:
    """Turns off Warp's overflow warnings in code traced inside. `health` reports the overflows."""
    token = _silenced.set(True)
    try:
        yield
    finally:
        _silenced.reset(token)


def _without_wide_ints(
    ffi_call: Callable[_P, Callable[..., Any]],
) -> Callable[_P, Callable[..., Any]]:
    """Wraps `ffi_call` so that int operands too large for an int32 are replaced by 0.

    Warp also passes its static ints as operands, but never reads those operands. The masks of
    sensor types need more than 32 bits, and JAX raises `OverflowError` on them.
    """

    def narrow(*arguments: _P.args, **settings: _P.kwargs) -> Callable[..., Any]:
        call = ffi_call(*arguments, **settings)
        return lambda *operands, **attributes: call(
            *(0 if isinstance(each, int) and each >= 2**31 else each for each in operands),
            **attributes,
        )

    return narrow

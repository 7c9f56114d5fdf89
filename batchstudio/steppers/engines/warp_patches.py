"""Mends MJX's calls into Warp, for the whole process."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

_silenced = contextvars.ContextVar("silenced", default=False)


@functools.cache
def mend() -> None:
    """Lets models with any sensor be traced, and keeps Warp's progress off stdout."""
    import warp
    from mujoco.mjx.warp import ffi

    warp.config.log_level = max(warp.config.log_level, warp.LOG_WARNING)
    make_call = ffi.jax_callable_variadic_tuple

    def make_mended_call(shim: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
        call, names = make_call(shim, **settings), list(inspect.signature(shim).parameters)

        def mended_call(*arguments: Any) -> Any:
            given = dict(zip(names, arguments, strict=False))
            if _silenced.get() and "opt__warn_overflow" in given:
                given["opt__warn_overflow"] = 0
            with mock.patch.object(jax.ffi, "ffi_call", _without_wide_ints(jax.ffi.ffi_call)):
                return call(*given.values())

        return mended_call

    ffi.jax_callable_variadic_tuple = make_mended_call


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """What is traced inside prints no overflow warnings. The `health` channel has them."""
    token = _silenced.set(True)
    try:
        yield
    finally:
        _silenced.reset(token)


def _without_wide_ints(ffi_call: Callable[..., Any]) -> Callable[..., Any]:
    """Warp passes its static ints as operands too, which it never reads.

    The masks of sensor types need more than 32 bits, and JAX raises `OverflowError` on them.
    """

    def narrow(*arguments: Any, **settings: Any) -> Callable[..., Any]:
        call = ffi_call(*arguments, **settings)
        return lambda *operands, **attributes: call(
            *(0 if isinstance(each, int) and each >= 2**31 else each for each in operands),
            **attributes,
        )

    return narrow

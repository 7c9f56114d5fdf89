"""What this machine has: which distribution of batchstudio, how many cores, how much memory.

There are two distributions: `batchstudio`, and `batchstudio-probe` for a trainer.
"""

import functools
import math
import os

from batchstudio import errors

FULL = "batchstudio"
LIGHT = "batchstudio-probe"
GET_THE_VIEWER = (
    "uv tool install 'batchstudio @ git+URL', with the URL that batchstudio-probe came from"
)


@functools.cache
def version_of(distribution: str) -> str | None:
    """Returns the version of a distribution, or None if it is not installed."""
    # This takes tens of milliseconds to import, and a trainer may never need it.
    import importlib.metadata

    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def has_only_probe() -> bool:
    """Returns whether only the probe is installed, without JAX, MJX and the viewer."""
    return version_of(LIGHT) is not None and version_of(FULL) is None


def require_full_install(what: str) -> None:
    """Raises in the light install. The error says that `what` needs the full one."""
    if has_only_probe():
        raise errors.Error(
            f"{what} needs the full batchstudio, and this environment has only batchstudio-probe. "
            f"Install it in an environment of its own: {GET_THE_VIEWER}. It can attach to trainers "
            "in this one, and open their recordings."
        )


def usable_cores() -> int:
    """Returns the number of cores that this process may run on.

    A cluster pins a job to a few of its machine's cores. Only Linux reports which ones.
    """
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def size_text(size: float) -> str:
    """Returns a number of bytes with its unit, such as `1.5 MiB`."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(int(math.log(max(size, 1), 1024)), len(units) - 1)
    decimals = 1 if power else 0
    return f"{size / 1024**power:,.{decimals}f} {units[power]}"


def turn_off_preallocation() -> None:
    """Makes JAX allocate on demand, unless JAX has started or the user has set the variable."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

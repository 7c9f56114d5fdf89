"""Tells the two distributions apart: `batchstudio`, and `batchstudio-probe` for a trainer."""

import functools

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


def is_light() -> bool:
    """Returns whether only the probe is installed, without JAX, MJX and the viewer."""
    return version_of(LIGHT) is not None and version_of(FULL) is None


def require_full(what: str) -> None:
    """Raises in the light install. The error says that `what` needs the full one."""
    if is_light():
        raise errors.Error(
            f"{what} needs the full batchstudio, and this environment has only batchstudio-probe. "
            f"Install it in an environment of its own: {GET_THE_VIEWER}. It can attach to trainers "
            "in this one, and open their recordings."
        )

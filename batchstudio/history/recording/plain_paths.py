"""Gives libraries such as TensorStore a path that they can take, for a folder of any name."""

import contextlib
import hashlib
import pathlib
import re

import platformdirs

from batchstudio import errors

# TensorStore takes a backslash for a separator, needs UTF-8, and keeps `.__lock` for itself.
_UNFIT_NAME = re.compile(r"[\\\ud800-\udfff]|\.__lock\Z")


def of(path: pathlib.Path) -> pathlib.Path:
    """Returns an absolute path to the same place, with no `..` and no name that is unfit.

    The way past an unfit name is a symbolic link in the user's cache, which later calls share.
    """
    path = path.resolve()
    unfit = next((each for each in (path, *path.parents) if _UNFIT_NAME.search(each.name)), None)
    if unfit is None:
        return path
    folder = platformdirs.user_cache_path("batchstudio") / "links"
    link = folder / hashlib.sha256(bytes(unfit)).hexdigest()[:32]
    refusal = errors.Error(
        f"The name of {unfit} needs a link in {folder}, and none can be used there. "
        "Rename it, in UTF-8 and with no backslash."
    )
    if any(map(_UNFIT_NAME.search, link.parts)):
        raise refusal
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(unfit)
    except OSError as error:
        raise refusal from error
    return link / path.relative_to(unfit)

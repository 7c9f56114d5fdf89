"""`Invocation`: the command that started a trainer, its folder, and the git commit of its code."""

import contextlib
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence

from batchstudio.history.setup import TrainingSetup
from batchstudio.probe import redaction

_WAIT_SECONDS, _GIT_SECONDS = 1.0, 60.0


class Invocation:
    """Asks git in the background, since a large repository on a cluster's disk answers slowly."""

    def __init__(self, command: Sequence[str], folder: str | None = None) -> None:
        """Takes the command's words. The default folder is this process's."""
        self._command = shlex.join(redaction.of_command(command))
        self._folder = ""
        self._commit: str | None = None
        self._is_dirty: bool | None = None
        # The working folder may have been deleted.
        with contextlib.suppress(OSError):
            self._folder = folder or os.getcwd()
            places = [os.getcwd()]
            # A script may be started from outside its repository. One of Python's own has none.
            script = os.path.abspath(getattr(sys.modules.get("__main__"), "__file__", sys.prefix))
            if not script.startswith(sys.prefix):
                places.append(os.path.dirname(script))
            thread = threading.Thread(target=self._ask_git, args=[places], daemon=True)
            thread.start()
            thread.join(_WAIT_SECONDS)

    def setup(self) -> TrainingSetup:
        """Returns what is known so far."""
        return TrainingSetup(self._command, self._folder, self._commit, self._is_dirty)

    def _ask_git(self, places: Sequence[str]) -> None:
        for place in places:
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                self._commit = _git(place, "rev-parse", "HEAD").decode().strip()
                # Untracked files do not count, since every run leaves some.
                self._is_dirty = bool(_git(place, "status", "--porcelain", "--untracked-files=no"))
            if self._commit:
                return


def _git(folder: str, *words: str) -> bytes:
    # These options keep git from locking the user's index, and from starting a daemon.
    command = ["git", "-C", folder, "--no-optional-locks", "-c", "core.fsmonitor=false", *words]
    return subprocess.check_output(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_GIT_SECONDS
    )

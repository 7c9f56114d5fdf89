"""Follows the calls of networks in a script's process, and loads each library's adapter.

It does not import MuJoCo, since a script may set `MUJOCO_GL` after it has imported PyTorch.
"""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from batchstudio import errors
from batchstudio.trainers import launch
from batchstudio.trainers.deployment import journal
from batchstudio.trainers.deployment.journal import Arrays

# A larger input or output is an image, and would fill the disk.
_MAX_NUMBERS = 1 << 15

_T = TypeVar("_T")


class CalledNetwork(NamedTuple):
    """What an adapter knows of a network.

    Attributes:
        key: Tells it from the script's other networks.
        label: What to call it in a message.
        file: The absolute path that it was loaded from, if that is known.
    """

    key: str
    label: str
    file: str | None


class Script:
    """What the adapters of one process share.

    Attributes:
        lock: Is held while anything is noted, since the policy may have a thread of its own.
        clock: How many physics steps the script has taken.
        last_call: The number of the newest call, or -1.
        at_call: Is called with a call's number as it begins, to take the snapshots.
    """

    def __init__(self, given: launch.Launch) -> None:
        self._launch = given
        self._has_failed = False
        self._thread = threading.local()
        self.lock = threading.RLock()
        self.clock = 0
        self.last_call = -1
        self.at_call: Callable[[int], None] = lambda _: None
        # Another thread may hold the lock at a fork.
        os.register_at_fork(after_in_child=lambda: setattr(self, "lock", threading.RLock()))

    def note(self, work: Callable[..., _T], *arguments: object) -> _T | None:
        """Does some work of ours. If it fails, the recording ends there, and the script goes on."""
        if not self._has_failed:
            with self.lock, self.reporting_errors():
                return work(*arguments)
        return None

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_failed = True
            self._launch.report(errors.cause_of(error))

    def write(self, kind: str, facts: Mapping[str, Any], **groups: Arrays) -> None:
        assert self._launch.journals is not None
        journal.append(self._launch.journals, kind, facts, **groups)

    def follow(
        self,
        call: Callable[[], _T],
        network: Callable[[], CalledNetwork],
        inputs: Callable[[], Mapping[str, object]],
        outputs: Callable[[_T], Mapping[str, object]],
    ) -> _T:
        """Returns `call()`, and notes it unless it is a part of another network's call."""
        if getattr(self._thread, "is_in_call", False):
            return call()
        try:
            self._thread.is_in_call = True
            # A network may change its input in place, and another thread may step meanwhile.
            begun = self.note(self._begin, inputs)
            result = call()
            if begun is not None:
                self.note(lambda: self._end(*begun, network(), _copies(outputs(result))))
            return result
        finally:
            self._thread.is_in_call = False

    def _begin(
        self, inputs: Callable[[], Mapping[str, object]]
    ) -> tuple[dict[str, int], Arrays] | None:
        if not (arrays := _copies(inputs())):
            return None
        self.last_call += 1
        self.at_call(self.last_call)
        stack = traceback.walk_stack(sys._getframe())  # noqa: SLF001
        site = hash(tuple((frame.f_code.co_filename, line) for frame, line in stack))
        return {"number": self.last_call, "site": site, "clock": self.clock}, arrays

    def _end(
        self, facts: dict[str, int], inputs: Arrays, network: CalledNetwork, outputs: Arrays
    ) -> None:
        if outputs:
            known = {"network": network.key, "label": network.label, "file": network.file}
            self.write(journal.CALL, facts | known, inputs=inputs, outputs=outputs)


def patch(module: ModuleType) -> None:
    """Gives a library to its adapter. `sitecustomize` calls it after the import."""
    script = _of_this_process()
    with script.reporting_errors():
        point = launch.entry_points(launch.DEPLOYMENTS).get(module.__name__)
        if point is None:
            raise errors.Error(
                f"{sys.executable} has no adapter for {module.__name__}. Install or upgrade "
                "batchstudio-probe in that environment."
            )
        point.load()(module, script)


def path_of(source: object) -> str | None:
    """Returns the absolute path of what a network is loaded from, which may be an open file."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.path.abspath(name) if isinstance(name, str | os.PathLike) else None


@functools.cache
def _of_this_process() -> Script:
    given = launch.Launch.of_this_process()
    assert given is not None
    return Script(given)


def _copies(values: Mapping[str, object]) -> Arrays:
    """Returns flat copies of those values that are numbers."""
    arrays = {name: np.asarray(value) for name, value in values.items()}
    return {
        name: each.flatten()
        for name, each in arrays.items()
        if each.dtype.kind in "biuf" and 0 < each.size <= _MAX_NUMBERS
    }

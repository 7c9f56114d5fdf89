"""The file in which a script's process notes its calls, so that they outlive any crash.

An entry is a line of JSON, followed by the bytes of the arrays that the line lists.
"""

import dataclasses
import json
import math
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

STEPPED, CALL, SNAPSHOT, MODEL = "stepped", "call", "snapshot", "model"
"""The kinds of entry. The first only says that the script has taken a physics step."""


def append(folder: str, kind: str, facts: Mapping[str, Any], **groups: Arrays) -> None:
    """Adds an entry to this process's journal. No file stays open, so a fork shares none."""
    listed = {
        group: [(name, each.dtype.str, each.shape) for name, each in arrays.items()]
        for group, arrays in groups.items()
    }
    line = json.dumps([kind, facts, listed]).encode() + b"\n"
    contents = (each.tobytes() for arrays in groups.values() for each in arrays.values())
    with open(os.path.join(folder, str(os.getpid())), "ab") as file:
        file.write(b"".join([line, *contents]))


@dataclasses.dataclass(eq=False)
class NetworkCall:
    """One call of a network.

    Attributes:
        number: Its place among the process's calls.
        network: Tells the network from the others.
        label: What to call the network in a message.
        file: The absolute path that the network was loaded from, if that is known.
        site: A hash of the lines of code that led to the call.
        clock: How many physics steps the process had taken.
        inputs: The flattened inputs by their names.
        outputs: The flattened outputs by their names.
    """

    number: int
    network: str
    label: str
    file: str | None
    site: int
    clock: int
    inputs: Arrays
    outputs: Arrays


@dataclasses.dataclass(eq=False)
class DataSnapshot:
    """One `MjData` at a call, and what has happened to it since its last snapshot.

    Attributes:
        call: The number of the call.
        data: Tells the `MjData` from the others.
        model: The key of its model in `ScriptJournal.models`.
        steps: How many physics steps it has taken in all.
        was_rewound: Whether the script has set its time back.
        was_moved: Whether the script has set its `qpos`.
        was_pushed: Whether the script has set its `qvel`.
        state: The result of `mj_getState`.
        ctrl: `[steps, nu]`, that of each physics step since its last snapshot.
        qvel_before: The `qvel` before its last physics step.
        warning: The counters of MuJoCo's warnings.
    """

    call: int
    data: int
    model: str
    steps: int
    was_rewound: bool
    was_moved: bool
    was_pushed: bool
    state: np.ndarray
    ctrl: np.ndarray
    qvel_before: np.ndarray
    warning: np.ndarray


@dataclasses.dataclass
class JournalModel:
    """A model of the script.

    Attributes:
        version: The version of the script's MuJoCo.
        robot: Is the same for two models with the same names and sizes.
        sizes: The size of each part of the state, in the order of `DataSnapshot.state`.
        files: The result of `model_files.pack`.
    """

    version: str
    robot: str
    sizes: dict[str, int]
    files: Arrays

    def parts(self, states: np.ndarray) -> Arrays:
        """Splits `[rows, size]` of states."""
        ends = np.cumsum(list(self.sizes.values()))
        return dict(zip(self.sizes, np.split(states, ends[:-1], axis=1), strict=True))


class ScriptJournal:
    """What one process has written.

    Attributes:
        has_stepped: Whether it has taken a physics step.
        calls: Its calls, in the order in which they ended.
        snapshots: The snapshots of each `MjData`, the earliest first.
        models: The models by their keys.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.has_stepped = False
        self.calls: list[NetworkCall] = []
        self.snapshots: dict[int, list[DataSnapshot]] = {}
        self.models: dict[str, JournalModel] = {}
        for kind, facts, groups in _entries(path):
            if kind == STEPPED:
                self.has_stepped = True
            elif kind == CALL:
                self.calls.append(NetworkCall(**facts, **groups))
            elif kind == SNAPSHOT:
                snapshot = DataSnapshot(**facts, **groups["arrays"])
                self.snapshots.setdefault(snapshot.data, []).append(snapshot)
            else:
                key = facts.pop("key")
                self.models[key] = JournalModel(**facts, **groups)


def _entries(path: pathlib.Path) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Yields the entries that are whole. A kill or a full disk may have cut the last one short."""
    with path.open("rb") as file:
        while (line := file.readline()).endswith(b"\n"):
            kind, facts, listed = json.loads(line)
            groups: dict[str, Arrays] = {group: {} for group in listed}
            for group, arrays in listed.items():
                for name, dtype, shape in arrays:
                    size = math.prod(shape) * np.dtype(dtype).itemsize
                    if len(contents := file.read(size)) < size:
                        return
                    groups[group][name] = np.ndarray(shape, dtype, contents)
            yield kind, facts, groups

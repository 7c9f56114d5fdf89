"""Reads and names the channels that the managers of mjlab and Isaac Lab keep in the same way."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.schema import channels as naming
from batchstudio.probe.faults import Faults
from batchstudio.probe.inputs import Keeps
from batchstudio.probe.torch_snapshots import Reader, Tensors

_TERRAIN = {"terrain_level": "terrain_levels", "terrain_type": "terrain_types"}


def commands(env: Any, faults: Faults) -> dict[str, Reader]:
    """Returns a reader for each command and each of its metrics."""
    found: dict[str, Reader] = {}
    with faults.contained("record the task's commands"):
        for name, term, kinds in command_terms(env):
            found[f"commands/{name}"] = read = functools.partial(getattr, term, "command")
            # The window draws the first of these.
            if "VelocityCommand" in kinds:
                found.setdefault("command", read)
            for metric in term.metrics:
                found[f"metrics/{name}/{metric}"] = functools.partial(_metric, term, metric)
    return found


def command_terms(env: Any) -> Iterator[tuple[str, Any, str]]:
    """Yields each command's name and term, and the names of the term's classes as one text."""
    for name in env.command_manager.active_terms:
        term = env.command_manager.get_term(name)
        yield name, term, " ".join(each.__name__ for each in type(term).__mro__)


def terrain(env: Any, faults: Faults) -> dict[str, Reader]:
    """Returns readers for the row and the column of each env's patch. A plane has none."""
    found: dict[str, Reader] = {}
    with faults.contained("record the terrain's levels"):
        for name, attribute in _TERRAIN.items():
            if hasattr(env.scene.terrain, attribute):
                found[name] = functools.partial(getattr, env.scene.terrain, attribute)
    return found


def with_small_levels(arrays: Tensors) -> Tensors:
    """Returns the arrays with those of `terrain` in 32 bits."""
    return arrays | {name: arrays[name].int() for name in _TERRAIN if name in arrays}


def terminations(env: Any, faults: Faults) -> dict[str, Reader]:
    found: dict[str, Reader] = {}
    with faults.contained("record the reasons why episodes end"):
        manager = env.termination_manager
        for name in manager.active_terms:
            found[naming.TERMINATIONS + name] = functools.partial(manager.get_term, name)
    return found


def component_names(
    env: Any, faults: Faults, targets_of: Callable[[Any], Sequence[str]]
) -> dict[str, list[str]]:
    """Names the numbers of the observations, and of the action, whose order is not the actuators'.

    `targets_of` returns the names of what a term of the action drives.
    """
    found: dict[str, list[str]] = {}
    with faults.contained("name the parts of the observations"):
        manager = env.observation_manager
        for group, terms in manager.active_terms.items():
            shapes = manager.group_obs_term_dim[group]
            if all(len(shape) == 1 for shape in shapes):
                parts = (numbered(term, int(n)) for term, (n,) in zip(terms, shapes, strict=True))
                found[f"obs/{group}"] = list(itertools.chain(*parts))
    names: list[str] = []
    with faults.contained("name the parts of the action"):
        manager = env.action_manager
        for term, size in zip(manager.active_terms, manager.action_term_dim, strict=True):
            targets = targets_of(manager.get_term(term))
            names += targets if len(targets) == size else numbered(term, size)
    return found | {"action": names}


def numbered(name: str, size: int) -> list[str]:
    return [name] if size == 1 else [f"{name}.{index}" for index in range(size)]


class Observations:
    """Reads the observations that a step has returned.

    Attributes:
        newest: The groups of observations. Until the first step, they are zeros.
    """

    def __init__(self, spaces: Mapping[str, Any], device: str, keeps: Keeps) -> None:
        self._device, self._keeps = device, keeps
        self._keys: dict[str, tuple[str, ...]] = {}
        # Computing them here would draw their noise, and so change the training.
        self.newest = {group: self._zeros(space, group) for group, space in spaces.items()}

    def readers(self) -> dict[str, Reader]:
        return {name: functools.partial(self._read, keys) for name, keys in self._keys.items()}

    def _zeros(self, space: Any, *keys: str) -> Any:
        if isinstance(parts := getattr(space, "spaces", None), Mapping):
            return {key: self._zeros(each, *keys, key) for key, each in parts.items()}
        name = naming.OFFERED + "/".join(["obs", *keys])
        # A tuple of spaces has no shape.
        if not space.shape or not self._keeps(name, torch.empty(space.shape, device="meta")):
            return None
        self._keys[name] = keys
        return torch.zeros(space.shape, device=self._device)

    def _read(self, keys: tuple[str, ...]) -> "torch.Tensor":
        return functools.reduce(operator.getitem, keys, self.newest)


def _metric(term: Any, name: str) -> "torch.Tensor":
    value = term.metrics[name]
    # One that begins as whole numbers may be replaced by fractions.
    return value if value.is_floating_point() else value.float()

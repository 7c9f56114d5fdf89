"""Turns a trainer's config, whatever objects it is made of, into settings with dotted keys.

Two configs that differ give different settings. Two that are equal give equal ones in any process.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import itertools
import json
import numbers
import operator
import os
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.history.schema.arrays import to_numpy
from batchstudio.history.schema.json_text import Json
from batchstudio.probe import redaction

_MAX_SETTINGS, _MAX_DEPTH = 20_000, 16
# An array, a list or text that is longer than this is kept as a digest.
_MAX_ITEMS, _MAX_LETTERS = 256, 2000


def flattened(config: object) -> dict[str, Json]:
    """Returns a config's settings. It waits for any array that is on a device.

    If `config` is one value, such as a path, its key is "".
    """
    return _Flattener(config, "", reads_devices=True).settings


class ConfigWatcher:
    """Finds the settings that have changed in a config, cheaply enough to be asked at every step.

    It never reads a device, so it does not follow the arrays of PyTorch or JAX.
    """

    def __init__(self, parts: Mapping[str, object]) -> None:
        """Takes parts of a config by their dotted keys. Only a part that changes is read again."""
        self._parts = parts
        self._read = {key: _Flattener(part, key).contents for key, part in parts.items()}
        self._whole = self._joined()

    def changed(self) -> dict[str, Json]:
        """Returns the settings of the parts that were written to since the last call."""
        if not self._whole.is_stale():
            return {}
        found = {}
        for key, contents in self._read.items():
            if contents.is_stale():
                again = _Flattener(self._parts[key], key)
                self._read[key] = again.contents
                found |= again.settings
        self._whole = self._joined()
        return found

    def _joined(self) -> "_Contents":
        return _Contents([view for each in self._read.values() for view in each.views])


class _Contents:
    """What some containers had at one moment. Each view shows what one has at present."""

    def __init__(self, views: Sequence[Collection[object]]) -> None:
        self.views = views
        self._seen = self._items()

    def is_stale(self) -> bool:
        # Identities are compared, because `==` on a tensor would wait for the device.
        now = self._items()
        return len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen))

    def _items(self) -> list[object]:
        return list(itertools.chain.from_iterable(self.views))


class _Flattener:
    """One reading of a config."""

    def __init__(self, config: object, key: str, reads_devices: bool = False) -> None:
        self.settings: dict[str, Json] = {}
        self._reads_devices = reads_devices
        self._views: list[Collection[object]] = []
        self._add(key, config, ())
        self.contents = _Contents(self._views)

    def _add(self, key: str, value: object, parents: tuple[int, ...]) -> None:
        if len(self.settings) > _MAX_SETTINGS:
            raise errors.Error(
                f"The config has over {_MAX_SETTINGS:,} settings. Give a part of it."
            )
        if id(value) in parents or len(parents) > _MAX_DEPTH:
            self.settings[key] = _name_of(value)
        elif members := self._members(value):
            for name, member in members.items():
                text = name if type(name) is str else _plain(name)
                self._add(f"{key}.{text}" if key else str(text), member, (*parents, id(value)))
            # Which subclass a config has, such as that of an action, is a setting too.
            if key and dataclasses.is_dataclass(value) and type(value).__base__ is not object:
                self.settings[f"{key}.class"] = _name_of(value)
        elif self._reads_devices or not _may_be_on_a_device(value):
            plain = _plain(value)
            # A number under such a name is a count or a seed, unless it is a password.
            is_word = '"' in json.dumps(plain) or (type(plain) is int and "passw" in key.lower())
            self.settings[key] = redaction.HIDDEN if is_word and redaction.is_secret(key) else plain

    def _members(self, value: Any) -> Mapping[Any, object]:
        """Returns what a container has, by name. A value that is one setting has nothing."""
        if _is_one_value(value):
            return {}
        if _has_items(value):
            if isinstance(value, dict):
                self._views.append(value.values())
            with contextlib.suppress(Exception):
                return dict(value.items())
            return {}
        if isinstance(value, functools.partial):
            return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
        if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
            return dict(zip(fields, value, strict=True))
        if isinstance(value, Sequence):
            if isinstance(value, list):
                self._views.append(value)
            is_one_list = len(value) > _MAX_ITEMS or all(map(_is_list_of_values, value))
            return {} if is_one_list else dict(enumerate(value))
        # An env or a network has state and no settings, so it goes by its class.
        if not dataclasses.is_dataclass(value) and (callable(value) or hasattr(value, "step")):
            return {}
        self._views.append(getattr(value, "__dict__", {}).values())
        return dict(_attributes(value))


def _attributes(value: Any) -> Iterator[tuple[str, object]]:
    """Yields an object's public data. Some configs keep theirs in the attributes of a class."""
    if dataclasses.is_dataclass(value):
        found = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    elif hasattr(value, "__dict__"):
        of_classes = (each for base in type(value).__mro__[::-1] for each in vars(base).items())
        found = {name: v for name, v in of_classes if not hasattr(v, "__get__")} | vars(value)
    else:
        found = {}
    return ((name, member) for name, member in found.items() if not name.startswith("_"))


def _is_one_value(value: object) -> bool:
    kinds = str | bytes | numbers.Number | enum.Enum | os.PathLike | range | Set | type | None
    if isinstance(value, kinds) or inspect.isroutine(value) or inspect.ismodule(value):
        return True
    return isinstance(value, np.generic) or _is_array(value)


def _is_list_of_values(value: object, depth: int = 0) -> bool:
    if type(value) in (list, tuple) and depth < _MAX_DEPTH:
        items: Any = value
        return all(_is_list_of_values(each, depth + 1) for each in items)
    return _is_one_value(value) and not _may_be_on_a_device(value)


def _has_items(value: object) -> bool:
    # A ConfigDict is no Mapping.
    return isinstance(value, Mapping) or inspect.ismethod(getattr(value, "items", None))


def _is_array(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "__dlpack__")


def _may_be_on_a_device(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_array, value)) and not all(map(_is_list_of_values, value))
    return _is_array(value) and not isinstance(value, np.ndarray)


def _plain(value: Any) -> Json:
    """Returns one setting as JSON. What cannot be read goes by its class."""
    try:
        if isinstance(value, enum.Enum):
            return value.name
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str | os.PathLike):
            text = redaction.of_text(os.fsdecode(value))
            return text if len(text) <= _MAX_LETTERS else _digest("text", text.encode())
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, bytes):
            return _digest("bytes", value)
        if _is_array(value) or isinstance(value, np.generic):
            array = to_numpy(value)
            if array.size > _MAX_ITEMS and not array.dtype.hasobject:
                return _digest(f"{array.dtype}{list(array.shape)}", array.tobytes())
            return _plain(array.tolist())
        if isinstance(value, Sequence | Set) and not isinstance(value, range):
            return _plain_list(value)
        if _has_items(value) and not value:
            return {}
        # Only the text of a value that has no attributes, such as a slice, says what it is.
        has_text = not (callable(value) or hasattr(value, "__dict__") or " at 0x" in repr(value))
        return _plain(repr(value)) if has_text else _name_of(value)
    except Exception:
        return _name_of(value)


def _plain_list(values: Collection[object]) -> Json:
    items = [_plain(each) if _is_list_of_values(each) else flattened(each) for each in values]
    if isinstance(values, Set):
        items.sort(key=json.dumps)
    text = json.dumps(items)
    is_short = len(items) <= _MAX_ITEMS and len(text) <= 4 * _MAX_LETTERS
    return items if is_short else _digest(f"list[{len(items)}]", text.encode())


def _digest(kind: str, data: bytes) -> str:
    return f"<{kind} {hashlib.sha256(data).hexdigest()[:16]}>"


def _name_of(value: Any) -> str:
    """Returns the qualified name of a function or a class, or else that of the value's class."""
    with contextlib.suppress(Exception):
        named = value if isinstance(value, type) else inspect.unwrap(value)
        named = named.func if isinstance(named, functools.partial) else named
        return f"{named.__module__}.{named.__qualname__}"
    return f"{type(value).__module__}.{type(value).__qualname__}"

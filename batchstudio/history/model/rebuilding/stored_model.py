"""A stored model while it is being rebuilt: its fields, its names, and what has been lost."""

from collections.abc import Iterable

import numpy as np

from batchstudio.history.model import model_arrays
from batchstudio.history.schema.labels import read_name, read_names

KINDS = {
    "body": "body",
    "jnt": "joint",
    "geom": "geom",
    "site": "site",
    "cam": "camera",
    "light": "light",
    "flex": "flex",
    "mesh": "mesh",
    "skin": "skin",
    "hfield": "height field",
    "tex": "texture",
    "mat": "material",
    "pair": "pair",
    "exclude": "exclude",
    "eq": "equality",
    "tendon": "tendon",
    "actuator": "actuator",
    "sensor": "sensor",
    "numeric": "numeric",
    "text": "text",
    "tuple": "tuple",
    "key": "keyframe",
}
"""Each kind of object, by the prefix of its fields in `MjModel`, with our word for it."""

_MAX_NAMES_IN_PHRASE = 4


class StoredModel:
    """The fields of a stored model, which the steps of rebuilding read and adapt in place.

    Attributes:
        version: The version of MuJoCo that wrote the model.
        fields: The arrays by their dotted names. `stored[name]` is short for `fields[name]`.
        enums: The numbers of the enums' members in that version.
        name: The model's own name.
        names: The names of the objects of each kind. An object with no name has "".
        lost: A phrase for each thing that cannot be carried.
    """

    def __init__(self, arrays: model_arrays.ModelArrays) -> None:
        self.version = model_arrays.parse_version(arrays.version)
        self.fields = arrays.fields
        self.enums = arrays.enums
        names = self["names"].tobytes()
        self.name = read_name(names, 0)
        self.names = {kind: read_names(names, self[f"name_{kind}adr"]) for kind in KINDS}
        self.lost: list[str] = []

    def __getitem__(self, field: str) -> np.ndarray:
        if field not in self.fields:
            raise model_arrays.damaged(f"it has no {field}")
        return self.fields[field]

    def __contains__(self, field: str) -> bool:
        return field in self.fields

    def ids(self, kind: str) -> range:
        """Returns the ids of all objects of a kind."""
        return range(len(self.names[kind]))

    def spec_name(self, kind: str, index: int | np.integer) -> str:
        """Returns an object's name in the spec.

        The parts of a spec refer to each other by name, so an object with no name is given one.
        It is taken away again after compiling.
        """
        if not 0 <= index < len(self.names[kind]):
            raise model_arrays.damaged(f"it refers to {KINDS[kind]} {index}, which it lacks")
        return self.names[kind][index] or f"unnamed:{kind}:{index}"

    def rows(self, field: str, start: int | np.integer, count: int | np.integer) -> np.ndarray:
        """Returns a view of one object's rows of a field that all objects of its kind share."""
        values = self[field]
        if count and not 0 <= int(start) <= int(start) + int(count) <= len(values):
            raise model_arrays.damaged(f"its {field} is too short")
        return values[int(start) : int(start) + int(count)]

    def copy_to(self, element: object, index: int, /, **fields: str) -> None:
        """Sets attributes of a spec's element from one row of the fields that are named.

        An attribute or field that one of the two versions lacks is skipped.
        """
        for attribute, field in fields.items():
            if field in self and hasattr(element, attribute):
                setattr(element, attribute, self[field][index].tolist())

    def lose(self, part: str, kind: str, ids: Iterable[int | np.integer]) -> None:
        """Notes that a part of some objects is lost, or the objects themselves if `part` is "".

        The phrase reads like "the plugin of actuator grip". An object with no name goes by its id.
        """
        labels = [self.names[kind][index] or str(index) for index in ids]
        start = f"the {part} of" if part else "the"
        if len(labels) > _MAX_NAMES_IN_PHRASE:
            self.lost.append(f"{start} {KINDS[kind]} {labels[0]} and {len(labels) - 1} more")
        else:
            self.lost += [f"{start} {KINDS[kind]} {label}" for label in labels]

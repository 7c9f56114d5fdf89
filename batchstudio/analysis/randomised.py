"""What a randomiser has really given the envs: the numbers in which their models differ."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis.wording import listed
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import NEWTON, NOMINAL_FIELDS, Models, nominal_field
from batchstudio.history.schema import labels

DERIVED_FIELDS = frozenset(
    {*NOMINAL_FIELDS, "body_subtreemass", "dof_M0", "geom_rbound", "geom_aabb"}
    | {"tendon_length0", "actuator_length0", "cam_pos0", "cam_poscom0", "cam_mat0"}
    | {"light_pos0", "light_poscom0", "light_dir0"}
)
"""MuJoCo computes these from other fields, so they differ only because those do."""

# Single precision rounds to 6e-8 of a value, and a few operations add up.
ROUNDING = 1e-6


class Parameter(NamedTuple):
    """One number that may differ between envs.

    Attributes:
        name: It in words, such as `friction of foot_fl`.
        field: The `MjModel` field or the channel that it is in.
        where: Its index in that.
        values: Each env's value, or NaN where that is not known.
    """

    name: str
    field: str
    where: tuple[int, ...]
    values: np.ndarray


class Range(NamedTuple):
    """The values that one quantity has in some objects of the model.

    Attributes:
        what: The quantity, such as `mass`.
        field: The `MjModel` field that it is in.
        of: The objects' names. An option has none.
        low: The least value.
        high: The greatest.
        relative: `value`, or where the objects' nominal values differ, `factor` or `offset`.
        is_redrawn: Whether an env has had several values, and not one for good.
    """

    what: str
    field: str
    of: list[str]
    low: float
    high: float
    relative: str
    is_redrawn: bool

    def __str__(self) -> str:
        form = {"value": "{:.3g} to {:.3g}", "factor": "{:.3g} to {:.3g} times nominal"}
        words = form.get(self.relative, "nominal {:+.3g} to {:+.3g}").format(self.low, self.high)
        return f"{_name(self.what, self.of)}: {words}{', drawn again' * self.is_redrawn}"


def parameters(models: Models, fields: Fields) -> list[Parameter]:
    """Returns the numbers that differ by more than rounding along the first axis of some fields."""
    return [
        Parameter(labels.parameter(models.nominal, field, where), field, where, values[:, *where])
        for field, values in fields.items()
        if field not in DERIVED_FIELDS
        for where in map(tuple, np.argwhere(varies(values)).tolist())
        if not _is_newtons_doing(models.nominal, field, where)
    ]


def _is_newtons_doing(model: mujoco.MjModel, field: str, where: tuple[int, ...]) -> bool:
    """Returns whether Newton gives each env its own value of a number, though nobody draws it.

    It puts the env's origin into the places of free and static bodies, and computes the `solref` of
    a joint's limit from the inertia.
    """
    if not model.names.startswith(NEWTON.encode() + b"\0"):
        return False
    if field in ("qpos0", "qpos_spring"):
        free = model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
        return where[0] in (*free, *(free + 1))
    if field in ("geom_pos", "site_pos"):
        bodies = model.geom_bodyid if field == "geom_pos" else model.site_bodyid
        return not bodies[where[0]] and where[1] < 2
    return field == "jnt_solref"


def varies(values: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """Returns where the first axis has values that differ. `floor` is their least usual size."""
    if not len(values):
        return np.zeros(values.shape[1:], bool)
    high, low = (f.reduce(values, axis=0).astype(float) for f in (np.fmax, np.fmin))
    with np.errstate(invalid="ignore"):
        return high - low > ROUNDING * np.maximum(np.maximum(high, -low), floor)


def every_draw(models: Models, envs: np.ndarray) -> Iterator[list[Parameter]]:
    """Yields each field's parameters, with every value that some envs have had."""
    first = models.fields_of(envs, -1)
    for field, values in first.items():
        if (changes := models.changes.get(field)) is not None:
            own = changes.where(np.isin(changes.envs, envs))
            # A field that is first drawn at a reset was only nominal before.
            values = values[: len(values) * (field in models.given_fields)]
            values = np.concatenate([values, own.whole(nominal_field(models.nominal, field))])
        if len(values) and (found := parameters(models, {field: values})):
            yield found


def ranges(models: Models, envs: np.ndarray) -> list[Range]:
    """Returns what is randomised among some envs. Objects that are drawn alike share a range."""
    found = []
    for of_field in every_draw(models, envs):
        by_quantity: dict[str, list[Parameter]] = {}
        for each in of_field:
            by_quantity.setdefault(each.name.partition(" of ")[0], []).append(each)
        for what, group in by_quantity.items():
            found += _ranges(models, what, group)
    return found


def name_of(group: Iterable[Parameter]) -> str:
    """Returns one name for a quantity in several objects, such as `friction of FL and FR`."""
    parts = [each.name.partition(" of ") for each in group]
    owners = dict.fromkeys(owner for what, _, owner in parts if what == parts[0][0] and owner)
    return _name(parts[0][0], list(owners))


def _name(what: str, owners: list[str]) -> str:
    return f"{what} of {listed(owners, shown=2)}" if owners else what


def _ranges(models: Models, what: str, group: list[Parameter]) -> Iterator[Range]:
    """Yields one range for all objects that are drawn alike, and another for each other way."""
    field = group[0].field
    nominal = np.array([nominal_field(models.nominal, field)[each.where] for each in group])
    values = np.array([each.values for each in group], float)
    with np.errstate(all="ignore"):
        views = {"value": values, "factor": values / nominal[:, None]}
    views["offset"] = values - nominal[:, None]
    left = np.ones(len(group), bool)
    while left.any():
        alike = {name: left & _is_alike(each, int(left.argmax())) for name, each in views.items()}
        relative = max(alike, key=lambda name: alike[name].sum())
        own = alike[relative] | (np.arange(len(group)) == left.argmax())
        names = (group[index].name.partition(" of ")[2] for index in np.flatnonzero(own))
        owners = list(filter(None, names))
        low, high = float(views[relative][own].min()), float(views[relative][own].max())
        yield Range(what, field, owners, low, high, relative, field in models.changes)
        left &= ~own


def _is_alike(values: np.ndarray, first: int) -> np.ndarray:
    """Returns which rows have nearly the same least and greatest value as one of them."""
    with np.errstate(invalid="ignore"):
        ends = np.stack([values.min(axis=1), values.max(axis=1)])
        return (np.abs(ends - ends[:, [first]]) <= np.ptp(ends[:, first]) / 2).all(axis=0)

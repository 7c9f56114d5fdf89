"""Makes an `MjModel` of what a `SolverMuJoCo` simulates, and converts each world's own values.

The solver's `mj_model` is only the template from which it made `mjw_model`. It has neither the
timestep nor later changes, its names are world 0's paths, and it has only the shapes that collide.
"""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import mujoco
import numpy as np
import warp as wp

from batchstudio import errors
from batchstudio.history.model import model_arrays, rebuilder
from batchstudio.history.model.model_arrays import Fields, get_field, set_field
from batchstudio.history.model.models import NEWTON, nominal_field
from batchstudio.history.schema import labels
from batchstudio.trainers.newton import names
from batchstudio.trainers.newton.shapes import Shapes, add_surroundings, use_surroundings

if TYPE_CHECKING:
    from newton import ModelBuilder  # pyright: ignore[reportAttributeAccessIssue]
    from newton.solvers import SolverMuJoCo  # pyright: ignore[reportMissingImports]

_KINDS = ("qpos", "body_", "jnt_", "dof_", "geom_", "site_", "eq_", "actuator_", "pair_", "tendon_")
_OPTIONS = ("opt.gravity", "opt.wind", "opt.density", "opt.viscosity", "stat.meaninertia")
# A terrain's surface has its own values of these, and takes the others from its mesh.
_OWN_TO_A_SURFACE = (
    "geom_pos",
    "geom_quat",
    "geom_size",
    "geom_aabb",
    "geom_rbound",
    "geom_dataid",
)


class SolverModel:
    """The model of a solver's worlds. Making it waits for the device, and changes nothing there.

    Attributes:
        model: World 0's model, with the solver's layout of the state. Only geoms have other ids.
        lost: A phrase for each part that the model lacks, such as a cloth's elasticity.
    """

    def __init__(
        self, solver: "SolverMuJoCo", timestep: float, dressed: "ModelBuilder | None" = None
    ) -> None:
        """`timestep` is the seconds of one call of the solver's `step`. `dressed` is `Shapes`'."""
        check_backend(solver)
        self._template: mujoco.MjModel = solver.mj_model
        self._mjw_model = solver.mjw_model
        self._has_newtons_contacts = not solver.mjw_model.opt.run_collision_detection
        short, shapes = names.short_names(solver), Shapes(solver, dressed)
        edits = shapes.edits() | {"opt.timestep": np.array(timestep)}
        self._names = [name for name in _batched_fields(solver) if name not in edits]
        values = self._of_world_0()
        added = _names_of_added(short, shapes)

        def extend(spec: mujoco.MjSpec) -> None:
            spec.modelname = NEWTON
            add_surroundings(spec)
            for name, each in zip(added, shapes.added, strict=True):
                shapes.add(spec, short["body"][each.body], name, each)
            # Another world may collide with a mesh that world 0 does not use.
            for mesh in spec.meshes[: self._template.nmesh * ("geom_dataid" in self._names)]:
                mesh.needhull = True

        values.pop("geom_dataid", None)
        fields = model_arrays.needed_fields(self._template) | values | edits
        fields |= names.as_fields(self._template, short)
        # Newton may move any body's centre of mass, which a simple body does not allow.
        fields["body_simple"] = np.zeros_like(fields["body_simple"])
        arrays = model_arrays.ModelArrays(
            mujoco.__version__, fields, model_arrays.installed_enums(), {}
        )
        self.model, self.lost = rebuilder.rebuild(arrays, extend)
        ids = {name: geom for geom, name in enumerate(labels.given_names(self.model, "geom"))}
        self._geoms = np.array([ids[name] for name in short["geom"]], int)
        self._surfaces = {
            ids[name]: each.stands_for
            for name, each in zip(added, shapes.added, strict=True)
            if each.stands_for >= 0
        }
        use_surroundings(self.model)
        self._finish()

    def arrays(self) -> dict[str, wp.array]:
        """Returns the arrays of `mjw_model` that have a row for each world, by `MjModel`'s names.

        Newton writes into them, and never replaces them.
        """
        return {name: get_field(self._mjw_model, name) for name in self._names}

    def fields(self, values: Mapping[str, np.ndarray]) -> Fields:
        """Returns `[envs, ...]` fields of `model`, given those envs' rows of some of `arrays`."""
        found = {}
        for name, rows in values.items():
            own = found[name] = self._as_in_template(name, rows)
            if name.startswith("geom_"):
                nominal = nominal_field(self.model, name).astype(own.dtype)
                whole = found[name] = np.repeat(nominal[None], len(own), axis=0)
                for surface, mesh in self._surfaces.items():
                    if name == "geom_pos":
                        whole[:, surface] += own[:, mesh] - nominal[self._geoms[mesh]]
                    elif name not in _OWN_TO_A_SURFACE:
                        whole[:, surface] = own[:, mesh]
                whole[:, self._geoms] = own
        return found

    def _as_in_template(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Returns a copy of some worlds' rows, with the shape and meaning that they have in C."""
        nominal, types = nominal_field(self._template, name), self._template.geom_type
        rows = np.array(rows).reshape(len(rows), *nominal.shape)
        is_height_field = types == mujoco.mjtGeom.mjGEOM_HFIELD
        if name == "geom_size":
            # Newton may write the scale of these as their size.
            is_kept = is_height_field | (types == mujoco.mjtGeom.mjGEOM_MESH)
            rows[:, is_kept] = nominal[is_kept]
        elif name == "geom_pos" and self._has_newtons_contacts:
            # Newton 1.6 drops a height field's lowest level here, but collides with it.
            rows[:, is_height_field, 2] = nominal[is_height_field, 2]
        return rows

    def _of_world_0(self) -> Fields:
        found = {
            name: self._as_in_template(name, array[:1].numpy())[0].astype(float)
            for name, array in self.arrays().items()
        }
        options = self._mjw_model.opt
        for name in (each.name for each in dataclasses.fields(options)):
            if hasattr(self._template.opt, name):
                value = getattr(options, name)
                is_array = isinstance(value, wp.array)
                found[f"opt.{name}"] = np.array(value.numpy()[0] if is_array else value)
        found["opt.impratio"] = np.array(float(options.impratio_invsqrt.numpy()[0]) ** -2)
        return found

    def _finish(self) -> None:
        """Computes the constants that only C MuJoCo has, and gives surfaces their materials."""
        model = self.model
        for kind in ("body", "geom", "site"):
            getattr(model, f"{kind}_sameframe")[:] = 0
        kept = {name: nominal_field(model, name).copy() for name in self._names}
        mujoco.mj_setConst(model, mujoco.MjData(model))
        for name, value in kept.items():
            set_field(model, name, value)
            if name.startswith("geom_") and name not in _OWN_TO_A_SURFACE:
                for surface, mesh in self._surfaces.items():
                    getattr(model, name)[surface] = value[self._geoms[mesh]]


def check_backend(solver: "SolverMuJoCo") -> None:
    """Raises `Error` unless the solver steps MuJoCo Warp."""
    if solver.use_mujoco_cpu:
        raise errors.Error(
            "A SolverMuJoCo with use_mujoco_cpu=True cannot be recorded. Leave that option out: "
            "MuJoCo Warp runs on a CPU too."
        )


def _batched_fields(solver: "SolverMuJoCo") -> list[str]:
    """Returns the names of the fields that have a row for each world, and a place in C MuJoCo."""
    worlds, found = solver.mjw_data.nworld, []
    own = [each.name for each in dataclasses.fields(solver.mjw_model)]
    for name in [*(name for name in own if name.startswith(_KINDS)), *_OPTIONS]:
        array, nominal = get_field(solver.mjw_model, name), nominal_field(solver.mj_model, name)
        if not isinstance(array, wp.array) or not array.size:
            continue
        is_batched = name in _OPTIONS or array.shape[1:2] == nominal.shape[:1]
        is_number = nominal.dtype.kind == "f" or (name == "geom_dataid" and worlds > 1)
        if is_batched and is_number and len(array) == worlds:
            found += [name] * (array[:1].numpy().size == nominal.size)
    return found


def _names_of_added(short: names.Names, shapes: Shapes) -> list[str]:
    wanted = [
        f"{short['body'][each.body]}_visual"
        if each.stands_for < 0
        else f"{short['geom'][each.stands_for]}_surface"
        for each in shapes.added
    ]
    return names.numbered(short["geom"] + wanted)[len(short["geom"]) :]

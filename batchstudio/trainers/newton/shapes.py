"""Adds the shapes that a solver's own model lacks: visuals, surroundings and terrains' surfaces."""

# Where Newton is not installed, pyright takes this folder for it.
# pyright: reportAttributeAccessIssue=false

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import mujoco
import newton  # pyright: ignore[reportMissingImports]
import numpy as np
import warp as wp

if TYPE_CHECKING:
    from newton.solvers import SolverMuJoCo  # pyright: ignore[reportMissingImports]

_VISUAL_GROUP, _COLLISION_GROUP = 2, 3
_PRIMITIVES = ("SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER", "BOX")
_MESHES = ("MESH", "CONVEX_MESH", "CONE")
# A terrain is sampled at most this finely, in metres, and at about so many points at most.
_FINEST, _MAX_POINTS = 0.025, 4e6
_TERRAIN_BASE = 0.1
_FLOOR = "floor"


class Added(NamedTuple):
    """A geom to add.

    Attributes:
        body: The id of its body.
        shape: The index of its shape in Newton's model.
        stands_for: For a terrain's surface, the id of the mesh geom whose contacts it makes.
    """

    body: int
    shape: int
    stands_for: int = -1


class Shapes:
    """World 0's shapes in Newton's model.

    Attributes:
        added: The geoms to add to the solver's model.
    """

    def __init__(self, solver: "SolverMuJoCo", dressed: "newton.ModelBuilder | None") -> None:
        """`dressed` has the same bodies with their visuals, if the solver's model lacks those."""
        model = solver.model
        self._mj_model: mujoco.MjModel = solver.mj_model
        self._sources = list(model.shape_source)
        self._types, self._flags = model.shape_type.numpy(), model.shape_flags.numpy().copy()
        self._scales, self._poses = model.shape_scale.numpy(), model.shape_transform.numpy()
        self._colours, self._opacities = model.shape_color.numpy(), model.shape_opacity.numpy()
        self._of_geom = solver.mjc_geom_to_newton_shape.numpy()[0]
        self._meshes: dict[tuple[object, ...], str] = {}
        self.added = list(self._visuals(solver))
        if dressed is not None:
            self.added += self._borrowed_visuals(solver, dressed)
        if not solver.mjw_model.opt.run_collision_detection:
            self.added += self._terrains()

    def edits(self) -> dict[str, np.ndarray]:
        """Returns new values for some fields of the solver's own geoms."""
        model, shapes = self._mj_model, self._of_geom
        is_seen = self._has(shapes, newton.ShapeFlags.VISIBLE)
        is_seen |= model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
        dressed = [each.body for each in self.added if each.stands_for < 0]
        dressed += model.geom_bodyid[is_seen & (model.geom_bodyid > 0)].tolist()
        is_hidden = ~is_seen & np.isin(model.geom_bodyid, dressed)
        is_replaced = np.isin(np.arange(model.ngeom), [each.stands_for for each in self.added])
        # Contacts in the gap carry no force, and would take the 50 places that C MuJoCo has for
        # those of one geom with a height field.
        gaps = {"geom_gap": np.zeros(model.ngeom)} if model.nhfield or is_replaced.any() else {}
        return gaps | {
            "geom_group": np.where(is_hidden, _COLLISION_GROUP, 0),
            "geom_rgba": np.reshape([self._rgba(shape) for shape in shapes], (-1, 4)),
            "geom_contype": np.where(is_replaced, 0, model.geom_contype),
            "geom_conaffinity": np.where(is_replaced, 0, model.geom_conaffinity),
        }

    def add(self, spec: mujoco.MjSpec, body: str, name: str, added: Added) -> None:
        """Adds one of `added` to a body of the spec."""
        shape, kind = added.shape, self._kind(added.shape)
        geom = spec.body(body).add_geom(name=name, rgba=self._rgba(shape), mass=0)
        if added.stands_for >= 0:
            self._make_surface(spec, geom, added)
            return
        geom.contype, geom.conaffinity, geom.group = 0, 0, _VISUAL_GROUP
        geom.pos, geom.quat = self._poses[shape, :3], np.roll(self._poses[shape, 3:], 1)
        if kind in _PRIMITIVES:
            geom.type, geom.size = getattr(mujoco.mjtGeom, f"mjGEOM_{kind}"), self._scales[shape]
            return
        key = id(self._sources[shape]), *self._scales[shape]
        if key not in self._meshes:
            vertices, faces = self._triangles(shape)
            mesh = spec.add_mesh(name=self._meshes.setdefault(key, f"{name}:mesh"))
            mesh.uservert, mesh.userface = vertices.ravel().tolist(), faces.ravel().tolist()
            # This is the one method that accepts a flat or an open mesh.
            mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
        geom.type, geom.meshname = mujoco.mjtGeom.mjGEOM_MESH, self._meshes[key]

    def _visuals(self, solver: "SolverMuJoCo") -> Iterator[Added]:
        model, mj_model = solver.model, self._mj_model
        worlds, own, varied = model.shape_world.numpy(), set(self._of_geom), _varied_bodies(solver)
        has_plane = (mj_model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE).any()
        for body, newton_body in enumerate(solver.mjc_body_to_newton.numpy()[0].tolist()):
            shapes = np.array(model.body_shapes.get(newton_body, ()), int)
            is_wanted = self._has(shapes, newton.ShapeFlags.VISIBLE) & (body not in varied)
            is_wanted &= ~self._has(shapes, newton.ShapeFlags.SITE)
            if not body:
                # Where each world's scenery has a place of its own, only its colliders show it.
                poses = self._poses[shapes[worlds[shapes] >= 0]]
                first = self._poses[shapes[worlds[shapes] == 0]]
                is_alike = np.array_equal(poses, np.tile(first, (model.world_count, 1)))
                is_wanted &= worlds[shapes] <= (0 if is_alike else -1)
            for shape in shapes[is_wanted].tolist():
                if shape not in own and self._can_draw(shape, may_be_flat=body or not has_plane):
                    yield Added(body, shape)

    def _borrowed_visuals(
        self, solver: "SolverMuJoCo", dressed: "newton.ModelBuilder"
    ) -> list[Added]:
        """Takes on another model's shapes. Those that it shows replace their bodies' colliders."""
        first, found = len(self._types), []
        self._sources += dressed.shape_source
        for own, name in (
            *(("_types", "type"), ("_flags", "flags"), ("_scales", "scale")),
            *(("_poses", "transform"), ("_colours", "color"), ("_opacities", "opacity")),
        ):
            old = getattr(self, own)
            new = np.array(getattr(dressed, f"shape_{name}"), old.dtype).reshape(-1, *old.shape[1:])
            setattr(self, own, np.concatenate([old, new]))
        ids = {label: body for body, label in enumerate(dressed.body_label)}
        left_alone = {0, *(each.body for each in self.added), *_varied_bodies(solver)}
        for body, newton_body in enumerate(solver.mjc_body_to_newton.numpy()[0].tolist()):
            other = None if body in left_alone else ids.get(solver.model.body_label[newton_body])
            shapes = first + np.array(dressed.body_shapes.get(other, ()), int)
            is_shown = self._has(shapes, newton.ShapeFlags.VISIBLE)
            is_shown &= ~self._has(shapes, newton.ShapeFlags.SITE)
            if own := [
                Added(body, s) for s in shapes[is_shown].tolist() if self._can_draw(s, True)
            ]:
                colliders = self._of_geom[self._mj_model.geom_bodyid == body]
                self._flags[colliders] &= ~int(newton.ShapeFlags.VISIBLE)
                found += own
        return found

    def _can_draw(self, shape: int, may_be_flat: object) -> bool:
        """A flat mesh on the ground plane would flicker."""
        if self._kind(shape) not in _MESHES:
            return self._kind(shape) in _PRIMITIVES and self._scales[shape, 0] > 0
        vertices, faces = self._triangles(shape)
        # MuJoCo refuses a mesh with fewer vertices, or with no area.
        if len(vertices) < 4 or not len(faces):
            return False
        return np.sort(np.ptp(vertices, axis=0))[int(bool(may_be_flat))] > 1e-5

    def _terrains(self) -> Iterator[Added]:
        """Yields the wide static meshes. Newton collides with their triangles, not their hulls."""
        for geom in np.flatnonzero(self._mj_model.geom_bodyid == 0).tolist():
            shape = self._of_geom[geom]
            if self._kind(shape) == "MESH" and self._has(shape, newton.ShapeFlags.COLLIDE_SHAPES):
                *sides, height = np.ptp(self._in_world(shape)[0], axis=0)
                if min(sides) > 2 * height:
                    yield Added(0, shape, geom)

    def _make_surface(self, spec: mujoco.MjSpec, geom: mujoco.MjsGeom, added: Added) -> None:
        """Makes the geom a height field of a terrain's upper side."""
        vertices, faces = self._in_world(added.shape)
        points = wp.array(vertices, wp.vec3, device="cpu")
        mesh = wp.Mesh(points, wp.array(faces.ravel(), wp.int32, device="cpu"))
        spacing = max(_FINEST, np.sqrt(np.ptp(vertices[:, :2], axis=0).prod() / _MAX_POINTS))
        heights, place = newton.Heightfield.create_from_mesh(mesh, spacing)
        field = spec.add_hfield(name=geom.name, nrow=heights.nrow, ncol=heights.ncol)
        field.size = heights.hx, heights.hy, max(heights.max_z - heights.min_z, 1e-6), _TERRAIN_BASE
        field.userdata = heights.data.ravel().tolist()
        geom.type, geom.hfieldname = mujoco.mjtGeom.mjGEOM_HFIELD, field.name
        geom.pos, geom.group = (place[0], place[1], heights.min_z), _COLLISION_GROUP
        for name in ("contype", "conaffinity", "condim", "priority", "margin"):
            setattr(geom, name, getattr(self._mj_model, f"geom_{name}")[added.stands_for])

    def _in_world(self, shape: int) -> tuple[np.ndarray, np.ndarray]:
        (vertices, faces), rotation = self._triangles(shape), np.empty(9)
        mujoco.mju_quat2Mat(rotation, np.roll(self._poses[shape, 3:], 1).astype(float))
        return vertices @ rotation.reshape(3, 3).T + self._poses[shape, :3], faces

    def _triangles(self, shape: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a shape's scaled vertices and its faces, each as `[n, 3]`."""
        mesh: Any = self._sources[shape]
        scale = self._scales[shape]
        if self._kind(shape) == "CONE":
            mesh = newton.Mesh.create_cone(*scale[:2], up_axis=newton.Axis.Z, compute_inertia=False)
            scale = np.ones(3)
        faces = mesh.indices.reshape(-1, 3)
        # A mirrored mesh would be inside out.
        return mesh.vertices * scale, faces[:, ::-1] if scale.prod() < 0 else faces

    def _kind(self, shape: int) -> str:
        return newton.GeoType(self._types[shape]).name

    def _has(self, shapes: np.ndarray, flag: int) -> np.ndarray:
        return self._flags[shapes] & int(flag) != 0

    def _rgba(self, shape: int) -> list[float]:
        return [*self._colours[shape], self._opacities[shape]]


def add_surroundings(spec: mujoco.MjSpec) -> None:
    """Adds a sun, a sky and a floor's pattern. Newton leaves those to its own viewers."""
    sun = spec.worldbody.add_light(dir=(0.3, 0.2, -1), diffuse=(0.5, 0.5, 0.5), castshadow=False)
    sun.type, sun.specular = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, (0, 0, 0)
    sky = spec.add_texture(name="sky", width=32, height=192, rgb1=(0.4, 0.55, 0.7))
    sky.type, sky.builtin = mujoco.mjtTexture.mjTEXTURE_SKYBOX, mujoco.mjtBuiltin.mjBUILTIN_GRADIENT
    sky.rgb2 = 0.1, 0.12, 0.15
    tiles = spec.add_texture(name=_FLOOR, width=64, height=64, rgb1=(0.3, 0.35, 0.4))
    tiles.type, tiles.builtin = mujoco.mjtTexture.mjTEXTURE_2D, mujoco.mjtBuiltin.mjBUILTIN_CHECKER
    tiles.rgb2 = 0.24, 0.28, 0.33
    material = spec.add_material(name=_FLOOR, texuniform=True, texrepeat=(2, 2))
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = _FLOOR


def use_surroundings(model: mujoco.MjModel) -> None:
    """Gives the planes that pattern, and lights what the sun does not reach."""
    is_plane = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
    model.geom_matid[is_plane] = model.material(_FLOOR).id
    # Any other colour would take the place of the material's.
    model.geom_rgba[is_plane] = 0.5, 0.5, 0.5, 1
    model.vis.headlight.ambient = 0.3, 0.3, 0.3
    model.vis.rgba.haze = 0.25, 0.33, 0.42, 1


def _varied_bodies(solver: "SolverMuJoCo") -> np.ndarray:
    """Returns the bodies whose meshes differ between the worlds. No visual fits them all."""
    meshes = solver.mjw_model.geom_dataid.numpy()
    return solver.mj_model.geom_bodyid[(meshes != meshes[:1]).any(axis=0)]

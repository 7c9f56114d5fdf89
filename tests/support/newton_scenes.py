"""Newton scenes and a user's loop over them. Only an environment with Newton can import this."""

import newton  # pyright: ignore[reportMissingImports]
import numpy as np
import warp as wp

TIMESTEP = 0.004
SHELL_COLOUR = (0.9, 0.1, 0.1)
LEGS = ("front_left", "front_right", "rear_left", "rear_right")
_PATH = "/World/envs/env_0/Robot"
_Shape = newton.ModelBuilder.ShapeConfig


def _at(x=0.0, y=0.0, z=0.0):
    return wp.transform((x, y, z), wp.quat_identity())


def _shell():
    """Returns a wedge that points forwards, and whose centre is not at its origin."""
    vertices = [(0.4, 0, 0), (-0.25, 0.2, 0), (-0.25, -0.2, 0), (-0.2, 0, 0.2)]
    return newton.Mesh(vertices, [0, 2, 1, 0, 1, 3, 1, 2, 3, 2, 0, 3], compute_inertia=False)


def robot(is_fixed=False):
    """Returns a table on four servos, whose torso has a box to collide and a mesh to be seen."""
    builder = newton.ModelBuilder()
    newton.solvers.SolverMuJoCo.register_custom_attributes(builder)
    torso = builder.add_link(xform=_at(z=0.3), label=f"{_PATH}/torso")
    builder.add_shape_box(torso, hx=0.2, hy=0.12, hz=0.03, cfg=_Shape(is_visible=False))
    seen = _Shape(density=0, has_shape_collision=False, has_particle_collision=False)
    builder.add_shape_mesh(torso, mesh=_shell(), cfg=seen, color=SHELL_COLOUR)
    if is_fixed:
        joints = [builder.add_joint_fixed(-1, torso, parent_xform=_at(z=0.5))]
    else:
        joints = [builder.add_joint_free(torso, label=f"{_PATH}/root")]
    for name, x, y in zip(LEGS, (0.2, 0.2, -0.2, -0.2), (0.17, -0.17) * 2, strict=True):
        leg = builder.add_link(label=f"{_PATH}/{name}_leg")
        builder.add_shape_capsule(leg, xform=_at(z=-0.14), radius=0.03, half_height=0.12)
        servo = {"target_ke": 60.0, "target_kd": 2.0, "armature": 0.02}
        joints.append(
            builder.add_joint_revolute(
                torso, leg, parent_xform=_at(x, y), axis=(0, 1, 0), label=f"{_PATH}/{name}", **servo
            )
        )
    builder.add_articulation(joints)
    return builder


def bowl(x, y):
    """The height of the terrains. It is hollow, and lowest below zero."""
    return 0.01 * (x * x + 2 * y * y) + 0.02 * x - 0.05


def _add_ground(builder, ground):
    x, y = np.meshgrid(np.linspace(-4, 4, 33), np.linspace(-3, 3, 25))
    if ground == "plane":
        builder.add_ground_plane()
    elif ground == "heights":
        field = newton.Heightfield(bowl(x, y), nrow=25, ncol=33, hx=4, hy=3)
        builder.add_shape_heightfield(heightfield=field)
    else:
        corner = np.arange(x.size).reshape(x.shape)[:-1, :-1].reshape(-1, 1)
        faces = (corner + np.array([0, 1, 34, 0, 34, 33])).ravel()
        mesh = newton.Mesh(np.stack([x, y, bowl(x, y)], axis=-1), faces, compute_inertia=False)
        builder.add_shape_mesh(-1, mesh=mesh, label="/World/terrain")


class Loop:
    """Steps some robots as Newton's examples do. Other options are the solver's."""

    def __init__(self, worlds=3, ground="plane", is_fixed=False, **options):
        builder = newton.ModelBuilder()
        builder.replicate(robot(is_fixed), worlds, spacing=(1.0, 1.0, 0.0))
        _add_ground(builder, ground)
        self.model = model = builder.finalize()
        self.solver = newton.solvers.SolverMuJoCo(
            model, **{"solver": "newton", "njmax": 200, "nconmax": 60} | options
        )
        self.state, self._next, self.control = model.state(), model.state(), model.control()
        newton.eval_fk(model, model.joint_q, model.joint_qd, self.state)
        self._pipeline = self._contacts = None
        if options.get("use_mujoco_contacts") is False:
            self._pipeline = newton.CollisionPipeline(model)
            self._contacts = self._pipeline.contacts()

    def step(self, substeps=1, timestep=TIMESTEP):
        for _ in range(substeps):
            if self._pipeline:
                self._pipeline.collide(self.state, self._contacts)
            self.solver.step(self.state, self._next, self.control, self._contacts, timestep)
            self.state.assign(self._next)

    def captured(self, substeps):
        with wp.ScopedCapture() as capture:
            self.step(substeps)
        return capture.graph

    def aim(self, step):
        """Gives each servo of each world a target of its own."""
        targets = self.control.joint_target_q
        targets.assign(0.15 * np.sin(0.1 * step + np.arange(len(targets), dtype=np.float32)))

    def positions(self):
        """Returns `[worlds, bodies, 3]`, from Newton's own state."""
        return self.state.body_q.numpy()[:, :3].reshape(self.model.world_count, -1, 3).copy()

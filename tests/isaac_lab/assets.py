"""Makes a folder that stands in for Isaac Lab's remote assets, so that its stock tasks run offline.

The ant, the humanoid and the cartpole are those of Newton's wheel. The quadruped and the arm are
ours, and have only the names and about the sizes that the tasks expect.

Run it in Isaac Lab's environment, and give the folder to that as `ISAACSIM_ASSET_ROOT`.
"""

import importlib.util
import pathlib
import sys

import numpy as np
import trimesh
from pxr import Gf, Sdf, Usd, UsdGeom, UsdPhysics

NEWTON = pathlib.Path(importlib.util.find_spec("newton").origin).parent / "examples" / "assets"
ORANGE, GREY = (0.9, 0.45, 0.1), (0.25, 0.25, 0.3)


def new_stage(name):
    stage = Usd.Stage.CreateInMemory()
    UsdGeom.SetStageUpAxis(stage, "Z")
    UsdGeom.SetStageMetersPerUnit(stage, 1.0)
    stage.SetDefaultPrim(UsdGeom.Xform.Define(stage, f"/{name}").GetPrim())
    return stage


class Robot:
    """Links whose frames are all parallel at rest. Each has a collider and a visual mesh."""

    def __init__(self, name):
        self.stage, self.root, self.places = new_stage(name), f"/{name}", {}

    def link(self, name, mass, size, centre=(0, 0, 0), place=(0, 0, 0), colour=GREY):
        """`size` is a box's three sides, or a ball's radius."""
        path = f"{self.root}/{name}"
        body = UsdGeom.Xform.Define(self.stage, path)
        self.places[name] = np.array(place, float)
        body.AddTranslateOp().Set(Gf.Vec3d(*self.places[name]))
        UsdPhysics.RigidBodyAPI.Apply(body.GetPrim())
        UsdPhysics.MassAPI.Apply(body.GetPrim()).CreateMassAttr(mass)
        is_ball = np.isscalar(size)
        collider = (UsdGeom.Sphere if is_ball else UsdGeom.Cube).Define(
            self.stage, f"{path}/collider"
        )
        collider.AddTranslateOp().Set(Gf.Vec3d(*centre))
        collider.AddScaleOp().Set(Gf.Vec3f(size) if is_ball else Gf.Vec3f(*size) / 2)
        collider.CreatePurposeAttr("guide")
        UsdPhysics.CollisionAPI.Apply(collider.GetPrim())
        ball = trimesh.creation.icosphere(2)
        points = ball.vertices * size if is_ball else np.cbrt(ball.vertices) * size / 1.9
        mesh = UsdGeom.Mesh.Define(self.stage, f"{path}/shell")
        mesh.CreatePointsAttr((points + centre).astype(np.float32))
        mesh.CreateFaceVertexCountsAttr([3] * len(ball.faces))
        mesh.CreateFaceVertexIndicesAttr(ball.faces.ravel().tolist())
        mesh.CreateDisplayColorAttr([colour])
        return body.GetPrim()

    def child(self, parent, name, offset, joint=None, axis="Y", limits=None, **link):
        """Adds a link on a hinge, whose `limits` are in degrees, or else welds it to its parent."""
        self.link(name, place=self.places[parent] + offset, **link)
        kind = UsdPhysics.RevoluteJoint if joint else UsdPhysics.FixedJoint
        made = kind.Define(self.stage, f"{self.root}/{parent}/{joint or name + '_weld'}")
        made.CreateBody0Rel().AddTarget(f"{self.root}/{parent}")
        made.CreateBody1Rel().AddTarget(f"{self.root}/{name}")
        made.CreateLocalPos0Attr(Gf.Vec3f(*offset))
        if joint:
            made.CreateAxisAttr(axis)
            made.CreateLowerLimitAttr(limits[0])
            made.CreateUpperLimitAttr(limits[1])
            UsdPhysics.DriveAPI.Apply(made.GetPrim(), "angular")
            made.GetPrim().AddAppliedSchema("PhysxJointAPI")
            made.GetPrim().CreateAttribute("physxJoint:armature", Sdf.ValueTypeNames.Float).Set(
                0.01
            )


def quadruped():
    robot = Robot("quadruped")
    UsdPhysics.ArticulationRootAPI.Apply(robot.link("base", 7.0, (0.38, 0.1, 0.11), colour=ORANGE))
    for leg, x, y in ("FL", 1, 1), ("FR", 1, -1), ("RL", -1, 1), ("RR", -1, -1):
        hip, thigh, calf, foot = (f"{leg}_{part}" for part in ("hip", "thigh", "calf", "foot"))
        down, knee = (0, 0, -0.1), (0, 0, -0.21)
        robot.child(
            "base",
            hip,
            (0.19 * x, 0.05 * y, 0),
            f"{hip}_joint",
            "X",
            (-60, 60),
            mass=0.7,
            size=0.045,
        )
        robot.child(hip, thigh, (0, 0.095 * y, 0), f"{thigh}_joint", "Y", (-90, 200), mass=1.1, size=(0.035, 0.03, 0.2), centre=down, colour=ORANGE)  # fmt: skip
        robot.child(thigh, calf, knee, f"{calf}_joint", "Y", (-156, -40), mass=0.16, size=(0.02, 0.02, 0.17), centre=down)  # fmt: skip
        robot.child(calf, foot, knee, mass=0.04, size=0.022)
    return robot.stage


def arm():
    robot = Robot("arm")
    robot.link("base_link", 4.0, (0.15, 0.15, 0.08), (0, 0, 0.05))
    weld = UsdPhysics.FixedJoint.Define(robot.stage, "/arm/root_joint")
    weld.CreateBody1Rel().AddTarget("/arm/base_link")
    UsdPhysics.ArticulationRootAPI.Apply(robot.stage.GetDefaultPrim())
    parent = "base_link"
    for name, joint, axis, offset, mass, size, centre in (
        ("shoulder_link", "shoulder_pan_joint", "Z", (0, 0, 0.17), 7.0, 0.075, (0, 0, 0)),
        (
            "upper_arm_link",
            "shoulder_lift_joint",
            "Y",
            (0, 0.2, 0),
            12.0,
            (0.6, 0.1, 0.1),
            (0.3, 0, 0),
        ),
        (
            "forearm_link",
            "elbow_joint",
            "Y",
            (0.61, -0.17, 0),
            4.0,
            (0.55, 0.08, 0.08),
            (0.28, 0, 0),
        ),
        ("wrist_1_link", "wrist_1_joint", "Y", (0.57, 0.11, 0), 2.0, 0.05, (0, 0, 0)),
        ("wrist_2_link", "wrist_2_joint", "Z", (0, 0, -0.12), 2.0, 0.05, (0, 0, 0)),
        ("wrist_3_link", "wrist_3_joint", "Y", (0, 0.1, 0), 0.4, 0.04, (0, 0, 0)),
    ):
        robot.child(parent, name, offset, joint, axis, (-360, 360), mass=mass, size=size, centre=centre, colour=ORANGE)  # fmt: skip
        parent = name
    robot.child(parent, "ee_link", (0, 0.06, 0), mass=0.1, size=0.02)
    return robot.stage


def ground():
    stage = new_stage("ground")
    plane = UsdGeom.Plane.Define(stage, "/ground/plane")
    plane.CreateAxisAttr("Z")
    UsdPhysics.CollisionAPI.Apply(plane.GetPrim())
    return stage


def from_newton(name, **joints):
    """Returns one of Newton's robots, with the names for its joints that Isaac Lab's task has."""
    text = (NEWTON / name).read_text()
    for old, new in joints.items():
        text = text.replace(f'Joint "{old}"', f'Joint "{new}"')
    stage = Usd.Stage.CreateInMemory()
    stage.GetRootLayer().ImportFromString(text)
    # The cartpole's file misspells the name of its default prim.
    robot = next(each for each in stage.GetPseudoRoot().GetChildren() if each.GetChildren())
    stage.SetDefaultPrim(robot)
    return stage


def main(folder):
    limbs = {"knee": "shin", "elbow": "lower_arm"}
    joints = {f"{side}_{a}": f"{side}_{b}" for side in ("left", "right") for a, b in limbs.items()}
    stages = {
        "IsaacLab/Environments/Grid/default_ground_plane_checker_v1/default_ground_plane.usda": ground(),
        "IsaacLab/Robots/Classic/Cartpole/cartpole.usd": from_newton(
            "cartpole_single_pendulum.usda"
        ),
        "Robots/IsaacSim/Ant/ant_instanceable.usd": from_newton("ant.usda"),
        "Robots/IsaacSim/Humanoid/humanoid_instanceable.usd": from_newton(
            "humanoid.usda", abdomen_x="pelvis", **joints
        ),
        "IsaacLab/Robots/Unitree/Go2/go2.usd": quadruped(),
        "IsaacLab/Robots/UniversalRobots/UR10/ur10_instanceable.usd": arm(),
        "Props/UIElements/arrow_x.usd": new_stage("marker"),
        "Props/UIElements/frame_prim.usd": new_stage("marker"),
    }
    for name, stage in stages.items():
        path = folder / "Isaac" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        stage.GetRootLayer().Export(str(path))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))

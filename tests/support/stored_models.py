"""Models that use most of MuJoCo, and what a MuJoCo computes for them. Runs on MuJoCo 3.3 and later.

As a program, `python stored_models.py FOLDER MJX_TEST_DATA` stands for a trainer with an older
MuJoCo. It packs and measures every model that it can load, into `FOLDER/packed`. It also rebuilds
and measures the files in `FOLDER/given`, into `FOLDER/rebuilt`.
"""

import copy
import io
import pathlib
import sys

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import model_arrays, model_files, rebuilder

VERSION = tuple(int(number) for number in mujoco.__version__.split(".")[:2])
SIZES = ("nq", "nv", "nu", "na", "nmocap", "neq", "nuserdata", "nsensordata")
COUNTS = {
    "BODY": "nbody", "JOINT": "njnt", "GEOM": "ngeom", "SITE": "nsite", "CAMERA": "ncam",
    "LIGHT": "nlight", "FLEX": "nflex", "MESH": "nmesh", "SKIN": "nskin", "HFIELD": "nhfield",
    "TEXTURE": "ntex", "MATERIAL": "nmat", "PAIR": "npair", "EXCLUDE": "nexclude",
    "EQUALITY": "neq", "TENDON": "ntendon", "ACTUATOR": "nu", "SENSOR": "nsensor",
    "NUMERIC": "nnumeric", "TEXT": "ntext", "TUPLE": "ntuple", "KEY": "nkey",
}  # fmt: skip

WORKSHOP = """
<mujoco model="工房 workshop">
  <size nuserdata="3" nuser_body="2" nuser_actuator="1"/>
  <option timestep="0.001" gravity="0 0.1 -9" integrator="implicitfast" cone="elliptic" impratio="3" density="1.1" viscosity="0.01" wind="1 0 0" tolerance="1e-12">
    <flag warmstart="disable" eulerdamp="disable" energy="enable"/>
  </option>
  <visual>
    <global offwidth="200" offheight="150" azimuth="100" elevation="-25"/><headlight ambient=".3 .2 .2"/><quality shadowsize="256" offsamples="0" numslices="10" numstacks="6" numquads="1"/><rgba haze=".1 .2 .3 1"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1=".2 .4 .9" rgb2="0 0 .1" width="16" height="16"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1=".9 .9 .2" rgb2=".1 .4 .1" width="32" height="16"/>
    <texture name="dice" type="cube" builtin="flat" mark="cross" rgb1="1 0 0" rgb2="0 0 1" markrgb="1 1 1" width="16" height="16"/>
    <material name="tiles" texture="tiles" texrepeat="3 2" reflectance=".1"/>
    <material name="dice" texture="dice" specular=".9" emission=".2"/>
    <hfield name="hills" nrow="7" ncol="9" size=".5 .4 .2 .05"/>
    <mesh name="egg" file="egg.obj" scale="1.2 1.2 1.2" refpos=".1 0 0" refquat="1 .3 .2 0"/>
    <mesh name="coarse" file="egg.obj" maxhullvert="12" inertia="exact"/>
    <mesh name="cube" vertex="0 0 0 .2 0 0 0 .2 0 .2 .2 0 0 0 .2 .2 0 .2 0 .2 .2 .2 .2 .2"/>
    <mesh name="sheet" inertia="shell" file="sheet.obj"/>
  </asset>
  <deformable>
    <skin name="web" material="tiles" inflate=".01" vertex="0 0 1 .3 0 1 .3 0 1.3" texcoord="0 0 1 0 1 1" face="0 1 2 0 2 1">
      <bone body="upper" bindpos="0 0 1" bindquat="1 0 0 0" vertid="0 1" vertweight="1 .5"/>
      <bone body="lower" bindpos=".3 0 1" bindquat="1 0 0 0" vertid="1 2" vertweight=".5 1"/>
    </skin>
  </deformable>
  <worldbody>
    <light pos="0 -1 3" dir="0 .3 -1" directional="true" diffuse=".4 .4 .5"/>
    <light name="spot" pos="1 1 2" mode="targetbody" target="lower" cutoff="30" castshadow="false"/>
    <camera name="plan" pos="0 0 4" fovy="3" {orthographic}/>
    <camera name="lens" pos="0 -3 1" xyaxes="1 0 0 0 .2 1" resolution="64 48" sensorsize=".02 .015" focal=".02 .02"/>
    <geom name="floor" type="plane" size="3 3 .1" material="tiles"/>
    <geom type="hfield" hfield="hills" pos="-1 .8 0" rgba=".6 .4 .2 1"/>
    <geom type="mesh" mesh="sheet" pos="1 .5 .5" euler="70 0 0" contype="0" conaffinity="0"/>
    <site name="hook" pos="0 0 1.5"/>
    <site name="eye" pos=".72 -.5 .9" zaxis="0 0 -1"/>
    <body name="target" mocap="true" pos="-.6 -.5 .9"><geom size=".04" contype="0" conaffinity="0"/></body>
    <body name="upper" pos="0 0 1" user="1 2" gravcomp=".5">
      <joint name="shoulder" axis="0 1 0" range="-80 80" ref="10" springref="20" stiffness="2" damping=".3" armature=".02" actuatorfrcrange="-3 3"/>
      <geom type="capsule" fromto="0 0 0 .3 0 0" size=".03" fluidshape="ellipsoid"/>
      <geom name="pulley" type="cylinder" size=".05 .04" pos=".3 0 0" euler="90 0 0"/>
      <site name="a" pos=".1 0 .05"/><site name="side" pos=".3 0 .1"/>
      <body name="lower" pos=".3 0 0">
        <joint name="elbow" axis="0 1 0" frictionloss=".05" damping=".1"/>
        <joint name="reach" type="slide" axis="1 0 0" stiffness="200" damping="2"/>
        <geom type="capsule" fromto="0 0 0 .3 0 0" size=".025"/>
        <site name="b" pos=".2 0 .03"/><site name="imu" type="box" size=".04 .04 .04" pos=".3 0 0" euler="10 20 30" rgba="0 1 1 1"/>
        <camera mode="trackcom" pos="0 -2 0" xyaxes="1 0 0 0 0 1"/>
        <body pos=".4 0 0"><joint name="wrist" type="ball" range="0 40" damping=".01"/><geom type="ellipsoid" size=".05 .03 .02" pos=".05 0 0"/></body>
      </body>
    </body>
    <body name="egg" pos=".7 -.5 .4" euler="20 30 40"><freejoint/><geom name="egg" type="mesh" mesh="egg" material="tiles"/></body>
    <body name="coarse" pos="-1 .8 .5"><freejoint/><geom name="coarse" type="mesh" mesh="coarse"/></body>
    <body name="cube" pos="-.5 -1 .2" euler="5 10 0"><freejoint/><geom name="cube" type="mesh" mesh="cube" rgba="1 .5 0 1"/></body>
    <body name="ball" pos="0 -.7 .109"><freejoint/><geom name="ball" size=".1" margin=".03" gap=".02" condim="6" priority="1" material="dice"/><site name="skin" size=".15" group="4"/></body>
    <body name="puck" pos=".4 -1 .049"><joint name="lift" type="slide"/><geom name="puck" size=".05"/></body>
    <body name="hung" pos="-.6 -.5 .7"><freejoint/><geom type="box" size=".05 .06 .07" material="dice"/></body>
    <body name="swing" pos="0 .6 1"><freejoint/><geom size=".05"/><site name="ring" pos="0 -.6 .5"/></body>
    <body pos="1.2 0 .3"><joint name="follower" axis="1 0 0"/><geom type="box" size=".05 .1 .02"/></body>
  </worldbody>
  <contact>
    <pair name="slippery" geom1="puck" geom2="floor" condim="4" friction=".1 .2 .01 .001 .001" solref=".01 .8" margin=".004" gap=".001"/>
    <pair geom1="egg" geom2="ball"/>
    <exclude name="apart" body1="cube" body2="egg"/><exclude body1="upper" body2="ball"/>
  </contact>
  <tendon>
    <spatial name="cord" stiffness="5" range="0 .6" width=".01" material="dice"><site site="a"/><geom geom="pulley" sidesite="side"/><site site="b"/><pulley divisor="2"/><site site="hook"/><site site="b"/></spatial>
    <spatial name="slack" group="4" stiffness="9" damping="2" springlength="0 2"><site site="hook"/><site site="imu"/></spatial>
    <fixed name="both" frictionloss=".01"><joint joint="shoulder" coef=".5"/><joint joint="elbow" coef="-2"/></fixed>
  </tendon>
  <equality>
    <weld name="hold" body1="hung" body2="target" torquescale=".5" solref=".03 1"/>
    <connect site1="ring" site2="hook"/>
    <connect body1="egg" anchor="0 0 .1" active="false"/>
    <joint joint1="follower" joint2="elbow" polycoef="0 .5 .1 0 0"/>
    <tendon tendon1="both" active="false"/>
  </equality>
  <actuator>
    <position name="servo" joint="shoulder" kp="9" dampratio=".7" ctrlrange="-.2 .2" user="7"/>
    <intvelocity joint="elbow" kp="2" actrange="-1 1"/>
    <muscle name="biceps" tendon="cord" lengthrange=".3 .9" force="4"/>
    <general name="filtered" jointinparent="wrist" gear="0 .01 .02" dyntype="filterexact" dynprm=".05" actearly="true" forcerange="-.3 .3"/>
    <general name="custom" joint="reach" dyntype="user" actdim="2" gaintype="user" biastype="user"/>
    <motor site="imu" refsite="hook" gear="1 0 0 0 0 0"/>
    <general cranksite="b" slidersite="hook" cranklength="1.5"/>
    <adhesion body="ball" ctrlrange="0 1" gain="2"/>
  </actuator>
  <sensor>
    <accelerometer name="accelerometer" site="imu"/><gyro site="imu" cutoff=".5"/><touch site="skin"/>
    <rangefinder name="range" site="eye"/><camprojection site="b" camera="lens"/>
    <jointpos joint="elbow"/><ballquat joint="wrist"/><tendonvel tendon="cord"/><actuatorfrc actuator="servo"/>
    <framepos objtype="geom" objname="egg" reftype="xbody" refname="lower"/><framelinvel objtype="body" objname="cube"/>
    <subtreeangmom body="upper"/><distance geom1="ball" geom2="puck" cutoff="5"/><clock/>
    <jointlimitpos joint="shoulder"/><tendonlimitpos tendon="cord"/>
    <user name="mine" dim="2" needstage="vel"/>
  </sensor>
  <custom>
    <numeric name="gains" size="4" data="1 2 3"/><text name="note" data="hello"/>
    <tuple name="parts"><element objtype="geom" objname="egg" prm="2"/><element objtype="body" objname="ball"/></tuple>
  </custom>
  <keyframe><key name="home" time="2" ctrl=".1 0 0 0 0 0 0 1" mpos="0 0 2"/><key/></keyframe>
</mujoco>
"""

# A flat mesh with fewer normals than vertices.
SHEET = b"v 0 0 0\nv .3 0 0\nv 0 .3 0\nv .3 .3 0\nvn 0 0 1\nf 1//1 2//1 3//1\nf 2//1 4//1 3//1\n"

CLOTH = """
<mujoco>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" rgb1="1 0 0" width="8" height="8"/><material name="tiles" texture="tiles"/>
  </asset>
  <worldbody>
    <light pos="0 0 3"/>
    <flexcomp name="cloth" type="grid" count="4 3 1" spacing=".1 .1 .1" pos="0 0 1" dim="2" radius=".01" material="tiles">
      <edge equality="true" damping=".1"/><pin id="0 2"/><contact selfcollide="none" {internal}/>
    </flexcomp>
  </worldbody>
</mujoco>
"""

# The next models each have something that cannot be carried.
JELLY = """
<mujoco>
  <option timestep=".0001"/>
  <worldbody>
    <flexcomp name="jelly" type="grid" count="3 3 3" spacing=".1 .1 .1" pos="0 0 1" dim="3" dof="{dof}">
      <elasticity young="100"/><contact selfcollide="none" {internal}/>
    </flexcomp>
  </worldbody>
</mujoco>
"""

PLUGINS = """
<mujoco>
  <extension>
    <plugin plugin="mujoco.pid"><instance name="pid"><config key="kp" value="4"/><config key="ki" value="1"/></instance></plugin>
    <plugin plugin="mujoco.sensor.touch_grid"/>
  </extension>
  <worldbody><body><joint name="jaw"/><geom size=".1"/><site name="pad"/></body></worldbody>
  <actuator><plugin name="grip" joint="jaw" instance="pid" actdim="1"/><motor name="plain" joint="jaw"/></actuator>
  <sensor>
    <plugin name="feel" plugin="mujoco.sensor.touch_grid" objtype="site" objname="pad">
      <config key="size" value="2 2"/><config key="fov" value="45 45"/><config key="gamma" value="0"/><config key="nchannel" value="1"/>
    </plugin>
    <jointpos joint="jaw"/>
  </sensor>
</mujoco>
"""

# What MuJoCo 3.11 has and 3.3 lacks.
RECENT = """
<mujoco>
  <option><flag spring="disable" multiccd="disable"/></option>
  <worldbody>
    <light name="bulb" type="point" pos="0 0 2"/>
    <geom name="belt" type="plane" size="2 2 .1" surfacevel=".2 0 0 0 0 0"/>
    <camera name="depth" pos="0 0 2" resolution="3 2"/>
    <site name="zone" type="box" size="1 1 1"/>
    <body name="ball" pos="0 0 .099" sleep="never"><freejoint/><geom name="ball" size=".1"/></body>
    <body pos="1 0 1"><joint name="a" axis="0 1 0" damping=".1 .2"/><geom size=".1" pos=".1 0 0"/></body>
    <body pos="1 1 1"><joint name="b" axis="0 1 0"/><geom size=".1" pos=".1 0 0"/></body>
  </worldbody>
  <tendon><fixed name="belt" armature=".1"><joint joint="a" coef="1"/><joint joint="b" coef="2"/></fixed></tendon>
  <actuator>
    <motor name="late" joint="a" delay=".01" nsample="8" damping=".3" armature=".05"/>
    <dcmotor name="dc" joint="b" motorconst=".05" resistance="2" inductance=".01"/>
  </actuator>
  <sensor>
    <contact name="feet" geom1="ball" num="2" data="found force pos" reduce="maxforce"/>
    <rangefinder name="rays" camera="depth" data="dist normal"/>
    <insidesite name="inside" site="zone" objtype="body" objname="ball"/>
    <jointvel joint="a" delay=".004" nsample="4"/>
  </sensor>
</mujoco>
"""

ORIENTATION = """
<mujoco>
  <worldbody><body><joint name="ball" type="ball"/><geom size=".1" pos=".1 0 0"/></body><body pos="0 1 0"><joint name="hinge"/><geom size=".1"/></body></worldbody>
  <actuator><orientation name="aim" joint="ball" kp="2" input="quat"/><motor joint="hinge" ctrlrange="-.1 .1"/></actuator>
</mujoco>
"""

# What MuJoCo 4.2 has and 3.11 lacks.
NEWEST = """
<mujoco>
  <option integrator="discrete" fricmix="min"/>
  <asset><mesh name="cone" builtin="cone" params="6 .5" scale=".1 .2 .3"/></asset>
  <worldbody>
    <site name="marker" type="mesh" mesh="cone" pos="0 1 0"/><site name="lead" pos="1 0 1"/><site name="corner" pos="1 0 1.5"/>
    <camera name="fish" projection="fisheye"/>
    <body pos="0 0 1">
      <joint name="winch" axis="0 1 0" stiffness="3" springyield=".1"/>
      <geom name="drum" type="cylinder" size=".1 .1" euler="90 0 0" castshadow="false"/><site name="anchor" pos="0 0 .1"/>
    </body>
    <body pos="2 0 1"><joint name="x" type="slide" axis="1 0 0"/><geom size=".1"/><site name="x"/></body>
    <body pos="1 0 .5"><joint name="z" type="slide"/><geom size=".1"/><site name="z"/></body>
  </worldbody>
  <tendon>
    <spatial name="rope" stiffness="2"><site site="anchor"/><geom geom="drum" turns="2.3"/><site site="lead"/></spatial>
    <spatial name="bend" stiffness="20" springlength=".5"><site site="x"/><site site="corner" capstan=".3"/><site site="z"/></spatial>
  </tendon>
  <actuator><pid name="pid" joint="x" kp="3" input="pos"/></actuator>
</mujoco>
"""


def egg_obj():
    """Returns a lopsided ball as an OBJ file, with its own counts of normals and texture coordinates."""
    rows, columns = 7, 10
    lines = []
    for latitude in np.linspace(0.1, np.pi - 0.1, rows):
        for longitude in np.arange(columns) * 2 * np.pi / columns:
            x, y, z = np.sin(latitude) * np.cos(longitude), np.sin(latitude) * np.sin(longitude), np.cos(latitude)  # fmt: skip
            lines.append(f"v {0.15 * x + 0.03 * z * z + 0.1} {0.12 * y + 0.02 * x} {0.13 * z}")
            lines.append(f"vn {x} {y} {z}")
    lines += ["vn 0 0 1", "vn 0 0 -1"]
    lines += [f"vt {c / columns} {r / rows}" for r in range(rows) for c in range(columns + 1)]

    def corner(row, column, normal=None):
        vertex = row * columns + column % columns + 1
        return f"{vertex}/{row * (columns + 1) + column + 1}/{normal or vertex}"

    for r in range(rows - 1):
        for c in range(columns):
            lines.append(f"f {corner(r, c)} {corner(r + 1, c)} {corner(r + 1, c + 1)}")
            lines.append(f"f {corner(r, c)} {corner(r + 1, c + 1)} {corner(r, c + 1)}")
    for c in range(1, columns - 1):
        lines.append("f " + " ".join(corner(0, k, rows * columns + 1) for k in (0, c, c + 1)))
        lines.append(
            "f " + " ".join(corner(rows - 1, k, rows * columns + 2) for k in (0, c + 1, c))
        )
    return "\n".join(lines).encode()


def workshop():
    """Returns a model with nearly every kind of object, which was edited after compiling."""
    orthographic = 'projection="orthographic"' if VERSION >= (3, 5) else 'orthographic="true"'
    xml = WORKSHOP.format(orthographic=orthographic)
    model = mujoco.MjModel.from_xml_string(xml, {"egg.obj": egg_obj(), "sheet.obj": SHEET})
    random = np.random.default_rng(0)
    model.hfield_data[:] = random.uniform(0.2, 0.7, model.nhfielddata)
    # The versions draw their builtin textures differently, and all must have the same pixels.
    model.tex_data[:] = np.repeat(random.integers(0, 255, (model.ntexdata // 24, 3)), 8, 0).ravel()
    model.body("lower").mass[:] *= 2
    mujoco.mj_setConst(model, mujoco.MjData(model))
    # No real body has this inertia, and the compiler refuses it.
    model.body("cube").inertia[:] = (0.01, 0.01, 0.05)
    model.geom("egg").friction[0] = 0.3
    model.geom("puck").matid[:] = 1
    model.actuator("servo").gainprm[0] = 11
    model.opt.timestep = 0.002
    model.stat.extent, model.stat.meansize, model.stat.center = 2.5, 0.2, (0, 0, 0.4)
    model.vis.map.znear = 0.02
    return model


def own_models():
    """Returns those of our models that this MuJoCo can load, by name."""
    internal = 'internal="false"' if VERSION < (3, 15) else ""
    sources = {"cloth": CLOTH.format(internal=internal), "plugins": PLUGINS}
    sources |= {f"jelly-{dof}": JELLY.format(dof=dof, internal=internal) for dof in ("full", "trilinear")}  # fmt: skip
    if VERSION >= (3, 11):
        sources |= {"recent": RECENT, "orientation": ORIENTATION}
    if VERSION >= (4, 2):
        sources["newest"] = NEWEST
    models = {name: mujoco.MjModel.from_xml_string(xml) for name, xml in sources.items()}
    return {"workshop": workshop()} | models


def mjx_models(folder):
    """Returns those of MJX's test models that this MuJoCo can load, by name."""
    models = {}
    for path in sorted(folder.rglob("*.xml")):
        try:
            models[f"mjx-{path.parent.name}-{path.stem}"] = mujoco.MjModel.from_xml_path(str(path))
        except ValueError as error:
            assert "Schema violation" in str(error)
    return models


def names(model):
    """Returns a line for each object with its name, and with the id that the name leads to."""
    lines = [model.names.partition(b"\0")[0].decode()]
    for kind, count in COUNTS.items():
        object_type = getattr(mujoco.mjtObj, f"mjOBJ_{kind}")
        for index in range(getattr(model, "nactuator" if count == "nu" and VERSION >= (3, 11) else count)):  # fmt: skip
            name = mujoco.mj_id2name(model, object_type, index)
            lines.append(f"{kind} {name} {name and mujoco.mj_name2id(model, object_type, name)}")
    return lines


def measure(model):
    """Returns what this MuJoCo computes for a model: at a random state, and in a short rollout."""
    random = np.random.default_rng(1)
    data = mujoco.MjData(model)
    mujoco.mj_integratePos(model, data.qpos, random.normal(0, 0.1, model.nv), 1)
    data.qvel[:] = random.normal(0, 0.3, model.nv)
    data.act[:] = random.uniform(0, 0.5, model.na)
    data.ctrl[:] = ctrl = random.uniform(0, 0.5, model.nu)
    mujoco.mj_forward(model, data)
    poses = ("xpos", "xquat", "xipos", "geom_xpos", "geom_xmat", "site_xpos", "site_xmat")
    poses += ("cam_xpos", "cam_xmat", "light_xpos", "light_xdir")
    forces = ("ten_length", "actuator_force", "qfrc_bias", "qfrc_passive", "qfrc_actuator")
    found = {
        "names": np.array(names(model)),
        "sizes": np.array([getattr(model, size) for size in SIZES]),
        "poses": np.concatenate([getattr(data, field).ravel() for field in poses]),
        "vertices": _world_vertices(model, data),
        "forces": np.concatenate([getattr(data, field) for field in forces]),
        "sensors": data.sensordata.copy(),
    }
    # MuJoCo's versions find and solve contacts in different ways, but agree closely without them.
    smooth = copy.copy(model)
    smooth.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
    for name, stepped in (("rollout", model), ("smooth_rollout", smooth)):
        mujoco.mj_resetData(stepped, data)
        data.ctrl[:] = ctrl
        mujoco.mj_step(stepped, data, 20)
        found[name] = data.qpos.copy()
    return found


def _world_vertices(model, data):
    """Returns some vertices of each mesh geom, and those of the flexes, in the world's frame."""
    vertices = [data.flexvert_xpos]
    for geom in np.flatnonzero(model.geom_type == int(mujoco.mjtGeom.mjGEOM_MESH)):
        mesh = model.geom_dataid[geom]
        own = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        own = own[:: len(own) // 200 + 1]
        vertices.append(data.geom_xpos[geom] + own @ data.geom_xmat[geom].reshape(3, 3).T)
    return np.concatenate(vertices)


def packed(model, for_version=None):
    """Returns the files that store a model, as the bytes of one file."""
    file = io.BytesIO()
    np.savez(file, **model_files.pack(model, for_version))
    return file.getvalue()


def arrays_in(data):
    with np.load(io.BytesIO(data)) as files:
        arrays = files["mjb" if "mjb" in files else "arrays"]
        return model_arrays.from_index(files["index"].tobytes(), arrays.tobytes())


def rebuild(data):
    """Rebuilds a `packed` model as another MuJoCo would, without loading its MJB."""
    return rebuilder.rebuild(arrays_in(data))


def main(folder, mjx_folder):
    mujoco.set_mju_user_warning(lambda _: None)
    for name, model in (own_models() | mjx_models(mjx_folder)).items():
        (folder / "packed" / f"{name}.model").write_bytes(packed(model))
        np.savez(folder / "packed" / f"{name}.npz", **measure(model))
    for path in (folder / "given").iterdir():
        try:
            model, lost = rebuild(path.read_bytes())
            found = measure(model) | {"lost": np.array(lost, str)}
        except errors.Error as error:
            found = {"error": np.array(str(error))}
        np.savez(folder / "rebuilt" / f"{path.stem}.npz", **found)


if __name__ == "__main__":
    main(*map(pathlib.Path, sys.argv[1:]))

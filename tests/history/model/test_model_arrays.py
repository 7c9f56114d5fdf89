"""A model that is stored as its arrays is the same model again, in this MuJoCo or another."""

import copy
import io
import json
import operator
import os
import pathlib
import subprocess
import sys
import tracemalloc
import warnings
import zipfile

import mujoco
import numpy as np
import pytest
from PIL import Image

from batchstudio import errors
from batchstudio.history.model import model_arrays, model_files, rebuilder
from tests.support import stored_models
from tests.support.stored_models import packed, rebuild

REPO = pathlib.Path(__file__).parents[3]
# Importing `mujoco.mjx` would load JAX.
MJX_FOLDER = pathlib.Path(mujoco.__file__).parent / "mjx" / "test_data"
# How many of MJX's test models each older MuJoCo can load.
MJX_COUNTS = {"3.11": 38, "3.3": 36}
SDF = '<mujoco><asset><mesh name="cone" builtin="cone" params="5 .5"/></asset><worldbody><geom name="nut" type="sdf" mesh="cone"/></worldbody></mujoco>'
LOST = {
    "jelly-full": ["the elasticity of flex jelly"],
    "jelly-trilinear": ["the flex jelly"],
    "plugins": ["the plugin of actuator grip", "the plugin of sensor feel"],
}


def rebuilt(model):
    return rebuild(packed(model)).model


def close(first, second, tolerance=1e-7):
    return first.shape == second.shape and np.allclose(first, second, 0, tolerance, equal_nan=True)


def differences(first, second):
    """Returns the names of the measurements in which two models differ."""
    same_names = np.array_equal(first["names"], second["names"])
    numbers = {key for key in first if key != "names" and not close(first[key], second[key])}
    return numbers if same_names else numbers | {"names"}


@pytest.fixture(scope="module", autouse=True)
def no_mujoco_log():
    """Some of the models are odd on purpose, and MuJoCo would write its warnings to a file."""
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    yield
    mujoco.set_mju_user_warning(handler)


@pytest.fixture(scope="module")
def models():
    with warnings.catch_warnings(action="ignore"):
        return stored_models.own_models() | stored_models.mjx_models(MJX_FOLDER)


@pytest.fixture(scope="module")
def measured(models):
    return {name: stored_models.measure(model) for name, model in models.items()}


@pytest.fixture(scope="module")
def workshop():
    return stored_models.workshop()


@pytest.fixture(scope="module")
def older_folders(models, tmp_path_factory):
    """Runs each older MuJoCo once, and returns the folder with its results by its version."""
    files = {name: packed(model) for name, model in models.items() if "_humanoids" not in name}
    folders = {}
    for version in MJX_COUNTS:
        folder = folders[version] = tmp_path_factory.mktemp("older")
        for name in ("given", "packed", "rebuilt"):
            (folder / name).mkdir()
        for name, data in files.items():
            (folder / "given" / f"{name}.model").write_bytes(data)
        python = REPO / ".venv" / f"probe-{version}" / "bin" / "python"
        command = [python, stored_models.__file__, folder, MJX_FOLDER]
        environment = os.environ | {"PYTHONPATH": str(REPO), "MUJOCO_GL": "disable"}
        subprocess.run(command, check=True, cwd=folder, env=environment, timeout=300)
    return folders


@pytest.fixture(params=MJX_COUNTS)
def older(request, older_folders):
    return request.param, older_folders[request.param]


def test_every_model_computes_the_same_after_rebuilding(models, measured):
    assert sum(name.startswith("mjx-") for name in models) == 38
    for name, model in models.items():
        with warnings.catch_warnings(action="error"):
            again, lost = rebuild(packed(model))
        assert lost == LOST.get(name, []), name
        different = differences(measured[name], stored_models.measure(again))
        assert not (different & {"sizes", "poses"} if lost else different), name


@pytest.mark.parametrize("name", ["workshop", "recent", "newest", "orientation", "cloth"])
def test_every_field_is_the_same_after_rebuilding(models, name):
    # The order of a hull's vertices and of a tree's boxes is the compiler's choice.
    free = ("name", "nname", "bvh_", "mesh_graph", "mesh_hull", "mesh_extrema", "mesh_poly")
    free += ("nmeshpoly", "nmeshhull", "signature", "nbuffer", "narena")
    again = dict(model_arrays.fields_of(rebuilt(models[name])))
    for field, value in model_arrays.fields_of(models[name]):
        if not field.startswith(free) and "path" not in field:
            assert close(value, again[field], 1e-6 if "flex" in field else 1e-12), field


@pytest.mark.slow
def test_models_from_an_older_mujoco_compute_what_it_computed(older, measured):
    version, folder = older
    paths = sorted((folder / "packed").glob("*.model"))
    assert sum(path.stem.startswith("mjx-") for path in paths) == MJX_COUNTS[version]
    for path in paths:
        name = path.stem
        assert stored_models.arrays_in(path.read_bytes()).version.startswith(f"{version}.")
        model, lost = rebuild(path.read_bytes())
        assert lost == LOST.get(name, []), name
        then, now = dict(np.load(path.with_suffix(".npz"))), stored_models.measure(model)
        different = differences(then, now)
        assert not different & {"sizes", "poses"}, name
        if name == "workshop":
            assert different <= {"rollout"} and close(then["rollout"], now["rollout"], 1e-3)
        elif not lost:
            # The versions' solvers differ. There, the model does as its MJCF does in this version.
            # The inertia matrix of the one model is singular, so its smooth rollout differs too.
            smooth = {"smooth_rollout"} if name.endswith("general_dyntype") else set()
            assert different <= {"rollout", "sensors"} | smooth, name
            assert not different & differences(measured[name], now), name


@pytest.mark.slow
def test_an_older_mujoco_rebuilds_our_models_or_names_what_it_cannot(older, measured):
    version, folder = older
    results = {path.stem: dict(np.load(path)) for path in (folder / "rebuilt").iterdir()}
    assert len(results) == 36
    if version == "3.3":
        assert "no actuator with the controls of aim" in str(results.pop("orientation")["error"])
    lost = {name: result.pop("lost").tolist() for name, result in results.items()}
    for name, result in results.items():
        different = differences(measured[name], result)
        assert not different & {"sizes", "poses"}, name
        if name != "jelly-trilinear":
            assert not different & {"names", "vertices"}, name
        if not lost[name]:
            assert "forces" not in different, name
    expected = {*LOST, "workshop", "newest"}
    if version == "3.3":
        expected |= {"recent", "mjx-tendon-armature", "mjx-actuator-tendon_force_clamp"}
        assert {"the delay of actuator late", "the reading of sensor feet"} < set(lost["recent"])
    assert {name for name in lost if lost[name]} == expected
    assert lost["workshop"] == ["the pull-only damping of tendon slack"]
    assert sorted(lost["newest"]) == [
        "the capstan friction of tendon bend",
        "the force of actuator pid",
        "the mesh of site marker",
        "the option fricmix",
        "the option integrator",
        "the plastic state",
        "the projection of camera fish",
        "the shadow setting of geom drum",
        "the spool of tendon rope",
        "the yield threshold of joint winch",
    ]


@pytest.mark.slow
def test_flags_enums_and_margins_keep_their_meaning(older):
    version, folder = older
    model = rebuild((folder / "packed" / "workshop.model").read_bytes()).model
    bits = mujoco.mjtDisableBit
    flags = int(bits.mjDSBL_WARMSTART) | int(bits.mjDSBL_EULERDAMP)
    # In 3.3, multiple contacts were off by default, and forces started at `margin - gap`.
    assert model.opt.disableflags == flags | (int(bits.mjDSBL_MULTICCD) if version == "3.3" else 0)
    assert model.geom("ball").margin == pytest.approx(0.01 if version == "3.3" else 0.03)
    assert model.opt.enableflags == int(mujoco.mjtEnableBit.mjENBL_ENERGY)
    assert model.actuator("custom").gaintype == int(mujoco.mjtGain.mjGAIN_USER)
    assert model.light_type[0] == int(mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
    assert model.cam_projection[0] == int(mujoco.mjtProjection.mjPROJ_ORTHOGRAPHIC)
    assert model.numeric("gains").data.tolist() == [1, 2, 3, 0]
    assert model.mat_metallic.tolist() == model.mat_roughness.tolist() == [-1, -1]
    assert model.text_data == b"hello\0"
    assert model.key("home").mpos.tolist() == [0, 0, 2]


_RENDER = """
import sys, mujoco, numpy as np
gl_context = mujoco.GLContext(200, 150)
gl_context.make_current()
viewport = mujoco.MjrRect(0, 0, 200, 150)
paths = sys.argv[2:]
pictures = np.zeros((len(paths), 3, 150, 200, 3), np.uint8)
for path, views in zip(paths, pictures):
    model = mujoco.MjModel.from_binary_path(path)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    context, scene, camera = mujoco.MjrContext(model, 50), mujoco.MjvScene(model, 999), mujoco.MjvCamera()
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
    mujoco.mjv_defaultFreeCamera(model, camera)
    for index, view in enumerate(views):
        mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, camera, mujoco.mjtCatBit.mjCAT_ALL, scene)
        mujoco.mjr_render(viewport, scene, context)
        mujoco.mjr_readPixels(view, None, viewport, context)
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, index
    context.free()
gl_context.free()
np.save(sys.argv[1], pictures)
"""


@pytest.mark.slow
def test_a_rebuilt_model_looks_the_same(older_folders, workshop, tmp_path):
    files = [packed(workshop)]
    files += [(folder / "packed/workshop.model").read_bytes() for folder in older_folders.values()]
    # The comparison must notice something as small as one mesh's texture coordinates.
    spoiled = copy.copy(workshop)
    spoiled.mesh_texcoord[:] = 0
    paths = []
    for model in (workshop, spoiled, *(rebuild(data).model for data in files)):
        paths.append(tmp_path / f"{len(paths)}.mjb")
        paths[-1].write_bytes(model_files.pack(model)["mjb"].tobytes())
    # MuJoCo chooses its OpenGL library once, when it is imported.
    command = [sys.executable, "-c", _RENDER, tmp_path / "pictures.npy", *paths]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"MUJOCO_GL": "egl"})
    original, *others = np.load(tmp_path / "pictures.npy").astype(int)
    changed = [(np.abs(other - original).max(axis=-1) > 8).sum() for other in others]
    spoiled_pixels, same_version, *older_versions = changed
    assert spoiled_pixels > 200 and same_version == 0 and max(older_versions) < 20, changed


def test_rays_and_contacts_find_the_same_meshes(workshop):
    """Collisions and rays use the hulls and boxes, which rebuilding turns into the stored frames."""
    again = rebuilt(workshop)
    random = np.random.default_rng(0)
    states = [(model, mujoco.MjData(model)) for model in (workshop, again)]
    contacts = 0
    for _ in range(50):
        poses = np.hstack([random.normal((2, 2, 1), 0.08, (3, 3)), random.normal(size=(3, 4))])
        direction = random.normal((0, 0, -1), 0.1)
        found = []
        for model, data in states:
            for name, pose in zip(("egg", "coarse", "cube"), poses, strict=True):
                data.joint(model.body(name).jntadr[0]).qpos = pose
            mujoco.mj_forward(model, data)
            geom = np.zeros(1, np.int32)
            ray = mujoco.mj_ray(model, data, [2, 2, 2], direction, None, 1, -1, geom)
            # Of a face's contacts, MuJoCo keeps some that depend on the order of its corners.
            deepest = np.zeros((model.ngeom, model.ngeom))
            np.minimum.at(deepest, tuple(data.contact.geom.T), data.contact.dist)
            found.append(np.append(deepest, ray))
        assert close(*found, 1e-5)
        contacts += (states[0][1].contact.pos[:, 0] > 1.5).sum()
    assert contacts > 50


def test_refitting_gives_the_compilers_own_boxes(models):
    model = copy.copy(models["mjx-shadow_hand-right_hand"])
    model.bvh_aabb[:] = 0
    rebuilder.refit_boxes(model)
    assert close(model.bvh_aabb, models["mjx-shadow_hand-right_hand"].bvh_aabb)


def test_a_rebuilt_model_can_be_stored_again(workshop, measured):
    twice = rebuilt(model_files.unpack(model_files.pack(rebuilt(workshop)).get, "a test"))
    assert not differences(measured["workshop"], stored_models.measure(twice))


def test_what_is_lost_does_nothing_and_the_rest_keeps_its_place(models):
    model = rebuilt(models["plugins"])
    data = mujoco.MjData(model)
    data.ctrl[:], data.act[:], data.qpos[:] = (1, 2), 1, 0.5
    mujoco.mj_forward(model, data)
    assert data.actuator_force.tolist() == [0, 2]
    assert data.sensordata.tolist() == [0, 0, 0, 0, 0.5]


def test_the_equality_of_a_lost_flex_constrains_nothing():
    xml = stored_models.JELLY.format(dof="trilinear", internal="")
    xml = xml.replace('<elasticity young="100"/>', '<edge equality="strain"/>')
    model, lost = rebuild(packed(mujoco.MjModel.from_xml_string(xml)))
    assert lost == ["the flex jelly", "the equality 0"]
    data = mujoco.MjData(model)
    data.eq_active[:], data.qpos[:] = 1, 0.1
    mujoco.mj_forward(model, data)
    assert model.neq == 1 and not data.qfrc_constraint.any()


def test_a_signed_distance_field_becomes_its_mesh():
    model, lost = rebuild(packed(mujoco.MjModel.from_xml_string(SDF)))
    assert lost == ["the signed distance field of geom nut"]
    assert model.geom_type[0] == int(mujoco.mjtGeom.mjGEOM_MESH)


def test_a_texture_that_is_not_embedded_is_carried_or_named(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (4, 6, 3), np.uint8)
    path = tmp_path / "wood.png"
    Image.fromarray(pixels).save(path)
    xml = f'<mujoco><compiler passthrough="textures"/><asset><texture type="2d" file="{path}"/></asset></mujoco>'
    model = mujoco.MjModel.from_xml_string(xml)
    assert model.ntexdata == 0
    whole, only_arrays = packed(model), packed(model, "3.3.0")
    path.unlink()
    assert str(tmp_path).encode() not in only_arrays
    for data in (whole, only_arrays):
        assert np.array_equal(rebuild(data).model.tex_data, pixels.ravel())
    assert rebuild(packed(model)).lost == ["the texture wood"]


@pytest.mark.parametrize(("version", "name"), [(None, "mjb"), ("3.3.0", "arrays")])
def test_the_index_says_where_each_array_is(workshop, version, name):
    files = model_files.pack(workshop, version)
    assert files.keys() == {name, "index"}
    index = json.loads(files["index"].tobytes())
    arrays = {field: entry for field, entry in index["fields"].items() if entry["shape"]}
    assert {"geom_size", "mesh_vert", "tex_data", "opt.gravity"} < arrays.keys()
    for field, entry in arrays.items():
        found = np.ndarray(entry["shape"], entry["dtype"], files[name], entry["offset"])
        expected = operator.attrgetter(field)(workshop)
        assert found.tobytes() == bytes(memoryview(expected)), field
    assert index["mujoco"] == mujoco.__version__
    assert index["fields"]["opt.timestep"]["value"] == workshop.opt.timestep
    assert index["enums"]["mjtGeom"]["mjGEOM_BOX"] == int(mujoco.mjtGeom.mjGEOM_BOX)


def test_an_array_that_the_file_lacks_is_in_the_index_itself():
    fields = {"geom_size": np.array([[1, np.inf, 3]])}
    found = model_arrays.from_index(model_arrays.make_index(b"", fields, {}), b"").fields
    assert found["geom_size"].tolist() == [[1, np.inf, 3]]


def loaded(xml, folder):
    (folder / "model.xml").write_text(xml)
    return model_files.load(folder / "model.xml")


@pytest.mark.filterwarnings("ignore:flex 'jelly'", "ignore:tendon 'belt'")
def test_the_source_is_stored_only_for_a_model_that_loses_a_part_without_it(tmp_path):
    jelly = stored_models.JELLY.format(dof="full", internal="")
    xmls = stored_models.PLUGINS, jelly, SDF, stored_models.RECENT
    has_source = ["mjz" in model_files.pack(loaded(xml, tmp_path)) for xml in xmls]
    assert has_source == [True, True, True, False]


@pytest.mark.parametrize("version", [None, "9.0.0"])
def test_another_version_compiles_the_source_of_a_plugin_and_keeps_the_edits(version, tmp_path):
    model = loaded(stored_models.PLUGINS, tmp_path)
    model.body_mass[1], model.opt.timestep = 1.23456789012, 0.00123
    for _ in range(2):
        files = model_files.pack(model, version)
        if "mjb" in files:
            files["mjb"] = np.concatenate([np.zeros(16, np.uint8), files["mjb"][16:]])
        with warnings.catch_warnings(action="error"):
            model = model_files.unpack(files.get, "a test")
        assert (model.nplugin, model.body_mass[1], model.opt.timestep) == (
            2,
            1.23456789012,
            0.00123,
        )
    del files["mjz"]
    with pytest.warns(UserWarning, match="without: the plugin of actuator grip"):
        assert model_files.unpack(files.get, "a test").nplugin == 0


def test_packing_changes_nothing_process_wide(workshop, monkeypatch):
    monkeypatch.delattr(mujoco, "set_mju_user_warning")
    with monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")
        first = model_files.pack(workshop)
    np.testing.assert_equal(model_files.pack(workshop), first)


def rewritten(model, change=lambda arrays, header: None):
    """Returns the `.npz` file of formats 1 to 3, after `change(arrays, header)` has edited it."""
    fields = model_arrays.needed_fields(model)
    arrays = {name: value.copy() for name, value in fields.items() if value.ndim and value.size}
    header = {
        "format": 1,
        "mujoco": mujoco.__version__,
        "numbers": {name: value.item() for name, value in fields.items() if not value.ndim},
        "empty": {name: (v.dtype.str, v.shape) for name, v in fields.items() if not v.size},
        "enums": copy.deepcopy(model_arrays.installed_enums()),
    }
    change(arrays, header)
    file = io.BytesIO()
    np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    return file.getvalue()


def rebuild_npz(data):
    return rebuilder.rebuild(model_arrays.from_npz(data))


def test_a_model_in_the_npz_file_of_an_older_format_computes_the_same(workshop, measured):
    model, lost = rebuild_npz(rewritten(workshop))
    assert not lost and not differences(measured["workshop"], stored_models.measure(model))


def test_what_a_newer_mujoco_adds_is_named(workshop):
    def from_the_future(arrays, header):
        header["mujoco"] = "9.0.0"
        header["enums"]["mjtSensor"]["mjSENS_SMELL"] = arrays["sensor_type"][0] = 900
        header["enums"]["mjtEnableBit"]["mjENBL_MAGIC"] = header["numbers"]["opt.enableflags"] = 512
        arrays["geom_charge"] = np.ones(workshop.ngeom)
        arrays["geom_unused"] = np.zeros(workshop.ngeom)

    assert rebuild_npz(rewritten(workshop, from_the_future)).lost == [
        "the flag mjENBL_MAGIC",
        f"the charge of geom floor and {workshop.ngeom - 1} more",
        "the reading of sensor accelerometer",
    ]


def assert_refused(data, cause, read=rebuild_npz):
    tracemalloc.start()
    try:
        with pytest.raises(errors.Error, match=cause):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_damaged_bytes_are_refused(workshop):
    data = rewritten(workshop)
    start = data.index(workshop.mesh_vert.tobytes())
    flipped = data[:start] + bytes([data[start] ^ 1]) + data[start + 1 :]
    for junk in (b"", b"junk" * 99, data[: len(data) // 2], data[100:], flipped):
        assert_refused(junk, "damaged")


def test_other_zip_files_are_refused():
    def archive(content, compression=zipfile.ZIP_STORED):
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w", compression) as opened:
            opened.writestr("geom_size.npy", content)
        return file.getvalue()

    def array_header(dtype, shape):
        file = io.BytesIO()
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        return file.getvalue()

    assert_refused(archive(array_header("<f8", (0,))), "no header")
    assert_refused(archive(array_header("<f8", (10**12,))), "damaged")
    assert_refused(archive(array_header("|O", (1,))), "plain numbers")
    assert_refused(archive(bytes(30_000_000), zipfile.ZIP_DEFLATED), "compressed")


@pytest.mark.parametrize(
    "field",
    [
        *("tex_width", "hfield_nrow", "mesh_vertnum", "mesh_face", "geom_matid", "geom_bodyid"),
        *("body_parentid", "sensor_dim", "numeric_size", "tendon_num", "name_geomadr", "jnt_type"),
    ],
)
def test_arrays_that_do_not_fit_each_other_are_refused(workshop, field):
    assert_refused(rewritten(workshop, lambda arrays, _: arrays[field].fill(10**9)), "stored model")


def test_a_sensor_with_more_rays_than_room_is_refused(models):
    data = rewritten(models["recent"], lambda arrays, _: arrays["cam_resolution"].fill(500))
    assert_refused(data, "more readings")


def test_a_header_that_makes_no_sense_is_refused(workshop):
    huge = rewritten(workshop, lambda _, header: header["numbers"].update(nuserdata=10**12))
    assert_refused(huge, "nuserdata")
    assert_refused(rewritten(workshop, lambda _, header: header.update(enums=[])), "damaged")
    assert_refused(rewritten(workshop, lambda arrays, _: arrays.pop("geom_type")), "no geom_type")


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "<f8", "shape": [10**12], "offset": 0},
        {"dtype": "<f8", "shape": [10**12], "value": 0},
        {"dtype": "<f8", "shape": ["x", 10**9], "offset": 0},
        {"dtype": "<f8", "shape": [1], "offset": -8},
        {"dtype": "|O", "shape": [1], "offset": 0},
        {"dtype": "|u1", "shape": [-1], "offset": 0},
        None,
    ],
)
def test_an_index_that_does_not_fit_its_file_is_refused(workshop, entry):
    files = model_files.pack(workshop, "3.3.0")
    index = json.loads(files["index"].tobytes())
    index["fields"]["geom_size"] = entry
    files["index"] = np.frombuffer(json.dumps(index).encode(), np.uint8)
    assert_refused(files, "damaged.*--model", lambda files: model_files.unpack(files.get, "a test"))

"""The overlays that draw shapes, against the geometry that C MuJoCo computes."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.overlays import registry
from tests.support import scenes
from tests.support.tasks import TEST_DATA


def shapes(frame, name, **settings):
    return bs.overlays.draw(frame, [name], **settings).shapes


def lengths(drawn):
    return np.array([np.linalg.norm(shape.end - shape.start) for shape in drawn])


def test_arrows_start_at_the_contacts_and_grow_with_the_forces(yard):
    frame = yard.frame(0)
    arrows, data, force = shapes(frame, "contacts"), frame.data, np.zeros(6)
    forces = [
        mujoco.mj_contactForce(frame.model, data, i, force) or force[0] for i in range(data.ncon)
    ]
    np.testing.assert_allclose([arrow.start for arrow in arrows], data.contact.pos)
    np.testing.assert_allclose(lengths(arrows) / lengths(arrows).max(), forces / np.max(forces))
    assert {(arrow.kind, arrow.rgba) for arrow in arrows} == {("arrow", (1, 0.9, 0.05, 1))}
    assert all(arrow.end[2] >= arrow.start[2] for arrow in arrows if arrow.start[2] < 0.01)


def test_a_heavier_model_gets_arrows_of_the_same_length():
    def longest(mass):
        ball = f'<body pos="0 0 .1"><freejoint/><geom size=".1" mass="{mass}"/></body>'
        xml = f'<mujoco><worldbody><geom type="plane" size="1 1 1"/>{ball}</worldbody></mujoco>'
        history, _ = scenes.stepped(mujoco.MjModel.from_xml_string(xml), 1, every=300)
        return lengths(shapes(history.frame(0), "contacts")).max()

    assert longest(0.01) == pytest.approx(longest(1000), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("collision", {"boom0", "boom1", "hook0", "hook1", "cab", "bell", "drone"}),
        ("props", {"under", "over", "ball", "rock", "flier", "mark"}),
    ],
)
def test_wireframes_lie_on_the_geoms_that_collide(yard, name, expected):
    frame, touched = yard.frame(0), set()
    probe = '<body mocap="true"><geom name="probe" size="1e-5"/></body></worldbody>'
    model = mujoco.MjModel.from_xml_string(scenes.YARD.replace("</worldbody>", probe))
    data, probe = mujoco.MjData(model), model.geom("probe").id
    data.qpos = frame.data.qpos
    for shape in shapes(frame, name):
        data.mocap_pos[-1] = shape.start
        mujoco.mj_kinematics(model, data)
        gaps = {
            geom: abs(mujoco.mj_geomDistance(model, data, probe, model.geom(geom).id, 1, None))
            for geom in expected
        }
        assert min(gaps.values()) < 2e-4
        assert shape.rgba == (1, 0, 1, 1)
        touched.add(min(gaps, key=gaps.get))
    assert touched == expected


def test_a_dented_mesh_shows_its_hull(yard):
    frame = yard.frame(0)
    centre = frame.data.geom("mark").xpos
    edges = [each for each in shapes(frame, "props") if np.linalg.norm(each.start - centre) < 0.3]
    assert sorted(lengths(edges)) == pytest.approx([0.2] * 3 + [0.2 * 2**0.5] * 3, abs=1e-6)


def test_joints_show_their_axes_ranges_and_limits(yard):
    def near(frame, body, reach):
        place = frame.data.body(body).xpos
        return [s for s in shapes(frame, "joints") if np.linalg.norm(s.start - place) < reach]

    first, last = yard.frame(0, 0), yard.frame(0)
    arrow, *arc, mark = near(first, "crane0", 0.5)
    assert (arrow.end - arrow.start) / lengths([arrow]) == pytest.approx([0, 1, 0])
    ends = [point - arrow.start for point in (arc[0].start, mark.start, arc[-1].end)]
    assert [np.degrees(np.arctan2(-z, x)) for x, _, z in ends] == pytest.approx([-30, 0, 60])
    assert arrow.rgba[0] < 0.9

    # By now the crane has swung, and the lift has dropped, onto their limits.
    stuck, *same_arc, mark = near(last, "crane0", 0.5)
    assert stuck.rgba[:2] == (1, 0.05)
    assert stuck.radius > arrow.radius
    np.testing.assert_allclose(same_arc[0].start, arc[0].start, atol=1e-9)
    rail = next(s for s in near(last, "lift", 0.05) if s.kind == "tube")
    assert (rail.start[2], rail.end[2], rail.rgba[0]) == pytest.approx((0.5, 0.9, 1))
    spokes = [s.end - s.start for s in near(last, "bell", 1e-6) if s.kind == "tube"]
    slants = [np.degrees(np.arccos(-way[2] / np.linalg.norm(way))) for way in spokes]
    assert slants == pytest.approx([40] * 5)


def test_tubes_follow_the_wraps_of_arm26():
    model = mujoco.MjModel.from_xml_path(str(TEST_DATA / "actuator/arm26.xml"))
    poses, wrapped = np.random.default_rng(0).uniform(0, 2.09, (12, 2)), 0
    levels = np.linspace(0, 1, 6)
    history = bs.from_arrays(model, qpos=poses, act=np.tile(levels, (12, 1)))
    for step in history.steps:
        frame = history.frame(0, step)
        tubes, data = shapes(frame, "tendons"), frame.data
        for tendon, level in enumerate(levels):
            own = [t for t in tubes if np.isclose(t.radius, 0.0025 * (0.5 + 1.5 * level))]
            assert lengths(own).sum() == pytest.approx(data.ten_length[tendon], rel=0.01)
            assert own[0].rgba[0] == pytest.approx(0.05 + 0.95 * level)
            np.testing.assert_array_equal([t.end for t in own[:-1]], [t.start for t in own[1:]])
        chords = {each.end.tobytes() for each in shapes(frame, "tendons", tendon_arc_points=0)}
        between = [each.end for each in tubes if each.end.tobytes() not in chords]
        assert len(between) == 3 * (data.wrap_obj.ravel()[: data.ten_wrapnum.sum()] >= 0).sum()
        for point in between:
            drums = [(data.geom(n).xpos, model.geom(n).size[0]) for n in ("shoulder", "elbow")]
            assert min(abs(np.linalg.norm(point - at) - radius) for at, radius in drums) < 1e-9
        wrapped += len(between)
    assert wrapped > 100


TACKLE = """
<mujoco><worldbody>
  <site name="a" pos="-.3 0 .05"/><site name="far" pos="0 0 -1"/><site name="b" pos="-.3 .2 .15"/>
  <site name="c" pos="1 0 0"/><site name="d" pos="1 0 1"/>
  <geom name="ball" size=".1" contype="0"/><geom name="drum" type="cylinder" size=".1 1" zaxis="0 1 0"/>
  <site name="right" pos="1 0 .01"/>
  <body pos="2 0 0"><joint name="p"/><geom size=".1"/>
    <body pos="0 0 .5"><joint name="q"/><geom size=".1"/></body></body>
</worldbody><tendon>{}</tendon></mujoco>
"""
WRAP = '<spatial><site site="a"/><geom geom="{}" sidesite="right"/><site site="b"/></spatial>'
BRANCH = '<site site="a"/><site site="b"/><pulley divisor="1"/><site site="c"/><site site="d"/>'
FIXED = '<fixed range="-1 3"><joint joint="p" coef="1"/><joint joint="q" coef="1"/></fixed>'


@pytest.mark.parametrize(
    ("tendon", "length", "radius"),
    [
        (WRAP.format("ball"), None, 1),
        (WRAP.format("drum"), None, 1),
        (f"<spatial>{BRANCH}</spatial>", None, 1),
        (FIXED, 0.5, 0.5 + 1.5 / 4),
    ],
)
def test_spheres_helices_pulleys_and_fixed_tendons(tendon, length, radius):
    history, data = scenes.stepped(mujoco.MjModel.from_xml_string(TACKLE.format(tendon)), 0)
    tubes = shapes(history.frame(0), "tendons", tendon_arc_points=40)
    assert lengths(tubes).sum() == pytest.approx(length or data.ten_length[0], rel=1e-3)
    assert [tube.radius for tube in tubes] == pytest.approx([0.0025 * radius] * len(tubes))


@pytest.fixture
def runner():
    """A block that moves a metre a step, and is reset after step 19."""
    xml = '<mujoco><worldbody><body name="b"><joint type="slide" axis="1 0 0"/><geom size=".1"/>'
    model = mujoco.MjModel.from_xml_string(f"{xml}</body></worldbody></mujoco>")
    steps = np.arange(40.0)[:, None]
    return bs.from_arrays(model, qpos=steps, dt=0.1, done=steps[:, 0] == 19, goal=-steps)


@pytest.mark.parametrize(("step", "first"), [(5, 0), (19, 9), (23, 20), (39, 29)])
def test_a_trail_reaches_back_to_the_reset_at_most(runner, step, first):
    trail = shapes(runner.frame(0, step), "trail", trail_bodies=["b"])
    assert [(each.start[0], each.end[0]) for each in trail] == [
        (x, x + 1) for x in range(first, step)
    ]


def test_a_ghost_is_earlier_in_the_same_episode_or_from_a_channel(runner):
    places = [[g.start[0] for g in shapes(runner.frame(0, k), "ghost")] for k in (2, 3, 22, 23)]
    assert places == [[], [0], [], [20]]
    (ghost,) = shapes(runner.frame(0, 21), "ghost", ghost_channel="goal")
    assert (ghost.kind, ghost.geom, ghost.start[0], ghost.rgba[3] < 1) == ("geom", 0, -21, True)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("tendon_radius=-1", "a number from 0"),
        ("tendon_arc_points=2.5", "a whole number"),
        ("tendon_radios=1", "Did you mean 'tendon_radius'"),
        ("sleep=maybe", "on or off"),
        ("trail,trail_bodies=c", "Unknown body 'c'"),
        ("ghost,ghost_channel=done", "Choose from: qpos, goal"),
    ],
)
def test_a_bad_setting_is_named(runner, entry, message):
    with pytest.raises(bs.Error, match=message):
        bs.overlays.draw(runner.frame(0), entry)


def test_a_users_function_is_an_overlay(runner, monkeypatch):
    monkeypatch.setattr(registry, "USERS", {})

    @bs.overlays.register
    def com(frame, canvas):
        canvas.sphere(frame.data.xipos[1:], 0.1, (1, 1, 1, 1))

    assert [shape.start[0] for shape in shapes(runner.frame(0, 7), "com")] == [7]
    for name in ("trail", "marker", "sensors"):
        with pytest.raises(bs.Error, match="taken"):
            bs.overlays.register(com, name)


def test_a_users_overlay_has_what_the_built_in_ones_have(runner, monkeypatch):
    monkeypatch.setattr(registry, "USERS", {})
    frame = runner.frame(0, 7)

    @bs.overlays.register
    def mine(frame, canvas):
        canvas.wire((0, 0, 0), (0, 0, canvas.settings.trail_seconds), 0.01, (1, 0, 0, 1))
        canvas.geom(0, (1, 2, 3), np.eye(3), (0, 1, 0, 1))
        canvas.model_field("geom_size")[0] *= 2
        canvas.note(f"{frame.backend}, {frame.nominal_model.nq}, {frame.parent}")

    size = frame.model.geom_size.copy()
    canvas = bs.overlays.draw(frame, ["mine"], trail_seconds=0.5)
    wire, copy = canvas.shapes
    assert (wire.kind, wire.end.tolist()) == ("tube", [0, 0, 0.5])
    assert (copy.kind, copy.geom, copy.start.tolist()) == ("geom", 0, [1, 2, 3])
    assert canvas.notes == [f"mujoco, {frame.model.nq}, None"]
    np.testing.assert_array_equal(canvas.model_field("geom_size")[0], 2 * size[0])
    np.testing.assert_array_equal(frame.model.geom_size, size)
    with pytest.raises(bs.Error, match=r"Unknown field.*body_mass"):
        canvas.model_field("body_mass")


def test_every_overlay_runs_on_every_test_model_and_on_nan():
    paths = [path for path in TEST_DATA.rglob("*.xml") if "<mujoco" in path.read_text()]
    models = [mujoco.MjModel.from_xml_path(str(path)) for path in paths]
    bare = '<mujoco><worldbody><body><joint/><inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>'
    models.append(mujoco.MjModel.from_xml_string(f"{bare}</body></worldbody></mujoco>"))
    assert len(models) > 38
    for model in filter(lambda each: each.nv, models):
        history, data = scenes.stepped(model, 3)
        broken = bs.from_arrays(model, qpos=[np.nan * data.qpos]).frame(0)
        for name in bs.overlays.names():
            drawn = shapes(history.frame(0), name, ghost_seconds=0)
            assert np.isfinite([(*each.start, *each.end, each.radius) for each in drawn]).all()
            assert shapes(broken, name) == []

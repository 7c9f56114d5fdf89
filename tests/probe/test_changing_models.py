"""`model=` as a dict, and `set_models`, through everything that uses an env's model."""

import functools
import json
import zipfile

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import batchstudio as bs
from batchstudio.overlays.registry import Choice
from tests.support.running import ROOT

BALL = mujoco.MjModel.from_xml_string(
    '<mujoco><worldbody><geom type="plane" size="1 1 .1"/><body pos="0 0 .1">'
    '<joint type="slide"/><geom size=".1" mass="1"/></body></worldbody></mujoco>'
)


def masses(*values):
    return {"body_mass": np.stack([np.zeros(len(values)), values], axis=1)}


def mass_table(history):
    return [
        [history.frame(e, k).model.body_mass[1] for e in history.env_ids] for k in history.steps
    ]


CHANGE = st.dictionaries(st.integers(0, 3), st.integers(2, 99), max_size=3)


@settings(max_examples=15)
@given(changes=st.lists(st.lists(CHANGE, max_size=2), min_size=1, max_size=25))
def test_every_source_has_the_model_of_each_step(tmp_path_factory, changes):
    now, expected = [1.0, 1.5, 1.25, 1.75], []
    with bs.Probe(BALL, "changing", 0.5, 0.1, model=masses(*now)) as probe:
        remote = None
        for calls in changes:
            for change in calls:
                probe.set_models(masses(*change.values()), list(change))
                now = [change.get(env, mass) for env, mass in enumerate(now)]
            probe.record({"qpos": np.zeros((4, 1))})
            expected.append(now)
            remote = remote or bs.open("changing")
        snapshot = probe.history().snapshot()
        assert mass_table(probe.history()) == mass_table(remote) == expected[-6:]
        remote.save(path := tmp_path_factory.mktemp("saved") / "run", [1, 3], remote.steps[-3:])
        assert mass_table(bs.open(path)) == [row[1::2] for row in expected[-3:]]
        for _ in range(20):
            probe.set_models(masses(7, 7, 7, 7))
            probe.record({"qpos": np.zeros((4, 1))})
        assert mass_table(snapshot) == expected[-6:]


def test_old_changes_are_forgotten():
    with bs.Probe(BALL, "forgetful", 0.5, 0.1) as probe:
        for step in range(300):
            probe.set_models(masses(step + 1), [step % 4])
            probe.record({"qpos": np.zeros((4, 1))})
        history = probe.history()
    assert len(history.store.origin.models.changes["body_mass"].steps) <= 3 * 6
    assert mass_table(history)[-1] == [297, 298, 299, 300]


def test_contacts_and_the_cross_check_use_the_model_of_their_step():
    model, heavy = BALL, BALL.__copy__()
    heavy.body_mass[1] = 5
    mujoco.mj_setConst(heavy, mujoco.MjData(heavy))
    heavy.dof_invweight0, heavy.body_invweight0 = BALL.dof_invweight0, BALL.body_invweight0
    data, forces = mujoco.MjData(model), []
    with bs.Probe(BALL, "pushed", history=1) as probe:
        for step in range(200):
            if step == 100:
                model = heavy
                probe.set_models(masses(5))
            data.qfrc_applied[0] = -20
            mujoco.mj_step(model, data)
            probe.record({n: getattr(data, n)[None] for n in ("qpos", "qvel", "qfrc_applied")})
        history = probe.history()
    forces = [history.frame(0, step).contacts.normal_force.sum() for step in (99, 199)]
    assert forces == pytest.approx([20 + 9.81, 20 + 5 * 9.81], rel=0.02)
    assert bs.cross_check(history, 0, 50).gap.max() < 1e-9


VARIANTS = mujoco.MjModel.from_xml_string("""<mujoco><asset>
<mesh name="small" builtin="sphere" params="1" scale=".1 .1 .1"/>
<mesh name="large" builtin="sphere" params="1" scale=".2 .2 .2"/></asset><worldbody>
<geom name="floor" type="plane" size="0 0 1"/><site name="eye" pos=".5 0 1" zaxis="0 0 -1" group="5"/>
<body pos="0 0 .09"><freejoint/><geom type="mesh" mesh="small" rgba="0 0 1 1"/>
<geom name="slot" type="mesh" mesh="small" pos=".5 0 0" rgba="1 0 0 1"/></body></worldbody>
<sensor><rangefinder site="eye"/><distance geom1="slot" geom2="floor"/></sensor></mujoco>""")


@pytest.fixture
def variants():
    """The second geom of the body has no mesh in env 0, the small one in 1, the large one in 2."""
    fields = {"geom_dataid": np.array([[-1, 0, -1], [-1, 0, 0], [-1, 0, 1]])}
    with bs.Probe(VARIANTS, dt=0.002, model=fields) as probe:
        for _ in range(3):
            probe.record({"qpos": np.tile(VARIANTS.qpos0, (3, 1))})
        return probe.history().snapshot()


def test_an_unused_mesh_slot_touches_nothing_and_stops_no_ray(variants):
    assert (variants.read("contact(slot)", steps=0) > 0).tolist() == [[False, True, True]]
    distances = variants.read("sensordata", steps=0)[0, :, 0]
    assert distances == pytest.approx([-1, 0.81, 0.71], abs=0.02)
    assert variants.frame(0, 0).contacts.geom.tolist() == [[0, 1]] * variants.frame(0, 0).data.ncon
    assert len(bs.cross_check(variants, 0, 0).steps)


def test_an_unused_mesh_slot_is_not_drawn(variants, show):
    from batchstudio.rendering import page

    for overlays in ([], ["hide_visuals", "contacts"]):
        placed = [
            list(placer.place(frame, Choice.parse(overlays).draw(frame), np.zeros(3), False))
            for placer in [page.Placer(variants.store.origin.models)]
            for frame in (variants.frame(env, 0) for env in (0, 1, 2, 0))
        ]
        meshes = [[m.asset for m, _ in each if m.kind == page.MeshKind.ASSET] for each in placed]
        assert meshes == [[0], [0, 0], [0, 1], [0]]
    window = show(variants)
    for env in (1, 0, 2, 0):
        window.controls.select(env)
        window.frame(5)
        for model, data in ((each.model, each.data) for each in (window.viewer, window.handle)):
            mujoco.mj_forward(model, data)
            assert (2 in data.contact.geom) == (env != 0)


def test_a_page_has_each_envs_own_mesh(variants, tmp_path, monkeypatch):
    from batchstudio.rendering import page

    shapes, shape = [], page._shape
    monkeypatch.setattr(page, "_shape", lambda *given: shapes.append(shape(*given)) or shapes[-1])
    bs.render(variants, tmp_path / "a.html", envs=[2])
    assert sorted(each.extents.max() for each in shapes) == pytest.approx([0.2, 0.4], rel=0.1)


@pytest.mark.parametrize(
    ("version", "margins"), [("3.3.0", [0.02, 0.04]), ("3.11.0", [0.03, 0.05])]
)
def test_each_envs_margin_keeps_the_meaning_of_the_version_that_stored_it(
    tmp_path, version, margins
):
    model = BALL.__copy__()
    model.geom_gap[1] = 0.01
    with bs.Probe(model, dt=0.1, model={"geom_margin": [[0, 0.03], [0, 0.05]]}) as probe:
        probe.record({"qpos": np.zeros((2, 1))})
        probe.history().save(tmp_path / "old")
    header = tmp_path / "old/zarr.json"
    group = json.loads(header.read_text())
    group["attributes"]["batchstudio"]["mujoco_version"] = version
    header.write_text(json.dumps(group))
    bs.open(tmp_path / "old").save(tmp_path / "copy")
    for history in (bs.open(tmp_path / "old"), bs.open(tmp_path / "copy")):
        found = [history.frame(env).model.geom_margin[1] for env in (0, 1)]
        assert found == pytest.approx(margins)


def test_a_cause_is_the_model_that_an_env_failed_with():
    random = np.random.default_rng(0)
    first = random.uniform(1, 2, 200)
    fails = first > 1.8
    with bs.Probe(BALL, "causes", 1.0, 0.1, model=masses(*first)) as probe:
        probe.record({"qpos": np.zeros((200, 1))}, done=fails)
        probe.set_models(masses(*random.uniform(1, 2, fails.sum())), fails)
        probe.record({"qpos": np.zeros((200, 1))}, done=np.zeros(200))
        (cause,) = probe.history().causes()
    assert (cause.field, cause.failing) == ("body_mass", pytest.approx(first[fails].mean()))


def test_a_tape_says_which_row_is_next():
    data = {"qpos": jnp.zeros((2, 1))}
    with bs.Probe(BALL, "taped models", 5.0, 0.1, answer_every=8) as probe:

        @functools.partial(jax.jit, donate_argnums=0)
        def three_steps(tape):
            return jax.lax.fori_loop(0, 3, lambda _, tape: probe.write(tape, data), tape)

        tape = three_steps(probe.init(data))
        with pytest.raises(bs.Error, match="as tape="):
            probe.set_models(masses(4), [1])
        probe.set_models(masses(4), jnp.array([1]), tape=tape)
        assert mass_table(probe.history(three_steps(tape))) == [[1, 1]] * 3 + [[1, 4]] * 3


@pytest.mark.parametrize(
    ("fields", "envs", "message"),
    [
        ({"body_mas": np.ones((4, 2))}, None, "no field 'body_mas'.*Did you mean 'body_mass'"),
        (
            {"body_mass": np.ones((4, 3))},
            None,
            r"shape \(4, 3\), but this model calls for \(envs, 2\)",
        ),
        (masses(1, 2), [0], "values for 2 envs, but 1"),
        (masses(1), [4], "0 to 3"),
        (masses(1), [0.5], "whole numbers"),
        ({"body_mass": [["a", "b"]]}, [0], "array of numbers"),
        ([1], None, "as a dict"),
    ],
)
def test_bad_fields_are_refused_and_change_nothing(fields, envs, message):
    with bs.Probe(BALL, "strict") as probe:
        probe.record({"qpos": np.zeros((4, 1))})
        with pytest.raises(bs.Error, match=message):
            probe.set_models(fields, envs)
        probe.record({"qpos": np.zeros((4, 1))})
        assert mass_table(probe.history()) == [[1] * 4] * 2


def test_only_a_recording_with_changes_has_that_group(tmp_path):
    with bs.Probe(BALL, "formats") as probe:
        for step in range(4):
            if step == 2:
                probe.set_models(masses(2), [1])
            probe.record({"qpos": np.zeros((2, 1))})
        has_changes = []
        for number, (envs, steps) in enumerate([([1], None), ([0], None), ([1], range(2, 4))]):
            probe.history().save(path := tmp_path / str(number), envs, steps)
            has_changes.append((path / "model/changes").exists())
    assert has_changes == [True, False, False]
    changes = zarr.open_group(tmp_path / "0")["model/changes/body_mass"]
    assert [changes[name][:].tolist() for name in ("steps", "envs", "values")] == [
        [2],
        [1],
        [[0, 2]],
    ]
    changes["envs"][:] = 7
    with pytest.raises(bs.Error, match="damaged: the changes of body_mass"):
        bs.open(tmp_path / "0").frame(1).model  # noqa: B018


@pytest.mark.parametrize("with_mjb", [True, False])
def test_a_format_2_recording_still_opens(tmp_path, with_mjb):
    with zipfile.ZipFile(ROOT / "tests/history/recording/format2.zip") as archive:
        archive.extractall(tmp_path)
    if not with_mjb:
        zarr.open_array(tmp_path / "model/mjb")[8:16] = 99
    history = bs.open(tmp_path)
    assert mass_table(history) == [[1, 2], [1, 2], [1, 5], [1, 5]]
    assert history.read("qpos", 1).ravel().tolist() == [0, 1, 2, 3]

"""Body colours, against MuJoCo's own visualiser."""

import colorsys

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from tests.support import scenes


def by_mujoco(model, data):
    """Returns the island colours of the geoms that are drawn and that move."""
    scene, options = mujoco.MjvScene(model, 500), mujoco.MjvOption()
    options.flags[mujoco.mjtVisFlag.mjVIS_ISLAND], options.geomgroup[:] = True, 1
    mujoco.mjv_updateScene(model, data, options, None, mujoco.MjvCamera(), 7, scene)
    drawn = [g for g in scene.geoms[: scene.ngeom] if g.objtype == mujoco.mjtObj.mjOBJ_GEOM]
    moving = model.body_treeid[model.geom_bodyid] >= 0
    return {g.objid: g.rgba.tobytes() for g in drawn if moving[g.objid]}


def colours(history, mode, **settings):
    return bs.overlays.draw(history.frame(0), [mode], **settings).geom_rgba


@pytest.mark.parametrize("islands", ["enable", "disable"])
def test_island_colours_are_mujocos_byte_for_byte(islands):
    xml = scenes.YARD.replace("<asset>", f'<option><flag island="{islands}"/></option><asset>')
    history, _ = scenes.stepped(mujoco.MjModel.from_xml_string(xml), 30, every=10)
    model, ours = mujoco.MjModel.from_xml_string(scenes.YARD), colours(history, "island")
    data = mujoco.MjData(model)
    data.qpos = history.frame(0).data.qpos
    mujoco.mj_forward(model, data)
    expected = by_mujoco(model, data)
    assert data.nisland > 4
    assert {geom: ours[geom].tobytes() for geom in expected} == expected
    assert np.ptp(ours[[model.geom("floor").id, model.geom("mark").id], :3]) == 0


def test_sleeping_trees_have_mujocos_colours_at_its_scales_and_are_dimmer_at_ours():
    xml = scenes.YARD.replace("<asset>", '<option><flag sleep="enable"/></option><asset>')
    model = mujoco.MjModel.from_xml_string(xml)
    _, data = scenes.stepped(model, 1, every=1000)
    history = bs.from_arrays(
        model, qpos=[data.qpos], qvel=[data.qvel], tree_asleep=[data.tree_asleep]
    )
    under, over = (model.body_treeid[model.body(name).id] for name in ("under", "over"))
    assert (data.tree_asleep[under], data.tree_asleep[over]) == (over, under)
    assert (data.tree_asleep < 0).any()
    ours = colours(history, "island", sleep_value=0.6, sleep_saturation=0.7)
    expected = by_mujoco(model, data)
    assert {geom: ours[geom].tobytes() for geom in expected} == expected

    for mode in ("island", "instance", "semantic"):
        awake, asleep = (colours(history, mode, sleep=on) for on in (False, True))
        before, after = (
            colorsys.rgb_to_hsv(*c[model.geom("over").id, :3]) for c in (awake, asleep)
        )
        assert np.divide(after, before) == pytest.approx([1, 0.9, 0.35], rel=1e-4)
        assert (awake[model.geom("flier").id] == asleep[model.geom("flier").id]).all()


def test_instances_all_differ_and_classes_match(yard):
    model = yard.frame(0).model
    instance, semantic = colours(yard, "instance"), colours(yard, "semantic")
    assert len(np.unique(instance, axis=0)) == model.nbody
    classes = {}
    for geom in range(model.ngeom):
        classes.setdefault(semantic[geom].tobytes(), set()).add(model.geom(geom).name)
    cranes = {f"{part}{copy}" for part in ("boom", "paint", "hook") for copy in "01"}
    assert sorted(classes.values(), key=sorted) == [
        {"ball", "flier"},
        {"bell", "cab"},
        cranes,
        {"drone"},
        {"floor"},
        {"mark", "rock"},
        {"over", "under"},
    ]


def test_hiding_visuals_leaves_what_collides_and_the_model_alone(yard):
    model = yard.frame(0).model
    before = model.geom_rgba.copy()
    for names in (["hide_visuals"], ["hide_visuals", "instance"]):
        rgba = bs.overlays.draw(yard.frame(0), names).geom_rgba
        assert [model.geom(g).name for g in np.flatnonzero(rgba[:, 3] == 0)] == ["paint0", "paint1"]
    assert (model.geom_rgba == before).all()

"""Adds a stored model's height fields, textures, materials, skins and flexes to a spec."""

import mujoco
import numpy as np

from batchstudio.history.model.model_arrays import StoredModel


def add_assets(spec: mujoco.MjSpec, stored: StoredModel) -> None:
    """Adds every asset except the meshes, which have a module of their own."""
    for index in stored.ids("hfield"):
        _add_height_field(spec, stored, index)
    for index in stored.ids("tex"):
        _add_texture(spec, stored, index)
    for index in stored.ids("mat"):
        spec.add_material().name = stored.spec_name("mat", index)
    for index in stored.ids("skin"):
        _add_skin(spec, stored, index)
    for index in stored.ids("flex"):
        _add_flex(spec, stored, index)


def _add_height_field(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> None:
    field = spec.add_hfield()
    field.name = stored.spec_name("hfield", index)
    stored.copy_to(field, index, nrow="hfield_nrow", ncol="hfield_ncol")
    field.size = np.fmax(stored["hfield_size"][index], 1e-9)
    heights = stored.rows("hfield_data", stored["hfield_adr"][index], field.nrow * field.ncol)
    field.userdata = heights.tolist()


def _add_texture(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> None:
    texture = spec.add_texture()
    texture.name = stored.spec_name("tex", index)
    texture.type = mujoco.mjtTexture(stored["tex_type"][index])
    stored.copy_to(texture, index, width="tex_width", height="tex_height", nchannel="tex_nchannel")
    size = texture.width * texture.height * texture.nchannel
    texture.data = stored.rows("tex_data", stored["tex_adr"][index], size).tobytes()


def _add_skin(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> None:
    def flat(field: str, part: str) -> list[float]:
        start, count = stored[f"skin_{part}adr"][index], stored[f"skin_{part}num"][index]
        return stored.rows(field, start, count).ravel().tolist()

    skin = spec.add_skin()
    skin.name = stored.spec_name("skin", index)
    skin.vert = flat("skin_vert", "vert")
    skin.face = flat("skin_face", "face")
    if (start := stored["skin_texcoordadr"][index]) >= 0:
        count = stored["skin_vertnum"][index]
        skin.texcoord = stored.rows("skin_texcoord", start, count).ravel().tolist()
    skin.bodyname = [stored.spec_name("body", int(i)) for i in flat("skin_bonebodyid", "bone")]
    skin.bindpos = flat("skin_bonebindpos", "bone")
    skin.bindquat = flat("skin_bonebindquat", "bone")
    starts, counts = flat("skin_bonevertadr", "bone"), flat("skin_bonevertnum", "bone")
    bones = [(int(start), int(count)) for start, count in zip(starts, counts, strict=True)]
    skin.vertid = [stored.rows("skin_bonevertid", *bone).tolist() for bone in bones]
    skin.vertweight = [stored.rows("skin_bonevertweight", *bone).tolist() for bone in bones]


def _add_flex(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> None:
    """Adds a flex whose vertices are fixed to bodies, without its elasticity."""
    flex = spec.add_flex()
    flex.name = stored.spec_name("flex", index)
    # The order of a flex's edges is the compiler's choice, so no array is written afterwards.
    settings = (
        *("dim", "radius", "rgba", "group", "flatskin", "edgestiffness", "edgedamping"),
        *("contype", "conaffinity", "condim", "priority", "friction", "solmix", "solref", "solimp"),
        *("margin", "gap", "selfcollide", "activelayers", "internal", "passive"),
        *("adhesion", "adhesionside", "ipc"),
    )
    stored.copy_to(flex, index, **{setting: f"flex_{setting}" for setting in settings})
    vertices = stored["flex_vertadr"][index], stored["flex_vertnum"][index]
    bodies = stored.rows("flex_vertbodyid", *vertices)
    flex.vertbody = [stored.spec_name("body", body) for body in bodies]
    if not stored["flex_centered"][index]:
        flex.vert = stored.rows("flex_vert", *vertices).ravel().tolist()
    corners = stored["flex_elemdataadr"][index], int(stored["flex_elemnum"][index]) * (flex.dim + 1)
    flex.elem = stored.rows("flex_elem", *corners).tolist()
    if (start := stored["flex_texcoordadr"][index]) < 0:
        return
    # Older versions have one pair of texture coordinates for each vertex.
    indexed = "flex_elemtexcoord" in stored
    indices = stored.rows("flex_elemtexcoord" if indexed else "flex_elem", *corners)
    if hasattr(flex, "elemtexcoord"):
        flex.texcoord = stored.rows("flex_texcoord", start, indices.max() + 1).ravel().tolist()
        flex.elemtexcoord = indices.tolist()
    else:
        coordinates = np.zeros((len(bodies), 2))
        coordinates[stored.rows("flex_elem", *corners)] = stored["flex_texcoord"][start + indices]
        flex.texcoord = coordinates.ravel().tolist()

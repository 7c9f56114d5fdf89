"""Finds the robot in a model: the articulation with the most degrees of freedom, or else a prop."""

from typing import Any

import numpy as np

from batchstudio.overlays import anatomy


@anatomy.per_model
def torso(model: Any) -> int:
    """Returns the robot's first moving body."""
    firsts = model.dof_bodyid[model.tree_dofadr]
    return int(
        firsts[np.argmax(model.tree_dofnum + model.nv * anatomy.of(model).articulated[firsts])]
    )


def crown(model: Any, data: Any) -> tuple[float, float, float]:
    """Returns the point over the torso that is level with the centre of the robot's top geom."""
    body, heights = _torso_and_heights(model)
    x, y, z = data.xpos[body].tolist()
    return x, y, max([z, *data.geom_xpos.take(heights).tolist()])


@anatomy.per_model
def _torso_and_heights(model: Any) -> tuple[int, np.ndarray]:
    """The heights are the places of the robot's geoms' z in `geom_xpos`, flattened."""
    own = model.body_treeid[model.geom_bodyid] == model.body_treeid[torso(model)]
    return torso(model), 3 * np.flatnonzero(own) + 2

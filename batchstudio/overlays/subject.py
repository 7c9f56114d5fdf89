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


def crown(model: Any, data: Any) -> np.ndarray:
    """Returns the point over the torso that is level with the centre of the robot's top geom."""
    place = data.xpos[torso(model)].copy()
    place[2] = max([place[2], *data.geom_xpos[_geoms(model), 2].tolist()])
    return place


@anatomy.per_model
def _geoms(model: Any) -> np.ndarray:
    return np.flatnonzero(model.body_treeid[model.geom_bodyid] == model.body_treeid[torso(model)])

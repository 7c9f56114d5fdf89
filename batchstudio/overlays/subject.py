"""Finds the robot in a model: the kinematic tree with the most degrees of freedom."""

from typing import Any

import numpy as np


def torso(model: Any) -> int:
    """Returns the robot's first moving body."""
    return int(model.dof_bodyid[model.tree_dofadr[np.argmax(model.tree_dofnum)]])


def crown(model: Any, data: Any) -> np.ndarray:
    """Returns the point over the torso that is level with the centre of the robot's top geom."""
    body = torso(model)
    own = model.body_treeid[model.geom_bodyid] == model.body_treeid[body]
    x, y, z = data.xpos[body]
    return np.array([x, y, data.geom_xpos[own, 2].max(initial=z)])

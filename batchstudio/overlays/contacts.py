"""The `contacts` overlay."""

from typing import Any

import numpy as np

from batchstudio.history.frame import Frame
from batchstudio.overlays import anatomy
from batchstudio.overlays.canvas import Canvas

YELLOW = (1.0, 0.9, 0.05, 1.0)
# The arrow of a force that bears all that moves, in the model's mean body sizes.
_WEIGHT_LENGTH = 6.0
_EARTH = 9.81


def draw(frame: Frame, canvas: Canvas) -> None:
    """Draws each normal force from its contact, as it acts on the body that moves."""
    # The nominal model's scale, so that the arrows of different envs can be compared.
    contacts, model = frame.contacts, frame._origin.models.nominal
    second_is_still = model.body_treeid[model.geom_bodyid[contacts.geom[:, 1]]] < 0
    lengths = canvas._settings.contact_scale * _metres_per_newton(model) * contacts.normal_force
    tips = contacts.pos + np.where(second_is_still, -lengths, lengths)[:, None] * contacts.normal
    canvas.arrow(contacts.pos, tips, 0.09 * model.stat.meansize, YELLOW)
    if contacts.source != frame._origin.backend:
        canvas._notes.append("The contacts are C MuJoCo's, for the same state.")


@anatomy.per_model
def _metres_per_newton(model: Any) -> float:
    mass = model.body_mass[model.body_treeid >= 0].sum() or 1.0
    gravity = np.linalg.norm(model.opt.gravity) or _EARTH
    return _WEIGHT_LENGTH * model.stat.meansize / (mass * gravity)

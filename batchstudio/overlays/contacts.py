"""The `contacts` overlay: an arrow for the normal force of each contact."""

import mujoco
import numpy as np

from batchstudio.history.frame import Frame
from batchstudio.overlays import anatomy
from batchstudio.overlays.canvas import Canvas

YELLOW = (1.0, 0.9, 0.05, 1.0)
# The arrow length for a force equal to the weight of all moving bodies, in mean body sizes.
_WEIGHT_LENGTH = 6.0
_EARTH_GRAVITY = 9.81


def draw(frame: Frame, canvas: Canvas) -> None:
    """Draws each normal force from its contact, as it acts on the body that moves."""
    # The scale comes from the nominal model, so that the arrows of different envs can be compared.
    contacts = frame.contacts
    model = frame.nominal_model
    second_is_static = model.body_treeid[model.geom_bodyid[contacts.geom[:, 1]]] < 0
    lengths = canvas.settings.contact_scale * metres_per_newton(model) * contacts.normal_force
    tips = contacts.pos + np.where(second_is_static, -lengths, lengths)[:, None] * contacts.normal
    canvas.arrow(contacts.pos, tips, 0.09 * anatomy.body_size(model), YELLOW)
    if contacts.source != frame.backend:
        canvas.note("The contacts are C MuJoCo's, for the same state.")
    if frame.origin.has_ghost:
        canvas.note("The ghost has no arrows. Plot the contact force to compare the two.")
    if contacts.note:
        canvas.note(contacts.note)


@anatomy.per_model
def metres_per_newton(model: mujoco.MjModel) -> float:
    mass = model.body_mass[model.body_treeid >= 0].sum() or 1.0
    gravity = np.linalg.norm(model.opt.gravity) or _EARTH_GRAVITY
    return float(_WEIGHT_LENGTH * anatomy.body_size(model) / (mass * gravity))

"""Adds motors to a solver's model, for the joints that are driven by a force.

Newton gives MuJoCo a joint's effort as `qfrc_applied`, whether an explicit actuator has computed it
or the policy itself. As a motor's `ctrl` it has the same effect, and the checks of actuators, the
measures of effort and the overlays then know that it drives the joint.
"""

from collections.abc import Mapping

import mujoco
import numpy as np

from batchstudio.history.model import model_arrays, rebuilder
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import nominal_field
from batchstudio.history.schema import labels
from batchstudio.trainers.newton import names

_ONE_MOTOR = """
<mujoco>
  <worldbody><body><joint name="joint"/><geom size="1"/></body></worldbody>
  <actuator><motor joint="joint"/></actuator>
</mujoco>
"""


def with_motors(model: mujoco.MjModel, limits: Mapping[int, float]) -> mujoco.MjModel:
    """Returns the model with one more actuator for each of some hinges and slides.

    `limits` has the largest force of each by the joint's id, or infinity.
    """
    if not limits:
        return model
    joints, forces = np.array(list(limits)), np.array(list(limits.values()))
    fields = model_arrays.needed_fields(model)
    for name, row in model_arrays.needed_fields(mujoco.MjModel.from_xml_string(_ONE_MOTOR)).items():
        if name.startswith("actuator_"):
            fields[name] = np.concatenate([fields[name], row.repeat(len(joints), axis=0)])
        elif name in ("nu", "nactuator"):
            fields[name] = fields[name] + len(joints)
    added, is_limited = slice(-len(joints), None), np.isfinite(forces)
    fields["actuator_trnid"][added, 0] = joints
    fields["actuator_forcelimited"][added] = is_limited
    fields["actuator_forcerange"][added] = np.where(is_limited, forces, 0)[:, None] * [-1, 1]
    # A joint's own limit does not apply to `qfrc_applied`, but would to a motor.
    fields["jnt_actfrclimited"] = model.jnt_actfrclimited * ~np.isin(np.arange(model.njnt), joints)
    fields |= names.as_fields(model, {"actuator": _names_with_motors(model, joints)})
    arrays = model_arrays.ModelArrays(
        mujoco.__version__, fields, model_arrays.installed_enums(), {}
    )
    made = rebuilder.rebuild(arrays).model
    made.actuator_acc0[added] = 0
    return made


def padded(model: mujoco.MjModel, fields: Fields) -> Fields:
    """Returns `[envs, ...]` fields of the model that `with_motors` has made, given the other's."""
    found = dict(fields)
    for name, values in fields.items():
        if name.startswith("actuator_"):
            found[name] = np.repeat(nominal_field(model, name)[None], len(values), axis=0)
            found[name][:, : values.shape[1]] = values
    return {name: values.astype(fields[name].dtype) for name, values in found.items()}


def _names_with_motors(model: mujoco.MjModel, joints: np.ndarray) -> list[str]:
    """A motor has its joint's name. A servo that had that name says what it is."""
    motors = [labels.name_of(model, "joint", joint) for joint in joints.tolist()]
    own = [
        f"{name}_{'position' if bias[1] else 'velocity'}" if name in motors else name
        for name, bias in zip(
            labels.given_names(model, "actuator"), model.actuator_biasprm, strict=True
        )
    ]
    return names.numbered(own + motors)

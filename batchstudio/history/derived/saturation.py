"""Each actuator's effort as a share of its tightest force limit."""

import mujoco
import numpy as np

from batchstudio.history.model.models import Fields, Models
from batchstudio.history.schema import labels

_JOINT = (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))
_TENDON = int(mujoco.mjtTrn.mjTRN_TENDON)
_SCALAR_JOINTS = (int(mujoco.mjtJoint.mjJNT_SLIDE), int(mujoco.mjtJoint.mjJNT_HINGE))


def of(models: Models, fields: Fields, force: np.ndarray, qfrc: np.ndarray) -> np.ndarray:
    """Returns `[rows, actuators]`, from 0 to 1.

    An actuator's limits are its own force range, those of its joints and its tendon, and for a
    motor the force that its control range allows.

    Args:
        models: The envs' models.
        fields: The randomised fields of each row.
        force: `actuator_force` of each row.
        qfrc: `qfrc_actuator` of each row.
    """
    model = models.nominal
    outputs = labels.force_outputs(model)
    if not len(outputs):
        return np.zeros_like(force)
    starts = np.cumsum(outputs) - outputs
    effort = np.where(outputs > 1, np.sqrt(np.add.reduceat(force**2, starts, 1)), force[:, starts])

    def ranges(name: str) -> np.ndarray:
        return models.per_row(name, fields)

    found = _share(effort, ranges("actuator_forcerange"), model.actuator_forcelimited)
    controls = getattr(model, "actuator_ctrladr", np.arange(len(outputs)))
    if model.nu:
        of_controls = (
            ranges("actuator_ctrlrange")[:, controls] * ranges("actuator_gainprm")[..., :1]
        )
        is_limited = _is_motor(model) & (model.actuator_ctrllimited[controls] != 0)
        found = np.maximum(found, _share(effort, np.sort(of_controls), is_limited))

    is_limited = (model.jnt_actfrclimited != 0) & np.isin(model.jnt_type, _SCALAR_JOINTS)
    by_joint = _share(qfrc[:, model.jnt_dofadr], ranges("jnt_actfrcrange"), is_limited)
    for actuator, (target, _) in enumerate(model.actuator_trnid.tolist()):
        kind = model.actuator_trntype[actuator]
        shares = [by_joint[:, target]] if kind in _JOINT else []
        if kind == _TENDON:
            shares = [by_joint[:, joint] for joint in _joints_of_tendon(model, target)]
        if kind == _TENDON and hasattr(model, "tendon_actfrclimited"):
            together = (model.actuator_trntype == _TENDON) & (model.actuator_trnid[:, 0] == target)
            limits = ranges("tendon_actfrcrange")[:, target], model.tendon_actfrclimited[target]
            shares.append(_share(effort[:, together].sum(axis=1), *limits))
        found[:, actuator] = np.max([found[:, actuator], *shares], axis=0)
    return found.astype(force.dtype)


def _share(effort: np.ndarray, ranges: np.ndarray, is_limited: np.ndarray) -> np.ndarray:
    """Returns each effort as a share of the end of its range that has the same sign."""
    limit = np.where(effort > 0, ranges[..., 1], ranges[..., 0])
    applies = (is_limited != 0) & (limit * effort > 0)
    return np.minimum(np.where(applies, effort / np.where(applies, limit, 1), 0), 1)


def _is_motor(model: mujoco.MjModel) -> np.ndarray:
    """Returns whether each actuator's force is its control times a constant, perhaps filtered."""
    follows = [int(getattr(mujoco.mjtDyn, f"mjDYN_{n}")) for n in ("NONE", "FILTER", "FILTEREXACT")]
    clamps = not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL)
    return (
        (model.actuator_gaintype == int(mujoco.mjtGain.mjGAIN_FIXED))
        & (model.actuator_biastype == int(mujoco.mjtBias.mjBIAS_NONE))
        & np.isin(model.actuator_dyntype, follows)
        & clamps
    )


def _joints_of_tendon(model: mujoco.MjModel, tendon: int) -> list[int]:
    """Returns the joints of a fixed tendon. A spatial one has none."""
    wraps = model.tendon_adr[tendon] + np.arange(model.tendon_num[tendon])
    return model.wrap_objid[
        wraps[model.wrap_type[wraps] == int(mujoco.mjtWrap.mjWRAP_JOINT)]
    ].tolist()

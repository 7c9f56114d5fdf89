"""Plain measurements on a driver's own rows. They use nothing of batchstudio's."""

import mujoco
import numpy as np


def episode_length(rows):
    """Returns the steps of all envs over the episodes that failed."""
    return rows["failed"].size / max(rows["failed"].sum(), 1)


def gain(command, velocity):
    """Returns the slope of a velocity over its command."""
    return (command * velocity).sum() / (command**2).sum()


def base_velocity(rows):
    """Returns (forward, left, turn) of a robot whose first joint is free."""
    w, x, y, z = np.moveaxis(rows["qpos"][..., 3:7], -1, 0)
    yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    local = (rows["qvel"][..., 0] + 1j * rows["qvel"][..., 1]) * np.exp(-1j * yaw)
    return np.stack([local.real, local.imag, rows["qvel"][..., 5]], axis=-1)


def slip(feet, radius, dt=0.02):
    """Returns each foot's median speed while it is on the floor, from `[steps, envs, feet, 3]`."""
    speed = np.linalg.norm(np.diff(feet[..., :2], axis=0), axis=-1) / dt
    is_down = feet[..., 2] < radius
    return np.nanmedian(np.where(is_down[1:] & is_down[:-1], speed, np.nan), axis=(0, 1))


def depths(model, poses, geoms=None):
    """Returns each pose's deepest contact in metres, or that between two geoms, by their names."""
    data, found = mujoco.MjData(model), []
    for data.qpos in poses:
        mujoco.mj_forward(model, data)
        wanted = [
            -contact.dist
            for contact in data.contact
            if geoms is None or {model.geom(each).name for each in contact.geom} == set(geoms)
        ]
        found.append(max(wanted, default=0.0))
    return np.array(found)


def targets_outside(rows):
    """Returns the share of position targets that lie outside the range of their joints."""
    model = rows["model"]
    low, high = model.jnt_range[model.actuator_trnid[:, 0]].T
    return ((rows["ctrl"] < low) | (rows["ctrl"] > high)).mean()


def over_the_rest(rows, term, terms):
    """Returns the mean size of one reward term over that of all others together."""
    sizes = {name: np.abs(rows[name]).mean() for name in terms}
    return sizes.pop(term) / sum(sizes.values())

"""The adapter for MJX's JAX engine, with the private names of MJX that it needs."""

import dataclasses
import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx
from mujoco.mjx._src import io as mjx_io

from batchstudio import errors
from batchstudio.base.recipe import Buffers
from batchstudio.steppers.engines import engine
from batchstudio.steppers.engines.engine import ContactSlots

# What MJX lacks and MuJoCo Warp has, recognised by a word in MJX's error message.
_IN_WARP = re.compile("collisions|Flex|Contact sensor|margin|fluid|mjTRN|condim", re.IGNORECASE)


class MjxEngine(engine.DeviceEngine):
    """MJX with `impl="jax"`."""

    name = "mjx"
    impl = "jax"

    def put(self, model: mujoco.MjModel, data: mujoco.MjData) -> tuple[mjx.Model, mjx.Data]:
        try:
            mjx_model = mjx.put_model(model, impl=self.impl)
            return mjx_model, engine.with_state(mjx.make_data(model, impl=self.impl), data)
        except NotImplementedError as error:
            raise unsupported_model_error(error) from error

    def ignored(self, model: mujoco.MjModel) -> list[str]:
        ignored = [(feature, "--backend=mujoco") for feature in missing_physics(model)]
        if model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP):
            ignored.append(("sleep", "--backend=warp"))
        return [
            f"The model uses {feature}, which the mjx backend ignores. {other} has it."
            for feature, other in ignored
        ]

    def sized(
        self, model: mujoco.MjModel, data: mjx.Data, num_envs: int, buffers: Buffers
    ) -> mjx.Data:
        if buffers != Buffers():
            raise errors.Error(
                "--naconmax and --njmax are for --backend=warp. The mjx backend has a slot for "
                "every contact that can happen."
            )
        return data

    def options(self, mjx_model: mjx.Model) -> dict[str, Any]:
        return option_fields(mjx_model)

    def forward(
        self, model: mujoco.MjModel, mjx_model: mjx.Model, row: dict[str, jax.Array], count: int
    ) -> mjx.Data:
        return mjx.forward(mjx_model, mjx.make_data(model, impl=self.impl).replace(**row))

    def slots(self, batch: mjx.Data) -> ContactSlots:
        def of_env(data: Any, index: jax.Array) -> ContactSlots:
            contact = data._impl.contact
            forces = jnp.pad(data._impl.efc_force, (0, 10))
            return ContactSlots(
                active=contact.dist < contact.includemargin,
                row=jnp.full(contact.dist.shape, index),
                dist=contact.dist,
                geom=contact.geom,
                pos=contact.pos,
                frame=contact.frame,
                dim=contact.dim,
                friction=contact.friction,
                rows=forces[contact.efc_address[:, None] + np.arange(10)],
                adhesion=jnp.zeros_like(contact.dist),
            )

        by_env = jax.vmap(of_env)(batch, jnp.arange(len(batch.time)))
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), by_env)


def missing_physics(model: mujoco.MjModel) -> list[str]:
    """Returns the features of a model that MJX accepts but leaves out, and that C MuJoCo has."""
    groups = model.actuator_group.tolist()
    has_fluid = model.opt.density > 0 or model.opt.viscosity > 0
    uses = {
        "actuator delay": [model.actuator_delay],
        "an actuator's actearly": [model.actuator_actearly[model.actuator_actnum > 0]],
        "an actuator's armature": [model.actuator_armature],
        "an actuator's damping": [model.actuator_damping, model.actuator_dampingpoly],
        "actuatorgroupdisable": [g >= 0 and model.opt.disableactuator >> g & 1 for g in groups],
        "polynomial damping": [model.dof_dampingpoly, model.tendon_dampingpoly],
        "polynomial stiffness": [model.jnt_stiffnesspoly, model.tendon_stiffnesspoly],
        "the ellipsoid fluid model": [has_fluid and model.geom_fluid[:, 0]],
        "adhesion": [model.flg_adhesion],
        "surface velocity": [model.flg_surfacevel],
        "the noslip solver": [model.opt.noslip_iterations],
        "sensor delay": [model.sensor_delay],
        "a sensor's interval": [model.sensor_interval[:, 0]],
        "engine plugins": [model.actuator_plugin >= 0, model.body_plugin >= 0],
    }
    return [feature for feature, values in uses.items() if any(map(np.any, values))]


@functools.cache
def use_local_devices() -> None:
    """Patches MJX to put models and data on this process's first device.

    By default it uses the first device of all processes, which only one process can use.
    """
    resolve = mjx_io._resolve_device
    mjx_io._resolve_device = lambda impl: jax.local_devices(backend=resolve(impl).platform)[0]


def option_fields(mjx_model: mjx.Model) -> dict[str, Any]:
    """Returns the fields of an `mjx.Model`'s `opt` by dotted name, for any `impl`."""
    return {
        f"{prefix}.{field.name}": getattr(part, field.name)
        for prefix, part in (("opt", mjx_model.opt), ("opt._impl", mjx_model.opt._impl))
        for field in dataclasses.fields(part)
        if field.name != "_impl"
    }


def unsupported_model_error(error: NotImplementedError) -> errors.Error:
    """Returns our error for a model that MJX has refused."""
    feature = engine.feature_in(error)
    fix = "Try --backend=mujoco, which steps it in C MuJoCo"
    if _IN_WARP.search(feature):
        fix = "Try --backend=warp, which has it, or --backend=mujoco for C MuJoCo"
    change = 'use solver="Newton" or "CG"' if "mjSOL" in feature else "take it out of the model"
    return errors.Error(
        f"The model uses a feature that the mjx backend lacks: {feature}. {fix}. "
        f"To run on MJX, {change}."
    )

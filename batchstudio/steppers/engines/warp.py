"""The adapter for MuJoCo Warp, through MJX's `impl="warp"`.

All envs share one pool of contacts, so some leaves of its data have no env axis.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from jax.extend import core
from mujoco import mjx
from mujoco.mjx import warp as mjx_warp

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.base.recipe import Buffers
from batchstudio.history.model import mujoco_log
from batchstudio.history.ring import jax_devices
from batchstudio.history.schema import state
from batchstudio.steppers.engines import engine, warp_patches
from batchstudio.steppers.engines.engine import ContactSlots
from batchstudio.steppers.engines.mjx import option_fields

# The limits of the trial run in C MuJoCo that `estimated_buffers` makes.
_TRIAL_SECONDS = 2.0
_TRIAL_STEPS = 600
_HEADROOM = 2
# Warp's wheel is built for CUDA 13, and JAX's for CUDA 12, which older drivers run.
_MIN_DRIVER = 580


class WarpEngine(engine.DeviceEngine):
    """MuJoCo Warp. Where there is no NVIDIA GPU, it runs slowly on the CPU."""

    name = "warp"
    impl = "warp"
    opaque = True

    def __init__(self) -> None:
        validation.require_extra("warp", "The warp backend", "warp")
        warp_patches.apply()
        self._types: Any = mjx_warp.mjwp_types

    def check_device(self) -> None:
        import warp

        if jax.default_backend() == "gpu" and not warp.is_cuda_available():
            raise errors.Error(
                f"Warp {warp.__version__} cannot use this GPU, although JAX can. It needs NVIDIA's "
                f"driver {_MIN_DRIVER} or later, and this one is {jax_devices.driver_version()}. "
                "Update the driver, or use --backend mjx."
            )

    def put(self, model: mujoco.MjModel, data: mujoco.MjData) -> tuple[mjx.Model, mjx.Data]:
        try:
            mjx_model = mjx.put_model(model, impl=self.impl)
            return mjx_model, engine.with_state(mjx.make_data(model, impl=self.impl), data)
        except (NotImplementedError, ValueError) as error:
            feature = engine.feature_in(error)
            raise errors.Error(
                f"The model uses a feature that the warp backend lacks: {feature}. Try "
                "--backend=mujoco, which steps it in C MuJoCo. To run on Warp, take it out of the "
                "model."
            ) from error

    def ignored(self, model: mujoco.MjModel) -> list[str]:
        text = 'The model has a body with sleep="init", which the warp backend starts awake.'
        return [text] if engine.has_body_asleep(model) else []

    def sized(
        self, model: mujoco.MjModel, data: mjx.Data, num_envs: int, buffers: Buffers
    ) -> mjx.Data:
        """Returns the data with its buffers sized for the batch.

        The user's sizes come first, then sizes that the task has chosen. Warp's defaults fit only
        one env, so they are enlarged.
        """
        own, default = data._impl, _blank(model)._impl
        contacts, rows = estimated_buffers(model)
        naconmax = contacts * num_envs if own.naconmax == default.naconmax else own.naconmax
        njmax = rows if own.njmax == default.njmax else own.njmax
        return _resized(model, data, buffers.naconmax or naconmax, buffers.njmax or njmax)

    def forward(
        self, model: mujoco.MjModel, mjx_model: mjx.Model, row: dict[str, jax.Array], count: int
    ) -> mjx.Data:
        # One env is cheap, so it gets buffers large enough to show contacts that the batch dropped.
        contacts, rows = (size * (8 if count == 1 else 1) for size in estimated_buffers(model))
        data = _resized(model, _blank(model).replace(**row), count * contacts, rows)
        return mjx.forward(mjx_model, self.woken(data))

    def slots(self, batch: mjx.Data) -> ContactSlots:
        pool: Any = batch._impl
        used = jnp.arange(pool.naconmax) < pool.nacon[0]
        address, world = pool.contact__efc_address, pool.contact__worldid
        forces = jnp.where(address >= 0, pool.efc__force[world[:, None], address], 0.0)
        return ContactSlots(
            active=used & (pool.contact__type & int(self._types.ContactType.CONSTRAINT) != 0),
            row=world,
            dist=pool.contact__dist,
            geom=pool.contact__geom,
            pos=pool.contact__pos,
            frame=pool.contact__frame,
            dim=pool.contact__dim,
            friction=pool.contact__friction,
            rows=jnp.pad(forces, ((0, 0), (0, 10 - address.shape[1]))),
            adhesion=pool.contact__adhesion,
        )

    def options(self, mjx_model: mjx.Model) -> dict[str, Any]:
        return option_fields(mjx_model) | {"_impl.has_fluid": mjx_model._impl.has_fluid}

    def cleared(self, data: mjx.Data) -> mjx.Data:
        # Warp never clears these bits itself.
        return data.tree_replace({"_impl.overflow": jnp.zeros_like(data._impl.overflow)})

    def health(self, data: mjx.Data) -> jax.Array:
        return state.overflow_health(data._impl.overflow, self._types.OverflowType.__members__)

    def remedies(self, data: mjx.Data) -> dict[int, str]:
        return state.overflow_remedies(data._impl.naconmax, data._impl.njmax)

    def deterministic(self, mjx_model: mjx.Model) -> mjx.Model:
        everything = int(self._types.DeterminismType.ALL)
        return mjx_model.tree_replace({"opt._impl.deterministic": everything})

    def channels(self, model: mujoco.MjModel, data: mjx.Data) -> dict[str, Any]:
        return {"tree_asleep": data._impl.tree_asleep} if self.needs_waking(model) else {}

    def shared(self, data: mjx.Data) -> list[Any]:
        names = mjx_warp.types.DATA_NON_VMAP
        leaves = jax.tree.leaves_with_path(data._impl)
        return [leaf for (key, *_), leaf in leaves if key.name in names]

    def narrow_inputs(self, model: mujoco.MjModel, jaxpr: core.Jaxpr) -> core.Jaxpr:
        """Narrows the inputs of Warp's `step` and `forward` to the model and the state.

        They take all of the data, but their results depend only on the state.
        """
        read_parts = [*state.PARTS]
        if self.needs_waking(model):
            read_parts += ["_impl.tree_asleep", "_impl.tree_awake"]

        def rewritten(node: Any) -> Any:
            if type(node) is tuple:
                return tuple(map(rewritten, node))
            if isinstance(node, core.Jaxpr):
                return node.replace(eqns=[narrowed(equation) for equation in node.eqns])
            # Later versions of JAX keep this name only as an alias of `Jaxpr`.
            closed = type(node) is core.ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]
            return node.replace(jaxpr=rewritten(node.jaxpr)) if closed else node

        def narrowed(equation: core.JaxprEqn) -> core.JaxprEqn:
            if not _is_step_or_forward(equation):
                return equation.replace(
                    params={k: rewritten(v) for k, v in equation.params.items()}
                )
            _, (mjx_model, data) = equation.params["in_tree"].unflatten(equation.invars)
            reads = [*jax.tree.leaves(mjx_model), *operator.attrgetter(*read_parts)(data)]
            return equation.replace(invars=reads)

        return rewritten(jaxpr)

    def needs_waking(self, model: mujoco.MjModel) -> bool:
        # A sleeping tree's poses and inertias are not recomputed, so they must be there already.
        return bool(model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP))

    def woken(self, data: mjx.Data) -> mjx.Data:
        asleep = data._impl.tree_asleep
        awake = {"tree_asleep": -1 - mujoco.mjMINAWAKE, "tree_awake": 1}
        return data.tree_replace({f"_impl.{k}": jnp.full_like(asleep, v) for k, v in awake.items()})


@functools.lru_cache(maxsize=1)
def estimated_buffers(model: mujoco.MjModel) -> tuple[int, int]:
    """Returns how many contacts and constraint rows to allow for one env.

    Each is twice the peak that C MuJoCo reaches while the model collapses without control, and at
    least Warp's default.
    """
    data = mujoco.MjData(model)
    contacts = rows = 0
    with mujoco_log.captured_warnings():
        for _ in range(min(math.ceil(_TRIAL_SECONDS / model.opt.timestep), _TRIAL_STEPS)):
            mujoco.mj_step(model, data)
            contacts, rows = max(contacts, data.ncon), max(rows, data.nefc)
    default = _blank(model)._impl
    rows = 16 * math.ceil(_HEADROOM * rows / 16)
    return max(default.naconmax, _HEADROOM * contacts), max(default.njmax, rows)


def _blank(model: mujoco.MjModel, **sizes: int) -> mjx.Data:
    with jax.ensure_compile_time_eval():
        return mjx.make_data(model, impl="warp", **sizes)


def _resized(model: mujoco.MjModel, data: mjx.Data, naconmax: int, njmax: int) -> mjx.Data:
    """Returns data with buffers of these sizes. Those that change are emptied."""
    if (naconmax, njmax) == (data._impl.naconmax, data._impl.njmax):
        return data
    # The pool gets its full size only in the trace, since it may still be refused as too large.
    blank = _blank(model, naconmax=1, njmax=njmax)._impl
    kept = {
        key.name: getattr(data._impl, key.name)
        for (key,), leaf in jax.tree.leaves_with_path(blank)
        if getattr(data._impl, key.name).shape == leaf.shape
    }
    pool = {
        key.name: jnp.zeros((naconmax * len(leaf), *leaf.shape[1:]), leaf.dtype)
        for (key,), leaf in jax.tree.leaves_with_path(blank)
        if key.name.startswith("contact__")
    }
    return data.replace(_impl=blank.replace(**kept | pool, naconmax=naconmax, naccdmax=naconmax))


def _is_step_or_forward(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name != "custom_vmap_call":
        return False
    name, _, place = equation.params["call"].jaxpr.debug_info.func_src_info.partition(" at ")
    return name in ("step", "forward") and "/mjx/warp/forward.py" in place.replace("\\", "/")

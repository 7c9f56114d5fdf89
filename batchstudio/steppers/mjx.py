"""The adapter for MJX's JAX engine."""

import re
from typing import Any

import jax
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio import errors
from batchstudio.history import state

# What MJX lacks and MuJoCo Warp has, by a word in MJX's refusal.
_IN_WARP = re.compile("collisions|Flex|Contact sensor|margin|fluid|mjTRN|condim")


class MjxEngine:
    """MJX with `impl="jax"`."""

    name = "mjx"
    impl = "jax"

    def put(self, model: Any, data: Any) -> tuple[Any, Any]:
        try:
            mjx_model = mjx.put_model(model, impl=self.impl)
            blank = mjx.make_data(model, impl=self.impl)
        except NotImplementedError as error:
            # MJX prints enums whole, as in "<mjtGeom.mjGEOM_BOX: 6>".
            feature = re.sub(r"<?mjt\w+\.(\w+)(: \d+>)?", r"\1", str(error)).rstrip(".")
            others = "MuJoCo Warp and C MuJoCo have" if _IN_WARP.search(feature) else "C MuJoCo has"
            raise errors.Error(
                f"The model uses a feature that the mjx backend lacks: {feature}. {others} it. "
                "To run on MJX, take it out of the model."
            ) from error
        parts = {
            part: np.asarray(getattr(data, part), getattr(blank, part).dtype)
            for part in state.PARTS
        }
        return mjx_model, blank.replace(**jax.device_put(parts))

    def ignored(self, model: Any) -> list[str]:
        sleep = model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP)
        plugins = (model.actuator_plugin >= 0).any() or (model.body_plugin >= 0).any()
        features = [
            (model.actuator_delay.any(), "actuator delay", "MuJoCo Warp"),
            (model.sensor_delay.any(), "sensor delay", "MuJoCo Warp"),
            (sleep, "sleep", "MuJoCo Warp"),
            (model.flg_adhesion, "adhesion", "MuJoCo Warp"),
            (model.flg_surfacevel, "surface velocity", "MuJoCo Warp"),
            (model.opt.noslip_iterations, "the noslip solver", "C MuJoCo"),
            (plugins, "engine plugins", "C MuJoCo"),
        ]
        return [
            f"The model uses {feature}, which the mjx backend ignores. {other} has it."
            for used, feature, other in features
            if used
        ]

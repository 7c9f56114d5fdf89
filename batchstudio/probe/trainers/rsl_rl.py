"""Records Playground's wrapper for RSL-RL, which steps Brax's wrappers from a Python loop.

That wrapper donates nothing to its jitted step, so a tape in its state would be copied in every
step. The step returns the row beside the state instead, and the row is recorded from Python.
"""

from typing import TYPE_CHECKING

import jax
import mujoco
import numpy as np

from batchstudio.history.schema import state as integration
from batchstudio.probe import inputs, loop
from batchstudio.probe.loop_session import LoopSession
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.trainers import hooks
from batchstudio.probe.trainers.brax_envs import CapturedEnv
from batchstudio.probe.trainers.rsl_rl_progress import RunnerFinder

if TYPE_CHECKING:
    from mujoco_playground.wrapper_torch import (  # pyright: ignore[reportMissingImports]
        RSLRLBraxWrapper,
    )

    from batchstudio.base.env import State


def model_of(wrapper: "RSLRLBraxWrapper") -> mujoco.MjModel:
    return wrapper.env.mj_model


def attach(wrapper: "RSLRLBraxWrapper", recorder: Recorder) -> None:
    """Hooks the wrapper. The ring is allocated in its next step."""
    env = CapturedEnv(wrapper.env)
    env.describe_to(recorder)
    runner_finder = RunnerFinder(recorder)

    @jax.jit
    def step_with_row(state: "State", action: jax.Array) -> tuple["State", dict[str, object]]:
        state, data, channels = env.step(state, action)
        recorder.engine = inputs.EngineInfo.of(data)
        return state, inputs.named_values(recorder.model, data, channels)

    def step(state: "State", action: jax.Array) -> "State":
        runner_finder.before_step()
        state, channels = step_with_row(state, action)
        parts = {part: channels.pop(part) for part in integration.PARTS if part in channels}
        with recorder.faults.contained("record this env"):
            try:
                loop.record(recorder, parts, channels)
            except Exception:
                # Only the first row raises, and each later one would fail in the same way.
                recorder.close()
                raise
        return state

    def after_reset(*_: object) -> None:
        if isinstance(recorder.session, LoopSession):
            recorder.session.restart(np.ones(wrapper.num_envs, bool))

    hooks.replace(recorder, wrapper, "step_fn", step)
    hooks.after(recorder, wrapper, "reset_fn", "follow a reset", after_reset)

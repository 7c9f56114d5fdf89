"""Records Playground's wrapper for RSL-RL, which steps Brax's wrappers from a Python loop.

That wrapper donates nothing to its jitted step, so a tape in its state would be copied in every
step. The step returns the row beside the state instead, and the row is recorded from Python.
"""

import dataclasses
from typing import TYPE_CHECKING

import jax
import mujoco

from batchstudio.probe import inputs
from batchstudio.probe.recorder import Recorder
from batchstudio.trainers import adapter
from batchstudio.trainers.brax import CapturedEnv
from batchstudio.trainers.rsl_rl import RunnerFinder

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
        engine = inputs.EngineInfo.of(data)
        recorder.describe(dataclasses.replace(recorder.description, engine=engine))
        return state, inputs.named_values(recorder.description.model, data, channels)

    def step(state: "State", action: jax.Array) -> "State":
        runner_finder.before_step()
        state, row = step_with_row(state, action)
        parts, channels = inputs.state_and_channels(row)
        with recorder.faults.contained("record this env"):
            try:
                recorder.record(parts, **channels)
            except Exception:
                # Only the first row raises, and each later one would fail in the same way.
                recorder.close()
                raise
        return state

    adapter.replace(recorder, wrapper, "step_fn", step)
    adapter.after(recorder, wrapper, "reset_fn", "follow a reset", lambda *_: recorder.restart())

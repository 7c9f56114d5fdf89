"""The adapter of Playground's wrapper for RSL-RL, which steps Brax's wrappers from a Python loop.

That wrapper donates nothing to its jitted step, so a tape in its state would be copied in every
step. The step returns the row beside the state instead, and the row is recorded from Python.
"""

import dataclasses
from typing import Any

import jax

from batchstudio.base.env import State
from batchstudio.probe import inputs
from batchstudio.probe.settings import EnvDescription
from batchstudio.trainers import brax
from batchstudio.trainers.adapter import Adapter
from batchstudio.trainers.rsl_rl import RunnerFinder


class PlaygroundAdapter(Adapter):
    """Records an `RSLRLBraxWrapper`. The ring is allocated in its next step."""

    env_class = "RSLRLBraxWrapper"

    @classmethod
    def describe(cls, env: Any) -> EnvDescription:
        return brax.description_of(env.env)

    def attach(self) -> None:
        recorder, captured = self.recorder, brax.CapturedEnv(self.env.env)
        # The wrapper calls an observation that is one array `state`.
        channel = "obs/{}" if self.env.asymmetric_obs else "obs"
        runner_finder = RunnerFinder(recorder, channel.format)

        @jax.jit
        def step_with_row(state: State, action: jax.Array) -> tuple[State, dict[str, object]]:
            state, data, channels = captured.step(state, action)
            engine = inputs.EngineInfo.of(data)
            recorder.describe(dataclasses.replace(recorder.description, engine=engine))
            row = inputs.named_values(recorder.description.model, data, channels)
            return state, {name: each for name, each in row.items() if recorder.keeps(name, each)}

        def step(state: State, action: jax.Array) -> State:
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

        self.replace(self.env, "step_fn", step)
        self.after(self.env, "reset_fn", lambda *_, **__: recorder.restart())

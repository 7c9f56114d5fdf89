"""What `batchstudio record` does."""

import pathlib
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.api import simulation
from batchstudio.history.recording import writer
from batchstudio.steppers import memory, recorder


def record(
    options: dict[str, Any], path: pathlib.Path, count: int, envs: list[int] | None, *, force: bool
) -> None:
    """Steps a new simulation into a recording. `options` are a `Simulation`'s."""
    writer.check_target(path, force)
    num_envs = errors.whole_number("--num-envs", simulation.or_default(options.get("num_envs")), 1)
    errors.not_negative("--history", options.get("history", 0))
    if envs is not None and not (envs and max(envs) < num_envs):
        raise errors.Error(f"--envs must name some of the batch's envs, 0 to {num_envs - 1}.")
    # The ring only hands rows on, so it need not be longer than a block of them.
    options = options | {"history": memory.Rows(recorder.RING_STEPS)}
    sim = simulation.Simulation(**options)
    positions = np.arange(num_envs) if envs is None else np.unique(envs)
    recorder.record(sim._batch, path, count, positions, force=force, quiet=False)

"""The work of `batchstudio record`: steps a batch and writes its rows to a recording."""

import dataclasses
import pathlib

import jax
import numpy as np

from batchstudio import errors
from batchstudio.api import simulation, sources
from batchstudio.base import validation
from batchstudio.history.recording import files, writer
from batchstudio.history.ring import packing
from batchstudio.steppers import recording
from batchstudio.steppers.recipe import Recipe


def record(
    recipe: Recipe, path: pathlib.Path, count: int, envs: list[int] | None, *, force: bool
) -> None:
    """Records `count` steps of a new batch."""
    env_sharding = simulation.sharding_of(recipe)
    validation.envs_to_record(envs, env_sharding.total)
    if jax.process_count() > 1:
        if path.suffix.lower() == files.ZIP_SUFFIX:
            raise errors.Error(
                f"Several hosts write into one folder, so {path.name} cannot be a zip file. Give a "
                "name that ends in .zarr."
            )
        if (path / "zarr.json").exists():
            raise errors.Error(f"{path} is one host's recording. Choose another name.")
        path /= f"{sources.HOST_PREFIX}{jax.process_index()}"
    writer.check_target(path, force)
    # The ring is only a buffer for the writer, so it need not be longer than a block of rows.
    history = packing.Rows(recording.RING_STEPS)
    batch = simulation.build_batch(dataclasses.replace(recipe, history=history))
    wanted = env_sharding.env_ids if envs is None else envs
    positions = np.flatnonzero(np.isin(env_sharding.env_ids, wanted))
    if len(positions):
        recording.record_steps(batch, path, count, positions, force=force, quiet=False)

"""Runs C MuJoCo on a batch of float32 states, and keeps the doubles that they were rounded from."""

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco import batch as mujoco_batch

from batchstudio.base.machine import usable_cores
from batchstudio.history.model import mujoco_log
from batchstudio.history.model.model_files import get_field
from batchstudio.history.model.models import NOMINAL_FIELDS, Fields, recompute_all_frames
from batchstudio.history.schema import state

# These keep data outside the integration state, which no row could restore.
UNSUPPORTED = {"sleep": mujoco.mjtEnableBit.mjENBL_SLEEP, "IPC": mujoco.mjtEnableBit.mjENBL_IPC}


class Results(NamedTuple):
    """Arrays to be filled: each env's new state in doubles, and its state and outputs rounded."""

    exact: np.ndarray
    rounded: np.ndarray


def refine(out: np.ndarray, rounded: np.ndarray, exact: np.ndarray) -> None:
    """Writes `exact` where `rounded` is still its rounding, and elsewhere the edited `rounded`."""
    out[:] = exact
    np.copyto(out, rounded, where=exact.astype(rounded.dtype) != rounded)


class CBatch:
    """Steps any number of envs of one model on all cores. It keeps no env's state between calls."""

    def __init__(
        self, model: mujoco.MjModel, fields: Sequence[str], outputs: Sequence[str]
    ) -> None:
        """Takes the model's fields that each env has its own of, and the `MjData` fields wanted."""
        self._model = model = copy.copy(model)
        # An env that diverges must be seen to do so, and not be reset in silence.
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
        model.opt.enableflags &= ~sum(map(int, UNSUPPORTED.values()))
        recompute_all_frames(model, fields)
        self._outputs = outputs
        # For each number of envs, a batch and the fields that it was last given.
        self._batches: dict[int, tuple[mujoco_batch.Batch, Fields]] = {}
        self._lock = threading.Lock()

    def run(
        self, steps: bool, rounded: np.ndarray, exact: np.ndarray, fields: Fields, results: Results
    ) -> None:
        """Takes a step, or with `steps=False` a forward pass, from `[envs, size]` states."""
        with self._lock, np.errstate(all="ignore"), mujoco_log.captured_warnings():
            batch = self._batch_with(len(exact), fields)
            states = batch.state
            refine(states, rounded, exact)
            # C MuJoCo can fail outright on a state that has diverged.
            is_sound = None
            if not -state.LIMIT <= rounded.min() <= rounded.max() <= state.LIMIT:
                is_sound = np.abs(rounded).max(axis=1) <= state.LIMIT
            try:
                (batch.step if steps else batch.forward)(is_sound)
            except mujoco_batch.SimulationError as error:
                batch.qpos[error.ids] = np.nan
            results.exact[:] = states
            outputs = [batch.bind(name).reshape(len(exact), -1) for name in self._outputs]
            np.concatenate([states, *outputs], axis=1, out=results.rounded)

    def _batch_with(self, count: int, fields: Mapping[str, np.ndarray]) -> mujoco_batch.Batch:
        if count not in self._batches:
            self._batches[count] = mujoco_batch.Batch(self._model, count, usable_cores()), {}
            for name in self._outputs:
                self._batches[count][0].bind(name)
        batch, known = self._batches[count]
        if not all(np.array_equal(known.get(name, ()), fields[name]) for name in fields):
            known |= {name: np.array(values) for name, values in fields.items()}
            self._set_fields(batch, fields)
            batch.set_const()
            # This gives the same models as `Models.apply_fields`, which are those that are shown.
            kept = mujoco_batch.MODEL_FIELDS.intersection(NOMINAL_FIELDS)
            self._set_fields(batch, {n: get_field(self._model, n)[None] for n in kept} | known)
        return batch

    def _set_fields(self, batch: mujoco_batch.Batch, fields: Mapping[str, np.ndarray]) -> None:
        for name, values in fields.items():
            nominal = np.asarray(get_field(self._model, name))
            refine(batch.expand(name), values.reshape(len(values), *nominal.shape), nominal)

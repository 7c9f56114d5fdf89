"""A running trainer as a `Store`. It can be read only while it is paused."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import model_files
from batchstudio.history.origin import Origin
from batchstudio.history.query import measures
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import Request, Store, completed
from batchstudio.link import wire
from batchstudio.link.client import Client

_MAX_INDICES = 1 << 17


class RemoteStore(Store):
    """Reads a trainer's ring over its socket. Each request is complete when the call returns."""

    def __init__(self, client: Client, origin: Origin) -> None:
        about = client.about
        layout = Layout(
            {
                name: np.broadcast_to(np.zeros((), kind), shape)
                for name, (kind, shape) in about["channels"].items()
            }
        )
        super().__init__(origin, layout, env_ids(client), range(0), f"the trainer {client.name}")
        self.client = client

    @property
    def steps(self) -> range:
        return range(*self.client.status["steps"])

    @steps.setter
    def steps(self, _: range) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Ignores the value, because only the trainer decides which steps are in its ring."""

    @property
    def nbytes(self) -> int:
        return self.client.about["capacity"] * len(self.env_ids) * self.layout.row_bytes

    @contextlib.contextmanager
    def one_moment(self) -> Iterator[None]:
        with self.client.paused():
            yield

    def refresh(self) -> None:
        if not self.client.trainer_is_paused:
            self.client.ask("status")
        self.revision = self.client.status["revision"]

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        field = None if channel is None else self.layout.fields[channel]
        dtype, shape = (self.layout.record, ()) if field is None else (field.dtype, field.shape)
        out = np.empty((len(steps), len(envs), *shape), dtype)
        # One question may ask for only so much, so the result is fetched in rectangular pieces.
        max_items = max(wire.MAX_ROWS_BYTES // max(math.prod(shape) * dtype.itemsize, 1), 1)
        envs_per_piece = max(min(len(envs), max_items, _MAX_INDICES), 1)
        steps_per_piece = min(max_items // envs_per_piece, _MAX_INDICES)
        steps_to_fetch = len(steps) if out.nbytes else 0
        with self.one_moment():
            for top in range(0, steps_to_fetch, steps_per_piece):
                for left in range(0, len(envs), envs_per_piece):
                    some_steps = slice(top, top + steps_per_piece)
                    some_envs = slice(left, left + envs_per_piece)
                    piece = out[some_steps, some_envs]
                    wanted = {"steps": steps[some_steps], "envs": envs[some_envs]}
                    got = self._ask("rows", wanted, channel=channel)
                    piece[...] = got.view(dtype).reshape(piece.shape)
        return completed(out)

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        how = {"measure": measure, "reduce": reduce, "count": count, "highest": highest}
        return completed(self._ask("rank", {"steps": steps}, **how).view(measures.RANKED))

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        got = self._ask("bands", {"steps": steps}, measure=measure, shares=list(percents))
        return completed(got.view(float).reshape(len(steps), len(percents)))

    def _ask(self, op: str, arrays: dict[str, np.ndarray], **more: Any) -> np.ndarray:
        with self.one_moment():
            return self.client.ask(op, arrays=arrays, **more)["arrays"]["bytes"]


def env_ids(client: Client) -> np.ndarray:
    return client.about["first_env"] + np.arange(client.about["num_envs"])


def model(client: Client) -> mujoco.MjModel:
    """Returns the trainer's model, from its MJB or, for another version of MuJoCo, from its MJZ."""
    with contextlib.suppress(ValueError, mujoco.FatalError):
        loaded = model_files.from_mjb(client.ask("mjb")["arrays"]["bytes"].tobytes())
        if source := _source(client):
            model_files.remember(loaded, lambda _, mjz=source[0]: mjz)
        return loaded
    if not (mjz := _source(client)):
        raise errors.Error(
            f"The trainer's model cannot be loaded by MuJoCo {mujoco.__version__}. "
            "Give its file with --model."
        )
    return model_files.from_mjz(*mjz)


def _source(client: Client) -> tuple[bytes, dict[str, np.ndarray]] | None:
    """Returns the model's MJZ and the fields that differ from it, if the trainer has its source."""
    edits = client.ask("mjz")["arrays"]
    return (edits.pop("").tobytes(), edits) if edits else None

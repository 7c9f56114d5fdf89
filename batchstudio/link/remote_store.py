"""Reads a trainer's ring and its models over its socket."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history import measures, outliers
from batchstudio.history.model import model_files, models
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import Models
from batchstudio.history.origin import Origin
from batchstudio.history.schema.row import Field, Layout
from batchstudio.history.store import Request, Store, completed
from batchstudio.link import wire
from batchstudio.link.client import Client, RemoteTrainer

_MAX_INDICES = 1 << 17


class RemoteStore(Store):
    """Reads a trainer's ring over its socket, while the trainer is paused.

    `one_moment` pauses it. Each request is complete when the call returns.
    """

    is_remote = True

    def __init__(self, trainer: RemoteTrainer, client: Client, origin: Origin) -> None:
        """`client` is the rank of `trainer` whose ring this is."""
        channels = client.about["channels"].items()
        layout = Layout({name: Field(shape, np.dtype(kind), 0) for name, (kind, shape) in channels})
        origin = dataclasses.replace(origin, live_tags=client.tags_at)
        super().__init__(origin, layout, _env_ids(client), range(0), f"the trainer {client.name}")
        self.client = client
        self._trainer = trainer
        self._models_version = self._tags_version = 0

    @property
    def steps(self) -> range:
        return self.client.steps

    @steps.setter
    def steps(self, _: range) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Ignores the value, because only the trainer decides which steps are in its ring."""

    @property
    def nbytes(self) -> int:
        return self.client.about["capacity"] * len(self.env_ids) * self.layout.row_bytes

    @contextlib.contextmanager
    def one_moment(self) -> Iterator[None]:
        self._trainer.pause(self.client.timeout)
        try:
            self.refresh()
            yield
        finally:
            self._trainer.unpause()

    def refresh(self) -> None:
        """Learns of new rows. During a pause it learns of changed models too."""
        if not self.client.status["paused"]:
            self.client.ask("status")
        elif (version := self.client.status["models"]) != self._models_version:
            old = self.origin.models
            newest = fetch_models(self.client, old.nominal, old.given_fields)
            newest = newest.from_version(self.origin.mujoco_version)
            self.origin = dataclasses.replace(self.origin, models=newest)
            self._models_version = version
        if self.client.status["layout"] != self.client.about["layout"]:
            raise errors.Error(f"The channels of {self.place} have changed. Attach to it again.")
        if (dt := self.client.status["dt"]) != self.origin.dt:
            self.origin = dataclasses.replace(self.origin, dt=dt)
        # The window can save its clip after the trainer has died, so this is not left until then.
        if self.client.status["paused"] and self.client.status["tags"] != self._tags_version:
            self._tags_version = self.client.status["tags"]
            self.client.tags_at(self.steps.stop)
        self.revision = self.client.status["revision"]

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        item = self.layout.record if channel is None else self.layout.record[channel]
        out = np.empty((len(steps), len(envs), *item.shape), item.base)
        if not out.nbytes:
            return completed(out)
        # One question may ask for only so much, so the result is fetched in rectangular pieces.
        max_items = max(wire.MAX_ROWS_BYTES // item.itemsize, 1)
        width = min(len(envs), max_items, _MAX_INDICES)
        height = min(max_items // width, _MAX_INDICES)
        for top in range(0, len(steps), height):
            for left in range(0, len(envs), width):
                wanted = {"steps": steps[top : top + height], "envs": envs[left : left + width]}
                piece = out[top : top + height, left : left + width]
                got = self._ask("rows", wanted, channel=channel)
                piece[...] = got.view(item.base).reshape(piece.shape)
        return completed(out)

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        how = {"measure": measure, "reduce": reduce, "count": count, "highest": highest}
        return completed(self._ask("rank", {"steps": steps}, **how).view(measures.RANKED))

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        got = self._ask("bands", {"steps": steps}, measure=measure, percents=list(percents))
        return completed(got.view(float).reshape(len(steps), len(percents)))

    def outliers(self, steps: range) -> Request:
        ends = np.array([steps[0], steps[-1]])
        return completed(self._ask("outliers", {"steps": ends}).view(outliers.OUTLIER))

    def _ask(self, op: str, arrays: dict[str, np.ndarray], **more: Any) -> np.ndarray:
        return self.client.ask(op, arrays=arrays, **more)["arrays"]["bytes"]


def _env_ids(client: Client) -> np.ndarray:
    return client.about["first_env"] + np.arange(client.about["num_envs"])


def fetch_models(client: Client, model: mujoco.MjModel, known: Fields | None = None) -> Models:
    """Fetches the randomised fields at once, since a snapshot must outlive the trainer.

    `known` is `Models.given_fields` from an earlier call. Then only the changes are fetched.
    """
    arrays = client.ask("fields", only_changes=known is not None)["arrays"]
    fields = known or {name: array for name, array in arrays.items() if "/" not in name}
    others = {name: array for name, array in arrays.items() if "/" in name}
    ids = _env_ids(client)
    try:
        changes = models.changes_from_arrays(others, ids)
    except ValueError as error:
        raise wire.ProtocolError(f"The trainer's models cannot be read: {error}.") from error
    return Models(lambda: model, lambda: fields, ids, lambda: changes)


def fetch_model(client: Client) -> mujoco.MjModel:
    """Fetches the trainer's nominal model, whichever version of MuJoCo the trainer has."""
    files = client.ask("model", mujoco_version=mujoco.__version__)["arrays"]
    return model_files.unpack(files.get, "the trainer")

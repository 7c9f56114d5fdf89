"""A running trainer as a `Store`. It can be read only while it is paused."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import field_changes, model_files, model_storage
from batchstudio.history.model.models import Fields, Models
from batchstudio.history.origin import Origin
from batchstudio.history.query import measures
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import JoinedStore, Request, Store, completed
from batchstudio.link import wire
from batchstudio.link.client import Client

_MAX_INDICES = 1 << 17


class RemoteStore(Store):
    """Reads a trainer's ring over its socket. Each request is complete when the call returns."""

    is_remote = True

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
        self._models_version: int | None = None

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
        self.client.pause(self.client.timeout)
        try:
            self._refresh_models()
            yield
        finally:
            self.client.unpause()

    def refresh(self) -> None:
        if not self.client.status["held"]:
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
        how = {"measure": _sent(measure), "reduce": reduce, "count": count, "highest": highest}
        return completed(self._ask("rank", {"steps": steps}, **how).view(measures.RANKED))

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        got = self._ask("bands", {"steps": steps}, measure=_sent(measure), shares=list(percents))
        return completed(got.view(float).reshape(len(steps), len(percents)))

    def values(self, measure: measures.Measure, steps: np.ndarray) -> Request:
        envs = np.arange(len(self.env_ids))

        def read(channel: str) -> np.ndarray:
            return self.request(steps, envs, channel).result()

        return completed(measures.values(measure, read, self.layout.record))

    def _refresh_models(self) -> None:
        version = self.client.status.get("models", 0)
        if version and version != self._models_version:
            old = self.origin.models
            newest = models(self.client, old.nominal, old.given_fields)
            newest = newest.from_version(self.origin.mujoco_version)
            self.origin = dataclasses.replace(self.origin, models=newest)
            self._models_version = version

    def _ask(self, op: str, arrays: dict[str, np.ndarray], **more: Any) -> np.ndarray:
        with self.one_moment():
            return self.client.ask(op, arrays=arrays, **more)["arrays"]["bytes"]


class JoinedRanks(JoinedStore):
    """The rings of a trainer's ranks as one store. It has the steps that all of them have."""

    is_remote = True

    def __init__(self, parts: Sequence[RemoteStore], name: str) -> None:
        """Takes the ranks in the order of their envs."""
        for before, after in itertools.pairwise(parts):
            if before.client.about.get("job") != after.client.about.get("job"):
                raise errors.Error(
                    f"{before.client.name} and {after.client.name} belong to different jobs. Name "
                    "one of them, or give each job's probes a name of their own."
                )
            if before.env_ids[-1] >= after.env_ids[0] or before.layout != after.layout:
                raise errors.Error(
                    f"{before.client.name} and {after.client.name} cannot be joined, because their "
                    "envs overlap or their channels differ. Name one of them."
                )
        super().__init__(parts[0].origin, parts, range(0), f"the trainer {name}")
        self._joined_models: list[Models] = []
        self.refresh()

    @contextlib.contextmanager
    def one_moment(self) -> Iterator[None]:
        with contextlib.ExitStack() as pauses:
            for part in self.parts:
                pauses.enter_context(part.one_moment())
            self.refresh()
            if not self.steps:
                raise errors.Error(
                    f"The ranks of {self.place} have no step in common. Name one of them, or give "
                    "their probes a longer history."
                )
            yield

    def refresh(self) -> None:
        for part in self.parts:
            part.refresh()
        self.steps = self.common_steps()
        self.revision = sum(part.revision for part in self.parts)
        models = [part.origin.models for part in self.parts]
        if models != self._joined_models:
            self._joined_models = models
            self.origin = dataclasses.replace(self.origin, models=Models.joined(models))


def _sent(measure: measures.Measure) -> tuple[object, ...]:
    """Returns a measure for the socket. The first release's trainers do not know `size`."""
    return measure[:-1] if measure.size == 1 else measure


def env_ids(client: Client) -> np.ndarray:
    return client.about["first_env"] + np.arange(client.about["num_envs"])


def models(client: Client, model: mujoco.MjModel, known: Fields | None = None) -> Models:
    """Fetches the randomised fields at once, since a snapshot must outlive the trainer.

    `known` is `Models.given_fields` from an earlier call. Then only the changes are fetched.
    """
    arrays = client.ask("fields", with_changes=True, only_changes=known is not None)["arrays"]
    fields = known or {name: array for name, array in arrays.items() if "/" not in name}
    others = {name: array for name, array in arrays.items() if "/" in name}
    ids = env_ids(client)
    try:
        changes = field_changes.from_arrays(others, ids)
    except ValueError as error:
        raise wire.ProtocolError(f"The trainer's models cannot be read: {error}.") from error
    return Models(lambda: model, lambda: fields, ids, lambda: changes)


def model(client: Client) -> mujoco.MjModel:
    """Fetches the trainer's nominal model, whichever version of MuJoCo the trainer has."""

    def mjb() -> np.ndarray | None:
        # It can be tens of megabytes, and only its own version of MuJoCo loads it.
        version = client.about.get("mujoco_version", mujoco.__version__)
        loads = version.split(".")[:2] == mujoco.__version__.split(".")[:2]
        return client.ask("mjb")["arrays"]["bytes"] if loads else None

    def arrays() -> np.ndarray | None:
        # The first release has no such question, and does not say which MuJoCo it has.
        return client.ask("npz")["arrays"]["bytes"] if "mujoco_version" in client.about else None

    @functools.cache
    def source() -> model_storage.PackedSource | None:
        edits = client.ask("mjz", optional=True)["arrays"]
        return model_storage.PackedSource(edits.pop(""), edits) if edits else None

    loaded = model_storage.load(mjb, arrays, source)
    if loaded is None:
        raise errors.Error(
            f"The trainer's model cannot be loaded by MuJoCo {mujoco.__version__}. "
            "Give its file with --model."
        )
    if kept := source():
        model_files.remember(loaded, lambda _: kept.mjz.tobytes())
    return loaded

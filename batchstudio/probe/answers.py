"""What the trainer says to each question from one viewer. Nothing in a question is trusted."""

import contextlib
from typing import Any

import mujoco
import numpy as np

from batchstudio import checks, errors
from batchstudio.history.model import model_files
from batchstudio.history.query import conditions, measures
from batchstudio.history.ring.jax_measures import Table
from batchstudio.link import wire
from batchstudio.link.wire import seconds_to_wait
from batchstudio.probe.session import Session

_MAX_PERCENTILES = 128


class SessionResponder:
    """The server's `Responder` for a probe's session."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def about(self) -> wire.Message | None:
        store = self._session.store
        if not store.steps:
            return None
        # A viewer asks this first, so its queries are compiled before it pauses the trainer.
        self._session.warm()
        return {
            "task": store.origin.task,
            "backend": store.origin.backend,
            "dt": store.origin.dt,
            "matmul_precision": store.origin.matmul_precision,
            "tf32": store.origin.tf32,
            "first_env": int(store.env_ids[0]),
            "num_envs": len(store.env_ids),
            "capacity": self._session.plan.capacity,
            "channels": {name: [f.dtype.name, f.shape] for name, f in store.layout.fields.items()},
        }

    def status(self, viewer: object) -> wire.Message:
        with self._session.changed:
            steps, armed = self._session.store.steps, self._session.armed is viewer
            return {
                "steps": [steps.start, steps.stop],
                "revision": self._session.store.revision,
                "held": viewer in self._session.holders and self._session.still,
                "armed": armed,
                "hit": self._session.hit if armed else None,
            }

    def answer(self, viewer: object, question: wire.Message) -> wire.Message:
        """Raises `Error` for what can be put right, and anything else for nonsense."""
        op, store = question["op"], self._session.store
        models = store.origin.models
        match op:
            case "status":
                return {}
            case "hold":
                return {"ready": self._session.hold(viewer, seconds_to_wait(question))}
            case "release":
                self._session.release(viewer)
                return {}
            case "resume":
                self._session.resume(viewer)
                return {}
            case "arm":
                text = question["condition"]
                parsed = text is not None and conditions.parse(
                    text, store.layout, lambda: models.nominal
                )
                self._session.arm(viewer, Table.of(store.layout, parsed) if parsed else None)
                return {}
            case "mjb":
                return {"arrays": {"bytes": model_files.to_mjb(models.nominal)}}
            case "mjz":
                return {"arrays": _source(models.nominal)}
            case "fields":
                return {"arrays": models.fields}
            case "rows" | "rank" | "bands":
                found = np.ascontiguousarray(_read(self._session, viewer, question))
                return {"arrays": {"bytes": found.reshape(-1).view(np.uint8)}}
        raise ValueError(f"{op!r} is no question")

    def can_stop_training(self, viewer: object) -> bool:
        return viewer in self._session.holders or viewer is self._session.armed

    def forget(self, viewer: object) -> None:
        self._session.arm(viewer, None)
        self._session.release(viewer)


def _read(session: Session, viewer: object, question: wire.Message) -> np.ndarray:
    store, arrays = session.store, question["arrays"]
    if viewer not in session.holders or not session.still:
        raise errors.Error(
            "Training has gone on: the pause lapsed while this process was not answering."
        )
    steps = _indices(arrays["steps"], store.steps)
    if question["op"] == "rows":
        envs, channel = _indices(arrays["envs"], range(len(store.env_ids))), question["channel"]
        item = store.layout.record if channel is None else store.layout.record[channel]
        count = len(steps) * len(envs)
        if count > 1 and count * max(item.itemsize, 1) > wire.MAX_ROWS_BYTES:
            raise ValueError("too many rows")
        return store.request(steps, envs, channel).result()
    measure = measures.Measure(*question["measure"])
    if measure not in (measures.FAILED, measures.ENDED_EARLY):
        measure = measures.checked(store.layout, *measure[:2])._replace(absolute=bool(measure[2]))
    if question["op"] == "bands":
        percents = [min(checks.not_negative("A percentile", q), 100) for q in question["shares"]]
        if len(percents) > _MAX_PERCENTILES or len(steps) > 2 * session.plan.capacity:
            raise errors.Error(
                f"Ask for {_MAX_PERCENTILES} percentiles at most, of each step once."
            )
        return store.bands(measure, steps, percents).result()
    count = checks.whole_number("k", question["count"], 1)
    reduce, highest = question["reduce"], bool(question["highest"])
    return store.rank(measure, np.unique(steps), reduce, count, highest).result()


def _indices(array: np.ndarray, held: range) -> np.ndarray:
    if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size:
        raise ValueError("indices must be a list of whole numbers")
    if not held.start <= array.min() <= array.max() < held.stop:
        raise errors.Error(f"That is not held. The trainer holds {held.start} to {held.stop - 1}.")
    return array.astype(np.int64)


def _source(model: Any) -> dict[str, np.ndarray]:
    """Returns the edits by field, and the MJZ under the empty name; or nothing."""
    with contextlib.suppress(errors.Error, OSError, ValueError, mujoco.FatalError):
        if source := model_files.source_of(model):
            mjz, edits = model_files.to_mjz(model, source)
            return {"": mjz, **edits}
    return {}

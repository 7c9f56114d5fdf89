"""What the trainer says to each question from one viewer. Nothing in a question is trusted."""

import contextlib
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history import conditions, measures, model_files
from batchstudio.history.link import wire
from batchstudio.history.ring_measures import Table
from batchstudio.rl.probe.session import Session

_MOST_SHARES = 128


def about(session: Session) -> dict[str, Any]:
    store = session.store
    return {
        "task": store.origin.task,
        "backend": store.origin.backend,
        "dt": store.origin.dt,
        "matmul_precision": store.origin.matmul_precision,
        "tf32": store.origin.tf32,
        "first_env": int(store.env_ids[0]),
        "num_envs": len(store.env_ids),
        "capacity": session.plan.capacity,
        "channels": {name: [f.dtype.name, f.shape] for name, f in store.layout.fields.items()},
    }


def status(session: Session, viewer: object) -> dict[str, Any]:
    with session.changed:
        steps, armed = session.store.steps, session.armed is viewer
        return {
            "steps": [steps.start, steps.stop],
            "revision": session.store.revision,
            "held": viewer in session.holders and session.still,
            "armed": armed,
            "hit": session.hit if armed else None,
        }


def answer(session: Session, viewer: object, question: wire.Message) -> wire.Message:
    """Raises `Error` for what can be put right, and anything else for nonsense."""
    op, store = question["op"], session.store
    models = store.origin.models
    match op:
        case "status":
            return {}
        case "hold":
            return {"ready": session.hold(viewer, seconds(question))}
        case "release":
            session.release(viewer)
            return {}
        case "resume":
            session.resume(viewer)
            return {}
        case "arm":
            text = question["condition"]
            parsed = text is not None and conditions.parse(
                text, store.layout, lambda: models.nominal
            )
            session.arm(viewer, Table.of(store.layout, parsed) if parsed else None)
            return {}
        case "mjb":
            return {"arrays": {"bytes": model_files.to_mjb(models.nominal)}}
        case "mjz":
            return {"arrays": _source(models.nominal)}
        case "fields":
            return {"arrays": models.fields}
        case "rows" | "rank" | "bands":
            found = np.ascontiguousarray(_read(session, viewer, question))
            return {"arrays": {"bytes": found.reshape(-1).view(np.uint8)}}
    raise ValueError(f"{op!r} is no question")


def seconds(question: wire.Message) -> float:
    return min(errors.not_negative("seconds", question["seconds"]), wire.LONGEST_WAIT)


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
        if count > 1 and count * max(item.itemsize, 1) > wire.MOST_ROWS_BYTES:
            raise ValueError("too many rows")
        return store.request(steps, envs, channel).result()
    measure = measures.Measure(*question["measure"])
    if measure not in (measures.FAILED, measures.ENDED_EARLY):
        measure = measures.checked(store.layout, *measure[:2])._replace(absolute=bool(measure[2]))
    if question["op"] == "bands":
        shares = [min(errors.not_negative("A percentile", q), 100) for q in question["shares"]]
        if len(shares) > _MOST_SHARES or len(steps) > 2 * session.plan.capacity:
            raise errors.Error(f"Ask for {_MOST_SHARES} percentiles at most, of each step once.")
        return store.bands(measure, steps, shares).result()
    count = errors.whole_number("k", question["count"], 1)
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

"""The trainer's answers to viewers' questions. Every value in a question is validated."""

import math
import socket

import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history import conditions, measures, search
from batchstudio.history.model import model_files
from batchstudio.history.model.models import Models, changes_to_arrays
from batchstudio.history.origin import Origin
from batchstudio.history.ring.queries import ConditionTable
from batchstudio.history.schema.labels import Namer
from batchstudio.link import wire
from batchstudio.link.wire import seconds_to_wait
from batchstudio.probe import settings
from batchstudio.probe.session import MAX_ALONE_SECONDS, Pause, Session
from batchstudio.probe.tags import Tagger

_MAX_PERCENTILES = 128
_MAX_WHO_LENGTH = 160


class SessionResponder:
    """The server's `Responder` for a probe's session."""

    def __init__(self, session: Session, tagger: Tagger) -> None:
        self._session = session
        self._tagger = tagger

    def about(self) -> wire.Message | None:
        store = self._session.store
        if not store.steps:
            return None
        # A viewer asks this first, so its queries are compiled before it pauses the trainer.
        self._session.warm()
        return {
            **store.origin.at(store.steps[-1]).to_json(),
            "job": settings.job_id(),
            "ranks": self._session.num_ranks,
            "answers_when_idle": self._session.answers_when_idle,
            "log": self._session.log and str(self._session.log.path),
            "first_env": int(store.env_ids[0]),
            "num_envs": len(store.env_ids),
            "capacity": self._session.plan.capacity,
            "layout": self._session.layout_version,
            "channels": {name: [f.dtype.name, f.shape] for name, f in store.layout.fields.items()},
        }

    def status(self, viewer: socket.socket) -> wire.Message:
        with self._session.changed:
            steps = self._session.store.steps
            pause = self._session.paused_by.get(viewer)
            has_breakpoint = self._session.breakpoint_owner is viewer
            return {
                "steps": [steps.start, steps.stop],
                "revision": self._session.store.revision,
                "paused": self._session.has_stopped_for(viewer),
                "turn": pause.turn if pause else 0,
                "has_breakpoint": has_breakpoint,
                "layout": self._session.layout_version,
                "dt": self._session.store.origin.dt,
                "models": self._session.models_version,
                "tags": self._tagger.version,
                "paused_by": [each.who for each in self._session.announced_pauses],
                "hit": self._session.hit if has_breakpoint else None,
            }

    def answer(self, viewer: socket.socket, question: wire.Message) -> wire.Message:
        """Answers one question.

        Raises:
            Error: For a problem that the viewer can fix. A malformed question raises any other
                exception.
        """
        op, store = question["op"], self._session.store
        models = store.origin.models
        match op:
            case "status":
                return {}
            case "pause":
                turn = validation.whole_number("turn", question.get("turn", 0), 0, 2**63)
                wanted = Pause(_who(question), turn, bool(question.get("has_all_ranks")))
                seconds, announce = seconds_to_wait(question), bool(question["announce"])
                self._session.pause(viewer, wanted, seconds, announce)
                return {}
            case "unpause":
                self._session.unpause(viewer)
                return {}
            case "resume":
                self._session.resume(viewer)
                return {}
            case "breakpoint":
                text = question["condition"]
                table = None
                if text is not None:
                    parsed = conditions.parse(text, store.layout, _namer(store.origin, question))
                    table = ConditionTable.of(store.layout, parsed)
                self._session.set_breakpoint(viewer, table, _who(question))
                return {}
            case "tags":
                step = validation.whole_number("The step", question["step"], 0, 2**48)
                return {"origin": store.origin.at(step).to_json()}
            case "model":
                return {"arrays": model_files.pack(models.nominal, str(question["mujoco_version"]))}
            case "fields":
                return {"arrays": _fields(models, question)}
            case "rows" | "rank" | "bands" | "outliers":
                # If the pause ends meanwhile, a loop still waits for this lock inside `record`.
                with store.lock:
                    found = np.ascontiguousarray(_read(self._session, viewer, question))
                return {"arrays": {"bytes": found.reshape(-1).view(np.uint8)}}
        raise ValueError(f"{op!r} is no question")

    def can_stop_training(self, viewer: socket.socket) -> bool:
        return viewer in self._session.paused_by or viewer is self._session.breakpoint_owner

    def tick(self) -> None:
        self._session.tick()

    def forget(self, viewer: socket.socket) -> None:
        self._session.set_breakpoint(viewer, None)
        self._session.unpause(viewer)


def _read(session: Session, viewer: socket.socket, question: wire.Message) -> np.ndarray:
    """Answers a question about the ring's rows, for a viewer that has paused the trainer."""
    store, arrays = session.store, question["arrays"]
    if not session.has_stopped_for(viewer):
        text = "Training has gone on: the pause lapsed while this process was not answering"
        if session.num_ranks > 1:
            text += f", or because it lacked some of the job's ranks for {MAX_ALONE_SECONDS:g} s"
        raise errors.Error(f"{text}.")
    steps = _indices(arrays["steps"], store.steps)
    if question["op"] == "rows":
        envs = _indices(arrays["envs"], range(len(store.env_ids)))
        channel = question["channel"]
        item = store.layout.record if channel is None else store.layout.record[channel]
        count = len(steps) * len(envs)
        if count > 1 and count * max(item.itemsize, 1) > wire.MAX_ROWS_BYTES:
            raise ValueError("too many rows")
        return store.request(steps, envs, channel).result()
    if question["op"] == "outliers":
        return store.outliers(range(steps.min(), steps.max() + 1)).result()
    measure = measures.Measure(*question["measure"])
    if measure not in (measures.FAILED, measures.ENDED_EARLY):
        checked = measures.checked(store.layout, measure.channel, measure.component)
        room = math.prod(store.layout.fields[measure.channel].shape) - (checked.component or 0)
        size = validation.whole_number("A measure's size", measure.size, 1, room)
        measure = checked._replace(absolute=bool(measure.absolute), size=size)
    if question["op"] == "bands":
        percents = [
            min(validation.not_negative("A percentile", q), 100) for q in question["percents"]
        ]
        if len(percents) > _MAX_PERCENTILES or len(steps) > 2 * session.plan.capacity:
            raise errors.Error(
                f"Ask for {_MAX_PERCENTILES} percentiles at most, of each step once."
            )
        return store.bands(measure, steps, percents).result()
    count = validation.whole_number("k", question["count"], 1)
    reduce, highest = question["reduce"], bool(question["highest"])
    return search.rank(store, measure, steps, reduce, count, highest)


def _indices(array: np.ndarray, valid: range) -> np.ndarray:
    """Returns a question's steps or env positions, after checking that all are in `valid`."""
    if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size:
        raise ValueError("indices must be a list of whole numbers")
    if not valid.start <= array.min() <= array.max() < valid.stop:
        raise errors.Error(
            f"That is not in the trainer's ring, which has {valid.start} to {valid.stop - 1}."
        )
    return array.astype(np.int64)


def _fields(models: Models, question: wire.Message) -> dict[str, np.ndarray]:
    changes = changes_to_arrays(models.changes)
    return changes if question["only_changes"] else models.given_fields | changes


def _namer(origin: Origin, question: wire.Message) -> Namer:
    """Takes the names that the viewer has inferred, since a trainer never spends time on that."""
    sent = question.get("names")

    def namer(channel: str, shape: tuple[int, ...]) -> list[str]:
        names = sent.get(channel) if isinstance(sent, dict) else None
        if isinstance(names, list) and len(names) == math.prod(shape):
            return list(map(str, names))
        return origin.given_names(channel, shape)

    return namer


def _who(question: wire.Message) -> str:
    """Returns a viewer's description of itself, as one short line."""
    text = str(question["who"])[:_MAX_WHO_LENGTH]
    return "".join(letter for letter in text if letter.isprintable())

"""A trainer as a window sees it: a series of clips, which a background thread fetches.

Training runs far faster than real time, so by the time a step is drawn the ring has dropped it. A
clip is therefore copied at one moment. It has the past of the shown envs, and the answers to the
questions that the panels have recently asked.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.history.query import measures
from batchstudio.history.store import Request, Store, completed
from batchstudio.link import wire
from batchstudio.link.client import BusyError, GoneError
from batchstudio.link.remote import RemoteStore

LIVE, HOLD, PAUSE, GONE = "live", "hold", "pause", "gone"

_HEALTH = measures.Measure("health")
_FIRST_ENVS = 9  # in the first clip, before the window has said which envs it shows
_MAX_KEPT_ENVS = 128  # carried over from the previous clip, if the steps are the same
_MAX_RANKED_ENVS = 6  # fetched from the top of each ranking
_POLL_SECONDS = 0.2
# A panel's question is answered with every clip, until this long after it was last asked.
_QUESTION_SECONDS = 12.0
# The trainer waits while a clip is taken. Watching live may take this fraction of its time, or
# more if the picture would otherwise stand still for longer than the maximum.
_TRAINER_TIME_FRACTION = 0.025
_MIN_SECONDS, _MAX_SECONDS = 0.5, 10.0  # between two clips


@dataclasses.dataclass(frozen=True)
class _Clip:
    """A copy of part of the trainer's ring.

    Attributes:
        steps: The steps that were in the ring.
        rows: The rows of some envs, by the env's position.
        health: The worst health of every env within those steps.
        answers: The results of `rank` and `bands`, by the method's name and arguments.
    """

    steps: range
    rows: dict[int, np.ndarray]
    health: np.ndarray
    answers: dict[tuple[Any, ...], np.ndarray]


class ClipStore(Store):
    """A `Store` that serves the newest clip of a trainer.

    Any thread may set `mode`, `watching` and `condition`. The fetching thread acts on them.

    Attributes:
        mode: `LIVE` takes a new clip when asked, `HOLD` keeps this one, and `PAUSE` pauses
            training, so that any env can be fetched. `GONE` means that the trainer has ended, and
            is final.
        watching: Whether the clip is being played. A clip that is being scrubbed is not replaced.
        condition: The breakpoint, if any.
        stopped: Whether training is in fact paused.
        hit: The env and step at which training paused, if a breakpoint paused it.
        note: The reason why a new clip is late, for the user.
    """

    def __init__(self, remote: RemoteStore) -> None:
        """Waits for the first clip, and starts the fetching thread."""
        super().__init__(remote.origin, remote.layout, remote.env_ids, range(0), remote.place)
        self._remote, self._client = remote, remote.client
        self.mode = LIVE
        self.watching = True
        self.stopped = False
        self.note = ""
        self.condition: str | None = None
        self.hit: tuple[int, int] | None = None
        self._armed: str | None = None
        self._clip = _Clip(range(0), {}, np.zeros(0), {})
        self._shown = list(range(min(_FIRST_ENVS, len(self.env_ids))))
        self._questions: dict[tuple[Any, ...], float] = {}
        self._due = False
        self._closed = False
        self._next_at = 0.0
        self._wake, self._arrived = threading.Event(), threading.Event()
        self._fetch(self._client.timeout)
        threading.Thread(target=self._run, name="batchstudio clips", daemon=True).start()

    @property
    def fixed(self) -> bool:
        return self.mode != LIVE

    @property
    def nbytes(self) -> int:
        return self._remote.nbytes

    def choose(self, mode: str) -> None:
        """Sets the mode, unless the trainer is gone."""
        if self.mode != GONE:
            self.mode = mode
            self._wake.set()

    def ask_next(self) -> None:
        """Asks for a new clip, unless the last one is too recent."""
        if time.monotonic() > self._next_at:
            self._request_fetch()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def prepare(self, envs: np.ndarray) -> None:
        self._shown = envs.tolist()
        if not self._clip.rows.keys() >= set(self._shown) and self._can_fetch:
            self._arrived.clear()
            self._request_fetch()
            self._arrived.wait(_MIN_SECONDS)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        clip = self._clip
        rows = steps - self._clip.steps.start
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(clip.steps):
            return _failing(errors.NotHeldError("The clip has moved on."))
        if clip.rows.keys() >= set(envs.tolist()) and len(envs):
            whole = np.empty((len(rows), len(envs)), self.layout.record)
            for index, position in enumerate(envs.tolist()):
                whole[:, index] = clip.rows[position][rows]
            return completed(whole if channel is None else whole[channel].copy())
        if self.stopped:
            return self._from_trainer(lambda: self._remote.request(steps, envs, channel))
        if channel == "health" and len(steps) == 1:
            return completed(clip.health[None, envs])
        return _failing(self._missing_error("An env is not"))

    def health_bits(self) -> Request:
        return completed(np.bitwise_or.reduce(self._clip.health))

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        """Ranks the envs. Unless training is paused, it uses all the clip's steps, not `steps`."""
        if self.stopped:
            return self._from_trainer(
                lambda: self._remote.rank(measure, steps, reduce, count, highest)
            )
        return self._answer(("rank", measure, reduce, count, highest), slice(None))

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        question = "bands", measure, tuple(percents)
        if self.stopped and question not in self._clip.answers:
            return self._from_trainer(lambda: self._remote.bands(measure, steps, percents))
        return self._answer(question, steps - self._clip.steps.start)

    @property
    def _can_fetch(self) -> bool:
        return self.mode == PAUSE or (self.mode == LIVE and self.watching)

    def _request_fetch(self) -> None:
        self._due = True
        self._wake.set()

    def _from_trainer(self, ask: Callable[[], Request]) -> Request:
        """Returns a request that reads from the paused trainer, and not from the clip.

        It reads only when its result is wanted, so that nobody waits for the trainer with our lock.
        """

        def result() -> np.ndarray:
            with self._client:
                if self._remote.steps != self.steps:
                    raise errors.NotHeldError("Training has gone on.")
                return ask().result()

        return Request(result)

    def _answer(self, question: tuple[Any, ...], index: slice | np.ndarray) -> Request:
        """Returns part of the clip's answer to a question, and has the next clips answer it too."""
        self._questions[question] = time.monotonic()
        if question in self._clip.answers:
            return completed(self._clip.answers[question][index])
        if self._can_fetch:
            self._request_fetch()
        return _failing(self._missing_error("That is not"))

    def _missing_error(self, what: str) -> errors.Error:
        """Returns the error for something that the clip does not have."""
        if self.mode == GONE:
            return errors.Error(f"{what} in the last clip, and the trainer is gone.")
        kind = errors.NotHeldError if self._can_fetch else errors.Error
        return kind(
            f"{what} in this clip. Pause training to search all of the batch, as it is by now."
        )

    def _run(self) -> None:
        while not self._closed and self.mode != GONE:
            self._wake.wait(_POLL_SECONDS)
            self._wake.clear()
            try:
                self._sync()
                self.note = ""
            except GoneError:
                self.mode = GONE
                self.stopped = False
                self.note = ""
            except BusyError:
                self.note = "The trainer is not stepping. It may be compiling or evaluating."
            except errors.Error as error:
                self.note = str(error)
        if self.stopped:
            self._client.release()
        with contextlib.suppress(errors.Error):
            self._client.arm(None)

    def _sync(self) -> None:
        """Applies the mode and the breakpoint to the trainer, and fetches a clip if one is due."""
        client = self._client
        status = client.ask("status")["status"]
        if self.stopped and (self.mode != PAUSE or not status["held"]):
            self.stopped = False
            self.hit = None
            self._due = True
            self.mode = LIVE if self.mode == PAUSE else self.mode
            client.release()
            client.ask("resume")
        elif status["hit"] and not self.stopped:
            self.mode = PAUSE
        if self.condition != self._armed or (self._armed and not status["armed"]):
            self._armed = self.condition
            client.arm(self.condition)
        if self.mode == PAUSE and not self.stopped:
            client.hold(wire.MAX_WAIT_SECONDS)
            try:
                self._fetch(0)
            finally:
                self.hit = client.status["hit"]
                self.stopped = True
        elif self._due and self._can_fetch:
            self._fetch(wire.MAX_WAIT_SECONDS)

    def _fetch(self, timeout: float) -> None:
        """Pauses the trainer, copies a new clip, and sets the earliest time for the next one."""
        self._client.hold(timeout)
        remote, old = self._remote, self._clip
        now = time.monotonic()
        try:
            self._due = False
            steps = remote.steps
            if self._client.status["revision"] != remote.revision:
                old = _Clip(range(0), {}, old.health, {})
            remote.refresh()
            asked = [q for q, at in self._questions.copy().items() if now - at < _QUESTION_SECONDS]
            answers = {question: self._fetch_answer(question, old, steps) for question in asked}
            # The envs that a click in the list of the worst would show.
            hits = [a["position"][:_MAX_RANKED_ENVS] for q, a in answers.items() if q[0] == "rank"]
            if hit := self._client.status["hit"]:
                hits.append(np.searchsorted(self.env_ids, hit[:1]))
            kept = list(old.rows)[:_MAX_KEPT_ENVS] if old.steps == steps else []
            envs = dict.fromkeys(
                [*self._shown, *np.concatenate([[], *hits]).astype(int).tolist(), *kept]
            )
            rows = self._rows(list(envs), old, steps)
            # Use all the steps, since a trainer resets an unhealthy env before anyone has looked.
            worst = remote.rank(_HEALTH, np.asarray(steps), "max", len(self.env_ids), True).result()
            health = np.zeros(len(self.env_ids), np.uint8)
            health[worst["position"]] = worst["value"]
        finally:
            self._client.release()
        with self.lock:
            self._clip, self.steps = _Clip(steps, rows, health, answers), steps
            self.revision += 1
        interval = (time.monotonic() - now) / _TRAINER_TIME_FRACTION
        self._next_at = now + min(max(interval, _MIN_SECONDS), _MAX_SECONDS)
        self._arrived.set()

    def _fetch_answer(self, question: tuple[Any, ...], old: _Clip, steps: range) -> np.ndarray:
        """Asks the trainer a panel's question. Bands reuse the steps that the old clip has."""
        kind, measure, *arguments = question
        if kind == "rank":
            return self._remote.rank(measure, np.asarray(steps), *arguments).result()
        (percents,) = arguments
        old_bands = old.answers.get(question, np.zeros((0, len(percents))))
        kept = old_bands[_overlap(old.steps, steps)]
        new = np.asarray(steps[len(kept) :])
        if not len(new):
            return kept
        return np.concatenate([kept, self._remote.bands(measure, new, percents).result()])

    def _rows(self, envs: list[int], old: _Clip, steps: range) -> dict[int, np.ndarray]:
        """Fetches the envs' rows. It reuses the old clip's, which helps if training is slow."""
        shared = _overlap(old.steps, steps)
        known = [env for env in envs if env in old.rows]
        unknown = sorted(set(envs) - set(known))
        rows = {}
        for group, skip in ((known, len(old.steps[shared])), (unknown, 0)):
            new = self._remote.request(np.array(steps[skip:], int), np.array(group, int)).result()
            for index, env in enumerate(group):
                rows[env] = np.empty(len(steps), self.layout.record)
                rows[env][skip:] = new[:, index]
                if skip:
                    rows[env][:skip] = old.rows[env][shared]
        return {env: rows[env] for env in envs}


def _overlap(old: range, new: range) -> slice:
    """Returns the rows of an old clip with which a new one begins."""
    if new.start in old and new.stop >= old.stop:
        return slice(new.start - old.start, None)
    return slice(0)


def _failing(error: errors.Error) -> Request:
    def result() -> np.ndarray:
        raise error

    return Request(result)

"""A trainer as a window sees it: one copied moment after another, fetched on a thread of its own.

Training runs far faster than real time, so by the time a step is drawn the ring has dropped it. A
clip is the shown envs' past, with the answers to what the panels have been asking, of one moment.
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
from batchstudio.history.store import Request, Store, at_hand
from batchstudio.link import wire
from batchstudio.link.client import BusyError, GoneError
from batchstudio.link.remote import RemoteStore

LIVE, HOLD, PAUSE, GONE = "live", "hold", "pause", "gone"

_HEALTH = measures.Measure("health")
_FIRST_ENVS, _MAX_ENVS, _MAX_HITS = 9, 128, 6
_MIN_SECONDS, _IDLE_SECONDS, _QUESTION_SECONDS = 0.5, 0.2, 12.0
# The trainer waits while a clip is taken. Watching live may have this share of its time, or
# more where the picture would otherwise stand still for long.
_SHARE, _LONGEST_SECONDS = 0.025, 10.0


@dataclasses.dataclass(frozen=True)
class _Clip:
    """`rows` are by position, and `health` is every env's worst within the steps."""

    steps: range
    rows: dict[int, np.ndarray]
    health: np.ndarray
    answers: dict[tuple[Any, ...], np.ndarray]


class ClipStore(Store):
    """Any thread may set `mode`, `watching` and `condition`. The fetching thread follows them.

    Attributes:
        mode: `LIVE` takes a new clip when asked, `HOLD` keeps this one, and `PAUSE` stops
            training, so that any env can be fetched. `GONE` is for good.
        watching: Whether the clip is being played. One that is being scrubbed is kept too.
        condition: The breakpoint, if any.
        stopped: Whether training is in fact paused.
        hit: The env and step that stopped it, if a breakpoint did.
        note: Why there is no new clip, if there should be one.
    """

    def __init__(self, remote: RemoteStore) -> None:
        """Waits for the first clip."""
        super().__init__(remote.origin, remote.layout, remote.env_ids, range(0), remote.place)
        self._remote, self._client = remote, remote.client
        self.mode, self.watching, self.stopped, self.note = LIVE, True, False, ""
        self.condition: str | None = None
        self.hit: tuple[int, int] | None = None
        self._armed: str | None = None
        self._clip = _Clip(range(0), {}, np.zeros(0), {})
        self._shown = list(range(min(_FIRST_ENVS, len(self.env_ids))))
        self._questions: dict[tuple[Any, ...], float] = {}
        self._due, self._closed, self._next_at = False, False, 0.0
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
        if self.mode != GONE:
            self.mode = mode
            self._wake.set()

    def ask_next(self) -> None:
        if time.monotonic() > self._next_at:
            self._hurry()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def prepare(self, envs: np.ndarray) -> None:
        self._shown = envs.tolist()
        if not self._clip.rows.keys() >= set(self._shown) and self._can_fetch:
            self._arrived.clear()
            self._hurry()
            self._arrived.wait(_MIN_SECONDS)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        clip, rows = self._clip, steps - self._clip.steps.start
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(clip.steps):
            return _failing(errors.NotHeldError("The clip has moved on."))
        if clip.rows.keys() >= set(envs.tolist()) and len(envs):
            whole = np.empty((len(rows), len(envs)), self.layout.record)
            for index, position in enumerate(envs.tolist()):
                whole[:, index] = clip.rows[position][rows]
            return at_hand(whole if channel is None else whole[channel].copy())
        if self.stopped:
            return self._directly(lambda: self._remote.request(steps, envs, channel))
        if channel == "health" and len(steps) == 1:
            return at_hand(clip.health[None, envs])
        return _failing(self._lacking("An env is not"))

    def health_bits(self) -> Request:
        return at_hand(np.bitwise_or.reduce(self._clip.health))

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        """Unless training is paused, it is over all of the clip's steps."""
        if self.stopped:
            return self._directly(lambda: self._remote.rank(measure, steps, reduce, count, highest))
        return self._answer(("rank", measure, reduce, count, highest), slice(None))

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        question = "bands", measure, tuple(percents)
        if self.stopped and question not in self._clip.answers:
            return self._directly(lambda: self._remote.bands(measure, steps, percents))
        return self._answer(question, steps - self._clip.steps.start)

    @property
    def _can_fetch(self) -> bool:
        return self.mode == PAUSE or (self.mode == LIVE and self.watching)

    def _hurry(self) -> None:
        self._due = True
        self._wake.set()

    def _directly(self, ask: Callable[[], Request]) -> Request:
        """Asks when the result is wanted, so that nobody waits for the trainer with our lock."""

        def result() -> np.ndarray:
            with self._client:
                if self._remote.steps != self.steps:
                    raise errors.NotHeldError("Training has gone on.")
                return ask().result()

        return Request(result)

    def _answer(self, question: tuple[Any, ...], index: Any) -> Request:
        self._questions[question] = time.monotonic()
        if question in self._clip.answers:
            return at_hand(self._clip.answers[question][index])
        if self._can_fetch:
            self._hurry()
        return _failing(self._lacking("That is not"))

    def _lacking(self, what: str) -> errors.Error:
        if self.mode == GONE:
            return errors.Error(f"{what} in the last clip, and the trainer is gone.")
        kind = errors.NotHeldError if self._can_fetch else errors.Error
        return kind(
            f"{what} in this clip. Pause training to search all of the batch, as it is by now."
        )

    def _run(self) -> None:
        while not self._closed and self.mode != GONE:
            self._wake.wait(_IDLE_SECONDS)
            self._wake.clear()
            try:
                self._follow()
                self.note = ""
            except GoneError:
                self.mode, self.stopped, self.note = GONE, False, ""
            except BusyError:
                self.note = "The trainer is not stepping. It may be compiling or evaluating."
            except errors.Error as error:
                self.note = str(error)
        if self.stopped:
            self._client.release()
        with contextlib.suppress(errors.Error):
            self._client.arm(None)

    def _follow(self) -> None:
        """Brings the trainer in line with the mode, and fetches a clip if one is due."""
        client = self._client
        status = client.ask("status")["status"]
        if self.stopped and (self.mode != PAUSE or not status["held"]):
            self.stopped, self.hit, self._due = False, None, True
            self.mode = LIVE if self.mode == PAUSE else self.mode
            client.release()
            client.ask("resume")
        elif status["hit"] and not self.stopped:
            self.mode = PAUSE
        if self.condition != self._armed or (self._armed and not status["armed"]):
            self._armed = self.condition
            client.arm(self.condition)
        if self.mode == PAUSE and not self.stopped:
            client.hold(wire.LONGEST_WAIT)
            try:
                self._fetch(0)
            finally:
                self.hit, self.stopped = client.status["hit"], True
        elif self._due and self._can_fetch:
            self._fetch(wire.LONGEST_WAIT)

    def _fetch(self, timeout: float) -> None:
        self._client.hold(timeout)
        remote, old, now = self._remote, self._clip, time.monotonic()
        try:
            self._due, steps = False, remote.steps
            if self._client.status["revision"] != remote.revision:
                old = _Clip(range(0), {}, old.health, {})
            remote.refresh()
            asked = [q for q, at in self._questions.copy().items() if now - at < _QUESTION_SECONDS]
            answers = {question: self._asked(question, old, steps) for question in asked}
            # The envs that a click in the list of the worst would show.
            hits = [a["position"][:_MAX_HITS] for q, a in answers.items() if q[0] == "rank"]
            if hit := self._client.status["hit"]:
                hits.append(np.searchsorted(self.env_ids, hit[:1]))
            kept = list(old.rows)[:_MAX_ENVS] if old.steps == steps else []
            envs = dict.fromkeys(
                [*self._shown, *np.concatenate([[], *hits]).astype(int).tolist(), *kept]
            )
            rows = self._rows(list(envs), old, steps)
            # Over all the steps, since a trainer resets a sick env before anyone has looked.
            worst = remote.rank(_HEALTH, np.asarray(steps), "max", len(self.env_ids), True).result()
            health = np.zeros(len(self.env_ids), np.uint8)
            health[worst["position"]] = worst["value"]
        finally:
            self._client.release()
        with self.lock:
            self._clip, self.steps = _Clip(steps, rows, health, answers), steps
            self.revision += 1
        pause = (time.monotonic() - now) / _SHARE
        self._next_at = now + min(max(pause, _MIN_SECONDS), _LONGEST_SECONDS)
        self._arrived.set()

    def _asked(self, question: tuple[Any, ...], old: _Clip, steps: range) -> np.ndarray:
        kind, measure, *more = question
        if kind == "rank":
            return self._remote.rank(measure, np.asarray(steps), *more).result()
        kept = old.answers.get(question, np.zeros((0, len(more[0]))))[_shared(old.steps, steps)]
        new = np.asarray(steps[len(kept) :])
        return (
            np.concatenate([kept, self._remote.bands(measure, new, *more).result()])
            if len(new)
            else kept
        )

    def _rows(self, envs: list[int], old: _Clip, steps: range) -> dict[int, np.ndarray]:
        """Fetches only what the last clip lacks, which is little where training is slow."""
        shared, rows = _shared(old.steps, steps), {}
        known = [env for env in envs if env in old.rows]
        for group, skip in ((known, len(old.steps[shared])), (sorted({*envs} - {*known}), 0)):
            new = self._remote.request(np.array(steps[skip:], int), np.array(group, int)).result()
            for index, env in enumerate(group):
                rows[env] = np.empty(len(steps), self.layout.record)
                rows[env][skip:] = new[:, index]
                if skip:
                    rows[env][:skip] = old.rows[env][shared]
        return {env: rows[env] for env in envs}


def _shared(old: range, new: range) -> slice:
    """Returns the rows of an old clip with which a new one begins."""
    return (
        slice(new.start - old.start, None)
        if new.start in old and new.stop >= old.stop
        else slice(0)
    )


def _failing(error: errors.Error) -> Request:
    def result() -> np.ndarray:
        raise error

    return Request(result)

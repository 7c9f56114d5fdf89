"""The `Store` that a window shows of a trainer: its newest clip."""

import collections
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from batchstudio import errors
from batchstudio.history.origin import Origin
from batchstudio.history.query.measures import Measure
from batchstudio.history.store import Request, Store, completed
from batchstudio.link import clips
from batchstudio.link.clips import BandsQuestion, Clip, Question, RankQuestion

# A panel's question is answered with every clip, until this long after it was last asked.
_QUESTION_SECONDS = 12.0
_MAX_UNDRAWN_CLIPS = 4


class ClipSupplier(Protocol):
    """What gives a `ClipStore` its clips.

    Attributes:
        paused: Whether training is paused, so that the trainer's ring still has the clip's steps.
    """

    paused: bool

    @property
    def live(self) -> bool:
        """Whether newer clips will follow."""
        ...

    def fetch_soon(self) -> None:
        """Asks for a new clip, if the user's choices allow one."""

    def missing_error(self, what: str) -> errors.Error:
        """Returns the error for something that is not in the clip. `what` begins its message."""
        ...


class ClipStore(Store):
    """A store with the steps of one clip.

    A clip has only some of the envs. A request for more is passed on to the trainer while that is
    paused, and otherwise fails.

    Attributes:
        clip: The newest clip.
    """

    def __init__(self, remote: Store, supplier: ClipSupplier) -> None:
        super().__init__(remote.origin, remote.layout, remote.env_ids, range(0), remote.place)
        self._remote = remote
        self._supplier = supplier
        self._asked_at: dict[Question, float] = {}
        self.clip = clips.EMPTY
        # A clip reaches the screen some frames after it has arrived. Each has its revision here.
        self._undrawn = collections.deque[tuple[int, Clip, Origin]](maxlen=_MAX_UNDRAWN_CLIPS)
        self._drawn: tuple[Clip, Origin] | None = None

    @property
    def fixed(self) -> bool:
        return not self._supplier.live

    @property
    def nbytes(self) -> int:
        return self._remote.nbytes

    def replace_clip(self, clip: Clip, origin: Origin) -> None:
        with self.lock:
            self.clip = clip
            self.origin = origin
            self.steps = clip.steps
            self.revision += 1
            self._undrawn.append((self.revision, clip, origin))

    def mark_drawn(self, revision: int) -> None:
        """Says which revision's rows the window has on screen."""
        while self._undrawn and self._undrawn[0][0] <= revision:
            self._drawn = self._undrawn.popleft()[1:]

    def restore_drawn_clip(self) -> bool:
        """Goes back to the clip on screen, and returns whether a newer one had replaced it."""
        drawn = self._drawn
        if drawn is None or drawn[0] is self.clip:
            return False
        self.replace_clip(*drawn)
        return True

    def recent_questions(self) -> list[Question]:
        """Returns the questions that the next clip should answer."""
        since = time.monotonic() - _QUESTION_SECONDS
        return [question for question, at in self._asked_at.copy().items() if at > since]

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        clip = self.clip
        rows = steps - clip.steps.start
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(clip.steps):
            return _failing(errors.NotInHistoryError("The clip has moved on."))
        if clip.rows.keys() >= set(envs.tolist()) and len(envs):
            whole = np.empty((len(rows), len(envs)), self.layout.record)
            for index, position in enumerate(envs.tolist()):
                whole[:, index] = clip.rows[position][rows]
            return completed(whole if channel is None else whole[channel].copy())
        if self._supplier.paused:
            return self._from_trainer(lambda: self._remote.request(steps, envs, channel))
        return _failing(self._supplier.missing_error("An env"))

    def health_bits(self) -> Request:
        return completed(np.bitwise_or.reduce(self.clip.health))

    def rank(
        self, measure: Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        if self._supplier.paused:
            return self._from_trainer(
                lambda: self._remote.rank(measure, steps, reduce, count, highest)
            )
        if len(steps) < len(self.clip.steps):
            return _failing(self._supplier.missing_error("A ranking over some steps"))
        return self._answer(RankQuestion(measure, reduce, count, highest), slice(None))

    def bands(self, measure: Measure, steps: np.ndarray, percents: Sequence[float]) -> Request:
        question = BandsQuestion(measure, tuple(percents))
        if self._supplier.paused and question not in self.clip.answers:
            return self._from_trainer(lambda: self._remote.bands(measure, steps, percents))
        return self._answer(question, steps - self.clip.steps.start)

    def _from_trainer(self, ask: Callable[[], Request]) -> Request:
        """Returns a request that reads from the paused trainer, and not from the clip.

        It reads only when its result is wanted, so that nobody waits for the trainer with our lock.
        """

        def result() -> np.ndarray:
            with self._remote.one_moment():
                if self._remote.steps != self.steps:
                    raise errors.NotInHistoryError("Training has gone on.")
                return ask().result()

        return Request(result)

    def _answer(self, question: Question, index: slice | np.ndarray) -> Request:
        """Returns part of the clip's answer to a question, and has the next clips answer it too."""
        self._asked_at[question] = time.monotonic()
        if question in self.clip.answers:
            return completed(self.clip.answers[question][index])
        self._supplier.fetch_soon()
        return _failing(self._supplier.missing_error("That"))


def _failing(error: errors.Error) -> Request:
    def result() -> np.ndarray:
        raise error

    return Request(result)

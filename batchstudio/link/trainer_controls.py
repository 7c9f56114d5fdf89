"""Lets a window follow a trainer: watch it live, hold a clip, pause it, or set a breakpoint."""

import collections
import contextlib
import enum
import logging
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from batchstudio import errors
from batchstudio.history import search
from batchstudio.history.measures import Measure
from batchstudio.history.origin import Origin
from batchstudio.history.store import Request, Store, completed
from batchstudio.link import wire
from batchstudio.link.client import BusyError, GoneError, RemoteTrainer
from batchstudio.link.live_clips import (
    NO_CLIP,
    BandsQuery,
    ClipQuery,
    LiveClip,
    RankQuery,
    copy_clip,
)

# A panel's query is answered with every clip, until this long after it was last ordered.
_ORDER_SECONDS = 12.0
_MAX_UNDRAWN_CLIPS = 4
_FIRST_ENVS = 9  # in the first clip, before the window has said which envs it shows
_POLL_SECONDS = 0.2
_REQUESTER = "a window"
_LOG = logging.getLogger("batchstudio")
# A window that has drawn nothing for this long has been closed or hidden, or hangs.
_UNSEEN_SECONDS = 5.0
# The trainer waits while a clip is taken. Watching live may take this fraction of its time, or
# more if the picture would otherwise stand still for longer than the maximum.
_TRAINER_TIME_FRACTION = 0.025
_MIN_SECONDS, _MAX_SECONDS = 0.5, 10.0  # between two clips


class Mode(enum.Enum):
    """How the window follows a trainer. The first three are its buttons."""

    LIVE = enum.auto()
    """A new clip is taken when the last one has been played."""
    HOLD = enum.auto()
    """This clip stays, and training goes on. Pausing the playback or scrubbing chooses it too."""
    PAUSE = enum.auto()
    """Training is paused, so that any env can be fetched."""
    GONE = enum.auto()
    """The trainer has ended. This mode is final."""


class Availability(enum.Enum):
    """When a store can answer a query about the whole batch. See `order`."""

    READY = enum.auto()
    """It can answer now."""
    COMING = enum.auto()
    """The next clip will have the answer, and the store's revision will then change."""
    MISSING = enum.auto()
    """This clip lacks the answer, and no other clip is to follow."""


class TrainerControls:
    """Keeps a trainer and a `ClipStore` as the user wants them, from a thread of its own.

    No method waits for the trainer for long, so any of the window's threads may call it. The pause
    and the breakpoint apply only while the window calls `mark_seen`, so that a closed tab cannot
    leave training stopped.

    Attributes:
        store: The newest clip.
        mode: What the user has chosen. Change it with `choose`.
        condition: The breakpoint, if any.
        paused: Whether training is in fact paused.
        hit: The env and step at which training paused, if a breakpoint paused it.
        waiting_hit: The same, if that happened while a clip is held. The clip then stays, and
            training waits until the user leaves it.
        problem: The reason why a new clip is late, for the user.
        notices: What has happened to the pause that the user did not ask for, to be shown once.
    """

    def __init__(self, remote: Store, trainer: RemoteTrainer) -> None:
        """Waits for the first clip, and starts the thread."""
        self._remote = remote
        self._trainer = trainer
        self.store = ClipStore(remote, self)
        self.mode = Mode.LIVE
        self.condition: str | None = None
        self.paused = False
        self.hit: tuple[int, int] | None = None
        self.waiting_hit: tuple[int, int] | None = None
        self.problem = ""
        self.notices: collections.deque[str] = collections.deque(maxlen=1)
        self._seen_at = time.monotonic()
        self._sent_condition: str | None = None
        self._shown = list(range(min(_FIRST_ENVS, len(remote.env_ids))))
        self._clip_wanted = False
        self._closed = False
        self._next_clip_at = 0.0
        # Once the mode is HOLD, not even a clip that is already on its way may be shown.
        self._mode_lock = threading.Lock()
        self._wake = threading.Event()
        self._clip_arrived = threading.Event()
        self._fetch(trainer.timeout)
        threading.Thread(target=self._run, name="batchstudio clips", daemon=True).start()

    @property
    def live(self) -> bool:
        return self.mode is Mode.LIVE

    @property
    def readable(self) -> np.ndarray | None:
        """The ascending positions of the envs whose rows can be read, or None if all can."""
        return None if self.paused else np.array(sorted(self.store.clip.rows), int)

    @property
    def is_seen(self) -> bool:
        """Whether somebody is looking at the window."""
        return time.monotonic() - self._seen_at < _UNSEEN_SECONDS

    @property
    def can_fetch(self) -> bool:
        """Whether the user's choices allow a new clip."""
        return self.mode is Mode.PAUSE or (self.live and self.is_seen)

    def mark_seen(self) -> None:
        """Says that the window has drawn a frame for somebody."""
        self._seen_at = time.monotonic()

    def choose(self, mode: Mode) -> None:
        """Sets the mode, unless the trainer is gone. `HOLD` holds the clip that is on screen."""
        with self._mode_lock:
            was_moving_on = self.can_fetch and not self.paused
            if self.mode is not Mode.GONE:
                self.mode = mode
        if mode is Mode.HOLD and was_moving_on:
            self.store.restore_drawn_clip()
        self._wake.set()

    def keep_clip(self) -> bool:
        """Holds the clip on screen if it is being watched live, and so would soon be replaced.

        Returns whether a newer clip had already taken its place, and so may have moved the cursor.
        """
        with self._mode_lock:
            if not self.live:
                return False
            self.mode = Mode.HOLD
        self._wake.set()
        return self.store.restore_drawn_clip()

    def show(self, positions: np.ndarray) -> None:
        """Sets the envs that each clip has. It waits briefly if the present clip lacks one."""
        self._shown = positions.tolist()
        if not self.store.clip.rows.keys() >= set(self._shown) and self.can_fetch:
            self._clip_arrived.clear()
            self.fetch_soon()
            self._clip_arrived.wait(_MIN_SECONDS)

    def fetch_next(self) -> None:
        """Asks for a new clip, unless the last one is too recent."""
        if time.monotonic() > self._next_clip_at:
            self.fetch_soon()

    def fetch_soon(self) -> None:
        """Asks for a new clip, if the user's choices allow one."""
        if self.can_fetch:
            self._clip_wanted = True
            self._wake.set()

    def close(self) -> None:
        """Lets training go on, clears the breakpoint, and ends the thread."""
        self._closed = True
        self._wake.set()

    def _run(self) -> None:
        try:
            while not self._closed and self.mode is not Mode.GONE:
                self._wake.wait(_POLL_SECONDS)
                self._wake.clear()
                self.problem = self._try_to_sync()
        finally:
            self._end_pause()
            self._trainer.clear_breakpoint()

    def _try_to_sync(self) -> str:
        """Returns the `problem`, if there is one."""
        try:
            self._sync()
        except GoneError:
            self.mode, self.waiting_hit = Mode.GONE, None
        except BusyError:
            return "The trainer is not stepping. It may be compiling or evaluating."
        except errors.Error as error:
            return str(error)
        except Exception as error:
            # It may happen in every try, and the heartbeat would keep the trainer paused.
            self._end_pause()
            self._trainer.clear_breakpoint()
            self.waiting_hit = self._sent_condition = None
            if self.mode is not Mode.HOLD:
                self._give_up_pause(f"the window has failed to read it: {errors.describe(error)}")
            return errors.describe(error)
        return ""

    def _end_pause(self) -> None:
        if self.paused:
            self.paused, self.hit = False, None
            self._trainer.unpause()

    def _sync(self) -> None:
        """Applies the mode and the breakpoint to the trainer, and fetches a clip if one is due."""
        trainer = self._trainer
        trainer.poll()
        with self._mode_lock:
            hit = None if self.paused else trainer.hit
            self.waiting_hit = hit if self.mode is Mode.HOLD else None
            if hit and self.live:
                self.mode = Mode.PAUSE
        if self.mode is Mode.PAUSE and not self.is_seen:
            self._give_up_pause("nobody was looking at the window")
        elif self.mode is Mode.PAUSE and self.paused and not trainer.is_paused:
            self._give_up_pause(
                "the connection to the trainer was interrupted"
                if trainer.has_all_ranks
                else "the ranks of its job that are not paused cannot wait any longer"
            )
        if self.paused and self.mode is not Mode.PAUSE:
            self._clip_wanted = True
            self._end_pause()
            trainer.resume()
        self._sync_breakpoint()
        if self.mode is Mode.PAUSE and not self.paused:
            trainer.pause(wire.MAX_WAIT_SECONDS, _REQUESTER)
            try:
                self._fetch(None)
            finally:
                if self.mode is Mode.PAUSE:
                    self.hit, self.paused = trainer.hit, True
                else:
                    trainer.unpause()
        elif self._clip_wanted and self.can_fetch:
            self._fetch(None if self.paused else wire.MAX_WAIT_SECONDS)

    def _give_up_pause(self, reason: str) -> None:
        """Lets training go on. The clip is held, since the user paused in order to look at it."""
        self.mode = Mode.HOLD
        text = f"Training goes on, because {reason}."
        _LOG.warning(text)
        self.notices.append(text)

    def _sync_breakpoint(self) -> None:
        wanted = self.condition if self.is_seen else None
        trainer_forgot = self._sent_condition is not None and not self._trainer.has_breakpoint
        if wanted == self._sent_condition and not trainer_forgot:
            return
        self._sent_condition = wanted
        if wanted is not None:
            names = search.inferred_names_in(self.store, wanted)
            self._trainer.set_breakpoint(wanted, _REQUESTER, names)
            return
        self._trainer.clear_breakpoint()
        if self.condition is not None:
            _LOG.warning("The breakpoints are off until somebody looks at the window again.")

    def _fetch(self, timeout: float | None) -> None:
        """Copies a new clip, and sets the earliest time for the next one.

        Args:
            timeout: How long to wait for the trainer to pause, or None if the window has paused it.
        """
        with contextlib.ExitStack() as pause:
            if timeout is not None:
                self._trainer.pause(timeout)
                pause.callback(self._trainer.unpause)
            began = time.monotonic()
            self._clip_wanted = False
            positions = list(self._shown)
            if hit := self._trainer.hit:
                env, _ = hit
                positions.append(int(np.searchsorted(self.store.env_ids, env)))
            clip = copy_clip(self._remote, self.store.clip, positions, self.store.ordered_queries())
            origin = self._remote.origin
        # The store's lock comes first. A save holds it for long, and `choose` must not wait.
        with self.store.lock, self._mode_lock:
            if self.mode is not Mode.HOLD:
                self.store.replace_clip(clip, origin)
        interval = (time.monotonic() - began) / _TRAINER_TIME_FRACTION
        self._next_clip_at = began + min(max(interval, _MIN_SECONDS), _MAX_SECONDS)
        self._clip_arrived.set()


class ClipStore(Store):
    """A store with the steps of one clip.

    A clip has only some of the envs, and the rankings and percentiles that were ordered. A request
    for more is passed on to the trainer while that is paused, and otherwise fails.

    Attributes:
        clip: The newest clip.
    """

    def __init__(self, remote: Store, controls: TrainerControls) -> None:
        super().__init__(remote.origin, remote.layout, remote.env_ids, range(0), remote.place)
        self._remote = remote
        self._controls = controls
        self._ordered_at: dict[ClipQuery, float] = {}
        self.clip = NO_CLIP
        # A clip reaches the screen some frames after it has arrived. Each has its revision here.
        self._undrawn = collections.deque[tuple[int, LiveClip, Origin]](maxlen=_MAX_UNDRAWN_CLIPS)
        self._drawn: tuple[LiveClip, Origin] | None = None

    @property
    def fixed(self) -> bool:
        return not self._controls.live

    @property
    def nbytes(self) -> int:
        return self._remote.nbytes

    @property
    def at_hand(self) -> np.ndarray:
        return np.array(sorted(self.clip.rows), int)

    def replace_clip(self, clip: LiveClip, origin: Origin) -> None:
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

    def order(self, query: ClipQuery) -> Availability:
        """Has the next clips answer a query, and asks for one at once if this clip does not."""
        self._ordered_at[query] = time.monotonic()
        if self._controls.paused or query in self.clip.answers:
            return Availability.READY
        self._controls.fetch_soon()
        return Availability.COMING if self._controls.can_fetch else Availability.MISSING

    def ordered_queries(self) -> list[ClipQuery]:
        """Returns the queries that the next clip should answer."""
        since = time.monotonic() - _ORDER_SECONDS
        return [query for query, at in self._ordered_at.copy().items() if at > since]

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
        if self._controls.paused:
            return self._from_trainer(lambda: self._remote.request(steps, envs, channel))
        return self._missing("An env")

    def health_bits(self) -> Request:
        return completed(np.bitwise_or.reduce(self.clip.health))

    def rank(
        self, measure: Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        if self._controls.paused:
            return self._from_trainer(
                lambda: self._remote.rank(measure, steps, reduce, count, highest)
            )
        if len(steps) < len(self.clip.steps):
            return self._missing("A ranking over some steps")
        return self._answer(RankQuery(measure, reduce, count, highest), slice(None))

    def bands(self, measure: Measure, steps: np.ndarray, percents: Sequence[float]) -> Request:
        query = BandsQuery(measure, tuple(percents))
        if self._controls.paused and query not in self.clip.answers:
            return self._from_trainer(lambda: self._remote.bands(measure, steps, percents))
        return self._answer(query, steps - self.clip.steps.start)

    def outliers(self, steps: range) -> Request:
        if self._controls.paused:
            return self._from_trainer(lambda: self._remote.outliers(steps))
        return super().outliers(steps)

    def _from_trainer(self, ask: Callable[[], Request]) -> Request:
        """Returns a request that reads from the paused trainer, and not from the clip.

        It reads only when its result is wanted, so that nobody waits for the trainer with our lock.
        """

        def result() -> np.ndarray:
            # The user may end the window's pause at any moment, so this read has its own.
            with self._remote.one_moment():
                if self._remote.steps != self.steps:
                    raise errors.NotInHistoryError("Training has gone on.")
                return ask().result()

        return Request(result)

    def _answer(self, query: ClipQuery, index: slice | np.ndarray) -> Request:
        """Returns part of the clip's answer to a query."""
        if (answer := self.clip.answers.get(query)) is not None:
            return completed(answer[index])
        return self._missing("That")

    def _missing(self, what: str) -> Request:
        """Returns a request that fails, since the clip lacks something. `what` begins the text."""
        if self._controls.mode is Mode.GONE:
            return _failing(
                errors.Error(f"{what} is not in the last clip, and the trainer is gone.")
            )
        text = (
            f"{what} is not in this clip. Pause training to search all of the batch. That "
            "replaces the clip with the trainer's newest rows."
        )
        # While clips follow each other, what is missing may just have left with the last one.
        kind = errors.NotInHistoryError if self._controls.can_fetch else errors.Error
        return _failing(kind(text))


def order(store: Store, query: ClipQuery) -> Availability:
    """Has a trainer's next clips answer a query. Call it each time before asking the store.

    Any store but a `ClipStore` has all of its envs, and so is always ready.
    """
    return store.order(query) if isinstance(store, ClipStore) else Availability.READY


def _failing(error: errors.Error) -> Request:
    def result() -> np.ndarray:
        raise error

    return Request(result)

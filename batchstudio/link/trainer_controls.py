"""What a window can do with a trainer: watch it live, hold a clip, pause it, set a breakpoint."""

import collections
import enum
import logging
import threading
import time

import numpy as np

from batchstudio import errors
from batchstudio.history.store import Store
from batchstudio.link import clips, wire
from batchstudio.link.client import BusyError, GoneError, RemoteTrainer
from batchstudio.link.clip_store import ClipStore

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
        self._armed_condition: str | None = None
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

    def mark_seen(self) -> None:
        """Says that the window has drawn a frame for somebody."""
        self._seen_at = time.monotonic()

    def choose(self, mode: Mode) -> None:
        """Sets the mode, unless the trainer is gone. `HOLD` holds the clip that is on screen."""
        with self._mode_lock:
            was_moving_on = self._can_fetch and not self.paused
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
        if not self.store.clip.rows.keys() >= set(self._shown) and self._can_fetch:
            self._clip_arrived.clear()
            self.fetch_soon()
            self._clip_arrived.wait(_MIN_SECONDS)

    def fetch_next(self) -> None:
        """Asks for a new clip, unless the last one is too recent."""
        if time.monotonic() > self._next_clip_at:
            self.fetch_soon()

    def fetch_soon(self) -> None:
        if self._can_fetch:
            self._clip_wanted = True
            self._wake.set()

    def missing_error(self, what: str) -> errors.Error:
        if self.mode is Mode.GONE:
            return errors.Error(f"{what} is not in the last clip, and the trainer is gone.")
        # A panel asks again after this kind of error, and the next clip may have the answer.
        kind = errors.NotInHistoryError if self._can_fetch else errors.Error
        return kind(
            f"{what} is not in this clip. Pause training to search all of the batch. That "
            "replaces the clip with the trainer's newest rows."
        )

    def close(self) -> None:
        """Lets training go on, clears the breakpoint, and ends the thread."""
        self._closed = True
        self._wake.set()

    @property
    def _can_fetch(self) -> bool:
        return self.mode is Mode.PAUSE or (self.live and self.is_seen)

    def _run(self) -> None:
        while not self._closed and self.mode is not Mode.GONE:
            self._wake.wait(_POLL_SECONDS)
            self._wake.clear()
            try:
                self._sync()
                self.problem = ""
            except GoneError:
                self.mode = Mode.GONE
                self.paused, self.waiting_hit = False, None
                self.problem = ""
            except BusyError:
                self.problem = "The trainer is not stepping. It may be compiling or evaluating."
            except errors.Error as error:
                self.problem = str(error)
        if self.paused:
            self._trainer.unpause()
        self._trainer.disarm()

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
            self._give_up_pause("the connection to the trainer was interrupted")
        if self.paused and self.mode is not Mode.PAUSE:
            self.paused = False
            self.hit = None
            self._clip_wanted = True
            trainer.unpause()
            trainer.resume()
        self._sync_breakpoint()
        if self.mode is Mode.PAUSE and not self.paused:
            trainer.pause(wire.MAX_WAIT_SECONDS, _REQUESTER)
            try:
                self._fetch(0)
            finally:
                if self.mode is Mode.PAUSE:
                    self.hit, self.paused = trainer.hit, True
                else:
                    trainer.unpause()
        elif self._clip_wanted and self._can_fetch:
            self._fetch(wire.MAX_WAIT_SECONDS)

    def _give_up_pause(self, reason: str) -> None:
        """Lets training go on. The clip is held, since the user paused in order to look at it."""
        self.mode = Mode.HOLD
        text = f"Training goes on, because {reason}."
        _LOG.warning(text)
        self.notices.append(text)

    def _sync_breakpoint(self) -> None:
        wanted = self.condition if self.is_seen else None
        trainer_forgot = self._armed_condition is not None and not self._trainer.is_armed
        if wanted == self._armed_condition and not trainer_forgot:
            return
        self._armed_condition = wanted
        if wanted is not None:
            self._trainer.arm(wanted, _REQUESTER)
            return
        self._trainer.disarm()
        if self.condition is not None:
            _LOG.warning("The breakpoints are off until somebody looks at the window again.")

    def _fetch(self, timeout: float) -> None:
        """Pauses the trainer, copies a new clip, and sets the earliest time for the next one."""
        self._trainer.pause(timeout)
        began = time.monotonic()
        try:
            self._clip_wanted = False
            positions = list(self._shown)
            if hit := self._trainer.hit:
                env, _ = hit
                positions.append(int(np.searchsorted(self.store.env_ids, env)))
            questions = self.store.recent_questions()
            with self._remote.one_moment():
                clip = clips.fetch(self._remote, self.store.clip, positions, questions)
                origin = self._remote.origin
        finally:
            self._trainer.unpause()
        # The store's lock comes first. A save holds it for long, and `choose` must not wait.
        with self.store.lock, self._mode_lock:
            if self.mode is not Mode.HOLD:
                self.store.replace_clip(clip, origin)
        interval = (time.monotonic() - began) / _TRAINER_TIME_FRACTION
        self._next_clip_at = began + min(max(interval, _MIN_SECONDS), _MAX_SECONDS)
        self._clip_arrived.set()

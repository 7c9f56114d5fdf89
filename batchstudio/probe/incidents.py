"""Decides which events are saved as incidents, which of those stay, and which are announced."""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.checks.not_finite import MAX_OF_ONE_SIGNAL
from batchstudio.history.runs.run_folder import INCIDENT, SavedClip
from batchstudio.history.schema.state import BAD_NUMBER, Health
from batchstudio.history.store import Store
from batchstudio.probe import events
from batchstudio.probe.clips import ClipSaver, CopiedClip, how_to_open
from batchstudio.probe.events import Event, Kind
from batchstudio.probe.faults import Faults

FLOOD_STEPS = 16
"""Repeats that come this often are looked at together, once in so many steps."""

_MAX_HELD_STEPS = 1000
# A trainer that has stopped stepping may be hanging, and is often killed without notice.
_IDLE_SECONDS = 2.0
# Any further components of one channel count as one kind.
_MAX_COMPONENTS = 4
# The devices of one process report the same step at most this many events apart.
_REMEMBERED_STEPS = 64


class _Incident(NamedTuple):
    clip: CopiedClip
    text: str


@dataclasses.dataclass
class _Tally:
    """What is known about the events of one kind.

    Attributes:
        first: The step and the env of the first.
        room: How many of them are written at once, and how many stay.
        steps: The steps of the latest ones.
        held: The newest, while it is only in memory.
        unannounced: The line of the newest that is written, if it has been kept back.
        announced_count: The `count` at the last line.
    """

    first: tuple[int, int]
    room: int
    count: int = 0
    steps: collections.deque[int] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_REMEMBERED_STEPS)
    )
    held: _Incident | None = None
    unannounced: str = ""
    announced_count: int = 0

    @property
    def is_repeating(self) -> bool:
        return self.count > self.room


class Incidents:
    """Saves the past of envs that go wrong, even if no viewer is attached.

    The first events of a kind are written at once. Of its later ones the newest is held in memory,
    and is written after a while, when something new happens, or when the steps stop. So an event
    that comes in every step costs few files and few lines. A newer incident takes the place of a
    repeat.
    """

    def __init__(
        self, clips: ClipSaver, limit: int, faults: Faults, announce: Callable[[str], None]
    ) -> None:
        """`limit` applies to bad numbers, and separately to all other incidents."""
        self._clips = clips
        self._limit = limit
        self._faults = faults
        self._announce = announce
        self._tallies: dict[Kind, _Tally] = {}
        # Anything but a bad number counts once for each env.
        self._known: set[tuple[int, int]] = set()
        self._saved: list[tuple[Kind, SavedClip]] = []
        self._last_written_step = 0
        self._last_checked_at = 0.0
        self._idle_timer: threading.Timer | None = None
        self._lock = threading.Lock()

    @property
    def is_enabled(self) -> bool:
        return self._limit > 0

    def flooding_marks(self, step: int) -> int:
        """Returns the bits of `Tape.marks` that have been repeating just before a step."""
        marks = 0
        for kind, tally in self._tallies.copy().items():
            if tally.is_repeating and step - tally.steps[-1] <= FLOOD_STEPS:
                marks |= kind.marks
        return marks

    def is_write_due(self, step: int) -> bool:
        """Returns whether a repeat has been held long enough. A frequent kind waits longer."""
        counts = [tally.count for tally in self._tallies.copy().values() if tally.held]
        waited = step - self._last_written_step
        return bool(counts) and waited >= min(2 * min(counts), _MAX_HELD_STEPS)

    def save(
        self, store: Store, rows: np.ndarray, marks: np.ndarray, since: int, zero: int
    ) -> None:
        """Takes in the events from row `since` on.

        The two arrays are a tape's `incident_rows` and `marks`. Its row 0 is the step `zero`.
        """
        with self._lock, self._faults.contained("save an incident"):
            steps, is_new = rows.astype(np.int64) + zero, rows >= max(since, 0)
            is_late = is_new & (steps < store.steps.start)
            if is_late.any():
                self._faults.log_once(
                    "a late incident",
                    f"batchstudio cannot save an incident. Env {store.env_ids[is_late][0]} had one "
                    f"at step {steps[is_late][0]}, which had left the ring when the tape was "
                    "answered. Raise history, or call answer more often.",
                )
            if len(positions := np.flatnonzero(is_new & ~is_late)):
                num_other_finite = int(np.sum(np.delete(marks, positions) & BAD_NUMBER == 0))
                self._take(store, events.find(store, positions, zero + since, num_other_finite))
            if self.is_write_due(store.steps.stop):
                self._write_held(store.steps.stop)
            self._last_checked_at = time.monotonic()
            if self._idle_timer is None and any(each.held for each in self._tallies.values()):
                self._start_idle_timer(_IDLE_SECONDS)

    def flush(self) -> None:
        """Writes and announces the newest incident of each kind, if that has not been done."""
        with self._lock:
            self._write_held(self._last_written_step, must_announce=True)

    def _start_idle_timer(self, seconds: float) -> None:
        self._idle_timer = threading.Timer(seconds, self._write_if_idle)
        self._idle_timer.daemon = True
        self._idle_timer.start()

    def _write_if_idle(self) -> None:
        with self._lock, self._faults.contained("save an incident"):
            # The trainer may have written the repeats while this thread waited for the lock.
            if threading.current_thread() is not self._idle_timer:
                return
            if (left := self._last_checked_at + _IDLE_SECONDS - time.monotonic()) > 0:
                self._start_idle_timer(left)
            else:
                self._write_held(self._last_written_step)

    def _take(self, store: Store, found: list[Event]) -> None:
        # A copy waits for the device, so it is put off until it is known to be needed.
        newest: dict[Kind, Event] = {}
        for event in found:
            kind = self._coarse(event.kind)
            step, env = event.mark.step, int(store.env_ids[event.positions[0]])
            if self._is_known(kind, step, env) or self._is_sequel(store, event):
                continue
            room = min(self._limit, MAX_OF_ONE_SIGNAL) if kind.channel else self._limit
            tally = self._tallies.get(kind) or _Tally((step, env), room)
            tally.steps.append(step)
            tally.count += 1
            self._tallies[kind], newest[kind] = tally, event
            if not tally.is_repeating:
                self._hold(store, newest)
                self._write_held(step, must_announce=True)
        self._hold(store, newest)

    def _coarse(self, kind: Kind) -> Kind:
        """Keeps the number of kinds small, however many components a signal has."""
        components = {each.component for each in self._tallies if each.channel == kind.channel}
        has_room = kind.component in components or len(components) < _MAX_COMPONENTS
        return kind if has_room else kind._replace(component=None)

    def _is_known(self, kind: Kind, step: int, env: int) -> bool:
        if kind.is_bad_number:
            return kind in self._tallies and step in self._tallies[kind].steps
        is_known = (env, kind.marks) in self._known
        self._known.add((env, kind.marks))
        return is_known

    def _is_sequel(self, store: Store, event: Event) -> bool:
        """Returns whether all actions went bad soon after a NaN of a new kind, and says so."""
        if not (event.kind.is_widespread and event.kind.channel == "action"):
            return False
        causes = [
            tally.first
            for kind, tally in self._tallies.items()
            if kind.marks & (Health.NOT_FINITE | Health.SIGNAL_NOT_FINITE)
            and not (kind.is_contained or tally.is_repeating)
            and store.steps.start <= tally.first[0] < event.mark.step
        ]
        if causes:
            step, env = min(causes)
            self._faults.log_once(
                f"what follows from step {step}",
                f"The actions of {event.mark.turned} envs went bad at once at step "
                f"{event.mark.step}. That most likely follows from the incident at step {step} in "
                f"env {env}, and is not saved again.",
            )
        return bool(causes)

    def _hold(self, store: Store, newest: dict[Kind, Event]) -> None:
        """Copies the rows of some events out of the ring, and empties `newest`."""
        while newest:
            kind, event = newest.popitem()
            window = range(event.mark.step, event.mark.step + 1)
            clip = self._clips.copy(store, INCIDENT, window, event.positions, incident=event.mark)
            self._tallies[kind].held = _Incident(clip, event.text(store))

    def _write_held(self, step: int, must_announce: bool = False) -> None:
        self._last_written_step = step
        if self._idle_timer is not None:
            self._idle_timer.cancel()
            self._idle_timer = None
        for kind, tally in sorted(self._tallies.items(), key=lambda each: each[1].steps[-1]):
            held, tally.held = tally.held, None
            if held is not None:
                with self._faults.contained("save an incident"):
                    self._write(kind, tally, held)
            if tally.unannounced and (must_announce or tally.count >= 2 * tally.announced_count):
                self._announce(tally.unannounced)
                tally.unannounced, tally.announced_count = "", tally.count

    def _write(self, kind: Kind, tally: _Tally, incident: _Incident) -> None:
        path, text = self._clips.save(incident.clip), incident.text
        if tally.is_repeating:
            text += f" That has happened {tally.count:,} times, and only some are kept."
        if path is not None:
            text += f" {how_to_open(path, also_how_to_send=tally.count == 1)}"
        tally.unannounced = text
        self._saved.append((kind, incident.clip.entry))
        rivals = [each for each in self._saved if each[0].is_bad_number == kind.is_bad_number]
        alike = [each for each in rivals if each[0] == kind]
        among = alike if len(alike) > tally.room else rivals if len(rivals) > self._limit else None
        if among:
            _, entry = among[_least_needed([kind for kind, _ in among])]
            self._saved = [each for each in self._saved if each[1] is not entry]
            self._clips.remove(entry)


def _least_needed(kinds: list[Kind]) -> int:
    """Returns the index of the incident to delete, given the kind of each, the oldest first."""

    def need(index: int) -> tuple[int, ...]:
        kind = kinds[index]
        is_first, is_last = kind not in kinds[:index], kind not in kinds[index + 1 :]
        may_have_caused_the_newest = index == len(kinds) - 2 and is_last and not kind.is_contained
        return may_have_caused_the_newest, is_first, is_last, index == 0, -kinds.count(kind)

    return min(range(len(kinds) - 1), key=need)

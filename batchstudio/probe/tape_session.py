"""A probe inside `jit`, `scan` or `pmap`: the host's side of `dialogue`, for every device.

Devices run apart between collectives, but make the same calls. So that a read is of one moment,
they meet: all stop at the same call, which none has yet passed.
"""

import concurrent.futures
import dataclasses
import functools
import threading
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.history.joined import JoinedStore
from batchstudio.history.store import Origin
from batchstudio.probe import host_calls
from batchstudio.probe.host_calls import News, Question, TapePart
from batchstudio.probe.incidents import Incidents
from batchstudio.probe.session import Holder, Session, held_steps, newly_flagged
from batchstudio.probe.tape import Plan

_ANSWER_SECONDS = 30.0


@dataclasses.dataclass
class _Device:
    """What is known of one device's tape.

    Attributes:
        calls: How many calls that were due it has made.
        next_first: The step at which a new tape would begin.
        tables: Which of the session's tables it has, or -1 for a new tape.
        saving: Whether an incident of its is being saved.
    """

    calls: int = 0
    next_first: int = 0
    tables: int = 0
    stopped: bool = False
    saving: bool = False
    inbox: list[tuple[Question, concurrent.futures.Future[Any]]] = dataclasses.field(
        default_factory=list
    )
    answering: concurrent.futures.Future[Any] | None = None


class TapeSession(Session):
    """The three methods that a program calls run on its devices' threads."""

    def __init__(
        self,
        plan: Plan,
        every: int,
        incidents: Incidents | None,
        origin: Origin,
        env_ids: np.ndarray,
    ) -> None:
        super().__init__(plan, every, incidents)
        runs = env_ids.reshape(-1, plan.envs)
        self._devices = [_Device() for _ in runs]
        self._parts = [
            TapePart(origin, plan, ids, functools.partial(self._ask, device))
            for ids, device in zip(runs, self._devices, strict=True)
        ]
        self.store = JoinedStore(origin, self._parts, range(0), "device")
        self._meeting: int | None = None

    @property
    def still(self) -> bool:
        return all(device.stopped for device in self._devices)

    def arrive(self, news: Any) -> np.ndarray:
        """Returns the tape's first step, and whether there are questions."""
        index, first, count, looked, due, alarm, hit_row, hit_env = News(*np.asarray(news).tolist())
        device, part = self._devices[index], self._parts[index]
        with self.changed:
            if looked == 0:
                first, device.tables = device.next_first, -bool(self._table.count) or self._tables
            steps = held_steps(first, count, self.plan.capacity)
            if index == 0:
                # A tape that is written twice gives the same steps other rows.
                self.store.revision += steps.stop <= self.store.steps.stop
                self.store.steps = steps
            part.zero, part.steps = first, steps
            if hit_row >= 0 and device.tables == self._tables:
                self._met(part.env_ids[hit_env], first + hit_row)
            if due:
                # The rows that follow may never be told of, so a new tape leaves room for them.
                if count:
                    device.next_first = max(device.next_first, steps.stop + self.every - 1)
                device.calls += 1
                device.stopped = device.calls == self._meeting
            if alarm and self._incidents is not None and self._incidents.wanted:
                device.saving = True
                threading.Thread(target=self._save, args=[index, looked], daemon=True).start()
            if self.holders:
                self.changed.notify_all()
            wanted = device.stopped or device.saving or device.tables != self._tables
        return np.array([first, wanted], np.int32)

    def next_question(self, device: Any, turn: Any) -> Question:
        own = self._devices[int(device)]
        with self.changed:
            self.changed.wait_for(lambda: own.inbox or not (own.stopped or own.saving))
            if own.inbox:
                question, own.answering = own.inbox.pop(0)
                return question
            if own.tables != self._tables:
                own.tables = self._tables
                return Question.of(self.plan, host_calls.TABLE, self._table)
        return Question.of(self.plan, host_calls.STOP)

    def take_answer(self, device: Any, answer: Any) -> np.int32:
        if future := self._devices[int(device)].answering:
            future.set_result(np.concatenate(answer))
        return np.int32(0)

    def _join(self, holder: Holder) -> None:
        super()._join(holder)
        if self.holders and self._meeting is None:
            self._meeting = max(device.calls for device in self._devices) + 1

    def _go_on(self) -> None:
        self._meeting = None
        for device in self._devices:
            device.stopped = False

    def _ask(self, device: _Device, question: Question) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        with self.changed:
            if not (device.stopped or device.saving):
                raise errors.Error("Training has gone on.")
            device.inbox.append((question, future))
            self.changed.notify_all()
        return future.result(_ANSWER_SECONDS)

    def _save(self, index: int, since: int) -> None:
        part, incidents = self._parts[index], self._incidents
        try:
            assert incidents is not None
            found = newly_flagged(part.flagged(), since)
            incidents.save(part, [(position, part.zero + row) for position, row in found])
        finally:
            with self.changed:
                self._devices[index].saving = False
                self.changed.notify_all()

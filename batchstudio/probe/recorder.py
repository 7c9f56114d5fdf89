"""`Recorder`, through which every row of a trainer enters the ring."""

import atexit
import contextlib
import dataclasses
import functools
import os
import pathlib
import socket
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, TypeVar

import array_api_compat
import numpy as np
from numpy.typing import ArrayLike

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.analysis.lazy_pass import LazyPass
from batchstudio.history.model import models
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import Models
from batchstudio.history.origin import Origin, Signals
from batchstudio.history.ring.library import Library
from batchstudio.history.schema import signals
from batchstudio.history.schema.arrays import Array, dtype_name, to_numpy
from batchstudio.history.schema.channels import OFFERED
from batchstudio.link.server import Server, names_in_this_process
from batchstudio.probe import env_models, inputs, sigterm
from batchstudio.probe.answers import SessionResponder
from batchstudio.probe.clips import ClipSaver, IncidentFolder
from batchstudio.probe.faults import LOG, Faults
from batchstudio.probe.incidents import Incidents
from batchstudio.probe.loop_session import LoopSession
from batchstudio.probe.planner import MAX_BLOCK_STEPS, Form, Planner, Room
from batchstudio.probe.run_log import RunLog
from batchstudio.probe.run_writer import RunWriter
from batchstudio.probe.session import Fetch, MakeFetch, Savers, Session
from batchstudio.probe.settings import (
    DEFAULT_NAME,
    EnvDescription,
    ProbeOptions,
    absolute,
    job_id,
    this_rank,
)
from batchstudio.probe.tags import Tagger
from batchstudio.probe.tape import Plan

# The default of `answer_every`, where a check for viewers has to wait for a GPU.
_ACCELERATOR_EVERY = 16
# The rows of a long block are written after this long, so that viewers see them.
_MAX_QUEUED_SECONDS = 0.5
_RECORD_LOST_ROWS = "record some rows, so its history begins again after them"

_Queued = TypeVar("_Queued")
_MakeSession = Callable[[Plan, int, Savers, Origin], Session]


class Recorder:
    """Keeps the rows of one batch of envs, answers viewers, and saves clips.

    A Python loop calls `record` in each step, or `begin_blocks` once and then `add`. A compiled
    loop goes through `jax_tapes.Tapes`.

    Attributes:
        faults: Keeps exceptions from ending training.
        planner: Decides the ring's channels and its length.
        tagger: Gives the tags of the clips.
    """

    def __init__(
        self,
        description: EnvDescription,
        options: ProbeOptions,
        announce: Callable[[str], None] = LOG.warning,
    ) -> None:
        """Opens the socket and the log. The ring is allocated with the first row.

        `announce` tells the user of an incident.
        """
        self._announce = announce
        self.faults: Final = Faults()
        self.tagger: Final = Tagger(self.faults)
        self.tagger.describe(description)
        self._description = description
        self._options = options
        self.planner: Final = Planner(options, self.faults)
        self._session: Session | None = None
        self._process = os.getpid()
        self._at_close = contextlib.ExitStack()
        self._models = env_models.EnvModels()
        self._server = _open_server(options.name, self.faults)
        self._incident_folder: IncidentFolder | None = None
        self._savers = self._open_savers()
        self.tagger.first_step = self._savers.first_step
        # This is the one count of a Python loop's rows. Those in the queue come after it.
        self._written = self._savers.first_step
        self._queue: list[Any] = []
        # Until the queue has this many rows, or until this time, `add` only appends to it.
        self._queue_room, self._queue_deadline = 0, float("inf")
        self._unpack: Callable[[Sequence[Any]], Mapping[str, Array]] | None = None
        self._watch_for_the_end()

    @property
    def name(self) -> str:
        """The name that the trainer has got, with any rank or number."""
        return self._server.name

    @property
    def log_path(self) -> str | None:
        return self._savers.log and str(self._savers.log.path)

    @property
    def description(self) -> EnvDescription:
        return self._description

    @property
    def plan(self) -> Plan | None:
        return self.planner.plan

    @property
    def session(self) -> Session | None:
        return self._session

    @property
    def next_step(self) -> int:
        """The step of the next row. A tape may be ahead of it, by the rows it has not reported."""
        reported = 0 if self._session is None else self._session.store.steps.stop
        return max(self._next_step, reported)

    @property
    def _next_step(self) -> int:
        return self._written + len(self._queue)

    def record(self, data: inputs.Data, /, **channels: Any) -> None:
        """Adds a row, as `Probe.record` describes. Only the first call raises."""
        session = self._session or self._open_loop(data, channels, in_blocks=False)
        if not isinstance(session, LoopSession):
            raise errors.Error("This probe writes a tape. Make another one to record with.")
        if self._unpack is not None:
            raise errors.Error("This probe gets its rows from its env. Record with another.")
        with self.faults.contained("record a row"):
            values = inputs.named_values(self._description.model, data, channels)
            with self.faults.contained("change its ring to fit the rows"):
                self.planner.revise(values, functools.partial(self._adopt, session))
            try:
                row = inputs.fitted(session.plan.first, values, session.plan.library, self.faults)
            except errors.Error:
                # Its `qpos` does not fit, so it is no step of this batch.
                raise
            except Exception:
                # The row is lost, but it counts, so that later rows have their true steps.
                with session.store.lock, self.faults.contained(_RECORD_LOST_ROWS):
                    self._written += 1
                    raise
                return
            self._add(session, row)
            # The trainer may change its arrays once this has returned, unless they are JAX's.
            if not all(map(array_api_compat.is_jax_array, values.values())):
                session.finish_writing()

    def begin_blocks(
        self, example: _Queued, unpack: Callable[[Sequence[_Queued]], Mapping[str, Array]]
    ) -> int:
        """Allocates a ring to which `add` writes many rows at a time. Returns how many at most.

        In PyTorch, a block of rows takes hardly more operations than one row does.

        Args:
            example: A row like those that `add` will get. It is not recorded.
            unpack: Returns the state and the channels of consecutive rows by their names, as
                `[len(rows) * envs, ...]` arrays. In JAX, it gets one row at a time.
        """
        if self.plan is not None:
            raise errors.Error("This recorder has rows already. Call begin_blocks first.")
        self._open_loop(*inputs.state_and_channels(unpack([example])), in_blocks=True)
        self._unpack = unpack
        if self._savers.log is not None and self.planner.block_steps > MAX_BLOCK_STEPS:
            self._savers.log.expect_small_batch(self.planner.block_steps)
        return self.planner.block_steps

    def begin_again(self, example: object, dt: float) -> None:
        """Has `add` go on with rows that have other channels, or another `dt`.

        The ring drops its rows, once the log has read them. The steps go on counting.
        """
        session, unpack = self._session, self._unpack
        assert isinstance(session, LoopSession) and unpack is not None
        self._flush(session)
        self._description = dataclasses.replace(self._description, dt=dt)
        data, channels = inputs.state_and_channels(unpack([example]))
        library, model = session.plan.library, self._description.model
        first = inputs.first_row(model, data, channels, library, self.keeps, self.faults)
        plan = self.planner.begin(self._description, first, library, _room_of(library), "blocks")
        self._adopt(session, plan, keeps_rows=False)

    @property
    def next_slot(self) -> int:
        """The next row's place in its block. The rows of one `unpack` have consecutive places."""
        return (self._next_step - self._savers.first_step) % self.planner.block_steps

    def add(self, row: object) -> None:
        """Adds a row for the `unpack` of `begin_blocks`. It waits while training is paused.

        The row is kept until its block is written, so nothing may change it. Viewers see it from
        then on.
        """
        session: Any = self._session
        is_early = len(self._queue) < self._queue_room and time.monotonic() < self._queue_deadline
        if is_early and not session.paused_by:
            self._queue.append(row)
            return
        if not isinstance(session, LoopSession) or self._unpack is None:
            raise errors.Error("Call begin_blocks before add.")
        self._add(session, row)
        # Ranks must take the same turns.
        if self.planner.block_steps > MAX_BLOCK_STEPS and session.num_ranks == 1:
            self._make_room_in_queue(session)

    def fetch_at_checks(self, job: str, make_fetch: MakeFetch) -> None:
        """Has an adapter's arrays brought to the host with the one wait of each check.

        A check follows each block that `add` writes, and comes before `history` returns or `close`.
        Call this after `begin_blocks`. `job` is as for `Faults.contained`.
        """
        assert isinstance(self._session, LoopSession)
        contained = self.faults.contained(job)

        @contained
        def make_contained() -> Fetch | None:
            fetch = make_fetch()
            return fetch and fetch._replace(take=contained(fetch.take))

        self._session.fetches.append(make_contained)

    def restart(self, envs: ArrayLike | None = None) -> None:
        """Starts new episodes in envs that were reset without being done.

        `envs` are indices or a mask. The default is all. A mask on the device is not waited for.
        """
        session = self._session
        if not isinstance(session, LoopSession):
            return
        every_env = np.arange(session.plan.envs)
        given: Any = envs
        if getattr(given, "shape", None) != every_env.shape or dtype_name(given) != "bool":
            chosen = env_models.selected(every_env, env_models.positions_of(envs))
            given = np.isin(every_env, chosen)
        self._flush(session)
        session.restart(given)

    def history(self) -> History:
        """Returns the rows of a Python loop. During a pause, it lacks those in the queue."""
        if not isinstance(self._session, LoopSession):
            raise errors.Error("There is no history yet. Call record first, or give the tape.")
        # A write would wait for the pause to end, and the caller may be the one who has to end it.
        if not self._session.announced_pauses:
            self._flush(self._session)
            if self._session.fetches:
                with self.faults.contained("check the new rows"):
                    self._session.check_rows()
        return History(self._session.store)

    def describe(self, description: EnvDescription) -> None:
        """Replaces the description, for a trainer that learns about its envs only as it starts.

        Once the ring has been planned, only new `fields` count. Empty ones change nothing.
        """
        model, old_fields = self._description.model, self._description.fields
        fields = description.fields or old_fields
        if self.plan is None:
            self._description = description
            self.tagger.describe(description)
        self._description = dataclasses.replace(self._description, fields=fields)
        if self._session is not None and not env_models.are_equal(fields, old_fields):
            ids = self._session.store.env_ids
            own = {name: values[ids % len(values)] for name, values in fields.items()}
            self._change_models(None, Models(lambda: model, lambda: own, ids).fields, None)

    def leave_out_obs(self) -> None:
        """Has the task's observations checked but not recorded. Call it before the first row."""
        self.planner.options = dataclasses.replace(self.planner.options, obs=False)

    def keeps(self, name: str, value: object) -> bool:
        """Returns whether a channel is recorded. An adapter need not copy one that is not."""
        return self.planner.keeps(name, value)

    def set_models(
        self,
        fields: Mapping[str, ArrayLike],
        envs: ArrayLike | None = None,
        step: int | None = None,
    ) -> None:
        """Changes some envs' models, as `Probe.set_models` describes. A tape needs the `step`."""
        checked = models.checked_fields(self._description.model, fields)
        positions = env_models.positions_of(envs)
        if step is None and not isinstance(self._session, LoopSession | None):
            raise errors.Error("This probe writes a tape. Give the newest one, as tape=.")
        self._change_models(positions, checked, step)

    def tag(self, /, **tags: object) -> None:
        """Keeps some values with every clip and incident from now on. None removes a tag."""
        self.tagger.add(tags, self.next_step)

    def log_learner(self, /, **values: ArrayLike) -> None:
        """Adds the statistics of one update to the log, as `Probe.log_learner` describes."""
        if self._savers.log is not None:
            self._savers.log.add_learner({name: _mean(name, v) for name, v in values.items()})

    def follow(
        self,
        train_step: Callable[[int], int | None] | None = None,
        checkpoints: Callable[[], Iterable[pathlib.Path]] | None = None,
        period: int | None = None,
    ) -> None:
        """Says how to read the trainer's progress. What is left out stays as it was.

        Args:
            train_step: Returns the trainer's own count at one of the recent steps.
            checkpoints: Lists the checkpoints that the trainer has saved.
            period: After how many rows the trainer may drop a tape, so that the log must read it.
                Give it before the loop is traced.
        """
        self.tagger.follow(train_step, checkpoints)
        if period and self._savers.log is not None:
            self._savers.log.periods.append(period)

    def at_close(self, callback: Callable[[], object]) -> None:
        """Has a function called when the recorder is closed. The last one given comes first."""
        self._at_close.callback(callback)

    def save_pending(self) -> None:
        """Saves the last rows, incidents and part of the log, even during a pause."""
        session = self._session
        if session is None or session.is_closed or not self.is_trainer:
            return
        if isinstance(session, LoopSession):
            with session.store.lock:
                self._write_queue(session)
        with self.faults.contained("save an incident"):
            session.save_pending()
        if self._incident_folder is not None:
            self._incident_folder.queue.wait()

    def close(self) -> None:
        """Saves what is pending, and frees the trainer's name. It is also called at exit."""
        atexit.unregister(self.close)
        self._at_close.close()
        self.save_pending()
        if self._session is not None and self.is_trainer:
            self._session.close()
        if self._savers.log is not None and os.getpid() == self._process:
            self._savers.log.close()
        if self._incident_folder is not None and os.getpid() == self._process:
            self._incident_folder.queue.close()
        self.tagger.close()
        with self.faults.contained("stop watching for SIGTERM"):
            sigterm.unwatch(self.save_pending)
        self._server.close()

    # The next three methods are the steps with which both a Python loop and `Tapes` begin.

    def make_plan(
        self, data: inputs.Data, first: inputs.FirstRow, library: Library, room: Room, form: Form
    ) -> None:
        """Plans a ring for rows like `first`."""
        engine = self._description.engine or inputs.EngineInfo.of(data)
        described = dataclasses.replace(self._description, engine=engine)
        self.planner.begin(described, first, library, room, form)
        self._description = described

    def make_origin(self, num_devices: int) -> Origin:
        """Returns the origin of the rows that this process will write on that many devices."""
        plan, described = self.plan, self._description
        assert plan is not None and described.engine is not None
        rank, count = this_rank(), num_devices * plan.envs
        ids = rank.number * count + np.arange(count)
        first_models = self._models.begin(described, ids, plan.envs, rank.total)
        precision, tf32 = plan.library.matmul_precision()
        kinds = {signals.kind_of(name.removeprefix(OFFERED)) for name in plan.first.arrays}
        sees_obs = signals.OBS in kinds - set(map(signals.kind_of, self.planner.images))
        return Origin(
            first_models,
            LazyPass(described.engine.backend),
            described.task_name,
            described.engine.backend,
            described.step_seconds,
            matmul_precision=precision,
            tf32=tf32,
            components=described.components,
            live_tags=self.tagger.at,
            signals=Signals(
                sees_obs=sees_obs,
                obs_after_reset=described.obs_after_reset,
                has_truncated="truncated" in plan.first.arrays,
            ),
        )

    def open(self, make_session: _MakeSession, num_devices: int, every_on_a_cpu: int) -> Session:
        """Starts the session, and lets viewers use it."""
        plan = self.plan
        assert plan is not None
        every = self._every(plan, every_on_a_cpu)
        self._session = make_session(plan, every, self._savers, self.make_origin(num_devices))
        self._server.responder = SessionResponder(self._session, self.tagger)
        # The user may have set a handler since the probe was made, or forked a worker.
        self._watch_for_the_end()
        return self._session

    def _every(self, plan: Plan, on_a_cpu: int) -> int:
        """Returns the steps between two checks."""
        default = max(on_a_cpu, 1 if plan.library.place == "cpu" else _ACCELERATOR_EVERY)
        return max(min(self._options.answer_every or default, plan.capacity // 4), 1)

    def _adopt(self, session: LoopSession, plan: Plan, keeps_rows: bool = True) -> None:
        with session.trainers_turn(adds_row=False):
            session.adopt(plan, self._every(plan, self.planner.block_steps), keeps_rows)

    def _open_loop(
        self, data: inputs.Data, channels: Mapping[str, object], in_blocks: bool
    ) -> Session:
        """Allocates a ring for rows like this one. Raises `Error` if they cannot be recorded."""
        model = self._description.model
        library = inputs.library_for(inputs.named_values(model, data, channels))
        first = inputs.first_row(model, data, channels, library, self.keeps, self.faults)
        if library.name != "JAX":
            form = "blocks" if in_blocks else "rows"
            self.make_plan(data, first, library, _room_of(library), form)
            return self.open(LoopSession, 1, self.planner.block_steps)
        from batchstudio.probe import jax_sessions

        qpos = first.arrays["qpos"]
        jax_sessions.check_concrete(first.arrays.values())
        room = jax_sessions.room_on(jax_sessions.first_device(qpos))
        self.make_plan(data, first, library, room, "rows")
        return self.open(functools.partial(jax_sessions.JaxLoopSession, qpos), 1, 1)

    def _add(self, session: LoopSession, row: object) -> None:
        """Counts a row and queues it. The queue is written at the end of a block, or when due."""
        with session.trainers_turn():
            with session.store.lock:
                self._queue.append(row)
                is_late = time.monotonic() >= self._queue_deadline
                is_due = self.next_slot == 0 or is_late or session.is_due(self._next_step)
                if is_due:
                    self._write_queue(session)
            if is_due:
                with self.faults.contained("check the new rows"):
                    session.check()

    def _make_room_in_queue(self, session: LoopSession) -> None:
        """Lets `add` skip the trainer's turn for the rows before the next one at which work is due.

        A turn takes a fiftieth of the time in which PPO takes a step of one env.
        """
        done, log = self._next_step - self._savers.first_step, self._savers.log
        steps = [each - done % each for each in (self.planner.block_steps, session.every)]
        steps += [log.next_interval - self._next_step] if log else []
        self._queue_room = len(self._queue) + min(steps) - 1
        if not self._queue:
            self._queue_deadline = time.monotonic() + _MAX_QUEUED_SECONDS

    def _write_queue(self, session: LoopSession) -> None:
        """Appends the rows of the queue to the ring, as one block. The caller has the ring's lock.

        If that fails, the rows are lost. They stay counted, so later rows have their true steps.
        """
        # On SIGTERM this runs on another thread, while `add` may append.
        self._queue_room, rows = 0, self._queue.copy()
        if rows:
            steps = range(self._written, self._written + len(rows))
            del self._queue[: len(rows)]
            self._written = steps.stop
            with self.faults.contained(_RECORD_LOST_ROWS):
                session.write(steps, lambda: self._block_of(session.plan, rows))

    def _block_of(self, plan: Plan, rows: Sequence[Any]) -> Mapping[str, Array]:
        if self._unpack is None:
            # What `record` has queued is a block of one row already.
            return rows[0]
        data, channels = inputs.state_and_channels(self._unpack(rows))
        values = inputs.named_values(self._description.model, data, channels)
        return inputs.fitted(plan.first, values, plan.library, self.faults, len(rows))

    def _flush(self, session: LoopSession) -> None:
        """Writes the queue now, or as soon as training is not paused."""
        if self._queue:
            with session.trainers_turn(adds_row=False), session.store.lock:
                self._write_queue(session)

    def _change_models(
        self, positions: np.ndarray | None, fields: Fields, step: int | None
    ) -> None:
        """Gives the envs at some positions, or all, new fields from `step` or the next row on."""
        session = self._session
        if session is None:
            self._models.add_before_first_row(positions, fields)
            return
        store = session.store
        with store.lock:
            since = self.next_step if step is None else step
            changed = self._models.add(positions, fields, since, store.steps.start)
            if changed is not store.origin.models:
                session.set_origin(dataclasses.replace(store.origin, models=changed))

    def _open_savers(self) -> Savers:
        options, rank = self._options, this_rank()
        writer = None
        if options.log is not None:
            try:
                writer = RunWriter(
                    options.log, rank, options.log_every, options.log_limit, self.faults
                )
            except errors.Error:
                self._server.close()
                raise
        if options.incidents is not None:
            folder = absolute(options.incidents)
            self._incident_folder = IncidentFolder(folder, options.name, self.faults)
        elif writer is None:
            return Savers(None, None)
        clips = ClipSaver(self.tagger, writer, self._incident_folder)
        log = writer and RunLog(writer, clips, options.log_every, rank.total > 1, self.faults)
        return Savers(Incidents(clips, options.max_incidents, self.faults, self._announce), log)

    @property
    def is_trainer(self) -> bool:
        # A forked worker has no responder, and must leave the session to the trainer.
        return self._server.responder is not None

    def _watch_for_the_end(self) -> None:
        """Has the probe closed at exit, and what is pending saved on SIGTERM."""
        atexit.unregister(self.close)
        atexit.register(self.close)
        # A worker of `multiprocessing` ends without running what `atexit` has.
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing is not None and multiprocessing.parent_process() is not None:
            from multiprocessing import util

            util.Finalize(None, self.close, exitpriority=0)
        if self._savers.incidents is not None:
            with self.faults.contained("watch for SIGTERM"):
                sigterm.watch(self.save_pending)


def _open_server(name: str, faults: Faults) -> Server:
    """Opens the trainer's socket, and prints where it is."""
    rank = this_rank()
    wanted = f"{name}{rank.suffix}"
    if name != DEFAULT_NAME and wanted in names_in_this_process():
        raise errors.Error(
            f"The name {wanted!r} is in use by a trainer that is running in this process. Give "
            "this one another, as Probe(..., name=...), or close that one's probe."
        )
    server = Server(name, rank.suffix, job_id() if rank.total > 1 else "", faults.contained)
    if server.name != wanted:
        LOG.warning("Another trainer has the name %r, so this is %r.", wanted, server.name)
    if server.path is not None:
        with faults.contained("print where its socket is"):
            where = f"on {socket.gethostname()} at {server.path}"
            errors.say(f"batchstudio: {server.name} listens {where}", sys.stderr)
    return server


def _room_of(library: Library) -> Room:
    return Room(library.free_bytes(), library.total_bytes(), library.place)


def _mean(name: str, value: ArrayLike) -> float:
    try:
        # A loss that is not finite is kept, and is no reason for a warning.
        with np.errstate(all="ignore"):
            return float(to_numpy(value).astype(float, casting="same_kind").mean())
    except Exception as error:
        raise errors.Error(
            f"log_learner takes numbers, outside compiled code. {name} is a {type(value).__name__}."
        ) from error

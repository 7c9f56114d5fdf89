"""`Recorder`, which has what all forms of a probe share: its settings, its plan and its session."""

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.analysis.lazy_pass import LazyPass
from batchstudio.history.model import model_files
from batchstudio.history.model.models import Fields, ModelLog, Models
from batchstudio.history.origin import Origin, Signals
from batchstudio.history.ring import packing
from batchstudio.history.ring.library import Library
from batchstudio.history.schema import labels, signals, state
from batchstudio.history.schema.arrays import Array, dtype_name
from batchstudio.history.schema.channels import OFFERED
from batchstudio.link.server import Server
from batchstudio.probe import conditions, inputs, sigterm, tags, tape
from batchstudio.probe.answers import SessionResponder
from batchstudio.probe.faults import LOG, Faults
from batchstudio.probe.incidents import Incidents
from batchstudio.probe.run_log import RunLog
from batchstudio.probe.run_writer import RunWriter
from batchstudio.probe.session import Savers, Session
from batchstudio.probe.settings import ProbeOptions, names_to_try, this_rank
from batchstudio.probe.tags import Tagger
from batchstudio.probe.tape import Plan

_ACCELERATOR_EVERY = 16


class Recorder:
    """The state of one probe. The first row decides its plan, and then its session is opened.

    Attributes:
        task: The name of the task.
        dt: The seconds per step.
        fields: The randomised fields that the first row has.
        components: The task's own names for the numbers of some channels.
        records_obs: Whether to record the observations that a trainer offers.
        obs_after_reset: Whether a row with `done` set has the next episode's first observation.
        engine: The engine, if the probe is given arrays that were taken out of the engine's data.
        server: The socket, which listens from the start.
        log: The log, if the probe keeps a run.
        on_close: What to undo when the probe is closed.
    """

    def __init__(
        self, model: mujoco.MjModel, dt: float, fields: Fields, settings: ProbeOptions
    ) -> None:
        self.model = model
        self.task = model_files.name_of(model)
        self.dt = dt
        self.fields = fields
        self.components: dict[str, list[str]] = {}
        self.records_obs = settings.obs
        self.obs_after_reset = False
        self.engine: inputs.EngineInfo | None = None
        self.on_close = contextlib.ExitStack()
        self.faults = Faults()
        self.plan: Plan | None = None
        self.session: Session | None = None
        self._settings = settings
        self._backend = ""
        self._process = os.getpid()
        self._model_log: ModelLog | None = None
        self._early_changes: list[tuple[np.ndarray | None, Fields]] = []
        self.server = Server(names_to_try(settings.name), self.faults.contained)
        if self.server.name != next(names_to_try(settings.name)):
            LOG.warning("Another trainer has the default name, so this is %r.", self.server.name)
        self.tagger = Tagger(self.faults)
        self.tagger.of_task = {"task": self.task}
        self.log = self._open_log()
        self._incidents = None
        if settings.incidents is not None or self.log is not None:
            self._incidents = Incidents(
                settings.incidents,
                self.log,
                settings.name,
                settings.max_incidents,
                self.tagger,
                self.faults,
            )
        self._watch_for_the_end()

    @property
    def when(self) -> conditions.When | None:
        return self._settings.when

    def make_plan(self, data: inputs.Data, first: inputs.FirstRow, library: Library) -> Plan:
        """Returns the plan for rows like the first one. It does not yet adopt it."""
        float_type = "float64" if dtype_name(first.arrays["qpos"]) == "float64" else "float32"
        at_rest = {
            part: library.convert(value if value.dtype == bool else value.astype(float_type))
            for part, value in state.defaults(self.model).items()
        }
        when = None if self.when is None else self._incident_test(self.when, library)
        engine = self.engine or inputs.EngineInfo.of(data)
        make_row = tape.RowMaker(library, at_rest, self.dt, engine.overflows, when)
        capacity = packing.capacity_for(self._settings.history, self.dt)
        plan = tape.plan(make_row, first.arrays, capacity, self._incidents is not None)
        return dataclasses.replace(plan, aliases=first.aliases)

    def adopt_plan(self, plan: Plan, data: inputs.Data, free_bytes: int, place: str) -> Plan:
        """Makes a plan the probe's own, unless its ring does not fit in the free memory.

        The observations are left out if, with them, it leaves training less than half of that.
        """
        is_large = plan.capacity * plan.envs * plan.layout.row_bytes > free_bytes / 2
        must_shrink = self.records_obs and bool(plan.offered_obs) and is_large
        if must_shrink or not self.records_obs:
            plan = plan.without_offered_obs()
        step_bytes = plan.envs * plan.layout.row_bytes
        packing.check_probe_ring(step_bytes, plan.capacity, self.dt, free_bytes, place)
        if must_shrink:
            LOG.warning(packing.OBS_LEFT_OUT)
        self.plan = plan
        self._backend = (self.engine or inputs.EngineInfo.of(data)).backend
        return plan

    def open(
        self,
        make_session: Callable[[Plan, int, Savers, Origin, np.ndarray], Session],
        num_devices: int,
        every_on_a_cpu: int,
    ) -> None:
        """Starts the session, and lets viewers use it."""
        plan = self.plan
        assert plan is not None
        default = every_on_a_cpu if plan.library.place == "cpu" else _ACCELERATOR_EVERY
        every = max(min(self._settings.answer_every or default, plan.capacity // 4), 1)
        origin = self.origin(num_devices)
        savers = Savers(self._incidents, self.log)
        self.session = make_session(plan, every, savers, origin, origin.models.env_ids)
        self.server.responder = SessionResponder(self.session)
        # The user may have set a handler since the probe was made, or forked a worker.
        self._watch_for_the_end()

    def origin(self, num_devices: int) -> Origin:
        """Returns the origin of the rows that this process will write on that many devices."""
        plan = self.plan
        assert plan is not None
        rank, count = this_rank(), num_devices * plan.envs
        ids = rank.number * count + np.arange(count)
        fields = {
            name: _for_envs(name, values, ids, (1, plan.envs, count, count * rank.total))
            for name, values in self.fields.items()
        }
        log = self._model_log = ModelLog(self.model, fields, ids)
        for positions, changed in self._early_changes:
            log.add(0, _changed_envs(ids, positions, changed), changed, oldest_step=0)
        precision, tf32 = plan.library.matmul_precision()
        sees_obs = any(signals.kind_of(n.removeprefix(OFFERED)) == signals.OBS for n in plan.given)
        return Origin(
            log.models,
            LazyPass(self._backend),
            self.task,
            self._backend,
            self.dt,
            matmul_precision=precision,
            tf32=tf32,
            components=self.components,
            signals=Signals(sees_obs=sees_obs, obs_after_reset=self.obs_after_reset),
        )

    def change_models(
        self, positions: np.ndarray | None, fields: Fields, step: int | None = None
    ) -> None:
        """Gives the envs at some positions, or all, new fields from `step` or the next row on."""
        session, log = self.session, self._model_log
        if session is None or log is None:
            self._early_changes.append((positions, fields))
            return
        store = session.store
        envs = _changed_envs(store.env_ids, positions, fields)
        with store.lock:
            log.add(store.steps.stop if step is None else step, envs, fields, store.steps.start)
            if log.models is not store.origin.models:
                session.set_origin(dataclasses.replace(store.origin, models=log.models))

    def replace_fields(self, fields: Fields) -> None:
        """Gives all envs new fields, which may cover only one device's envs. See `_for_envs`."""
        if self.session is None:
            self.fields = fields
        elif not _same(fields, self.fields):
            self.fields, ids = fields, self.session.store.env_ids
            own = {name: values[ids % len(values)] for name, values in fields.items()}
            self.change_models(None, Models(lambda: self.model, lambda: own, ids).fields)

    def close(self) -> None:
        atexit.unregister(self.close)
        self.on_close.close()
        if self._owns_session:
            with self.faults.contained("save an incident"):
                assert self.session is not None
                self.session.close()
        if self.log is not None and os.getpid() == self._process:
            self.log.close()
        with self.faults.contained("stop watching for SIGTERM"):
            sigterm.unwatch(self._save_pending)
        self.server.close()

    def describe_task(self, name: str, settings: Mapping[str, object], action_repeat: int) -> None:
        """Takes what a trainer knows about its task."""
        self.task = name
        self.tagger.of_task = {"task": name, "action_repeat": action_repeat}
        with self.faults.contained("keep the task's settings"):
            self.tagger.of_task |= {"settings": tags.as_json("Each setting", settings)}

    def _open_log(self) -> RunLog | None:
        settings, rank = self._settings, this_rank()
        if settings.log is None:
            return None
        every = settings.log_every
        try:
            writer = RunWriter(settings.log, rank, every, settings.log_limit, self.faults)
        except OSError as error:
            LOG.warning("batchstudio cannot keep its log. Training goes on. %s", error)
            return None
        except errors.Error:
            self.server.close()
            raise
        return RunLog(writer, every, rank.total > 1, self.tagger, self.faults)

    def _incident_test(
        self, when: conditions.When, library: Library
    ) -> Callable[[tape.Row], Array]:
        """Returns the test of `when=`. If it fails after the first row, the row is still kept."""
        namer = functools.partial(labels.components, self.model, self.components)
        test = conditions.for_library(when, namer, library)

        def contained_test(row: tape.Row) -> Array:
            if self.session is None:
                return test(row)
            with self.faults.contained("test a row with when=, so it counts as not met"):
                return test(row)
            return library.full(row["qpos"].shape[:1], False, "bool")

        return contained_test

    @property
    def _owns_session(self) -> bool:
        # A forked worker has no responder, and must leave the session to the trainer.
        return self.session is not None and self.server.responder is not None

    def _watch_for_the_end(self) -> None:
        """Has the probe closed at exit, and what is pending saved on SIGTERM."""
        atexit.unregister(self.close)
        atexit.register(self.close)
        # A worker of `multiprocessing` ends without running what `atexit` has.
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing is not None and multiprocessing.parent_process() is not None:
            from multiprocessing import util

            util.Finalize(None, self.close, exitpriority=0)
        if self._incidents is not None:
            with self.faults.contained("watch for SIGTERM"):
                sigterm.watch(self._save_pending)

    def _save_pending(self) -> None:
        if self.session is not None and self._owns_session:
            with self.faults.contained("save an incident"):
                self.session.save_pending()


def _same(first: Fields, second: Fields) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(first[name], second[name]) for name in first
    )


def _for_envs(
    name: str, values: np.ndarray, ids: np.ndarray, lengths: tuple[int, ...]
) -> np.ndarray:
    """Returns a randomised field's values for the envs `ids`.

    `values` may have any of `lengths`. If it has fewer envs than this process, it is repeated.
    """
    if len(values) not in lengths:
        raise errors.Error(
            f"The model has {name} for {len(values)} envs, but the data has {len(ids)}."
        )
    return values[ids % len(values)]


def _changed_envs(ids: np.ndarray, positions: np.ndarray | None, fields: Fields) -> np.ndarray:
    """Returns the envs that `set_models` has been given, after checking them against the fields."""
    if positions is not None and positions.dtype == bool:
        if len(positions) != len(ids):
            raise errors.Error(f"The mask envs= has {len(positions)} entries, for {len(ids)} envs.")
    elif positions is not None and not ((positions >= 0) & (positions < len(ids))).all():
        raise errors.Error(f"envs= must be indices into this trainer's envs, 0 to {len(ids) - 1}.")
    envs = ids if positions is None else ids[positions]
    for name, values in fields.items():
        if len(values) != len(envs):
            raise errors.Error(
                f"{name} has values for {len(values)} envs, but {len(envs)} are to be changed. "
                "Give one value for each of envs=."
            )
    return envs

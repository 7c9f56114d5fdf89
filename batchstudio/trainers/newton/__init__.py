"""The adapter of Newton's `SolverMuJoCo`, in a user's own loop.

`steps` counts the solver's steps, `tap` notes on the device what they began with, and `rows` copies
the rows. `model` makes the `MjModel`, with `names` and `shapes`, for Isaac Lab too.
"""

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import warp as wp

from batchstudio.link.server import names_in_this_process
from batchstudio.probe import inputs
from batchstudio.probe.settings import EnvDescription
from batchstudio.trainers import hooks, launch
from batchstudio.trainers.adapter import Adapter, Job, Start, awaits_env
from batchstudio.trainers.newton import model, rows, steps, tap

if TYPE_CHECKING:
    from newton.solvers import SolverMuJoCo  # pyright: ignore[reportMissingImports]

# The names of the open probes that `run` has given to solvers.
_started: set[str] = set()


class NewtonAdapter(Adapter):
    """Records a solver, through hooks on its `step` and on `wp.capture_launch`."""

    env_class = "SolverMuJoCo"
    leaves_log_to_script = True

    @classmethod
    def describe(cls, env: "SolverMuJoCo") -> EnvDescription:
        """The model and `dt` are replaced once the solver has stepped."""
        model.check_backend(env)
        data, own_contacts = env.mjw_data, bool(env.mjw_model.opt.run_collision_detection)
        settings = {"num_envs": data.nworld, "use_mujoco_contacts": own_contacts}
        engine = inputs.EngineInfo.of(data)
        return EnvDescription(env.mj_model, task="Newton", settings=settings, engine=engine)

    @classmethod
    def patch(cls, module: ModuleType, start: Start) -> None:
        """A solver is started in its first step, unless the process has another thing to record."""
        solver_class = hooks.member(module, cls.env_class, "env_class")
        initialise = solver_class.__init__

        @functools.wraps(initialise)
        def initialise_and_wait(solver: Any, /, *arguments: object, **options: object) -> None:
            initialise(solver, *arguments, **options)
            with launch.reporting_errors():
                if (given := launch.Launch.of_this_process()) and not awaits_env(given):
                    # The first step may be in a capture, when nothing can be allocated.
                    tap.SolverTap.of(solver)
                    hooks.Hook(solver, "step", _starting(solver, start))

        solver_class.__init__ = initialise_and_wait

    @classmethod
    def take_over(cls, module: ModuleType, job: Job) -> None:
        cause = (
            "A loop over Newton's solver can be recorded, but evaluate and branch do not work with "
            "it. Use `batchstudio run`, and then `explain` or `replay` on its log."
        )
        cls.patch(module, lambda _: job.refuse(cause))

    def attach(self) -> None:
        solver, recorder = self.env, self.recorder
        writer = rows.RowWriter(recorder)
        counter = steps.StepCounter(solver, recorder, writer)
        self.replace(solver, "step", counter.step)
        self.replace(solver, steps.PHYSICS, counter.step_physics)
        self.after(solver, "notify_model_changed", counter.after_notify)
        # Warp and the recorder outlive the solver, and must not keep its memory from being freed.
        alive, own_launch, own_history = weakref.ref(counter), wp.capture_launch, recorder.history

        def capture_launch(graph: wp.Graph, stream: Any = None) -> object:
            if each := alive():
                return each.launch(own_launch, graph, stream)
            return own_launch(graph, stream)

        def record(data: object, /, **channels: object) -> None:
            if each := alive():
                each.record(data, **channels)

        def history() -> object:
            writer.begin_now()
            return own_history()

        self.replace(wp, "capture_launch", capture_launch)
        self.replace(recorder, "record", record)
        self.replace(recorder, "history", history)
        recorder.at_close(writer.begin_now)


def _starting(solver: "SolverMuJoCo", start: Start) -> Callable[..., object]:
    """Returns a `step` whose first call begins to record, unless the script has its own probe."""
    own, is_first = solver.step, True

    def step(*arguments: object, **options: object) -> object:
        nonlocal is_first
        is_wanted, is_first = is_first and names_in_this_process() <= _started, False
        if is_wanted and (recorder := start(solver)):
            _started.add(recorder.name)
            recorder.at_close(functools.partial(_started.discard, recorder.name))
            return solver.step(*arguments, **options)
        return own(*arguments, **options)

    return step

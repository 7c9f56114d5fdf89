"""The adapter of mjlab."""

from types import ModuleType
from typing import TYPE_CHECKING

from batchstudio.probe.settings import EnvDescription
from batchstudio.trainers.adapter import Adapter, Job
from batchstudio.trainers.managers import follow_curricula
from batchstudio.trainers.managers.rows import RowCopier
from batchstudio.trainers.mjlab import channels, description

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]


class MjlabAdapter(Adapter):
    """Records a `ManagerBasedRlEnv`, through hooks on the env and its managers."""

    env_class = "ManagerBasedRlEnv"

    @classmethod
    def describe(cls, env: "ManagerBasedRlEnv") -> EnvDescription:
        return description.describe(env)

    @classmethod
    def take_over(cls, module: ModuleType, job: Job) -> None:
        from batchstudio.trainers.mjlab import takeover

        takeover.prepare(getattr(module, cls.env_class), job)

    def attach(self) -> None:
        """Allocates the ring, and hooks the env. Raises `Error` if its rows cannot be recorded."""
        env, recorder = self.env, self.recorder
        terms, step_physics = channels.Terms(env, recorder.faults), env.sim.step
        sources = channels.sources(env, terms, recorder.faults)
        rows = RowCopier(env, recorder, sources)

        def copy_and_step_physics(*arguments: object, **options: object) -> object:
            rows.at_physics()
            return step_physics(*arguments, **options)

        def after_events(_result: object, mode: str, *_: object, **__: object) -> None:
            if mode in channels.MID_STEP_EVENTS:
                rows.after_events()

        self.replace(env, "step", rows.step)
        self.replace(env.sim, "step", copy_and_step_physics)
        with recorder.faults.contained("see the NaN that mjlab hides in a reward's term"):
            self.after(env.reward_manager, channels.ON_REWARD_TERM, terms.take)
        self.after(env.reward_manager, "compute", rows.after_reward)
        if sources.after_events:
            self.after(env.event_manager, "apply", after_events)
        self.after(env, "reset", lambda *_, env_ids=None, **__: rows.after_reset(env_ids))
        self.after(env, "close", lambda _: recorder.close())
        self.after(env.action_manager, "process_action", lambda *_, **__: terms.unweighted.clear())
        with recorder.faults.contained("follow what curricula change"):
            follow_curricula(env, recorder, description.live_terms(env))

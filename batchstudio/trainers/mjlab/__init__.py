"""The adapter of mjlab."""

from types import ModuleType
from typing import TYPE_CHECKING

from batchstudio.probe.configs import ConfigWatcher
from batchstudio.probe.settings import EnvDescription
from batchstudio.trainers.adapter import Adapter, Job
from batchstudio.trainers.mjlab import channels, description
from batchstudio.trainers.mjlab.rows import RowCopier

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
        rows = RowCopier(env, recorder)
        self.replace(env, "step", rows.step)
        self.replace(env.sim, "step", rows.step_physics)
        with recorder.faults.contained("see the NaN that mjlab hides in a reward's term"):
            self.after(env.reward_manager, channels.ON_REWARD_TERM, rows.after_reward_term)
        self.after(env.reward_manager, "compute", rows.after_reward)
        if rows.has_events:
            self.after(env.event_manager, "apply", rows.after_events)
        self.after(env, "reset", rows.after_reset)
        self.after(env, "close", lambda _: recorder.close())
        with recorder.faults.contained("follow what curricula change"):
            self._follow_curricula()

    def _follow_curricula(self) -> None:
        watcher, recorder = ConfigWatcher(description.live_terms(self.env)), self.recorder

        def take_changes(*_: object, **__: object) -> None:
            if changed := watcher.changed():
                recorder.tagger.set(changed, recorder.next_step)

        # A step begins with this call, so a change gets the first step to which it applies.
        self.after(self.env.action_manager, "process_action", take_changes)

"""The public `History`, which adds the analyses to `BaseHistory`."""

import os
import warnings
from typing import Any, Protocol, cast

import numpy as np

from batchstudio import errors
from batchstudio.analysis import causes
from batchstudio.analysis.checks.examination import Examination
from batchstudio.analysis.checks.registry import Finding, LoggedRun
from batchstudio.analysis.meaning import observations
from batchstudio.history import region
from batchstudio.history.base_history import BaseHistory, Hit, PausableTrainer
from batchstudio.history.region import Indices
from batchstudio.history.store import Query, Store


class History(BaseHistory):
    """The recorded rows of a batch. Get one from `Simulation.history` or `open`.

    Each call sees a consistent set of rows, even while another thread steps the batch.
    """

    def __init__(self, store: Store, trainer: PausableTrainer | None = None) -> None:
        super().__init__(store, trainer)
        store.origin.inferred.offer(store, observations.names)

    def causes(self, failing: Indices | list[Hit] = None) -> list[causes.Cause]:
        """Returns the parameters that separate a group of envs from the rest, best first.

        It tests the models' randomised numbers, the commands, and the states in which the episodes
        began. An env counts as it was at its first failure, or else at the newest step. The list is
        empty when no parameter is significant, allowing for how many were tested. A warning says so
        if the envs are too few to tell. In a run's clip, the rest are those of its sample.

        Args:
            failing: The envs of the group, or their hits. The default is `failures()`.
        """
        if isinstance(failing, list):
            failing = [each.env if isinstance(each, Hit) else each for each in failing]
        self.store.warm(Query.ROWS)
        with region.everything(self.store) as whole:
            first_failures = {hit.env: hit.step for hit in self.failures(whole.steps)}
            group = region.positions_of(self.store, first_failures if failing is None else failing)
            whole = causes.envs_to_compare(whole, self.store.env_ids[group])
            models, steps = self.store.origin.models, causes.steps_to_compare(whole, first_failures)
            of_rows = causes.of_rows(whole, steps)
        study = causes.Study([*causes.of_models(models, whole.envs, steps), *of_rows])
        is_in_group = np.isin(whole.positions, group)
        found = study.causes(is_in_group)
        if not found and (too_few := study.too_few(is_in_group)):
            warnings.warn(too_few, stacklevel=2)
        return found

    def explain(
        self,
        env: int | None = None,
        *,
        against: "History | HasHistory | LoggedRun | None" = None,
        policy: str | os.PathLike[str] | None = None,
    ) -> list[Finding]:
        """Runs every check on the history, or on one env of it, and returns the findings.

        Faults come first, then warnings, then notes. A note of the kind `not_examined` says what
        was left out.

        Args:
            env: The env's index in the whole batch.
            against: A run or a history of the policy's training. These rows are then taken as its
                deployment, and the findings say how the two differ. Of several envs, that is `env`
                or else the first.
            policy: The trained policy as an ONNX file, if the training does not name one.
        """
        if against is None:
            if policy is not None:
                raise errors.Error(
                    "A policy is only checked against its training. Give that too, as --against."
                )
            return Examination(self, env).findings()
        from batchstudio.analysis.deployment import against as comparison

        is_run = hasattr(against, "clips")
        training = cast(LoggedRun, against) if is_run else history_of(against)
        own = self.snapshot([int(self.store.env_ids[0]) if env is None else env])
        return comparison.findings(own, training, policy)


class HasHistory(Protocol):
    """What has a history, such as a `Simulation`."""

    @property
    def history(self) -> History: ...


def history_of(source: Any) -> History:
    """Returns the history that a user gave, or the history of the simulation that they gave."""
    history = getattr(source, "history", source)
    if not isinstance(history, History):
        raise errors.Error(
            f"Give a History or a Simulation, not {type(source).__name__}. For a path, use "
            "batchstudio.open."
        )
    return history

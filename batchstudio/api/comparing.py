"""`compare`, for two runs, two evaluations, two histories, or a log and a simulation."""

import importlib.util
from typing import TYPE_CHECKING, Any, overload

from batchstudio import errors
from batchstudio.analysis import compare_joints, compare_runs
from batchstudio.analysis.compare_joints import JointComparison
from batchstudio.analysis.compare_runs import RunComparison
from batchstudio.analysis.history import HasHistory, History, history_of
from batchstudio.api.runs import Run
from batchstudio.base import machine
from batchstudio.evaluation.report import Evaluation

if TYPE_CHECKING:
    from batchstudio.analysis.compare import Comparison
    from batchstudio.evaluation.comparing import EvaluationComparison


@overload
def compare(a: Run, b: Run) -> RunComparison: ...


@overload
def compare(a: Evaluation, b: Evaluation) -> "EvaluationComparison": ...


@overload
def compare(a: History | HasHistory, b: History | HasHistory) -> "Comparison | JointComparison": ...


def compare(
    a: Any, b: Any
) -> "RunComparison | EvaluationComparison | Comparison | JointComparison":
    """Says how `b` differs from `a`. Printing the result gives a summary.

    Of two `Run`s, it gives the settings that differ, the curves and terms that moved, and the
    findings that only one has. Of two `Evaluation`s, it gives the differences with their intervals.

    Two histories, such as those of two checkpoints, engines or models, are paired where their envs'
    indices and starting states agree, which takes far fewer envs to show a difference. A running
    source waits while it is read. Of a run's clip, only the envs that were drawn at random count.
    One that has none is refused.

    If either is a robot's log, the two are aligned in time by their joints' targets, and it gives
    each joint's error and lag.
    """
    if isinstance(a, Evaluation) != isinstance(b, Evaluation):
        raise errors.Error("One is a report of `evaluate`, and the other is not. Give two reports.")
    if isinstance(a, Evaluation):
        # The intervals need SciPy, which every trainer that can be evaluated has.
        if not importlib.util.find_spec("scipy"):
            machine.require_full_install("Comparing two reports without SciPy")
        from batchstudio.evaluation.comparing import EvaluationComparison

        return EvaluationComparison.of(a, b)
    if isinstance(a, Run) and isinstance(b, Run):
        return compare_runs.compare(a, b)
    if isinstance(a, Run) or isinstance(b, Run):
        raise errors.Error(
            f"{(a if isinstance(a, Run) else b).path} is a run, and the other is not. Give two "
            "runs, or one of this run's clips, whose files `batchstudio info --json` lists."
        )
    a, b = history_of(a), history_of(b)
    if a.store.origin.logged or b.store.origin.logged:
        return compare_joints.compare(a, b)
    # The intervals need SciPy.
    machine.require_full_install("Comparing anything but two runs")
    from batchstudio.analysis import compare as of_histories

    return of_histories.compare(a, b)

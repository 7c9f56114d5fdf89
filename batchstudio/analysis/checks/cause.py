"""Says which parameters set the worst envs apart. Of a clip, only the sample counts as the rest."""

import numpy as np

from batchstudio import errors
from batchstudio.analysis import causes, numerics
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.registry import NOTE, Finding, check, not_examined
from batchstudio.analysis.checks.reward_term import EnvMeans
from batchstudio.analysis.measures import reading
from batchstudio.analysis.wording import counted
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.region import Region

_MIN_ENVS = 8
# Harder commands and starts always fail more often. That counts only if it settles this share of
# the comparisons between a failing env and another.
_MIN_SEPARATION = 0.9
_MAX_CAUSES = 3
# More envs than this in either group would add time, and hardly any certainty.
_MAX_GROUP = 384


@check(title="What set them apart", overlay="trail", order=90, clips="some", every_env=True)
def cause(history: BaseHistory, env: int | None) -> list[Finding]:
    """Returns the parameters of the envs that failed, or else of the worst, if `env` is one."""
    rows = Region.of(history.store)
    if len(rows.positions) < _MIN_ENVS:
        text = f"To say what sets the worst envs apart takes {_MIN_ENVS} envs or more."
        return [not_examined(text, needed_envs=_MIN_ENVS)] if len(rows.positions) > 1 else []
    failures = {hit.env: hit.step for hit in history.failures(rows.steps)}
    rows = causes.envs_to_compare(rows, list(failures))
    rows = _thinned(
        rows, np.isin(rows.envs, list(failures)), reading.is_asked(history, env)[rows.positions]
    )
    failed, asked = (
        np.isin(rows.envs, list(failures)),
        reading.is_asked(history, env)[rows.positions],
    )
    steps = causes.steps_to_compare(rows, failures)
    of_models = causes.of_models(rows.store.origin.models, rows.envs, steps)
    if (failed & asked).any():
        parameters = [*of_models, *causes.of_rows(rows, steps)]
        if found := _causes(history, rows, parameters, failed, asked, steps, "that failed"):
            return found
    worst = EnvMeans(rows).worst_tenth() if of_models else np.zeros_like(asked)
    if not (worst & asked).any():
        return []
    return _causes(history, rows, of_models, worst, asked, steps, "with the lowest reward")


def _thinned(rows: Region, group: np.ndarray, asked: np.ndarray) -> Region:
    """Returns at most `_MAX_GROUP` envs of a group and as many others, with one that is `asked`."""
    kept = [numerics.spread(rows.positions[each], _MAX_GROUP) for each in (group, ~group)]
    return rows._replace(positions=np.unique(np.concatenate([*kept, rows.positions[asked][:1]])))


def _causes(
    history: BaseHistory,
    rows: Region,
    parameters: list[causes.Parameter],
    group: np.ndarray,
    asked: np.ndarray,
    steps: np.ndarray,
    which: str,
) -> list[Finding]:
    try:
        study = causes.Study(parameters)
    except errors.Error:
        return []
    found = []
    for cause in study.causes(group):
        values = study.values_of(cause) * (1 if cause.failing > cause.others else -1)
        if not cause.in_model and _separation(values, group) < _MIN_SEPARATION:
            continue
        column = _example(history, values, group & asked, steps)
        channel, component = None, None
        if not cause.in_model:
            channel, shape = cause.field, history.channels[cause.field]
            index = np.ravel_multi_index(cause.where, shape) if shape else 0
            component = reading.component(history, channel, index)
        failing, others = cause.means_text()
        text = (
            f"In {counted(int(group.sum()), 'env')} {which}, {cause.name} averages {failing}, "
            f"against {others} in the others. Of random groups, {cause.chance:.1%} or fewer differ "
            "as much. Test it with a branch, or narrow that range."
        )
        numbers = {"envs": group.sum(), "mean": cause.failing, "others": cause.others}
        place = rows.envs[column], steps[column], channel, component
        numbers["chance"] = cause.chance
        title = f"Each env's {cause.name}"
        name = f"those {which}"
        shown = evidence.against_others(title, rows.envs, study.values_of(cause), group, name)
        found.append(
            Finding("cause", NOTE, text, *place, numbers, topic=cause.name, evidence=[shown])
        )
    return found[:_MAX_CAUSES]


def _example(history: BaseHistory, values: np.ndarray, among: np.ndarray, steps: np.ndarray) -> int:
    """Returns the env with the highest value, of those whose fall can be watched if any can."""
    has_lead = (steps - history.steps.start) * history.dt >= evidence.LEAD_SECONDS
    known = np.where(np.isfinite(values), values, -np.inf)
    return int(np.lexsort((known, has_lead, among))[-1])


def _separation(values: np.ndarray, group: np.ndarray) -> float:
    """Returns how often an env of the group has a higher value than an env outside it."""
    own, others = (values[each & np.isfinite(values)] for each in (group, ~group))
    return float(np.searchsorted(np.sort(others), own).sum() / max(len(own) * len(others), 1))

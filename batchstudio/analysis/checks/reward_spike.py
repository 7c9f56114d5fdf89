"""Finds a step whose reward is so large that it outweighs a whole batch of ordinary steps."""

from collections.abc import Iterator

import numpy as np

from batchstudio.analysis import progress
from batchstudio.analysis.checks.registry import WARNING, Finding, LoggedRun, check
from batchstudio.analysis.measures import ledger, reading
from batchstudio.analysis.measures.ledger import FALL, GOAL, Term
from batchstudio.analysis.wording import counted, times
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.ring.totals import BIN_STEPS
from batchstudio.history.schema import channels

_MIN_STEPS = 16
# A spike is this many times the reward's usual size. The second is for what may be paid by design
# for an event: a term that is mostly 0, the last row of an episode, or a reward without terms.
_SPIKE, _SPIKE_OF_EVENT = 100.0, 1000.0
# Nobody pays more than this for a success, or charges more for a fall.
_LARGEST_BY_DESIGN = 2000.0
# A kernel may go from next to nothing to its weight, which is seldom more than this.
_LARGEST_KERNEL = 10.0
_MAX_SHARE, _MAX_TRIED = 0.02, 64
# In a run's fine curves, a term's mean over the batch must be this many times all terms' sizes.
_SPIKE_OF_BATCH = 30.0
_MAX_BINS = 3
_EVENT = rf"{GOAL}|{FALL}|termina\w+|bonus"
_ADVICE = (
    "One such step can wreck the value function. Look at what the env did there, and clip the "
    "term or guard its division."
)


@check(title="The reward spikes", overlay="trail", order=50)
def reward_spike(history: BaseHistory) -> Iterator[Finding]:
    if len(history.steps) < _MIN_STEPS or history.channels.get("reward") != ():
        return
    # Nearly all clips end here, before their terms are read.
    sizes = np.nan_to_num(np.abs(reading.floats(history, "reward")[..., 0]))
    if not sizes.max() > _SPIKE * (usual := _usual(sizes, history)):
        return
    paid = ledger.ledger_of(history)
    if paid.factor is not None:
        of_terms = np.abs(list(paid.values.values())).sum(axis=0)
        usual = max(usual, paid.factor * _usual(of_terms, history))
    is_spike = paid.is_known & (sizes > _SPIKE * usual)
    if paid.reward is None or not usual or is_spike.mean() > _MAX_SHARE:
        return
    for flag in channels.success_flags(history.store.layout.record):
        is_spike &= (history.read(flag) != 1) | (sizes > _LARGEST_BY_DESIGN * max(usual, 1))
    is_spike &= (paid.reward < 0) | (sizes > _LARGEST_KERNEL)
    # A bonus that is paid by design may be larger than a spike.
    largest = np.argsort(-np.where(is_spike, sizes, 0), axis=None)[: is_spike.sum()]
    done = history.read("done")
    for at in zip(*np.unravel_index(largest[:_MAX_TRIED], sizes.shape), strict=True):
        value, ratio = float(paid.reward[at]), float(sizes[at] / usual)
        term = max(paid.values, key=lambda each, at=at: abs(paid.values[each][at]), default=None)
        if term is not None and abs(paid.values[term][at]) * (paid.factor or 1) < abs(value) / 2:
            term = None
        if term is not None and (paid.values[term] != 0).mean() > 0.25:
            # A dense term may still have a bonus or a penalty for the episode's end in it.
            if not (done[at] and _is_fixed(paid.values[term], at, usual / (paid.factor or 1))):
                break
        elif not _is_by_design(paid.reward, at, usual, bool(done[at]), term):
            break
        is_spike[at] = False
    else:
        return
    env, step, count = history.env_ids[at[1]], history.steps[at[0]], int(is_spike.sum())
    text = f"The reward of env {env} spikes to {value:.3g} at step {step:,}, which is "
    text += f"{times(ratio)} its usual size of {usual:.3g}."
    text += "" if term is None else f" It comes from the term {term.name}."
    text += f" In all, {counted(count, 'row')} have such a spike." if count > 1 else ""
    values = {"value": value, "usual": usual, "ratio": ratio, "rows": count}
    yield _finding(f"{text} {_ADVICE}", env, step, term, values)


@check(of="run", title="The reward spikes", order=50)
def reward_spike_in_curves(run: LoggedRun) -> Iterator[Finding]:
    """Yields the spike that moves a term's mean over the whole batch, if no clip has its steps."""
    index = run.reader.read()
    terms = ledger.terms_among(index.fine.curves, index.setup.settings)
    if not terms or len(index.fine.steps) < _MIN_STEPS:
        return
    curves = np.array([index.fine.curves[term.channel] for term in terms])
    curves[~np.isfinite(curves)] = 0
    usual = float(np.quantile(np.abs(curves).sum(axis=0), 0.9))
    which, at = np.unravel_index(np.abs(curves).argmax(), curves.shape)
    term, mean, step = terms[which], float(curves[which, at]), int(index.fine.steps[at])
    count = (np.abs(curves[which]) > _SPIKE_OF_BATCH * usual).sum()
    if not usual or not 0 < count <= _MAX_BINS or term.is_named(_EVENT):
        return
    if any(step in clip.steps for clip in index.clips) and mean < 0:
        return
    text = (
        f"The reward's term {term.name} spikes at {progress.when(index, step)}: over {BIN_STEPS} "
        f"steps, its mean in the whole batch is {mean:.3g}, while all terms together are usually "
        f"{usual:.3g}. {_ADVICE}"
    )
    values = {"value": mean, "usual": usual, "ratio": abs(mean) / usual}
    yield _finding(text, None, step, term, values)


def _finding(
    text: str, env: int | None, step: int, term: Term | None, values: dict[str, float]
) -> Finding:
    channel, topic = (term.channel, f"spike/{term.name}") if term else ("reward", "spike")
    return Finding("reward", WARNING, text, env, step, channel, None, values, topic=topic)


def _usual(sizes: np.ndarray, history: BaseHistory) -> float:
    """Returns the size that the median env stays below in nine of ten steps."""
    return float(np.median(np.quantile(sizes[:, history.store.typical], 0.9, axis=0)))


def _is_by_design(
    reward: np.ndarray, at: tuple[np.intp, ...], usual: float, is_last: bool, term: Term | None
) -> bool:
    """Returns whether a large reward may be a bonus or a penalty for a rare event."""
    size, is_event = abs(reward[at]), is_last or (term is not None and term.is_named(_EVENT))
    if size > _LARGEST_BY_DESIGN * max(usual, 1):
        return is_event and size < 100 * _LARGEST_BY_DESIGN and _is_fixed(reward, at, usual)
    if is_event or size < _SPIKE_OF_EVENT * usual:
        return True
    return _is_fixed(reward, at, usual) and (term is not None or reward[at] > 0)


def _is_fixed(values: np.ndarray, at: tuple[np.intp, ...], usual: float) -> bool:
    """Returns whether a value is a constant on top of the usual ones: it is round, or it recurs."""
    is_round = abs(values[at] - float(f"{values[at]:.2g}")) < 3 * usual
    recurs = (np.abs(values - values[at]) < 3 * usual).sum() > 2
    return bool(recurs or (is_round and abs(values[at]) <= _LARGEST_BY_DESIGN + 3 * usual))

"""Says why episodes ended early."""

from batchstudio.analysis.checks.registry import NOTE, Finding, check, counted
from batchstudio.history import episodes
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.region import Region
from batchstudio.history.schema import channels


# A run's curves count every episode of the batch, and its clips only a few.
@check(title="Ended early", overlay="trail", order=70, clips="none")
def termination(history: BaseHistory, env: int | None) -> list[Finding]:
    rows = Region.typical(history.store) if env is None else Region.of(history.store, env)
    counts = episodes.count_endings(rows)
    if not counts.first_early:
        return []
    among = counted(len(rows.positions), "env")
    if env is None and len(history.store.sample):
        among += " drawn at random"
    reason = max(counts.first_early, key=counts.reasons.__getitem__)
    env, step, channel = counts.first_early[reason]
    ended = counted(counts.ended, "episode")
    what = f"{ended} ended: {episodes.reasons_text(counts.reasons)}"
    if list(counts.reasons) == [channels.BY_THE_TASK]:
        what = f"the task ended {ended} early"
    text = (
        f"Among {among}, {what}. Look at the steps before one, such as env {env} at step {step:,}."
    )
    values = {"envs": len(rows.positions), "episodes": counts.ended}
    values |= {f"episodes/{name}": count for name, count in counts.reasons.items()}
    return [Finding("termination", NOTE, text, env, step, channel, None, values)]

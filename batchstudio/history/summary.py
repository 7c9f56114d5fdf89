"""A short summary of a history, for the `info` command and for notebooks."""

import html
import math
from typing import Any

import numpy as np

from batchstudio.history import episodes
from batchstudio.history.origin import SETTINGS, tags_text
from batchstudio.history.region import Region, span
from batchstudio.history.schema import state
from batchstudio.history.setup import TrainingSetup
from batchstudio.history.store import Store, blocks

_MAX_LISTED = 32


def of(store: Store) -> dict[str, Any]:
    """Returns the summary as JSON data. It reads the rows in blocks, to keep memory use bounded."""
    with store.one_moment():
        store.refresh()
        steps = store.steps
        origin = store.origin.at(steps.stop - 1)
        envs = np.arange(len(store.env_ids))
        typical = Region.typical(store)
        counts, counted = episodes.count_endings(typical), set(typical.envs.tolist())
        truncated = length = bits = 0
        reward = 0.0
        # Each env's first unhealthy step, or -1 if it has none.
        first_unhealthy = np.full(len(envs), -1)
        for block in blocks(steps, len(envs)):
            for episode in (each for each in episodes.ended(store, block) if each.env in counted):
                truncated += episode.truncated
                length += len(episode.steps)
                reward += episode.total_reward or 0
            health = store.request(np.asarray(block), envs, "health").result()
            bits |= int(np.bitwise_or.reduce(health, axis=None))
            new = (first_unhealthy < 0) & health.any(axis=0)
            first_unhealthy[new] = block.start + (health != 0).argmax(axis=0)[new]
    ended = counts.ended
    unhealthy = np.flatnonzero(first_unhealthy >= 0)
    unhealthy = unhealthy[np.argsort(first_unhealthy[unhealthy], kind="stable")]
    has_reward = ended and "reward" in store.layout.fields and math.isfinite(reward)
    return {
        "task": origin.task,
        "backend": origin.backend,
        "mujoco_version": origin.mujoco_version,
        "seed": origin.seed,
        "num_envs": len(envs),
        "env_ids": store.env_ids.tolist(),
        "sample": store.env_ids[store.sample].tolist(),
        "kept": origin.kept and origin.kept.to_json(),
        "first_step": steps.start,
        "num_steps": len(steps),
        "dt": origin.dt,
        "tags": {name: value for name, value in origin.tags.items() if name != SETTINGS},
        **origin.setup.to_json(),
        "channels": {name: list(field.shape) for name, field in store.layout.fields.items()},
        "episodes": {
            "ended": ended,
            "truncated": truncated,
            "mean_length": length / ended if ended else None,
            "mean_reward": reward / ended if has_reward else None,
            "reasons": dict(counts.reasons.most_common()),
            "success_rate": {name: n.at_end / ended for name, n in counts.successes.items()},
            "success_rate_at_any_step": {
                name: n.at_any_step / ended for name, n in counts.successes.items()
            },
        },
        "health": {
            "unhealthy_envs": len(unhealthy),
            "causes": [str(bit.name).lower() for bit in state.Health if bit & bits],
            "first": [
                {"env": int(store.env_ids[each]), "step": int(first_unhealthy[each])}
                for each in unhealthy[:_MAX_LISTED]
            ],
        },
    }


def lines(found: dict[str, Any]) -> dict[str, str]:
    """Returns the summary from `of` as lines of text, by their headings."""
    steps = range(found["first_step"], found["first_step"] + found["num_steps"])
    counts, health, dt = found["episodes"], found["health"], found["dt"]
    seconds = (len(steps) - 1) * dt
    ended = "none ended"
    if counts["ended"]:
        ended = (
            f"{counts['ended']:,} ended, {counts['truncated']:,} of them out of steps; "
            f"mean length {counts['mean_length']:,.1f}"
        )
    if counts["mean_reward"] is not None:
        ended += f", mean reward {counts['mean_reward']:,.4g}"
    if found["sample"]:
        ended = f"in the {len(found['sample'])} envs drawn at random, {ended}"
    reasons = episodes.reasons_text(counts["reasons"])
    successes = "; ".join(
        f"{name}: {episodes.success_text(rate, counts['success_rate_at_any_step'][name])}"
        for name, rate in counts["success_rate"].items()
    )
    firsts = ", ".join("env {env} at step {step}".format(**each) for each in health["first"][:4])
    causes = ", ".join(health["causes"]).replace("_", " ")
    health_line = "all healthy"
    if firsts:
        health_line = f"{health['unhealthy_envs']:,} unhealthy ({causes}): {firsts}"
    shapes = {name: shape for name, shape in found["channels"].items() if all(shape)}
    paused_by = found.get("paused_by")
    return {
        "task": f"{found['task']} on {found['backend']}",
        **({"paused": f"by {' and '.join(paused_by)}"} if paused_by else {}),
        "envs": f"{found['num_envs']:,}: {span(np.array(found['env_ids']))}",
        **({"kept": _kept_text(found)} if found["kept"] else {}),
        "steps": f"{len(steps):,}: {span(steps)}, {dt:g} s each, {seconds:,.6g} s in all",
        **({"tags": tags} if (tags := tags_text(found["tags"])) else {}),
        **TrainingSetup.from_json(found).lines(),
        "episodes": ended,
        **({"reasons": reasons} if reasons else {}),
        **({"success": successes} if successes else {}),
        "health": health_line,
        "channels": ", ".join(
            f"{name}{shape or ''}".replace(" ", "") for name, shape in shapes.items()
        ),
    }


def _kept_text(found: dict[str, Any]) -> str:
    kept, drawn = found["kept"], len(found["sample"])
    worst = "".join(f", whose worst env is {env}" for env in kept["envs"][:1])
    text = f"as a run's {kept['why']} clip{worst}, at step {kept['step']:,}; "
    return text + f"{drawn or 'none'} of these envs were drawn at random, to stand for the batch"


def table(words: dict[str, str]) -> str:
    """Returns the result of `lines` as an HTML table."""
    left = 'style="text-align: left"'
    rows = (
        f"<tr><th {left}>{k}</th><td {left}>{html.escape(v)}</td></tr>" for k, v in words.items()
    )
    return f"<table>{''.join(rows)}</table>"

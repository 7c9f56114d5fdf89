"""`batchstudio info`."""

import argparse
import contextlib
import math
from typing import TYPE_CHECKING, Any

from batchstudio import errors
from batchstudio.cli import arguments, output

if TYPE_CHECKING:
    from batchstudio.analysis.history import History
    from batchstudio.api.runs import Run
    from batchstudio.history.base_history import BaseHistory

SUMMARY = "Say what a recording, a run or a trainer holds, with its values."

# A trainer waits while its rows are read.
_MAX_LIVE_ENVS = 256


def add_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    output.add_json(parser)


def run(parsed: argparse.Namespace) -> output.Printout:
    from batchstudio.api.runs import Run

    source = arguments.run_or_source(parsed)
    return _of_run(source) if isinstance(source, Run) else _of_history(source)


def _of_run(run: "Run") -> output.Printout:
    from batchstudio.analysis.checks.registry import newest_history
    from batchstudio.analysis.progress import TrainingProgress
    from batchstudio.history.runs import run_summary

    index = run.reader.read()
    progress, found = TrainingProgress.of(index), run_summary.summary_of(index)
    found["progress"] = progress.to_json()
    parts = [output.headed(progress.lines() | run_summary.summary_lines(found))]
    found["randomised"], found["policy"] = [], None
    # The curves can be read without the clips and their model.
    with contextlib.suppress(errors.Error):
        for clip in run.clips[-1:]:
            parts += _randomised(clip.history, found, " of the newest clip")
        if (history := newest_history(run)) is not None:
            parts += _policy(history, found)
    if rows := [(name, *ends.values()) for name, ends in found["values"].items()]:
        parts.append(output.table([("curve, in the median env", "first", "latest"), *rows]))
    return output.Printout(found, "\n\n".join(parts))


def _of_history(history: "History") -> output.Printout:
    from batchstudio.history import summary

    history.store.check()
    found = summary.of(history.store)
    if history.trainer is not None:
        found["paused_by"] = history.trainer.paused_by
    found["values"], found["values_num_envs"] = values, count = _values(history)
    others = {name: shape for name, shape in found["channels"].items() if name not in values}
    parts = [output.headed(summary.lines(found | {"channels": others}))]
    parts += _randomised(history, found) + _policy(history, found)
    if values:
        among = f", in {count:,} of the envs" if count < history.num_envs else ""
        rows = [(f"channel{among}", "mean", "min", "max", "")]
        for name, each in values.items():
            bad = f"{each['not_finite']:,} not finite" if each["not_finite"] else ""
            rows.append((name, each["mean"], each["min"], each["max"], bad))
        parts.append(output.table(rows))
    return output.Printout(found, "\n\n".join(parts))


def _randomised(history: "History", found: dict[str, Any], source: str = "") -> list[str]:
    """Adds what is randomised over which range to the JSON, and returns it as a paragraph."""
    from batchstudio.analysis import randomised

    ranges = randomised.ranges(history.store.origin.models, history.store.env_ids)
    found["randomised"] = [each._asdict() for each in ranges]
    heading = f"randomised, in the {history.num_envs:,} envs{source}"
    return ["\n  ".join([heading, *map(str, ranges)])] if ranges else []


def _policy(history: "BaseHistory", found: dict[str, Any]) -> list[str]:
    """Adds the meaning of the policy's inputs and outputs to the JSON, and returns its tables."""
    from batchstudio.analysis.meaning import interface

    found["policy"] = policy = interface.of(history)
    if policy is None:
        return []
    parts = [
        f"policy, called at {1 / policy['dt']:.4g} Hz (every {1000 * policy['dt']:.4g} ms). "
        "A lag is in calls.\n"
        "input = offset + scale * what it holds, and target = default + scale * action"
    ]
    for channel in policy["inputs"]:
        rows, lists = interface.input_rows(channel, policy["outputs"])
        parts.append("\n".join([output.table(rows), *lists]))
    if policy["outputs"]:
        parts.append(output.table(list(interface.output_rows(policy["outputs"]))))
    return parts


def _values(history: "History") -> tuple[dict[str, dict[str, Any]], int]:
    """Returns the mean and the range of each scalar channel, and how many envs those are of."""
    import numpy as np

    from batchstudio.history import region, search
    from batchstudio.history.schema.channels import REWARD_TERMS

    store, found = history.store, {}
    positions = store.typical
    if history.trainer is not None:
        positions = positions[:: math.ceil(len(positions) / _MAX_LIVE_ENVS)]
    scalars = [name for name, shape in history.channels.items() if not shape]
    names = [name for name in scalars if name not in ("time", "health")]
    names.sort(key=lambda name: (name != "reward", not name.startswith(REWARD_TERMS)))
    store.warm(*names)
    with region.everything(store, positions) as whole, np.errstate(all="ignore"):
        for name in names:
            is_undefined = whole.steps.start == 0 and search.undefined_in_row_0(store, name)
            rows = whole._replace(steps=whole.steps[1:]) if is_undefined else whole
            total, count, low, high = 0.0, 0, math.nan, math.nan
            for _, arrays in rows.blocks(name):
                values = arrays[name][np.isfinite(arrays[name])].astype(float)
                total, count = total + float(values.sum()), count + values.size
                low = float(np.fmin.reduce(values, initial=low))
                high = float(np.fmax.reduce(values, initial=high))
            if size := len(rows.steps) * len(positions):
                mean = total / count if count else math.nan
                found[name] = {"mean": mean, "min": low, "max": high, "not_finite": size - count}
    return found, len(positions)

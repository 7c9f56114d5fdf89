"""What the `info` command says of a run."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from batchstudio.history.origin import tags_text
from batchstudio.history.runs import run_folder
from batchstudio.history.runs.run_folder import LEARNER, Point
from batchstudio.history.runs.run_index import RunIndex
from batchstudio.history.setup import TrainingSetup

_MAX_LISTED = 8


def summary_of(index: RunIndex) -> dict[str, Any]:
    """Returns the summary as JSON data."""
    steps = [each.step for each in (*index.points, *index.clips)]
    return {
        "is_live": index.is_live,
        "last_step": max(steps, default=None),
        "num_points": len(index.points),
        "curves": index.curve_names,
        "values": {name: _ends(index.points, name) for name in index.curve_names},
        "episodes": {reason: int(counts.sum()) for reason, counts in index.episodes().items()},
        "clips": [
            {"step": c.step, "why": c.why, "tags": c.tags, "paths": list(map(str, c.paths))}
            for c in index.clips
        ],
        "dips": [dip._asdict() for dip in index.dips],
        "parts": [part.to_json() for part in index.parts],
        "marks": [mark._asdict() for mark in index.marks],
        "learner": _learner(index.points),
        **index.setup.to_json(),
    }


def summary_lines(found: Mapping[str, Any]) -> dict[str, str]:
    """Returns the result of `summary_of` as lines of text, by their headings."""
    clips, last = found["clips"], found["last_step"]
    tags = clips[-1]["tags"] if clips else {}
    incidents = [clip["step"] for clip in clips if clip["why"] == run_folder.INCIDENT]
    points = "1 point" if found["num_points"] == 1 else f"{found['num_points']:,} points"
    steps = "none yet" if last is None else f"up to {last:,}, in {points}"
    words = {
        "task": str(tags.get("task", "")),
        **TrainingSetup.from_json(found).lines(),
        "steps": steps + (", and training goes on" if found["is_live"] else ""),
        "episodes": _counts(found["episodes"]),
        "clips": _counts(collections.Counter(clip["why"] for clip in clips)) or "none",
        "newest": tags_text(tags),
        "dips": _at_steps([dip["step"] for dip in found["dips"]]),
        "marks": " ".join(mark["text"] for mark in found["marks"]),
        "incidents": _at_steps(incidents),
        "learner": ", ".join(f"{name} {value:.3g}" for name, value in found["learner"].items()),
    }
    return {heading: text for heading, text in words.items() if text}


def _ends(points: Sequence[Point], name: str) -> dict[str, float]:
    """Returns a curve's first and latest median."""
    medians = [point.curves[name][1] for point in points if name in point.curves]
    return {"first": medians[0], "latest": medians[-1]}


def _learner(points: Sequence[Point]) -> dict[str, float]:
    """Returns the newest value of each of the learner's curves."""
    newest = {name: values[1] for point in points for name, values in point.curves.items()}
    return {n.removeprefix(LEARNER): value for n, value in newest.items() if n.startswith(LEARNER)}


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {name}" for name, n in collections.Counter(counts).most_common())


def _at_steps(steps: list[int]) -> str:
    listed = "; ".join(f"{step:,}" for step in steps[:_MAX_LISTED])
    more = f", and {len(steps) - _MAX_LISTED} more" if len(steps) > _MAX_LISTED else ""
    return f"at step {listed}{more}" if steps else "none"

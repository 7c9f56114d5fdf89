"""A short summary of a run, for the `info` command."""

import collections
import datetime
from collections.abc import Mapping
from typing import Any

from batchstudio.history import run_folder
from batchstudio.history.origin import Tags
from batchstudio.history.runs.index import RunIndex

_MAX_LISTED = 8


def of(index: RunIndex) -> dict[str, Any]:
    """Returns the summary as JSON data."""
    steps = [each.step for each in (*index.points, *index.clips)]
    return {
        "is_live": index.is_live,
        "last_step": max(steps, default=None),
        "num_points": len(index.points),
        "curves": index.curve_names,
        "episodes": {reason: int(counts.sum()) for reason, counts in index.episodes().items()},
        "clips": [
            {"step": c.step, "why": c.why, "tags": c.tags, "paths": list(map(str, c.paths))}
            for c in index.clips
        ],
        "dips": [dip._asdict() for dip in index.dips],
    }


def lines(found: Mapping[str, Any]) -> dict[str, str]:
    """Returns the summary from `of` as lines of text, by their headings."""
    clips, last = found["clips"], found["last_step"]
    tags = clips[-1]["tags"] if clips else {}
    incidents = [clip["step"] for clip in clips if clip["why"] == run_folder.INCIDENT]
    steps = "none yet" if last is None else f"up to {last:,}, in {found['num_points']:,} points"
    words = {
        "task": str(tags.get("task", "")),
        "steps": steps + (", and training goes on" if found["is_live"] else ""),
        "episodes": _counts(found["episodes"]),
        "clips": _counts(collections.Counter(clip["why"] for clip in clips)) or "none",
        "newest": tags_text(tags),
        "dips": _at_steps([dip["step"] for dip in found["dips"]]),
        "incidents": _at_steps(incidents),
        "curves": ", ".join(found["curves"]),
    }
    return {heading: text for heading, text in words.items() if text}


def tags_text(tags: Tags, separator: str = ", ") -> str:
    """Returns the tags that say where in training a clip is, as text."""
    parts = []
    for name, value in tags.items():
        if name == run_folder.WALL_TIME and isinstance(value, float) and 0 <= value < 1e11:
            parts.append(f"{datetime.datetime.fromtimestamp(value):%Y-%m-%d %H:%M:%S}")
        elif name not in ("task", "settings", "action_repeat"):
            parts.append(f"{name} {value:,}" if type(value) is int else f"{name} {value}")
    return separator.join(parts)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {name}" for name, n in collections.Counter(counts).most_common())


def _at_steps(steps: list[int]) -> str:
    listed = "; ".join(f"{step:,}" for step in steps[:_MAX_LISTED])
    more = f", and {len(steps) - _MAX_LISTED} more" if len(steps) > _MAX_LISTED else ""
    return f"at step {listed}{more}" if steps else "none"

"""Finds a clip of a run, and writes it as a recording that needs nothing else."""

import dataclasses
import pathlib
from collections.abc import Sequence

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.api import sources
from batchstudio.api.runs import Clip, Run
from batchstudio.history.runs import run_folder, run_index


def clip_at(paths: Sequence[str], model: str | None) -> Clip | None:
    """Returns the clip of all ranks if `paths` is one rank's file of it, inside its run."""
    path = pathlib.Path(paths[0]).expanduser().resolve()
    folder = path.parent.parent
    if len(paths) > 1 or path.parent.name != run_folder.CLIPS or not run_folder.is_marked(folder):
        return None
    return next((clip for clip in Run(folder, model=model).clips if path in clip.files.paths), None)


def clip_near(run: Run, step: int | None, envs: Sequence[int] = ()) -> Clip:
    """Returns the clip nearest to a step. With none, it is the newest incident, or else clip.

    Only clips that have all of `envs` count.
    """
    index = run.reader.read()
    if not index.clips:
        raise errors.Error(f"The run {run.path} has no clip.")
    last = max(each.step for each in (*index.points, *index.clips))
    if step is not None and not 0 <= step <= last:
        raise errors.Error(f"Step {step:,} is not in this run, which has steps 0 to {last:,}.")

    def order(clip: run_index.ClipFiles) -> tuple[float, ...]:
        is_incident = clip.why == run_folder.INCIDENT
        if step is None:
            return not is_incident, -clip.step
        # A finding names a clip by its last step, which other clips may have among theirs.
        return clip.step != step, clip.distance(step), not is_incident, clip.score

    for clip in sorted(index.clips, key=order):
        if not envs or set(envs) <= clip.read_envs():
            return run.clip(clip)
    nearest = min(index.clips, key=order)
    raise errors.Error(
        f"No clip of this run has env {' and '.join(map(str, envs[:8]))}. The clip of step "
        f"{nearest.step:,} has envs {', '.join(map(str, sorted(nearest.read_envs())))}."
    )


def rows_with(path: str, env: int, step: int) -> History:
    """Returns the recording at a path. Of a run, it returns the clip that best shows a moment."""
    if not run_index.is_run(pathlib.Path(path)):
        return clip.history if (clip := clip_at([path], None)) else sources.open(pathlib.Path(path))
    run = Run(path)
    having = [c for c in run.clips if step in c.files.steps and env in c.files.read_envs()]
    return (having[-1] if having else clip_near(run, step, [env])).history


def save(source: Clip | History, path: str, envs: Sequence[int] | None, *, force: bool) -> str:
    """Writes a recording, and returns words for what it has. A clip's `why` becomes a tag."""
    if isinstance(source, History):
        source.save(path, envs, force=force)
        return path
    store = source.history.store
    store.origin = dataclasses.replace(store.origin, tags={"why": source.why, **source.tags})
    source.history.save(path, envs, force=force)
    return f"the {source.why} clip of step {source.step:,} to {path}"

"""Times all overlays on one humanoid, from its row to the viewer's geoms, against a 60 Hz frame."""

import itertools

import mujoco
import numpy as np

from batchstudio import overlays
from batchstudio.api import sources
from batchstudio.bench.figure import Figure, median_seconds
from batchstudio.bench.subject import HUMANOID, Subject
from batchstudio.history.model import model_files
from batchstudio.overlays.registry import Choice
from batchstudio.rendering import appearance, geoms

_STEPS, _STRIDE = 900, 3
_FRAMES_PER_ROUND = 10


def measure(subject: Subject) -> list[Figure]:
    model = model_files.load(HUMANOID)
    data = mujoco.MjData(model)
    qpos = np.zeros((_STEPS, model.nq))
    for step in range(_STEPS):
        mujoco.mj_step(model, data)
        qpos[step] = data.qpos
    history = sources.from_arrays(model, qpos=qpos)
    frames = [history.frame(0, step) for step in history.steps[::_STRIDE]]
    for frame in frames:
        _ = frame.contacts, frame.data  # Computed first, since this is not the overlays' work.
    choice = Choice.parse(overlays.names())
    pool = geoms.Pool(model, 2000)
    upcoming = iter(frames)

    def draw() -> None:
        for frame in itertools.islice(upcoming, _FRAMES_PER_ROUND):
            canvas = choice.draw(frame)
            appearance.of(frame.origin.models, [0], frame.step, [canvas.changed_fields])
            pool.fill(geoms.of_shapes(model, canvas.table()))
            pool.others(pool.filled)

    (seconds,) = median_seconds([draw], len(frames) // _FRAMES_PER_ROUND - 1)
    milliseconds = 1000 / _FRAMES_PER_ROUND * seconds
    what = "all overlays on a humanoid / a 60 Hz frame"
    return [Figure("overlays", what, milliseconds, 1000 / 60, "ms", at_most=0.25)]

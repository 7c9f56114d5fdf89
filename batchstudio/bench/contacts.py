"""The contacts of one frame, beside a step of a batch, and again in a larger batch."""

from batchstudio.bench.figure import SAME, Figure, median_seconds
from batchstudio.bench.subject import Subject

_ENVS = 256
_ROUNDS = 20
_FRAMES = 10


def measure(subject: Subject) -> list[Figure]:
    small, large = (subject.but(num_envs=n, history=0, naconmax=None) for n in (_ENVS, 10 * _ENVS))
    for sim in (small, large):
        sim.step(5)
    seconds = median_seconds(
        [
            lambda: [small.history.frame(env).contacts for env in range(_FRAMES)],
            lambda: [large.history.frame(env).contacts for env in range(_FRAMES)],
            lambda: (small.step(1), small.wait()),
        ],
        _ROUNDS,
    )
    one, in_large, step = (
        1000 * seconds[0] / _FRAMES,
        1000 * seconds[1] / _FRAMES,
        1000 * seconds[2],
    )
    what = "contacts of one frame"
    return [
        Figure("contacts", f"{what} / one step of {_ENVS} envs", one, step, "ms", at_most=1),
        Figure(
            "contacts_10x", f"{what}: 10 times the envs / {_ENVS}", in_large, one, "ms", None, SAME
        ),
    ]

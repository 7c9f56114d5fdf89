"""Times the contacts of one frame, against one step of a batch, and again in a larger batch."""

from batchstudio.bench.figure import SAME, Figure, median_seconds
from batchstudio.bench.subject import Subject

_ENVS = 256
_ROUNDS = 20
_FRAMES = 10


def measure(subject: Subject) -> list[Figure]:
    small, large = (
        subject.with_options(num_envs=n, history=0, naconmax=None) for n in (_ENVS, 10 * _ENVS)
    )
    for sim in (small, large):
        sim.step(5)
    small_seconds, large_seconds, step_seconds = median_seconds(
        [
            lambda: [small.history.frame(env).contacts for env in range(_FRAMES)],
            lambda: [large.history.frame(env).contacts for env in range(_FRAMES)],
            lambda: (small.step(1), small.wait()),
        ],
        _ROUNDS,
    )
    one = 1000 * small_seconds / _FRAMES
    in_large = 1000 * large_seconds / _FRAMES
    step = 1000 * step_seconds
    what = "contacts of one frame"
    return [
        Figure("contacts", f"{what} / one step of {_ENVS} envs", one, step, "ms", at_most=1),
        Figure(
            "contacts_10x",
            f"{what}: 10 times the envs / {_ENVS}",
            in_large,
            one,
            "ms",
            at_most=SAME,
        ),
    ]

"""Times a derived channel against the loop over frames that it replaces."""

import time

import numpy as np

from batchstudio.bench.figure import Figure, paired_medians
from batchstudio.bench.subject import Subject

_ENVS, _STEPS = 256, 100
_ROUNDS = 3


def measure(subject: Subject) -> list[Figure]:
    seconds_kept = _STEPS * subject.sim.history.dt
    sim = subject.with_options(num_envs=_ENVS, history=seconds_kept, naconmax=None)
    history, rounds = sim.history, []
    channel = next((name for name in history.derived if name.startswith("contact")), "xpos")
    # Both ways compile in this first use.
    history.read(channel)
    history.frame(0).contacts  # noqa: B018
    for _ in range(_ROUNDS):
        # Each round has new rows, so that nothing comes from the cache.
        sim.step(_STEPS)
        sim.wait()
        steps, began = history.steps[-_STEPS:], time.perf_counter()
        history.read(channel, steps=steps)
        between = time.perf_counter()
        for step in steps:
            for env in history.env_ids:
                history.frame(env, step).contacts.normal_force.sum()
        rounds.append([time.perf_counter() - between, between - began])
    loop, batched = paired_medians(np.array(rounds))
    what = f"{_ENVS} envs by {_STEPS} steps: a loop over frames' contacts / {channel}"
    return [Figure("derived", what, loop, batched, "s", at_least=10)]

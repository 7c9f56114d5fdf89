"""A made-up training run: its episodes, its noise, and the events that are put into it."""

from typing import NamedTuple

import numpy as np
from scipy import signal

UPDATE_STEPS = 24


class Event(NamedTuple):
    """A stretch in which some envs, or all, do clearly worse.

    Attributes:
        first: Its first step.
        last: Its last step.
        onset: For how many steps after the first it may go unseen, since it is still building up.
        envs: The envs that it affects, or None for all.
        is_of_falls: Whether it shows in the episodes' ends alone, and not in the reward.
    """

    first: int
    last: int
    onset: int
    envs: list[int] | None
    is_of_falls: bool


class Training:
    """The `[steps, envs]` arrays of one run. A curve's function fills them in.

    Attributes:
        step: Each row's index, as `[steps, 1]`.
        age: How many steps each env has taken since its reset.
        harm: How deep each env is in an event, from 0 to 1.
        resumes: The rows at which training is started again.
        ranks: Among how many processes the envs are divided.
        death: The row from which the last rank is gone, if it dies.
    """

    def __init__(self, rng, envs, steps, *, resumes=(), ranks=1, death=None):
        self.rng, self.envs, self.steps = rng, envs, steps
        self.resumes, self.ranks, self.death = resumes, ranks, death
        self.step = np.arange(steps)[:, None]
        self.reward, self.harm = np.zeros((2, steps, envs), np.float32)
        self.done, self.truncated = np.zeros((2, steps, envs), bool)
        self.age = np.zeros((steps, envs), np.int32)
        self.events = []

    def near(self, step):
        """Returns a step that differs with the seed, so that it has any place in an interval."""
        return step + UPDATE_STEPS * int(self.rng.integers(-35, 36))

    def some_envs(self, count):
        return sorted(self.rng.choice(self.envs, count, replace=False).tolist())

    def event(self, first, steps=None, *, onset=0, fade=0, envs=None, is_of_falls=False):
        """Adds an event, which by default lasts for good, and returns its harm.

        The harm builds up over its first `onset` steps, and fades over its last `fade`.
        """
        last = self.steps - 1 if steps is None else first + steps - 1
        ramps = (self.step - first + 1) / (onset + 1), (last + 1 - self.step) / (fade + 1)
        affected = np.isin(np.arange(self.envs), range(self.envs) if envs is None else envs)
        harm = (np.minimum(*ramps).clip(0, 1) * affected).astype(np.float32)
        self.harm = np.maximum(self.harm, harm)
        self.events.append(Event(first, last, onset // 2, envs, is_of_falls))
        return harm

    def learnt(self, steps):
        """Returns how much of the task has been learnt, from 0 to 1. It is half after `steps`."""
        return self.step**2 / (self.step**2 + steps**2) if steps else np.ones((self.steps, 1))

    def run_episodes(self, hazard=0.0, limit=1000, *, in_phase):
        """Ends each episode at the time limit, or before it with the chance `hazard` in a step.

        Brax starts all envs' clocks at 0. RSL-RL starts them at random, which cuts the first
        episodes short. No episode fails in its first ten steps, since a fall takes time.
        """
        falls = self.rng.random((self.steps, self.envs), np.float32) < hazard
        age, clock = np.zeros((2, self.envs), int)
        for step in range(self.steps):
            if step == 0 or step in self.resumes:
                age[:] = 0
                clock[:] = 0 if in_phase else self.rng.integers(limit, size=self.envs)
            age += 1
            clock += 1
            fell = falls[step] & (age > 10)
            done = fell | (clock >= limit)
            self.age[step], self.done[step], self.truncated[step] = age, done, done & ~fell
            age[done] = clock[done] = 0

    def falling(self):
        """Returns for each row how far a fall has got: 1 at its end, and 0 from 12 steps before."""
        fell = (self.done & ~self.truncated).astype(np.float32)
        return signal.lfilter(np.linspace(1, 0, 13), 1, fell[::-1], axis=0)[::-1].clip(0, 1)

    def policy_noise(self, size, updates=12):
        """Returns noise that all envs share. It changes at each update, and lasts for some."""
        by_update = _correlated(self.rng, (self.steps // UPDATE_STEPS + 1, 1), updates)
        return size * by_update[self.step[:, 0] // UPDATE_STEPS]

    def env_noise(self, size, steps=6):
        """Returns each env's own noise, which lasts for some steps."""
        return size * _correlated(self.rng, (self.steps, self.envs), steps)

    def luck(self, size, every=None):
        """Returns noise that is drawn at each reset, and again `every` so many steps after it."""
        is_drawn = self.age == 1 if every is None else self.age % every == 1
        draws = np.cumsum(is_drawn, axis=0)
        values = self.rng.standard_normal((draws.max() + 1, self.envs), np.float32)
        return size * np.take_along_axis(values, draws, axis=0)


def _correlated(rng, shape, length):
    """Returns noise of variance 1, whose correlation falls to 1/e over `length` rows."""
    kept = np.exp(-1 / length)
    white = rng.standard_normal(shape, np.float32)
    white[1:] *= np.sqrt(1 - kept**2)
    return signal.lfilter([1], [1, -kept], white, axis=0).astype(np.float32)

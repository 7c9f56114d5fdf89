"""Holds the findings of `explain --against` against the mistake that each case has."""

import functools
import re
from typing import NamedTuple

import numpy as np

import batchstudio as bs
from tests.deployments import writing

MIN_NAMED = 0.9
FEWEST_ROWS = 12


class Verdict(NamedTuple):
    """Whether `explain` was right about one case, and its findings."""

    is_mistake: bool
    is_right: bool
    findings: list

    @property
    def word(self):
        return (("FALSE", "quiet"), ("MISSED", "named"))[self.is_mistake][self.is_right]


def judge(naming, findings):
    """A mistake is named if it is the first finding, and the only fault or warning."""
    is_alarm = [each.severity != "note" for each in findings]
    if not naming:
        return Verdict(False, not any(is_alarm), findings)
    is_named = (
        is_alarm[:1] == [True]
        and sum(is_alarm) == 1
        and findings[0].kind == "mismatch"
        and all(re.search(pattern, findings[0].text, re.IGNORECASE) for pattern in naming)
    )
    return Verdict(True, is_named, findings)


def shows(cache, case, rows=None):
    """Returns whether a mistake's first rows differ from those of the script that it spoils."""
    own, correct = (bs.open(writing.recording(cache, each)) for each in (case, case.spoiled))
    steps = own.steps[:rows]
    pairs = ([each.read(name, steps=steps) for each in (own, correct)] for name in ("obs", "qpos"))
    return any(a.shape != b.shape or not np.allclose(a, b, atol=1e-4) for a, b in pairs)


def score(cache, case, rows=None):
    """Judges a case's first rows, or all. Returns None if its mistake has not begun in them."""
    if case.naming:
        assert shows(cache, case), f"{case.name} changes nothing, so it is no mistake."
        if not shows(cache, case, rows):
            return None
    history = bs.open(writing.recording(cache, case))
    if rows:
        history = history.snapshot(steps=history.steps[:rows])
    return judge(case.naming, list(history.explain(**_training(cache / case.script.robot))))


@functools.cache
def _training(folder):
    """Returns the options of `explain`. Go1's training took random actions, so it has no policy."""
    if folder.name == "go1":
        return {"against": bs.Run(folder / "run")}
    return {"against": bs.open(folder / "run"), "policy": folder / "policy.onnx"}


class Totals(NamedTuple):
    named: int
    mistakes: int
    alarmed: int
    correct: int

    @classmethod
    def of(cls, verdicts):
        mistakes = [each.is_right for each in verdicts if each and each.is_mistake]
        correct = [each.is_right for each in verdicts if each and not each.is_mistake]
        return cls(sum(mistakes), len(mistakes), correct.count(False), len(correct))

    @property
    def passes(self):
        return self.named >= MIN_NAMED * self.mistakes and not self.alarmed

    def __str__(self):
        return (
            f"{self.named} of {self.mistakes} mistakes named, "
            f"and {self.alarmed} of {self.correct} correct scripts with a fault or a warning"
        )

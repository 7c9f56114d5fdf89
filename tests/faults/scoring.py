"""Holds the findings of `explain` against what each case has planted."""

import json
import re
from typing import NamedTuple

import batchstudio as bs

# A fault counts as named only among so many findings.
FIRST = 3
MIN_NAMED = 0.9


class Verdict(NamedTuple):
    """Whether `explain` was right about one case, and its faults and warnings."""

    name: str
    is_healthy: bool
    is_right: bool
    alarms: list


def listed(folder):
    """Returns the cases that `writing` has listed in one half's folder, as dicts."""
    return [case for file in sorted(folder.glob("*.json")) for case in json.loads(file.read_text())]


def judge(case, findings):
    alarms = [each for each in findings if each.severity != "note"]
    is_named = any(
        each.severity != "note"
        and each.kind in case["kinds"]
        and re.search(case["naming"], each.text, re.IGNORECASE)
        for each in findings[:FIRST]
    )
    is_healthy = not case["kinds"]
    return Verdict(case["name"], is_healthy, not alarms if is_healthy else is_named, alarms)


def score(case, folder, ring=False):
    """Judges a case's run, or with `ring` the trainer's last ring."""
    source = bs.open(folder / f"{case['name']}.zip") if ring else bs.Run(folder / case["name"])
    return judge(case, list(source.explain()))


class Totals(NamedTuple):
    named: int
    faults: int
    alarmed: int
    healthy: int

    @classmethod
    def of(cls, verdicts):
        faults = [each.is_right for each in verdicts if not each.is_healthy]
        healthy = [each.is_right for each in verdicts if each.is_healthy]
        return cls(sum(faults), len(faults), healthy.count(False), len(healthy))

    @property
    def passes(self):
        return self.named >= MIN_NAMED * self.faults and not self.alarmed

    def __str__(self):
        return (
            f"{self.named} of {self.faults} faults named ({self.named / max(self.faults, 1):.0%}), "
            f"and {self.alarmed} of {self.healthy} healthy runs with a fault or a warning"
        )

"""Helps tests to compare findings."""


def place(finding):
    return finding.kind, finding.env, finding.step, finding.channel, finding.component


def of_run(run):
    """Returns a run's findings without the last, which says how much of it can be examined."""
    *found, scope = run.explain()
    assert scope.kind == "not_examined"
    return found

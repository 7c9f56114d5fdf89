"""Counts the cores that this process may use."""

import os


def usable_cores() -> int:
    """Returns the number of cores that this process may run on.

    A cluster pins a job to a few of its machine's cores. Only Linux reports which ones.
    """
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

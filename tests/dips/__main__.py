"""Logs curves that are shaped like real training, and counts the dips that `explain` finds in them.

Every event must be found, with at most one false dip in 100,000 steps. `make dips` runs it.
"""

import argparse
import pathlib
import sys
import tempfile

from tests.dips import scoring
from tests.dips.curves import CURVES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the curves' names")
    parser.add_argument("--keep", help="a folder for the runs; those in it are only judged again")
    options = parser.parse_args()
    names = [name for name in CURVES if any(part in name for part in options.only)]
    if not names:
        parser.error(f"No curve has such a name. They are {', '.join(CURVES)}.")
    scores = []
    with tempfile.TemporaryDirectory() as temporary:
        for name in names:
            folder = pathlib.Path(options.keep or temporary)
            own = {seed: scoring.score(name, seed, folder) for seed in options.seeds}
            scores += own.values()
            print(f"{name:<44}{summary(own.values())}", flush=True)
            for seed, score in own.items():
                for problem in score.missed + score.false:
                    print(f"    seed {seed}: {problem}", flush=True)
    steps, false = sum(each.steps for each in scores), sum(len(each.false) for each in scores)
    rate = 100_000 * false / steps
    print(f"{'all':<44}{summary(scores)}")
    print(f"That is {rate:.2f} false dips in 100,000 steps, over {steps:,} steps.")
    return rate > 1 or any(each.missed for each in scores)


def summary(scores):
    counts = [(each.found, len(each.missed), len(each.false)) for each in scores]
    return "found {:3}   missed {:3}   false {:3}".format(*map(sum, zip(*counts, strict=True)))


if __name__ == "__main__":
    sys.exit(main())

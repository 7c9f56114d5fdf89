"""Plants faults in real tasks, and counts those that `explain` names, and its false alarms.

At least 90% must be named among the first three findings, and no healthy run may have a fault or a
warning. `make faults` runs it.
"""

import argparse
import pathlib
import sys
import tempfile

from tests.faults import scoring, writing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", nargs="+", choices=writing.HALVES, default=writing.HALVES)
    parser.add_argument("--cache", type=pathlib.Path, help="a folder that keeps the runs")
    parser.add_argument("--score-only", action="store_true", help="write no run that is missing")
    parser.add_argument("--rings", action="store_true", help="explain the last rings, not the runs")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every alarm's text")
    writing.add_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        options.cache = options.cache or pathlib.Path(temporary)
        is_written = options.score_only or writing.write_halves(options)
        totals = {half: score_half(half, options) for half in options.half}
    for half, (total, left_out) in totals.items():
        print(f"{half}: {total}." + (f" {left_out} cases have no run." if left_out else ""))
    if not any(total.faults + total.healthy for total, _ in totals.values()):
        parser.error("No case was scored. Check --only and --cache.")
    return not (is_written and all(total.passes for total, _ in totals.values()))


def score_half(half, options):
    """Prints a line for each case. Returns the totals, and how many cases have no run."""
    folder, verdicts, left_out = options.cache / half, [], 0
    for case in sorted(scoring.listed(folder), key=lambda case: case["kinds"]):
        name = case["name"]
        # Only a run has curves.
        has_ring = (folder / f"{name}.zip").exists() and not {"dip", "learner"} & {*case["kinds"]}
        if not writing.is_chosen(name, case["is_quick"], options):
            continue
        if not (folder / f"{name}.txt").exists():
            left_out += 1
        elif has_ring or not options.rings:
            verdict = scoring.score(case, folder, options.rings)
            verdicts.append(verdict)
            words = ("FALSE", "quiet") if verdict.is_healthy else ("MISSED", "named")
            found = ", ".join(each.kind for each in verdict.alarms)
            wanted = "/".join(case["kinds"])
            print(f"{half:<5}{name:<46}{wanted:<16}{words[verdict.is_right]:<8}{found}", flush=True)
            if options.verbose or not verdict.is_right:
                for each in verdict.alarms:
                    print(f"        {each.severity}, {each.kind}: {each.text}")
    return scoring.Totals.of(verdicts), left_out


if __name__ == "__main__":
    sys.exit(main())

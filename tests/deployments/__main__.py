"""Makes mistakes in a deployment script, and counts those that `explain --against` names.

At least 90% must be named by the first finding, with no other fault or warning. No correct script
may have a fault or a warning. `make deployments` runs it.
"""

import argparse
import pathlib
import sys
import tempfile

from tests.deployments import cases, scoring, writing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", nargs="+", choices=cases.HALVES, default=cases.HALVES)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--cache", type=pathlib.Path, help="a folder that keeps the recordings")
    parser.add_argument("--rows", type=int, help="score only the first N rows, not 12 and then all")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every finding")
    options = parser.parse_args()
    listed = [case for half in options.half for case in cases.listed(half)]
    chosen = [case for case in listed if any(part in case.name for part in options.only)]
    if not chosen:
        parser.error("No case has such a name. Check --only.")
    lengths = [options.rows] if options.rows else [scoring.FEWEST_ROWS, None]
    verdicts = {}
    with tempfile.TemporaryDirectory() as temporary:
        cache = (options.cache or pathlib.Path(temporary)).absolute()
        writing.write(cache, chosen)
        print(" " * 45 + "".join(f"{label(rows):<10}" for rows in lengths))
        for case in chosen:
            found = {rows: scoring.score(cache, case, rows) for rows in lengths}
            show(case, found, options.verbose)
            for rows, verdict in found.items():
                verdicts.setdefault((case.half, rows), []).append(verdict)
    totals = {key: scoring.Totals.of(each) for key, each in verdicts.items()}
    for (half, rows), total in totals.items():
        print(f"{half}, {label(rows)}: {total}.")
    return not all(total.passes for total in totals.values())


def label(rows):
    return f"{rows or 'all'} rows"


def show(case, verdicts, is_verbose):
    words = "".join(f"{each.word if each else 'not yet':<10}" for each in verdicts.values())
    print(f"{case.half:<5}{case.name:<40}{words}", flush=True)
    for rows, verdict in verdicts.items():
        if verdict and (is_verbose or not verdict.is_right):
            for each in verdict.findings:
                print(f"        {label(rows)}, {each.severity}, {each.kind}: {each.text}")


if __name__ == "__main__":
    sys.exit(main())

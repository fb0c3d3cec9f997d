"""Mixed precision beside float64, on many rows: `python -m benchmarks.precision`."""

import argparse
import json

from benchmarks import pages, report
from benchmarks.measure import measure
from benchmarks.suites import CALLS

PRECISIONS = ("float64", "mixed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    runs: dict[tuple[str, str], list[dict]] = {}
    for seed in range(1, seeds + 1):
        for precision in PRECISIONS:
            arguments = [
                "logistic_large",
                "leapjet",
                seed,
                "--arguments",
                json.dumps({"precision": precision}),
            ]
            for run in measure("benchmarks.worker", arguments, CALLS, 600):
                runs.setdefault((run["call"], precision), []).append(run)
    rows = []
    for call in CALLS:
        full, mixed = (runs[call, precision] for precision in PRECISIONS)
        ratio = f"{report.rate(mixed) / report.rate(full):.2f}" if report.rate(full) else "none"
        rows.append([call, report.cell(full), report.cell(mixed), ratio])
    table = pages.table(["Call", *PRECISIONS, "Ratio"], rows)
    text = f"{table}\n\n{pages.conditions()} Seeds: {seeds}."
    print(text)
    pages.publish("benchmarks.md", "mixed", text)


if __name__ == "__main__":
    main()

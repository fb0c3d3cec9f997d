"""What a model that is built again saves before its first step: `python -m benchmarks.rebuilt`."""

import json
import sys

import leapjet as lj
from benchmarks import large_models, models, pages
from benchmarks.measure import measure
from tests.models import hard

CASES = models.CASES | large_models.CASES | hard.CASES
NAMES = ("schools", "kalman", "gaussian_process", "correlated_slopes", "campaigns")
CALLS = ("first", "again")


def _work(name: str) -> None:
    print("{}", flush=True)
    for _ in CALLS:
        attrs = lj.sample(model=CASES[name](), random_seed=1, quiet=True).posterior.attrs
        print(json.dumps({"seconds": attrs["graph_time"] + attrs["compile_time"]}), flush=True)


def _row(name: str) -> list[str]:
    first, again = (run["seconds"] for run in measure("benchmarks.rebuilt", [name], CALLS, 120))
    return [name, f"{first:.2f}", f"{again:.2f}", f"{again / first:.0%}"]


def main() -> None:
    header = ["Seconds of graph work and compiling", "First model", "Built again", "Share"]
    table = pages.table(header, map(_row, NAMES))
    print(table)
    pages.publish("benchmarks.md", "rebuilt", f"{table}\n\n{pages.conditions()}")


if __name__ == "__main__":
    if sys.argv[1:]:
        _work(sys.argv[1])
    else:
        main()

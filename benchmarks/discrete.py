"""Discrete unknowns beside `pm.sample`: `python -m benchmarks.discrete`."""

import argparse
from itertools import product

from benchmarks import models, pages, report
from benchmarks.measure import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=float, default=600, help="seconds for each call")
    args = parser.parse_args()
    tasks = product(range(1, args.seeds + 1), models.DISCRETE, ("leapjet", "pymc"))
    runs = [
        {"model": model, "sampler": sampler} | call
        for seed, model, sampler in tasks
        for call in measure("benchmarks.worker", [model, sampler, seed], ["cold"], args.limit)
    ]
    table = report.comparison(runs, list(models.DISCRETE), "cold")
    text = f"{table}\n\n{pages.conditions()} Seeds: {args.seeds}."
    print(text)
    pages.publish("benchmarks.md", "discrete", text)


if __name__ == "__main__":
    main()

"""Each mechanism on and off, in cold fits: `python -m benchmarks.mechanisms`.

The control turns nothing off and changes only the seeds, so its gains are noise.
"""

import argparse
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import pages, report
from benchmarks.measure import ROOT, Journal, measure
from benchmarks.switches import SWITCHES

CONTROL, CONTROL_MODELS, OTHER_SEEDS = "Control", ("horseshoe", "item_response", "sales"), 100
MODELS = {CONTROL: CONTROL_MODELS} | {name: switch.models for name, switch in SWITCHES.items()}
# These gains are too near the noise for three seeds to judge.
CLOSE = {
    "Its sites that follow a slope",
    "Their draws with half the step",
    "Its pass shared by chains",
    "Shared work of branches",
    "Gradient in a covariance",
}
assert SWITCHES.keys() >= CLOSE
type Run = Mapping[str, Any]


def _gradients(run: Run) -> int:
    return run["gradients"] + run["tuning_gradients"]


MEASURES: dict[str, Callable[[Run], float]] = {
    "Gain in effective draws a second": lambda run: run["ess"] / run["seconds"],
    "In effective draws for each gradient": lambda run: run["ess"] / _gradients(run),
    "In gradients a second": lambda run: (
        _gradients(run) / (run["split"]["sampling_time"] + run["split"]["tuning_time"])
    ),
}


def _fit(journal: Journal, name: str, model: str, seed: int, is_on: bool, limit: float) -> Run:
    switch = SWITCHES.get(name)
    off = name if switch and not is_on else None
    seed += 0 if switch or is_on else OTHER_SEEDS
    given = switch.arguments if switch else "{}"
    arguments = [model, "leapjet", seed, "--arguments", given, *(["--off", off] if off else [])]
    task = {"model": model, "seed": seed, "off": off, "arguments": given}
    (run,) = journal.runs(task, lambda: measure("benchmarks.worker", arguments, ["cold"], limit))
    return run


def _cells(pairs: list[tuple[Run, Run]]) -> list[str]:
    if failures := [run["failure"] for pair in pairs for run in pair if "failure" in run]:
        return [failures[0], *[""] * len(MEASURES)]
    gains = ([speed(on) / speed(off) for on, off in pairs] for speed in MEASURES.values())
    divergences = (sum(run["divergences"] for run in runs) for runs in zip(*pairs, strict=True))
    return [
        *(f"{geometric_mean(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in gains),
        " and ".join(map(str, divergences)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the mechanisms' names")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--more-seeds", type=int, default=12, help="where a gain is near the noise")
    parser.add_argument("--limit", type=float, default=300, help="seconds for each fit")
    parser.add_argument("--results", type=Path, default=ROOT / "out" / "mechanisms.jsonl")
    parser.add_argument("--resume", action="store_true", help="keep the runs in --results")
    parser.add_argument("--publish", action="store_true", help="write the table into docs/")
    args = parser.parse_args()
    journal = Journal(args.results, args.resume, report.cell)
    cases = [
        (name, model)
        for name, models in MODELS.items()
        for model in models
        if any(part in name for part in args.only)
    ]
    pairs: dict[tuple[str, str], list[tuple[Run, Run]]] = {case: [] for case in cases}
    # A model's fits follow one another, so that a slow spell of the machine falls on all of them.
    by_model = sorted(cases, key=lambda case: case[1])
    seeds = dict.fromkeys(MODELS, args.seeds) | dict.fromkeys([CONTROL, *CLOSE], args.more_seeds)
    for seed, (name, model) in product(range(1, max(seeds.values()) + 1), by_model):
        if seed > seeds[name]:
            continue
        on, off = (_fit(journal, name, model, seed, each, args.limit) for each in (True, False))
        pairs[name, model].append((on, off))
    header = ["Mechanism", "Model", "Seeds", *MEASURES, "Divergences with and without"]
    rows = ([*case, len(found), *_cells(found)] for case, found in pairs.items())
    text = f"{pages.table(header, rows)}\n\n{pages.conditions()}"
    print(text)
    if args.publish:
        pages.publish("benchmarks.md", "mechanisms", text)


if __name__ == "__main__":
    main()

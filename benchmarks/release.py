"""leapjet beside its last release, in one run: `python -m benchmarks.release SUITE`.

The release's source is taken from this repository's history. The suite `mechanisms` turns off one
mechanism at a time instead, and `peers` puts the large models beside nutpie and NumPyro.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from benchmarks import large_models, models, ode_models, pages, posteriordb, report
from benchmarks.measure import ROOT, measure

RELEASE = "d3df6fd"
ARGUMENTS = {
    "leapjet": ["leapjet"],
    "release": ["leapjet"],
    "No proposals": ["leapjet", "--arguments", '{"kernel": "nuts"}'],
    "No fused loop": ["leapjet", "--option", "fused_loop.FUSED_LOOP.least_cost=1e99"],
    "nutpie": ["nutpie"],
    "numpyro": ["numpyro"],
}

PARTIAL = ("No proposals", "No fused loop")

type Runs = Sequence[Mapping[str, Any]]


def _measured(
    names: Sequence[str],
    samplers: Sequence[str],
    calls: Sequence[str],
    seeds: int,
    limit: float,
) -> Runs:
    """The samplers take turns, so that a slow spell of the machine falls on all of them."""
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for seed, model, sampler in product(range(1, seeds + 1), names, samplers):
            kernels = [run.get("kernel") for run in runs if run["model"] == model]
            if sampler == PARTIAL[0] and kernels[0] == "nuts":
                continue
            name, *options = ARGUMENTS[sampler]
            options += ["--moments"] if model in large_models.CASES else []
            source = {"PYTHONPATH": f"{folder}/src" if sampler == "release" else f"{ROOT}/src"}
            arguments = [model, name, seed, *options]
            for call in measure("benchmarks.worker", arguments, calls, limit, source):
                runs.append({"model": model, "sampler": sampler} | call)
                print(f"{model}, {sampler}, {call['call']}: {report.cell([call])}", flush=True)
    return runs


def _ratios(ours: Runs, theirs: Runs) -> list[float]:
    """Compare the lesser of bulk and tail ESS a second, and the inverse of the time."""

    def rates(runs: Runs) -> np.ndarray:
        each = [np.array([run["ess"], 1]) / run["seconds"] for run in runs]
        return np.median(each, axis=0)

    return list(rates(ours) / rates(theirs))


def _largest_z(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    if "moments" not in ours:
        return ""
    (first, first_errors), (second, second_errors) = ours["moments"], theirs["moments"]
    z = np.abs(np.subtract(first, second)) / np.hypot(first_errors, second_errors)
    return f"{z.max():.1f} of {len(z):,}"


def _table(runs: Runs, names: Sequence[str], call: str) -> str:
    rows, ratios = [], []
    for model in names:
        ours, theirs = (
            [r for r in runs if (r["model"], r["sampler"], r["call"]) == (model, sampler, call)]
            for sampler in ("leapjet", "release")
        )
        rows.append([model, report.cell(ours), report.cell(theirs)])
        if not any("failure" in run for run in ours + theirs):
            ratios.append(_ratios(ours, theirs))
            rows[-1] += [*(f"{ratio:.2f}" for ratio in ratios[-1]), _largest_z(ours[0], theirs[0])]
    if ratios:
        means = [f"**{geometric_mean(column):.2f}**" for column in zip(*ratios, strict=True)]
        rows.append([f"Geometric mean of {len(ratios)}", "", "", *means])
    header = [call.capitalize(), "leapjet", "Release", "Ratio", "In seconds"]
    header = [*header, "Largest z"][: max(len(row) - (row[-1] == "") for row in rows)]
    return pages.table(header, ([*row, *[""] * len(header)][: len(header)] for row in rows))


def _mechanisms(runs: Runs, names: Sequence[str], samplers: Sequence[str]) -> str:
    def seconds(model: str, sampler: str) -> str:
        own = [run for run in runs if (run["model"], run["sampler"]) == (model, sampler)]
        if not own:
            return "not used"
        return own[0].get("failure") or f"{median(run['seconds'] for run in own):.1f}"

    rows = ([model, *(seconds(model, sampler) for sampler in samplers)] for model in names)
    return pages.table(["Cold seconds", *samplers], rows)


def main() -> None:
    large, cold = list(large_models.CASES), ["cold"]
    beside = ["leapjet", "release"]
    # The models, the samplers, the calls and the limit in seconds.
    suites = {
        "large": (large, beside, cold, 300),
        "ode": (list(ode_models.ODE), beside, cold, 150),
        "small": ([*models.CASES, *posteriordb.cases()], beside, cold, 300),
        "mechanisms": (large, ["leapjet", *PARTIAL], cold, 300),
        "peers": (large, ["leapjet", "nutpie", "numpyro"], cold, 60),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--models", nargs="+", default=[""], help="beginnings of names")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--limit", type=float, help="seconds for each call")
    parser.add_argument("--publish", action="store_true", help="write the table into docs/")
    args = parser.parse_args()
    names, samplers, calls, limit = suites[args.suite]
    names = [name for name in names if name.startswith(tuple(args.models))]
    runs = _measured(names, samplers, calls, args.seeds, args.limit or limit)
    results = ROOT / "out" / f"release-{args.suite}.json"
    results.parent.mkdir(exist_ok=True)
    results.write_text(json.dumps(runs))
    if args.suite == "peers":
        tables = [report.comparison(runs, names, "cold")]
    elif args.suite == "mechanisms":
        tables = [_mechanisms(runs, names, samplers)]
    else:
        tables = [_table(runs, names, call) for call in calls]
    peers = samplers[1:] if args.suite == "peers" else ()
    text = "\n\n".join([*tables, f"{pages.conditions(*peers)} Seeds: {args.seeds}."])
    print(text)
    if args.publish:
        pages.publish("benchmarks.md", f"release {args.suite}", text)


if __name__ == "__main__":
    main()

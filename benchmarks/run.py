"""leapjet beside its peers, one process at a time: `python -m benchmarks.run`.

`--samplers leapjet COMMIT` puts it beside its own source at that commit instead.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import report, worker
from benchmarks.measure import ROOT, Journal, measure
from benchmarks.suites import is_long, suites

ON_GPU = {"numpyro": ["numpyro"], "numpyro_16_chains": ["numpyro", "--chains", "16"]}
SAMPLERS = {name: [name] for name in worker.SAMPLERS} | ON_GPU


def _measured(
    task: dict[str, Any], calls: Sequence[str], limit: float, whole: bool
) -> list[dict[str, Any]]:
    name, *options = SAMPLERS.get(task["sampler"], ["leapjet"])
    if is_long(task["model"]) and task["device"] == "cpu" and not whole:
        options.append("--short")
    arguments = [task["model"], name, task["seed"], "--device", task["device"], *options]
    with tempfile.TemporaryDirectory() as folder:
        source = ROOT
        if task["sampler"] not in SAMPLERS:
            archive = subprocess.check_output(["git", "archive", task["sampler"], "src"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", source := folder], input=archive, check=True)
        environment = {"PYTHONPATH": f"{source}/src"}
        return measure("benchmarks.worker", arguments, calls, limit, environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites(), default=list(suites()))
    parser.add_argument("--models", nargs="+", default=[""], help="beginnings of names")
    parser.add_argument("--samplers", nargs="+", help="by default, leapjet and every peer")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--limit", type=float, help="seconds for each call, if not the suite's")
    parser.add_argument("--whole", action="store_true", help="let no short run stand for a fit")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--results", type=Path, default=ROOT / "out" / "speed.jsonl")
    parser.add_argument("--resume", action="store_true", help="keep the runs in --results")
    parser.add_argument("--publish", action="store_true", help="write the tables into docs/")
    args = parser.parse_args()

    chosen = {name: suites()[name] for name in args.suites}
    journal = Journal(args.results, args.resume, lambda runs: report.cell(report.scaled_up(runs)))
    for seed, suite in product(range(1, args.seeds + 1), chosen.values()):
        samplers = args.samplers or ["leapjet", *(suite.peers if args.device == "cpu" else ON_GPU)]
        models = [name for name in suite.cases if name.startswith(tuple(args.models))]
        limit = args.limit or suite.limit
        # The samplers take turns, so that a slow spell of the machine falls on all of them.
        for model, sampler in product(models, samplers):
            task = {"model": model, "sampler": sampler, "seed": seed, "device": args.device}
            journal.runs(task, partial(_measured, task, suite.calls, limit, args.whole))
    report.show([run for run in journal.all if run["device"] == args.device], chosen, args.publish)


if __name__ == "__main__":
    main()

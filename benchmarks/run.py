"""leapjet beside nutpie and NumPyro, one process at a time: `python -m benchmarks.run`.

`--samplers leapjet COMMIT` puts it beside its own source at that commit instead.
"""

import argparse
import json
import subprocess
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import report, worker
from benchmarks.measure import ROOT, measure

CPU_PEERS = {name: [name] for name in ("nutpie", "nutpie_low_rank", "numpyro")}
GPU_PEERS = {"numpyro": ["numpyro"], "numpyro_16_chains": ["numpyro", "--chains", "16"]}
# The other suites' fits are long enough that a second call would say little more.
WITH_WARM_CALLS = ("speed", "posteriordb")


def _measured(task: dict[str, Any], calls: list[str], limit: float) -> list[dict[str, Any]]:
    samplers = {"leapjet": ["leapjet"]} | (CPU_PEERS if task["device"] == "cpu" else GPU_PEERS)
    name, *options = samplers.get(task["sampler"], ["leapjet"])
    arguments = [task["model"], name, task["seed"], "--device", task["device"], *options]
    with tempfile.TemporaryDirectory() as folder:
        source = ROOT
        if task["sampler"] not in samplers:
            archive = subprocess.check_output(["git", "archive", task["sampler"], "src"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", source := folder], input=archive, check=True)
        found = measure(
            "benchmarks.worker", arguments, calls, limit, {"PYTHONPATH": f"{source}/src"}
        )
    return [task | call for call in found]


def main() -> None:
    suites = {name: list(cases) for name, cases in worker.suites().items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=WITH_WARM_CALLS)
    parser.add_argument("--models", nargs="+", default=[""], help="beginnings of names")
    parser.add_argument("--samplers", nargs="+", help="by default, leapjet and every peer")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=float, default=600, help="seconds for each call")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--results", type=Path, default=ROOT / "out" / "speed.jsonl")
    parser.add_argument("--resume", action="store_true", help="keep the runs in --results")
    parser.add_argument("--publish", action="store_true", help="write the tables into docs/")
    args = parser.parse_args()

    samplers = args.samplers or ["leapjet", *(CPU_PEERS if args.device == "cpu" else GPU_PEERS)]
    suites = {suite: suites[suite] for suite in args.suites}
    names = {n: s for s, own in suites.items() for n in own if n.startswith(tuple(args.models))}
    lines = args.results.read_text().splitlines() if args.resume else []
    runs = [json.loads(line) for line in lines]
    args.results.parent.mkdir(exist_ok=True)
    # The samplers take turns, so that a slow spell of the machine falls on all of them.
    for seed, model, sampler in product(range(1, args.seeds + 1), names, samplers):
        task = {"model": model, "sampler": sampler, "seed": seed, "device": args.device}
        if any(task.items() <= run.items() for run in runs):
            continue
        calls = report.CALLS if names[model] in WITH_WARM_CALLS else report.CALLS[:1]
        for run in _measured(task, list(calls), args.limit):
            runs.append(run)
            print(f"{model} {sampler} seed {seed} {run['call']}: {report.cell([run])}", flush=True)
        args.results.write_text("".join(json.dumps(run) + "\n" for run in runs))
    report.show([run for run in runs if run["device"] == args.device], suites, args.publish)


if __name__ == "__main__":
    main()

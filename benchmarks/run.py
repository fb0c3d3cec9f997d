"""leapjet beside nutpie and NumPyro, one process at a time: `python -m benchmarks.run`."""

import argparse
import json
from itertools import product
from pathlib import Path

from benchmarks import models, posteriordb, report
from benchmarks.measure import ROOT, measure

CPU_PEERS = {name: [name] for name in ("nutpie", "nutpie_low_rank", "numpyro")}
GPU_PEERS = {"numpyro": ["numpyro"], "numpyro_16_chains": ["numpyro", "--chains", "16"]}


def main() -> None:
    suites = {"speed": list(models.CASES), "posteriordb": list(posteriordb.cases())}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[""], help="beginnings of names")
    parser.add_argument("--samplers", nargs="+", help="by default, leapjet and every peer")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=float, default=600, help="seconds for each call")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--results", type=Path, default=ROOT / "out" / "speed.jsonl")
    parser.add_argument("--resume", action="store_true", help="keep the runs in --results")
    parser.add_argument("--publish", action="store_true", help="write the tables into docs/")
    args = parser.parse_args()

    samplers = {"leapjet": ["leapjet"]} | (CPU_PEERS if args.device == "cpu" else GPU_PEERS)
    names = [n for suite in suites.values() for n in suite if n.startswith(tuple(args.models))]
    lines = args.results.read_text().splitlines() if args.resume else []
    runs = [json.loads(line) for line in lines]
    args.results.parent.mkdir(exist_ok=True)
    for seed, model, sampler in product(range(1, args.seeds + 1), names, args.samplers or samplers):
        task = {"model": model, "sampler": sampler, "seed": seed, "device": args.device}
        if any(task.items() <= run.items() for run in runs):
            continue
        name, *options = samplers[sampler]
        arguments = [model, name, seed, "--device", args.device, *options]
        for call in measure("benchmarks.worker", arguments, report.CALLS, args.limit):
            runs.append(task | call)
            print(
                f"{model} {sampler} seed {seed} {call['call']}: {report.cell([call])}", flush=True
            )
        args.results.write_text("".join(json.dumps(run) + "\n" for run in runs))
    report.show([run for run in runs if run["device"] == args.device], suites, args.publish)


if __name__ == "__main__":
    main()

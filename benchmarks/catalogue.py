"""Fit other people's models at the defaults, each in its own process: `make catalogue`.

The models are part of ricardoV94/pymc-model-catalogue at eb89e23, and lie beside the checkout. The
limit is on processor time, so the fits can run side by side. To judge another version of leapjet,
put its source first on PYTHONPATH.
"""

import argparse
import json
import logging
import math
import os
import resource
import runpy
import signal
import subprocess
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import pages
from benchmarks.measure import ROOT
from benchmarks.quality import score

FOLDER = ROOT.parent / "shared" / "catalogue"
CORE_SECONDS = 60
LARGEST_RHAT = 1.02
LEAST_ESS = 400
OUTCOMES = ("clean", "poor", "over the limit", "refused", "crashed")


def _fit(name: str, seed: int) -> dict[str, Any]:
    import leapjet as lj

    model, _ = runpy.run_path(str(FOLDER / f"{name}.py"))["build_model"]()
    said: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("pymc").addHandler(handler)
    warnings.showwarning = lambda message, *_: said.append(str(message))
    started = time.process_time()
    unlimited = resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(started + CORE_SECONDS), unlimited))
    try:
        fit = lj.sample(model=model, random_seed=seed, progressbar=False)
    except lj.LeapjetError as error:
        return {"outcome": "refused", "said": [str(error)]}
    seconds = time.process_time() - started
    resource.setrlimit(resource.RLIMIT_CPU, (unlimited, unlimited))
    found: dict[str, Any] = {"seconds": seconds, "said": list(said), **score(fit, model)}
    has_mixed = found["rhat"] < LARGEST_RHAT and found["ess"] >= LEAST_ESS
    is_clean = has_mixed and not found["divergences"]
    changed = fit.posterior.attrs.get("reparameterized")
    return {"outcome": "clean" if is_clean else "poor", "reparameterized": changed, **found}


def _in_a_process(seed: int, name: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.catalogue", "--worker", name, "--seed", str(seed)]
    environment = os.environ | {"LEAPJET_CACHE": "off"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode == 0:
        return {"model": name, **json.loads(done.stdout.splitlines()[-1])}
    if done.returncode == -signal.SIGXCPU:
        return {"model": name, "outcome": "over the limit"}
    return {"model": name, "outcome": "crashed", "said": done.stderr.splitlines()[-1:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[""], help="beginnings of names")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--results", type=Path, default=ROOT / "out" / "catalogue.jsonl")
    parser.add_argument("--publish", action="store_true", help="write the table into docs/")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(_fit(args.worker, args.seed)))
        return
    if not FOLDER.is_dir():
        print(f"Skipped: the catalogue is not at {FOLDER}.")
        return
    names = sorted(p.stem for p in FOLDER.glob("*.py") if p.stem.startswith(tuple(args.models)))
    counts: Counter[str] = Counter()
    args.results.parent.mkdir(exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool, args.results.open("w") as results:
        for run in pool.map(partial(_in_a_process, args.seed), names):
            counts[run["outcome"]] += 1
            print(json.dumps(run), file=results, flush=True)
            print(f"{run['model']}: {run['outcome']}", *run.get("said", ()), sep="\n  ", flush=True)
    table = pages.table(["Outcome", "Models"], [(kind, counts[kind]) for kind in OUTCOMES])
    print(table)
    if args.publish:
        pages.publish("benchmarks.md", "catalogue", f"{table}\n\n{pages.conditions()}")


if __name__ == "__main__":
    main()

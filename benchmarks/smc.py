"""SMC beside `pm.sample_smc`, to the same accuracy: `python -m benchmarks.smc`.

Both begin at the default of 2,000 particles. PyMC doubles them until its runs are as accurate as
leapjet's, or the model's time is spent. Each call is a new process's first, with empty caches.
"""

import argparse
import json
import math
import sys
import time

import psutil

from benchmarks import pages
from benchmarks.measure import measure

MODELS = {"mixture": 20, "regression": 20, "unknown_noise": 31}
CHAINS = 4
# PyMC never has to get under these errors, so that a lucky call of leapjet's sets no harder aim.
FINEST = {"evidence": 0.05, "share": 0.025}
IMPORT_SECONDS = 5


def work(name: str, sampler: str, draws: str, seed: str) -> None:
    import numpy as np
    import pymc as pm

    from tests.models.evidence import KNOWN

    sample_smc = pm.sample_smc
    if sampler == "leapjet":
        from leapjet import sample_smc
    known = KNOWN[name]()
    print("{}", flush=True)
    started = time.perf_counter()
    fit = sample_smc(
        int(draws),
        model=known.model,
        chains=CHAINS,
        # PyMC would take half the logical cores.
        cores=min(CHAINS, psutil.cpu_count()),
        random_seed=int(seed),
        progressbar=False,
    )
    seconds = time.perf_counter() - started
    evidence = np.array([run[-1] for run in fit.sample_stats["log_marginal_likelihood"].values])
    shares = known.event(fit.posterior).mean(axis=1)
    errors = {"evidence": evidence - known.log_evidence, "share": shares - known.share}
    found = {kind: math.sqrt(np.mean(error**2)) for kind, error in errors.items()}
    print(json.dumps({"seconds": seconds, **found}), flush=True)


def timed(name: str, sampler: str, draws: int, seed: int, limit: int) -> tuple[dict, list[str]]:
    """Make one call, and give its figures and its row of the table."""
    (call,) = measure("benchmarks.smc", ["--worker", name, sampler, draws, seed], ["cold"], limit)
    row = [f"{name} ({MODELS[name]})", sampler, f"{draws:,}"]
    if "failure" in call:
        return call, [*row, call["failure"], "", ""]
    return call, [*row, f"{call['seconds']:.1f}", *(f"{call[kind]:.3f}" for kind in FINEST)]


def compare(name: str, draws: int, seed: int, deadline: float) -> tuple[list[str], list[list[str]]]:
    """Give the model's row of the summary, and a row for each call."""

    def left() -> int:
        return max(math.floor(deadline - time.monotonic() - IMPORT_SECONDS), 1)

    ours, row = timed(name, "leapjet", draws, seed, left())
    if "failure" in ours:
        return [name, ours["failure"], "", ""], [row]
    rows, seconds, bound = [row], 0.0, "over "
    while bound and (limit := left()) > seconds:
        theirs, row = timed(name, "pymc", draws, seed, limit)
        rows.append(row)
        if "failure" in theirs:
            seconds = limit if theirs["failure"].startswith("over") else seconds
            break
        seconds, draws = theirs["seconds"], 2 * draws
        if all(theirs[kind] <= max(ours[kind], finest) for kind, finest in FINEST.items()):
            bound = ""
    ratio = seconds / ours["seconds"]
    return [name, f"{ours['seconds']:.1f}", f"{bound}{seconds:.1f}", f"{bound}{ratio:.1f}"], rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--draws", type=int, default=2000, help="the particles to begin with")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--budget", type=float, default=230, help="seconds for the whole run")
    parser.add_argument("--dry", action="store_true", help="print, and leave the docs as they are")
    args = parser.parse_args()
    end = time.monotonic() + args.budget
    calls, ratios = [], []
    for number, name in enumerate(args.models):
        deadline = end - (end - time.monotonic()) * (1 - 1 / (len(args.models) - number))
        ratio, rows = compare(name, args.draws, args.seed, deadline)
        ratios.append(ratio)
        calls += rows
    header = [
        "Model (parameters)",
        "Sampler",
        "Particles",
        "Seconds",
        "Evidence error",
        "Share error",
    ]
    text = "\n\n".join(
        [
            pages.table(["Seconds to the same accuracy", "leapjet", "PyMC", "Ratio"], ratios),
            pages.table(header, calls),
            f"{pages.conditions()} Seed: {args.seed}.",
        ]
    )
    print(text)
    if not args.dry:
        pages.publish("benchmarks.md", "smc", text)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        work(*sys.argv[2:])
    else:
        main()

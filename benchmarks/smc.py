"""SMC beside `pm.sample_smc`, to the same accuracy: `python -m benchmarks.smc`.

Each sampler begins at its default of 2,000 particles, and doubles them until its runs are accurate
or the model's time is spent. Every call is the first of a new process, with empty caches.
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
# With root mean square errors this small, about 19 runs in 20 are within 0.2 and 0.05.
EVIDENCE_ERROR, SHARE_ERROR = 0.1, 0.025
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


def climb(
    name: str, sampler: str, draws: int, seed: int, deadline: float
) -> tuple[list, float, bool]:
    """Give a row for each call, the seconds to the accuracy, and whether that was reached.

    If it was not, the seconds are a lower bound.
    """
    rows, seconds = [], 0.0
    while (limit := math.floor(deadline - time.monotonic() - IMPORT_SECONDS)) > seconds:
        (call,) = measure(
            "benchmarks.smc", ["--worker", name, sampler, draws, seed], ["cold"], limit
        )
        row = [f"{name} ({MODELS[name]})", sampler, f"{draws:,}"]
        if "failure" in call:
            bound = limit if call["failure"].startswith("over") else seconds
            return [*rows, [*row, call["failure"], "", ""]], bound, False
        seconds = call["seconds"]
        rows.append([*row, f"{seconds:.1f}", f"{call['evidence']:.3f}", f"{call['share']:.3f}"])
        if call["evidence"] <= EVIDENCE_ERROR and call["share"] <= SHARE_ERROR:
            return rows, seconds, True
        draws *= 2
    return rows, seconds, False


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
        (own, ours, we_did), (other, theirs, they_did) = (
            climb(name, sampler, args.draws, args.seed, deadline) for sampler in ("leapjet", "pymc")
        )
        calls += own + other
        bound = "" if they_did else "over "
        ratios.append(
            [name, f"{ours:.1f}", f"{bound}{theirs:.1f}", f"{bound}{theirs / ours:.1f}"]
            if we_did
            else [name, f"over {ours:.1f}", f"{bound}{theirs:.1f}", "unknown"]
        )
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
            pages.table(["Seconds to the accuracy", "leapjet", "PyMC", "Ratio"], ratios),
            pages.table(header, calls),
            f"{pages.conditions()} Seed: {args.seed}.",
        ]
    )
    print(text)
    if not args.dry:
        pages.publish("modes.md", "smc", text)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        work(*sys.argv[2:])
    else:
        main()

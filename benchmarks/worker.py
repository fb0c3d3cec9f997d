"""One sampler on one model, in this process: a cold call, then a warm one.

Prints a line of JSON when the model is built and after each call, so that the runner can put a
time limit on each and keep the cold result of a sampler whose warm call overruns.
"""

import argparse
import json
import logging
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

from benchmarks import short_runs, suites
from benchmarks.quality import least_ess, score, unknowns

KEPT_DRAWS = 4000
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
type Fit = Callable[[int], Any]


def leapjet(model: pm.Model, device: str, chains: int | None, **options: Any) -> Fit:
    import leapjet as lj

    return lambda seed: lj.sample(
        model=model,
        random_seed=seed,
        device=device,
        chains=chains,
        progressbar=False,
        **options,
    )


def nutpie(model: pm.Model, device: str, chains: int | None, adaptation: str = "diag") -> Fit:
    import nutpie

    compiled = None

    def fit(seed: int) -> Any:
        nonlocal compiled
        compiled = compiled or nutpie.compile_pymc_model(model)
        with threadpool_limits(1):
            return nutpie.sample(
                compiled,
                draws=KEPT_DRAWS // 4,
                chains=4,
                cores=CORES,
                seed=seed,
                adaptation=adaptation,
                progress_bar=False,
            )

    return fit


def nutpie_low_rank(model: pm.Model, device: str, chains: int | None) -> Fit:
    return nutpie(model, device, chains, adaptation="low_rank")


def numpyro(model: pm.Model, device: str, chains: int | None) -> Fit:
    import numpyro  # noqa: F401  Imports are outside the clock for every sampler.
    import pymc.sampling.jax  # noqa: F401

    chains = chains or 4
    return lambda seed: pm.sample(
        KEPT_DRAWS // chains,
        model=model,
        chains=chains,
        cores=CORES,
        random_seed=seed,
        nuts_sampler="numpyro",
        nuts={"chain_method": "parallel" if device == "cpu" else "vectorized"},
        progressbar=False,
        compute_convergence_checks=False,
    )


def pymc(model: pm.Model, device: str, chains: int | None) -> Fit:
    return lambda seed: pm.sample(
        KEPT_DRAWS // 4,
        model=model,
        chains=4,
        cores=CORES,
        random_seed=seed,
        progressbar=False,
        compute_convergence_checks=False,
    )


SAMPLERS = {f.__name__: f for f in (leapjet, nutpie, nutpie_low_rank, numpyro, pymc)}


def _report(**found: Any) -> None:
    print(json.dumps(found), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("sampler", choices=SAMPLERS)
    parser.add_argument("seed", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--chains", type=int)
    parser.add_argument("--arguments", type=json.loads, default={}, help="for leapjet, as JSON")
    parser.add_argument("--off", help="a mechanism of leapjet's, from switches.py")
    parser.add_argument("--short", action="store_true", help="a short run, or pieces of that size")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)

    model = suites.build(args.model)
    if args.off:
        from benchmarks.switches import SWITCHES

        args.arguments |= SWITCHES[args.off].off() or {}
    call = SAMPLERS[args.sampler](model, args.device, args.chains, **args.arguments)
    _report(call="ready")
    if args.short and args.sampler in short_runs.SAMPLERS:
        fit, parts = short_runs.SAMPLERS[args.sampler](model, args.seed)
        # A second call is charged no compilation.
        seconds = {"cold": parts.scaled(CORES), "warm": parts._replace(fixed=0).scaled(CORES)}
        found = score(fit, model)
        for label in suites.CALLS:
            _report(call=label, seconds=seconds[label], short=parts, **found)
        return
    for label, seed in zip(suites.CALLS, (args.seed, args.seed + 1000), strict=True):
        start = time.perf_counter()
        fit = call(seed)
        found = {"seconds": time.perf_counter() - start, **score(fit, model)}
        if args.short:
            pieces = short_runs.pieces(unknowns(fit, model))
            found["ess_of_a_piece"] = np.mean([*map(least_ess, pieces)])
        _report(call=label, **found)


if __name__ == "__main__":
    main()

"""One sampler on one model, in this process: a cold call, then a warm one.

Prints a line of JSON when the model is built and after each call, so that the runner can put a
time limit on each and keep the cold result of a sampler whose warm call overruns.
"""

import argparse
import importlib
import json
import logging
import os
import runpy
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

from benchmarks import large_models, models, ode_models, posteriordb
from benchmarks.measure import ROOT
from tests.models import hard

KEPT_DRAWS = 4000
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
type Fit = Callable[[int], Any]


def suites() -> dict[str, Mapping[str, Callable[[], pm.Model]]]:
    """List the models by suite. Those that lie beside the checkout may be missing."""
    structured = ROOT.parent / "shared" / "models" / "structured.py"
    return {
        "speed": models.CASES,
        "posteriordb": posteriordb.cases(),
        "large": large_models.CASES,
        "hard": hard.CASES,
        "structured": runpy.run_path(str(structured))["CASES"] if structured.exists() else {},
        "ode": ode_models.ODE,
        "discrete": models.DISCRETE,
    }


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


def score(fit: Any, model: pm.Model) -> dict[str, Any]:
    names = [rv.name for rv in model.free_RVs]
    ess, rhat = az.ess(fit, var_names=names), az.rhat(fit, var_names=names)
    tail = az.ess(fit, var_names=names, method="tail", prob=(0.05, 0.95))
    attrs = fit.posterior.attrs
    return {
        "ess": min(float(np.nanmin(each[name])) for each in (ess, tail) for name in names),
        "rhat": max(float(np.nanmax(rhat[name])) for name in names),
        "chains": fit.posterior.sizes["chain"],
        "gradients": int(fit.sample_stats["n_steps"].sum()),
        "divergences": int(fit.sample_stats["diverging"].sum()),
        "split": {key: value for key, value in attrs.items() if key.endswith("_time")},
        "kernel": attrs.get("kernel"),
    }


def moments(fit: Any, model: pm.Model) -> list[list[float]]:
    """Give the mean and the standard deviation of every entry, and their Monte Carlo errors."""
    draws = fit.posterior.dataset[[rv.name for rv in model.free_RVs]]
    values = draws.mean(("chain", "draw")), draws.std(("chain", "draw"))
    errors = az.mcse(draws, method="mean"), az.mcse(draws, method="sd")
    return [
        [float(x) for part in pair for array in part.values() for x in array.values.flat]
        for pair in (values, errors)
    ]


def set_option(assignment: str) -> None:
    """Change one of leapjet's options for this process, as in `fused_loop.SHARING.most_parts=1`."""
    path, value = assignment.split("=")
    module, options, field = path.split(".")
    fields = vars(getattr(importlib.import_module(f"leapjet.options.{module}"), options))
    fields[field] = type(fields[field])(json.loads(value))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("sampler", choices=SAMPLERS)
    parser.add_argument("seed", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--chains", type=int)
    parser.add_argument("--arguments", type=json.loads, default={}, help="for leapjet, as JSON")
    parser.add_argument("--option", action="append", default=[], help=set_option.__doc__)
    parser.add_argument("--moments", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)

    model = next(cases[args.model] for cases in suites().values() if args.model in cases)()
    for assignment in args.option:
        set_option(assignment)
    call = SAMPLERS[args.sampler](model, args.device, args.chains, **args.arguments)
    print(json.dumps({"call": "ready"}), flush=True)
    for label, seed in (("cold", args.seed), ("warm", args.seed + 1000)):
        start = time.perf_counter()
        fit = call(seed)
        seconds = time.perf_counter() - start
        found = score(fit, model) | ({"moments": moments(fit, model)} if args.moments else {})
        print(json.dumps({"call": label, "seconds": seconds, **found}), flush=True)


if __name__ == "__main__":
    main()

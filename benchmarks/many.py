"""200 fits of a small hierarchical model: `sample_many` beside a nutpie loop that compiles once."""

import json
import logging
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import nutpie
import pymc as pm

import leapjet as lj
from benchmarks import pages, quality
from benchmarks.measure import measure
from leapjet.backend.devices import usable_cores

FITS, GROUPS, ROWS = 200, 8, 80
CALLS = ("cold", "warm")


def simulated(seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {"seen": rng.normal(rng.normal(0, 1, GROUPS)[np.arange(ROWS) % GROUPS], 1)}


def shops() -> pm.Model:
    with pm.Model() as model:
        mean, spread = pm.Normal("mean", 0, 2), pm.HalfNormal("spread", 2)
        effect = mean + spread * pm.Normal("offset", shape=GROUPS)
        seen = pm.Data("seen", simulated(0)["seen"])
        pm.Normal("y", effect[np.arange(ROWS) % GROUPS], pm.HalfNormal("noise", 2), observed=seen)
    return model


def with_leapjet(model: pm.Model) -> Callable[[list[Any]], list[Any]]:
    return lambda datasets: lj.sample_many(model, datasets, random_seed=1, progressbar=False)


def with_processes(model: pm.Model) -> Callable[[list[Any]], list[Any]]:
    """The pool starts its processes at the first task, so the cold call pays for their imports."""
    pool = ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn"))
    return lambda datasets: lj.sample_many(
        model, datasets, random_seed=1, progressbar=False, executor=pool, cores=1
    )


def with_nutpie(model: pm.Model) -> Callable[[list[Any]], list[Any]]:
    compiled = None

    def loop(datasets: list[Any]) -> list[Any]:
        nonlocal compiled
        compiled = compiled or nutpie.compile_pymc_model(model)
        return [
            nutpie.sample(compiled.with_data(**data), chains=4, seed=seed, progress_bar=False)
            for seed, data in enumerate(datasets)
        ]

    return loop


SAMPLERS = {"nutpie": with_nutpie, "leapjet": with_leapjet, "leapjet, processes": with_processes}


def work(sampler: str) -> None:
    logging.disable(logging.ERROR)
    model = shops()
    call = SAMPLERS[sampler](model)
    print("{}", flush=True)
    for first in (0, FITS):
        datasets = [simulated(first + i) for i in range(FITS)]
        started = time.perf_counter()
        fits = call(datasets)
        seconds = time.perf_counter() - started
        ess = np.median([quality.least_ess(quality.unknowns(fit, model)) for fit in fits[::10]])
        print(json.dumps({"seconds": seconds, "ess": ess}), flush=True)


def cell(run: dict[str, Any], peer: dict[str, Any]) -> str:
    if "failure" in run:
        return run["failure"]
    text = f"{run['seconds']:.1f} s (ESS {run['ess']:.0f})"
    if run is peer or "failure" in peer:
        return text
    return f"{text}, **{run['seconds'] / peer['seconds']:.2f}**"


def main() -> None:
    found = {name: measure("benchmarks.many", [name], CALLS, 600) for name in SAMPLERS}
    rows = [[name, *map(cell, runs, found["nutpie"])] for name, runs in found.items()]
    text = pages.table(["Sampler", *map(str.capitalize, CALLS)], rows)
    print(text)
    pages.publish("benchmarks.md", "many", f"{text}\n\n{pages.conditions('nutpie')}")


if __name__ == "__main__":
    work(sys.argv[1]) if len(sys.argv) > 1 else main()

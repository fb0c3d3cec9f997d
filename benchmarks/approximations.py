"""PyMC's approximations on `MODE`, beside its default back end.

Pathfinder needs pymc-extras, so run `python -m benchmarks.approximations` with the Python that
`make test-ecosystem` sets up.
"""

import json
import resource
import sys
import time
from importlib.util import find_spec
from typing import Any

import numpy as np
import pymc as pm

import leapjet as lj
from benchmarks import pages
from benchmarks.measure import measure

ROWS, COLUMNS, BATCH, STEPS = 200_000, 10, 256, 5000
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS, COLUMNS))
Y = X @ _rng.normal(size=COLUMNS) + _rng.normal(size=ROWS)


def _step(in_data: bool, options: dict[str, Any]) -> float:
    with pm.Model():
        whole = (pm.Data("x", X), pm.Data("seen", Y)) if in_data else (X, Y)
        x, y = pm.Minibatch(*whole, batch_size=BATCH)
        mean = pm.Normal("intercept") + x @ pm.Normal("slopes", shape=COLUMNS)
        pm.Normal("y", mean, observed=y, total_size=ROWS)
        step = pm.ADVI(random_seed=1).objective.step_function(score=True, **options)
    step()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    return 1e6 * (time.perf_counter() - start) / STEPS


def _pathfinder(options: dict[str, Any]) -> list[float]:
    import pymc_extras

    start = time.perf_counter()
    with pm.Model():
        logit = pm.Normal("intercept") + X @ pm.Normal("slopes", shape=COLUMNS)
        pm.Bernoulli("y", logit_p=logit, observed=Y > 0)
        pymc_extras.fit_pathfinder(
            num_paths=1, parallel=False, random_seed=1, progressbar=False, **options
        )
    return [time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]


def _work(back_end: str) -> None:
    print("{}", flush=True)
    options = {"compile_kwargs": {"mode": lj.MODE} if back_end == "leapjet" else {}}
    for in_data in (False, True):
        print(json.dumps({"figure": _step(in_data, options)}), flush=True)
    for figure in _pathfinder(options):
        print(json.dumps({"figure": figure}), flush=True)


def main() -> None:
    if not find_spec("pymc_extras"):
        sys.exit("Run this with out/ecosystem/bin/python, which `make test-ecosystem` makes.")
    labels = [
        "A step of ADVI on arrays, µs",
        "On `pm.Data`, µs",
        "One path of Pathfinder, s",
        "Peak MB",
    ]
    runs = (measure("benchmarks.approximations", [name], labels, 600) for name in ("leapjet", ""))
    columns = [[run.get("failure") or f"{run['figure']:,.0f}" for run in each] for each in runs]
    table = pages.table(["", "`lj.MODE`", "PyMC's default"], zip(labels, *columns, strict=True))
    print(table)
    pages.publish("benchmarks.md", "approximations", f"{table}\n\n{pages.conditions()}")


if __name__ == "__main__":
    if sys.argv[1:]:
        _work(sys.argv[1])
    else:
        main()

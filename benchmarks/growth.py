"""A series and a map, each at two sizes: `python -m benchmarks.growth`."""

import json
import resource
import sys
import time

import numpy as np
import pymc as pm
from scipy import sparse

from benchmarks import pages, quality, worker
from benchmarks.measure import measure

LIMIT = 1500


def series(days: int) -> pm.Model:
    """A level with a slope that drifts."""
    rng = np.random.default_rng(0)
    seen = rng.normal(
        (rng.normal(0, 0.001, days).cumsum() + rng.normal(0, 0.05, days)).cumsum(), 0.4
    )
    with pm.Model() as model:
        slope = (pm.HalfNormal("slope_sd", 0.01) * pm.Normal("turns", shape=days)).cumsum()
        level = (slope + pm.HalfNormal("level_sd", 0.2) * pm.Normal("shocks", shape=days)).cumsum()
        pm.Normal("y", pm.Normal("start", 0, 5) + level, pm.HalfNormal("noise"), observed=seen)
    return model


def areas(count: int) -> pm.Model:
    """Counts on a square grid, with a spatial and an unstructured effect."""
    rng, side = np.random.default_rng(0), round(count**0.5)
    row, column = np.divmod(np.arange(side**2), side)
    line = sparse.diags_array([1, 1], offsets=[-1, 1], shape=(side, side), dtype=np.int8)
    expected = rng.lognormal(2, 0.8, side**2)
    risk = 0.6 * np.sin(row / 9) * np.cos(column / 11) + rng.normal(0, 0.1, side**2)
    with pm.Model() as model:
        field = pm.ICAR("field", W=sparse.kronsum(line, line).toarray())
        mean = pm.Normal("intercept") + pm.HalfNormal("field_sd") * field
        mean += pm.HalfNormal("local_sd") * pm.Normal("local", shape=side**2)
        pm.Poisson("y", expected * np.exp(mean), observed=rng.poisson(expected * np.exp(risk)))
    return model


GROWING = {"series": (series, 1000), "map": (areas, 625)}


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _work(name: str, factor: int) -> None:
    build, size = GROWING[name]
    model = build(size * factor)
    call = worker.leapjet(model, "cpu", None)
    print("{}", flush=True)
    start = time.perf_counter()
    fit = call(1)
    found = {"seconds": time.perf_counter() - start, "peak": _peak()}
    print(json.dumps(found | quality.score(fit, model)), flush=True)


def _row(name: str, factor: int) -> list[object]:
    (run,) = measure("benchmarks.growth", [name, factor], ["cold"], LIMIT)
    label = f"A {name} of {GROWING[name][1] * factor:,}"
    if "failure" in run:
        return [label, "", run["failure"], "", "", "", ""]
    figures = f"{run['seconds']:.0f}", f"{run['ess']:,.0f}", f"{run['rhat']:.3f}"
    return [label, run["kernel"], *figures, run["divergences"], f"{run['peak']:,.0f}"]


def main() -> None:
    header = ["Cold", "Kernel", "Seconds", "ESS", "R-hat", "Divergences", "Peak MB"]
    table = pages.table(header, (_row(name, factor) for name in GROWING for factor in (1, 10)))
    print(table)
    pages.publish("benchmarks.md", "growth", f"{table}\n\n{pages.conditions()}")


if __name__ == "__main__":
    _work(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()

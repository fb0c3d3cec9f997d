"""How cost grows with rows and with parameters, and memory with a store or with many fits."""

import json
import resource
import sys
import tempfile
from statistics import median
from typing import Any

import numpy as np
import psutil
import pymc as pm

import leapjet as lj
from benchmarks import pages
from benchmarks.measure import measure

SIZES = {
    "Base": (20_000, 1_000),
    "Rows x 10": (200_000, 1_000),
    "Parameters x 10": (20_000, 10_000),
    "Both x 10 again": (200_000, 100_000),
    "And again": (2_000_000, 1_000_000),
}
# A case is compared with the base, unless another is named here.
BEFORE = {"Both x 10 again": "Parameters x 10", "And again": "Both x 10 again"}
REPEATS = 3


def counts(rows: int, groups: int) -> pm.Model:
    """Poisson regression with varying intercepts, which has no sufficient statistics."""
    rng = np.random.default_rng(0)
    group, x = rng.integers(groups, size=rows), rng.normal(size=(rows, 5))
    seen = rng.poisson(np.exp(x @ np.full(5, 0.2) + rng.normal(0, 0.3, groups)[group]))
    with pm.Model() as model:
        effect = pm.HalfNormal("spread") * pm.Normal("offset", shape=groups)
        rate = pm.Data("x", x) @ pm.Normal("slopes", shape=5) + effect[pm.Data("group", group)]
        pm.Poisson("y", pm.math.exp(rate), observed=pm.Data("seen", seen))
    return model


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def growth(rows: str, groups: str) -> dict[str, Any]:
    model = counts(int(rows), int(groups))
    fit = lj.sample(24, tune=30, chains=1, max_treedepth=4, model=model, random_seed=1, quiet=True)
    attrs = fit.posterior.attrs
    step = 1e6 * attrs["sampling_time"] / int(fit.sample_stats["n_steps"].sum())
    return {"step": step, "memory": peak_megabytes(), "compile": attrs["compile_time"]}


def large_store() -> dict[str, Any]:
    with pm.Model(), tempfile.TemporaryDirectory() as folder:
        pm.Deterministic("curve", pm.Normal("slope") * np.linspace(0, 1, 200_000))
        fit = lj.sample(store=folder, random_seed=1, progressbar=False)
        return {"result": fit.posterior["curve"].nbytes / 1e6, "memory": peak_megabytes()}


def refits() -> dict[str, Any]:
    model, held = counts(200, 10), []
    for seed in range(200):
        pm.set_data({"seen": np.random.default_rng(seed).poisson(2, 200)}, model)
        lj.sample(100, model=model, random_seed=seed, quiet=True)
        held.append(psutil.Process().memory_info().rss / 1e6)
    return {"tenth": held[9], "last": held[-1]}


def _measured(*arguments: object) -> dict[str, Any]:
    return measure("benchmarks.scaling", arguments, ["only"], 600)[0]


def _medians() -> dict[str, dict[str, float]]:
    """The sizes take turns, so that a slow spell of the machine falls on all of them."""
    # The largest cases run for long enough to be timed once.
    turns = [*SIZES, *[label for label in SIZES if label not in BEFORE] * (REPEATS - 1)]
    found: dict[str, list[dict[str, Any]]] = {label: [] for label in SIZES}
    for label in turns:
        found[label].append(_measured("growth", *SIZES[label]))
    return {
        label: {part: median(run[part] for run in runs) for part in ("step", "memory", "compile")}
        for label, runs in found.items()
    }


def main() -> None:
    found = _medians()
    before = {label: found[BEFORE.get(label, "Base")] for label in found}
    rows = [
        [
            label,
            *(f"{n:,}" for n in SIZES[label]),
            *(
                f"{run[part]:,.{digits}f} ({run[part] / before[label][part]:.1f}x)"
                for part, digits in (("step", 0), ("memory", 0), ("compile", 1))
            ),
        ]
        for label, run in found.items()
    ]
    header = ["Case", "Rows", "Groups", "µs a gradient", "Peak MB", "Seconds compiling"]
    stored, repeated = _measured("large_store"), _measured("refits")
    texts = {
        ("benchmarks.md", "scaling"): pages.table(header, rows),
        ("benchmarks.md", "memory"): (
            f"With a store, a run with {stored['result']:,.0f} MB of Deterministics peaks at "
            f"{stored['memory']:,.0f} MB. A process that refits on new data holds "
            f"{repeated['tenth']:,.0f} MB after 10 fits and {repeated['last']:,.0f} MB after 200."
        ),
    }
    for place, text in texts.items():
        print(text)
        pages.publish(*place, f"{text}\n\n{pages.conditions()}")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print("{}", flush=True)
        task = {f.__name__: f for f in (growth, large_store, refits)}[sys.argv[1]]
        print(json.dumps(task(*sys.argv[2:])), flush=True)

"""Models on which one mechanism should matter, where the suites have none."""

import runpy

import numpy as np
import pymc as pm

from benchmarks import catalogue


def _lines(groups: int, rows: int, centre: float) -> pm.Model:
    rng, group = np.random.default_rng(0), np.arange(rows) % groups
    x = rng.normal(centre, 1, rows)
    y = rng.normal(rng.normal(1, 1, groups)[group] + rng.normal(0.5, 0.1, groups)[group] * x, 0.3)
    with pm.Model() as model:
        level, slope = (
            pm.Normal(n, pm.Normal(f"{n}_mean", 0, 10), pm.HalfNormal(f"{n}_sd"), shape=groups)
            for n in ("level", "slope")
        )
        pm.Normal("y", level[group] + slope[group] * x, pm.HalfNormal("noise"), observed=y)
    return model


def few_groups() -> pm.Model:
    """Three groups have a line each, so the population's means have funnels of their own."""
    return _lines(groups=3, rows=60, centre=2)


def varying_slopes() -> pm.Model:
    """Thirty groups have a line each, in a predictor that is not centred."""
    return _lines(groups=30, rows=300, centre=4)


def saturation() -> pm.Model:
    """A curve is seen before it levels off, so its height and its rate trade off along a bend."""
    x = np.linspace(0, 3, 25)
    y = np.random.default_rng(0).normal(5 * (1 - np.exp(-0.3 * x)), 0.3)
    with pm.Model() as model:
        curve = pm.Normal("height", 0, 20) * (1 - pm.math.exp(-pm.HalfNormal("rate", 2) * x))
        pm.Normal("y", curve, pm.HalfNormal("noise"), observed=y)
    return model


def few_regions() -> pm.Model:
    """There are 100,000 rows, sorted by their three regions, with a line for each."""
    rng, region = np.random.default_rng(0), np.arange(100_000) * 3 // 100_000
    x = rng.normal(size=len(region))
    y = rng.poisson(np.exp(0.3 * region + 0.2 * x))
    with pm.Model() as model:
        level, slope = (pm.Normal(name, shape=3)[region] for name in ("level", "slope"))
        pm.Poisson("y", pm.math.exp(level + slope * x), observed=y)
    return model


def fixed_effects() -> pm.Model:
    """Two crossed factors have wide priors, so a long ridge runs through all their levels."""
    rng = np.random.default_rng(0)
    firm, year = rng.integers(300, size=10_000), rng.integers(20, size=10_000)
    x = rng.normal(size=len(firm))
    y = rng.poisson(np.exp(rng.normal(2, 0.5, 300)[firm] + rng.normal(0, 0.2, 20)[year] + 0.1 * x))
    with pm.Model() as model:
        level = pm.Normal("firm", 0, 10, shape=300)[firm] + pm.Normal("year", 0, 10, shape=20)[year]
        pm.Poisson("y", pm.math.exp(level + pm.Normal("slope") * x), observed=y)
    return model


def curved_ridge() -> pm.Model:
    """This is the catalogue's `sr10_innovation_loss`, which no one mass matrix fits."""
    return runpy.run_path(str(catalogue.FOLDER / "sr10_innovation_loss.py"))["build_model"]()[0]


CASES = {
    build.__name__: build
    for build in (few_groups, varying_slopes, saturation, few_regions, fixed_effects, curved_ridge)
}

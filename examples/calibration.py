"""Simulation-based calibration: hundreds of fits as one JAX program.

    python examples/calibration.py FOLDER

Parameters are drawn from the prior, and data from them. If the sampler is right, the rank of each
true value among its posterior draws is uniform. The rank plot goes to FOLDER.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import pymc as pm
import scipy.stats
from matplotlib.figure import Figure

import leapjet as lj

GROUPS, ROWS = 6, 30
# Thinned, since the ranks are uniform only among independent draws.
KEPT, THINNING, BINS = 99, 5, 10
NAMES = ("mean", "spread", "noise")


def build() -> pm.Model:
    with pm.Model() as model:
        mean, spread = pm.Normal("mean", 0, 1), pm.HalfNormal("spread", 1)
        effect = mean + spread * pm.Normal("offset", shape=GROUPS)
        noise, seen = pm.LogNormal("noise", 0, 0.3), pm.Data("seen", np.zeros(ROWS))
        pm.Normal("y", effect[np.arange(ROWS) % GROUPS], noise, observed=seen)
    return model


def main(folder: Path, simulations: int = 300) -> dict[str, np.ndarray]:
    model = build()
    simulated = lj.sample_prior_predictive(simulations, model, random_seed=1, progressbar=False)
    compiled = lj.compile(model)

    def fit(key, seen):
        draws, _ = compiled.sample(key, {"seen": seen}, draws=KEPT * THINNING, tune=300, chains=1)
        return {name: draws[name][0, ::THINNING] for name in NAMES}

    keys = jax.random.split(jax.random.key(1), simulations)
    with jax.enable_x64(True):
        draws = jax.jit(jax.vmap(fit))(keys, simulated.prior_predictive["y"].values[0])
    ranks = {
        name: (np.asarray(draws[name]) < simulated.prior[name].values.T).sum(axis=1)
        for name in NAMES
    }

    figure = Figure((9, 2.8), layout="constrained")
    band = scipy.stats.binom.interval(0.99, simulations, 1 / BINS)
    for axes, name in zip(figure.subplots(1, len(NAMES), sharey=True), NAMES, strict=True):
        axes.axhspan(*band, color="0.9")
        axes.hist(ranks[name], BINS, (0, KEPT + 1), rwidth=0.9)
        axes.set(title=name, xlabel="rank of the true value")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "ranks.png")
    return ranks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where the plot goes")
    main(parser.parse_args().folder)

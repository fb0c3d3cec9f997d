"""From a prior check to a fit, a posterior check, LOO and a prediction.

    python examples/workflow.py FOLDER

The data are simulated: bicycles hired each day, against the day's temperature. Two models of the
counts are compared, and the better one predicts for other temperatures. Plots go to FOLDER.
"""

import argparse
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import xarray as xr

import leapjet as lj

SEED = 1


def simulate(days=200):
    rng = np.random.default_rng(SEED)
    temperature = rng.uniform(0, 30, days)
    usual = np.exp(4 - ((temperature - 20) / 15) ** 2)
    return temperature, rng.poisson(usual * rng.gamma(12, 1 / 12, days))


def build(temperature, hires, overdispersed):
    with pm.Model(coords={"day": range(len(hires)), "term": ["linear", "square"]}) as model:
        warmth = (pm.Data("temperature", temperature, dims="day") - 15) / 10
        level = pm.Normal("level", 3.5, 1)
        effect = pm.Normal("effect", 0, 0.5, dims="term")
        rate = pm.math.exp(level + effect[0] * warmth + effect[1] * warmth**2)
        seen = pm.Data("seen", hires, dims="day")
        if overdispersed:
            shape = pm.Gamma("shape", 2, 0.1)
            pm.NegativeBinomial("hires", mu=rate, alpha=shape, observed=seen, dims="day")
        else:
            pm.Poisson("hires", rate, observed=seen, dims="day")
    return model


def plot_band(path, title, x, draws, temperature, hires, scale="linear"):
    low, middle, high = draws.quantile([0.05, 0.5, 0.95], ("chain", "draw")).values[:, x.argsort()]
    figure, axes = plt.subplots(layout="constrained")
    axes.fill_between(np.sort(x), low, high, alpha=0.3, label="90% of the draws")
    axes.plot(np.sort(x), middle, label="median")
    axes.plot(temperature, hires, "k.", markersize=4, label="observed")
    axes.set(title=title, xlabel="temperature (°C)", ylabel="hires", yscale=scale)
    axes.legend()
    figure.savefig(path)
    plt.close(figure)


def main(folder: Path) -> xr.DataTree:
    folder.mkdir(parents=True, exist_ok=True)
    temperature, hires = simulate()
    data = temperature, hires
    models = {"poisson": build(*data, False), "negative_binomial": build(*data, True)}

    # Before any fit: do the priors allow such counts?
    prior = lj.sample_prior_predictive(1000, models["negative_binomial"], random_seed=SEED)
    draws = prior.prior_predictive["hires"]
    plot_band(folder / "prior_check.png", "Prior check", temperature, draws, *data, scale="log")

    # Fit each model, and see whether data drawn from it vary as much as the real data do.
    fits = {}
    for name, model in models.items():
        with model:
            fits[name] = fit = lj.sample(random_seed=SEED)
            lj.sample_posterior_predictive(fit, extend_inferencedata=True, random_seed=SEED)
            lj.compute_log_likelihood(fit)
        draws, title = fit.posterior_predictive["hires"], f"Posterior check: {name}"
        plot_band(folder / f"posterior_check_{name}.png", title, temperature, draws, *data)

    # Which predicts a day that it has not seen better?
    comparison = az.compare(fits)
    print(comparison)
    az.plot_compare(comparison, backend="matplotlib").savefig(folder / "loo.png")
    best = comparison.index[0]
    print(az.summary(fits[best]))

    # New rows need new coords, and a stand-in of their length for what was observed.
    grid = np.linspace(-5, 35, 41)
    with models[best]:
        pm.set_data({"temperature": grid, "seen": np.zeros(41, int)}, coords={"day": range(41)})
        fit = lj.sample_posterior_predictive(
            fits[best], predictions=True, extend_inferencedata=True, random_seed=SEED
        )
    plot_band(folder / "prediction.png", "Prediction", grid, fit.predictions["hires"], *data)
    return fit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where the plots go")
    main(parser.parse_args().folder)

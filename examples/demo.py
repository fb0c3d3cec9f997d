"""Does coaching raise test scores? A hierarchical model of eight schools' experiments.

The data comes with ArviZ. It is from Rubin (1981), "Estimation in parallel randomized
experiments", as given in Gelman et al., "Bayesian Data Analysis".

    python examples/demo.py FOLDER
"""

import sys
from pathlib import Path

import arviz as az
import matplotlib
import pymc as pm

import leapjet as lj

matplotlib.use("agg")
folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
study = az.load_arviz_data("non_centered_eight")
estimates, errors = study.observed_data["obs"], study.constant_data["sigma"]

with pm.Model(coords={"school": estimates["school"].values}):
    mean = pm.Normal("mean", 0, 5)
    spread = pm.HalfNormal("spread", 5)
    offset = pm.Normal("offset", dims="school")
    effect = pm.Deterministic("effect", mean + spread * offset, dims="school")
    pm.Normal("estimate", effect, errors.values, observed=estimates.values, dims="school")

    fit = lj.sample(random_seed=1)  # In place of pm.sample.

print(az.summary(fit, var_names=["mean", "spread", "effect"]))
folder.mkdir(parents=True, exist_ok=True)
az.plot_dist(fit, var_names=["effect"]).savefig(folder / "schools.png")
print(f"The plot is in {folder / 'schools.png'}.")

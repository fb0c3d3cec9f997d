"""The work that needs JAX. Each job takes the device first, and runs in a process of its own."""

import hashlib
import json
import logging
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy.linalg
from scipy import stats

import leapjet as lj
from benchmarks import pages, quality, worker
from benchmarks.gpu_check import models, references
from benchmarks.gpu_check.processes import Result
from leapjet.backend.precision import Precision
from leapjet.errors import PrecisionError

LARGEST_Z = 5
LEAST_ESS = 100
ROWS = 10_000


def on(device: str, precision: str) -> dict[str, Any]:
    """Give the arguments under which a CPU too runs a GPU's programs, with a GPU's defaults."""
    policy = Precision(precision, "gpu") if device == "cpu" else precision
    return {"device": device, "precision": policy}


def machine(device: str) -> Result:
    try:
        found = jax.devices(device)[0]
    except RuntimeError as error:
        return {"failure": f"JAX has no GPU here: {error}"}
    conditions = f"{found.device_kind}, beside {pages.conditions('numpyro', 'nutpie')}"
    return {"platform": found.platform, "conditions": conditions}


def reference(device: str, name: str, draws: int) -> Result:
    return {"reference": references.make(name, draws)}


def accuracy(device: str, name: str, precision: str, known: Any, size: dict[str, int]) -> Result:
    model = models.ALL[name]()
    try:
        fit = lj.sample(model=model, random_seed=1, quiet=True, **size, **on(device, precision))
    except PrecisionError as error:
        # A clear refusal is a right outcome of single precision.
        return {"verdict": "refused", "passes": True, "reason": str(error)}
    found = references.compare(fit.posterior, known)
    divergences = int(fit.sample_stats["diverging"].sum())
    passes = found["z"] < LARGEST_Z and found["ess"] >= LEAST_ESS
    verdict = f"z {found['z']:.1f}, ESS {found['ess']:,.0f}"
    return {"verdict": verdict + f", {divergences} divergent" * (divergences > 0), "passes": passes}


def digest(device: str, name: str, draws: int, store: str | None) -> Result:
    model, options = models.ALL[name](), on(device, models.REPEATED.get(name, "float64"))
    fit = lj.sample(
        draws, chains=16, model=model, random_seed=1, quiet=True, store=store, **options
    )
    seconds = fit.posterior.attrs["tuning_time"] + fit.posterior.attrs["sampling_time"]
    arrays = (g[v].values for g in (fit.posterior, fit.sample_stats) for v in sorted(g.data_vars))
    content = b"".join(array.tobytes() for array in arrays)
    return {"digest": hashlib.sha256(content).hexdigest(), "seconds": seconds}


def predictive(device: str, precision: str) -> Result:
    """Hold the draws of each kind of rejection sampler, and the log likelihoods, to SciPy's."""
    rng, size = np.random.default_rng(0), np.geomspace(0.5, 300, ROWS)
    with pm.Model() as model:
        scale = pm.LogNormal("scale", 0, 0.1)
        pm.Gamma("gamma", size, 1 / scale, observed=rng.gamma(size))
        pm.Poisson("poisson", size * scale, observed=rng.poisson(size))
        pm.Binomial(
            "binomial", 400, scale / (scale + size), observed=rng.binomial(400, 1 / (1 + size))
        )
        pm.Beta("beta", 1 + size, 3 * scale, observed=rng.beta(1 + size, 3))
    options = {"model": model, **on(device, precision)}
    prior = lj.sample_prior_predictive(20, random_seed=1, **options)
    prior["posterior"] = prior["prior"]
    after = lj.sample_posterior_predictive(prior, random_seed=2, progressbar=False, **options)
    again = lj.sample_posterior_predictive(prior, random_seed=2, progressbar=False, **options)
    densities = lj.compute_log_likelihood(prior, progressbar=False, **options).log_likelihood
    s = prior["prior"]["scale"].values[..., None]
    laws = {
        "gamma": stats.gamma(size, scale=s),
        "poisson": stats.poisson(size * s),
        "binomial": stats.binom(400, s / (s + size)),
        "beta": stats.beta(1 + size, 3 * s),
    }
    chances, errors = [], []
    for name, law in laws.items():
        is_count = hasattr(law, "pmf")
        for draws in (
            prior["prior_predictive"][name].values,
            after.posterior_predictive[name].values,
        ):
            # A count's step in the distribution function is filled at random.
            step = law.pmf(draws) * rng.random(draws.shape) if is_count else 0
            chances.append(stats.kstest((law.cdf(draws) - step).ravel(), "uniform").pvalue)
        exact = (law.logpmf if is_count else law.logpdf)(prior["observed_data"][name].values)
        errors.append(np.abs(densities[name].values - exact).max())
    repeats = after.posterior_predictive.equals(again.posterior_predictive)
    least, error = float(np.min(chances)), float(np.max(errors))
    # Terms of about 2,000 cancel in these densities, which leaves float32 three decimals.
    passes = least > 1e-4 and error < (1e-8 if precision == "float64" else 1e-2) and repeats
    verdict = f"least p {least:.2g}, log likelihood within {error:.0e}"
    return {"verdict": verdict + ", seed does not repeat" * (not repeats), "passes": passes}


def operations(device: str) -> Result:
    """Hold to SciPy and NumPy the operations that a GPU does in a way of its own."""
    rng, size = np.random.default_rng(0), 60
    a, b, c = rng.normal(size=(3, size, size))
    places, values = rng.integers(size, size=ROWS), rng.normal(size=ROWS)
    last = np.zeros(size)
    last[places] = values
    with pm.Model() as model:
        shift, terms = pm.Flat("shift"), pm.Flat("terms", shape=ROWS)
        solution = pt.linalg.solve_sylvester(a - shift * np.eye(size), b - shift * np.eye(size), c)
        pm.Deterministic("solution", solution)
        pm.Deterministic("sums", pt.zeros(size)[places].inc(terms))
        pm.Deterministic("last", pt.zeros(size)[places].set(terms))
    constrain, errors = lj.compile(model, **on(device, "float64")).constrain, []
    # The sign iteration serves for the first shift, and the second needs the Schur form.
    for amount in (20.0, 0.0):
        found = constrain({"shift": amount, "terms": values})
        shifted = (matrix - amount * np.eye(size) for matrix in (a, b))
        solved = scipy.linalg.solve_sylvester(*shifted, c)
        exact = {"solution": solved, "sums": np.bincount(places, values), "last": last}
        errors += [abs(np.asarray(found[n]) - x).max() / abs(x).max() for n, x in exact.items()]
    error = float(np.max(errors))
    return {"verdict": f"within {error:.0e}", "passes": error < 1e-9}


def speed(device: str, name: str, sampler: str, chains: int | None) -> Result:
    """Time one cold call, by the measure of docs/benchmarks.md."""
    model = models.ALL[name]()
    if sampler == "leapjet":
        call = worker.leapjet(model, chains=chains, **on(device, "float64"))
    else:
        call = worker.SAMPLERS[sampler](model, "gpu", chains)
    started = time.perf_counter()
    fit = call(1)
    return {"seconds": time.perf_counter() - started, **quality.score(fit, model)}


JOBS = (machine, reference, accuracy, digest, predictive, operations, speed)

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    path, job, *arguments = json.loads(sys.argv[1])
    Path(path).write_text(json.dumps({f.__name__: f for f in JOBS}[job](*arguments)))

"""Small models and checks that many tests of `sample` share."""

from contextlib import contextmanager
from functools import cache

import arviz as az
import jax
import numpy as np
import pymc as pm

import leapjet as lj
from leapjet.model import identity

QUIET = {"progressbar": False, "compute_convergence_checks": False}
LEAST_ESS = 50


def fit(model, draws=200, **arguments):
    return lj.sample(draws, model=model, **({"random_seed": 1} | QUIET | arguments))


def grouped(prior_scale=2.0, shift=0.0):
    """Group means with a known posterior, a transformed scale beside them, and a Deterministic."""
    rng = np.random.default_rng(0)
    with pm.Model(coords={"site": ["north", "south", "east"]}) as model:
        site = pm.Data("site_of_row", np.arange(12) % 3)
        mean = pm.Normal("mean", 0, prior_scale, dims="site")
        width = pm.Gamma("width", 5, 2)
        pm.Deterministic("scaled", mean * width, dims="site")
        pm.Normal("y", mean[site], 1, observed=pm.Data("seen", rng.normal(1 + shift, 1, 12)))
    return model


shared_grouped = cache(grouped)
"""For tests that leave the model as it is, so that it compiles once."""


def fingerprint(model):
    """Its graphs, data, coords and starts."""
    digests = identity.structure_digest, identity.data_digests, identity.coords_digests
    return [digest(model) for digest in digests], dict(model.rvs_to_initial_values)


def exact_means(model):
    """The posterior mean and standard deviation of `mean` in `grouped()`."""
    site, seen = model["site_of_row"].get_value(), model["seen"].get_value()
    precision = 1 / 4 + np.bincount(site, minlength=3)
    return np.bincount(site, seen, 3) / precision, precision**-0.5


def assert_mean(draws, expected):
    """Within 4.5 Monte Carlo standard errors, for draws of (chain, draw, ...).

    Poor mixing would widen that tolerance, so it fails too.
    """
    draws = np.asarray(draws, float)
    columns = np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)
    errors = np.ravel([az.mcse(column, method="mean") for column in columns])
    effective = (columns.std(axis=(1, 2)) / errors) ** 2
    assert effective.min() > LEAST_ESS, effective
    z = (draws.mean(axis=(0, 1)) - expected).ravel() / errors
    assert np.abs(z).max() < 4.5, z


def assert_normal(draws, mean, sd):
    assert_mean(draws, mean)
    assert_mean((np.asarray(draws) - mean) ** 2, sd**2)


@contextmanager
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    events = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)

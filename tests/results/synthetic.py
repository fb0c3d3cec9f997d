"""Results made of given draws, so that the tests of the warnings do not depend on the sampler."""

import logging
from logging.handlers import BufferingHandler

import numpy as np
import pymc as pm
import xarray as xr
from scipy.signal import lfilter

from leapjet.model.graphs import ModelGraphs
from leapjet.results import convergence

SHAPE = (4, 1000)


def correlated(rng, shape, memory):
    """Standard normal draws with this correlation between neighbours."""
    noise = rng.normal(size=shape)
    noise[:, 0] /= np.sqrt(1 - memory**2)
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise, axis=1)


def result(draws, model=None, positive=(), coords=None, **statistics):
    """A result and its graphs. Without a model, each variable has a prior of its own."""
    if model is None:
        with pm.Model() as model:
            for name, values in draws.items():
                (pm.HalfNormal if name in positive else pm.Normal)(name, shape=values.shape[2:])
    dims, calm = ("chain", "draw"), np.zeros(next(iter(draws.values())).shape[:2], bool)
    statistics = {"diverging": calm, "reached_max_treedepth": calm} | statistics
    posterior = {
        name: ((*dims, *(f"{name}_{axis}" for axis in range(values.ndim - 2))), values)
        for name, values in draws.items()
    }
    groups = {
        "posterior": xr.Dataset(posterior, coords),
        "sample_stats": xr.Dataset({name: (dims, values) for name, values in statistics.items()}),
    }
    return xr.DataTree.from_dict(groups), ModelGraphs(model)


def troubles(draws, **arguments):
    return convergence.troubles(*result(draws, **arguments))


def said(draws, reparameterize=True, **arguments):
    """The warnings that reach PyMC's logger, one to a line."""
    logger, handler = logging.getLogger("pymc"), BufferingHandler(100)
    logger.addHandler(handler)
    try:
        convergence.warn(*result(draws, **arguments), reparameterize=reparameterize)
    finally:
        logger.removeHandler(handler)
    text = "\n".join(r.getMessage() for r in handler.buffer if r.levelno >= logging.WARNING)
    assert "checks failed" not in text
    return text

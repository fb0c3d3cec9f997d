"""A series written as a scan has its density whatever lengths its observations declare."""

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import stats

import leapjet as lj

Y = np.array([[0.3], [0.9], [0.1], [-0.4], [0.2], [0.6]])


def autoregression(start, rho, size):
    def step(last, rho):
        value = pm.Normal.dist(rho * last, 0.5)
        return value, pm.pytensorf.collect_default_updates([value])

    return pytensor.scan(step, outputs_info=[start], non_sequences=[rho], n_steps=len(Y))[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_panel_may_have_a_single_column():
    with pm.Model(coords={"day": range(len(Y)), "unit": ["only"]}) as model:
        start, rho = pm.Normal("start", dims="unit"), pm.Flat("rho")
        pm.CustomDist("y", start, rho, dist=autoregression, observed=Y, dims=("day", "unit"))
    before = np.r_[0.2, Y[:-1, 0]]
    rows = stats.norm.logpdf(Y[:, 0], 0.7 * before, 0.5)

    logp, gradient = lj.compile(model).logp_and_grad({"start": np.array([0.2]), "rho": 0.7})
    np.testing.assert_allclose(logp, stats.norm.logpdf(0.2) + rows.sum())
    np.testing.assert_allclose(gradient["rho"], before @ (Y[:, 0] - 0.7 * before) / 0.25)

    draws = {"start": (("chain", "draw", "unit"), [[[0.2]]]), "rho": (("chain", "draw"), [[0.7]])}
    fit = xr.DataTree.from_dict({"posterior": xr.Dataset(draws)})
    lj.compute_log_likelihood(fit, model=model, progressbar=False)
    np.testing.assert_allclose(fit.log_likelihood["y"].values.ravel(), rows)

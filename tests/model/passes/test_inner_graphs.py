"""A link keeps its digits wherever it stands: across a scan's border, in a solver, in a product."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.optimize import root_scalar
from scipy import special, stats

import leapjet as lj

LINKS = [(pm.math.invprobit, stats.norm.logcdf), (pm.math.invlogit, special.log_expit)]


@pytest.mark.parametrize(("link", "log_link"), LINKS)
def test_a_probability_that_a_scan_returns_keeps_its_tail(link, log_link):
    x, y = np.array([1.0, 30, 20, -99]), np.array([1, 0, 0, 1])

    def step(x, level, slope):
        return level + slope * x, link(level + slope * x)

    with pm.Model() as model:
        starts, slope = [pt.zeros(()), None], pm.Flat("slope")
        _, p = pytensor.scan(step, pt.as_tensor(x), starts, slope, return_updates=False)
        pm.Bernoulli("y", p, observed=y)

    def right(slope):
        return log_link((2 * y - 1) * slope * x.cumsum()).sum()

    logp, slopes = lj.compile(model).logp_and_grad({"slope": 1.0})
    expected = [right(1), (right(1 + 1e-6) - right(1 - 1e-6)) / 2e-6]
    np.testing.assert_allclose([logp, slopes["slope"]], expected, rtol=1e-7)


@pytest.mark.parametrize(("link", "log_link"), LINKS)
def test_the_complement_of_a_weighted_link_keeps_its_tail(link, log_link):
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Flat("weight") * link(pm.Flat("z")), observed=0)
    logp = lj.compile(model).logp({"weight": 1.0, "z": 45.0})
    np.testing.assert_allclose(logp, log_link(-45.0), rtol=1e-10)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_constant_factor_may_stand_anywhere_in_a_complement(sign):
    with pm.Model() as model:
        both = pt.mul(sign * 0.25, pt.erfc(pm.Flat("a")), pt.erfc(pm.Flat("b")))
        pm.Potential("y", pt.log1p(-both if sign > 0 else both))
    logp = lj.compile(model).logp({"a": -9.0, "b": -9.0})
    np.testing.assert_allclose(logp, np.log(special.erfc(9)), rtol=1e-10)


def test_a_solver_finds_a_root_far_in_a_tail():
    with pm.Model() as model:
        z = pt.dscalar("z")
        root, _ = root_scalar(pt.log(pm.math.invprobit(z)) - pm.Flat("level"), z, method="newton")
        pm.Potential("root", graph_replace(root, {z: pt.constant(-40.0, dtype="float64")}))
    logp = lj.compile(model).logp({"level": stats.norm.logcdf(-45)})
    np.testing.assert_allclose(logp, -45, rtol=1e-9)


def test_a_fractional_bound_is_known_as_two_equal_constants():
    """PyTensor shares equal nodes between inner graphs, which can split a constant in this way."""
    rate = pt.dvector()
    term = pm.logp(pm.Truncated.dist(pm.Poisson.dist(rate), lower=2.25), [3, 4])
    inputs = {v: v.owner.inputs for v in ancestors([term]) if v.owner and v.owner.op == pt.sub}
    (cut,) = (v for v, (first, _) in inputs.items() if getattr(first, "data", None) == 2.25)
    with pm.Model() as model:
        others = {cut: pt.as_tensor(2.25) - 1, rate: pm.Flat("rate", shape=2)}
        pm.Potential("y", graph_replace(term, others))
    right = (stats.poisson.logpmf([3, 4], 2) - stats.poisson.logsf(2, 2)).sum()
    np.testing.assert_allclose(lj.compile(model).logp({"rate": [2.0, 2.0]}), right, rtol=1e-10)

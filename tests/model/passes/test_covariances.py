"""A multivariate normal's gradient in its covariance, taken without that of the factor."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.math import Dot

from leapjet.model import guard
from leapjet.model.data import ModelData
from leapjet.model.density import density_graph, optimised_logp, plain_logp
from leapjet.model.graphs import ModelGraphs
from leapjet.model.passes.covariances import LEAST_ROWS, with_direct_gradients
from tests.oracle import assert_matches

pytestmark = pytest.mark.filterwarnings("error:An optimisation")
X = np.linspace(0, 10, LEAST_ROWS)[:, None]
Y = np.random.default_rng(0).normal(np.sin(X[:, 0]), 0.3, (3, LEAST_ROWS))


def kernel():
    return pm.HalfNormal("height") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 4, 2))


def covariance():
    return (kernel() + pm.gp.cov.WhiteNoise(pm.HalfNormal("noise")))(X)


def marginal():
    pm.gp.Marginal(cov_func=kernel()).marginal_likelihood("y", X, Y[0], pm.HalfNormal("noise"))


def on_data():
    process = pm.gp.Marginal(cov_func=kernel())
    process.marginal_likelihood("y", pm.Data("x", X), pm.Data("seen", Y[0]), pm.HalfNormal("noise"))


def unknown_mean():
    pm.MvNormal("y", pm.Normal("slope") * X[:, 0], covariance(), observed=Y[0])


def heavy_tails():
    pm.MvStudentT("y", nu=pm.Gamma("nu", 4, 1), mu=X[:, 0], scale=covariance(), observed=Y)


def unread_triangle():
    above = pm.Normal("above") * np.triu(np.ones((LEAST_ROWS, LEAST_ROWS)), 1)
    pm.MvNormal("y", 0 * X[:, 0], covariance() + above, observed=Y[0])


def latent():
    pm.Normal("y", pt.linalg.cholesky(covariance()) @ pm.Normal("z", shape=LEAST_ROWS), observed=Y)


def without_noise():
    pm.gp.Marginal(cov_func=kernel()).marginal_likelihood("y", X, Y[0], 0.0)


def fixed_covariance():
    pm.MvNormal("y", pm.Normal("slope") * X[:, 0], pm.Data("cov", np.eye(LEAST_ROWS)), observed=Y)


def built(fill):
    with pm.Model() as model:
        fill()
    return model


def is_rewritten(model):
    graphs = ModelGraphs(model)
    plain = plain_logp(graphs)
    shapes = lambda variables: [(LEAST_ROWS, LEAST_ROWS)]  # noqa: E731
    return with_direct_gradients(plain, graphs.value_vars, shapes) is not plain


RARER = on_data, heavy_tails, unread_triangle


@pytest.mark.parametrize(
    "fill", [unknown_mean, *(pytest.param(f, marks=pytest.mark.exhaustive) for f in RARER)]
)
def test_the_density_and_gradient_are_pymcs(fill):
    model = built(fill)
    assert is_rewritten(model)
    assert_matches(model)


@pytest.mark.parametrize("fill", [latent, without_noise, fixed_covariance])
def test_a_factor_with_another_use_or_no_unknown_noise_is_left(fill):
    assert not is_rewritten(built(fill))


def test_a_gaussian_process_takes_one_factor_and_no_product_of_two_square_matrices():
    graphs = ModelGraphs(built(marginal))
    nodes = density_graph(graphs, optimised_logp(graphs, plain_logp(graphs), None).logp).apply_nodes
    square = (LEAST_ROWS, LEAST_ROWS)
    assert sum(isinstance(node.op, Cholesky) for node in nodes) == 1
    assert not any(
        isinstance(n.op, Dot) and n.inputs[0].type.shape == square == n.inputs[1].type.shape
        for n in nodes
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("scale", [1, 0.01, 0.001])
def test_the_guard_finds_no_fault_in_a_smooth_process_with_little_noise(scale):
    x = np.linspace(0, 10, 400)
    with pm.Model() as model:
        smooth = pm.HalfNormal("height", 10) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("length", 4, 2))
        y = np.random.default_rng(0).normal(np.sin(x), scale)
        pm.gp.Marginal(cov_func=smooth).marginal_likelihood(
            "y", x[:, None], y, pm.HalfNormal("noise", scale)
        )
    graphs, data = ModelGraphs(model), ModelData()
    plain = plain_logp(graphs)
    # At the least noise the plain gradient is itself too coarse to judge by.
    expected = True if scale > 0.001 else None
    assert guard.agrees(graphs, data, plain, optimised_logp(graphs, plain, data).logp) is expected

"""The density that the sampler uses, whatever passes it has been through, is PyMC's."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import leapjet as lj
from leapjet.config import SampleConfig
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.target.build import build_target
from tests.oracle import assert_matches, points, reference, target_of

ROWS = 600
RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.normal(size=(ROWS, 3)), RNG.normal(size=ROWS), RNG.integers(-5, 4, ROWS)

# Each gives a mean and a scale from a (10, 3) unknown and a positive one, and whether the rows
# have sufficient statistics.
FORMS = {
    "constant": (True, lambda b, s, x, g: (b[0, 0], s)),
    "product": (True, lambda b, s, x, g: (b[1, 0] + x @ b[0], 2 * s)),
    "row_sums": (True, lambda b, s, x, g: ((x * b[g]).sum(1) - x[:, 0] / s, s)),
    "groups": (True, lambda b, s, x, g: (b[g, 0] + b[:, 1][g] * x[:, 0] * s, s)),
    "known_scales": (None, lambda b, s, x, g: (x @ b[0], 1 + x[:, 0] ** 2)),
    "collinear": (True, lambda b, s, x, g: (b[0, 0] * x[:, 0] + b[0, 1] * x[:, 0] + 1e4, s)),
    "two_indices": (False, lambda b, s, x, g: (b[g, 0] + b[g[::-1], 1], s)),
    "scale_by_group": (False, lambda b, s, x, g: (b[0, 0], s + b[g, 1] ** 2)),
    "curved": (False, lambda b, s, x, g: (pm.math.tanh(x @ b[0]), s)),
}


def assert_same_density(model, precision, rtol):
    """Gives whether the program still takes the rows."""
    target, expected = target_of(model, precision=precision), reference(model)
    for point in points(model):
        logp, slope = target.logdensity_and_grad(*target.coordinates.from_model(point))
        value, slopes = expected(point)
        slopes = np.concatenate([part.ravel() for part in slopes.values()])
        np.testing.assert_allclose(logp, value, rtol)
        np.testing.assert_allclose(slope, slopes, rtol, rtol * np.abs(slopes).max())
    return any(max(argument.shape, default=0) >= ROWS for argument in target.bound.arguments)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.quick_every(3)
def test_sufficient_statistics_change_nothing(name):
    summarised, form = FORMS[name]
    with pm.Model() as model:
        unknowns = pm.Normal("b", shape=(10, 3)), pm.HalfNormal("s")
        mean, scale = form(*unknowns, pm.Data("x", X), pm.Data("g", GROUP))
        pm.Normal("y", mean, scale, observed=pm.Data("seen", Y))
    assert summarised in (None, not assert_same_density(model, "float64", 1e-9))
    pm.set_data({"seen": 3 * Y[::-1], "g": GROUP % 3}, model)
    assert_same_density(model, "float64", 1e-9)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_a_density_taken_apart_for_an_exact_sum_is_the_same(precision):
    with pm.Model() as model:
        b, s = pm.Normal("b", shape=(10, 3)), pm.Gamma("s", 3, [1, 2, 3])
        pm.StudentT("t", nu=4, mu=b[GROUP], sigma=s, observed=X)
        pm.Gamma("g", s[0], 2, observed=np.tile(Y**2, (8, 1)))
        pm.Potential("p", -3 * (b - s).sum(0) - 0.1 * pm.math.concatenate([s, b[0]]).sum())
    assert assert_same_density(model, precision, 1e-5)


@pytest.mark.parametrize("shape", [(3000, 25), (25, 3000)])
@pytest.mark.parametrize("hold", [lambda x: pm.Data("x", x), np.asarray, np.asfortranarray])
def test_a_large_design_is_held_once(hold, shape):
    rng = np.random.default_rng(1)
    with pm.Model() as model:
        logit = pm.math.dot(hold(rng.normal(size=shape)), pm.Normal("b", 0, 0.1, shape=shape[1]))
        pm.Bernoulli("y", logit_p=logit, observed=rng.integers(2, size=shape[0]))
    assert_matches(model)
    sizes = [array.size for array in target_of(model).arguments.density.arrays]
    assert 75_000 <= max(sizes) <= sum(size for size in sizes if size > 10_000) < 80_000


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("container", [lambda name, values: values, pm.Data], ids=["array", "data"])
def test_a_probit_keeps_its_gradient_where_a_probability_rounds_to_0_or_1(container, precision):
    x, seen = np.array([-45, -9, -1, 0.5, 2, 9, 45]), np.array([0, 0, 1, 0, 1, 1, 1])
    with pm.Model() as model:
        chance = pm.math.invprobit(pm.Flat("slope") * x)
        pm.Bernoulli("y", chance, observed=container("seen", seen))
    logp, gradient = lj.compile(model, precision=precision).logp_and_grad({"slope": 1.0})
    z, rounding = (2 * seen - 1) * x, 100 * float(np.finfo(precision).eps)
    assert float(logp) == pytest.approx(stats.norm.logcdf(z).sum(), rel=rounding)
    expected = z @ np.exp(stats.norm.logpdf(z) - stats.norm.logcdf(z))
    assert float(gradient["slope"]) == pytest.approx(expected, rel=rounding)


@pytest.mark.parametrize("jacobian", [True, False])
def test_prior_and_likelihood_come_apart_with_or_without_the_jacobian(jacobian):
    with pm.Model() as model:
        scale = pm.Gamma("scale", 3, 2)
        pm.Normal("y", 0, scale, observed=Y)
        pm.Potential("pull", -scale)
    graphs, config = ModelGraphs(model), SampleConfig.from_arguments()
    prior = stats.gamma.logpdf(0.7, 3, scale=0.5) + jacobian * np.log(0.7)
    likelihood = stats.norm.logpdf(Y, 0, 0.7).sum() - 0.7
    for part, exact in {"prior": prior, "likelihood": likelihood}.items():
        target = build_target(graphs, ModelData(), config, part=part, jacobian=jacobian)
        assert target.logdensity_and_grad(np.log([0.7]))[0] == pytest.approx(exact, rel=1e-9)

"""A number is the same whichever call computes it, wherever it stands, and whatever came before."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytensor.compile.builders import OpFromGraph

import leapjet as lj
from tests.laws.grammar import specs
from tests.laws.law import law, trace_of
from tests.oracle import target_of

pytestmark = pytest.mark.filterwarnings("error:An optimisation")


def log_prior(spec, point):
    with pm.Model() as model:
        spec.priors(spec.arrays()[0])
    return float(lj.compile(model).logp(point))


def flat(logp, gradients):
    return np.concatenate([[logp], *(np.ravel(gradients[name]) for name in sorted(gradients))])


@law(4, 250, spec=specs())
def test_every_call_agrees(spec):
    model, (values, point) = spec.model(), spec.values()
    options = {"model": model, "progressbar": False}
    rows = lj.compute_log_likelihood(trace_of(**values), **options).log_likelihood["y"].values
    kept = lj.compute_deterministics(trace_of(**values), **options)["terms"].values
    whole = flat(*lj.compile(model).logp_and_grad(point))
    assert np.isfinite(whole).all()
    assert_allclose(kept, rows, rtol=1e-8, atol=1e-8)
    assert_allclose(whole[0], log_prior(spec, point) + rows.sum(), rtol=1e-8)


def in_a_scan(spec, eta, shape, y):
    def step(eta, y, total, shape):
        return total + spec.logp(eta, shape, y)

    rows = [eta, pt.as_tensor(y)]
    totals = pytensor.scan(step, rows, [pt.zeros(())], [shape], return_updates=False)
    pm.Potential("y", totals[-1])


def in_an_op(spec, eta, shape, y):
    inputs = [eta.type(), shape.type()]
    pm.Potential("y", OpFromGraph(inputs, [pm.logp(spec.dist(*inputs), y)])(eta, shape))


def as_a_density(spec, eta, shape, y):
    def logp(value, eta, shape):
        return pm.logp(spec.dist(eta, shape), value)

    pm.CustomDist("y", eta, shape, logp=logp, dtype=str(y.dtype), observed=y)


def as_a_generator(spec, eta, shape, y):
    pm.CustomDist("y", eta, shape, dist=lambda eta, shape, _: spec.dist(eta, shape), observed=y)


@law(
    4, 250, spec=specs(), nest=st.sampled_from([in_a_scan, in_an_op, as_a_density, as_a_generator])
)
def test_a_term_is_the_same_in_an_inner_graph(spec, nest):
    (x, y), (_, point) = spec.arrays(), spec.values()
    with pm.Model() as nested:
        nest(spec, *spec.priors(x), y)
    expected = flat(*lj.compile(spec.model()).logp_and_grad(point))
    assert np.isfinite(expected).all()
    assert_allclose(flat(*lj.compile(nested).logp_and_grad(point)), expected, 1e-8, 1e-8)


@law(2, 200, spec=specs(reaches=[1.0]), call=st.sampled_from(["logp", "likelihood", "terms"]))
def test_a_call_after_a_change_equals_one_on_a_new_model(spec, call):
    values, point = spec.values()

    def result(model):
        options = {"model": model, "progressbar": False}
        if call == "logp":
            return lj.compile(model).logp(point)
        if call == "terms":
            return lj.compute_deterministics(trace_of(**values), **options)["terms"]
        return lj.compute_log_likelihood(trace_of(**values), **options).log_likelihood["y"]

    x, y = spec.arrays()
    model = spec.model(x, y)
    before = result(model)
    x *= -2
    if spec.in_data:
        model.set_data("x", x)
    assert_allclose(result(model), result(spec.model(x.copy(), y)), rtol=1e-12)
    assert not np.array_equal(result(model), before)


@law(3, 100, spec=specs(), rows=st.lists(st.integers(3, 40), min_size=2, max_size=2))
def test_padded_rows_and_numbers_as_data_change_nothing_whatever_came_before(spec, rows):
    for count in rows:
        model = spec.model(*spec.arrays(count))
        reused, plain = target_of(model), target_of(model, optimize=False)
        position = plain.coordinates.from_model(spec.values()[1])
        found, expected = (np.append(*t.logdensity_and_grad(*position)) for t in (reused, plain))
        assert np.isfinite(expected).all()
        assert_allclose(found, expected, 1e-8, 1e-8)


@law(1, 50, spec=specs(reaches=[1.0], log_shapes=[1.0, 42.0]))
def test_the_defaults_sample_what_plain_nuts_does(spec):
    model = spec.model(*spec.arrays(rows=150))
    options = {"model": model, "random_seed": spec.seed, "quiet": True}
    options["var_names"] = names = [rv.name for rv in model.free_RVs]
    fit = lj.sample(idata_kwargs={"log_likelihood": True, "log_prior": True}, **options)
    plain = lj.sample(kernel="nuts", reparameterize=False, optimize=False, **options)

    parts = [*fit.log_prior.data_vars.values(), fit.log_likelihood["y"]]
    lp = sum(part.values.reshape(4, 1000, -1).sum(axis=-1) for part in parts)
    logged = [rv.name for rv in model.free_RVs if model.rvs_to_transforms[rv] is not None]
    lp += sum(np.log(fit.posterior[name].values) for name in logged)
    assert_allclose(fit.sample_stats["lp"], lp, rtol=1e-8)

    ours, theirs = (
        np.concatenate([each.posterior[name].values.reshape(4, 1000, -1) for name in names], -1)
        for each in (fit, plain)
    )
    weights = np.random.default_rng(spec.seed).normal(size=ours.shape[-1]) / theirs.std((0, 1))
    ours, theirs = ours @ weights, theirs @ weights
    for share in (0.01, 0.16, 0.84, 0.99):
        cut = np.quantile(np.concatenate([ours, theirs]), share)
        sides = [(each < cut).astype(float) for each in (ours, theirs)]
        variance = sum(share * (1 - share) / min(az.ess(s, method="mean"), 4000) for s in sides)
        assert abs(sides[0].mean() - sides[1].mean()) < 4.5 * np.sqrt(variance)

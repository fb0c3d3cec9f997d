"""Inputs that could give a plausible, wrong posterior give an error or the right number."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import Assert

import leapjet as lj
from tests.oracle import assert_matches, potential, reference

X = np.array([1.0, 0.0, 1.0, 1.0])
Y = np.array([0.3, -0.2, 1.1, 0.8])


def density(model, **data):
    compiled = lj.compile(model)
    point = {name: value + 0.3 for name, value in compiled.initial_point(0).items()}
    return compiled.logp_and_grad(point, data)


def fit(model):
    return lj.sample(10, tune=10, chains=1, model=model, progressbar=False, random_seed=0)


both_ways = pytest.mark.parametrize("run", [density, fit])


def regression(mean=lambda slope, x: slope * x, x=X, y=Y):
    with pm.Model() as model:
        slope, readings = pm.Normal("slope"), pm.Data("readings", y)
        pm.Normal("y", mean(slope, pm.Data("dose", x)), pm.HalfNormal("noise"), observed=readings)
    return model


def in_a_scan(rate):
    term = lambda k, rate: pm.logp(pm.Gamma.dist(rate * (1 + k), 1), 0.5)  # noqa: E731
    return pytensor.scan(term, pt.arange(3), None, rate, return_updates=False)


@pytest.mark.parametrize(
    "term",
    [
        lambda rate: pm.logp(pm.Poisson.dist(rate), 0),
        lambda shape: pm.logp(pm.Gamma.dist(shape, 1), 0.5),
        lambda p: pm.logp(pm.Binomial.dist(3, p), 0),
        in_a_scan,
    ],
)
def test_a_parameter_outside_its_domain_has_no_density(term):
    compiled = lj.compile(potential(term, x=0.4))
    assert np.isfinite(compiled.logp({"x": 0.4}))
    assert compiled.logp({"x": -0.4}) == compiled.logp_and_grad({"x": -0.4})[0] == -np.inf


def test_a_model_can_switch_its_checks_off():
    model = potential(lambda rate: pm.logp(pm.Poisson.dist(rate), 0), x=0.4)
    model.check_bounds = False
    np.testing.assert_allclose(lj.compile(model).logp({"x": -0.4}), 0.4)


LOOKUPS = {
    "read": lambda effect, county: effect[county],
    "transformed": lambda effect, county: pt.exp(2 * effect + 1)[county.astype("int64")],
    "column": lambda effect, county: (X[:, None] * effect)[np.arange(4), county],
    "write": lambda effect, county: pt.zeros_like(effect)[county].inc(effect[0]) @ effect,
    "scan": lambda effect, county: pytensor.scan(
        lambda i, table: table[i], county, non_sequences=effect, return_updates=False
    ),
}


@both_ways
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_an_index_out_of_range_is_named_also_after_set_data(lookup, run):
    with pm.Model() as model:
        county = pm.Data("county", [0, 2, 1, -3])
        pm.Normal("y", LOOKUPS[lookup](pm.Normal("effect", shape=3), county), observed=Y)
        assert np.isfinite(density(model)[0])
        pm.set_data({"county": [0, 7, 1, 2]})
    with pytest.raises(IndexError, match=r"'county' holds index 7, but .* has 3 entries") as error:
        run(model)
    assert isinstance(error.value, lj.LeapjetError)


def test_an_index_out_of_range_in_a_deterministic_is_named():
    with pm.Model() as model:
        pm.Deterministic("picked", pm.Normal("effect", shape=3)[pm.Data("county", [0, -4])])
    with pytest.raises(lj.LeapjetError, match="'county' holds index -4"):
        fit(model)


@both_ways
def test_a_failing_assertion_on_data_gives_its_own_message(run):
    model = regression(lambda slope, x: slope * Assert("no negative doses")(x, (x >= 0).all()))
    assert np.isfinite(density(model)[0])
    pm.set_data({"dose": -X}, model=model)
    with pytest.raises(lj.LeapjetError, match="no negative doses"):
        run(model)


@both_ways
@pytest.mark.parametrize("name", ["dose", "readings"])
def test_data_of_length_one_does_not_broadcast(name, run):
    model = regression()
    pm.set_data({name: [0.5]}, model=model)
    with pytest.raises(lj.LeapjetError, match=name):
        run(model)


MEANS = {
    "linear": lambda slope, x: slope * x,
    "saturating": lambda slope, x: pt.tanh((1 + slope) * x),
    "offset": lambda slope, x: slope + x,
}


@both_ways
@pytest.mark.parametrize("gap", [np.nan, np.inf])
@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.quick_every(3)
def test_a_gap_in_a_predictor_is_named(mean, gap, run):
    model = regression(MEANS[mean])
    model["dose"].set_value(np.array([1, 0, gap, 1]))
    with pytest.raises(lj.LeapjetError, match=rf"'dose' holds {gap} at entry \[2\]"):
        run(model)


@both_ways
def test_a_gap_that_a_comparison_would_hide_is_named(run):
    model = regression(lambda slope, x: pt.switch(x > 0.5, slope, 0))
    model["dose"].set_value(np.array([1, 0, np.nan, 1]))
    with pytest.raises(lj.LeapjetError, match="'dose' holds nan"):
        run(model)


@pytest.mark.parametrize(
    "cleaned", [lambda x: pt.switch(pt.isnan(x), 2.0, x), lambda x: x[np.array([0, 1, 3, 3])]]
)
def test_a_gap_that_the_model_steps_around_is_no_fault(cleaned):
    with pm.Model() as model:
        dose = pytensor.shared(np.array([1, 0.5, np.nan, 1]), name="dose")
        pm.Poisson("y", pm.Normal("rate", 2) * cleaned(dose), observed=[1, 0, 2, 1])
    assert_matches(model)
    assert lj.compile(model).logp({"rate": -1.0}) == -np.inf


def test_an_infinite_bound_is_no_fault():
    with pm.Model() as model:
        limit = pm.Data("limit", [np.inf, 9, 9, np.inf])
        pm.Censored("y", pm.Normal.dist(0, pm.Normal("noise", 1)), None, limit, observed=Y)
    assert lj.compile(model).logp({"noise": -1.0}) == -np.inf


EDGES = {
    "zero_exposure": lambda x: pm.logp(pm.Poisson.dist(pt.exp(x) * X), [2, 0, 1, 0]),
    "zero_log_exposure": lambda x: pm.logp(pm.Poisson.dist(pt.exp(x + pt.log(X))), [2, 0, 1, 0]),
    "impossible_category": lambda x: pm.logp(
        pm.Multinomial.dist(4, pt.stack([pt.sigmoid(x), 0, 1 - pt.sigmoid(x)])), [1, 0, 3]
    ),
    "guarded_log": lambda x: pt.switch(x * X > 0, pt.log(x * X), 0),
    "guarded_root": lambda x: pt.switch(x + Y > 1, pt.sqrt(x + Y - 1), 0),
    "far_bounds": lambda x: pm.logp(pm.TruncatedNormal.dist(x, 1, lower=-60, upper=70), Y),
    "far_tail": lambda x: pm.logp(pm.TruncatedNormal.dist(x, 1, lower=45), 46 + Y),
}


@pytest.mark.parametrize("name", EDGES)
def test_a_gradient_at_an_edge_is_pymcs(name):
    model = potential(EDGES[name], x=0.6)
    assert np.isfinite(reference(model)({"x": np.array(0.6)})[1]["x"])
    assert_matches(model)


@pytest.mark.parametrize(
    "build",
    [
        lambda matrix: pm.MvNormal.dist(np.zeros(2), cov=matrix),
        lambda matrix: pm.MvNormal.dist(np.zeros(2), tau=matrix),
        lambda matrix: pm.MvStudentT.dist(4, mu=np.zeros(2), scale=pt.stack([matrix, pt.eye(2)])),
    ],
)
def test_a_covariance_that_is_not_positive_definite_is_rejected(build):
    term = lambda r: pm.logp(build(pt.stacklists([[1, r], [r, 1]])), Y[:2])  # noqa: E731
    compiled = lj.compile(potential(term, r=0.5))
    assert np.isfinite(compiled.logp({"r": 0.5}))
    for r in (1.0, 1.0001, -3.0):
        assert not np.isfinite(compiled.logp_and_grad({"r": r})[0])


@pytest.mark.parametrize(
    "form",
    [
        pd.Series,
        pl.Series,
        list,
        np.ma.asarray,
        lambda x: pd.Series(x, dtype="Int64"),
        *(lambda x, dtype=dtype: x.astype(dtype) for dtype in (int, np.uint8, bool, np.float32)),
    ],
)
def test_data_in_any_form_gives_the_same_result(form, clean=regression()):  # noqa: B008
    expected, slopes = density(clean)
    for logp, gradients in (density(regression(x=form(X))), density(clean, dose=form(X))):
        np.testing.assert_allclose([logp, *gradients.values()], [expected, *slopes.values()], 1e-13)


@pytest.mark.parametrize(
    "gappy",
    [
        np.ma.masked_equal(X, 0),
        pd.Series([1, None, 1, 1], dtype="Int64"),
        pl.Series([1, None, 1, 1]),
    ],
)
def test_missing_entries_of_new_data_are_named(gappy):
    with pytest.raises(lj.LeapjetError, match="'dose'"):
        density(regression(), dose=gappy)


@both_ways
@pytest.mark.parametrize("dtype", [float, int])
def test_what_lies_under_a_mask_is_not_taken_for_data(run, dtype):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * pm.Data("dose", np.arange(4, dtype=dtype)), observed=Y)
        model["dose"].container.storage[0] = np.ma.masked_greater(np.arange(4, dtype=dtype), 2)
    with pytest.raises(lj.LeapjetError, match="'dose'"):
        run(model)

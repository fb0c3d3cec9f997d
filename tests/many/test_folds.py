"""ArviZ's cross-validation through `sampling_wrapper`, beside exact predictive densities."""

import arviz as az
import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import leapjet as lj
from tests.fitting import assert_normal, compilations, fit

rng = np.random.default_rng(0)
ROWS = 24
GROUP, X = np.arange(ROWS) % 4, np.linspace(-1, 1, ROWS)
Y = X + rng.normal(size=4)[GROUP] + rng.normal(size=ROWS)
COVARIANCE = np.outer(X, X) + (GROUP[:, None] == GROUP) + np.eye(ROWS)
OPTIONS = {"random_seed": 1, "progressbar": False}
# Over 4 Monte Carlo errors of a log predictive density within 2.5 standard deviations.
TOLERANCE = 0.12


def exact(row, left_out):
    kept = np.setdiff1d(np.arange(ROWS), left_out)
    weights = np.linalg.solve(COVARIANCE[np.ix_(kept, kept)], COVARIANCE[kept, row])
    variance = COVARIANCE[row, row] - weights @ COVARIANCE[kept, row]
    return stats.norm.logpdf(Y[row], weights @ Y[kept], variance**0.5)


@pytest.fixture(scope="module")
def fitted():
    with pm.Model(coords={"time": pd.date_range("2020", periods=ROWS)}) as model:
        mean = pm.Normal("slope") * X + pm.Normal("effect", shape=4)[GROUP]
        pm.Normal("y", mean, 1, observed=Y, dims="time")
    result = fit(model, 1000)
    return result, lj.sampling_wrapper(result, model=model, **OPTIONS)


@pytest.mark.parametrize(
    "folds", [1 + np.minimum(np.arange(ROWS) % 5, 2), 1 + GROUP], ids=["unequal", "groups"]
)
def test_folds_have_their_exact_predictive_densities_from_one_program(fitted, folds):
    result, wrapper = fitted
    wrapper.log_likelihood__i(np.array([0]), wrapper.sample(wrapper.sel_observations([0])[0]))
    with compilations() as compiled:
        found = az.loo_kfold(result, wrapper, folds=folds, pointwise=True)
    assert not compiled
    expected = [exact(row, np.flatnonzero(folds == folds[row])) for row in range(ROWS)]
    np.testing.assert_allclose(found.elpd_i, expected, atol=TOLERANCE)


def test_single_rows_have_their_exact_predictive_densities(fitted):
    result, wrapper = fitted
    first = az.loo(result, pointwise=True)
    first.pareto_k[[2, 17]], first.elpd_i[[2, 17]] = 2.0, 0
    found = az.reloo(wrapper, first, pointwise=True).elpd_i[[2, 17]]
    np.testing.assert_allclose(found, [exact(2, [2]), exact(17, [17])], atol=TOLERANCE)


@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="ArviZ has it from 1.3 on")
def test_the_future_has_its_exact_predictive_densities(fitted):
    found = az.lfo_cv(*fitted, 20, 1, method="exact", pointwise=True).elpd_i
    expected = [exact(row, np.arange(row, ROWS)) for row in range(20, ROWS)]
    np.testing.assert_allclose(found, expected, atol=TOLERANCE)


def test_a_folds_draws_depend_on_its_rows_alone(fitted):
    _, wrapper = fitted
    first, _, again = (wrapper.sample(wrapper.sel_observations(i)[0]) for i in (3, 4, 3))
    assert first.posterior["slope"].equals(again.posterior["slope"])


def test_a_row_that_is_left_out_does_not_bound_the_posterior():
    with pm.Model(coords={"a": ["p", "q"], "b": [10, 20]}):
        top = pm.Pareto("top", 1, 1)
        pm.Uniform("y", 0, top, observed=[[0.5, 0.2], [3.0, 0.9]], dims=("a", "b"))
        wrapper = lj.sampling_wrapper(fit(None, initvals={"top": 30}), **OPTIONS)
    kept, left_out = wrapper.sel_observations({"a": "q", "b": 10})
    fold = wrapper.sample(kept)
    # The posterior is a Pareto(4, 1).
    assert abs(fold.posterior["top"].median() - 2**0.25) < 0.04
    density = wrapper.log_likelihood__i(left_out, fold)[..., 0]
    np.testing.assert_array_equal(np.isinf(density), fold.posterior["top"] < 3)


def test_a_fold_that_does_not_converge_is_named(fitted, capsys):
    result, first = fitted
    wrapper = lj.sampling_wrapper(result, model=first.model, max_treedepth=1, random_seed=1)
    for row in (7, 8):
        with pytest.warns(UserWarning, match=f"The fit without row {row} of 'y' has"):
            wrapper.sample(wrapper.sel_observations(row)[0])
    assert [line[:12] for line in capsys.readouterr().out.splitlines()] == ["Refits: 1 in"]


@pytest.mark.exhaustive
def test_a_bambi_model_needs_no_glue():
    table = pd.DataFrame({"y": Y, "x": X + 50, "g": GROUP.astype(str)})
    formula = bambi.Model("y ~ x + (1 | g)", table)
    with lj.as_default(fallback=False):
        result = formula.fit(quiet=True, **OPTIONS)
    with pytest.raises(lj.LeapjetError, match="Pass the Bambi model"):
        lj.sampling_wrapper(result, model=formula.backend.model)
    wrapper = lj.sampling_wrapper(result, model=formula, quiet=True, **OPTIONS)
    loo = az.loo(result, pointwise=True)
    limit = np.sort(loo.pareto_k)[-3]
    found = az.reloo(wrapper, k_threshold=limit, pointwise=True)
    assert (found.pareto_k == 0).sum() == 2
    np.testing.assert_allclose(found.elpd_i, loo.elpd_i, atol=2 * TOLERANCE)
    assert abs(az.loo_kfold(result, wrapper, k=3).elpd - loo.elpd) < loo.se


def test_what_cannot_be_cross_validated_is_refused_by_name():
    with pm.Model() as model:
        mean = pm.Normal("mean")
        pm.MvNormal("joint", mean + 0 * X, COVARIANCE, observed=Y)
        pm.Normal("rows", mean * pm.Data("x", X), observed=Y)
        result = fit(model, 20)
        for options, message in [
            ({}, "one of 'joint' and 'rows' as var_name|one of 'joint', 'rows' as var_name"),
            ({"var_name": "joint"}, "'joint' does not factor over rows"),
            ({"var_name": "rows", "var_names": []}, "lacks 'mean'"),
            ({"var_name": "rows", "store": "folds"}, "one fit"),
        ]:
            with pytest.raises(lj.LeapjetError, match=message):
                lj.sampling_wrapper(result, **options)
        wrapper = lj.sampling_wrapper(result, var_name="rows")
        pm.set_data({"x": 2 * X})
        with pytest.raises(lj.LeapjetError, match="'x' is not what the fit was made on"):
            az.loo_kfold(result, wrapper, var_name="rows")


def test_a_fold_has_sufficient_statistics_and_the_program_of_the_whole_fit(monkeypatch):
    monkeypatch.setenv("LEAPJET_CACHE", "off")
    y = np.r_[np.full(50, 9.0), np.random.default_rng(0).normal(size=150)]
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean"), 1, observed=y)
    wrapper = lj.sampling_wrapper(fit(model), model=model, draws=1000, **OPTIONS)
    with compilations() as compiled:
        fold = wrapper.sample(wrapper.sel_observations(np.arange(50))[0]).posterior
    assert not compiled
    assert fold.attrs["optimizations"] == ["sufficient_statistics"]
    assert_normal(fold["mean"], y[50:].sum() / 151, 151**-0.5)

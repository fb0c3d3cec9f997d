"""The four calls against PyMC's, on every test model."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from pytensor.graph.traversal import ancestors
from scipy import stats

import leapjet as lj
from tests.forward import REFERENCE, as_fit, assert_same_distribution, assert_same_layout
from tests.models import core, distributions, reports, workflows

pytestmark = pytest.mark.filterwarnings("ignore")

CASES = core.CASES | distributions.CASES | reports.CASES | workflows.CASES
DRAWS = 200
BY_DEFAULT = {
    "half_normal_alone",
    "latent_walk",
    "Mixture_list",
    "GaussianRandomWalk",
    "Censored",
    "CustomDist_logp",
    "CustomDist_dist",
    "missing_outcomes_with_dims",
    "named_dims_hierarchy",
    "mask_depends_on_parameter",
}
# With each, what the error must name. PyMC cannot draw from them either.
REFUSED = {"Flat": "y", "HalfFlat": "y", "ICAR": "y", "bym_zero_inflated": "spatial"}
# PyMC's draws do not follow its own density: see tests/lowering/random/test_vectors.py.
DRAWN_WRONGLY = {("CAR", "y")}
# PyMC cannot draw from it, but can from the same model in the default mode.
JAX_INSIDE = "latent_walk_jax_inner_mode"
# Its log likelihood is compared with SciPy's: PyMC's takes a tail of 1e-13 as 1 - CDF.
CANCELLING = "robust_tobit"
# Its log likelihood is compared with the closed form: PyMC's has the error of its own solver.
SOLVED = "ode_logistic_growth"


def assert_alike(case, ours, theirs):
    assert_same_layout(ours, theirs)
    for group in {"prior", "prior_predictive", "posterior_predictive"} & set(theirs.children):
        for name, expected in theirs[group].data_vars.items():
            if (case, name) not in DRAWN_WRONGLY:
                assert_same_distribution(ours[group][name].values, expected.values, name)


def assert_close(ours, theirs):
    assert_same_layout(ours, theirs)
    # The two order their arithmetic differently, and prior draws make for poor conditioning.
    xr.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=() if name in BY_DEFAULT else pytest.mark.exhaustive)
        for name in CASES
        if name not in {*REFUSED, JAX_INSIDE}
    ],
)
@pytest.mark.quick_every(3)
def test_the_forward_calls_agree_with_pymcs(case):
    model = CASES[case]()
    theirs = pm.sample_prior_predictive(DRAWS, model, random_seed=1, **REFERENCE)
    assert_alike(case, lj.sample_prior_predictive(DRAWS, model, random_seed=1), theirs)

    fit, shared = as_fit(theirs, slice(5)), {"model": model, "progressbar": False}
    # One that involves an observed variable, as imputation's does, is drawn afresh.
    fixed = [
        variable.name
        for variable in model.deterministics
        if set(model.observed_RVs).isdisjoint(ancestors([variable], model.free_RVs))
    ]
    if fixed:
        expected = pm.compute_deterministics(fit, var_names=fixed, **shared, **REFERENCE)
        assert_close(lj.compute_deterministics(fit, var_names=fixed, **shared), expected)
    if not model.observed_RVs:
        return
    # PyMC refuses the log likelihood of a model that has initial values.
    model.rvs_to_initial_values.update(dict.fromkeys(model.free_RVs))
    expected = pm.compute_log_likelihood(fit, extend_inferencedata=False, **shared, **REFERENCE)
    found = lj.compute_log_likelihood(fit, extend_inferencedata=False, **shared)
    (assert_same_layout if case in (CANCELLING, SOLVED) else assert_close)(found, expected)

    # At one point the prior's spread cannot hide a parameter that is read wrongly.
    fit = as_fit(theirs, [0] * DRAWS)
    expected = pm.sample_posterior_predictive(fit, random_seed=2, **shared, **REFERENCE)
    assert_alike(case, lj.sample_posterior_predictive(fit, random_seed=2, **shared), expected)


def test_the_log_likelihood_of_a_differential_equation_is_that_of_its_closed_form():
    model = CASES[SOLVED]()
    draws = {"rate": [2.1, 0.7], "capacity": [3.0, 1.5], "sigma": [0.1, 0.5]}
    posterior = xr.Dataset({name: (("chain", "draw"), [v]) for name, v in draws.items()})
    fit = xr.DataTree.from_dict({"posterior": posterior})
    found = lj.compute_log_likelihood(
        fit, model=model, extend_inferencedata=False, progressbar=False
    )
    rate, capacity, sigma = np.array(list(draws.values()))[..., None]
    curve = capacity / (1 + (capacity / 0.2 - 1) * np.exp(-rate * np.array(model.coords["hour"])))
    exact = stats.lognorm.logpdf(model.rvs_to_values[model["density"]].eval(), sigma, scale=curve)
    # The solver's tolerance of 1.5e-8, times a residual of up to 1 over a variance of 0.01.
    np.testing.assert_allclose(found["density"][0], exact, rtol=0, atol=1.5e-6)


def test_a_censored_tail_is_as_exact_as_one_minus_a_rounded_cdf():
    model = CASES[CANCELLING]()
    scales = np.geomspace(0.1, 3, 12)
    draws = {"intercept": 1 + 0 * scales, "nu": 23 + 0 * scales, "sigma": scales}
    posterior = xr.Dataset({name: (("chain", "draw"), v[None]) for name, v in draws.items()})
    posterior["beta"] = ("chain", "draw", "predictor"), np.full((1, 12, 2), 0.05)
    found = lj.compute_log_likelihood(
        xr.DataTree.from_dict({"posterior": posterior}),
        model=model,
        extend_inferencedata=False,
        progressbar=False,
    )["reading"].values[0]

    seen = model.rvs_to_values[model["reading"]].eval()
    latent = stats.t(23, 1 + 0.05 * model["x"].get_value().sum(axis=1), scales[:, None])
    exact = np.select(
        [seen == 0, seen == 2.5], [latent.logcdf(0), latent.logsf(2.5)], latent.logpdf(seen)
    )
    assert exact[:, seen == 2.5].min() < np.log(1e-12)
    rounding = np.where(seen == 2.5, np.finfo(float).eps / np.exp(exact), 0)
    np.testing.assert_array_less(np.abs(found - exact), 1e-10 + rounding)


@pytest.mark.parametrize("case", REFUSED)
def test_a_prior_without_draws_is_refused_by_name(case):
    with pytest.raises(lj.LeapjetError, match=f"Cannot draw '{REFUSED[case]}'"):
        lj.sample_prior_predictive(model=CASES[case]())


def test_a_scans_own_mode_does_not_change_its_draws():
    theirs = pm.sample_prior_predictive(DRAWS, CASES["latent_walk"](), random_seed=1, **REFERENCE)
    ours = lj.sample_prior_predictive(DRAWS, CASES[JAX_INSIDE](), random_seed=1)
    assert_alike(JAX_INSIDE, ours, theirs)

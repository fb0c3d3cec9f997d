import sys
import types
import warnings
from functools import partial

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.exceptions import SamplingError
from pytensor.compile.ops import wrap_py

import leapjet as lj
from leapjet.api import sampling
from tests.fitting import QUIET, assert_mean, exact_means, fit, shared_grouped

# PyMC's own calls compile nothing in this mode.
PLAIN = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
BRIEF = {"tune": 5, "chains": 1, "cores": 1, **QUIET, **PLAIN}


def normal():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x"), observed=[0.5, 1.5])
    return model


def without_gradient():
    with pm.Model() as model:
        cubed = wrap_py([pt.dscalar], [pt.dscalar])(lambda x: np.asarray(x**3))
        pm.Normal("y", cubed(pm.Normal("x")), observed=[0.5, 1.5])
    return model


def handed_back(call):
    """The result of a call, and each warning that it went to PyMC."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, [w for w in caught if str(w.message).startswith("leapjet cannot serve")]


def test_pymcs_calls_run_on_leapjet_inside_and_not_after_an_error():
    before = pm.sample, pm.sampling.mcmc.sample, pm.stats.compute_log_likelihood
    with pytest.raises(ZeroDivisionError), lj.as_default(), shared_grouped():
        with lj.as_default():
            pass
        result = pm.sample(200, random_seed=1, nuts_sampler="nutpie", cores=2, **QUIET)
        ours = lj.sample_posterior_predictive(result, random_seed=1, progressbar=False)
        theirs = pm.sample_posterior_predictive(result, random_seed=1, progressbar=False)
        raise ZeroDivisionError
    assert (pm.sample, pm.sampling.mcmc.sample, pm.stats.compute_log_likelihood) == before
    np.testing.assert_array_equal(result.posterior["mean"], fit(shared_grouped()).posterior["mean"])
    np.testing.assert_array_equal(ours.posterior_predictive["y"], theirs.posterior_predictive["y"])


def test_a_function_imported_inside_is_pymcs_own_afterwards():
    with lj.as_default():
        from pymc import sample_prior_predictive
    with pm.Model():
        pm.Normal("x")
        prior = sample_prior_predictive(2, compile_kwargs={"mode": "FAST_COMPILE"}).prior
    assert prior.attrs["inference_library"] == "pymc"


def test_a_plain_call_holds_until_it_is_undone_in_any_order():
    before = pm.sample
    first, second = lj.as_default(), lj.as_default()
    try:
        first.undo()
        first.undo()
        assert pm.sample is not before
    finally:
        second.undo()
    assert pm.sample is before


def test_a_decorated_function_has_the_default_only_while_it_runs():
    before = pm.sample
    look = lj.as_default()(lambda: pm.sample)
    assert pm.sample is before
    assert look() is not before
    assert pm.sample is before


def test_a_library_that_imported_the_functions_by_name_is_served_and_restored(monkeypatch):
    early, late = types.ModuleType("early"), types.ModuleType("late")
    for module in (early, late):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    source = "from pymc.sampling.forward import sample_prior_predictive; from random import sample"
    exec(source, vars(early))
    before = dict(vars(early))
    with lj.as_default():
        exec(source, vars(late))
        assert early.sample is before["sample"]
        prior = early.sample_prior_predictive(2, normal()).prior
    assert prior.attrs["inference_library"] == "leapjet"
    assert vars(early) == before
    assert late.sample_prior_predictive is before["sample_prior_predictive"]


@pytest.mark.parametrize(
    ("build", "arguments", "why"),
    [
        (normal, lambda: {"step": pm.Slice(**PLAIN)}, "step= with Slice"),
        (normal, lambda: {"step": pm.NUTS(scaling=np.ones(1), **PLAIN)}, "mass matrix of your"),
        (normal, lambda: {"callback": lambda trace, draw: None}, "callback="),
        (normal, lambda: {"return_inferencedata": False}, "return_inferencedata=False"),
        (normal, lambda: {"nuts": {"step_scale": 0.1}}, "'step_scale'"),
        (without_gradient, dict, "no gradient"),
    ],
)
def test_what_leapjet_cannot_serve_gets_pymcs_own_draws_and_one_warning(build, arguments, why):
    def draws():
        result = pm.sample(5, random_seed=np.random.default_rng(1), **BRIEF, **arguments())
        return (
            result["x"] if isinstance(result, pm.backends.base.MultiTrace) else result.posterior.x
        )

    with build():
        expected = draws()
        with lj.as_default():
            found, (warning,) = handed_back(draws)
        with lj.as_default(fallback=False), pytest.raises(lj.LeapjetError, match=why):
            draws()
    np.testing.assert_array_equal(found, expected)
    assert why in str(warning.message)
    assert warning.filename == __file__


def test_pymc_gets_the_overrides_that_it_takes_and_the_warning_names_the_others():
    overrides = {"draws": 7, "target_accept": 0.9, "target_ess": 10, "device": "cpu"}
    with normal(), lj.as_default(**overrides):
        arguments = {"step": pm.Slice(**PLAIN), "idata_kwargs": {"log_likelihood": True}, **BRIEF}
        result, (warning,) = handed_back(lambda: pm.sample(5, **arguments))
    assert result.log_likelihood["y"].shape == (1, 7, 2)
    assert result.log_likelihood.attrs["inference_library"] == "pymc"
    assert "without 'target_accept', 'target_ess' and 'device'" in str(warning.message)


def test_pymcs_processes_run_after_a_fit_with_no_second_warning():
    fit(shared_grouped())
    with normal(), lj.as_default(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)
        result = pm.sample(5, step=pm.Slice(**PLAIN), **BRIEF | {"chains": 2, "cores": 2})
    assert result.posterior["x"].shape == (2, 5)
    assert [warning.category for warning in caught] == [UserWarning]


def test_a_failure_of_leapjets_own_goes_to_pymc_but_ctrl_c_does_not(monkeypatch):
    def fail(error, *arguments):
        raise error
        yield

    with shared_grouped(), lj.as_default():
        monkeypatch.setattr(sampling, "run_chains", partial(fail, KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt):
            pm.sample(5, **BRIEF)
        monkeypatch.setattr(sampling, "run_chains", partial(fail, ZeroDivisionError()))
        with pytest.warns(UserWarning, match="It failed with ZeroDivisionError"):
            assert pm.sample(5, nuts_sampler="pymc", **BRIEF).posterior.sizes["draw"] == 5


def test_a_trace_of_pymcs_own_can_be_used_afterwards():
    with normal(), lj.as_default(), warnings.catch_warnings(action="ignore"):
        trace = pm.sample(5, return_inferencedata=False, **BRIEF)
        predicted = pm.sample_posterior_predictive(trace, progressbar=False, **PLAIN)
    assert predicted.posterior_predictive["y"].shape == (1, 5, 2)


@pytest.mark.parametrize(
    ("mean", "seen", "builtin"),
    [
        (lambda x: x[0] * np.array([1.0, np.nan]), [1.0, 2.0], SamplingError),
        (lambda x: x, [1.0, -2.0], SamplingError),
        (lambda x: x[pm.Data("group", [0, 2])], [1.0, 2.0], IndexError),
    ],
)
def test_bad_data_is_still_an_error(mean, seen, builtin):
    with pm.Model(), lj.as_default(), warnings.catch_warnings(action="error", category=UserWarning):
        pm.LogNormal("y", mean(pm.Normal("x", shape=2)), observed=seen)
        with pytest.raises(builtin) as caught:
            pm.sample(**QUIET)
    assert isinstance(caught.value, lj.LeapjetError)


def test_a_model_without_a_start_raises_pymcs_sampling_error():
    with pytest.raises(SamplingError, match="'width'"):
        fit(shared_grouped(), initvals={"width": -1})
    with pm.Model(), pytest.raises(SamplingError, match="no free variable"):
        lj.sample()


@pytest.mark.parametrize("mistake", [{"nuts_sampler": "nutpy"}, {"metric": "dense"}])
def test_a_mistake_in_a_choice_is_not_handed_to_pymc(mistake):
    with normal(), lj.as_default(), pytest.raises(lj.LeapjetError, match="is not available"):
        pm.sample(**mistake)


@pytest.mark.parametrize("mistake", [{"tuen": 1}, {"device": "abacus"}, {"fallback": "no"}])
def test_a_bad_override_is_refused_at_once_and_replaces_nothing(mistake):
    before = pm.sample
    with pytest.raises(lj.LeapjetError, match=next(iter(mistake))):
        lj.as_default(**mistake)
    assert pm.sample is before


def test_overrides_win_under_whatever_name_a_library_uses():
    model = shared_grouped()
    overrides = {"draws": 30, "tune": None, "target_accept": 0.9, "max_treedepth": 6}
    overrides["warm_start"] = fit(model)
    library = {"tune": 1000, "nuts": {"target_accept": 0.7, "maxdepth": 2}, "initvals": {"mean": 0}}
    with model, lj.as_default(fallback=False, **overrides):
        result = pm.sample(1000, random_seed=1, nuts_sampler="numpyro", **library, **QUIET)
    np.testing.assert_array_equal(
        result.posterior["mean"], fit(model, **overrides).posterior["mean"]
    )


def test_find_map_runs_on_leapjet_and_starts_a_fit_or_goes_to_pymc():
    with without_gradient(), lj.as_default():
        mode, (warning,) = handed_back(lambda: pm.find_MAP(progressbar=False, **PLAIN))
    assert "PyMC's own find_MAP" in str(warning.message)
    assert np.isfinite(mode["x"])
    with shared_grouped() as model, lj.as_default(fallback=False):
        mode = pm.find_MAP(progressbar=False, device="cpu")
        result = pm.sample(10, initvals=mode, random_seed=1, **QUIET)
    np.testing.assert_allclose(mode["mean"], exact_means(model)[0], atol=1e-3)
    assert result.posterior.attrs["engine"] == "leapjet"


@pytest.mark.exhaustive
def test_smc_runs_on_leapjet():
    with normal(), lj.as_default(fallback=False, precision="float64", tune=None):
        result = pm.sample_smc(500, chains=2, random_seed=1, progressbar=False)
    assert result.posterior.attrs["inference_library"] == "leapjet"
    assert_mean(result.posterior["x"], 2 / 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "observe",
    [
        lambda x: pm.Simulator("y", lambda rng, x, size: rng.normal(x, 1, size), x, observed=[1.0]),
        lambda x: pm.Normal("y", x + pm.Bernoulli("switch", 0.5), observed=1.0),
    ],
    ids=["simulator", "discrete"],
)
def test_smc_goes_to_pymc_for_a_simulator_or_a_discrete_variable(observe):
    arguments = {"chains": 1, "cores": 1, "random_seed": 1, **QUIET, **PLAIN}
    with pm.Model(), lj.as_default():
        observe(pm.Normal("x"))
        result, (warning,) = handed_back(lambda: pm.sample_smc(20, **arguments))
    assert "PyMC's own sample_smc" in str(warning.message)
    assert result.posterior.attrs["inference_library"] == "pymc"
    assert result.posterior["x"].shape == (1, 20)


def test_absurd_prior_draws_are_masked():
    with pm.Model(), lj.as_default(fallback=False), pytest.warns(UserWarning, match="'y'"):
        pm.Normal("y", 0, pm.Normal("scale"), observed=1.0)
        prior = pm.sample_prior_predictive(50, random_seed=1)
    np.testing.assert_array_equal(np.isnan(prior.prior_predictive["y"]), prior.prior["scale"] < 0)


def test_a_bambi_model_fits_and_predicts():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=240), "shop": np.tile(list("abcdef"), 40)})
    # Each shop has the same x, so that the slope is that of least squares.
    data["x"] = np.repeat(data["x"][:40].values, 6)
    data["y"] = 2 * data["x"] + np.tile(rng.normal(size=6), 40) + rng.normal(0, 0.5, 240)
    model = bambi.Model("y ~ x + (1 | shop)", data)
    with lj.as_default():
        result = model.fit(random_seed=1, chains=4, progressbar=False)
        prior = model.prior_predictive(50, random_seed=1)
        model.predict(result, data=data[:6], kind="response", random_seed=1)
    assert result.posterior.attrs["engine"] == "leapjet"
    assert prior.prior_predictive["y"].shape == (1, 50, 240)
    assert_mean(result.posterior["x"], np.polyfit(data["x"], data["y"], 1)[0])
    predicted = result.posterior_predictive["y"]
    assert (abs(predicted.mean(("chain", "draw")) - data["y"][:6].values) < 2).all()

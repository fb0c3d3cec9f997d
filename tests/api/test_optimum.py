"""`find_MAP`, against closed forms and PyMC's own."""

import warnings

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import leapjet as lj
from leapjet.target.curvature import Curvature
from tests.forward import REFERENCE, assert_same_layout
from tests.oracle import target_of, without_compilers

COUNTS = np.array([[4, 6, 8], [0, 1, 1]])
# Gamma(3, 1) priors give Gamma(3 + the sum, 4) posteriors. On the log scale, the curvature at the
# mode is the shape less 1.
CURVATURES = 2 + COUNTS.sum(axis=1)
MODES = CURVATURES / 4


@pytest.fixture(scope="module")
def rates():
    with pm.Model(coords={"site": ["a", "b"]}) as model:
        rate = pm.Gamma("rate", 3, 1, dims="site")
        pm.Deterministic("total", rate.sum())
        pm.Poisson("y", rate[:, None], observed=pm.Data("counts", COUNTS))
    return model


def find(model, *method, **options):
    return lj.find_MAP(*method, model=model, progressbar=False, **options)


def test_the_mode_is_on_the_variables_own_scale_and_has_the_exact_curvature(rates):
    with warnings.catch_warnings(action="error"):
        fit = find(rates, return_inferencedata=True, compute_hessian=True)
    np.testing.assert_allclose(fit.posterior["rate"][0, 0], MODES, rtol=1e-4)
    covariance = fit["fit"]["covariance_matrix"]
    np.testing.assert_allclose(covariance, np.diag(1 / CURVATURES), atol=1e-4)


@pytest.mark.skipif(not hasattr(pm.tuning, "scipy_interface"), reason="PyMC has this from 6.5 on")
def test_both_results_are_laid_out_as_pymcs(rates):
    tree = {"return_inferencedata": True, "compute_hessian": True, "jitter": False}
    with without_compilers(), warnings.catch_warnings(action="ignore"):
        their_tree = pm.find_MAP(model=rates, progressbar=False, **tree, **REFERENCE)
        theirs = pm.find_MAP(model=rates, progressbar=False, **REFERENCE)
    assert_same_layout(find(rates, "L-BFGS-B", **tree), their_tree)
    ours = find(rates, "L-BFGS-B")
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert type(ours[name]) is np.ndarray
        np.testing.assert_allclose(ours[name], expected, rtol=1e-6, atol=1e-9, strict=True)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("powell", {}),
        ("BFGS", {"use_grad": False}),
        ("trust-exact", {}),
        ("Newton-CG", {}),
        ("basinhopping", {"niter": 2, "minimizer_kwargs": {"method": "CG"}, "random_seed": 1}),
        (None, {"precision": "float32"}),
        (None, {"tol": 1e-10}),
        ("L-BFGS-B", {"jitter": True, "random_seed": 1}),
        ("L-BFGS-B", {"precision": "float32"}),
    ],
)
def test_each_kind_of_method_finds_it(rates, method, options):
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(find(rates, method, **options)["rate"], MODES, rtol=2e-3)


def test_variables_left_out_keep_their_start_and_discrete_ones_can_move():
    with pm.Model() as model:
        count = pm.DiscreteUniform("count", 0, 20)
        shift, mean = pm.Normal("shift"), pm.Flat("mean")
        pm.Normal("y", mean + shift, observed=3.0)
        pm.Normal("z", count, observed=4.0)
    mode = find(model, vars=[mean], initvals={"shift": 0.5}, jitter=True, random_seed=1)
    assert (mode["shift"], mode["count"]) == (0.5, 10)
    assert mode["mean"] == pytest.approx(2.5)
    with pytest.warns(UserWarning, match="'powell'"):
        mode = find(model, vars=[count, mean])
    assert (mode["count"], mode["count"].dtype, mode["shift"]) == (4, np.int64, 0)
    with pytest.raises(lj.LeapjetError, match="discrete 'count'"):
        find(model, vars=[count], compute_hessian=True)


def test_a_step_into_a_region_without_density_is_taken_back():
    with pm.Model() as model:
        pm.Gamma("x", 3, 100, default_transform=None, initval=0.5)
    assert find(model)["x"] == pytest.approx(0.02, rel=1e-4)


def test_former_arguments_are_honoured_and_an_early_stop_is_reported(rates):
    with pytest.warns(FutureWarning), pytest.warns(UserWarning, match="did not converge"):
        mode, result = find(
            rates, {"rate": [50, 50]}, maxeval=1, return_raw=True, include_transformed=False
        )
    assert not result.success
    assert set(mode) == {"rate", "total"}
    assert (mode["rate"] > 2 * MODES).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "newton"}, "Unknown method 'newton'"),
        ({"maxitr": 3}, "maxitr"),
        ({"vars": ["y"]}, "free variables"),
        ({"initvals": {"rat": 1}}, "'rat'"),
        ({"initvals": {"rate": -1}}, "start of 'rate'"),
    ],
)
def test_a_bad_argument_is_named(rates, options, message):
    with pytest.raises(lj.LeapjetError, match=message):
        find(rates, **options)


def test_a_named_method_that_stops_short_says_so():
    with pm.Model() as model:
        pm.Normal("revenue", pm.Normal("mean", 0, 2e7), 2e6, observed=[8e6, 9e6])
    with pytest.warns(UserWarning, match="'L-BFGS-B' has stopped short"):
        find(model, "L-BFGS-B")


@pytest.mark.parametrize("is_centred", [True, False])
def test_a_density_without_a_highest_point_is_reported(is_centred):
    with pm.Model() as model:
        scale = pm.Exponential("scale", 1)
        offsets = pm.Normal("offsets", 0, scale if is_centred else 1, shape=4)
        pm.Normal("y", offsets * (1 if is_centred else scale), 1, observed=[0.1, 0, -0.2, 0.1])
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert find(model)["scale"] < 1e-4
    assert any("did not converge" in str(each.message) for each in caught) == is_centred


def test_a_mode_on_kinks_is_found():
    y = np.array([3.0, 0.5, -0.2, -4])
    with pm.Model() as model:
        pm.Normal("y", pm.Laplace("b", 0, 1, shape=4), 1, observed=y)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(find(model)["b"], [2, 0, 0, -3], atol=1e-3)


def censored():
    mean, scale = pm.Normal("mean"), pm.HalfNormal("scale")
    pm.Censored("y", pm.Normal.dist(mean, scale), -1, 9, observed=[-1, 0.3, 9])
    pm.TruncatedNormal("z", mean, scale, lower=4, upper=6, observed=[4.5])


def ordered():
    cuts = pm.Normal("cuts", [-1, 1], transform=pm.distributions.transforms.ordered)
    pm.OrderedProbit("y", pm.Normal("slope") * np.arange(3), cuts, observed=[0, 1, 2])


def mixture():
    weights = pm.Dirichlet("weights", [2, 2])
    pm.NormalMixture("y", weights, pm.Normal("means", shape=2), 1, observed=[-1, 0.5, 2])


def process():
    kernel = pm.gp.cov.ExpQuad(1, pm.Gamma("length", 2, 1))(np.arange(4.0)[:, None])
    pm.MvNormal("y", pm.Normal("mean"), kernel + 0.1 * pt.eye(4), observed=[0, 1, 1, 0])


def named():
    pm.modelcontext(None).add_coord("site", range(2))
    scale = pmd.HalfNormal("scale", dims="site")
    pmd.Normal("y", 0, scale, observed=pmd.as_xtensor(xr.DataArray([1.0, 2], dims="site")))


@pytest.mark.exhaustive
@pytest.mark.parametrize("build", [censored, ordered, mixture, process, named])
def test_second_derivatives_are_the_slopes_of_the_gradient(build):
    with pm.Model() as model:
        build()
    target = target_of(model)
    position, direction = np.random.default_rng(1).normal(0, 0.5, (2, target.coordinates.size))
    ahead, behind = (target.logdensity_and_grad(position + h * direction)[1] for h in (1e-5, -1e-5))
    found = Curvature(target, jacobian=True)(position, (), direction)
    np.testing.assert_allclose(found, (ahead - behind) / 2e-5, rtol=1e-6, atol=1e-7)


def test_a_start_at_which_pymcs_gradient_misleads_is_left():
    y = np.random.default_rng(0).beta(0.4, 0.6, 200)
    with pm.Model():
        pm.Beta("y", pm.HalfFlat("a"), pm.HalfFlat("b"), observed=y)
        mode = lj.find_MAP(progressbar=False)
    np.testing.assert_allclose(
        [mode["a"], mode["b"]], stats.beta.fit(y, floc=0, fscale=1)[:2], 1e-5
    )

"""float32 and mixed precision: right where they serve, and refused by name where they do not."""

import arviz as az
import jax
import numpy as np
import pymc as pm
import pytensor
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import leapjet as lj
from benchmarks import models as speed
from leapjet.lowering.rules.reductions import summed
from leapjet.model.compensation import exact_sum
from leapjet.numerics import factors
from tests import programs
from tests.fitting import assert_mean, assert_normal, exact_means, fit, grouped, shared_grouped
from tests.model.test_coverage import PYTHON_OPS
from tests.models import core, distributions, reports, workflows

LOWER = pytest.mark.parametrize("precision", ["float32", "mixed"])
CASES = core.CASES | distributions.CASES | reports.CASES | workflows.CASES | speed.CASES
BY_DEFAULT = {"normal_mean", "latent_walk", "change_point", "LKJCholeskyCov"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in BY_DEFAULT else pytest.mark.exhaustive)
        for name in CASES
        if name not in PYTHON_OPS
    ],
)
@pytest.mark.quick_every(3)
def test_no_program_has_a_64_bit_float(name):
    texts = programs.texts(CASES[name](), "float32", "cpu")
    assert {"density", "sampler"} <= texts.keys()
    assert not [program for program, text in texts.items() if "f64" in text]


@pytest.mark.parametrize("declared", ["float32", "float64"])
def test_the_posterior_is_right_whatever_floatx_and_jax_are_set_to(declared):
    with pytensor.config.change_flags(floatX=declared), jax.enable_x64(declared == "float32"):
        model = grouped()
        result = fit(model, 1000, precision="float32")
        assert not any("f64" in text for text in programs.texts(model, "float32", "cpu").values())
    assert_normal(result.posterior["mean"], *exact_means(model))
    assert result.posterior.attrs["precision"] == "float32"
    assert result.posterior["scaled"].dtype == np.float64


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_no_product_is_left_to_tf32(precision):
    texts = programs.texts(speed.logistic_small(), precision, "gpu")
    products = [line for line in "".join(texts.values()).splitlines() if "dot_general" in line]
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)


def million_rows(noise, summarised):
    """A regression, and its exact posterior under flat priors."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(10**6), rng.normal(size=10**6)])
    y = noise * (x @ [1, -2] + rng.normal(size=10**6))
    with pm.Model() as model:
        mean = x @ pm.Flat("slopes", shape=2)
        # The absolute value hides the sufficient statistics, so that every row is summed.
        residual = y - mean if summarised else abs(y - mean)
        pm.Potential("y", pm.logp(pm.Normal.dist(0, pm.HalfFlat("noise", initval=noise)), residual))
    slopes, (squares,), *_ = np.linalg.lstsq(x, y)
    scale = np.sqrt(squares / len(y))
    return model, slopes, scale * np.sqrt(np.diag(np.linalg.inv(x.T @ x))), scale


@LOWER
@pytest.mark.parametrize(
    ("noise", "summarised"),
    [
        (1, True),
        *(pytest.param(300, short, marks=pytest.mark.exhaustive) for short in (True, False)),
    ],
)
def test_a_regression_on_a_million_rows_is_right(precision, noise, summarised):
    model, slopes, errors, scale = million_rows(noise, summarised)
    result = fit(model, 300, chains=2, precision=precision)
    assert_normal(result.posterior["slopes"], slopes, errors)
    assert_normal(result.posterior["noise"], scale, scale / np.sqrt(2e6))
    # Rounding noise in the energy would have shortened the steps.
    assert result.sample_stats["n_steps"].mean() < 10


def test_mixed_precision_has_rows_in_float32_and_positions_in_float64():
    model = speed.logistic_small()
    sampler = programs.texts(model, "mixed", "cpu")["sampler"]
    assert "25x5000xf32" in sampler and "26xf64" in sampler
    assert "25x5000xf64" not in sampler and "5000x25xf64" not in sampler
    mixed, full = (fit(model, 500, precision=name).posterior for name in ("mixed", "float64"))
    assert_mean(mixed["slopes"].values - full["slopes"].values[::-1], 0)


def test_mixed_precision_builds_a_covariance_in_float64():
    model = latent_process(80)
    point = model.initial_point() | {"f_rotated_": np.linspace(-1, 1, 80)}
    mixed, full = (lj.compile(model, precision=p).logp(point) for p in ("mixed", "float64"))
    np.testing.assert_allclose(mixed, full, rtol=1e-6)


@given(st.integers(0, 2**16), st.sampled_from([3, 513, 40_000]), st.floats(-12, 12))
def test_a_total_and_its_compensation_keep_ten_digits(seed, size, exponent):
    x = ((1 + np.random.default_rng(seed).normal(size=size)) * 10**exponent).astype(np.float32)
    rounded, compensation = map(float, jax.jit(exact_sum)(x))
    slack = 1e-10 * (np.abs(x).sum() + 1)
    assert abs(rounded + compensation - x.sum(dtype=float)) < slack


def test_a_long_sum_does_not_drift():
    x = np.full((3, 10**6 + 7), 0.1, np.float32)
    np.testing.assert_allclose(summed(x, (1,)), x.sum(1, dtype=float), rtol=2e-6)


@pytest.mark.parametrize("wrong", [[[1, 0], [2, 1]], [[1, 0], [2, -3]]])
def test_a_finite_factor_of_an_indefinite_matrix_is_not_trusted(monkeypatch, wrong):
    monkeypatch.setattr(jax.lax.linalg, "cholesky", lambda a, **_: np.array(wrong, a.dtype))
    assert np.isnan(factors.cholesky(np.array([[1, 2], [2, 1]], np.float32))).all()


def latent_process(size=60):
    x = np.linspace(0, 1, size)[:, None]
    with pm.Model() as model:
        covariance = pm.gp.cov.ExpQuad(1, pm.Gamma("length", 20, 20))
        f = pm.gp.Latent(cov_func=covariance).prior("f", X=x, jitter=1e-9)
        pm.Normal("y", f, 0.1, observed=np.sin(3 * x[:, 0]))
    return model


def timestamps(centred=False):
    seconds = 1_700_000_000 + 10 * np.arange(200)
    with pm.Model() as model:
        when = pm.Data("when", seconds)
        trend = pm.Normal("slope", 0, 0.01) * (when - when.mean() if centred else when)
        pm.StudentT("y", nu=5, mu=pm.Flat("level") + trend, observed=np.linspace(-1, 1, 200))
    return model


def large_counts(mean):
    with pm.Model() as model:
        rate = pm.LogNormal("rate", np.log(mean), 1)
        pm.Poisson("visits", rate, observed=np.random.default_rng(0).poisson(mean, 20))
    return model


def far_from_zero():
    with pm.Model() as model:
        pm.Normal("distance", 1e7, 0.3)
    return model


REFUSED = {
    "'y'.*ill-conditioned": latent_process,
    "'when'.*2\\*\\*24": timestamps,
    "'visits'": lambda: large_counts(1e8),
    "log density of 'visits'": lambda: large_counts(1e6),
    "Centre 'distance'": far_from_zero,
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_float32_cannot_serve_is_refused_by_name(words):
    with pytest.raises(lj.LeapjetError, match=f"(?s){words}.*float64"):
        fit(REFUSED[words](), precision="float32")


@pytest.mark.parametrize("engine", ["leapjet", "numpyro"])
def test_the_draws_are_compared_too(engine, monkeypatch):
    monkeypatch.setattr("leapjet.target.rounding.check_before_run", lambda *_: None)
    with pytest.raises(lj.LeapjetError, match="'visits'"):
        fit(large_counts(1e6), 50, tune=150, max_treedepth=6, precision="float32", engine=engine)


def test_work_on_data_alone_is_done_before_rounding():
    result = fit(timestamps(centred=True), precision="float32")
    assert_mean(
        result.posterior["slope"] - fit(timestamps(True), random_seed=2).posterior["slope"], 0
    )


def test_forward_calls_in_float32():
    model = shared_grouped()
    result, options = fit(model, 1000), {"model": model, "progressbar": False}
    single, double = (
        lj.compute_log_likelihood(result, extend_inferencedata=False, precision=name, **options)
        for name in ("float32", "float64")
    )
    np.testing.assert_allclose(single["y"], double["y"], rtol=1e-5)
    drawn = lj.sample_posterior_predictive(result, precision="float32", random_seed=1, **options)
    mean, sd = (np.tile(part, 4) for part in exact_means(model))
    assert_normal(drawn.posterior_predictive["y"], mean, np.hypot(sd, 1))


def test_a_log_likelihood_that_float32_gets_wrong_is_refused():
    draws = az.from_dict({"posterior": {"rate": np.full((1, 3), 3e6)}})
    with pytest.raises(lj.LeapjetError, match="'visits' differs"):
        lj.compute_log_likelihood(draws, model=large_counts(3e6), precision="float32")


def test_a_stored_float32_run_resumes_bit_for_bit(tmp_path):
    fit(shared_grouped(), 30, store=tmp_path, precision="float32")
    resumed = fit(shared_grouped(), 60, store=tmp_path, precision="float32")
    unbroken = fit(shared_grouped(), 60, precision="float32")
    np.testing.assert_array_equal(resumed.posterior["scaled"], unbroken.posterior["scaled"])


@LOWER
def test_a_sum_of_zero_is_checked_to_the_rounding_of_the_device(precision):
    with pm.Model() as model:
        pm.ZeroSumNormal("pairs", 1000, shape=(3, 2), n_zerosum_axes=2)
        pm.ZeroSumNormal("many", shape=5000)
        pm.ZeroSumNormal("free", shape=3, default_transform=None)
    logp, rng = lj.compile(model, precision=precision).logp, np.random.default_rng(0)
    reference = model.compile_logp(mode="FAST_COMPILE")
    for _ in range(50):
        point = {
            "pairs_zerosum__": rng.normal(0, 1000, (2, 1)),
            "many_zerosum__": rng.normal(size=4999),
            "free": np.array([0.1, 0.2, -0.3]),
        }
        # A sum of 5,000 terms in float32.
        assert float(logp(point)) == pytest.approx(float(reference(point)), rel=1e-5)
    assert float(logp(point | {"free": np.array([0.1, 0.2, -0.3001])})) == -np.inf


@pytest.mark.filterwarnings("ignore")
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in PYTHON_OPS and name not in speed.CASES]
)
def test_every_model_passes_the_comparison_with_float64(name):
    result = fit(CASES[name](), 20, tune=60, chains=1, max_treedepth=6, precision="float32")
    assert np.isfinite(result.sample_stats["lp"]).all()


@LOWER
def test_the_far_tail_of_erfc_keeps_its_log_and_gradient(precision):
    far = np.linspace(-3, 40, 5000)
    with pm.Model() as model:
        pm.Potential("tail", pm.math.log(pm.math.erfc(pm.Flat("x", shape=5000))))
    logp, gradient = lj.compile(model, precision=precision).logp_and_grad({"x": far})
    scaled = special.erfcx(far)
    assert float(logp) == pytest.approx(np.sum(np.log(scaled) - far**2), rel=1e-5)
    # float32 rounds an exponent of 81 by 4e-6.
    np.testing.assert_allclose(gradient["x"], -2 / np.sqrt(np.pi) / scaled, rtol=5e-5)


def test_deterministics_that_float32_cannot_hold_are_right():
    with pm.Model() as model:
        x, count = pm.Normal("x"), pm.Poisson("count", 50)
        pm.Deterministic("huge", pm.math.exp(100 + x))
        pm.Deterministic("moment", 1.7e9 + x)
        pm.Deterministic("total", count * 10**9)
    result = fit(model, 50, precision="float32")
    posterior = result.posterior
    again = lj.compute_deterministics(result, model=model, precision="float32", progressbar=False)
    for found in (posterior, again):
        np.testing.assert_allclose(np.log(found["huge"]), 100 + posterior["x"], rtol=1e-12)
        np.testing.assert_allclose(found["moment"] - 1.7e9, posterior["x"], atol=1e-6)
        np.testing.assert_array_equal(found["total"], posterior["count"] * 10**9)
    with pytest.warns(UserWarning, match="'huge' and 'moment' overflow float32"):
        lj.sample_prior_predictive(50, model, ["x", "huge", "moment"], precision="float32")


def test_a_count_without_an_upper_bound_is_refused_where_32_bits_end():
    with pm.Model() as model:
        pm.Geometric("wait", 1e-9, initval=1)
    with pytest.raises(lj.LeapjetError, match="'wait' takes values of the order"):
        fit(model, precision="float32")

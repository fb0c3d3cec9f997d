"""Fused loops change a model's density by rounding alone, and serve every way to fit it."""

import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import leapjet as lj
from leapjet.backend.upstream import xla_ffi
from leapjet.config import SampleConfig
from leapjet.lowering.fused import functions, native, sharing
from leapjet.options.fused_loop import FUSED_LOOP
from leapjet.target.build import build_target
from tests.fitting import assert_mean
from tests.lowering.fused.helpers import always_fuse, always_share
from tests.models import core, reports, workflows
from tests.oracle import target_of

pytestmark = pytest.mark.filterwarnings("ignore", "error:An optimisation", "error:.*dtype")

CASES = core.CASES | reports.CASES | workflows.CASES
ROWS, GROUPS = 20_003, 9


@pytest.fixture
def always(monkeypatch):
    always_fuse(monkeypatch)
    monkeypatch.setitem(vars(FUSED_LOOP), "least_cost", 0)
    monkeypatch.setitem(vars(FUSED_LOOP), "least_bytes_in_single", 0)


def shops(seed, rows=ROWS):
    rng = np.random.default_rng(seed)
    shop, x = rng.integers(GROUPS, size=rows), rng.normal(size=rows)
    return {"shop": shop, "x": x, "sold": rng.negative_binomial(4, 4 / (4 + np.exp(1 + x / 3)))}


def sales(data):
    with pm.Model() as model:
        shop, x, sold = (pm.Data(name, value) for name, value in data.items())
        mean = pm.math.exp(pm.Flat("level", shape=GROUPS)[shop] + x * pm.Flat("slope"))
        shape = pm.math.exp(pm.Flat("log_shape"))
        pm.NegativeBinomial("y", mu=mean, alpha=shape, observed=sold)
    return model


def closed_form(data, position):
    shop, x, y = data.values()
    mean, shape = np.exp(position[shop] + x * position[-2]), np.exp(position[-1])
    p = shape / (shape + mean)
    slopes = (y - mean) * p
    in_shape = special.digamma(y + shape) - special.digamma(shape) + np.log(p) - slopes / shape
    gradient = [*np.bincount(shop, slopes, GROUPS), slopes @ x, shape * in_shape.sum()]
    return stats.nbinom.logpmf(y, shape, p).sum(), gradient


POSITIONS = np.random.default_rng(0).normal(size=(3, GROUPS + 2))


def assert_closed_form(target, data, rtol=1e-11):
    assert target.code.loops
    for position in POSITIONS:
        pairs = zip(target.logdensity_and_grad(position), closed_form(data, position), strict=True)
        for found, expected in pairs:
            np.testing.assert_allclose(found, expected, rtol=0, atol=rtol * np.abs(expected).max())


def test_a_large_model_has_its_closed_form_and_new_data_keeps_the_program():
    model = sales(shops(0))
    first = target_of(model)
    assert_closed_form(first, shops(0))
    pm.set_data(shops(1), model)
    config = SampleConfig.from_arguments()
    second = build_target(first.graphs, first.data, config)
    assert second.code.key[:2] == first.code.key[:2]
    assert_closed_form(second, shops(1))
    with second.precision.scope():
        found = jax.jit(second.code.log_densities)(second.arguments, POSITIONS)
    np.testing.assert_allclose(found, [closed_form(shops(1), x)[0] for x in POSITIONS], rtol=1e-12)


def test_rare_branches_are_as_in_the_plain_density(always):
    """PyMC takes a Poisson for a huge shape, and a shape of 0 or NaN is invalid."""
    model = sales(shops(0, 101))
    fused, plain = target_of(model), target_of(model, chain_method="vectorized")
    assert fused.code.loops
    for log_shape in (25, -800, np.nan):
        position = np.append(POSITIONS[0, :-1], log_shape)
        (logp, gradient), expected = (t.logdensity_and_grad(position) for t in (fused, plain))
        np.testing.assert_allclose(logp, expected[0], rtol=1e-12)
        np.testing.assert_allclose(gradient, expected[1], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.quick_every(2)
def test_less_precision_has_the_closed_form_within_its_rounding(precision, always):
    data = shops(0, 5003)
    assert_closed_form(target_of(sales(data), precision=precision), data, rtol=1e-5)


@pytest.mark.parametrize("precision", ["float64", "mixed"])
def test_the_largest_of_all_rows_has_its_slope(precision, always):
    """The slope goes to the row that equals the maximum, which a second rounding would miss."""
    x = np.random.default_rng(0).normal(size=(2, 4099))
    with pm.Model() as model:
        rows = pm.math.exp(pm.Flat("a") * x[0] + pm.Flat("b") * x[1])
        pm.Potential("largest", -rows.max() - 1e-3 * rows.sum())
    target = target_of(model, precision=precision)
    assert target.code.loops
    for position in POSITIONS[:, :2] / 3:
        values = np.exp(position @ x)
        slopes = -values.max() * x[:, values.argmax()] - 1e-3 * x @ values
        np.testing.assert_allclose(target.logdensity_and_grad(position)[1], slopes, rtol=1e-5)


def test_small_models_and_vectorised_chains_keep_the_plain_density():
    assert not target_of(sales(shops(0, 200))).code.loops
    assert not target_of(sales(shops(0)), chain_method="vectorized").code.loops


def test_a_loop_that_changes_the_density_is_dropped_with_a_warning(always, monkeypatch):
    monkeypatch.setitem(functions.OF_REALS, "abs", lambda x: x)
    with pm.Model() as model:
        pm.Laplace("y", pm.Flat("centre"), 1, observed=pm.Data("seen", np.arange(-5.0, 5)))
    with pytest.warns(UserWarning, match="plain density is used"):
        logp, _ = target_of(model).logdensity_and_grad(np.array([0.3]))
    assert logp == pytest.approx(stats.laplace.logpdf(np.arange(-5, 5), 0.3).sum())


@pytest.mark.parametrize("fault", ["version", "symbol"])
def test_a_loop_that_cannot_be_loaded_gives_way_to_the_plain_graph(
    fault, always, reasons, monkeypatch
):
    monkeypatch.setattr(native, "_names", set())
    if fault == "version":
        monkeypatch.setattr(xla_ffi, "version", lambda: (99, 0))
    else:
        always_share(monkeypatch)
        monkeypatch.setattr(sharing, "_YIELD", "no_such_function")
    # No other test has a loop with this number in it, which XLA might know already.
    scale = {"version": 1.234, "symbol": 1.235}[fault]
    with pm.Model() as model:
        pm.Logistic("y", pm.Flat("centre"), scale, observed=np.linspace(-5, 5, 50))
    result = lj.sample(200, model=model, random_seed=1, quiet=True)
    assert result.posterior.attrs["optimizations"] == []
    assert "'fused_loop'. It cannot be loaded" in reasons.text
    assert_mean(result.posterior["centre"], 0)


def test_a_fit_in_the_loop_has_the_posterior_that_quadrature_gives(always):
    y = np.linspace(-5, 7, 50)
    with pm.Model() as model:
        pm.Logistic("y", pm.Flat("centre"), 2, observed=y)
    posterior = lj.sample(500, model=model, random_seed=1, quiet=True).posterior
    assert "fused_loop" in posterior.attrs["optimizations"]
    grid = np.linspace(-3, 5, 400)
    weights = np.exp(stats.logistic.logpdf(y[:, None], grid, 2).sum(axis=0))
    assert_mean(posterior["centre"] ** 2, np.average(grid**2, weights=weights))


def test_optimize_false_has_no_loop():
    assert "fused_loop" in target_of(sales(shops(0))).optimizations
    plain = target_of(sales(shops(0)), optimize=False)
    assert (plain.optimizations, plain.code.loops) == ((), None)


def assert_last_draw_has_its_density(fit, data):
    last = fit.posterior.isel(chain=1, draw=-1)
    position = np.hstack([last[name] for name in ("level", "slope", "log_shape")])
    assert fit.sample_stats["lp"][1, -1] == pytest.approx(closed_form(data, position)[0], 1e-9)


@pytest.mark.parametrize("shares", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_many_fits_on_threads_repeat_and_have_their_own_datas_density(shares, always, monkeypatch):
    if shares:
        always_share(monkeypatch)
    datasets = [shops(seed, 403) for seed in range(3)]
    model, options = sales(datasets[0]), {"draws": 10, "tune": 40, "chains": 2, "random_seed": 1}
    runs = [lj.sample_many(model, datasets, cores=n, quiet=True, **options) for n in (3, 1)]
    for data, fit, again in zip(datasets, *runs, strict=True):
        assert fit.posterior.to_dataset().equals(again.posterior.to_dataset())
        assert_last_draw_has_its_density(fit, data)


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["leapjet", "numpyro", "blackjax"])
def test_each_engine_records_the_closed_form_density(engine, always):
    data = shops(0, 403)
    model = sales(data)
    assert not lj.check(model).problems
    fit = lj.sample(10, tune=40, chains=2, engine=engine, model=model, random_seed=1, quiet=True)
    assert_last_draw_has_its_density(fit, data)


@pytest.mark.exhaustive
def test_a_new_process_runs_the_loop_of_a_program_from_the_cache_on_disk(tmp_path):
    script = """
import sys
from leapjet.backend import executables
from tests.target.test_fusion import assert_closed_form, sales, shops, target_of
if sys.argv[1] == "again":
    executables._compile = None
assert_closed_form(target_of(sales(shops(0))), shops(0))
"""
    environment = os.environ | {"LEAPJET_CACHE": str(tmp_path)}
    for turn in ("first", "again"):
        subprocess.run([sys.executable, "-c", script, turn], env=environment, check=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_a_models_density_is_the_same_in_loops(case, always):
    model = CASES[case]()
    fused, plain = target_of(model), target_of(model, chain_method="vectorized")
    for point in itertools.islice(plain.starts[0].candidates(np.random.default_rng(1)), 3):
        start = plain.coordinates.from_model(point)
        pairs = zip(
            fused.logdensity_and_grad(*start), plain.logdensity_and_grad(*start), strict=True
        )
        for found, expected in pairs:
            slack = 1e-9 * np.abs(expected).max(initial=1, where=np.isfinite(expected))
            np.testing.assert_allclose(found, expected, rtol=1e-8, atol=slack)


@pytest.mark.parametrize("kernel", ["nuts", "auto"])
def test_no_draw_depends_on_the_number_of_cores(kernel):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40_000, 3))
    with pm.Model() as model:
        pm.Bernoulli(
            "y", logit_p=x @ pm.Normal("w", shape=3), observed=x[:, 0] > rng.logistic(size=len(x))
        )
    one, all_ = (
        lj.sample(
            50, chains=1, model=model, random_seed=1, cores=cores, kernel=kernel, quiet=True
        ).posterior
        for cores in (1, None)
    )
    assert "fused_loop" in one.attrs["optimizations"]
    np.testing.assert_array_equal(one["w"], all_["w"])

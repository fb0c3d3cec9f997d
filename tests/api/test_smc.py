"""`sample_smc`, against posteriors and marginal likelihoods that are known exactly."""

import warnings

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import integrate, special, stats

import leapjet as lj
from leapjet.target import tempered
from tests.forward import REFERENCE, assert_same_layout
from tests.models import evidence
from tests.oracle import without_compilers

# A run of 1,000 particles on these small models has an error of 0.05 at most, so this is over three
# standard errors for the mean of two.
EVIDENCE = 0.12


def smc(model, draws=1000, chains=2, seed=1, **options):
    return lj.sample_smc(
        draws, model=model, chains=chains, random_seed=seed, progressbar=False, **options
    )


def quiet(*arguments, **options):
    with warnings.catch_warnings(action="error"):
        return smc(*arguments, **options)


def log_evidence(fit):
    return fit.sample_stats["log_marginal_likelihood"].values[:, -1]


def assert_follows(draws, distribution):
    # The draws are not quite independent, so the level is strict.
    assert stats.kstest(np.ravel(draws), distribution.cdf).pvalue > 1e-5


@pytest.fixture(scope="module")
def rates():
    with pm.Model(coords={"site": ["a", "b"]}) as model:
        rate = pm.Gamma("rate", 3, 1, dims="site")
        pm.Deterministic("total", rate.sum())
        pm.Poisson("y", rate, observed=pm.Data("counts", [14, 0], dims="site"), dims="site")
    return model


def check_known(name, seed, chains):
    known = evidence.KNOWN[name]()
    fit = quiet(known.model, 2000, chains, seed)
    assert abs(log_evidence(fit) - known.log_evidence).max() < 0.2
    assert abs(known.event(fit.posterior).mean(axis=1) - known.share).max() < 0.05


@pytest.mark.parametrize("name", ["mixture", "regression"])
def test_one_run_gets_the_weights_and_the_evidence_in_20_dimensions(name):
    check_known(name, 0, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("name", evidence.KNOWN)
def test_every_run_at_the_defaults_gets_them(name, seed):
    check_known(name, seed, None)


@pytest.mark.parametrize(
    "precision", ["float64", pytest.param("float32", marks=pytest.mark.exhaustive)]
)
def test_a_constrained_variable_has_its_posterior_and_evidence(rates, precision):
    fit = quiet(rates, precision=precision)
    assert_follows(fit.posterior["rate"].sel(site="a"), stats.gamma(17, scale=0.5))
    assert_follows(fit.posterior["rate"].sel(site="b"), stats.gamma(3, scale=0.5))
    expected = stats.nbinom(3, 0.5).logpmf([14, 0]).sum()
    assert log_evidence(fit).mean() == pytest.approx(expected, abs=EVIDENCE)


def test_a_seed_repeats_on_any_number_of_threads_and_chains(rates):
    first, again, other = smc(rates, 101), smc(rates, 101, 3, cores=1), smc(rates, 101, seed=2)
    np.testing.assert_array_equal(first.posterior["rate"], again.posterior["rate"][:2])
    assert len({*log_evidence(first), *log_evidence(again), *log_evidence(other)}) == 5


def test_the_size_of_a_batch_changes_nothing(rates, monkeypatch):
    whole = smc(rates, 101)
    monkeypatch.setattr(tempered, "CACHED_ENTRIES", 1)
    np.testing.assert_allclose(smc(rates, 101).posterior["rate"], whole.posterior["rate"], 1e-6)


def test_the_result_is_laid_out_as_pymcs_and_can_be_saved(rates, tmp_path, capsys):
    options = {"idata_kwargs": {"log_likelihood": True, "include_transformed": True}}
    with without_compilers(), warnings.catch_warnings(action="ignore"):
        theirs = pm.sample_smc(
            20,
            model=rates,
            chains=2,
            cores=1,
            progressbar=False,
            compute_convergence_checks=False,
            **options,
            **REFERENCE,
        )
    ours = lj.sample_smc(
        20,
        pm.smc.MH,
        model=rates,
        chains=2,
        random_seed=1,
        threshold=0.9,
        compute_convergence_checks=False,
        **options,
    )
    assert "2/2 runs done" in capsys.readouterr().out
    ours.to_netcdf(tmp_path / "fit.nc")
    found, expected = ours.sample_stats, theirs.sample_stats
    assert set(expected.data_vars) <= set(found.data_vars)
    assert set(expected.attrs) <= set(found.attrs)
    assert found.attrs["threshold"] == 0.9
    assert (np.diff(found["beta"], prepend=0) > 0).all()
    assert (
        np.isfinite(found["log_marginal_likelihood"].values) == (found["beta"].values == 1)
    ).all()
    assert_same_layout(ours.drop_nodes("sample_stats"), theirs.drop_nodes("sample_stats"))


def test_where_the_likelihood_is_zero_the_prior_counts_for_nothing():
    """Particles that all began at the initval, as PyMC's do, would give another evidence."""
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("top", 2, 1, initval=9), observed=[0.5, 3.0, 1.0])
    fit = quiet(model)
    assert_follows(fit.posterior["top"], stats.pareto(5, scale=3))
    assert log_evidence(fit).mean() == pytest.approx(np.log(2 / 5 / 3**5), abs=EVIDENCE)


def test_draws_that_a_transform_excludes_are_left_out_with_a_warning():
    with pm.Model() as model:
        pm.Normal("pair", shape=2, transform=pm.distributions.transforms.ordered)
    with pytest.warns(UserWarning, match=r"In [45]\d% of the prior's draws, 'pair'"):
        fit = smc(model)
    assert_follows(fit.posterior["pair"].diff("pair_dim_0"), stats.halfnorm(scale=2**0.5))
    assert log_evidence(fit).mean() == pytest.approx(-np.log(2), abs=EVIDENCE)


def test_runs_that_disagree_give_a_warning():
    """Half the mass lies in a spike that few runs find."""
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("spike", pt.log1p(2000 * pt.exp(-(((x - 0.3) / 1e-3) ** 2))))
    with pytest.warns(UserWarning, match=r"runs of SMC disagree.*likelihoods range.*rhat.* in 'x'"):
        smc(model, 100, 16)


def test_given_particles_serve_a_prior_that_cannot_be_drawn():
    with pm.Model() as model:
        pm.Normal("y", pm.CustomDist("x", logp=lambda x: -x * x / 2), observed=1.0)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(lj.LeapjetError, match=r"(?s)'x'.*start"),
    ):
        smc(model, 10)
    fit = quiet(model, start={"x": np.random.default_rng(0).normal(size=1000)})
    assert_follows(fit.posterior["x"], stats.norm(0.5, 0.5**0.5))
    assert log_evidence(fit).mean() == pytest.approx(stats.norm(0, 2**0.5).logpdf(1), abs=EVIDENCE)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pm.HalfFlat("x"), "'x' is improper"),
        (lambda: pm.Poisson("x", 3), r"discrete 'x'.*pm\.sample_smc"),
        (lambda: pm.Potential("p", pt.where(pm.Normal("x") > 9, 0, -np.inf)), "of 'p' is -inf"),
        (lambda: pm.Potential("p", pm.Normal("x") ** 2), "probably improper"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_by_name(build, message):
    with pm.Model() as model:
        build()
    with pytest.raises(lj.LeapjetError, match=message):
        smc(model, 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1}, "threshold must lie"),
        ({"treshold": 0.5}, "no argument 'treshold'"),
        ({"draws": 1}, "draws must be"),
        ({"draws": 10**9}, "memory"),
        ({"kernel": dict}, "kernel="),
        ({"return_inferencedata": False}, "DataTree"),
        ({"start": {"rate": np.ones((1000, 2))}}, r"shape \(1000, 2\) for 'rate_log__'"),
        ({"start": [{}]}, "1 entries for 2 chains"),
    ],
)
def test_a_bad_argument_is_named(rates, options, message):
    with pytest.raises(lj.LeapjetError, match=message):
        smc(rates, **options)


def shares():
    counts = [30, 2, 0, 8]
    pm.Multinomial("y", 40, pm.Dirichlet("shares", np.full(4, 0.5)), observed=counts)
    return stats.dirichlet_multinomial.logpmf(counts, np.full(4, 0.5), 40)


def centred_schools():
    y, error = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]], float)
    effect = pm.Normal("effect", pm.Normal("mean", 0, 5), pm.HalfCauchy("scale", 5), shape=8)
    pm.Normal("y", effect, error, observed=y)

    def density(scale):
        covariance = 25 + np.diag(error**2 + scale**2)
        return stats.multivariate_normal.pdf(y, cov=covariance) * stats.halfcauchy.pdf(scale, 0, 5)

    return np.log(integrate.quad(density, 0, 500, epsabs=0)[0])


def vague_rate():
    pm.Poisson("y", pt.exp(pm.Normal("log_rate", 0, 100)), observed=50)
    # The likelihood integrates to 1 / 50, over a range in which the prior is flat.
    return stats.norm(0, 100).logpdf(special.digamma(50)) - np.log(50)


def observed_parent():
    pm.Normal("y", pm.Normal("x", pm.Normal("first", observed=5.0)), observed=5.0)
    return stats.norm.logpdf(5) + stats.norm(0, 2**0.5).logpdf(0)


def named_dims():
    pm.modelcontext(None).add_coord("site", range(2))
    seen = pmd.as_xtensor(xr.DataArray([1.0, 2.0], dims="site"))
    pmd.Normal("y", pmd.math.log(pmd.LogNormal("x", dims="site")), 1, observed=seen)
    return stats.norm(0, 2**0.5).logpdf([1, 2]).sum()


def many_means():
    y = np.random.default_rng(0).normal(size=100)
    pm.Normal("y", pm.Normal("x", shape=100), 2, observed=y)
    return stats.norm(0, 5**0.5).logpdf(y).sum()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "build", [shares, centred_schools, vague_rate, observed_parent, named_dims, many_means]
)
def test_the_evidence_of_other_kinds_of_model(build):
    with pm.Model() as model:
        expected = build()
    assert log_evidence(quiet(model)).mean() == pytest.approx(expected, abs=EVIDENCE)

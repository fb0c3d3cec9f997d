"""Fits with discrete unknowns, against exact posteriors by enumeration."""

import itertools

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from tests.fitting import assert_mean, fit

DRIVERS = pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])


def assert_distribution(draws, values, weights):
    """In the mean, and in the share of each value that is likely enough to be judged."""
    chances = special.softmax(weights)
    assert_mean(draws, chances @ values)
    common = (chances > 0.02) & (chances < 0.98)
    assert_mean(np.asarray(draws)[..., None] == values[common], chances[common])


@DRIVERS
@pytest.mark.quick_every(2)
def test_a_change_point(chain_method):
    rng = np.random.default_rng(0)
    counts, days = np.r_[rng.poisson(4, 25), rng.poisson(2, 15)], np.arange(40)
    with pm.Model() as model:
        day, rates = pm.DiscreteUniform("day", 0, 40), pm.Gamma("rates", 2, 1, shape=2)
        pm.Poisson("y", pm.math.switch(days < day, rates[0], rates[1]), observed=counts)
    # Chains seldom enter or leave the mode in which nothing has changed.
    result = fit(model, 8000, chain_method=chain_method).posterior
    values, before = np.arange(41), np.r_[0, counts.cumsum()]
    shapes, lengths = (
        2 + np.array([before, counts.sum() - before]),
        1 + np.array([values, 40 - values]),
    )
    weights = (special.gammaln(shapes) - shapes * np.log(lengths)).sum(axis=0)
    assert result["day"].dtype == np.int64
    assert_distribution(result["day"], values, weights)
    assert_mean(result["rates"], shapes / lengths @ special.softmax(weights))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chain_method": "vectorized"},
        pytest.param({"precision": "float32"}, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.quick_every(2)
def test_a_thousand_labels(options):
    y = np.random.default_rng(1).normal(np.arange(1000) % 3 == 0, 0.6)
    with pm.Model() as model:
        label = pm.Bernoulli("label", pm.Uniform("share"), shape=1000)
        pm.Normal("y", label, 0.6, observed=y)
    result = fit(model, 500, **options).posterior
    grid = np.linspace(0.001, 0.999, 999)[:, None]
    one, zero = grid * stats.norm.pdf(y, 1, 0.6), (1 - grid) * stats.norm.pdf(y, 0, 0.6)
    chances = special.softmax(np.log(one + zero).sum(axis=1))
    assert_mean(result["share"], chances @ grid[:, 0])
    unsure = np.abs(y - 0.7) < 0.05
    assert_mean(result["label"][..., unsure], chances @ (one / (one + zero))[:, unsure])


@DRIVERS
@pytest.mark.quick_every(2)
def test_coupled_labels_without_a_continuous_unknown(chain_method):
    def energy(z):
        return 0.8 * (z[1:] * z[:-1]).sum() - 0.15 * (z.sum() - 1.0) ** 2

    with pm.Model() as model:
        pm.Potential("coupling", energy(pm.Bernoulli("z", [0.2, 0.5, 0.7, 0.4, 0.6])))
    states = np.array(list(itertools.product([0, 1], repeat=5)))
    weights = stats.bernoulli.logpmf(states, [0.2, 0.5, 0.7, 0.4, 0.6]).sum(1)
    weights += np.array([*map(energy, states)])
    result = fit(model, 1000, chain_method=chain_method)
    assert_mean(result.posterior["z"], special.softmax(weights) @ states)
    drawn = result.posterior["z"].values @ 2 ** np.arange(4, -1, -1)
    np.testing.assert_allclose(result.sample_stats["lp"], weights[drawn])


@pytest.mark.exhaustive
@DRIVERS
def test_a_population_without_an_upper_bound(chain_method):
    caught = np.array([310, 290, 330])
    with pm.Model() as model:
        pm.Binomial("y", pm.Poisson("size", 1000), pm.Beta("p", 30, 70), observed=caught)
    values = np.arange(330, 2000)
    weights = stats.poisson.logpmf(values, 1000)
    weights += sum(special.gammaln(values + 1) - special.gammaln(values - k + 1) for k in caught)
    weights += special.betaln(30 + caught.sum(), 70 + 3 * values - caught.sum())
    size = fit(model, 1000, chain_method=chain_method).posterior["size"]
    mean = special.softmax(weights) @ values
    assert_mean(size, mean)
    assert_mean((size - mean) ** 2, special.softmax(weights) @ (values - mean) ** 2)


def test_missing_counts_are_imputed():
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[3, np.nan, 6, np.nan, 4])
    values = np.arange(60)
    drawn = fit(model, 1000).posterior["y_unobserved"][..., 1]
    assert_distribution(drawn, values, stats.nbinom.logpmf(values, 15, 4 / 5))


def test_counts_with_a_fixed_sum_move():
    with pm.Model() as model:
        pm.Normal("y", pm.Multinomial("z", 8, [0.2, 0.3, 0.5])[0], 2, observed=5)
    z, values = fit(model, 1000).posterior["z"], np.arange(9)
    assert (z.sum("z_dim_0") == 8).all()
    weights = stats.binom.logpmf(values, 8, 0.2) + stats.norm.logpdf(5, values, 2)
    assert_distribution(z[..., 0], values, weights)

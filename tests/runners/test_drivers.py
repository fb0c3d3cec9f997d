"""Both drivers and each metric, on posteriors that are known exactly."""

from functools import cache

import jax
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

from leapjet.inference.chain import ChainState
from leapjet.runners import drivers
from tests.fitting import assert_mean, assert_normal, exact_means, fit, shared_grouped

WIDTHS = np.array([0.1, 1.0, 10.0, 1.0])
COVARIANCE = (0.95 + 0.05 * np.eye(4)) * np.outer(WIDTHS, WIDTHS)


@cache
def targets():
    with pm.Model() as model:
        pm.MvNormal("correlated", np.arange(4.0), COVARIANCE)
        pm.StudentT("heavy", nu=5, mu=1, sigma=2)
        pm.Beta("bounded", 0.8, 3)
    return model


@pytest.mark.parametrize("metric", ["diag", "low_rank", "auto"])
@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
@pytest.mark.quick_every(3)
def test_known_moments_and_tails_are_recovered(chain_method, metric):
    posterior = fit(targets(), 3000, chain_method=chain_method, metric=metric).posterior
    x = posterior["correlated"].values - np.arange(4.0)
    assert_mean(x, 0)
    assert_mean(x[..., :, None] * x[..., None, :], COVARIANCE)
    exact = {"heavy": stats.t(5, 1, 2), "bounded": stats.beta(0.8, 3)}
    for name, law in exact.items():
        assert_mean(posterior[name], law.mean())
    assert_mean(posterior["bounded"] ** 2, exact["bounded"].moment(2))
    pairs = [(posterior[n].values, law) for n, law in exact.items()] + [(x[..., 1], stats.norm())]
    for draws, law in pairs:
        levels = np.array([0.01, 0.05, 0.5, 0.95, 0.99])
        assert_mean(draws[..., None] < law.ppf(levels), levels)
    assert (posterior.attrs["metric_rank"] > 0) == (metric != "diag")


@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
def test_a_seed_repeats_a_run_whatever_the_chunks(chain_method, monkeypatch):
    expected = fit(shared_grouped(), 60, chain_method=chain_method)
    lengths = np.random.default_rng(0)
    steps = property(lambda self: int(lengths.integers(1, 30)), lambda self, value: None)
    monkeypatch.setattr(drivers.Pace, "steps", steps, raising=False)
    xr.testing.assert_equal(fit(shared_grouped(), 60, chain_method=chain_method), expected)


def test_threads_change_no_draw_and_chains_differ():
    expected = fit(shared_grouped())
    xr.testing.assert_equal(fit(shared_grouped(), chain_method="sequential"), expected)
    xr.testing.assert_equal(fit(shared_grouped(), cores=3), expected)
    assert len(np.unique(expected.posterior["width"][:, -1])) == 4
    assert not fit(shared_grouped(), random_seed=2).posterior.equals(expected.posterior)


def test_chains_spread_over_several_devices(monkeypatch):
    devices, placed = jax.devices("cpu")[1:], []
    asking = ChainState.has_work

    def has_work(chains, *others):
        placed.append(chains.draws)
        return asking(chains, *others)

    monkeypatch.setattr(ChainState, "has_work", has_work)
    result = fit(shared_grouped(), 500, chains=5, device=devices)
    assert {shard.device for shard in placed[-1].addressable_shards} == set(devices)
    assert {shard.data.shape for shard in placed[-1].addressable_shards} == {(2,)}
    assert len(np.unique(result.posterior["width"][:, -1])) == 5
    assert_normal(result.posterior["mean"], *exact_means(shared_grouped()))

"""Many short chains, in groups that share a start, on draws whose truth is known."""

import logging

import arviz as az
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leapjet.config import SampleConfig
from leapjet.results import convergence
from leapjet.results.diagnostics import nested_rhat
from tests.fitting import assert_normal, exact_means, fit, shared_grouped
from tests.results.synthetic import correlated, result

SUPERCHAINS = 4


def troubles(values, superchains=SUPERCHAINS):
    made, graphs = result({"x": values})
    if superchains:
        made["posterior"].attrs["superchains"] = superchains
    return convergence.troubles(made, graphs)


@given(st.integers(0, 999), st.floats(0, 0.99), st.integers(10, 300), st.integers(2, 5))
def test_nested_rhat_equals_arvizs(seed, memory, draws, count):
    values = np.exp(correlated(np.random.default_rng(seed), (3 * count, draws), memory))
    expected = az.rhat_nested(values, superchain_ids=np.arange(3 * count) % count)
    np.testing.assert_allclose(nested_rhat(values[None], count), expected, rtol=1e-5)


def test_sound_short_chains_pass_only_if_they_shared_their_starts():
    values = correlated(np.random.default_rng(0), (16, 250), 0.65)
    assert troubles(values) == []
    assert troubles(values, None) == ["an R-hat above 1.01", "under 100 effective draws a chain"]


@pytest.mark.parametrize(("chains", "draws", "count"), [(16, 250, 4), (70, 60, 8), (256, 30, 16)])
def test_chains_that_remember_their_start_are_found(chains, draws, count):
    values = np.random.default_rng(1).normal(size=(chains, draws, 80))
    assert troubles(values, count) == []
    values[:, :, 57] += np.linspace(-0.35, 0.35, count)[np.arange(chains) % count, None]
    assert "an R-hat above 1.01" in troubles(values, count)


def test_modes_that_divide_every_superchain_alike_are_found():
    values = np.random.default_rng(2).normal(size=(16, 250))
    values[:SUPERCHAINS] += 9
    assert nested_rhat(values[None], SUPERCHAINS) < 1.01
    assert troubles(values) == ["chains in separate modes"]


def test_a_drift_that_all_chains_share_is_found():
    values = np.random.default_rng(3).normal(size=(16, 250)) + np.linspace(0, 1.5, 250)
    assert troubles(values) == ["under 100 effective draws a superchain"]


def test_many_vectorised_chains_share_starts_and_then_part(caplog):
    many = {"chains": 16, "chain_method": "vectorized"}
    starts = fit(shared_grouped(), 0, tune=0, **many).sampler["position"].values
    np.testing.assert_array_equal(starts, np.tile(starts[:SUPERCHAINS], (4, 1)))
    assert len(np.unique(starts[:, 0])) == SUPERCHAINS
    with caplog.at_level(logging.INFO, "pymc"):
        posterior = fit(shared_grouped(), 90, compute_convergence_checks=True, **many).posterior
    assert not caplog.text
    assert posterior.attrs["superchains"] == SUPERCHAINS
    assert len(np.unique(posterior["width"][:, -1])) == 16
    assert_normal(posterior["mean"], *exact_means(shared_grouped()))


@pytest.mark.parametrize(
    "change",
    [{"chains": 15}, {"chain_method": "parallel"}, {"initvals": [{}] * 16}, {"init": "map"}],
)
def test_other_chains_keep_their_own_starts(change):
    config = SampleConfig.from_arguments(**{"chains": 16, "chain_method": "vectorized"} | change)
    assert config.superchains == config.chains

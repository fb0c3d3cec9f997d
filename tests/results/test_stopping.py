"""`sample(target_ess=...)` ends where its draws alone say."""

import warnings
from contextlib import closing
from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import leapjet as lj
from leapjet.api import sampling
from leapjet.options.proposals import PROPOSALS
from leapjet.results import storage
from leapjet.runners.loop import run_chains
from tests.fitting import QUIET, assert_normal, exact_means, fit, shared_grouped

FREE = ["mean", "width"]


def to_target(target_ess, draws=None, **arguments):
    return fit(shared_grouped(), draws, target_ess=target_ess, **arguments)


def assert_reached(result, names, target_ess):
    draws = result.posterior.to_dataset()[names]
    for ess in (
        az.ess(draws),
        az.ess(draws, method="tail"),
        az.ess(draws, method="tail", prob=0.05),
    ):
        assert min(ess[name].min() for name in names) >= target_ess
    assert max(az.rhat(draws)[name].max() for name in names) < 1.01


def assert_same_draws(found, expected):
    for group in ("posterior", "sample_stats", "sampler"):
        xr.testing.assert_equal(found[group].to_dataset(), expected[group].to_dataset())


def in_blocks_of(rows, *arguments, interrupt_at=np.inf):
    with closing(run_chains(*arguments)) as blocks:
        for part in (part for block in blocks for part in block.split(rows)):
            if (
                not part.tuning
                and part.draws
                and part.first_draw + part.draws.length > interrupt_at
            ):
                if part.first_draw < interrupt_at:
                    yield next(part.split(interrupt_at - part.first_draw))
                raise KeyboardInterrupt
            yield part


@pytest.mark.parametrize(
    "method", ["parallel", pytest.param("vectorized", marks=pytest.mark.exhaustive)]
)
def test_a_run_reaches_its_target_and_ends_there_whatever_its_blocks(method, monkeypatch):
    result = to_target(1500, chain_method=method)
    assert_reached(result, FREE, 1500)
    assert_normal(result.posterior["mean"], *exact_means(shared_grouped()))
    length = result.posterior.sizes["draw"]
    # NUTS makes over half an effective draw in each here, and a run overshoots by under twice.
    assert 4 * length < 4 * 1500
    assert_same_draws(result, fit(shared_grouped(), length, chain_method=method))
    monkeypatch.setattr(sampling, "run_chains", partial(in_blocks_of, 37))
    assert_same_draws(to_target(1500, chain_method=method, cores=1), result)


@pytest.mark.exhaustive
def test_every_entry_of_a_large_variable_reaches_the_target():
    with pm.Model() as model:
        pm.StudentT("effect", 5, shape=150)
        pm.Bernoulli("switch", 0.3)
        pm.Bernoulli("certain", 1.0)
    assert_reached(fit(model, None, target_ess=500), ["effect", "switch"], 500)


def test_a_short_run_goes_on_to_confirm_its_target():
    result = to_target(150)
    length = result.posterior.sizes["draw"]
    assert 500 <= length < 1000
    assert_reached(result, FREE, 150)
    # The user's cap ends the confirmation, which is no shortfall.
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert to_target(150, length - 1).posterior.sizes["draw"] == length - 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(("share", "width"), [(0.1, 10), (0.03, 10)])
def test_a_target_misses_a_tail_no_more_often_than_a_usual_fit(share, width):
    with pm.Model() as model:
        pm.NormalMixture("x", [1 - share, share], 0, [1, width])
    sd = np.sqrt(1 - share + share * width**2)
    with warnings.catch_warnings(action="ignore"):
        early, usual = (
            sum(
                fit(model, None, random_seed=s, **own).posterior["x"].std() < sd / 2
                for s in range(100)
            )
            for own in ({"target_ess": 400}, {})
        )
    # Two standard errors of the difference between two small counts.
    assert early - usual <= 2 * np.sqrt(early + usual)


def test_free_variables_that_are_not_kept_are_judged_too():
    whole, part = to_target(1500), to_target(1500, var_names=["width"])
    expected = whole.posterior.to_dataset()[["width"]]
    xr.testing.assert_equal(part.posterior.to_dataset(), expected)


@pytest.mark.parametrize(("cap", "facts"), [(150, r"ESS is \d+ in '"), (0, "few"), (5, "few")])
def test_the_cap_ends_a_run_with_a_warning(cap, facts):
    with pytest.warns(UserWarning, match=f"its cap, at {cap} draws.*target_ess=5000.*{facts}"):
        result = to_target(5000, cap)
    assert result.posterior.sizes["draw"] == cap


def test_chains_that_disagree_never_reach_a_target():
    with pm.Model() as model:
        pm.NormalMixture("x", [0.5, 0.5], [-30, 30], 1)
    with pytest.warns(UserWarning, match=r"its cap.*R-hat is 1\.[1-9]\d* in 'x'"):
        fit(model, 300, target_ess=1, initvals=[{"x": -30}, {"x": 30}])


def test_a_lack_of_memory_ends_a_run_and_keeps_its_draws(monkeypatch):
    allocate = storage.allocate

    def scarce(forms, *others):
        if forms["width"][0][1] > 200:
            raise MemoryError
        return allocate(forms, *others)

    monkeypatch.setattr(storage, "allocate", scarce)
    with pytest.warns(UserWarning, match="end of the memory, at 200 draws.*store="):
        result = to_target(10**6)
    assert_same_draws(result, fit(shared_grouped(), 200))


def test_a_store_resumes_to_the_same_end(tmp_path, monkeypatch):
    expected, path = to_target(1500), tmp_path / "run"
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="first 259 draws"):
        patch.setattr(sampling, "run_chains", partial(in_blocks_of, 37, interrupt_at=259))
        to_target(1500, store=path)
    for _ in range(2):
        assert_same_draws(to_target(1500, store=path), expected)
    assert_same_draws(to_target(2500, store=path), to_target(2500))
    xr.testing.assert_equal(to_target(1500, store=path).posterior, expected.posterior)


@pytest.mark.exhaustive
def test_a_run_with_independence_proposals_ends_at_its_target_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(PROPOSALS), "least_cost", 0)
    monkeypatch.setitem(vars(PROPOSALS), "setup_cost", 0)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", shape=3), observed=[1.0, 2.0, 3.0])
    expected = fit(model, None, target_ess=1500)
    assert expected.posterior.attrs["kernel"] == "nuts+independence"
    assert_reached(expected, ["x"], 1500)
    with pytest.warns(UserWarning, match="its cap"):
        fit(model, 133, target_ess=1500, store=tmp_path)
    assert_same_draws(fit(model, None, target_ess=1500, store=tmp_path), expected)


def test_the_progress_shows_the_ess(capsys):
    length = to_target(800, tune=100, progressbar=True).posterior.sizes["draw"]
    last = capsys.readouterr().out.splitlines()[-1]
    assert f"{100 + length}/{100 + length} draws" in last
    assert "/800, R-hat 1.00" in last


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        pytest.param({"chain_method": "vectorized"}, marks=pytest.mark.exhaustive),
        pytest.param({"engine": "numpyro"}, marks=pytest.mark.exhaustive),
    ],
)
def test_each_of_many_fits_runs_to_the_target(arguments):
    datasets = [{"seen": np.full(12, value)} for value in (0.0, 3.0)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        fits = lj.sample_many(
            shared_grouped(), datasets, target_ess=900, random_seed=1, **QUIET, **arguments
        )
    for result in fits:
        assert_reached(result, FREE, 900)
        assert result.posterior.sizes["draw"] < 1500

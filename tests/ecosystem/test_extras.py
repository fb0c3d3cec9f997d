import functools

import numpy as np
import pymc as pm
from pymc_extras.marginal import marginalize, recover
from scipy import stats

import leapjet as lj
from leapjet.api import routing
from tests.fitting import assert_mean
from tests.test_manual import DOCS, SNIPPET


def test_a_marginal_model_is_fitted_and_its_labels_are_recovered(monkeypatch):
    seen = np.array([-1.2, 0.4, 1.1, 2.5, 3.3])
    with pm.Model() as model:
        weight = pm.Beta("weight", 2, 2)
        pm.Normal("y", 2 * pm.Bernoulli("label", weight, shape=5), observed=seen)
    marginal = marginalize(model, ["label"])
    calls, ours = [], lj.sample_posterior_predictive
    spy = functools.wraps(ours)(lambda *args, **kwargs: calls.append(1) or ours(*args, **kwargs))
    monkeypatch.setitem(routing.OURS, "sample_posterior_predictive", spy)
    with lj.as_default(fallback=False):
        fit = pm.sample(model=marginal, random_seed=1, progressbar=False)
        fit = recover(fit, model=marginal, random_seed=1)
    assert calls == [1]
    grid = np.linspace(0, 1, 2001)[:, None]
    one, zero = grid * stats.norm.pdf(seen, 2), (1 - grid) * stats.norm.pdf(seen)
    mass = stats.beta.pdf(grid, 2, 2) * (one + zero).prod(axis=1, keepdims=True)
    assert_mean(fit.posterior["weight"], (mass * grid).sum() / mass.sum())
    assert_mean(fit.posterior["label"], (mass * one / (one + zero)).sum(axis=0) / mass.sum())


def test_the_manuals_approximations_find_a_normal_posterior():
    seen = np.array([[0.5, 2.0], [1.5, -1.0], [1.0, 0.0]])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", shape=2), observed=seen)
    snippets = SNIPPET.finditer((DOCS / "fitting.md").read_text("utf-8"))
    (code,) = [snippet["code"] for snippet in snippets if snippet["platform"] == "ecosystem"]
    names = {"pm": pm, "lj": lj, "model": model}
    exec(code, names)
    for method in ("advi", "laplace", "pathfinder"):
        draws = names[method].posterior["mean"].stack(sample=("chain", "draw"))
        # A fifth of the posterior's standard deviation leaves room for the noise of ADVI's steps.
        np.testing.assert_allclose(draws.mean("sample"), seen.sum(0) / 4, atol=0.1, err_msg=method)
        np.testing.assert_allclose(draws.std("sample"), 0.5, atol=0.1, err_msg=method)

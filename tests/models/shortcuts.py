"""Posteriors that a shortcut could get wrong. Each of CHECKS asserts the right outcome."""

import logging
import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

import leapjet as lj

CHECKS = {}
QUIET = {"random_seed": 1, "progressbar": False}
SMALL = {"draws": 500, "chains": 2, "compute_convergence_checks": False, **QUIET}
Y = np.array([1.0, 2.0, 3.0, 4.0])


def check(fn):
    CHECKS[fn.__name__] = fn
    return fn


def _fit(call, **arguments):
    """The result of `call`, and what it has warned of, in Python or on PyMC's logger."""
    told, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: told.append(record.getMessage())
    logging.getLogger("pymc").addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit = call(progressbar=False, **arguments)
    finally:
        logging.getLogger("pymc").removeHandler(handler)
    return fit, told + [str(w.message) for w in caught if w.category is UserWarning]


def _sd(grid, log_density):
    weights = special.softmax(log_density)
    return np.sqrt(weights @ (grid - weights @ grid) ** 2)


def _outliers(residual):
    return np.logaddexp(
        np.log(0.9) + stats.norm.logpdf(residual), np.log(0.1) + stats.norm.logpdf(residual, 0, 10)
    )


def _share_of_spike(precision, pull, weight, spike, slab):
    """The posterior weight of N(0, spike² I) beside N(0, slab² I), under a normal likelihood."""
    found = []
    for share, scale in ((weight, spike), (1 - weight, slab)):
        inner = precision + np.eye(len(pull)) / scale**2
        fit = pull @ np.linalg.solve(inner, pull) - np.linalg.slogdet(inner * scale**2)[1]
        found.append(np.log(share) + fit / 2)
    return special.softmax(found)[0]


def _assert_least_squares(draws, design, outcome, sd):
    """The draws' mean is within half a posterior sd of the fit. The priors hardly count."""
    shift = design @ (draws.mean(0) - np.linalg.lstsq(design, outcome)[0]) / sd
    assert np.linalg.norm(shift) < 0.5, f"the mean is {np.linalg.norm(shift):.1f} posterior sd off"


def _or_refused(call):
    """The result of `call`, or None if leapjet refuses it."""
    try:
        result = call()
    except lj.LeapjetError:
        return None
    return None if isinstance(result, lj.LeapjetError) else result


@check
def a_group_of_one_row_under_outliers():
    """Beside an intercept, a lone row's group keeps its wide tails, or a warning comes."""
    rng, groups = np.random.default_rng(0), 30
    group = np.r_[0, np.repeat(np.arange(1, groups), 150)]
    y = rng.normal(size=len(group)) * np.where(rng.random(len(group)) < 0.1, 10, 1)
    y[0] = 0
    with pm.Model():
        mean = (pm.Normal("a", 0, 30) + pm.Normal("b", 0, 30, shape=groups))[group]
        parts = [pm.Normal.dist(mean, 1), pm.Normal.dist(mean, 10)]
        pm.Mixture("y", [0.9, 0.1], parts, observed=y)
        grid = np.linspace(-100, 100, 20001)
        right = _sd(
            grid, _outliers(grid) + stats.norm.logpdf(grid, 0, 30 * np.sqrt(1 + 1 / groups))
        )
        for seed in range(4):
            fit, told = _fit(lj.sample, random_seed=seed)
            draws = fit.posterior
            got = float((draws["a"] + draws["b"][..., 0]).std())
            assert told or got > 0.6 * right, (
                f"{draws.attrs['kernel']}: sd {got:.2f}, not {right:.2f}"
            )


@check
def a_narrow_peak_without_mass():
    """A spike that holds 2% of the mass does not get all of the draws, unless a warning comes."""
    rng, rows, size = np.random.default_rng(0), 12_000, 12
    x, weak = rng.normal(size=(rows, 5)), 0.003 * rng.normal(size=(rows, size))
    y = rng.random(rows) < 0.5
    share = _share_of_spike(weak.T @ weak / 4, weak.T @ (y - 0.5), 0.02, 0.1, 1)
    assert share < 0.05, "the oracle"
    with pm.Model():
        parts = [pm.MvNormal.dist(np.zeros(size), s**2 * np.eye(size)) for s in (0.1, 1)]
        block = pm.Mixture("block", [0.02, 0.98], parts)
        pm.Bernoulli("y", logit_p=x @ pm.Normal("b", shape=5) + weak @ block, observed=y)
        fit, told = _fit(lj.sample, random_seed=1)
    got = (np.linalg.norm(fit.posterior["block"], axis=-1) < 0.8).mean()
    kernel = fit.posterior.attrs["kernel"]
    assert told or got < 0.3, f"{kernel}: {got:.0%} of the draws in the spike, not {share:.0%}"


@check
def stopping_before_the_tail_is_seen():
    """`target_ess` does not end in silence with under half of the posterior's spread."""
    grid = np.linspace(-150, 150, 30001)
    right = _sd(grid, _outliers(grid) + stats.norm.logpdf(grid, 0, 30))
    with pm.Model():
        pm.NormalMixture(
            "y", [0.9, 0.1], pt.stack([pm.Normal("x", 0, 30)] * 2), [1, 10], observed=0.0
        )
        for seed in range(16):
            fit, told = _fit(lj.sample, random_seed=seed, target_ess=400)
            x = fit.posterior["x"].values
            assert told or x.std() > right / 2, (
                f"{x.shape[1]} draws: sd {x.std():.2f}, not {right:.2f}"
            )


@check
def clock_drift_from_a_million_timestamps():
    """A clock's lag and drift, from Unix seconds with 1 ms of jitter, have the exact posterior."""
    rng, rows, sd = np.random.default_rng(0), 1_000_000, 1e-3
    elapsed = np.sort(rng.uniform(0, 86400, rows))
    sent = 1.7e9 + elapsed
    got = sent + 0.02 + 1e-6 * elapsed + sd * rng.normal(size=rows)
    with pm.Model():
        lag, drift = pm.Normal("lag", 0, 1), pm.Normal("drift", 0, 1e-4)
        mean = pm.Data("sent", sent) + lag + drift * pm.Data("elapsed", elapsed)
        pm.Normal("y", mean, sd, observed=pm.Data("got", got))
        fit = lj.sample(**SMALL).posterior
    draws = np.c_[fit["lag"].values.ravel(), fit["drift"].values.ravel()]
    _assert_least_squares(draws, np.c_[np.ones(rows), elapsed], got - sent, sd)


@check
def a_custom_density_reads_a_changed_variable():
    """A second fit uses what a CustomDist's logp now reads, as pm.sample does."""
    settings = {"noise": 1.0}

    def logp(value, mean):
        return pm.logp(pm.Normal.dist(mean, settings["noise"]), value)

    with pm.Model():
        pm.CustomDist("y", pm.Normal("m", 0, 100), logp=logp, observed=Y)
        lj.sample(**SMALL)
        settings["noise"] = 10.0
        sd = float(lj.sample(**SMALL).posterior["m"].std())
    assert 4 < sd < 6, f"sd {sd}, not 5"


@check
def a_predictor_changed_in_place():
    """After an array of the model is rescaled in place, a fit uses the values that PyMC does."""
    x = Y / 2.5  # not uniform: PyTensor remembers that a constant is all ones
    with pm.Model():
        pm.Normal("y", pm.Normal("m", 0, 100) * x, 1, observed=Y)
        lj.sample(**SMALL)
        x *= 10
        fit = _or_refused(lambda: lj.sample(**SMALL))
    assert fit is None or abs(fit.posterior["m"].mean() - 0.25) < 0.05, float(
        fit.posterior["m"].mean()
    )

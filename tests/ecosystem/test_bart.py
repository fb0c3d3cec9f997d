import numpy as np
import pymc as pm
import pymc_bart as pmb
import pytest

import leapjet as lj


def test_bart_goes_to_pymc_with_one_warning_or_is_refused():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (80, 1))
    truth = 4 * np.sign(x[:, 0])
    y = rng.normal(truth, 0.5)
    with pm.Model():
        pm.Normal("y", pmb.BART("curve", x, y, m=10), 0.5, observed=y)
        with (
            lj.as_default(fallback=False),
            pytest.raises(lj.LeapjetError, match=r"'curve'.*PGBART"),
        ):
            pm.sample()
        with lj.as_default():
            with pytest.warns(UserWarning, match=r"(?s)leapjet cannot serve.*PGBART") as caught:
                fit = pm.sample(100, tune=100, chains=1, random_seed=1, progressbar=False)
            predicted = pm.sample_posterior_predictive(fit, random_seed=1, progressbar=False)
    assert sum("leapjet" in str(warning.message) for warning in caught) == 1
    # The step is 8 high, so a curve that ignored x would be off by 4.
    for draws in (fit.posterior["curve"], predicted.posterior_predictive["y"]):
        assert np.abs(draws.mean(("chain", "draw")) - truth).mean() < 1

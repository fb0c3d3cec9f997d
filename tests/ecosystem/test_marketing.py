import numpy as np
import pandas as pd
from pymc_marketing.mmm import MMM, GeometricAdstock, LogisticSaturation

import leapjet as lj


def test_a_media_mix_model_is_checked_fitted_and_predicted():
    rng = np.random.default_rng(0)
    weeks = pd.date_range("2020-01-06", periods=80, freq="W-MON")
    spend = pd.DataFrame({"week": weeks, "tv": rng.uniform(size=80), "radio": rng.uniform(size=80)})
    truth = 1 + 2 * np.tanh(1.5 * spend["tv"]) + 0.5 * np.tanh(spend["radio"])
    sales = (truth + rng.normal(0, 0.1, 80)).rename("y")
    model = MMM(
        date_column="week",
        channel_columns=["tv", "radio"],
        adstock=GeometricAdstock(l_max=4),
        saturation=LogisticSaturation(),
    )
    with lj.as_default(fallback=False, tune=None):
        prior = model.sample_prior_predictive(spend, sales, samples=20, random_seed=1)
        fit = model.fit(spend, sales, draws=300, tune=1000, random_seed=1, progressbar=False)
        predicted = model.sample_posterior_predictive(spend, random_seed=1, progressbar=False)
    assert fit.posterior.attrs["engine"] == "leapjet"
    assert fit.posterior.attrs["tuning_steps"] < 1000
    assert prior["y"].sizes["date"] == 80
    # The model works on sales over their maximum. Its mean must be nearer the truth than the data.
    error = predicted["y"].mean("sample").values * sales.max() - truth
    assert np.sqrt((error**2).mean()) < 0.07

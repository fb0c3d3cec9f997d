"""`invalid="mask"`: NaN in just the entries that an invalid parameter reaches."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import leapjet as lj

X = np.arange(4.0)
# The largest rate that NumPy draws from is 9.2e18.
LOG_LARGEST_RATE = np.log(2.0**63)


def masked_prior(model, draws=400, **options):
    with pytest.warns(UserWarning, match="is NaN in") as caught:
        found = lj.sample_prior_predictive(
            draws, model, None, 1, False, progressbar=False, invalid="mask", **options
        )
    (warning,) = [each for each in caught if "is NaN in" in str(each.message)]
    assert warning.filename == __file__
    return found, str(warning.message)


def test_a_vague_poisson_regression_loses_only_the_entries_with_absurd_rates():
    with pm.Model() as model:
        slope = pm.Normal("slope", 0, 30)
        y = pm.Poisson("y", pt.exp(slope * X), observed=[1, 2, 4, 9])
        pm.Poisson("apart", 3.0)
        pm.Deterministic("moved", pt.concatenate([y[::-1], y[[0]]]) > 1)
        pm.Deterministic("total", y.sum())
        pm.Normal("child", y, 1)
    with pytest.raises(lj.LeapjetError, match=r"(?s)Cannot draw 'y'.*invalid=\"mask\""):
        lj.sample_prior_predictive(400, model, random_seed=1, progressbar=False)
    found, message = masked_prior(model)
    log_rate = found["slope"][:, None] * X
    bad = log_rate > LOG_LARGEST_RATE
    assert 0 < bad.sum() < bad.size / 2
    np.testing.assert_array_equal(np.isnan(found["y"]), bad)
    np.testing.assert_array_equal(np.isnan(found["child"]), bad)
    np.testing.assert_array_equal(np.isnan(found["moved"]), bad[:, [3, 2, 1, 0, 0]])
    np.testing.assert_array_equal(np.isnan(found["total"]), bad.any(axis=1))
    assert found["apart"].dtype == np.int64
    rate = np.exp(log_rate[~bad])
    assert (abs(found["y"][~bad] - rate) < 7 * np.sqrt(rate) + 3).all()
    counted = f"'y' is NaN in {bad.any(axis=1).sum()} of 400 draws ({bad.sum()} of 1600 entries)"
    assert counted in message
    assert "Cannot draw 'y'" in message
    assert "'slope'" not in message


def test_cutpoints_out_of_order_mask_an_ordered_probit():
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        cuts = pm.Normal("cuts", [-1, 1], 2, transform=ordered)
        pm.OrderedProbit("y", X / 4, cuts, observed=[0, 1, 2, 1], compute_p=False)
    found, _ = masked_prior(model)
    middle = np.diff(stats.norm.cdf(found["cuts"][:, None] - X[:, None] / 4))[..., 0]
    assert (middle < -1e-3).any()
    assert np.isnan(found["y"][middle < -1e-3]).all()
    assert set(np.unique(found["y"][middle > 0])) == {0, 1, 2}


def test_the_valid_draws_of_a_posterior_predictive_are_those_of_a_call_without_a_fault():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("scale", shape=2), observed=[0.0, 1.0])
    scales = np.random.default_rng(0).normal(1, 1, (700, 2))
    options = {"random_seed": 1, "return_inferencedata": False, "progressbar": False}

    def predicted(scales):
        points = [{"scale": scale} for scale in scales]
        return lj.sample_posterior_predictive(points, model, invalid="mask", **options)["y"][0]

    with warnings.catch_warnings(action="error"):
        sound = predicted(abs(scales))
    with pytest.warns(UserWarning, match=rf"'y' is NaN .*\({(scales < 0).sum()} of 1400"):
        found = predicted(scales)
    np.testing.assert_allclose(found, np.where(scales < 0, np.nan, sound), rtol=1e-12)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["float64", "float32", "mixed"])
def test_masks_pass_through_vectors_mixtures_and_scans(precision):
    with pm.Model() as model:
        a, b, c = (
            pm.Normal(name, 1, 1, shape=shape)
            for name, shape in [("a", (3, 2)), ("b", 2), ("c", ())]
        )
        pm.Dirichlet("shares", a)
        pm.ZeroInflatedPoisson("inflated", 0.5, b)
        pm.Weibull("whole", b, 1)
        pm.AR("series", [0.5], c, init_dist=pm.Normal.dist(), steps=3)
    found, _ = masked_prior(model, precision=precision)
    missing = {name: np.isnan(value) for name, value in found.items()}
    assert (missing["shares"] == (found["a"] < 0).any(axis=-1, keepdims=True)).all()
    assert missing["inflated"].any()
    assert not missing["inflated"][found["b"] > 0].any()
    assert (found["inflated"][(found["b"] < 0) & ~missing["inflated"]] == 0).all()
    assert (missing["whole"] == (found["b"] < 0).any(axis=-1, keepdims=True)).all()
    assert (missing["series"][:, -1] == (found["c"] < 0)).all()


def test_masking_hides_neither_bad_data_nor_a_misspelling():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", shape=2)[pm.Data("group", [0, 2])], observed=[0, 1])
    with pytest.raises(IndexError, match="'group'"):
        lj.sample_prior_predictive(5, model, invalid="mask", progressbar=False)
    with pytest.raises(lj.LeapjetError, match=r"invalid='nan'.*'mask'"):
        lj.sample_prior_predictive(5, model, invalid="nan")

import re

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import truncnorm

from tests.results.synthetic import SHAPE, correlated, said


@pytest.mark.parametrize("reparameterize", [True, False])
def test_a_scale_near_zero_is_named_beside_a_long_vector(reparameterize):
    rng = np.random.default_rng(0)
    tau = np.exp(correlated(rng, SHAPE, 0.8))
    diverging = (tau < 0.4) & (rng.random(SHAPE) < 0.1)
    draws = {"x": rng.normal(size=(*SHAPE, 200)), "tau": tau}
    text = said(draws, reparameterize, positive=["tau"], diverging=diverging)
    assert f"There were {diverging.sum()} divergences" in text
    assert "where 'tau' is below 0.4," in text
    assert "keeps it off zero" in text and "'x" not in text
    assert ("reparameterize=True" in text) != reparameterize


def test_one_entry_is_named_by_its_labels_with_enough_digits():
    rng = np.random.default_rng(0)
    year = 2000 + rng.normal(size=(*SHAPE, 50, 2))
    coords = {"year_0": [f"{{site}} %s [{i}]" for i in range(50)]}
    text = said({"year": year}, coords=coords, diverging=year[..., 37, 1] > 2002.3)
    assert "where 'year[{site} %s [37], 1]' is above 2002.3," in text


def test_a_funnel_in_a_variable_without_bounds_names_what_it_narrows():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("neck")))
    # The sampler cannot enter the neck, which must not be taken for a hard edge.
    neck = truncnorm(-1, np.inf).rvs(SHAPE, rng)
    text = said({"neck": neck}, model=model, diverging=neck < -0.7)
    assert "where 'neck' is below -0.7" in text and "sets the prior of 'x'" in text


@pytest.mark.parametrize(("sign", "side"), [(1, "below -1"), (-1, "above 1")])
def test_a_hard_edge_is_told_from_a_variables_own_bound(sign, side):
    rng = np.random.default_rng(0)
    draws = {"scale": np.abs(rng.normal(size=SHAPE)), "x": rng.normal(size=(*SHAPE, 100))}
    arguments = {"positive": ["scale"], "diverging": rng.random(SHAPE) < 0.3}
    assert "nowhere in particular" in said(draws, **arguments)
    draws["x"][..., 61] = sign * truncnorm(-1, np.inf).rvs(SHAPE, rng)
    text = said(draws, **arguments)
    assert "hard edge: the draws stop" in text and f"'x[61]' is {side}." in text


def test_no_tail_of_many_short_ones_is_taken_for_a_hard_edge():
    rng = np.random.default_rng(0)
    text = said({"x": rng.normal(size=(2, 200, 5000))}, diverging=rng.random((2, 200)) < 0.3)
    assert "nowhere in particular" in text


def test_a_chain_that_sticks_once_is_no_evidence():
    rng = np.random.default_rng(0)
    x, diverging = rng.normal(size=(*SHAPE, 20)), np.zeros(SHAPE, bool)
    x[1, 300:330], diverging[1, 300:330] = x[1, 300], True
    assert "nowhere in particular, though 30 are in one chain" in said(
        {"x": x}, diverging=diverging
    )


@given(
    st.integers(0, 999),
    st.sampled_from([0, 0.9, 0.99]),
    st.sampled_from([0, 0.9, 0.99]),
    st.sampled_from([0.002, 0.02, 0.3]),
    st.sampled_from([1, 10, 100]),
)
def test_scattered_divergences_name_no_variable(seed, memory, runs, rate, size):
    rng = np.random.default_rng(seed)
    draws = {
        "x": correlated(rng, (*SHAPE, size), memory),
        "tau": np.exp(correlated(rng, SHAPE, memory)),
    }
    chance = correlated(rng, SHAPE, runs)
    text = said(draws, positive=["tau"], diverging=chance < np.quantile(chance, rate))
    assert re.match(r"There were \d+ divergences after tuning\. They gather nowhere", text)

"""The steps of a reweighting, on any weights."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from leapjet.inference.smc.tempering import next_rise, systematic


@given(
    st.lists(st.integers(0, 1000), min_size=1, max_size=30).filter(any),
    st.floats(0, 1, exclude_max=True),
)
def test_resampling_keeps_the_order_and_gives_each_particle_its_share(sizes, uniform):
    weights = np.array(sizes) / sum(sizes)
    chosen = systematic(weights, uniform)
    assert (np.diff(chosen) >= 0).all()
    assert weights[chosen].all()
    copies = np.bincount(chosen, minlength=len(weights))
    assert (abs(copies - len(weights) * weights) <= 1 + 1e-9).all()


@given(st.lists(st.floats(-5, 300), min_size=1, max_size=30), st.floats(1e-4, 0.1))
def test_a_rise_is_about_the_largest_that_keeps_the_sample_effective(exponents, divergence):
    below = np.array([0, *-(10.0 ** np.array(exponents))])

    def lost(rise):
        factors = np.exp(rise * below)
        return np.log(np.mean(factors**2) / factors.mean() ** 2)

    rise = next_rise(below, np.full(len(below), 1 / len(below)), divergence, 1)
    assert rise > 0
    assert lost(rise) <= divergence + 1e-12
    assert rise == 1 or lost(1.03 * rise) > divergence - 1e-12

import numpy as np
import pytest

from tests.results.synthetic import SHAPE, correlated, said, troubles

MODES = ["chains in separate modes"]


@pytest.mark.parametrize("stay", [1000, 250])
def test_switched_labels_are_modes_although_their_sum_is_fixed(stay):
    rng = np.random.default_rng(0)
    orders = rng.permuted(np.tile([-4.0, 0, 5], (4, 1000 // stay, 1)), axis=-1)
    means = orders.repeat(stay, axis=1) + 0.2 * correlated(rng, (*SHAPE, 3), 0.92)
    assert troubles({"mean": means}) == MODES


def test_flipped_signs_are_modes_although_the_factors_trade_off_a_little():
    rng = np.random.default_rng(0)
    signs = np.array([1, 1, -1, 1])[:, None, None]
    size = np.exp(0.1 * correlated(rng, (*SHAPE, 1), 0.92))
    scores, loadings = (rng.normal(rng.normal(size=n), 0.02, (*SHAPE, n)) for n in (60, 8))
    draws = {"scores": signs * size * scores, "loadings": signs / size * loadings}
    assert troubles(draws) == MODES


def test_a_chain_that_never_moves_is_in_no_mode():
    x = np.random.default_rng(0).normal(size=SHAPE)
    x[0] = -9
    text = said({"x": x})
    assert "mix slowly" in text and "modes" not in text

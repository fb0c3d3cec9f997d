import numpy as np
import pytest

from tests.results.synthetic import SHAPE, correlated, said, troubles


@pytest.mark.parametrize("kept", [True, False])
def test_a_low_bfmi_names_the_scale_that_the_energy_follows_if_it_is_kept(kept):
    rng = np.random.default_rng(0)
    height = 3 * correlated(rng, SHAPE, 0.95)
    draws = {"x": rng.normal(size=(*SHAPE, 100))} | ({"tau": np.exp(height)} if kept else {})
    text = said(draws, positive=["tau"], energy=10 * height + rng.normal(size=SHAPE))
    assert "E-BFMI is under 0.3 in 4 of 4 chains" in text
    assert ("follows 'tau'" if kept else "follows no single variable") in text


def test_one_chain_with_a_low_bfmi_is_enough():
    rng = np.random.default_rng(0)
    draws, energy = {"x": rng.normal(size=SHAPE)}, correlated(rng, SHAPE, 0.7)
    assert troubles(draws, energy=energy) == []
    energy[2] = correlated(rng, SHAPE, 0.95)[0]
    assert troubles(draws, energy=energy) == ["an E-BFMI under 0.3"]

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.results.synthetic import SHAPE, correlated, said, troubles

SIGNS = np.array([1, -1, 1, -1])[:, None]
EFFECTS = np.linspace(-2, 3, 200)


def ridge(kind, memory=0.98):
    """Draws on a ridge, and what a warning should say of it."""
    rng = np.random.default_rng(0)
    t, s = (correlated(rng, SHAPE, memory) for _ in range(2))
    many = correlated(rng, (*SHAPE, 200), memory)
    e, noise = (0.02 * rng.normal(size=shape) for shape in (SHAPE, many.shape))
    draws, phrases = {
        "sum": ({"a": t, "b": 3 - t + e}, ["the sum", "' + '"]),
        "difference": ({"a": 9 + t, "b": 9 + t + e}, ["the difference", "' - '"]),
        "three": ({"a": t, "b": s, "c": e - t - s}, ["the sum", "'a'", "'b'", "'c'"]),
        "product": ({"a": np.exp(t), "b": 3 * np.exp(e - t)}, ["the product", "' * '"]),
        "signs": ({"a": SIGNS * np.exp(t), "b": SIGNS * np.exp(e - t)}, ["the product"]),
        "ratio": ({"a": np.exp(t), "b": 3 * np.exp(e + t)}, ["the ratio", "' / '"]),
        "intercept": (
            {"u": EFFECTS - t[..., None] + 20 * noise, "a": t},
            ["the sum 'a' + mean('u')", "Make 'u' sum to zero"],
        ),
        "vectors": ({"a": many, "b": noise - many}, ["the sum", "entry by entry"]),
        "scale": (
            {"u": (EFFECTS + noise) / np.exp(t)[..., None], "a": np.exp(t)},
            ["the product 'a' * sd('u')"],
        ),
        "collinear": (
            {"b": np.stack([t, e - 3 * t], axis=-1)},
            ["the combination", "'b[0]'", "'b[1]'", "collinear"],
        ),
    }[kind]
    return draws | {"other": rng.normal(size=(*SHAPE, 3))}, phrases


KINDS = "sum difference three product signs ratio intercept vectors scale collinear"


@pytest.mark.parametrize("kind", KINDS.split())
def test_a_ridge_is_named_once_and_is_not_called_modes(kind):
    draws, phrases = ridge(kind)
    text = said(draws)
    (line,) = [line for line in text.splitlines() if "has a ridge" in line]
    assert all(phrase in line for phrase in phrases), line
    assert "other" not in line and "modes" not in text and "more draws" not in text


def test_a_ridge_that_is_sampled_cleanly_is_named_only_if_the_trees_are_deep():
    draws, _ = ridge("sum", memory=0)
    assert said(draws) == ""
    deep = troubles(draws, reached_max_treedepth=np.ones(SHAPE, bool))
    assert deep == ["trajectories at the maximum tree depth", "a ridge"]
    slow = correlated(np.random.default_rng(1), SHAPE, 0.98)
    assert "ridge" not in said(draws | {"slow": slow})


def test_effects_that_follow_their_own_prior_are_no_ridge():
    draws, _ = ridge("ratio")
    with pm.Model() as model:
        pm.Normal("b", 0, pm.HalfNormal("a"))
    text = said(draws, model=model)
    assert "mix slowly" in text and "ridge" not in text


@given(st.integers(0, 999), st.sampled_from([0.95, 0.99, 0.9999]))
def test_chains_that_are_only_slow_are_on_no_ridge_and_in_no_modes(seed, memory):
    rng = np.random.default_rng(seed)
    draws = {"x": correlated(rng, (*SHAPE, 12), memory), "a": correlated(rng, SHAPE, memory)}
    text = said(draws)
    assert "mix slowly" in text and "ridge" not in text and "modes" not in text

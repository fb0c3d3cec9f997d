"""Tiles change a density by rounding alone. Here they are three rows long, whatever the data."""

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytest
from jax import lax
from jax.extend.core import Primitive

from leapjet.backend.precision import FLOAT64
from leapjet.lowering import tiles
from tests.models import core, reports, workflows
from tests.oracle import target_of

pytestmark = pytest.mark.filterwarnings("ignore", "error:An optimisation")

CASES = core.CASES | reports.CASES | workflows.CASES
TILED = {"shared_splines", "factor_analysis"}


@pytest.fixture
def short_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "tile_length", lambda rows, held: 3 if rows > 3 else 0)
    monkeypatch.setattr(tiles, "LARGEST_SHARE_LEFT", np.inf)


def regression(data, w):
    x, group, *_ = data
    z = jnp.tanh(x @ w + w[group])
    sums = z.sum(), z @ x, w.at[group].add(z), x.T @ (x * z[:, None])
    return *sums, z.max(), z.min(), (z > -0.99).all(), (z > 0.99).any()


def rows_meet(data, w):
    z = data[0] @ w
    neighbours = jnp.diff(z), jnp.cumsum(z), z[::-1] * z, z[data[1]], z[:, None] * z
    return *neighbours, jnp.concatenate([z, w])[1:], z.at[data[1]].add(1), z * jnp.arange(len(z))


def rows_wait_for_a_sum(data, w):
    z = jnp.exp(data[0] @ w)
    return z, (z / z.sum()) @ data[0], jnp.where((z > 0).all(), z, -np.inf).sum()


def rows_change_axis(data, w):
    z = data[0] * w
    long = jnp.tile(w, len(z))
    same_length = lax.dynamic_slice_in_dim(long, data[1][0], len(z)), long[: len(z)]
    reshaped = z.reshape(2, -1).sum(axis=0), z.T.reshape(z.shape).sum(axis=1)
    return *same_length, *reshaped, z.T[1], jnp.stack([z[:, 0], z[:, 1]]).sum(axis=0) * long[2:][0]


def rows_come_last(data, w):
    z = jnp.tanh(w @ data[2] + data[0] @ w)
    return z, data[2] @ z, (data[3] * z).sum(axis=-1), data[2] @ (z / z.sum())


@pytest.mark.parametrize("rows", [9, 10])
@pytest.mark.parametrize(
    "function", [regression, rows_meet, rows_wait_for_a_sum, rows_change_axis, rows_come_last]
)
def test_a_function_in_tiles_has_its_value(function, rows, short_tiles):
    rng = np.random.default_rng(rows)
    data, w = [rng.normal(size=(rows, 2)), rng.integers(2, size=rows)], rng.normal(size=2)
    data += [rng.normal(size=(2, rows)), rng.normal(size=(2, 4, rows))]
    prepared = tiles.cut(data)
    assert [*prepared.cuts] == [2, 3]
    with FLOAT64.scope():
        tiled = jax.jit(lambda data, w: tiles.in_tiles(function, data, w)).lower(prepared, w)
        assert "stablehlo.while" in tiled.as_text()
        pairs = zip(tiled.compile()(prepared, w), jax.jit(function)(data, w), strict=True)
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14, strict=True)


def sampled_density(model):
    """The program's text, a start, and the density and gradient that the sampler finds there."""
    target = target_of(model)
    start = next(target.starts[0].candidates(np.random.default_rng(0)))
    position, discrete = target.coordinates.from_model(start)
    return target.lowered().as_text(), position, *target.logdensity_and_grad(position, discrete)


def test_large_data_is_tiled_and_has_the_closed_form():
    rng = np.random.default_rng(0)
    x, seen = rng.normal(size=(100_003, 44)), rng.integers(2, size=100_003)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Data("x", x) @ pm.Flat("w", shape=44), observed=seen)
    text, w, logp, gradient = sampled_density(model)
    assert "stablehlo.while" in text
    np.testing.assert_allclose(logp, np.sum(seen * (x @ w) - np.logaddexp(0, x @ w)), rtol=1e-11)
    np.testing.assert_allclose(gradient, (seen - 1 / (1 + np.exp(-x @ w))) @ x, rtol=1e-9)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_a_models_density_is_the_same_in_tiles(case, request):
    model = CASES[case]()
    whole_text, _, *expected = sampled_density(model)
    request.getfixturevalue("short_tiles")
    tiled_text, _, *found = sampled_density(model)
    assert tiled_text != whole_text or case not in TILED
    for ours, whole in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-8, atol=1e-9 * np.abs(whole).max(initial=1))


def test_the_operations_that_may_be_tiled_have_jaxs_names():
    known = {value.name for value in vars(lax).values() if isinstance(value, Primitive)}
    assert {*tiles._ELEMENTWISE, *tiles._COMBINED_BY, *tiles._SHAPE_PARAMETER} <= known


def test_tiles_that_change_the_density_are_dropped_with_a_warning(short_tiles, monkeypatch):
    monkeypatch.setitem(tiles._COMBINED_BY, "reduce_sum", lax.max)
    with pm.Model() as model:
        pm.Laplace("y", pm.Flat("centre"), 1, observed=pm.Data("seen", np.arange(10.0)))
    with pytest.warns(UserWarning, match="plain density is used"):
        _, centre, logp, _ = sampled_density(model)
    assert logp == pytest.approx(-np.abs(np.arange(10) - centre).sum() - 10 * np.log(2))

"""A GPU's forms of a scan give the values and the gradients of the plain one."""

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from leapjet.backend.precision import FLOAT64
from leapjet.lowering import recurrences
from leapjet.numerics.prefixes import prefixes
from tests.audit.test_cuda import assert_equals_pymc, fixed_lengths, for_cuda

LENGTH = 101
NOISE = np.random.default_rng(0).normal(size=LENGTH)
AFFINE = {
    "autoregression": lambda x, w, e: w * x + e,
    "rotation": lambda x, w, e: jnp.array([[w, -0.3], [0.3 * e, w]]) @ x + e,
    "reset": lambda x, w, e: jnp.where(e > 1, w, x / (1 + w**2) - e),
    "lags": lambda x, w, e: jnp.stack([w * x[0] - 0.2 * x[1] + jnp.exp(w * e), x[0]]),
    "overflowing coefficients": lambda x, w, e: x * jnp.array([1e30, w]) + jnp.array([0, e]),
}
OTHERS = {
    "square": lambda x, w, e: 0.1 * w * x * x[::-1] + 0.1 * e,
    "threshold": lambda x, w, e: jnp.where(x > 0, w * x, -0.5 * x) + e,
    "reciprocal": lambda x, w, e: w / (2 + x) + 0.1 * e,
    "index": lambda x, w, e: w * x[(x[0] > 0).astype(int)] + e * jnp.array([1, -1]),
    "rounding": lambda x, w, e: w * x.astype(int) + 3 * e,
    "maximum": lambda x, w, e: jnp.maximum(w * x, e),
}


@pytest.mark.parametrize("name", AFFINE | OTHERS)
def test_only_an_affine_step_is_taken_all_at_once(name):
    def total(scan, w):
        def step(x, number):
            x = (AFFINE | OTHERS)[name](x, w, jnp.asarray(NOISE)[number])
            return x, jnp.sin(x[1])

        last, outputs = scan(step, jnp.stack([0.0, w]))
        return last[1] + outputs @ NOISE

    def ours(w):
        return total(lambda step, start: recurrences.scan(step, start, LENGTH), w)

    def plain(w):
        return total(lambda step, start: lax.scan(step, start, jnp.arange(LENGTH)), w)

    with FLOAT64.scope():
        assert (recurrences.count_turns(jax.make_jaxpr(ours)(0.7).jaxpr) == 0) == (name in AFFINE)
        found, expected = (jax.jit(jax.value_and_grad(f))(0.7) for f in (ours, plain))
    np.testing.assert_allclose(found, expected, rtol=1e-10)


@settings(max_examples=15, deadline=None)
@given(st.integers(1, 70))
def test_prefixes_of_any_length_keep_their_order(length):
    def join(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    slopes, offsets = np.random.default_rng(length).normal(size=(2, length)).astype(np.float32)
    slopes[0], state, expected = 0, 0.0, []
    for slope, offset in zip(slopes, offsets, strict=True):
        expected.append(state := slope * state + offset)
    found = jax.jit(lambda steps: prefixes(join, steps))((slopes, offsets))[1]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("link", [lambda x: x, pt.tanh], ids=["linear", "other"])
def test_a_models_scan_has_pymcs_density_and_gradient_in_fewer_turns(link):
    with pm.Model() as model:
        weight = pm.Beta("weight", 2, 2)
        levels = pytensor.scan(
            lambda seen, level, weight: weight * seen + (1 - weight) * link(level),
            sequences=pt.constant(NOISE[:-1]),
            outputs_info=pm.Normal("first"),
            non_sequences=weight,
            return_updates=False,
        )
        pm.Normal("y", levels, observed=NOISE[1:])
    target = for_cuda(model)
    assert max(fixed_lengths(target.lowered("cuda").as_text()), default=0) <= LENGTH // 8
    assert_equals_pymc(model, target)

"""Two traces have the same key only if they compute the same."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from leapjet.lowering.content import content_of

X, LONG = np.arange(4, dtype=np.float32), np.arange(3000, dtype=np.float32)


def with_table(entry):
    table = LONG.copy()
    table[1500] = entry
    return lambda x: jax.jit(lambda x: x[0] * table)(x)


FUNCTIONS = [
    lambda x: x + 0.0,
    lambda x: x + -0.0,
    lambda x: x + np.float32(1),
    lambda x: x + np.nextafter(np.float32(1), np.float32(2)),
    lambda x: x - x * x,
    lambda x: x * x - x,
    lambda x: x[:2],
    lambda x: x[2:],
    lambda x: x**2,
    lambda x: x**3,
    lambda x: lax.cumsum(x),
    lambda x: lax.cumsum(x, reverse=True),
    lambda x: lax.fori_loop(0, 2, lambda _, x: x * 2, x),
    lambda x: lax.fori_loop(0, 3, lambda _, x: x * 2, x),
    lambda x: lax.fori_loop(0, 3, lambda _, x: x * 3, x),
    lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
    lambda x: lax.cond(x[0] > 0, jnp.cos, jnp.sin, x),
    lambda x: x.at[x.astype(np.int32)].add(1),
    lambda x: x.at[x.astype(np.int32)].multiply(1),
    lambda x: jnp.logaddexp(x, 1),
    with_table(1),
    with_table(2),
]


def key(function):
    closed = jax.make_jaxpr(lambda x: function(x))(X)
    return content_of(closed.jaxpr, list(closed.consts))


def test_a_function_has_its_own_key_and_the_same_one_again():
    keys = [*map(key, FUNCTIONS)]
    assert keys == [*map(key, FUNCTIONS)]
    assert all(a != b for a, b in itertools.combinations(keys, 2))


def test_a_trace_that_calls_python_equals_no_other():
    def calling(x):
        return jax.pure_callback(np.negative, x, x)

    assert key(calling) != key(calling)

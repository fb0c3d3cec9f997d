import jax
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from pytensor.tensor.random import basic as pt
from scipy import special

from leapjet.lowering.random import draw
from leapjet.lowering.random.quantile import normal_quantile
from leapjet.lowering.random.stream import threefry


def gamma(key, a, size=(40,)):
    return draw(pt.GammaRV(), key, size, [a, np.ones(())], "float32")


def test_the_generator_is_threefry():
    key, counter = np.uint32([123, 2**32 - 5]), np.uint32([7, 2**31])
    np.testing.assert_array_equal(threefry(tuple(key), *counter), threefry_2x32(key, counter))


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 3e-11), (np.float32, 2e-6)])
def test_the_normal_quantile_is_accurate_for_every_uniform_number(dtype, error):
    u = np.concatenate([np.geomspace(2.0**-65, 0.499, 5000), 1 - np.geomspace(1e-7, 0.499, 999)])
    u = u.astype(dtype)
    with jax.enable_x64():
        found = np.asarray(normal_quantile(2 * u - 1, 4 * u * (1 - u)))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, special.ndtri(u.astype(float)), rtol=error)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_draw_depends_on_its_own_key_and_not_on_the_batch(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 30)
    a = np.geomspace(0.5, 100, 30, dtype=np.float32)
    together = np.asarray(jax.jit(jax.vmap(gamma))(keys, a))
    alone = jax.jit(gamma)
    for i in (0, 11, 29):
        # XLA may round differently in a vector loop and in its remainder.
        np.testing.assert_allclose(together[i], alone(keys[i], a[i]), rtol=1e-5)


def test_nested_vmaps_may_batch_keys_and_parameters_apart():
    keys, a = jax.random.split(jax.random.key(0), 3), np.float32([1, 5])
    grid = jax.jit(jax.vmap(jax.vmap(gamma, (0, None)), (None, 0)))(keys, a)
    # XLA may round differently in a vector loop and in its remainder.
    np.testing.assert_allclose(grid[1, 2], jax.jit(gamma)(keys[2], a[1]), rtol=1e-5)


def test_keys_and_elements_share_no_random_numbers():
    with jax.enable_x64():
        keys = jax.random.split(jax.random.key(0), 300)
        one = jax.vmap(lambda key: draw(pt.beta, key, (300,), [2.0, 2.0], "float64"))
        values = np.asarray(jax.jit(one)(keys))
    assert len(np.unique(values)) == values.size
    for axis in (0, 1):
        correlation = np.corrcoef(values.ravel(), np.roll(values, 1, axis).ravel())[0, 1]
        assert abs(correlation) < 5 / np.sqrt(values.size)  # five standard errors


@pytest.mark.parametrize("size", [(), (0,), (2, 0)])
def test_scalar_and_empty_sizes(size):
    assert jax.jit(lambda key: gamma(key, 2.0, size))(jax.random.key(0)).shape == size

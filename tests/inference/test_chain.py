"""The flat loop against recursive NUTS, on the same random numbers."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leapjet.inference import chain as kernel
from leapjet.inference import noise
from leapjet.inference.metric import Metric
from tests.inference import recursive

SIZE, DRAWS = 4, 12
KERNELS = {"branching": kernel.advance_branching, "masked": kernel.advance_masked}


def density(x, xp=np):
    """Scales that differ, a quartic coordinate that diverges, and a wall."""
    widths = np.array([1.0, 3.0, 0.5, 1.0])
    logp = -xp.sum((x / widths) ** 2) / 2 - x[3] ** 4 / 4
    gradient = -x / widths**2 - np.eye(SIZE)[3] * x[3] ** 3
    return xp.where(x[0] < 2.5, logp, -np.inf), gradient


@cache
def program(name):
    target = kernel.Target(lambda position, _: density(position, jnp))
    return jax.jit(partial(KERNELS[name], target, capacity=DRAWS))


@jax.jit
def random_numbers(key, draw):
    chances = jax.vmap(lambda point: noise.choices(key, draw, point, float))(jnp.arange(2**7))
    return noise.momentum(key, draw, SIZE, float), chances


def compare(name, seed, step, depth_limit, chunk):
    """Asserts that the draws agree, and gives their statistics."""
    rng = np.random.default_rng(seed)
    key, position = rng.integers(2**32, size=2, dtype=np.uint32), rng.uniform(-1, 1, SIZE)
    directions = np.linalg.qr(rng.normal(size=(SIZE, 2)))[0].T
    scale, stretch = rng.uniform(0.5, 1.5, SIZE), rng.uniform(-0.5, 1, 2)
    metric = Metric(scale, directions[:, None], stretch[:, None], np.int32(2))
    root = np.diag(scale)
    for direction, amount in zip(directions, stretch, strict=True):
        root = root @ (np.eye(SIZE) + amount * np.outer(direction, direction))
    settings = kernel.Settings(metric, 0.8, np.int32(depth_limit), False, np.int32(DRAWS))
    chain, found = kernel.new_chain(key, position, kernel.Latent((), ()), step, 7), []
    with jax.enable_x64(True), np.errstate(all="ignore"):
        while len(found) < DRAWS:
            chain, record = program(name)(chain, settings, np.int32(chunk))
            rows = zip(np.asarray(record.position), np.asarray(record.statistics), strict=True)
            found += list(rows)[: int(chain.draws) - len(found)]
        every = []
        for draw, (drawn, row) in enumerate(found):
            momentum, chances = jax.device_get(random_numbers(key, draw))
            rows = list(zip(*chances, strict=True))
            expected, statistics = recursive.transition(
                density, root, position, momentum, step, depth_limit, rows.__getitem__
            )
            np.testing.assert_allclose(drawn, expected, rtol=1e-7, atol=1e-9)
            np.testing.assert_allclose(row, [statistics[n] for n in kernel.STATISTICS], 1e-6, 1e-9)
            position = drawn
            every.append(statistics)
    return every


@pytest.mark.parametrize("name", KERNELS)
@given(
    seed=st.integers(0, 2**16),
    step=st.floats(0.02, 1.5),
    depth_limit=st.integers(1, 7),
    chunk=st.sampled_from([1, 7, 500]),
)
def test_trajectories_equal_those_of_recursive_nuts(name, seed, step, depth_limit, chunk):
    assert len(compare(name, seed, step, depth_limit, chunk)) == DRAWS


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("step", "depth_limit", "event"), [(1.6, 7, "diverging"), (0.02, 4, "reached_max_treedepth")]
)
def test_divergences_and_the_depth_limit_agree_too(name, step, depth_limit, event):
    draws = [draw for seed in range(4) for draw in compare(name, seed, step, depth_limit, 50)]
    assert any(draw[event] for draw in draws)


@pytest.mark.parametrize("name", KERNELS)
def test_subtrees_that_turn_within_themselves_agree_too(name):
    draws = [draw for seed in range(8) for draw in compare(name, seed, 0.2, 7, 500)]
    assert any(d["n_steps"] < 2 ** d["tree_depth"] - 1 and not d["diverging"] for d in draws)

"""The flat loop against recursive NUTS, on the same random numbers."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leapjet.inference import metrics, noise
from leapjet.inference.chain import NutsKernel
from leapjet.inference.draws import SampleStats
from leapjet.inference.integrators import Evaluation, leapfrog
from leapjet.inference.kernel import DiscreteState, KernelSettings, TargetFunctions
from leapjet.inference.metrics import InverseMassMatrix
from tests.inference import recursive

SIZE, DRAWS = 4, 12
KERNELS = ("branching", "masked")
TARGET = TargetFunctions(lambda position, _: Evaluation(*density(position, jnp)))


def density(x, xp=np):
    """Scales that differ, a quartic coordinate that diverges, and a wall."""
    widths = np.array([1.0, 3.0, 0.5, 1.0])
    logp = -xp.sum((x / widths) ** 2) / 2 - x[3] ** 4 / 4
    gradient = -x / widths**2 - np.eye(SIZE)[3] * x[3] ** 3
    return xp.where(x[0] < 2.5, logp, -np.inf), gradient


@cache
def program(name):
    return jax.jit(partial(NutsKernel(7).advance, TARGET, capacity=DRAWS, masked=name == "masked"))


@jax.jit
def random_numbers(key, draw):
    chances = jax.vmap(lambda point: noise.choices(key, draw, point, float))(jnp.arange(2**7))
    return noise.momentum(key, draw, SIZE, float), chances


def compare(name, seed, step, depth_limit, chunk, halvings=0, alternates=False):
    """Asserts that the draws agree, and gives their statistics."""
    rng = np.random.default_rng(seed)
    key, position = rng.integers(2**32, size=2, dtype=np.uint32), rng.uniform(-1, 1, SIZE)
    directions = np.linalg.qr(rng.normal(size=(SIZE, 2)))[0].T
    scale, stretch = rng.uniform(0.5, 1.5, SIZE), rng.uniform(-0.5, 1, 2)
    metric = InverseMassMatrix(scale, directions[:, None], stretch[:, None], np.int32(2))
    root = np.diag(scale)
    for direction, amount in zip(directions, stretch, strict=True):
        root = root @ (np.eye(SIZE) + amount * np.outer(direction, direction))
    limits = np.int32(depth_limit), np.int32(depth_limit)
    refining = np.int32(halvings), np.bool_(alternates)
    settings = KernelSettings(metric, 0.8, *limits, False, np.int32(DRAWS), *refining, ())
    chain, found = NutsKernel(7).new_chain(key, position, DiscreteState()), []
    chain = chain._replace(step_size=chain.step_size._replace(value=np.float64(step)))
    with jax.enable_x64(True), np.errstate(all="ignore"):
        while len(found) < DRAWS:
            chain, record = program(name)(chain, settings, np.int32(chunk))
            rows = zip(np.asarray(record.position), np.asarray(record.packed_stats), strict=True)
            found += list(rows)[: int(chain.draws) - len(found)]
        every = []
        for draw, (drawn, row) in enumerate(found):
            momentum, chances = jax.device_get(random_numbers(key, draw))
            rows = list(zip(*chances, strict=True))
            own = step / 2 if alternates and draw % 4 == 0 else step
            expected, statistics = recursive.transition(
                density, root, position, momentum, own, depth_limit, rows.__getitem__, halvings
            )
            np.testing.assert_allclose(drawn, expected, rtol=1e-7, atol=1e-9)
            np.testing.assert_allclose(row, SampleStats(**statistics), 1e-6, 1e-9)
            position = drawn
            every.append(statistics)
    return every


@pytest.mark.parametrize("name", KERNELS)
@given(
    seed=st.integers(0, 2**16),
    step=st.floats(0.02, 1.5),
    depth_limit=st.integers(1, 7),
    chunk=st.sampled_from([1, 7, 500]),
    halvings=st.sampled_from([0, 1, 8]),
    alternates=st.booleans(),
)
def test_trajectories_equal_those_of_recursive_nuts(
    name, seed, step, depth_limit, chunk, halvings, alternates
):
    assert len(compare(name, seed, step, depth_limit, chunk, halvings, alternates)) == DRAWS


@pytest.mark.parametrize("name", KERNELS)
def test_refined_steps_agree_too_and_diverge_less(name):
    plain, refined = (
        [draw for seed in range(8) for draw in compare(name, seed, 1.6, 7, 50, halvings)]
        for halvings in (0, 8)
    )
    assert any(draw["n_steps"] > 4 * 2 ** draw["tree_depth"] for draw in refined)
    assert sum(d["diverging"] for d in refined) < sum(d["diverging"] for d in plain)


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


def test_the_integrator_is_an_argument():
    def half_steps(density, matrix, state, step):
        return leapfrog(density, matrix, state, step / 2)

    def draws(kernel, step):
        chain = kernel.new_chain(np.ones(2, np.uint32), np.zeros(SIZE), DiscreteState())
        chain = chain._replace(step_size=chain.step_size._replace(value=np.float64(step)))
        unit = InverseMassMatrix(np.ones(SIZE), np.zeros((0, 1, SIZE)), np.zeros((0, 1)), 0)
        limits = np.int32(7), np.int32(7)
        settings = KernelSettings(
            unit, 0.8, *limits, False, np.int32(DRAWS), np.int32(0), False, ()
        )
        advance = partial(kernel.advance, TARGET, capacity=DRAWS, masked=False)
        with jax.enable_x64(True):
            return np.asarray(jax.jit(advance)(chain, settings, np.int32(5000))[1].position)

    np.testing.assert_allclose(draws(NutsKernel(7, half_steps), 0.4), draws(NutsKernel(7), 0.2))


def test_a_gpus_form_of_the_low_rank_update_is_the_cpus():
    rng = np.random.default_rng(0)
    operands = rng.normal(size=(8, 30)), rng.normal(size=8), rng.normal(size=30)
    directions, stretch, vector = operands
    for form in (metrics._by_sums, metrics._by_products):
        np.testing.assert_allclose(
            form(*operands), directions.T * stretch @ directions @ vector, atol=1e-4
        )

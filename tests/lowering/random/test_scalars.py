import warnings

import jax
import numpy as np
import pytest
from pymc.distributions.continuous import BetaClippedRV, InterpolatedRV, PolyaGammaRV
from pytensor.tensor.random import basic as pt
from scipy import stats

from leapjet.lowering.random import draw, invalid, requirement
from tests.lowering.random.cases import CASES, name_of
from tests.lowering.random.helpers import DRAWS, assert_follows, dtype_of, sample

HARD_IN_FLOAT32 = {"poisson", "binomial", "gamma", "geometric", "integers", "truncated_normal"}


def check(case, draws, x64):
    rows = [*case.rows, *case.float64_rows] if x64 else case.rows
    values = sample(case.op, (draws, len(rows)), *zip(*rows, strict=True), x64=x64)
    assert values.shape == (draws, len(rows))
    for column, row in zip(values.T, rows, strict=True):
        with np.errstate(all="ignore"):
            assert_follows(column, lambda x, row=row: case.cdf(x, *row), row)


@pytest.mark.parametrize("case", CASES, ids=name_of)
@pytest.mark.quick_every(3)
def test_draws_follow_the_cdf(case):
    check(case, DRAWS, x64=True)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, marks=() if c.op.name in HARD_IN_FLOAT32 else pytest.mark.exhaustive)
        for c in CASES
    ],
    ids=name_of,
)
def test_float32_draws_follow_the_cdf(case):
    check(case, DRAWS, x64=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_many_draws_follow_the_cdf(case):
    check(case, 500_000, x64=True)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_parameters_broadcast_without_a_size(case):
    first, *others = case.rows[0]
    params = [np.full((3, 1), first, np.int8), *(np.full(2, p, np.float32) for p in others)]
    with jax.enable_x64():
        result = jax.eval_shape(
            lambda key: draw(case.op, key, None, params, dtype_of(case.op)), jax.random.key(0)
        )
    assert result.shape == ((3, 2) if others else (3, 1))


def raises(op, row):
    with warnings.catch_warnings(action="ignore"):
        try:
            op.rng_fn(np.random.default_rng(0), *map(np.asarray, row), (1,))
        except (ValueError, OverflowError):
            return True
    return False


@pytest.mark.parametrize(
    "case", [c for c in CASES if not isinstance(c.op, PolyaGammaRV)], ids=name_of
)
def test_invalid_is_true_where_the_ops_own_sampler_raises(case):
    base = case.rows[0]
    counts = {"binomial": 1, "beta_binomial": 1, "hypergeometric": 3, "integers": 2}
    counted = (counts | {"discrete_uniform": 2}).get(case.op.name, 0)
    disagreements = []
    for i in range(len(base)):
        for value in (-1, 0, 1, 50) if i < counted else (-1.0, 0.0, 0.5, 1.0, 50.0, np.nan):
            row = (*base[:i], value, *base[i + 1 :])
            with jax.enable_x64():
                if bool(invalid(case.op, [np.asarray(p) for p in row])) != raises(case.op, row):
                    disagreements.append(row)
    assert not disagreements
    assert requirement(case.op)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, marks=() if c.op.name == "vonmises" else pytest.mark.exhaustive)
        for c in CASES
    ],
    ids=name_of,
)
def test_draw_ends_on_invalid_parameters(case):
    values = [np.nan, -np.inf, -1, 0, 0.5, 1e300, np.inf]
    grid = np.meshgrid(*[values] * len(case.rows[0]))
    with jax.enable_x64():
        run = jax.jit(lambda key, params: draw(case.op, key, None, params, dtype_of(case.op)))
        assert np.asarray(run(jax.random.key(0), grid)).shape == grid[0].shape


@pytest.mark.parametrize(
    ("op", "params", "x64"),
    [(pt.poisson, [1e9], False), (pt.geometric, [3e-8], False), (pt.poisson, [1e18], True)],
)
def test_counts_wider_than_a_mantissa_keep_their_last_digits(op, params, x64):
    assert_follows(sample(op, (DRAWS,), *params, x64=x64) % 16, stats.randint(0, 16).cdf)


def test_a_count_beyond_int32_is_invalid_in_float32():
    with jax.enable_x64(False):
        assert invalid(pt.binomial, [np.asarray(10**10), np.asarray(0.1)])
        assert invalid(pt.poisson, [np.asarray(1e10)])
        assert "float32" in requirement(pt.binomial)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_clipped_beta_is_never_0_or_1(dtype):
    values = sample(BetaClippedRV(dtype=dtype), (1000,), 1e-4, 1e-4)
    assert ((values > 0) & (values < 1)).all()


@pytest.mark.parametrize("length", [4, 100])
def test_categorical_follows_each_row_and_skips_zeros(length):
    p = np.random.default_rng(0).dirichlet(np.ones(length), 2)
    p[0, [0, -1]] = 0
    p /= p.sum(axis=-1, keepdims=True)
    values = sample(pt.categorical, (DRAWS, 2), p)
    for column, row in zip(values.T, p, strict=True):
        assert (row[column] > 0).all()
        assert_follows(column, lambda k, row=row: np.append(0, row.cumsum())[k + 1])


def test_interpolated_follows_a_density_with_flat_and_sloping_pieces():
    x, pdf = np.array([0, 1, 3, 4]), np.array([0, 1, 1, 0]) / 3
    values = sample(InterpolatedRV(), (DRAWS,), x, pdf, [0, 1 / 6, 5 / 6, 1])
    assert_follows(values, stats.trapezoid(0.25, 0.75, 0, 4).cdf)

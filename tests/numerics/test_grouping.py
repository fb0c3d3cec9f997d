"""Writes at repeated indices, as a GPU does them, against NumPy."""

import jax
import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from leapjet.backend.precision import Precision
from leapjet.lowering.program import Program
from leapjet.lowering.rewriting import rewritten
from leapjet.numerics import grouping

RNG = np.random.default_rng(0)


@given(st.integers(1, 5000), st.integers(1, 400), st.floats(0, 6), st.integers(0, 99))
@example(1, 1, 0, 0)
@example(grouping.WIDTH**2 + 1, 1, 0, 0)
@example(2 * 400, 400, 0, 0)
def test_the_tables_count_each_term_once_in_shapes_that_no_data_changes(count, length, skew, seed):
    rng = np.random.default_rng(seed)
    shares = rng.lognormal(0, skew, length)
    terms, shapes = rng.integers(1, 2**30, count), set()
    for places in (rng.choice(length, count, p=shares / shares.sum()), np.arange(count) % length):
        *stages, totals = grouping.summing_tables(places, length)
        results = [terms]
        for stage in stages:
            results.append(np.r_[0, results[-1]][stage].sum(axis=1))
        found = np.concatenate([[0], *results])[totals]
        np.testing.assert_array_equal(found, np.bincount(places, terms, length))
        shapes.add(tuple(stage.shape for stage in stages))
    assert len(shapes) == 1


INDICES = {
    "rows": lambda i, j: (i,),
    "last axis": lambda i, j: (slice(None), slice(None), j),
    "one column": lambda i, j: (i, 1),
    "pairs": lambda i, j: (slice(None), i, j),
    "parted by a slice": lambda i, j: (i, slice(None, None, -2), j),
    "grid": lambda i, j: (slice(1, 4), i[:6, None], j[None, :5]),
    "mask": lambda i, j: (i[:5] > 0,),
    "none": lambda i, j: (i[:0],),
}


@pytest.mark.parametrize("kind", ["add", "set", "add once"])
@pytest.mark.parametrize("name", INDICES)
def test_a_write_for_a_gpu_has_no_scatter_and_equals_numpys(name, kind):
    old, i, j = RNG.normal(size=(5, 4, 3)), RNG.integers(-4, 4, 70), RNG.integers(-3, 3, 70)
    index = INDICES[name](i, j)
    new, expected = RNG.normal(size=old[index].shape), old.copy()
    if kind == "add":
        np.add.at(expected, index, new)
    else:
        expected[index] = new if kind == "set" else old[index] + new
    x, y = (pt.tensor(shape=(None,) * value.ndim) for value in (old, new))
    rows, columns = pt.lvectors("i", "j")
    options = {"set_instead_of_inc": kind == "set", "ignore_duplicates": kind == "add once"}
    result = pt.inc_subtensor(x[INDICES[name](rows, columns)], y, **options)
    precision = Precision("float64", "gpu")
    forms = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in (old, new)]
    bound = Program(rewritten([x, y, rows, columns], [result]), precision).bind([*forms, i, j])
    with precision.scope():
        lowered = bound.trace.jitted.lower(*bound.arguments, old, new)
        found = lowered.compile()(*bound.arguments, old, new)[0]
    assert "scatter" not in lowered.as_text()
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-13)


def test_a_term_that_is_not_finite_spoils_only_its_own_place():
    places, terms = np.arange(90) % 3, np.r_[np.inf, np.nan, np.ones(88)].astype(np.float32)
    found = jax.jit(grouping.sum_by_place)(terms, grouping.summing_tables(places, 4))
    np.testing.assert_array_equal(found, [np.inf, np.nan, 30, 0])

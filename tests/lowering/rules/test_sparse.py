"""Sparse matrices with traced entries or traced partners."""

import jax
import numpy as np
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
import scipy.sparse

import leapjet as lj
from tests.oracle import assert_lowers

RNG = np.random.default_rng(0)
S, OTHER = (
    scipy.sparse.csr_matrix(RNG.normal(size=(5, 5)) * (RNG.random((5, 5)) < 0.4)) for _ in "ab"
)
ENTRIES, X = RNG.normal(size=S.nnz), RNG.normal(size=(5, 5))
dense = ps.dense_from_sparse


def fixed(matrix=OTHER):
    return ps.as_sparse_variable(matrix)


def free(entries, form=ps.CSR):
    return form(entries, S.indices, S.indptr, S.shape)


CASES = {
    "data_products": lambda e, x: [
        ps.dot(fixed(), x),
        ps.dot(x[0], fixed()),
        ps.dot(fixed(), x[1]),
    ],
    "free_products": lambda e, x: [ps.structured_dot(free(e, f), x) for f in (ps.CSR, ps.CSC)],
    "sums": lambda e, x: [ps.sp_sum(free(e), axis, sparse_grad=True) for axis in (None, 0, 1)],
    "addition": lambda e, x: [dense(free(e) + fixed()), free(e) + x, dense(free(e) - free(e).T)],
    "scaling": lambda e, x: [dense(fixed() * e[0]), dense(free(e) * x), dense(free(e) * fixed())],
    "rows_and_columns": lambda e, x: dense(ps.row_scale(ps.col_scale(free(e, ps.CSC), x[0]), x[1])),
    "structured": lambda e, x: dense(ps.structured_exp(free(e))),
    "stacks": lambda e, x: dense(ps.vstack([free(e), fixed()], format="csr")),
    "from_dense": lambda e, x: ps.dot(ps.csr_from_dense(pt.tril(x)), x),
    "sampled": lambda e, x: dense(ps.sampling_dot(x, x[::-1], fixed())),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_every(3)
def test_value_and_gradient_match(name):
    assert_lowers(CASES[name], ENTRIES, X)


def test_selections_match():
    def selections(e):
        matrix, rows = free(e), np.array([3, 0])
        parts = [matrix[1:4, ::2], ps.get_item_list(matrix, rows), ps.gt(matrix, fixed())]
        return [
            *map(dense, parts),
            ps.diag(free(e, ps.CSC)),
            ps.get_item_2lists(matrix, rows, rows),
        ]

    assert_lowers(selections, ENTRIES, gradient=False)


def test_a_large_matrix_stays_sparse_and_can_be_replaced():
    size = 300_000  # Dense, it would take 720 GB.
    matrix = pytensor.shared(scipy.sparse.csr_matrix(scipy.sparse.eye(size, k=1)))
    x, values = pt.dvector("x"), RNG.normal(size=size)
    product = lj.function([x], ps.dot(matrix, x))
    np.testing.assert_array_equal(product(values), np.r_[values[1:], 0])
    matrix.set_value(scipy.sparse.csr_matrix(2 * scipy.sparse.eye(size, k=-1)))
    np.testing.assert_array_equal(product(values), np.r_[0, 2 * values[:-1]])


def test_a_pattern_that_depends_on_a_parameter_is_refused():
    x = pt.dmatrix("x")
    function = lj.function([x], dense(ps.structured_exp(ps.csr_from_dense(x))))
    with pytest.raises(lj.LeapjetError, match="nonzero depends on a parameter"):
        jax.jit(function)(X)

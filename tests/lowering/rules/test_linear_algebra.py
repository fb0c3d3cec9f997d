"""Each matrix Op, and its gradient where PyTensor has one, against its own `perform`."""

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.linalg
from pytensor.tensor import linalg as la

from leapjet.lowering.rules import matrix_functions
from tests.oracle import assert_lowers

RNG = np.random.default_rng(0)
A, B, TALL, V = (RNG.normal(size=shape) for shape in [(4, 4), (4, 4), (4, 2), 4])
PD, OTHER_PD = A @ A.T + np.eye(4), B @ B.T + np.eye(4)
# Positive definite by either triangle, which differ: this shows which one an Op reads.
UNEVEN = PD + 0.2 * np.triu(B, 1)
LARGE = RNG.normal(size=(13, 13)) - 6 * np.eye(13)


def sqrtm(a):
    if not hasattr(la, "sqrtm"):
        pytest.skip("PyTensor has this from 3.4 on")
    return la.sqrtm(a)


def squared(outputs):
    """Each vector of a basis has an arbitrary sign."""
    return [output**2 for output in outputs]


DIFFERENTIABLE = {
    "cholesky": (lambda a: [la.cholesky(a), la.cholesky(a, lower=False)], UNEVEN),
    "cho_solve": (lambda a, b: la.cho_solve((la.cholesky(a), True), b), PD, TALL),
    "triangular": (lambda a, b: la.solve_triangular(a, b, trans=1, unit_diagonal=True), A, V),
    "solve": (lambda a, b, v: [la.solve(a, b), la.solve(a, v)], A, TALL, V),
    "solve_batch": (lambda a, b: la.solve(a, b, b_ndim=1), np.stack([A, B]), TALL.T),
    "solve_pos": (lambda a, b: la.solve(a, b, assume_a="pos"), UNEVEN, V),
    "solve_sym": (lambda a, b: la.solve(a, b, assume_a="sym", lower=True), UNEVEN, V),
    "tridiagonal": (
        lambda a, b: la.solve(a, b, assume_a="tridiagonal"),
        np.triu(np.tril(A, 1), -1),
        V,
    ),
    "inverses": (lambda a, b: [la.inv(a), la.pinv(b), la.matrix_power(a, -2)], A, TALL),
    "determinants": (lambda a, b: [la.det(a), la.slogdet(b)[1]], A, B),
    "eigh": (lambda a: squared(la.eigh(a, lower=False)), UNEVEN),
    "eigh_pair": (lambda a, b: [*squared(la.eigh(a, b)), la.eigvalsh(a, b)], PD, OTHER_PD),
    "svd": (lambda a: [*squared(la.svd(a, full_matrices=False)), la.norm(a, 2)], TALL),
    "lu": (lambda a: [*la.lu(a), *la.lu(a, permute_l=True), *la.lu(a, p_indices=True)], A),
    "lu_solve": (lambda a, b: [la.lu_solve(la.lu_factor(a), b, trans=t) for t in (0, 1)], A, V),
    "expm": (lambda a: [la.expm(a), la.expm(1e-3 * a), la.expm(-30 * a @ a.T)], A),
    "sqrtm": (sqrtm, UNEVEN),
    "sylvester": (lambda a, b, c: la.solve_sylvester(a, b[:2, :2], c), A, B, TALL),
    "large_lyapunov": (lambda a: la.solve_continuous_lyapunov(a, a @ a.T), LARGE),
    "discrete_lyapunov": (lambda a, q: la.solve_discrete_lyapunov(a / 5, q), A, PD),
    "riccati": (lambda a, b, q: la.solve_discrete_are(a, b, q, q[:2, :2]) / 50, A, TALL, PD),
    "blocks": (lambda a, b: [la.block_diag(a, b), la.kron(a, b), pm.math.batched_diag(b)], A, TALL),
    "diagonals": (
        lambda a, b: [pt.fill_diagonal(a, b[0, 0]), pt.fill_diagonal_offset(b, a[0, 1], -1)],
        *(A, TALL),
    ),
}

WITHOUT_GRADIENT = {
    "eig": (lambda a: [pt.sort(abs(la.eig(a)[0])), abs(la.eig(a)[1]).sum()], A),
    "qr_modes": (
        lambda a: [
            *la.qr(a),
            *la.qr(a, mode="economic"),
            la.qr(a, mode="r"),
            *la.qr(a, mode="raw"),
            *la.qr(a, pivoting=True),
        ],
        TALL,
    ),
    "schur": (la.schur, A),
    "lstsq": (lambda a, b: la.lstsq(a, b, 1e-12), TALL, A),
    "tensors": (
        lambda a, v: [
            la.tensorinv(a.reshape((4, 2, 2)), 1),
            la.tensorsolve(a.reshape((4, 2, 2)), v),
        ],
        *(A, V),
    ),
    "riccati_without_noise": (
        lambda a, b, q: la.solve_discrete_are(a, b, q, 0 * q[:2, :2]),
        *(A, TALL, PD),
    ),
    "not_positive_definite": (lambda a: la.cholesky(-a)[-1], PD),
    "no_real_root": (lambda a: sqrtm(-a), PD),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.quick_every(3)
def test_value_and_gradient_match(name):
    # Iterations and LAPACK's direct methods round differently.
    assert_lowers(*DIFFERENTIABLE[name], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_value_matches(name):
    assert_lowers(*WITHOUT_GRADIENT[name], gradient=False, rtol=1e-7, atol=1e-9)


def test_the_square_root_for_accelerators_matches_scipy():
    with jax.enable_x64(True):
        root = matrix_functions._denman_beavers(UNEVEN)
    np.testing.assert_allclose(root, scipy.linalg.sqrtm(UNEVEN), rtol=1e-10)

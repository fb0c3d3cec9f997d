"""Distributions of matrices get densities and draws of leapjet's own.

PyMC's formulas for these take sizes as Python numbers, so no pattern can find them. The variable's
Op is marked instead, before PyMC derives its density.
"""

import math
from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.multivariate import KroneckerNormalRV, LKJCorrRV, WishartRV
from pymc.distributions.shape_utils import rv_size_is_none
from pytensor.graph.basic import Apply, Variable

from leapjet.backend.upstream.pymc import LKJ_CHOLESKY_COV, with_density
from leapjet.model.passes import kronecker
from leapjet.model.passes.families import LARGE_SHAPE, near_peak
from leapjet.model.passes.scalar_ops import log_rising
from leapjet.model.passes.sweeps import Outputs, replaced, with_op
from leapjet.model.patterns import is_below


def with_own_densities(outputs: Outputs) -> Outputs:
    """Mark each such variable. Its value and its draws stay as they are."""

    def marked(node: Apply) -> Outputs | None:
        density = _density_of(node)
        return None if density is None else with_op(node, with_density(node.op, density))

    return replaced(outputs, marked)


def correlation_draws(node: Apply) -> Outputs | None:
    """Draw an LKJ factor by scaling the rows of a Bartlett factor to a length of 1.

    That takes no loop, and the loop of PyMC 6.3 draws correlations that are too small.
    """
    kinds = [kind.__name__ for kind in type(node.op).__mro__]
    if isinstance(node.op, LKJCorrRV):
        rng, size, n, eta = node.inputs
        batch, scales = () if rv_size_is_none(size) else tuple(size), None
    elif LKJ_CHOLESKY_COV in kinds:
        rng, n, eta, scales = node.inputs
        batch = tuple(scales.shape)[:-1]
    else:
        return None
    n, eta = n.squeeze(), eta.squeeze()
    rng, normals = pt.random.normal(size=(*batch, n, n), rng=rng, return_next_rng=True)
    shapes = eta + (n - 1 - pt.arange(n)) / 2
    rng, squares = pt.random.gamma(shapes, scale=2, size=(*batch, n), rng=rng, return_next_rng=True)
    factor = pt.tril(normals, -1) + pt.eye(n) * pt.sqrt(squares)[..., None]
    factor /= pt.sqrt((factor**2).sum(-1, keepdims=True))
    if scales is not None:
        factor = (scales[..., None] * factor)[..., *pt.tril_indices(n)]
    return [rng, factor.astype(node.outputs[1].dtype)]


def _density_of(node: Apply) -> Callable[..., Variable] | None:
    kind = type(node.op)
    if kind is KroneckerNormalRV:
        _, _, _, sigma, *covariances = node.inputs
        is_plain = sigma.ndim == 0 and all(each.ndim == 2 for each in covariances)
        return _kronecker if is_plain and node.outputs[1].ndim <= 2 else None
    if kind.__name__ == LKJ_CHOLESKY_COV:
        return _packed_covariance
    return {LKJCorrRV: _correlation, WishartRV: _wishart}.get(kind)


def _kronecker(value: Variable, rng: Variable, size: Variable, *parameters: Variable) -> Variable:
    return kronecker.density(value, *parameters)


def _closed(logp: Variable) -> Variable:
    """A matrix that is not positive definite has no density, where its logs give NaN."""
    return pt.switch(pt.isnan(logp), -np.inf, logp)


def _lkj(diagonal: Variable, others: Variable, n: Variable, eta: Variable) -> Variable:
    """Give the density of a correlation's factor, from rows of any length.

    `others` holds the sum of squares of each row without its diagonal entry.
    """
    eta, k = eta.astype("float64"), pt.arange(1, n)
    constant = (log_rising(eta + (n - 1 - k) / 2, k / 2) - k / 2 * math.log(math.pi)).sum()
    logs = -0.5 * pt.log1p(others / diagonal**2)
    logp = constant + ((2 * eta - 3 + n - pt.arange(n)) * logs).sum(-1)
    return pt.switch((diagonal > 0).all(-1), logp, -np.inf)


def _correlation(
    value: Variable, rng: Variable, size: Variable, n: Variable, eta: Variable
) -> Variable:
    diagonal, n, eta = pt.diagonal(value, axis1=-2, axis2=-1), n.squeeze(), eta.squeeze()
    logp = _closed(_lkj(diagonal, (pt.tril(value, -1) ** 2).sum(-1), n, eta))
    is_factor = pt.isclose((value**2).sum(-1), 1)
    return check_parameters(logp, eta > 0, is_factor, msg="eta > 0, rows of length 1")


def _packed_covariance(
    value: Variable, rng: Variable, n: Variable, eta: Variable, scales: Variable
) -> Variable:
    """PyMC takes each variance from a running sum, where a small one is lost beside a large one."""
    if value.ndim > 1:
        raise ValueError("LKJCholeskyCov has a density only for a single matrix.")
    places = pt.arange(n)
    starts, rows = places * (places + 1) // 2, places[:, None]
    entries = value[starts[:, None] + pt.minimum(places, rows)]
    diagonal, others = value[starts + places], pt.switch(places < rows, entries**2, 0).sum(-1)
    variances = diagonal**2 + others
    jacobian = -0.5 * (pt.log1p(others / diagonal**2) + places * pt.log(variances)).sum()
    of_scales = pm.logp(scales, pt.sqrt(variances)).sum()
    return _closed(_lkj(diagonal, others, n, eta) + jacobian + of_scales)


def _wishart(
    value: Variable, rng: Variable, size: Variable, nu: Variable, root: Variable
) -> Variable:
    """For a large `nu`, the Bartlett factor's diagonal is taken as gamma variables near a peak."""
    plain = pm.Wishart.logp(value, nu, root)
    if is_below(nu, LARGE_SHAPE):
        return _closed(plain)
    n, own = value.shape[-1], pt.linalg.cholesky(value)
    factor = pt.linalg.solve_triangular(root, own, lower=True)
    halves = pt.diagonal(factor, axis1=-2, axis2=-1) ** 2 / 2
    shapes = (nu[..., None] - pt.arange(n)) / 2
    is_near, series = near_peak(shapes, halves - shapes)
    parts = pt.switch(is_near, series, shapes * pt.log(halves) - halves - pt.gammaln(shapes))
    parts += pt.arange(n) / 2 * pt.log(halves) - (pt.tril(factor, -1) ** 2).sum(-1) / 2
    parts -= (n + 1) * pt.log(pt.diagonal(own, axis1=-2, axis2=-1))
    stable = parts.sum(-1) - n * (n - 1) / 4 * math.log(math.pi)
    return _closed(pt.switch(nu > LARGE_SHAPE, stable, plain))

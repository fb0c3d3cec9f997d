"""Differentiate a `KroneckerNormal` in its covariances, and not through their eigenvectors.

The gradient of an eigenvector divides by the gaps between eigenvalues. A kernel of low rank, or a
smooth one, has many that are zero but for rounding, and PyMC's gradient is then wrong.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Variable

from leapjet.model.passes.covariances import in_lower_triangle


def density(value: Variable, mean: Variable, sigma: Variable, *covariances: Variable) -> Variable:
    """Give PyMC's log density, of a vector or of each row of a matrix, with the right gradient."""
    operands = [pt.atleast_2d(value - mean), sigma**2, *covariances]
    operands = [each.astype(operands[0].dtype) for each in operands]
    inputs = [each.type() for each in operands]
    op = OpFromGraph(inputs, [_logp(*inputs)], inline=True, pullback=_pullback)
    return op(*operands) if value.ndim > 1 else op(*operands)[0]


class _Eigenbasis:
    """The residuals and their variances in the eigenvectors, with one axis for each covariance."""

    def __init__(self, residuals: Variable, noise: Variable, *covariances: Variable) -> None:
        values, self.vectors = zip(*map(pt.linalg.eigh, covariances), strict=True)
        axes = range(len(values))
        self.values = [
            each.dimshuffle([0 if other == axis else "x" for other in axes])
            for axis, each in enumerate(values)
        ]
        self.variances = functools.reduce(operator.mul, self.values) + noise
        shape = residuals.shape[0], *(each.shape[0] for each in covariances)
        self.residuals = _rotated(residuals.reshape(shape), self.vectors)
        self.axes = tuple(axis + 1 for axis in axes)


def _rotated(rows: Variable, matrices: Sequence[Variable]) -> Variable:
    """Each product takes the first axis after the rows', and puts its result last."""
    for matrix in matrices:
        rows = pt.tensordot(rows, matrix, [[1], [0]])
    return rows


def _logp(*inputs: Variable) -> Variable:
    basis = _Eigenbasis(*inputs)
    squares = (basis.residuals**2 / basis.variances).sum(basis.axes)
    return (-(squares + pt.log(2 * np.pi * basis.variances).sum()) / 2).astype(inputs[0].dtype)


def _pullback(inputs: list[Variable], _: object, weights: list[Variable]) -> list[Variable]:
    basis, (weight,) = _Eigenbasis(*inputs), weights
    solved = basis.residuals / basis.variances
    weighted = solved * pt.shape_padright(weight, len(basis.axes))
    inverse = weight.sum() / basis.variances
    gradients = [
        -_rotated(weighted, [each.T for each in basis.vectors]).reshape(inputs[0].shape),
        ((weighted * solved).sum() - inverse.sum()) / 2,
    ]
    for axis, vectors in enumerate(basis.vectors):
        others = [other for other in range(len(basis.axes)) if other != axis]
        scale = functools.reduce(operator.mul, [basis.values[other] for other in others], 1)
        summed = [0, *(other + 1 for other in others)]
        inner = pt.tensordot(weighted * scale, solved, [summed, summed])
        inner -= pt.diag((inverse * scale).sum(others))
        gradients.append(in_lower_triangle(vectors @ inner @ vectors.T / 2))
    return [found.astype(each.dtype) for found, each in zip(gradients, inputs, strict=True)]

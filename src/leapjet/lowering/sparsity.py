"""Work out where the entries of sparse matrices are, on the host and once for each data set."""

from typing import Any

import numpy as np
import scipy.sparse
from pytensor.graph.basic import Apply

from leapjet.lowering import host

type Matrix = scipy.sparse.csr_matrix | scipy.sparse.csc_matrix


def without_duplicates(matrix: Matrix) -> Matrix:
    """Add up entries that share a position. A matrix that has none keeps its entries' order."""
    summed = matrix.copy()
    summed.sum_duplicates()
    return matrix if summed.nnz == matrix.nnz else summed


def entries(matrix: Matrix) -> np.ndarray:
    """Return the stored entries as a vector."""
    return np.asarray(matrix.data)


def coordinates(matrix: Matrix, axis: int) -> np.ndarray:
    """Return each stored entry's row, for axis 0, or its column, for axis 1."""
    return matrix.tocoo().coords[axis]


def outer_coordinates(indptr: np.ndarray) -> np.ndarray:
    """Return each stored entry's row in a CSR matrix, or its column in a CSC matrix."""
    return np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))


def assembled(node: Apply, indices: np.ndarray, indptr: np.ndarray, shape: np.ndarray) -> Matrix:
    """Build and check the pattern of the matrix that a `CSM` node assembles."""
    (matrix,) = host.evaluate(node, np.ones(len(indices)), indices, indptr, shape)
    matrix.copy().check_format(full_check=True)
    if without_duplicates(matrix) is not matrix:
        raise ValueError("a position occurs twice; add such entries up beforehand")
    return matrix


def numbered(matrix: Matrix, first: int = 1) -> Matrix:
    """Copy the pattern, with entries that count from `first`."""
    numbers = np.arange(first, first + matrix.nnz, dtype=float)
    return type(matrix)((numbers, matrix.indices.copy(), matrix.indptr.copy()), matrix.shape)


def numbers(result: Any) -> np.ndarray:
    """Read what an Op has made of `numbered` matrices as indices. 0 stands for an absent entry."""
    return np.asarray(result.data if scipy.sparse.issparse(result) else result, np.int32)


def union(a: Matrix, b: Matrix) -> Matrix:
    """Return the pattern of the positions that either matrix has."""
    return (numbered(a) + numbered(b)).asformat(a.format)


def intersection(a: Matrix, b: Matrix) -> Matrix:
    """Return the pattern of the positions that both matrices have."""
    return numbered(a).multiply(numbered(b)).asformat(a.format)


def located(source: Matrix, target: Matrix) -> np.ndarray:
    """Find for each entry of `target` the number of the same position in `source`, or else 0."""
    if source.shape != target.shape:
        raise ValueError(f"the shapes {source.shape} and {target.shape} differ")
    if not target.nnz:
        return np.zeros(0, int)
    return numbers(numbered(source)[target.tocoo().coords]).ravel()

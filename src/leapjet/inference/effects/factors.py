"""Square roots `Q = R R'` of the precision `Q = B' diag(a) B`, for a `B` of one sparse pattern."""

import copy
from collections.abc import Callable
from typing import Protocol

import numpy as np
import qdldl
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from leapjet.errors import UnsupportedError

# A row with more entries than this would fill the factor in.
HEAVY_ROW = 64
# So many heavy rows, such as a sum that is held near zero, are an update of low rank.
MOST_HEAVY_ROWS = 8
LARGEST_DENSE = 2100
MOST_PAIRS = 2**23
# A sparse factorisation is not even tried if that of a band around the matrix takes more products.
MOST_WORK_IN_A_BAND = 2e10
# LAPACK does this many products in the time of one by QDLDL.
DENSE_SPEED = 12


type Sparse = scipy.sparse.csr_array | scipy.sparse.csc_array


def with_data(pattern: Sparse, data: np.ndarray) -> Sparse:
    """Give a matrix other values. SciPy's checks of a new one take longer than its products."""
    matrix = copy.copy(pattern)
    matrix.data = data
    return matrix


class Root(Protocol):
    """If `u` is a standard normal, `colour(u)` is a normal of the precision `R R'`."""

    log_determinant: float
    """This is that of `R`."""

    def colour(self, u: np.ndarray) -> np.ndarray:
        """Solve `R' x = u`."""

    def whiten(self, x: np.ndarray) -> np.ndarray:
        """Compute `R' x`."""

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """Solve `R y = gradient`, which gives the gradient in `u`."""

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Solve `R R' x = vector`."""
        return self.colour(self.pull(vector))


class _Dense(Root):
    def __init__(self, lower: np.ndarray) -> None:
        self.lower, self.log_determinant = lower, float(np.log(lower.diagonal()).sum())

    def colour(self, u: np.ndarray) -> np.ndarray:
        return scipy.linalg.blas.dtrsv(self.lower, u, lower=1, trans=1)

    def whiten(self, x: np.ndarray) -> np.ndarray:
        return x @ self.lower

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        return scipy.linalg.blas.dtrsv(self.lower, gradient, lower=1)


class _Sparse(Root):
    """QDLDL solves only with the whole of `Q`, so a solve with `R` is that and a product."""

    def __init__(self, solver: qdldl.Solver) -> None:
        self._solver = solver
        self.below, diagonal, self._order = solver.factors()
        if not (diagonal > 0).all():
            raise np.linalg.LinAlgError
        self._above, self._scales = self.below.T, np.sqrt(diagonal)
        self.log_determinant = float(np.log(self._scales).sum())

    def colour(self, u: np.ndarray) -> np.ndarray:
        scaled, product = self._scales * u, np.empty_like(u)
        product[self._order] = scaled + self.below @ scaled
        return self._solver.solve(product)

    def whiten(self, x: np.ndarray) -> np.ndarray:
        ordered = x[self._order]
        return self._scales * (ordered + self._above @ ordered)

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        return self.whiten(self.solve(gradient))

    def solve(self, vector: np.ndarray) -> np.ndarray:
        return self._solver.solve(vector)


class _Updated(Root):
    """This is the root `R (I + W W') ** 0.5` of `R R' + V' V`, where `R W = V'`."""

    def __init__(self, root: Root, rows: np.ndarray) -> None:
        self._root = root
        pulled = np.array([root.pull(row) for row in rows])
        _, lengths, self._directions = np.linalg.svd(pulled, full_matrices=False)
        self._stretch = np.hypot(1, lengths)
        self.log_determinant = root.log_determinant + float(np.log(self._stretch).sum())

    def _stretched(self, vector: np.ndarray, power: int) -> np.ndarray:
        return vector + (self._directions @ vector * (self._stretch**power - 1)) @ self._directions

    def colour(self, u: np.ndarray) -> np.ndarray:
        return self._root.colour(self._stretched(u, -1))

    def whiten(self, x: np.ndarray) -> np.ndarray:
        return self._stretched(self._root.whiten(x), 1)

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        return self._stretched(self._root.pull(gradient), -1)


type Factorise = Callable[[np.ndarray, np.ndarray], Root]
"""Gives a root from the values of `B` and the weights `a`, or raises a `LinAlgError`.

A root holds until the next call of the function that has made it.
"""


class Precisions:
    """An instance knows where each product of two values of `B` goes in `Q`."""

    def __init__(self, pattern: scipy.sparse.csr_array) -> None:
        self._size, counts = pattern.shape[1], np.diff(pattern.indptr)
        rows, columns = np.repeat(np.arange(len(counts)), counts), pattern.indices.astype(int)
        self._heavy = np.flatnonzero(counts > HEAVY_ROW)
        self._is_dense = len(self._heavy) > MOST_HEAVY_ROWS
        is_heavy = counts[rows] > HEAVY_ROW
        # Each value of a light row pairs with itself, and with those after it.
        partners = np.where(is_heavy, 0, pattern.indptr[rows + 1] - np.arange(len(rows)))
        if partners.sum() > MOST_PAIRS or (self._is_dense and self._size > LARGEST_DENSE):
            raise UnsupportedError("the effects are coupled too densely")
        self._heavy_values = np.flatnonzero(is_heavy)
        self._heavy_places = (
            np.searchsorted(self._heavy, rows[is_heavy]) * self._size + columns[is_heavy]
        )
        self._first = np.repeat(np.arange(len(rows)), partners)
        self._second = (
            self._first + np.arange(len(self._first)) - (partners.cumsum() - partners)[self._first]
        )
        self._rows = rows[self._first]
        self._places = columns[self._second] * self._size + columns[self._first]
        self.work = 2.0 * len(self._first) + len(self._heavy_values)
        """This is about the time of one factorisation, in products of a sparse one."""
        if self._is_dense:
            self.work += (len(self._heavy) / 2 + self._size / 6) * self._size**2 / DENSE_SPEED
            return
        diagonal = np.arange(self._size) * (self._size + 1)
        used = np.union1d(self._places, diagonal)
        self._places = np.searchsorted(used, self._places)
        starts = np.searchsorted(used, np.arange(self._size + 1) * self._size)
        # Any values will do that make it positive definite.
        values = np.where(np.isin(used, diagonal), self._size + 1.0, 1.0)
        self._upper = scipy.sparse.csc_matrix((values, used % self._size, starts))
        if _work_in_a_band(self._upper) > MOST_WORK_IN_A_BAND:
            raise UnsupportedError("the factor of the effects' precision would fill in")
        heights = np.diff(qdldl.Solver(self._upper, upper=True).factors()[0].indptr).astype(float)
        self.work += float((heights**2).sum() / 2 + 8 * heights.sum())

    def factoriser(self) -> Factorise:
        """Make a function with a workspace of its own."""
        if self._is_dense:
            return self._dense
        upper, solver = self._upper.copy(), qdldl.Solver(self._upper, upper=True)

        def factorise(values: np.ndarray, weights: np.ndarray) -> Root:
            upper.data[:] = np.bincount(self._places, self._products(values, weights), upper.nnz)
            solver.update(upper, upper=True)
            root = _Sparse(solver)
            return _Updated(root, self._heavy_rows(values, weights)) if len(self._heavy) else root

        return factorise

    def _dense(self, values: np.ndarray, weights: np.ndarray) -> Root:
        size, rows = self._size, self._heavy_rows(values, weights)
        lower = np.bincount(self._places, self._products(values, weights), size**2)
        return _Dense(
            np.asfortranarray(np.linalg.cholesky(lower.reshape(size, size) + rows.T @ rows))
        )

    def _products(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights[self._rows] * values[self._first] * values[self._second]

    def _heavy_rows(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(self._heavy), self._size))
        rows.ravel()[self._heavy_places] = values[self._heavy_values]
        rows *= np.sqrt(weights[self._heavy])[:, None]
        return rows


def _work_in_a_band(upper: scipy.sparse.csc_matrix) -> float:
    """Bound the work of a factorisation in linear time. Columns such as an intercept's go last."""
    whole = (upper + upper.T).tocsr()
    is_light = np.diff(whole.indptr) <= 10 * np.sqrt(whole.shape[0])
    light = whole[is_light][:, is_light]
    order = reverse_cuthill_mckee(light, symmetric_mode=True)
    ordered = light[order][:, order]
    widths = np.arange(len(order)) - np.minimum.reduceat(ordered.indices, ordered.indptr[:-1])
    return float(((widths + (~is_light).sum()).astype(float) ** 2).sum())

"""Cholesky factors `Q = R R'` of the effects' precision, for one sparse pattern of the rows."""

import copy
from collections.abc import Callable
from typing import Protocol

import numpy as np
import qdldl
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from leapjet.errors import UnsupportedError
from leapjet.inference.effects.assembly import Pairs, Pattern
from leapjet.options.block_update import FACTORS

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
    def __init__(self, upper: np.ndarray) -> None:
        self._upper, self.log_determinant = upper, float(np.log(upper.diagonal()).sum())

    def colour(self, u: np.ndarray) -> np.ndarray:
        return scipy.linalg.blas.dtrsv(self._upper, u)

    def whiten(self, x: np.ndarray) -> np.ndarray:
        return self._upper @ x

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        return scipy.linalg.blas.dtrsv(self._upper, gradient, trans=1)


class _Sparse(Root):
    """QDLDL solves only with the whole of `Q`, so a solve with `R` is that and a product."""

    def __init__(self, solver: qdldl.Solver) -> None:
        self._solver = solver
        self._below, diagonal, self._order = solver.factors()
        if not (diagonal > 0).all():
            raise np.linalg.LinAlgError
        self._above, self._scales = self._below.T, np.sqrt(diagonal)
        self.log_determinant = float(np.log(self._scales).sum())

    def colour(self, u: np.ndarray) -> np.ndarray:
        scaled, product = self._scales * u, np.empty_like(u)
        product[self._order] = scaled + self._below @ scaled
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
"""Gives a root from the light and heavy parts of a precision, or raises a `LinAlgError`.

A root holds until the next call of the function that has made it.
"""


class Precisions:
    """An instance knows where each product of two entries of `B` goes in `Q`."""

    def __init__(self, pattern: Pattern, partners: np.ndarray) -> None:
        starts, (height, size) = pattern.ones.indptr, pattern.ones.shape
        rows, columns = pattern.rows, pattern.ones.indices.astype(int)
        is_heavy = (np.diff(starts) > FACTORS.heavy_row) & (partners == np.arange(height))
        heavy_rows, is_heavy = np.flatnonzero(is_heavy), is_heavy[rows]
        self._is_dense = len(heavy_rows) > FACTORS.most_heavy_rows
        # Each entry of a light row pairs with those of its partner, from its own column on.
        begins = np.searchsorted(rows * size + columns, partners[rows] * size + columns)
        counts = np.where(is_heavy, 0, starts[partners[rows] + 1] - begins)
        if counts.sum() > FACTORS.most_pairs or (self._is_dense and size > FACTORS.largest_dense):
            raise UnsupportedError("the effects are coupled too densely")
        heavy = np.full((len(heavy_rows), size), len(rows))
        places = np.searchsorted(heavy_rows, rows[is_heavy]), columns[is_heavy]
        heavy[places] = np.flatnonzero(is_heavy)
        first = np.repeat(np.arange(len(rows)), counts)
        second = np.arange(len(first)) + (begins - counts.cumsum() + counts)[first]
        places, diagonal = columns[second] * size + columns[first], np.arange(size) * (size + 1)
        self._used = used = np.union1d(places, diagonal)
        self.count = len(used)
        self.pairs = Pairs(first, second, np.searchsorted(used, places), heavy, heavy_rows)
        self.work = 2.0 * len(first) + heavy.size
        """This is about the time of one factorisation, in products of a sparse one."""
        if self._is_dense:
            self.work += (len(heavy) / 2 + size / 6) * size**2 / FACTORS.dense_speed
            return
        # Any values will do that make it positive definite.
        values = np.where(np.isin(used, diagonal), size + 1.0, 1.0)
        starts = np.searchsorted(used, np.arange(size + 1) * size)
        self._upper = scipy.sparse.csc_matrix((values, used % size, starts))
        if _work_in_a_band(self._upper) > FACTORS.most_work_in_a_band:
            raise UnsupportedError("the factor of the effects' precision would fill in")
        heights = np.diff(qdldl.Solver(self._upper, upper=True).factors()[0].indptr).astype(float)
        self.work += float((heights**2).sum() / 2 + 8 * heights.sum())

    def factoriser(self) -> Factorise:
        """Make a function with a workspace of its own."""
        if self._is_dense:
            return self._dense
        solver = qdldl.Solver(self._upper, upper=True)

        def factorise(light: np.ndarray, heavy: np.ndarray) -> Root:
            solver.update(with_data(self._upper, light), upper=True)
            root = _Sparse(solver)
            return _Updated(root, heavy) if len(heavy) else root

        return factorise

    def _dense(self, light: np.ndarray, heavy: np.ndarray) -> Root:
        precision = heavy.T @ heavy
        precision.ravel()[self._used] += light
        return _Dense(np.linalg.cholesky(precision).T)


def _work_in_a_band(upper: scipy.sparse.csc_matrix) -> float:
    """Bound the work of a factorisation in linear time. Columns such as an intercept's go last."""
    whole = (upper + upper.T).tocsr()
    is_light = np.diff(whole.indptr) <= 10 * np.sqrt(whole.shape[0])
    light = whole[is_light][:, is_light]
    order = reverse_cuthill_mckee(light, symmetric_mode=True)
    ordered = light[order][:, order]
    widths = np.arange(len(order)) - np.minimum.reduceat(ordered.indices, ordered.indptr[:-1])
    return float(((widths + (~is_light).sum()).astype(float) ** 2).sum())

"""Assemble the normal approximation of the effects at some hyperparameters, inside a program.

The density reads the effects `x` through rows `r = B x + c`. In each row it is replaced by the
parabola whose slopes are its own on either side of a fixed *anchor*. That is exact for the rows of
a normal prior or likelihood, wherever their anchors are. Where two rows are multiplied together,
the slope of each follows the other, its *partner*. With the curvatures `a`, the precision is
`Q = B' diag(a) B[partners]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from leapjet.inference.arrays import AnyArray
from leapjet.inference.effects.parameters import Anchors


class Pattern:
    """An instance says where the listed values of a sparse matrix go. Column -1 is an offset."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> None:
        height, width = shape
        is_offset = columns < 0
        used = np.unique((rows * width + columns)[~is_offset])
        places = np.searchsorted(used, rows * width + columns)
        self.places = np.where(is_offset, len(used) + rows, places)
        """The place of each listed value among the matrix's entries, which the offset follows."""
        self.rows = used // width
        starts = np.searchsorted(used, np.arange(height + 1) * width)
        self.ones = scipy.sparse.csr_array((np.ones(len(used)), used % width, starts), shape)
        self.transposed = self.ones.T


class Pairs(NamedTuple):
    """Each product of two entries of `B` is added to one of `Q`, unless their row is heavy."""

    first: AnyArray
    second: AnyArray
    places: AnyArray
    heavy: AnyArray
    """The heavy rows are written out. For each of their places, this has the entry of `B`."""
    heavy_rows: AnyArray


class Layout(NamedTuple):
    """These indices are arguments of the program."""

    places: AnyArray
    rows: AnyArray
    columns: AnyArray
    partners: AnyArray
    pairs: Pairs


class Assembled(NamedTuple):
    """The approximation has the log density `shift' x - x' Q x / 2`."""

    entries: AnyArray
    offset: AnyArray
    shift: AnyArray
    light: AnyArray
    """These are the entries of the upper triangle of `Q`, without the heavy rows' part."""
    heavy: AnyArray
    """`Q` also has `heavy' heavy`."""


def assembled(
    layout: Layout,
    size: int,
    count: int,
    values: Array,
    slopes: Callable[[Array], Array],
    anchors: Anchors,
) -> Assembled:
    """Approximate `size` effects, whose precision has `count` light entries.

    `values` are those that the pattern of the rows lists, and `slopes` gives the gradient in them.
    """
    partners, pairs, (centres, widths) = layout.partners, layout.pairs, anchors
    sums = _summed(values, layout.places, len(layout.rows) + len(partners))
    entries, offset = sums[: len(layout.rows)], sums[len(layout.rows) :]
    low, high = slopes(centres - widths), slopes(centres + widths)
    weights = (low - high) / (2 * _taken(widths, partners))
    weights = jnp.where(partners == jnp.arange(len(partners)), jnp.maximum(weights, 0), weights)
    at_zero = (low + high) / 2 + weights * _taken(centres - offset, partners)
    weighted = entries * _taken(weights, layout.rows)
    products = _taken(weighted, pairs.first) * _taken(entries, pairs.second)
    heavy = _taken(jnp.append(entries, 0), pairs.heavy)
    return Assembled(
        entries,
        offset,
        _summed(entries * _taken(at_zero, layout.rows), layout.columns, size),
        _summed(products, pairs.places, count),
        heavy * jnp.sqrt(_taken(weights, pairs.heavy_rows))[:, None],
    )


def _taken(values: AnyArray, places: Array) -> Array:
    return jnp.asarray(values).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _summed(values: Array, places: Array, length: int) -> Array:
    sums = jnp.zeros(length, values.dtype).at[places]
    return sums.add(values, mode="promise_in_bounds", wrap_negative_indices=False)

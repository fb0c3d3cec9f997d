"""These rules look values up in sorted tables, splines, choices and flat indices."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from pymc.distributions.dist_math import SplineWrapper
from pytensor.graph.basic import Apply
from pytensor.tensor.basic import Choose, PermuteRowElements
from pytensor.tensor.extra_ops import RavelMultiIndex, SearchsortedOp, UnravelIndex
from pytensor.typed_list.basic import GetItem, Length, MakeList
from scipy.interpolate import BSpline, PPoly, UnivariateSpline

from leapjet.backend.upstream.scipy import as_polynomials
from leapjet.errors import DataIndexError
from leapjet.lowering import callbacks
from leapjet.lowering.registry import rule, traced_rule
from leapjet.lowering.rules.indexing import describe
from leapjet.lowering.values import NeedsValue, Value, is_traced, shape_of
from leapjet.lowering.walk import Walk

# Up to this length, comparing with every entry beats a binary search.
LONGEST_COMPARED = 64


def _search(table: Array, x: Array, side: str) -> Array:
    method = "compare_all" if len(table) <= LONGEST_COMPARED else "scan_unrolled"
    return jnp.searchsorted(table, x, side, method=method)


@rule(SearchsortedOp)
def search_sorted(node: Apply, table: Array, x: Array, order: Array | None = None) -> Array:
    return _search(table if order is None else jnp.take(table, order, mode="clip"), x, node.op.side)


def _pieces(spline: Any) -> tuple[PPoly, str] | None:
    """Convert the spline to polynomials, and say what it does beyond its ends."""
    if isinstance(spline, UnivariateSpline):
        outside = ("extrapolate", "zero", "nan", "constant")[spline.ext]
        return as_polynomials(spline), outside
    if isinstance(spline, BSpline | PPoly) and spline.c.ndim == 1 + isinstance(spline, PPoly):
        outside = {True: "extrapolate", False: "nan"}.get(spline.extrapolate, "periodic")
        if isinstance(spline, PPoly):
            return (spline, outside) if spline.x[0] < spline.x[-1] else None
        whole, inner = PPoly.from_spline(spline), slice(spline.k, -spline.k or None)
        return PPoly(whole.c[:, inner], whole.x[inner]), outside
    return None


@traced_rule(SplineWrapper)
def spline(walk: Walk, node: Apply, value: Value) -> Any:
    """Evaluate a SciPy spline as piecewise polynomials, or call back if it is of another kind."""
    if (found := _pieces(node.op.spline)) is None:
        return callbacks.call_back(walk, node, value)
    pieces, outside = found
    wide = np.diff(pieces.x) > 0
    starts, coefficients = (
        jnp.asarray(walk.array(walk.derive(np.array, table)))
        for table in (pieces.x[:-1][wide], pieces.c[:, wide])
    )
    x, low, high = walk.array(value), float(pieces.x[0]), float(pieces.x[-1])
    if outside == "constant":
        x = jnp.clip(x, low, high)
    if outside == "periodic":
        x = low + (x - low) % (high - low)
    piece = jnp.maximum(_search(starts, x, "right") - 1, 0)
    y = jnp.polyval(coefficients[:, piece], x - starts[piece], unroll=len(coefficients))
    if outside in ("zero", "nan"):
        return jnp.where((x < low) | (x > high), 0 if outside == "zero" else np.nan, y)
    return y


def _within(walk: Walk, node: Apply, place: int, value: Value, length: int, mode: str) -> Array:
    """Bring an index into range by NumPy's `mode`, which is "raise", "wrap" or "clip"."""
    message = (
        f"{describe(node.inputs[place], value, 'an array')} gives {node.op} an index outside "
        f"0 to {length - 1}."
    )
    if mode == "raise" and not is_traced(value):
        walk.derive(_insist_within, value, length, message)
    index = walk.array(value).astype(int)
    if mode == "raise" and is_traced(value):
        walk.require((index >= 0) & (index < length), DataIndexError(message))
    return index % length if mode == "wrap" else jnp.clip(index, 0, length - 1)


def _insist_within(index: np.ndarray, length: int, message: str) -> None:
    if (outside := (index < 0) | (index >= length)).any():
        raise DataIndexError(f"{message} It holds {index[outside].flat[0]}.")


@traced_rule(Choose)
def choose(walk: Walk, node: Apply, index: Value, choices: Value) -> Any:
    """Pick each entry from the array that its index names, as `numpy.choose` does."""
    options = walk.array(choices if is_traced(choices) else walk.derive(np.asarray, choices))
    return jnp.choose(
        _within(walk, node, 0, index, len(options), node.op.mode), options, mode="clip"
    )


@traced_rule(UnravelIndex)
def unravel(walk: Walk, node: Apply, index: Value, lengths: Value) -> Any:
    """Turn flat indices into one index for each axis."""
    direction = 1 if node.op.order == "C" else -1
    shape = walk.known(lengths).tolist()[::direction]
    flat = _within(walk, node, 0, index, math.prod(shape), "raise")
    return list(jnp.unravel_index(flat, shape))[::direction]


@traced_rule(RavelMultiIndex)
def ravel(walk: Walk, node: Apply, *values: Value) -> Any:
    """Turn one index for each axis into flat indices."""
    shape = walk.known(values[-1]).tolist()
    modes = [node.op.mode] * len(shape) if isinstance(node.op.mode, str) else node.op.mode
    indices = [_within(walk, node, i, values[i], n, modes[i]) for i, n in enumerate(shape)]
    return jnp.ravel_multi_index(indices, shape, "clip", node.op.order)


@traced_rule(PermuteRowElements)
def permute_rows(walk: Walk, node: Apply, x: Value, order: Value) -> Any:
    """Reorder the entries along the last axis by a permutation, or by its inverse."""
    positions = _within(walk, node, 1, order, shape_of(x)[-1], "raise")
    array, positions = jnp.broadcast_arrays(walk.array(x), positions)
    return jnp.take_along_axis(array, jnp.argsort(positions) if node.op.inverse else positions, -1)


@rule(MakeList)
def make_list(node: Apply, *items: Array) -> Array:
    """Stack the items, which is the form that a list has on the device."""
    if len({item.shape for item in items}) > 1:
        raise NeedsValue
    return jnp.stack(items)


@rule(GetItem, known=[1])
def list_item(node: Apply, items: Array, index: Any) -> Array:
    return items[index if isinstance(index, slice) else range(len(items))[int(index)]]


@rule(Length)
def list_length(node: Apply, items: Array) -> np.ndarray:
    return np.asarray(len(items))

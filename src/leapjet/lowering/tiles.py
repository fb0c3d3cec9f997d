"""Work on many rows, a tile at a time, so that it stays in a CPU's cache.

XLA takes each operation over all rows before it starts the next. Where the rows do not fit the
cache, each of those passes waits for memory. But until rows meet, as in a sum, all the operations
can be done for some rows and then for the next, and the sums added up.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

# Less than this fits many a CPU's last cache, and there tiles cost up to half as much again.
LEAST_DATA_BYTES = 32 * 2**20
TILE_BYTES = 2**18
# In a shorter tile, the start of each operation costs more than the cache saves.
FEWEST_ROWS = 256
# Tiles are copies, which gain nothing if this share of the data must then be read whole anyway.
LARGEST_SHARE_LEFT = 0.5

_ELEMENTWISE = frozenset(
    """
    abs acos acosh add and asin asinh atan atan2 atanh bitcast_convert_type ceil clamp
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg not or pow rem round
    rsqrt select_n sign sin sinh sqrt square sub tan tanh xor
    """.split()  # noqa: SIM905
)
_COMBINED_BY = {
    "dot_general": lax.add,
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_SHAPE_PARAMETER = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}

type Values = dict[Var, Any]


class _Stages(NamedTuple):
    before: list[JaxprEqn]
    tiled: list[JaxprEqn]
    after: list[JaxprEqn]


class Data(NamedTuple):
    """This holds arrays whose longest axis is the rows, and copies that are cut into tiles."""

    arrays: Sequence[Any]
    cuts: dict[int, Any]
    """This maps an array's position to a stack of all its tiles but the first."""


def pay(arrays: Sequence[Any]) -> bool:
    """Tell whether these arrays are large enough to be worked on in tiles."""
    rows = _rows(arrays)
    return tile_length(rows, _bytes(arrays, rows)) > 0


def cut(arrays: Sequence[Any]) -> Data:
    """Copy matrices into tiles on the host. One piece is read faster than part of each column."""
    rows = _rows(arrays)
    cuts = {}
    if tile := tile_length(rows, _bytes(arrays, rows)):
        count, first = _split(rows, tile)
        for position, array in enumerate(arrays):
            if array.shape.count(rows) == 1 and array.size > rows == array.shape[-1]:
                tiles = np.asarray(array)[..., first:].reshape(*array.shape[:-1], count, tile)
                cuts[position] = np.ascontiguousarray(np.moveaxis(tiles, -2, 0))
    return Data(arrays, cuts)


def in_tiles[T](function: Callable[..., T], prepared: Data, *others: Any) -> T:
    """Trace `function(prepared.arrays, *others)` as a loop over tiles, where that pays."""
    data = prepared.arrays
    rows = _rows(data)
    held = _bytes(data, rows)
    if not (tile := tile_length(rows, held)):
        return function(data, *others)
    inputs = jax.tree.leaves((data, *others))
    nested, forms = jax.make_jaxpr(function, return_shape=True)(data, *others)
    closed = jax.make_jaxpr(lambda *inputs: _inlined(nested, inputs))(*inputs)
    stages, outputs = _stages(closed.jaxpr.eqns, rows), closed.jaxpr.outvars
    needed = _variables([*outputs, *(atom for e in stages.after for atom in e.invars)])
    needed -= {
        v for e in stages.before if e.primitive.name == "broadcast_in_dim" for v in e.outvars
    }
    if not stages.tiled or _bytes([v.aval for v in needed], rows) > LARGEST_SHARE_LEFT * held:
        return function(data, *others)
    values = _given(closed, inputs)
    _run(stages.before, values)
    cuts = {closed.jaxpr.invars[position]: tiles for position, tiles in prepared.cuts.items()}
    values |= _over_tiles(stages.tiled, values, cuts, needed, rows, tile)
    _run(stages.after, values)
    return jax.tree.unflatten(jax.tree.structure(forms), _read(values, outputs))


def tile_length(rows: int, held: int) -> int:
    """Choose the rows in a tile for data of `held` bytes, or 0 where tiles do not pay."""
    length = rows * TILE_BYTES // max(held, 1) // 16 * 16
    return length if held >= LEAST_DATA_BYTES and length >= FEWEST_ROWS else 0


def _rows(arrays: Sequence[Any]) -> int:
    return max((length for array in arrays for length in array.shape), default=0)


def _split(rows: int, tile: int) -> tuple[int, int]:
    """Count the tiles after the first, and the rows that they leave for the first."""
    count = math.ceil(rows / tile) - 1
    return count, rows - count * tile


def _bytes(arrays: Sequence[Any], rows: int) -> int:
    return sum(a.size * a.dtype.itemsize for a in arrays if rows in getattr(a, "shape", ()))


def _variables(atoms: Sequence[Any]) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _is_boolean(atom: Any) -> bool:
    return atom.aval.dtype == bool


def _read(values: Values, atoms: Sequence[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def _given(closed: Any, inputs: Sequence[Any]) -> Values:
    variables = (*closed.jaxpr.constvars, *closed.jaxpr.invars)
    return dict(zip(variables, (*closed.consts, *inputs), strict=True))


def _inlined(closed: Any, inputs: Sequence[Any]) -> list[Any]:
    values = _given(closed, inputs)
    _run(closed.jaxpr.eqns, values)
    return _read(values, closed.jaxpr.outvars)


def _run(equations: Sequence[JaxprEqn], values: Values) -> None:
    for equation in equations:
        primitive, operands = equation.primitive, _read(values, equation.invars)
        if primitive.name in ("jit", "custom_jvp_call"):
            inner = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
            results = _inlined(inner, operands)
        else:
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))


def _stages(equations: Sequence[JaxprEqn], rows: int) -> _Stages:
    """Sort the equations into those that run before, within and after the loop over tiles."""
    stages, partial, late = _Stages([], [], []), set[Var](), set[Var]()
    for equation in equations:
        inputs = _variables(equation.invars)
        if inputs.isdisjoint(late) and _is_separable(equation, rows):
            stages.tiled.append(equation)
            if not any(rows in _shape(v) for v in inputs):
                # A broadcast costs nothing, so each stage that wants it has its own.
                stages.before.append(equation)
            else:
                (partial if rows in _shape(equation.outvars[0]) else late).update(equation.outvars)
        elif inputs.isdisjoint(late) and inputs.isdisjoint(partial):
            stages.before.append(equation)
        else:
            stages.after.append(equation)
            late.update(equation.outvars)
    return stages


def _is_separable(equation: JaxprEqn, rows: int) -> bool:
    """Tell whether each row of the result follows from that row alone, or is reduced away."""
    name, parameters = equation.primitive.name, equation.params
    shapes = [_shape(atom) for atom in equation.invars]
    result = _shape(equation.outvars[0]) if equation.outvars else ()
    has_rows = [rows in shape for shape in shapes]
    if max(shape.count(rows) for shape in (*shapes, result)) != 1:
        return False
    if any(isinstance(atom, Literal) and rows in _shape(atom) for atom in equation.invars):
        return False
    match name:
        case "scatter-add":
            return has_rows == [False, True, True] and shapes[1][-1] != rows
        case "gather":
            return has_rows == [False, True] and shapes[1][-1] != rows
        case "reshape":
            before, after = ([n for n in shape if n != 1] for shape in (shapes[0], result))
            return before == after and parameters["dimensions"] is None
        case "slice" | "concatenate":
            axes = {shape.index(rows) if rows in shape else None for shape in (*shapes, result)}
            return len(axes) == 1
        case "optimization_barrier":
            return all(has_rows)
        case "dot_general" | "reduce_sum" if _is_boolean(equation.outvars[0]):
            return False
    return name in {*_ELEMENTWISE, *_COMBINED_BY, "broadcast_in_dim", "squeeze", "transpose"}


def _resized(equation: JaxprEqn, rows: int, length: int) -> JaxprEqn:
    name = _SHAPE_PARAMETER.get(equation.primitive.name)
    if name is None:
        return equation
    shape = list(equation.params[name])
    shape[_shape(equation.outvars[0]).index(rows)] = length
    return equation.replace(params={**equation.params, name: tuple(shape)})


def _over_tiles(
    equations: Sequence[JaxprEqn],
    values: Values,
    cuts: Values,
    needed: set[Var],
    rows: int,
    tile: int,
) -> Values:
    """Run `equations` tile by tile. Give their reductions, and all rows of the `needed` arrays."""
    maps = [e for e in equations if rows in _shape(e.outvars[0])]
    reductions = [e for e in equations if rows not in _shape(e.outvars[0])]
    sources = {v: _shape(v).index(rows) for v in values if rows in _shape(v)}
    kept = [v for e in maps for v in e.outvars if v in needed]

    def add_tile(
        start: Any, length: int, ready: Values, totals: list[Any], wholes: list[Array]
    ) -> Any:
        own = values | ready
        for v, axis in sources.items():
            if v not in ready:
                own[v] = lax.dynamic_slice_in_dim(
                    values[v], start, length, axis, allow_negative_indices=False
                )
        _run([_resized(equation, rows, length) for equation in maps], own)
        return [_added(e, own, total) for e, total in zip(reductions, totals, strict=True)], [
            lax.dynamic_update_slice_in_dim(
                whole, own[v], start, _shape(v).index(rows), allow_negative_indices=False
            )
            for v, whole in zip(kept, wholes, strict=True)
        ]

    def add_next(number: Array, so_far: Any) -> Any:
        ready = {
            v: lax.dynamic_index_in_dim(tiles, number, 0, False, allow_negative_indices=False)
            for v, tiles in cuts.items()
        }
        return add_tile(first + number * tile, tile, ready, *so_far)

    count, first = _split(rows, tile)
    blanks = [jnp.empty(_shape(v), v.aval.dtype) for v in kept]  # type: ignore[attr-defined]
    # The first tile gives the totals to start from.
    start = add_tile(0, first, {}, [None] * len(reductions), blanks)
    totals, wholes = lax.fori_loop(0, count, add_next, start)
    return dict(zip([*(e.outvars[0] for e in reductions), *kept], [*totals, *wholes], strict=True))


def _added(reduction: JaxprEqn, values: Values, total: Array | None) -> Array:
    primitive, operands = reduction.primitive, _read(values, reduction.invars)
    if total is None:
        return primitive.bind(*operands, **reduction.params)
    if primitive.name == "scatter-add":
        return primitive.bind(total, *operands[1:], **reduction.params)
    return _COMBINED_BY[primitive.name](total, primitive.bind(*operands, **reduction.params))

"""How a loop over rows takes each of JAX's primitives.

A loop holds reals and booleans. It only moves integers about, converts them and indexes by them,
so that XLA always has them too.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from leapjet.lowering.fused import functions
from leapjet.lowering.fused.arrays import Rows, Shape, Unsupported, View, strides_of
from leapjet.lowering.fused.indexing import gather, scatter_add
from leapjet.lowering.fused.nodes import Node, where
from leapjet.lowering.fused.translation import Translation, each, shaped_as
from leapjet.options.fused_loop import FUSED_LOOP

BARRIER = "optimization_barrier"

type Rule = Callable[[Translation, JaxprEqn], None]


def translate(state: Translation, jaxpr: Any, for_xla: Collection[str] = ()) -> None:
    """Give each equation to a loop, unless it cannot take it or its primitive is `for_xla`."""
    for equation in jaxpr.eqns:
        rule = None if equation.primitive.name in for_xla else RULES.get(equation.primitive.name)
        kinds = {_kind(atom) for atom in (*equation.invars, *equation.outvars)}
        # XLA broadcasts and slices for nothing, and drops what only a loop has a use for.
        is_free = only_moves(equation) and all(map(state.is_outside, equation.invars))
        is_taken = False
        if rule and kinds <= set("fbiu") and len(state.graph) < FUSED_LOOP.most_nodes:
            with contextlib.suppress(Unsupported):
                rule(state, equation)
                is_taken = True
        if is_free or not is_taken:
            state.leave_to_xla(equation)
    for variable in jaxpr.outvars:
        state.bring_out(variable)


def only_moves(equation: JaxprEqn) -> bool:
    """Tell whether an equation rearranges entries, and computes none."""
    return RULES.get(equation.primitive.name) in (_same, _move_axes, _rearrange)


def _kind(atom: Any) -> str:
    return getattr(getattr(atom.aval, "dtype", None), "kind", "")


def _shape(atom: Any) -> Shape:
    return atom.aval.shape


def _operands(state: Translation, equation: JaxprEqn) -> tuple[list[np.ndarray], Shape, Shape]:
    """Give the nodes of the operands of an elementwise equation, and where their rows lie."""
    shape, forms = _shape(equation.outvars[0]), [state.form(atom) for atom in equation.invars]
    axes, space = state.find_rows(shape, forms)
    nodes = []
    for atom, form in zip(equation.invars, forms, strict=True):
        whole = form if _shape(atom) else form.moved((), len(shape))
        nodes.append(state.nodes_of(whole, shape, atom.aval.dtype, axes, space))  # type: ignore[attr-defined]
    return nodes, axes, space


def _entrywise(state: Translation, equation: JaxprEqn, function: Callable[..., Node]) -> None:
    operands, axes, space = _operands(state, equation)
    nodes = each(function, *operands)
    state.define(equation.outvars[0], Rows(nodes, axes, space))
    for node in nodes.flat:
        state.spared.setdefault((node, space), (equation.primitive.name, math.prod(space)))


def _arithmetic(state: Translation, equation: JaxprEqn) -> None:
    name, kinds = equation.primitive.name, {_kind(atom) for atom in equation.invars}
    known = {"f": functions.OF_REALS, "b": functions.OF_BOOLEANS}.get("".join(kinds), {})
    if name not in known:
        raise Unsupported
    extra = [equation.params[functions.PARAMETERS[name]]] if name in functions.PARAMETERS else []
    _entrywise(state, equation, lambda *operands: known[name](*operands, *extra))


def _select(state: Translation, equation: JaxprEqn) -> None:
    if _kind(equation.invars[0]) != "b" or _kind(equation.outvars[0]) not in "fb":
        raise Unsupported
    if len(equation.invars) != 3:
        raise Unsupported
    _entrywise(state, equation, lambda condition, no, yes: where(condition, yes, no))


def _convert(state: Translation, equation: JaxprEqn) -> None:
    before, after = _kind(equation.invars[0]), _kind(equation.outvars[0])
    if after not in "fb":
        raise Unsupported
    if (before == "b") == (after == "b"):
        _entrywise(state, equation, lambda x: x)
    else:
        _entrywise(
            state, equation, lambda x: where(x, 1.0, 0.0) if x.is_boolean else x.then("ne", 0.0)
        )


def _same(state: Translation, equation: JaxprEqn) -> None:
    """Pass arrays on. One loop computes each value once, and so needs no barrier."""
    for atom, result in zip(equation.invars, equation.outvars, strict=True):
        if not isinstance(rows := state.form(atom), Rows):
            raise Unsupported
        state.define(result, rows)
        if equation.primitive.name == BARRIER:
            state.pinned.update(rows.nodes.flat)


def _move_axes(state: Translation, equation: JaxprEqn) -> None:
    before, after = _shape(equation.invars[0]), _shape(equation.outvars[0])
    form = state.form(equation.invars[0])
    places: Sequence[int | None]
    if equation.primitive.name == "broadcast_in_dim":
        places = equation.params["broadcast_dimensions"]
    elif equation.primitive.name == "transpose":
        places = np.argsort(equation.params["permutation"]).tolist()
    elif equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        raise Unsupported
    elif [n for n in before if n != 1] == [n for n in after if n != 1]:
        long = (axis for axis, length in enumerate(after) if length != 1)
        places = [None if length == 1 else next(long) for length in before]
    else:
        raise Unsupported
    state.define(equation.outvars[0], form.moved(places, len(after)))


def _rearrange(state: Translation, equation: JaxprEqn) -> None:
    """Slice, join or reverse within each row."""
    name, parameters = equation.primitive.name, equation.params
    arrays = equation.invars[: {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(name)]
    starts = equation.invars[len(arrays) :]
    first, result = _shape(arrays[0]), _shape(equation.outvars[0])
    axes, space = state.find_rows(result, [state.form(atom) for atom in arrays])
    for atom in (*arrays, *equation.outvars):
        if tuple(_shape(atom)[axis] for axis in axes) != space:
            raise Unsupported
    if not all(isinstance(start, Literal) for start in starts):
        raise Unsupported
    # XLA moves a window back that would stick out.
    sizes = result if name == "dynamic_slice" else _shape(arrays[-1])
    lows = [max(0, min(int(s.val), n - k)) for s, n, k in zip(starts, first, sizes, strict=False)]  # type: ignore[union-attr]
    window = tuple(slice(low, low + size) for low, size in zip(lows, sizes, strict=False))
    x, *others = (state.nodes(atom, axes, space) for atom in arrays)
    match name:
        case "concatenate" if parameters["dimension"] not in axes:
            results = [np.concatenate([x, *others], parameters["dimension"])]
        case "split" if parameters["axis"] not in axes:
            results = np.split(x, np.cumsum(parameters["sizes"])[:-1], parameters["axis"])
        case "rev" if set(parameters["dimensions"]).isdisjoint(axes):
            results = [np.flip(x, parameters["dimensions"])]
        case "slice":
            steps = parameters["strides"] or [1] * x.ndim
            bounds = parameters["start_indices"], parameters["limit_indices"], steps
            results = [x[tuple(map(slice, *bounds))]]
        case "dynamic_slice":
            results = [x[window]]
        case "dynamic_update_slice":
            results = [x.copy()]
            results[0][window] = others[0]
        case _:
            raise Unsupported
    for variable, nodes in zip(equation.outvars, results, strict=True):
        state.define(variable, Rows(nodes, axes, space))


def _sum(nodes: Sequence[Node]) -> Node:
    if len(nodes) > 2 * FUSED_LOOP.strands:
        nodes = [
            reduce(operator.add, nodes[strand :: FUSED_LOOP.strands])
            for strand in range(FUSED_LOOP.strands)
        ]
    return reduce(operator.add, nodes)


_WITHIN_A_ROW: dict[str, Callable[[Sequence[Node]], Node]] = {
    "dot_general": _sum,
    "reduce_sum": _sum,
    "reduce_prod": partial(reduce, operator.mul),
    "reduce_max": partial(reduce, functions.maximum),
    "reduce_min": partial(reduce, functions.minimum),
    "reduce_and": partial(reduce, operator.and_),
    "reduce_or": partial(reduce, operator.or_),
}


def _reduce(state: Translation, equation: JaxprEqn) -> None:
    (atom,) = equation.invars
    axes, space = state.find_rows(_shape(atom), [state.form(atom)])
    rows = Rows(state.nodes(atom, axes, space), axes, space)
    _reduced(state, equation, rows, equation.params["axes"])


def _product(state: Translation, equation: JaxprEqn) -> None:
    """Multiply on the axes of the result followed by those summed over, and then sum."""
    summed, batched = equation.params["dimension_numbers"]
    result, forms = _shape(equation.outvars[0]), []
    shape = (*result, *(_shape(equation.invars[0])[axis] for axis in summed[0]))
    free = iter(range(len(batched[0]), len(result)))
    for atom, inner, batch in zip(equation.invars, summed, batched, strict=True):
        if _kind(atom) != "f":
            raise Unsupported
        places = {axis: place for place, axis in enumerate(batch)}
        places |= {axis: place for place, axis in enumerate(inner, len(result))}
        moves = [places[a] if a in places else next(free) for a in range(len(_shape(atom)))]
        forms.append(state.form(atom).moved(moves, len(shape)))
    axes, space = state.find_rows(shape, forms)
    factors = [state.nodes_of(form, shape, np.dtype(float), axes, space) for form in forms]
    rows = Rows(each(operator.mul, *factors), axes, space)
    _reduced(state, equation, rows, range(len(result), len(shape)))


def _reduced(state: Translation, equation: JaxprEqn, rows: Rows, over: Sequence[int]) -> None:
    name, (result,) = equation.primitive.name, equation.outvars
    is_logical = name in ("reduce_and", "reduce_or")
    within_rows = set(over).isdisjoint(rows.axes)
    if _kind(result) != ("b" if is_logical else "f"):
        raise Unsupported
    if not (within_rows or is_logical or _WITHIN_A_ROW[name] is _sum):
        raise Unsupported
    kept = [axis for axis in range(rows.nodes.ndim) if axis not in over]
    shape = tuple(1 if axis in over else n for axis, n in enumerate(rows.nodes.shape))
    groups = rows.nodes.transpose([*kept, *over]).reshape(math.prod(shape), -1)
    state.spared[result] = (name, rows.nodes.size * math.prod(rows.space))
    if name == "reduce_sum" and not kept and _sum_of_checked(state, result, rows):
        return
    nodes = np.array([_WITHIN_A_ROW[name](list(group)) for group in groups], object)
    rows = rows._replace(nodes=nodes.reshape(shape))
    if within_rows:
        places = [kept.index(axis) if axis in kept else None for axis in range(len(shape))]
        state.define(result, rows.moved(places, len(kept)))
        return
    strides = View(None, strides_of(_shape(result))).moved(kept, len(shape)).strides
    # All hold if none fails.
    if name == "reduce_and":
        rows = rows._replace(nodes=each(operator.invert, rows.nodes))
    total = state.summed(rows, strides, math.prod(_shape(result)))
    state.step(
        lambda flat: [shaped_as(result, flat == 0 if name == "reduce_and" else flat)],
        [total],
        [result],
    )


def _sum_of_checked(state: Translation, result: Any, rows: Rows) -> bool:
    """Choose after the sum where all rows choose alike, if they do.

    PyMC gives every row -inf unless all pass a check, for which the sum would wait a whole loop.
    """
    nodes, conditions, choices = list(rows.nodes.flat), [], []
    while all(x.op == "select" and x.operands[0] is nodes[0].operands[0] for x in nodes):
        condition, yes, no = zip(*(x.operands for x in nodes), strict=True)
        if not condition[0].is_switch or any(x.columns for x in no):
            break
        conditions.append(condition[0])
        choices.append(no)
        nodes = list(yes)
    if not conditions:
        return False
    parts = np.array([_sum(part) for part in (*choices, nodes)], object)
    total = state.summed(Rows(parts, (), rows.space), (1,), len(parts))
    tables, places = zip(*(x.operands[0].detail for x in conditions), strict=True)

    def choose(sums: Any, *arrays: Any) -> list[Any]:
        value = sums[-1]
        for level in reversed(range(len(places))):
            value = lax.select(jnp.ravel(arrays[level])[places[level]] != 0, value, sums[level])
        return [shaped_as(result, value)]

    state.step(choose, [total, *tables], [result])
    return True


def _cumulative_sum(state: Translation, equation: JaxprEqn) -> None:
    (nodes,), axes, space = _operands(state, equation)
    axis = equation.params["axis"]
    if axis in axes or _kind(equation.outvars[0]) != "f":
        raise Unsupported
    backwards = (axis,) if equation.params["reverse"] else ()
    sums = np.flip(np.cumsum(np.flip(nodes, backwards), axis), backwards)
    state.define(equation.outvars[0], Rows(sums, axes, space))


_REARRANGING = "concatenate split rev slice dynamic_slice dynamic_update_slice"

RULES: dict[str, Rule] = {
    **dict.fromkeys([*functions.OF_REALS, *functions.OF_BOOLEANS], _arithmetic),
    **dict.fromkeys(["copy", BARRIER], _same),
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze", "transpose"], _move_axes),
    **dict.fromkeys(_REARRANGING.split(), _rearrange),
    **dict.fromkeys(_WITHIN_A_ROW, _reduce),
    "dot_general": _product,
    "cumsum": _cumulative_sum,
    "select_n": _select,
    "convert_element_type": _convert,
    "gather": gather,
    "scatter-add": scatter_add,
}

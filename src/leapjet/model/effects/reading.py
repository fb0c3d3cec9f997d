"""Turn each linear node of a graph into its sparse matrix.

A cumulative sum would fill its matrix in. So its result, the levels, takes the place of one effect
that enters it entry by entry, the shocks, and those are differences of the levels.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot, Sum

from leapjet.errors import UnsupportedError
from leapjet.lowering import host
from leapjet.model.effects.affine import core
from leapjet.model.effects.sparse import Matrix, flat, refuse_beyond
from leapjet.model.patterns import is_data, is_real


class Reading(NamedTuple):
    """Every linear variable is given as a matrix in the coordinates of the block."""

    matrices: dict[Variable, Matrix]
    coordinates: list[Variable]
    """For each effect, that or the levels which take its place."""
    log_jacobian: Variable
    """This is that of the effects in the coordinates."""


def read(
    nodes: Sequence[Apply], effects: Sequence[Variable], values: Mapping[Variable, np.ndarray]
) -> Reading:
    """Read linear nodes, given the `values` at one point of their inputs and outputs."""
    *starts, size = np.cumsum([0, *(values[effect].size for effect in effects)]).tolist()
    own = {v: Matrix.of_columns(at, values[v].shape) for v, at in zip(effects, starts, strict=True)}
    sums = [node for node in nodes if isinstance(node.op, CumOp)]
    # At first the levels have columns of their own, beyond those of the effects.
    *starts, _ = np.cumsum([size, *(values[node.inputs[0]].size for node in sums)]).tolist()
    levels = {
        node.outputs[0]: Matrix.of_columns(at, values[node.outputs[0]].shape)
        for node, at in zip(sums, starts, strict=True)
    }
    matrices = _matrices(nodes, own | levels, values)
    coordinates, log_jacobian = {effect: effect for effect in effects}, pt.zeros((), "float64")
    renamed = np.append(np.arange(size + sum(each.size for each in levels.values())), -1)
    steps = [matrices[node.inputs[0]] for node in sums]
    shocks = {}
    for node, step in zip(sums, steps, strict=True):
        result, others = node.outputs[0], [other for other in steps if other is not step]
        effect = next((v for v in effects if _is_shock(own[v], step, others)), None)
        if effect is None:
            raise UnsupportedError("a cumulative sum has no shocks of its own")
        is_own = np.isin(step.columns, own[effect].columns)
        scales = step.values[np.flatnonzero(is_own)[np.argsort(step.rows[is_own])]]
        parts = _differences(levels[result], node.op.axis or 0)
        rest = step.among(np.flatnonzero(~is_own)).negated()
        whole = Matrix.added([*parts, rest]).times(1 / scales, step.places)
        shocks[effect] = whole._replace(shape=own[effect].shape)
        coordinates[effect] = result
        log_jacobian -= pt.log(pt.abs(scales)).sum()
        renamed[levels[result].columns] = own[effect].columns
    if sums:
        given = {
            v: m._replace(columns=renamed[m.columns]) for v, m in (own | levels | shocks).items()
        }
        matrices = _matrices(nodes, given, values)
    return Reading(matrices, list(coordinates.values()), log_jacobian)


def _is_shock(effect: Matrix, step: Matrix, others: Sequence[Matrix]) -> bool:
    """Tell whether each entry of an effect enters its own step once, and no other sum."""
    is_own = np.isin(step.columns, effect.columns)
    return (
        effect.size == step.size
        and np.array_equal(np.sort(step.rows[is_own]), effect.rows)
        and np.array_equal(step.columns[is_own], effect.columns[step.rows[is_own]])
        and not any(np.isin(other.columns, effect.columns).any() for other in others)
    )


def _differences(levels: Matrix, axis: int) -> list[Matrix]:
    places = np.moveaxis(levels.places, axis, 0)
    return [levels, levels.taken(places[:-1]).gathered(places[1:], levels.shape).negated()]


def _matrices(
    nodes: Sequence[Apply], given: dict[Variable, Matrix], values: Mapping[Variable, np.ndarray]
) -> dict[Variable, Matrix]:
    found = dict(given)
    for node in nodes:
        if node.outputs[0] in found:
            continue
        op = core(node)
        if isinstance(op, Elemwise):
            results = [_entrywise(node, found, values)]
        elif isinstance(op, Dot | SolveTriangular):
            results = [_product(node, found, values)]
        elif isinstance(op, Sum):
            results = [_summed(found[node.inputs[0]], op.axis)]
        else:
            results = _moved(node, found, values)
        found.update(zip(node.outputs, results, strict=True))
    return found


def _as_matrix(
    variable: Variable, found: Mapping[Variable, Matrix], values: Mapping[Variable, np.ndarray]
) -> Matrix:
    return found.get(variable) or Matrix.of_values(variable, values[variable].shape)


def _entrywise(
    node: Apply, found: Mapping[Variable, Matrix], values: Mapping[Variable, np.ndarray]
) -> Matrix:
    op, shape = node.op.scalar_op, values[node.outputs[0]].shape
    if isinstance(op, ps.Mul | ps.TrueDiv):
        (result,) = (found[x].broadcast(shape) for x in node.inputs if x in found)
        for other in (x for x in node.inputs if x not in found):
            size = values[other].size
            places = np.broadcast_to(np.arange(size).reshape(values[other].shape), shape)
            factors = flat(other, size)
            result = result.times(factors if isinstance(op, ps.Mul) else 1 / factors, places)
        return result
    *first, last = (_as_matrix(x, found, values).broadcast(shape) for x in node.inputs)
    return Matrix.added([*first, last.negated() if isinstance(op, ps.Sub | ps.Neg) else last])


def _summed(matrix: Matrix, axes: Sequence[int] | None) -> Matrix:
    axes = range(len(matrix.shape)) if axes is None else axes
    kept = [1 if axis in axes else length for axis, length in enumerate(matrix.shape)]
    targets = np.broadcast_to(np.arange(np.prod(kept, dtype=int)).reshape(kept), matrix.shape)
    shape = tuple(length for axis, length in enumerate(matrix.shape) if axis not in axes)
    return matrix.gathered(targets, shape)


def _product(
    node: Apply, found: Mapping[Variable, Matrix], values: Mapping[Variable, np.ndarray]
) -> Matrix:
    """Apply one matrix along an axis. Where it is data, its zeros are left out."""
    op, (left, right) = core(node), node.inputs
    other, operand = (right, found[left]) if left in found else (left, found[right])
    seen = values[other].reshape(values[other].shape[-2:])
    weights, axis = other.reshape(seen.shape), -2
    is_used = seen != 0 if is_data(other) else np.ones(seen.shape, bool)
    if isinstance(op, SolveTriangular):
        options = {"lower": op.lower, "unit_diagonal": op.unit_diagonal}
        weights = pt.linalg.solve_triangular(weights, np.eye(len(seen)), **options)
        is_used, axis = (np.tril if op.lower else np.triu)(np.ones(seen.shape, bool)), -op.b_ndim
    elif left in found:
        weights, is_used, axis = weights.T, is_used.T, -1
    shape = values[node.outputs[0]].shape
    outer, inner = np.nonzero(is_used)
    refuse_beyond(len(outer) * operand.size // len(is_used.T), int(np.prod(shape)))
    sources = np.moveaxis(operand.places, axis, -1)[..., inner]
    targets = np.moveaxis(np.arange(np.prod(shape, dtype=int)).reshape(shape), axis, -1)[..., outer]
    places = np.broadcast_to(np.flatnonzero(is_used), sources.shape)
    return operand.taken(sources).times(flat(weights, seen.size), places).gathered(targets, shape)


def _moved(
    node: Apply, found: Mapping[Variable, Matrix], values: Mapping[Variable, np.ndarray]
) -> list[Matrix]:
    """The Op itself shows where each entry goes, when it is run on the numbers of the entries."""
    parts, inputs = list[Matrix](), []
    for variable in node.inputs:
        if is_real(variable):
            first = sum(part.size for part in parts)
            parts.append(_as_matrix(variable, found, values))
            inputs.append((first + parts[-1].places).astype(float))
        else:
            inputs.append(values[variable])
    whole = Matrix.stacked(parts)
    return [whole.taken(sources.astype(int)) for sources in host.evaluate(node, *inputs)]

"""A reduction of a huge array is computed a few rows at a time, so that the array never exists.

A function that is vectorised over 1,000 draws and 200,000 observations has arrays of 1.6 GB, and
XLA keeps several of them at once.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.shape import SpecifyShape

from leapjet.lowering.rowwise import counts_in_index, row_operands
from leapjet.lowering.values import Value, is_traced, shape_of
from leapjet.lowering.walk import Walk

LARGEST_ARRAY = 2**24
SLICE_ENTRIES = 2**22

type _Lookup = Callable[[Variable], Value]


class SlicingWalk(Walk):
    """This walk traces a huge array as any other does, but leaves it unused, so XLA drops it."""

    def visit(self, node: Apply, value: _Lookup) -> list[Value]:
        """Compute a node, in slices if it reduces a huge array that is made row by row."""
        result = node.outputs[0]
        if isinstance(node.op, CAReduce) and result.ndim and _is_huge(value(node.inputs[0])):
            for axis in range(result.ndim):
                if axes := _rows(result, axis, value):
                    return [self._sliced(result, axes, value)]
        return super().visit(node, value)

    def _sliced(self, result: Variable, axes: dict[Variable, int], value: _Lookup) -> Array:
        made = {v for v in axes if v is result or _is_made(v, value)}
        leaves = [v for v in axes if v not in made]
        given = [x for v in made for x in v.owner.inputs if x not in made]

        def one(rows: list[Array]) -> Array:
            own = {v: jnp.expand_dims(row, axes[v]) for v, row in zip(leaves, rows, strict=True)}
            for node in toposort([result], given):
                output = node.outputs[0]
                operands = row_operands(output, axes[output]) or {}
                inputs = [own[x] if i in operands else value(x) for i, x in enumerate(node.inputs)]
                if isinstance(node.op, Alloc | SpecifyShape):
                    inputs[1 + axes[output]] = np.asarray(1)
                (own[output],) = self.apply(node, inputs)
            return jnp.squeeze(self.array(own[result]), axes[result])

        rows = [jnp.moveaxis(self.array(value(v)), axes[v], 0) for v in leaves]
        size = math.prod(shape_of(value(result.owner.inputs[0])))
        batch = max(SLICE_ENTRIES * len(rows[0]) // size, 1)
        results, faults = lax.map(self.nested(one), rows, batch_size=batch)
        self.absorb(faults)
        return jnp.moveaxis(results, 0, axes[result])


def _is_huge(value: Value) -> bool:
    return is_traced(value) and math.prod(shape_of(value)) > LARGEST_ARRAY


def _is_made(variable: Variable, value: _Lookup) -> bool:
    return variable.owner is not None and _is_huge(value(variable))


def _rows(result: Variable, axis: int, value: _Lookup) -> dict[Variable, int] | None:
    """Find the axis of the rows in each huge array behind a result, and in what they come from."""
    axes, pending, has_leaf = {result: axis}, [result], False
    while pending:
        variable = pending.pop()
        node, operands = variable.owner, row_operands(variable, axes[variable])
        if operands is None or counts_in_index(node, operands):
            return None
        for place, operand in enumerate(node.inputs):
            if place not in operands:
                if _is_made(operand, value):
                    return None
            elif operand not in axes:
                axes[operand] = operands[place]
                has_leaf |= not _is_made(operand, value)
                pending += [operand] if _is_made(operand, value) else []
            elif axes[operand] != operands[place]:
                return None
    return axes if has_leaf else None

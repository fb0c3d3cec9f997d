"""These are the operations in which each row of the result needs only that row of the operands."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, ARange, Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from leapjet.lowering.user_ops import runs_user_code

type Operands = dict[int, int]
"""For each input of a node that has the rows, by its place, the axis that they lie along."""


def has_rows(variable: Variable, axis: int) -> bool:
    """Tell whether a variable has this axis, and is not broadcast along it."""
    return axis >= 0 and variable.type.shape[axis] != 1


def row_operands(variable: Variable, axis: int) -> Operands | None:
    """Find the inputs that give a variable its rows, if each row depends on their same row only."""
    node = variable.owner
    if node is None or len(node.outputs) > 1 or runs_user_code(node.op):
        return None
    op, inputs = node.op, node.inputs
    if isinstance(op, Elemwise):
        found = dict.fromkeys(range(len(inputs)), axis)
    elif isinstance(op, Alloc):
        own = axis - variable.ndim + inputs[0].ndim
        return {0: own} if has_rows(inputs[0], own) else {}
    elif isinstance(op, CheckAndRaise | SpecifyShape):
        found = {0: axis}
    elif isinstance(op, DimShuffle):
        found = {0: op.new_order[axis]}
    elif isinstance(getattr(op, "core_op", op), Dot) and min(x.ndim for x in inputs) >= 2:
        core = axis - (variable.ndim - 2)
        found = {core: axis} if core >= 0 else {0: axis, 1: axis}
    elif isinstance(op, CAReduce | LogSumExp) and op.axis is not None:
        found = {0: [a for a in range(inputs[0].ndim) if a not in op.axis][axis]}
    elif isinstance(op, Softmax | LogSoftmax | CumOp) and op.axis is not None:
        found = {} if axis in np.mod(op.axis, variable.ndim).flat else {0: axis}
    elif isinstance(op, Join) and getattr(op, "axis", axis) != axis:
        found = dict.fromkeys(range(len(inputs)), axis)
    elif isinstance(op, Subtensor | AdvancedSubtensor) and axis == 0:
        found = _indexed(node)
    else:
        return None
    return {place: a for place, a in found.items() if has_rows(inputs[place], a)} or None


def _indexed(node: Apply) -> Operands:
    """Read `x[:, i]`, `table[rows]`, `table[rows, columns]` and `x[arange(n), columns]`."""
    indices = unflatten_index_variables(node.inputs[1:], node.op.idx_list)
    ranks = [getattr(index, "ndim", 0) for index in indices]
    if isinstance(indices[0], slice):
        # With two indices that are not slices, NumPy may move their axes to the front.
        stays = not any(ranks) or sum(not isinstance(index, slice) for index in indices) == 1
        return {0: 0} if indices[0] == slice(None) and stays else {}
    count = sum(not isinstance(index, slice) for index in indices)
    arrays = [index for index in indices[:count] if not isinstance(index, slice)]
    if len(arrays) < count or not ranks[0] or any(x.type.dtype == "bool" for x in arrays):
        return {}
    found = {1 + i: ranks[i] - max(ranks) for i in range(count)}
    if _counts_rows(indices[0]) and ranks[0] == max(ranks):
        return {0: 0} | {place: axis for place, axis in found.items() if place != 1}
    return found


def _counts_rows(index: Variable) -> bool:
    """Tell whether an index holds 0, 1, 2 and so on, along its first axis alone."""
    if any(length != 1 for length in index.type.shape[1:]):
        return False
    while index.owner and isinstance(index.owner.op, DimShuffle | Reshape):
        if isinstance(index.owner.op, DimShuffle) and len(index.owner.op.shuffle) > 1:
            return False
        index = index.owner.inputs[0]
    if isinstance(index, pt.TensorConstant):
        return np.array_equal(index.data.ravel(), np.arange(index.data.size))
    if not (index.owner and isinstance(index.owner.op, ARange)):
        return False
    start, _, step = index.owner.inputs
    return all(isinstance(x, pt.TensorConstant) and x.data == n for x, n in ((start, 0), (step, 1)))


def counts_in_index(node: Apply, operands: Operands) -> bool:
    """Tell whether a node is `x[arange(n), columns]`, whose first index must count its rows."""
    return isinstance(node.op, AdvancedSubtensor) and 0 in operands and node.op.idx_list[0] == 0

"""Constant folding of the model's numbers, whose results are data again.

This is what PyTensor does with constants. It keeps the graph small for the rewrites that follow,
which still cannot read a number.
"""

from collections.abc import Hashable, Sequence

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType
from pytensor.tensor.basic import Alloc
from pytensor.tensor.math import All, Any
from pytensor.tensor.shape import Shape, Shape_i

from leapjet.errors import LeapjetError
from leapjet.lowering.copying import rebuild
from leapjet.lowering.host import as_host
from leapjet.lowering.user_ops import runs_user_code
from leapjet.lowering.walk import LARGEST_LITERAL, Walk
from leapjet.model.numbers import as_data, is_array, is_literal


def folded(outputs: Sequence[Variable]) -> list[Variable]:
    """Replace each largest part of a graph that is made of literals and constants by its value."""
    nodes = list(toposort(outputs))
    steps: dict[Variable, Hashable] = {}
    literal = {v for node in nodes for v in node.inputs if is_literal(v)}
    used = list(outputs)
    for node in nodes:
        keys = [steps.get(v) or _key(v) for v in node.inputs]
        if all(keys) and _may_fold(node):
            steps |= {v: (node.op, v.index, *keys) for v in node.outputs}
            literal.update(() if literal.isdisjoint(node.inputs) else node.outputs)
        else:
            used += node.inputs
    # Equal steps give one literal, so that equal work on it is still merged.
    wanted = {steps[v]: v for v in used if v.owner and v in literal}
    if not wanted:
        return list(outputs)
    sources = [v for v in literal if not v.owner]
    graph = FunctionGraph(sources, list(wanted.values()), copy_inputs=False)
    try:
        values = Walk().run(graph, [as_host(v, v.get_value(borrow=True)) for v in sources])
    except LeapjetError:
        # Whoever evaluates the graph says what is wrong with it.
        return list(outputs)
    made = {key: _holding(v, x) for (key, v), x in zip(wanted.items(), values, strict=True)}
    done = {v: made[steps[v]] for v in used if v.owner and v in literal}
    for node in nodes:
        if node.outputs[0] not in steps:
            rebuild(node, done, strict=True)
    return [done.get(output, output) for output in outputs]


def _key(leaf: Variable) -> Hashable:
    if is_array(leaf):
        return leaf.signature()
    return (leaf,) if is_literal(leaf) else None


def _may_fold(node: Apply) -> bool:
    """A shape stays in sight of the rewrites, and an array of one value is not written out."""
    is_plain = not isinstance(node.op, Alloc | HasInnerGraph | Shape | Shape_i)
    has_arrays = all(type(v.type) is TensorType for v in node.outputs)
    return is_plain and has_arrays and not runs_user_code(node.op)


def _holding(variable: Variable, value: np.ndarray) -> Variable:
    """A check of the numbers has the same outcome after most edits, so it becomes a constant."""
    is_check = isinstance(variable.owner.op, All | Any) and not variable.ndim
    # This is how a density asks whether one of many observations is outside its support.
    is_never = value.dtype == bool and value.size > LARGEST_LITERAL and not value.any()
    if is_check or is_never:
        return variable.type.make_constant(value)
    return as_data(np.asarray(value, variable.type.dtype), variable.type.shape)

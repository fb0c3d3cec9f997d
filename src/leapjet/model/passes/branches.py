"""Work that a branch or a check does for nothing, or to the harm of the gradient."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.elemwise import Elemwise


def is_elementwise(variable: Variable, kind: type | tuple[type, ...]) -> bool:
    op = variable.owner and variable.owner.op
    return isinstance(op, Elemwise) and isinstance(op.scalar_op, kind)


@node_rewriter([pt.le, pt.ge])
def sigmoid_is_bounded(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A probability from a logit is in [0, 1]; only NaN fails, and the logit shows that."""
    value, bound = node.inputs
    if not (
        is_elementwise(value, ps.Sigmoid) and isinstance(bound, Constant) and bound.data.size == 1
    ):
        return None
    always = bound.data.item() >= 1 if node.op == pt.le else bound.data.item() <= 0
    return [pt.invert(pt.isnan(value.owner.inputs[0]))] if always else None


@node_rewriter([pt.switch])
def switch_arguments(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """`switch(c, f(a), f(b))` is `f(switch(c, a, b))`: one softplus for each Bernoulli row."""
    condition, yes, no = node.inputs
    outer = []
    while (inner := _common_function(graph, yes, no)) is not None:
        function, yes, no = inner
        outer.append(function)
    if all(function == pt.neg for function in outer):
        return None
    result = pt.switch(condition, yes, no)
    for function in reversed(outer):
        result = function(result)
    return [result] if node.outputs[0].type.is_super(result.type) else None


@node_rewriter([pt.switch])
def guard_logs(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A log that a constant condition passes over gets an argument that is safe.

    Else its gradient is 0 / 0 wherever a probability has rounded to 0 or 1, as a probit's does.
    PyTensor guards against that only while the condition cannot be folded away.
    """
    condition, *sides = node.inputs
    if not isinstance(condition, Constant):
        return None
    guarded = list(sides)
    for i, side in enumerate(sides):
        whole = side.type.broadcastable == node.outputs[0].type.broadcastable
        if whole and is_elementwise(side, (ps.Log, ps.Log1p)):
            (argument,) = side.owner.inputs
            if not is_elementwise(argument, ps.Switch):
                choices = [argument, np.ones((), argument.type.dtype)]
                guarded[i] = side.owner.op(pt.switch(condition, *choices[:: -1 if i else 1]))
    return None if guarded == sides else [pt.switch(condition, *guarded)]


def _common_function(graph: FunctionGraph, yes: Variable, no: Variable) -> tuple | None:
    """The one-argument function that both end in, and its arguments."""
    sides = [_as_unary(side) for side in (yes, no)]
    if None in sides or any(len(graph.clients[side]) > 1 for side in (yes, no)):
        return None
    (function, a), (other, b) = sides  # type: ignore[misc]
    return (function, a, b) if function == other and a.type.dtype == b.type.dtype else None


def _as_unary(variable: Variable) -> tuple[Elemwise, Variable] | None:
    if not is_elementwise(variable, ps.ScalarOp) or len(variable.owner.outputs) > 1:
        return None
    first, *rest = variable.owner.inputs
    if not rest:
        return variable.owner.op, first
    # Canonical form writes -x as -1 * x.
    negates = isinstance(first, Constant) and first.data.size == 1 and np.all(first.data == -1)
    return (
        (pt.neg, rest[0])
        if is_elementwise(variable, ps.Mul) and negates and len(rest) == 1
        else None
    )

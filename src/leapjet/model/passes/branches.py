"""These rewrites remove work that a branch or a check does for nothing."""

from collections.abc import Sequence

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.elemwise import Elemwise

from leapjet.model.passes.links import Affine, limits, peeled
from leapjet.model.passes.sweeps import Outputs, swept
from leapjet.model.patterns import is_elementwise, number


def with_shared_work(outputs: Outputs, varying: Sequence[Variable]) -> Outputs:
    """Apply both rewrites, unless nothing varies and all work is done once anyway."""
    return swept(outputs, sigmoid_is_bounded, switch_arguments) if varying else outputs


@node_rewriter([pt.le, pt.ge])
def sigmoid_is_bounded(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A probability from a logit or a probit is in [0, 1]; only NaN fails, as its argument does."""
    value, bound = peeled(Affine(node.inputs[0])), number(node.inputs[1])
    if bound is None or (ends := limits(value)) is None:
        return None
    always = bound >= max(ends) if node.op == pt.le else bound <= min(ends)
    return [pt.invert(pt.isnan(value.core.owner.inputs[0]))] if always else None


@node_rewriter([pt.switch])
def switch_arguments(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Write `switch(c, f(a), f(b))` as `f(switch(c, a, b))`, which computes `f` only once."""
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


def _common_function(graph: FunctionGraph, yes: Variable, no: Variable) -> tuple | None:
    """Find the one-argument function that both sides end in, and its two arguments."""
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
    negates = is_elementwise(variable, ps.Mul) and number(first) == -1 and len(rest) == 1
    # A product may be wider than its factor, and a negation would wrap around in the factor's type.
    return (pt.neg, rest[0]) if negates and rest[0].type.dtype == variable.type.dtype else None

"""These rewrites keep gradients finite where a probability or a weight is exactly 0.

The gradient of `log(w)` is divided by `w`, which gives 0 / 0 wherever that log does not count.
"""

from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.special import LogAddExp, LogSumExp

from leapjet.model.passes.sweeps import Outputs, swept
from leapjet.model.patterns import addends, is_data, is_elementwise, operation

# The derivative at a weight of 0 is the ratio of its component's density to the mixture's. Its
# log is capped here, so that a sum of such derivatives is finite in float32 too.
LARGEST_LOG_RATIO = 60
# A weight that float64 can tell from 0 keeps that log below this.
NO_CAP = 1000


def with_guards(outputs: Outputs) -> Outputs:
    """Guard every such log, and leave its value as it is."""
    return swept(outputs, weights_outside_logs, guard_logs, guard_powers)


@node_rewriter([LogSumExp, LogAddExp])
def weights_outside_logs(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Write `logsumexp(log(w) + x)` as `log(sum(w * exp(x - peak))) + peak`."""
    terms = [_weight_and_rest(term) for term in node.inputs]
    if all(weight is None for weight, _ in terms):
        return None
    axis = node.op.axis if isinstance(node.op, LogSumExp) else ()
    highest = reduce(pt.maximum, node.inputs).max(axis, keepdims=True, initial=-np.inf)
    peak = disconnected_grad(highest)
    infinite = pt.isinf(peak)
    shift = pt.switch(infinite, 0, peak)
    shares = [_share(weight, rest, shift) for weight, rest in terms]
    total = reduce(pt.add, shares).sum(axis, keepdims=True)
    result = pt.log(total + infinite) + peak
    return [result.squeeze(axis).astype(node.outputs[0].type.dtype)]


def _weight_and_rest(term: Variable) -> tuple[Variable | None, Variable]:
    """Find `w` and `x` in `log(w) + x`, where `w` depends on the unknowns."""
    if isinstance(operation(term), Alloc):
        repeated, *shape = term.owner.inputs
        weight, rest = _weight_and_rest(repeated)
        return weight, pt.alloc(rest, *shape)
    parts = addends(term)
    for i, part in enumerate(parts):
        weight = _argument_of_log(part)
        if weight is not None and not is_data(weight):
            return weight, reduce(pt.add, parts[:i] + parts[i + 1 :], pt.zeros((), "float64"))
    return None, term


def _argument_of_log(variable: Variable) -> Variable | None:
    if isinstance(operation(variable), DimShuffle):
        inner = _argument_of_log(variable.owner.inputs[0])
        return None if inner is None else variable.owner.op(inner)
    if is_elementwise(variable, ps.Log):
        return variable.owner.inputs[0]
    return 1 + variable.owner.inputs[0] if is_elementwise(variable, ps.Log1p) else None


def _share(weight: Variable | None, log: Variable, shift: Variable) -> Variable:
    if weight is None:
        return pt.exp(log - shift)
    cap = pt.switch(pt.eq(weight, 0), LARGEST_LOG_RATIO, NO_CAP)
    return weight * pt.exp(log - disconnected_grad(pt.maximum(shift, log - cap)))


@node_rewriter([pt.switch])
def guard_logs(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Give a safe argument to each log that a condition on the data passes over."""
    condition, yes, no = node.inputs
    if not is_data(condition):
        return None
    sides = [_guarded(graph, yes, pt.neq(condition, 0)), _guarded(graph, no, pt.eq(condition, 0))]
    return None if sides == [yes, no] else [pt.switch(condition, *sides)]


@node_rewriter([pt.mul])
def guard_powers(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Do the same in `count * log(p)`, where one `p` serves many counts that may all be 0.

    PyMC puts that product behind a switch, which guards a log that has an entry for each count.
    """
    if len(node.inputs) != 2:
        return None
    count, log = sorted(node.inputs, key=lambda x: is_elementwise(x, (ps.Log, ps.Log1p)))
    (product,) = node.outputs
    if (
        not is_elementwise(log, (ps.Log, ps.Log1p))
        or log.type.broadcastable == product.type.broadcastable
        or any(client.op != pt.switch for client, _ in graph.clients[product])
        or not is_data(count)
    ):
        return None
    guarded = _guarded(graph, log, pt.neq(count, 0))
    return None if guarded is log else [count * guarded]


def _guarded(graph: FunctionGraph, side: Variable, taken: Variable) -> Variable:
    if is_elementwise(side, ps.Add):
        parts = side.owner.inputs
        # A log that serves elsewhere too would be computed twice, and spoil the gradient there.
        guarded = [_guarded(graph, x, taken) if len(graph.clients[x]) == 1 else x for x in parts]
        return side if guarded == parts else pt.add(*guarded)
    if not is_elementwise(side, (ps.Log, ps.Log1p)):
        return side
    (argument,) = side.owner.inputs
    if is_elementwise(argument, ps.Switch) or is_data(argument):
        return side
    repeated = [axis for axis, single in enumerate(side.type.broadcastable) if single]
    needed = taken.any(repeated, keepdims=True)
    return side.owner.op(pt.switch(needed, argument, np.ones((), argument.type.dtype)))

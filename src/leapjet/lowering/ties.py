"""Find the values that XLA must compute only once.

XLA repeats cheap arithmetic inside each of its consumers, and fuses a product with a sum in some of
the copies. So copies can differ in the last bit, and a comparison at a tie can come out both ways
in one program. Ties are common: a squared distance on a kernel's diagonal cancels to about 0 before
it is clipped, and a maximum's gradient looks for the entry equal to it. Half of a gradient would
then follow one branch, and half the other.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pytensor.scalar.basic as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.elemwise import CAReduce, DimShuffle

_KEEPS_ZERO = (ps.Mul, ps.TrueDiv, ps.Neg, ps.Abs, ps.Sqr, ps.Sqrt, ps.Cast, DimShuffle)


def _kind(node: Apply | None) -> Any:
    if node is None or isinstance(node.op, CAReduce):
        return None
    return getattr(node.op, "scalar_op", node.op)


def compared_at_ties(nodes: Sequence[Apply]) -> set[Variable]:
    """Find the operands of comparisons that can tie. `nodes` are in topological order."""
    cancelling, clients = set[Variable](), defaultdict(list)
    for node in nodes:
        kind = _kind(node)
        if isinstance(kind, ps.Add | ps.Sub) or (
            isinstance(kind, _KEEPS_ZERO) and not cancelling.isdisjoint(node.inputs)
        ):
            cancelling.update(node.outputs)
        for variable in node.inputs:
            clients[variable].append(node)
    found = set()
    for node in nodes:
        # A check's comparison goes only into a reduction, which is computed once.
        if not isinstance(_kind(node), ps.LogicalComparison) or all(
            isinstance(client.op, CAReduce) for client in clients[node.outputs[0]]
        ):
            continue
        searches = isinstance(_kind(node), ps.EQ | ps.NEQ) and not any(
            isinstance(variable, Constant) for variable in node.inputs
        )
        for variable in node.inputs:
            if variable.type.dtype.startswith("float") and (searches or variable in cancelling):
                while isinstance(_kind(variable.owner), DimShuffle):
                    (variable,) = variable.owner.inputs
                found.add(variable)
    return found

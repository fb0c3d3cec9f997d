"""Decide which nodes of a mixed program work on rows, and so in float32."""

import math
from collections.abc import Sequence

from pytensor.graph.basic import Apply
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blas.batched import BatchedDot
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from leapjet.backend.upstream.pytensor import LINALG_INFIX
from leapjet.lowering.values import Value, shape_of

# Smaller arrays stay in the cache, and gain little from half the bytes.
FEWEST_ENTRIES = 4096
_KINDS = (Elemwise, Dot, BatchedDot, DimShuffle, Alloc, Reshape, Subtensor, AdvancedSubtensor)


def works_on_rows(node: Apply, values: Sequence[Value]) -> bool:
    """Tell whether the node is arithmetic or indexing on arrays large enough for float32 to pay."""
    if not isinstance(node.op, _KINDS):
        return False
    shapes = [shape_of(value) for value in values]
    if isinstance(node.op, Elemwise):
        shapes = [tuple(map(max, zip(*shapes, strict=True)))]
    return max(map(math.prod, shapes)) >= FEWEST_ENTRIES


def factorises(node: Apply) -> bool:
    """Tell whether the node, or a graph inside it, is linear algebra that magnifies rounding."""
    op = getattr(node.op, "core_op", node.op)
    inner = op.fgraph.apply_nodes if hasattr(op, "fgraph") else ()
    return LINALG_INFIX in type(op).__module__ or any(map(factorises, inner))


def before_factorisation(nodes: Sequence[Apply]) -> set[Apply]:
    """Find among `nodes`, in topological order, those that factorise or lead to one that does."""
    found = set[Apply]()
    for node in reversed(nodes):
        if node in found or factorises(node):
            found.update([node, *(variable.owner for variable in node.inputs if variable.owner)])
    return found

"""Subtract the data in a residual from each other before any unknown is added to them.

In `arrived - (sent + lag)` on Unix seconds, the inner sum rounds `lag` to the spacing of the
timestamps, in the same way in every row. With many rows that spacing is as wide as the posterior.
`(arrived - sent) - lag` is exact, and its first part is computed only once.
"""

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter

from leapjet.lowering.opaque import Opaque
from leapjet.model.passes.sweeps import Outputs, swept
from leapjet.model.patterns import is_data, is_real, like, signed


def with_data_first(outputs: Outputs) -> Outputs:
    """Regroup every such difference."""
    return swept(outputs, data_first)


@node_rewriter([pt.sub])
def data_first(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Regroup a difference that has data on both of its sides, and unknowns too."""
    (result,) = node.outputs
    if not is_real(result) or is_data(result):
        return None
    known: dict[int, list[Variable]] = {1: [], -1: []}
    unknown = []
    for sign, part in signed(result, is_data):
        if is_data(part):
            known[sign].append(part.astype(result.dtype))
        else:
            unknown.append((sign, part))
    if not all(known.values()):
        return None
    total = Opaque()(pt.add(*known[1]) - pt.add(*known[-1]))
    for sign, part in unknown:
        total = total + part if sign > 0 else total - part
    total = like(result, total)
    return [total] if result.type.is_super(total.type) else None

"""Where PyMC's formula gives NaN outside a support, the log density becomes -inf here."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.multivariate import LKJCorrRV, WishartRV
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.traversal import toposort

from leapjet.backend.upstream.pymc import LKJCholeskyCovRV
from leapjet.model.patterns import is_elementwise, operation

# These take the log of a Cholesky factor's diagonal, without a check that it is positive.
_MATRICES = (LKJCorrRV, WishartRV, LKJCholeskyCovRV)


def with_closed_supports(terms: Sequence[Variable], owners: Sequence[Variable]) -> list[Variable]:
    """Rewrite the terms of `owners`, as PyMC derives them."""
    terms = [
        pt.switch(pt.isnan(term), -np.inf, term)
        if isinstance(operation(owner), _MATRICES)
        else term
        for term, owner in zip(terms, owners, strict=True)
    ]
    if not any(_jacobian(node) is not None for node in toposort(terms)):
        return terms
    graph = FunctionGraph(outputs=terms, copy_inputs=False)
    dfs_rewriter(_end_of_range).rewrite(graph)
    return list(graph.outputs)


@node_rewriter([pt.switch])
def _end_of_range(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A transformed variable has no density at an end of its range, as a LogitNormal has at 0."""
    if (jacobian := _jacobian(node)) is None:
        return None
    beyond, impossible, density = node.inputs
    return [pt.switch(beyond | (pt.isinf(jacobian) & pt.isnan(density)), impossible, density)]


def _jacobian(node: Apply) -> Variable | None:
    """Find it in `switch(isnan(jacobian), -inf, density + jacobian)`, a change of variables."""
    if node.op != pt.switch:
        return None
    beyond, _, density = node.inputs
    if not (is_elementwise(beyond, ps.IsNan) and is_elementwise(density, ps.Add)):
        return None
    (jacobian,) = beyond.owner.inputs
    return jacobian if jacobian in density.owner.inputs else None

"""The one ordered list of rewrites that a log density goes through before it is differentiated.

The plain passes make the density right. The optimising ones only make it cheaper, so each must give
the same value to rounding, which `leapjet.model.guard` checks for every data set.
"""

from collections.abc import Sequence

from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter

from leapjet.lowering.masks import with_fixed_shapes
from leapjet.lowering.turns import GRAPH_WORK
from leapjet.model.passes import branches
from leapjet.model.passes.least_squares import Shapes, summarised
from leapjet.model.passes.stability import stabilised


def plain_logp(
    logp: Variable, value_vars: Sequence[Variable], differentiated: bool = True
) -> Variable:
    """Apply the plain passes: fixed shapes, PyTensor's canonical form, and stability."""
    with GRAPH_WORK:
        (logp,) = with_fixed_shapes([logp], value_vars, differentiated=differentiated)
        # PyMC rewrites in place, and the terms must stay as they were derived.
        (copy,) = FunctionGraph(outputs=[logp], copy_inputs=False).outputs
        logp = rewrite_pregrad(copy)
        return stabilised(logp)


def optimised_logp(
    plain: Variable, value_vars: Sequence[Variable], shapes: Shapes | None = None
) -> Variable:
    """Apply the optimising passes. If none applies, the result is `plain` itself.

    Sufficient statistics are computed on the host, so they need the `shapes` of known data.
    """
    logp = _with_cheaper_branches(plain)
    if shapes is None:
        return logp
    summary = summarised(logp, value_vars, shapes)
    return logp if summary is None else summary


def _with_cheaper_branches(logp: Variable) -> Variable:
    graph = FunctionGraph(outputs=[logp], copy_inputs=False)
    before = set(graph.apply_nodes)
    dfs_rewriter(branches.sigmoid_is_bounded, branches.switch_arguments).rewrite(graph)
    return logp if graph.apply_nodes == before else graph.outputs[0]

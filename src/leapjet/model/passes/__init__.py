"""Rewrites of a log density, before its gradient is taken, that make it cheaper or safer.

Each gives the same value to rounding, and looks at the graph's mathematics alone.
"""

from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter

from leapjet.model.passes import branches
from leapjet.model.passes.stability import stabilised


def simplified(logp: Variable) -> Variable:
    """With the rewrites that hold for any data."""
    graph = FunctionGraph(outputs=[logp], copy_inputs=False)
    dfs_rewriter(branches.sigmoid_is_bounded, branches.switch_arguments).rewrite(graph)
    return stabilised(graph.outputs[0])

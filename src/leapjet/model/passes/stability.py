"""Rewrites without which a density or its gradient would be wrong or not finite.

They belong to the plain density, so they apply even where the optimising passes are refused.
"""

from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter

from leapjet.model.passes import links, zero_weights


def stabilised(logp: Variable) -> Variable:
    """Rewrite a log density that is in PyTensor's canonical form, before its gradient is taken."""
    graph = FunctionGraph(outputs=[logp], copy_inputs=False)
    dfs_rewriter(links.log_of_link).rewrite(graph)
    guards = zero_weights.weights_outside_logs, zero_weights.guard_logs, zero_weights.guard_powers
    dfs_rewriter(*guards).rewrite(graph)
    return graph.outputs[0]

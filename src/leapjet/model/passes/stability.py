"""Without these rewrites, a density or its gradient would be wrong or not finite.

They belong to the plain density, so they apply even where the optimising passes are refused.
"""

from collections.abc import Sequence

from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.traversal import ancestors

from leapjet.model.passes import links, zero_weights
from leapjet.model.patterns import is_elementwise


def stabilised(logp: Variable) -> Variable:
    """Rewrite a log density that is in PyTensor's canonical form, before its gradient is taken."""
    graph = FunctionGraph(outputs=[logp], copy_inputs=False)
    dfs_rewriter(links.log_of_link).rewrite(graph)
    guards = zero_weights.weights_outside_logs, zero_weights.guard_logs, zero_weights.guard_powers
    dfs_rewriter(*guards).rewrite(graph)
    return graph.outputs[0]


def with_stable_links(outputs: Sequence[Variable]) -> list[Variable]:
    """Give parts of a density, as PyMC wrote them, the values that `stabilised` gives the whole.

    Its other rewrites only guard the gradient. Parts in which no link is found stay as they are.
    """
    if not any(is_elementwise(variable, tuple(links.ENDS)) for variable in ancestors(outputs)):
        return list(outputs)
    copies = FunctionGraph(outputs=list(outputs), copy_inputs=False).outputs
    graph = FunctionGraph(outputs=rewrite_pregrad(copies), copy_inputs=False)
    before = set(graph.apply_nodes)
    dfs_rewriter(links.log_of_link).rewrite(graph)
    return list(outputs if graph.apply_nodes == before else graph.outputs)

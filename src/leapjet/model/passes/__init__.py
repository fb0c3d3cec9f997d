"""The one ordered list of rewrites that a log density goes through before it is differentiated.

The plain passes make the density right. The optimising ones only make it cheaper, so each must give
the same value to rounding, which `model/guard.py` checks for every data set, and `target/guard.py`
at the draws of every fit.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import NodeRewriter, dfs_rewriter
from pytensor.graph.traversal import ancestors

from leapjet.lowering.masks import with_fixed_shapes
from leapjet.lowering.turns import GRAPH_WORK
from leapjet.model.passes import branches, links, offsets, roots, zero_weights
from leapjet.model.passes.covariances import with_direct_gradients
from leapjet.model.passes.least_squares import Shapes, summarised
from leapjet.model.patterns import is_elementwise


class Optimised(NamedTuple):
    """A log density, and the names of the optimising passes that have changed it."""

    logp: Variable
    names: tuple[str, ...] = ()


def plain_logp(
    logp: Variable, value_vars: Sequence[Variable], differentiated: bool = True
) -> Variable:
    """Apply the plain passes: fixed shapes, PyTensor's canonical form, and stability."""
    with GRAPH_WORK:
        (logp,) = _canonical(with_fixed_shapes([logp], value_vars, differentiated=differentiated))
        return stabilised(logp)


def stabilised(logp: Variable) -> Variable:
    """Rewrite a log density that is in PyTensor's canonical form, before its gradient is taken.

    Without these rewrites, the density or its gradient would be wrong or not finite.
    """
    graph = FunctionGraph(outputs=[logp], copy_inputs=False)
    dfs_rewriter(links.log_of_link).rewrite(graph)
    guards = zero_weights.weights_outside_logs, zero_weights.guard_logs, zero_weights.guard_powers
    dfs_rewriter(*guards, roots.guard_roots).rewrite(graph)
    dfs_rewriter(offsets.data_first).rewrite(graph)
    return graph.outputs[0]


def with_stable_links(outputs: Sequence[Variable]) -> list[Variable]:
    """Give parts of a density, as PyMC wrote them, the values that `stabilised` gives the whole.

    Its other rewrites only guard the gradient. Parts in which no link is found stay as they are.
    """
    if not any(is_elementwise(variable, tuple(links.ENDS)) for variable in ancestors(outputs)):
        return list(outputs)
    return _changed(_canonical(outputs), links.log_of_link) or list(outputs)


def with_guarded_roots(outputs: Sequence[Variable]) -> list[Variable]:
    """Give parts of a model the gradient that `stabilised` gives their square roots."""
    return _changed(list(outputs), roots.guard_roots) or list(outputs)


def optimised_logp(
    plain: Variable, value_vars: Sequence[Variable], shapes: Shapes | None = None
) -> Optimised:
    """Apply the optimising passes. If none applies, the density is `plain` itself.

    Sufficient statistics are computed on the host, so they need the `shapes` of known data.
    """
    passes: dict[str, Callable[[Variable], Variable | None]] = {
        "shared_branches": _with_cheaper_branches,
        "covariance_gradient": lambda logp: with_direct_gradients(logp, value_vars, shapes),
        "sufficient_statistics": lambda logp: shapes and summarised(logp, value_vars, shapes),
    }
    found = Optimised(plain)
    for name, apply in passes.items():
        if (logp := apply(found.logp)) is not None and logp is not found.logp:
            found = Optimised(logp, (*found.names, name))
    return found


def _with_cheaper_branches(logp: Variable) -> Variable:
    changed = _changed([logp], branches.sigmoid_is_bounded, branches.switch_arguments)
    return changed[0] if changed else logp


def _canonical(outputs: Sequence[Variable]) -> list[Variable]:
    # PyMC rewrites in place, and the terms must stay as they were derived.
    return rewrite_pregrad(FunctionGraph(outputs=list(outputs), copy_inputs=False).outputs)


def _changed(outputs: list[Variable], *rewriters: NodeRewriter) -> list[Variable] | None:
    """Rewrite a copy of the outputs. Return None if no rewriter applies."""
    graph = FunctionGraph(outputs=outputs, copy_inputs=False)
    before = set(graph.apply_nodes)
    dfs_rewriter(*rewriters).rewrite(graph)
    return None if graph.apply_nodes == before else list(graph.outputs)

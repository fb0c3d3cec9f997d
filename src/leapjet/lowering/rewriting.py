"""Choose which of PyTensor's rewrites run before the walk, and apply them."""

from collections.abc import Sequence
from typing import Any

from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import graph_inputs
from pytensor.link.jax.linker import JAXLinker
from pytensor.scan.rewriting.inner_graph import rewrite_scan_inner_graph

from leapjet.errors import CallError, quoted
from leapjet.lowering.turns import GRAPH_WORK


class Backend(JAXLinker):
    """This linker tells PyTensor to rewrite inner graphs without in-place Ops, as for JAX.

    The rewrites tagged "jax" are left out: they work around the limits of PyTensor's own linker,
    and import a module that changes JAX's global configuration.
    """

    required_rewrites = ("minimum_compile",)


@rewrite_scan_inner_graph.register(Backend)
def _rewrite_scan_body(
    linker: Any, op: Any, node: Any, inner: FunctionGraph, *, mode: Mode
) -> None:
    """A scan's body is rewritten like the rest, whatever mode the scan was built with."""
    mode.optimizer.rewrite(inner)


def rewritten(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    *,
    including: Sequence[str] = (),
    thorough: bool = True,
) -> FunctionGraph:
    """Make a rewritten copy of the graph, which takes `inputs` and then its shared variables.

    `thorough` applies the rewrites of PyTensor's default mode, on which the stability of many
    densities and gradients rests. Without it, only those run that the walk cannot do without.
    """
    roots = [
        v for v in graph_inputs(outputs, inputs) if v not in inputs and not isinstance(v, Constant)
    ]
    if missing := [v for v in roots if not isinstance(v, SharedVariable)]:
        raise CallError(f"The outputs depend on {quoted(missing)}. Add it to the inputs.")
    query = rewrites(thorough).including(*including)
    with GRAPH_WORK:
        graph = FunctionGraph([*inputs, *roots], list(outputs), clone=True, copy_inputs=False)
        Mode(Backend(), query).optimizer.rewrite(graph)
    return graph


def rewrites(thorough: bool = True) -> RewriteDatabaseQuery:
    """Select PyTensor's rewrites, without fusion, which is left to XLA. See `rewritten`."""
    default = ["fast_run", "scan_reduce_trace_no_prealloc"]
    tags = default if thorough else ["ShapeOpt", "infer_shape"]
    return RewriteDatabaseQuery(include=[*tags, "lazy_ifelse"], exclude=["fusion"])

"""The ways in which a pass goes over a graph. Each leaves the given graph as it is.

Where a sweep changes nothing, it returns the very variables that it was given.
"""

import copy
from collections.abc import Callable, Sequence

from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.truncated import TruncatedRV
from pymc.ode import DifferentialEquation
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import MergeOptimizer, NodeRewriter, dfs_rewriter
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.optimize import ScipyWrapperOp

from leapjet.lowering.copying import rebuild
from leapjet.lowering.rates import Rates
from leapjet.lowering.user_ops import is_shipped

type Outputs = list[Variable]
type Rule = Callable[[Apply], Variable | Sequence[Variable] | None]
"""Gives what takes the place of a node's outputs, or None."""


def replaced(outputs: Outputs, rule: Rule) -> Outputs:
    """Try a rule on each node, from the inputs on. It sees a node whose inputs are replaced."""
    done: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        rebuild(node, done)
        first = node.outputs[0]
        if (results := rule(done.get(first, first).owner)) is not None:
            several = [results] if isinstance(results, Variable) else results
            for old, new in zip(node.outputs, several, strict=True):
                done[old] = old.type.filter_variable(new)
    return [done.get(output, output) for output in outputs]


def swept(outputs: Outputs, *rewriters: NodeRewriter) -> Outputs:
    """Apply PyTensor's kind of rules, which can ask what else uses a variable."""
    graph = FunctionGraph(outputs=outputs, copy_inputs=False)
    before = set(graph.apply_nodes)
    dfs_rewriter(*rewriters).rewrite(graph)
    return outputs if graph.apply_nodes == before else list(graph.outputs)


def canonical(outputs: Outputs) -> Outputs:
    """Bring a graph into PyTensor's canonical form, with its rewrites for stability."""
    return rewrite_pregrad(FunctionGraph(outputs=outputs, copy_inputs=False).outputs)


def within(outputs: Outputs, apply: Callable[[Outputs], Outputs]) -> Outputs:
    """Change the inner graphs of scans, solvers, symbolic distributions and an `OpFromGraph`."""
    changed: dict[Op, Op | None] = {}

    def rule(node: Apply) -> Outputs | None:
        op = getattr(node.op, "core_op", node.op)
        if not (has_body(op) or isinstance(op, DifferentialEquation | ScipyWrapperOp)):
            return None
        if isinstance(op, DifferentialEquation) and op not in changed:
            changed[op] = _with_rates(op, apply)
        if op not in changed:
            body = op.fgraph.unfreeze()
            # Inner graphs share equal nodes, so one constant may come back as several.
            MergeOptimizer().rewrite(body)
            results = apply(list(body.outputs))
            changed[op] = None if results == body.outputs else with_body(op, body, results)
        if (new := changed[op]) is None:
            return None
        if isinstance(node.op, Blockwise):
            new = Blockwise(new, signature=node.op.signature)
        return with_op(node, new)

    return replaced(outputs, rule)


def _with_rates(op: DifferentialEquation, apply: Callable[[Outputs], Outputs]) -> Op | None:
    if (rates := Rates.of(op)) is None or (results := apply([rates.output])) == [rates.output]:
        return None
    new = copy.copy(op)
    new.func = rates.giving(results[0])
    return new


def has_body(op: Op) -> bool:
    """Tell whether a user's formula can stand in the Op's inner graph."""
    if isinstance(op, Scan | SymbolicRandomVariable):
        return not isinstance(op, TruncatedRV)
    return type(op) is OpFromGraph or (isinstance(op, OpFromGraph) and not is_shipped(type(op)))


def with_body(op: Op, body: FunctionGraph, results: Outputs) -> Op:
    """Copy an Op, so that it computes `results` from the inputs of its unfrozen `body`."""
    pairs = zip(body.outputs, results, strict=True)
    results = [old.type.filter_variable(new) for old, new in pairs]
    return op.clone_with_inner_graph(FunctionGraph(body.inputs, results))


def with_op(node: Apply, op: Op) -> Outputs:
    """Apply another Op, with outputs of the same types, to the inputs of a node."""
    return list(Apply(op, node.inputs, [v.type(name=v.name) for v in node.outputs]).outputs)

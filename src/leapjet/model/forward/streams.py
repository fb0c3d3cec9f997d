"""Copy a generative graph so that each draw has its own RNG, and each check a name."""

import copy
import itertools
from collections.abc import Hashable, Mapping, Sequence

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan

from leapjet.errors import ModelError
from leapjet.lowering.boundary import is_rng
from leapjet.lowering.rules.draws import DrawCheck, Substream
from leapjet.model.forward.requirements import checked_inputs


def separated(
    outputs: Sequence[Variable], given: Mapping[Variable, Variable], names: Mapping[Variable, str]
) -> tuple[list[Variable], list[Variable]]:
    """Copy the outputs, and list the RNGs that the copies take in place of the model's.

    `given` maps the variables at which to cut the graph to their stand-ins. `names` holds the
    user's variables.
    """
    nodes = list(toposort(outputs, given))
    owners: dict[Variable, str] = {}
    copier = _Copier()
    found = dict(given)
    # What has no name belongs to the first of the user's variables that is computed from it.
    for node in reversed(nodes):
        named = [names[v] for v in node.outputs if v in names and v not in given]
        owner = next(iter(named or [owners[v] for v in node.outputs if v in owners]))
        owners.update(dict.fromkeys([*node.inputs, *node.outputs], owner))
    for node in nodes:
        copier.node(node, found, owners[node.outputs[0]])
    return [found.get(output, output) for output in outputs], copier.rngs


class _Copier:
    def __init__(self) -> None:
        self.rngs: list[Variable] = []
        self._carried: set[Variable] = set()
        self._copies: dict[Hashable, list[Variable]] = {}
        self._numbers = itertools.count(1)

    def node(self, node: Apply, found: dict[Variable, Variable], owner: str) -> None:
        inputs = [found.get(variable, variable) for variable in node.inputs]
        # A clone of a draw, as `clone_replace` leaves behind, is the same draw in PyMC too.
        key = (node.op, *inputs)
        if key not in self._copies:
            self._copies[key] = self._copy(node, checked_inputs(node.op, inputs, owner), owner)
        for old, new in zip(node.outputs, self._copies[key], strict=True):
            found.setdefault(old, new)

    def _copy(self, node: Apply, inputs: list[Variable], owner: str) -> list[Variable]:
        op, random = node.op, any(map(is_rng, inputs))
        if random and isinstance(op, OpFromGraph):
            return self._graph(op.fgraph, inputs, owner)
        if random and isinstance(op, Scan):
            op = self._scan(op, owner)
        elif isinstance(op, DrawCheck):
            op = CheckAndRaise(op.exc_type, f"Cannot draw '{owner}': {op.msg}.")
        elif isinstance(op, CheckAndRaise):
            op = copy.copy(op)
            op.msg = f"A check on '{owner}' failed: {op.msg}"
        inputs = [self._stream(v, owner) if is_rng(v) else v for v in inputs]
        return Apply(op, inputs, [v.type(name=v.name) for v in node.outputs]).outputs

    def _graph(self, graph: FunctionGraph, inputs: list[Variable], owner: str) -> list[Variable]:
        found = dict(zip(graph.inputs, inputs, strict=True))
        for node in toposort(graph.outputs, graph.inputs):
            self.node(node, found, owner)
        return [found.get(output, output) for output in graph.outputs]

    def _stream(self, rng: Variable, owner: str) -> Variable:
        if rng.owner or rng in self._carried:
            return Substream(owner, next(self._numbers))(rng)
        self.rngs.append(rng.type())
        return Substream(owner, 0)(self.rngs[-1])

    def _scan(self, op: Scan, owner: str) -> Scan:
        inputs = [variable.type() for variable in op.fgraph.inputs]
        self._carried.update(inputs)
        body = FunctionGraph(inputs, self._graph(op.fgraph, inputs, owner), clone=False)
        stuck = [*op.inner_non_seqs(inputs), *(v for v in body.outputs if v.owner is None)]
        drawn_from = {n.inputs[0] for n in body.apply_nodes if isinstance(n.op, Substream)}
        if drawn_from.intersection(stuck):
            raise ModelError(
                f"Cannot draw '{owner}': its scan does not update an RNG, so all steps would draw "
                "the same numbers.\nReturn pymc.pytensorf.collect_default_updates(outputs) from "
                "the step function, after the outputs."
            )
        return op.clone_with_inner_graph(body)

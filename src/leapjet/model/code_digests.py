"""Digest the Python code in a model, of which its graph shows only the names."""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.link.jax.ops import JAXOp
from pytensor.tensor.random.op import RandomVariable

from leapjet.lowering.user_ops import WRAPPERS, is_shipped
from leapjet.model import identity
from leapjet.model.python_values import contents, is_library, state_of


class PythonOps:
    """This collects a model's Ops that run its author's code, and the densities they wrote."""

    def __init__(self, model: BaseModel) -> None:
        densities = {
            f"the density of {rv.name}": model.logp([rv], sum=False)[0]
            for rv in model.basic_RVs
            if isinstance(rv.owner.op, CustomDistRV | CustomSymbolicDistRV)
            or not is_library(type(rv.owner.op).__module__)
        }
        self._densities = {name: identity.graph_digest([logp]) for name, logp in densities.items()}
        self._ops: dict[str, Op] = {}
        graphs = [*model.basic_RVs, *model.potentials, *model.deterministics, *densities.values()]
        counts: Counter[str] = Counter()
        for op in {id(op): op for op in _python_ops(graphs)}.values():
            name = type(op).__name__
            counts[name] += 1
            self._ops[f"{name} {counts[name]}" if counts[name] > 1 else name] = op

    def digests(self) -> dict[str, str]:
        """Digest each method, attribute and variable that the Ops now use, under a name of its own.

        They are the same in every process that runs the same version of Python.
        """
        totals: dict[str, Any] = defaultdict(hashlib.sha256)
        for op_name, op in self._ops.items():
            parts = [(op_name, type(op)), *((f"{op_name}.{k}", v) for k, v in _attributes(op))]
            for name, content in itertools.chain.from_iterable(map(contents, parts)):
                totals[name].update(hashlib.sha256(content).digest())
        return self._densities | {name: total.hexdigest()[:32] for name, total in totals.items()}


def _python_ops(outputs: Sequence[Variable]) -> Iterator[Op]:
    for node in toposort(outputs):
        op = getattr(node.op, "core_op", node.op)
        op = getattr(op, "scalar_op", op)
        if isinstance(op, HasInnerGraph):
            yield from _python_ops(op.fgraph.outputs)
        elif isinstance(op, RandomVariable):
            if not is_library(type(op).__module__):
                yield op
        elif not is_shipped(type(op)) or isinstance(op, (*WRAPPERS, JAXOp)):
            yield op


def _attributes(op: Op) -> list[tuple[str, object]]:
    """List what defines the Op. A user's `__props__` often leaves some of that out."""
    if is_shipped(type(op)) and hasattr(op, "__props__"):
        return [(name, getattr(op, name)) for name in op.__props__]
    return sorted(state_of(op).items())

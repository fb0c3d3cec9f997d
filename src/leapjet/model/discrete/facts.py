"""Evaluate a graph on the host at one point, and note which values hold at every point."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, Eye, Nonzero, Split
from pytensor.tensor.extra_ops import Repeat, Unique
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.reshape import SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i

from leapjet.errors import LeapjetError
from leapjet.lowering.host import as_host
from leapjet.lowering.rules.indexing import READS, WRITES, indices_of
from leapjet.lowering.walk import Walk
from leapjet.model.data import ModelData

SHAPES = (Shape, Shape_i)


class Unproven(Exception):
    """The analysis cannot follow the graph, and its caller must assume the worst."""


class Fact(NamedTuple):
    """A fact is a variable's value at one point, with what may differ at other points."""

    value: Any
    varies: bool = False
    """This says whether the value may be another at another point."""
    ragged: bool = False
    """This says whether even the shape may be another."""


class Facts:
    """This maps variables to their facts, and evaluates each when it is first asked for."""

    def __init__(self, inputs: Mapping[Variable, Fact], data: ModelData) -> None:
        self.data = data
        self._found = dict(inputs)
        self._walk = Walk()

    def __getitem__(self, variable: Variable) -> Fact:
        if variable not in self._found:
            if variable.owner is None:
                self._found[variable] = _root(variable, self.data)
            else:
                for node in toposort([variable], self._found):
                    self._evaluate(node)
        return self._found[variable]

    def _evaluate(self, node: Apply) -> None:
        inputs = [self[variable] for variable in node.inputs]
        try:
            values = self._walk.apply(node, [fact.value for fact in inputs])
        except (LeapjetError, NotImplementedError) as error:
            raise Unproven from error
        varies, ragged = any(f.varies for f in inputs), any(f.ragged for f in inputs)
        if isinstance(node.op, SHAPES):
            varies, ragged = ragged, False
        ragged = ragged or any(self[variable].varies for variable in _shaping(node))
        for output, value in zip(node.outputs, values, strict=True):
            self._found[output] = Fact(value, varies, ragged)


def _root(variable: Variable, data: ModelData) -> Fact:
    if isinstance(variable.type, RandomType):
        return Fact(variable.get_value(), varies=True)
    return Fact(as_host(variable, data[variable]))


def _shaping(node: Apply) -> list[Variable]:
    """List the inputs whose values decide the shape of the result, or which entries it takes."""
    if isinstance(node.op, ARange | Nonzero | AllocEmpty | Eye | Unique):
        return node.inputs
    if isinstance(node.op, Alloc | Reshape | SplitDims | Repeat | Split):
        return node.inputs[1:]
    found = []
    if isinstance(node.op, READS + WRITES):
        for _, index in indices_by_axis(node, node.inputs):
            if isinstance(index, slice):
                found += [v for v in (index.start, index.stop, index.step) if v is not None]
            elif index.type.dtype == "bool":
                found.append(index)
    return found


def indices_by_axis(node: Apply, items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Yield each index of a node, after the first axis that it applies to.

    The indices are made of `items`, of which there is one for each of the node's inputs.
    """
    axis = 0
    for variable, index in zip(indices_of(node, node.inputs), indices_of(node, items), strict=True):
        yield axis, index
        is_mask = not isinstance(variable, slice) and variable.type.dtype == "bool"
        axis += variable.type.ndim if is_mask else 1

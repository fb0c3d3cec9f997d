"""Tell the effects from the hyperparameters, and find all that is linear in the effects."""

from collections.abc import Collection, Mapping, Sequence

import pytensor.scalar as ps
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.basic import Alloc, Join, Split
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, IncSubtensor, Subtensor

from leapjet.model.patterns import is_elementwise, is_real, number, operation

MOVES = (
    AdvancedSubtensor,
    Alloc,
    DimShuffle,
    IncSubtensor,
    Join,
    Reshape,
    SpecifyShape,
    Split,
    Subtensor,
    TypeCastingOp,
)
"""Each entry that these Ops give is an entry of one of their real inputs."""


class Affine:
    """An instance sorts the variables of a graph by how they depend on some effects."""

    def __init__(self, nodes: Sequence[Apply], effects: Collection[Variable]) -> None:
        self.linear, self.dependent = set(effects), set(effects)
        self.readers: dict[Variable, list[Apply]] = {}
        """Each linear variable that enters something else, with the nodes at which it does."""
        self.products: list[Apply] = []
        """These multiply two linear variables, as the quadratic form `x' Q x` of a CAR does."""
        for node in nodes:
            if self.dependent.isdisjoint(node.inputs) or isinstance(node.op, Shape | Shape_i):
                continue
            places = [i for i, x in enumerate(node.inputs) if x in self.dependent]
            self.dependent.update(node.outputs)
            operands = [x for x in node.inputs if x in self.linear]
            if len(operands) == len(places) and _is_linear(node, places):
                self.linear.update(node.outputs)
            elif len(set(operands)) == len(places) == 2 and _is_product(node):
                self.products.append(node)
            else:
                for variable in operands:
                    self.readers.setdefault(variable, []).append(node)

    @property
    def rows(self) -> list[Variable]:
        """List what enters something else, unless it follows entry by entry from one of those."""
        return [variable for variable in self.readers if not self._follows(variable)]

    def _follows(self, variable: Variable) -> bool:
        if not is_elementwise(variable, ps.ScalarOp):
            return False
        source, *others = (x for x in variable.owner.inputs if x in self.linear)
        is_alike = not others and source.type.broadcastable == variable.type.broadcastable
        return is_alike and (source in self.readers or self._follows(source))


def choose_effects(logp: Variable, sizes: Mapping[Variable, int]) -> list[Variable]:
    """Take the largest candidate, and each other that is only added to those or is squared."""
    # What leads only to a check, or to a switch's condition, shapes no density.
    reals = set(walk([logp], lambda v: filter(is_real, v.owner.inputs) if v.owner else ()))
    nodes = [node for node in toposort([logp]) if not reals.isdisjoint(node.outputs)]
    effects: list[Variable] = []
    before = Affine(nodes, effects)
    for candidate in sorted(sizes, key=lambda each: -sizes[each]):
        after = Affine(nodes, [*effects, candidate])
        own = (v for v in after.readers if v not in before.dependent)
        is_squared = all(_is_harmless(node) for v in own for node in after.readers[v])
        if not effects or (before.linear <= after.linear and is_squared):
            effects, before = [*effects, candidate], after
    return effects


def _is_harmless(node: Apply) -> bool:
    """These are the ways in which a prior such as a normal's reads its value."""
    result = node.outputs[0]
    is_square = is_elementwise(result, ps.Pow) and number(node.inputs[1]) == 2
    return is_square or is_elementwise(result, (ps.Sqr, ps.Add, ps.Sub))


def _is_product(node: Apply) -> bool:
    """Tell whether each entry of one input meets one entry of the other."""
    result = node.outputs[0]
    is_inner = isinstance(core(node), Dot) and all(result.type.broadcastable[-2:])
    return is_inner or is_elementwise(result, ps.Mul)


def _is_linear(node: Apply, places: list[int]) -> bool:
    op, result = core(node), node.outputs[0]
    if not is_real(result):
        return False
    if isinstance(op, Elemwise):
        scalar = operation(result)
        return (
            isinstance(scalar, ps.Add | ps.Sub | ps.Neg | ps.Identity)
            or (isinstance(scalar, ps.Mul) and len(places) == 1)
            or (isinstance(scalar, ps.TrueDiv) and places == [0])
        )
    if isinstance(op, Dot | SolveTriangular):
        if len(places) > 1 or (isinstance(op, SolveTriangular) and places != [1]):
            return False
        matrix = node.inputs[1 - places[0]]
        is_one = matrix.ndim >= 2 and all(matrix.type.broadcastable[:-2])
        return is_one and (isinstance(op, SolveTriangular) or node.inputs[places[0]].ndim >= 2)
    if op is not node.op:
        return False
    if isinstance(op, IncSubtensor):
        return op.set_instead_of_inc
    return isinstance(op, (*MOVES, Sum)) or (isinstance(op, CumOp) and op.mode == "add")


def core(node: Apply) -> object:
    """Give a node's Op, or the one that it applies to each block."""
    return getattr(node.op, "core_op", node.op)

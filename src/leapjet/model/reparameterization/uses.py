"""Follow a variable through the model, for as long as it is only shifted and scaled.

That finds `m + s * z`, `m + L @ z` and `m + s * z.cumsum()` in a model that is written
non-centred, and the intercept that is added to a group's effect in any model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    Subtensor,
    unflatten_index_variables,
)

from leapjet.backend.upstream.pymc import LKJ_CHOLESKY_COV
from leapjet.model.patterns import addends, is_elementwise
from leapjet.model.reparameterization.priors import Normal, padded

type Clients = Mapping[Variable, Sequence[Apply]]

_SAME = (TypeCastingOp, SpecifyShape)
_ENTRYWISE = (*_SAME, DimShuffle, Elemwise, Join, Reshape, Subtensor)


def clients_in(outputs: Iterable[Variable]) -> Clients:
    """List, for each variable, the nodes that read its values."""
    clients = defaultdict(list)
    for node in toposort(outputs):
        for variable in () if isinstance(node.op, Shape | Shape_i) else node.inputs:
            clients[variable].append(node)
    return clients


def enters_a_product(variable: Variable, clients: Clients) -> bool:
    """Tell whether it enters a product of matrices, where the data couple its entries."""
    reached = _reached(variable, clients, _ENTRYWISE)
    return any(isinstance(_core(node), Dot) for each in reached for node in clients.get(each, ()))


def added_to(variable: Variable, clients: Clients) -> list[Variable]:
    """List the terms that are added to it anywhere on its way to a distribution."""
    reached = _reached(variable, clients, (*_ENTRYWISE, AdvancedSubtensor, CumOp, Dot, Sum))
    sums = [each.owner for each in reached if is_elementwise(each, (ps.Add, ps.Sub))]
    return [term for node in sums for term in node.inputs if term not in reached]


def _reached(variable: Variable, clients: Clients, through: tuple[type, ...]) -> set[Variable]:
    def results(each: Variable) -> list[Variable]:
        return [n.outputs[0] for n in clients.get(each, ()) if isinstance(_core(n), through)]

    return set(walk([variable], results))


class Factor(NamedTuple):
    """Each row takes the entry of a vector of `effects` that its `level` names."""

    effects: Variable
    levels: Variable

    @classmethod
    def of(cls, rows: Variable) -> "Factor | None":
        """Read a vector as a factor, if it is written as one."""
        while rows.owner and isinstance(rows.owner.op, _SAME):
            rows = rows.owner.inputs[0]
        if not (rows.owner and isinstance(rows.owner.op, AdvancedSubtensor)):
            return None
        effects, levels, *rest = rows.owner.inputs
        is_plain = not rest and effects.ndim == levels.ndim == rows.ndim == 1
        return cls(effects, levels) if is_plain and levels.dtype != "bool" else None


@dataclass
class Use:
    """What a value variable has become so far: `offset` plus a variable with this `prior`."""

    prior: Normal
    offset: Variable
    axes: list[int | None]
    """For each axis that it has now, the value variable's axis, if it is one of those."""
    may_shift: bool
    may_scale: bool
    admits: Callable[[Variable], bool]
    """Tells whether the map may depend on an operand."""
    levels: Variable | None = None
    """If it has become a factor, these say which of its entries each row takes."""
    factors: list[Factor] = field(default_factory=list)
    """These other factors are added to it."""

    def follow(self, variable: Variable, clients: Clients) -> None:
        """Take in each operation on the variable, until it has several uses or another kind."""
        while len(nodes := clients.get(variable, ())) == 1 and self._take(nodes[0], variable):
            variable = nodes[0].outputs[0]

    def _take(self, node: Apply, variable: Variable) -> bool:
        op, result = _core(node), node.outputs[0]
        others = [operand for operand in node.inputs if operand is not variable]
        is_first = node.inputs[0] is variable
        if isinstance(op, Elemwise):
            # Along an axis on which the variable is broadcast, it is no longer itself.
            pairs = zip(variable.type.broadcastable, result.type.broadcastable, strict=True)
            self.axes = [a if p[0] == p[1] else None for a, p in zip(self.axes, pairs, strict=True)]
            return self._combine(op.scalar_op, others, is_first)
        if isinstance(op, Dot):
            self._multiply(others[0], is_first, result)
        elif not is_first:
            return False
        elif isinstance(op, DimShuffle):
            self.axes = [None if old == "x" else self.axes[old] for old in op.new_order]
        elif isinstance(op, Subtensor | AdvancedSubtensor):
            factor = Factor.of(result) if self.axes == [0] and self.offset.ndim == 1 else None
            self.levels = factor and factor.levels
            _, *rest = unflatten_index_variables(others, op.idx_list)
            keeps = not rest and all(index.type.dtype != "bool" for index in others)
            kept = self.axes[1:] if keeps else []
            self.axes = [None] * (result.ndim - len(kept)) + kept
        elif isinstance(op, CumOp):
            return op.mode == "add" and self._accumulate(self.axes[op.axis or 0])
        else:
            return isinstance(op, _SAME)
        return True

    def _combine(self, op: ps.ScalarOp, others: list[Variable], is_first: bool) -> bool:
        if isinstance(op, ps.Neg) or (isinstance(op, ps.Sub) and not is_first):
            self._scale(padded(pt.as_tensor(-1.0), len(self.axes)))
        if isinstance(op, ps.Add | ps.Sub):
            for addend in (part for other in others for part in addends(other)):
                is_subtracted = isinstance(op, ps.Sub) and is_first
                self._shift(-addend if is_subtracted else addend)
                if self.may_shift and self.levels is not None and (factor := Factor.of(addend)):
                    effects = -factor.effects if is_subtracted else factor.effects
                    self.factors.append(factor._replace(effects=effects))
        elif isinstance(op, ps.Mul) or (isinstance(op, ps.TrueDiv) and is_first):
            for factor in others:
                self._scale(factor if isinstance(op, ps.Mul) else 1 / factor)
        else:
            return isinstance(op, ps.Neg | ps.Identity)
        return True

    def _aligned(self, operand: Variable) -> Variable | None:
        """Give an operand the axes of the value variable, if it varies along no others."""
        pairs = zip(self.axes, operand.type.broadcastable, strict=True)
        if not all(single or axis is not None for axis, single in pairs):
            return None
        order = [self.axes.index(i) if i in self.axes else "x" for i in range(self.offset.ndim)]
        return operand.dimshuffle(order) if self.admits(operand) else None

    def _shift(self, operand: Variable) -> None:
        if self.may_shift and (addend := self._aligned(operand)) is not None:
            self.offset = self.offset + addend
        else:
            self.may_scale = False

    def _scale(self, operand: Variable) -> None:
        prior = self.prior
        is_steady = prior.form != "series" or all(operand.type.broadcastable)
        if not (self.may_scale and is_steady) or (factor := self._aligned(operand)) is None:
            self.may_shift = False
            return
        by_row = pt.moveaxis(factor, prior.axis, -1)[..., None] if prior.form == "rows" else factor
        self.prior = prior._replace(location=prior.location * factor, scale=prior.scale * by_row)
        self.offset = self.offset * factor

    def _multiply(self, matrix: Variable, on_the_right: bool, result: Variable) -> None:
        prior, axis = self.prior, self.axes[-1 if on_the_right else -2]
        factor = matrix.mT if on_the_right else matrix
        is_plain = self.may_scale and prior.form == "independent" and matrix.ndim == 2
        if axis is None or not (is_plain and _is_lower(factor) and self.admits(factor)):
            self.axes, self.may_shift = [None] * result.ndim, False
            return
        location, scale = (
            pt.moveaxis(part, axis, -1)[..., None, :]
            for part in (prior.location + self.offset, prior.scale)
        )
        location = pt.moveaxis((factor * location).sum(axis=-1), -1, axis)
        self.prior, self.offset = Normal(location, factor * scale, "rows", axis), self._zero

    def _accumulate(self, axis: int | None) -> bool:
        prior = self.prior
        if not (self.may_scale and prior.form == "independent" and axis is not None):
            return False
        self.prior = Normal(
            prior.location + self.offset, prior.scale, "series", axis, self._zero + 1
        )
        self.offset = self._zero
        return True

    @property
    def _zero(self) -> Variable:
        return padded(pt.zeros(()), self.offset.ndim)


def _core(node: Apply) -> object:
    return getattr(node.op, "core_op", node.op)


def _is_lower(matrix: Variable, transposed: bool = False) -> bool:
    """Tell whether a matrix is, by the way it is made, a lower triangular factor."""
    if (node := matrix.owner) is None:
        return False
    op = _core(node)
    if isinstance(op, DimShuffle):
        return op.new_order == (1, 0) and _is_lower(node.inputs[0], not transposed)
    if isinstance(op, _SAME) or is_elementwise(matrix, ps.Mul):
        return any(_is_lower(operand, transposed) for operand in node.inputs)
    if isinstance(op, Cholesky):
        return op.lower != transposed
    packed = node.inputs[1].owner if isinstance(op, AdvancedIncSubtensor) else None
    return not transposed and packed is not None and type(packed.op).__name__ == LKJ_CHOLESKY_COV

"""Padding: a likelihood's rows come in a few lengths, so a few rows more need no new program.

A term is padded by repeating its last row, and a mask keeps the repeats out of its sum. Taking
rows commutes with each operation of `lowering/rowwise.py`, so the padding moves back to the data,
where the host does it. A term with any other operation on its rows keeps its own length.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.math import All
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from leapjet.errors import DataError
from leapjet.lowering.copying import rebuild
from leapjet.lowering.rowwise import Operands, counts_in_index, has_rows, row_operands
from leapjet.model.numbers import as_data
from leapjet.model.patterns import is_data, is_elementwise, number, operation, varying_in

# With more data than this, the mask costs a first fit more than most edits would gain.
MOST_ENTRIES = 2**18
SHORTEST_STEP = 8
# A doubling of the rows has from 4 to 32 lengths: as few as waste no more than these entries.
FEWEST_LENGTHS, MOST_LENGTHS = 4, 32
WASTED_ENTRIES = 2**12


def padded_length(rows: int, entries: int) -> int:
    """Choose the length for so many rows, which hold so many entries of data between them."""
    if not rows:
        return 0
    doubling = 1 << max((rows - 1).bit_length() - 1, 0)
    affordable = 1 << max((WASTED_ENTRIES * rows // max(entries, 1)).bit_length() - 1, 0)
    step = min(max(affordable, doubling // MOST_LENGTHS), doubling // FEWEST_LENGTHS)
    step = max(step, min(affordable, SHORTEST_STEP))
    # Columns that lie a power of 2 apart compete for one place in the processor's cache.
    return -(-rows // step) * step + (SHORTEST_STEP if step >= 8 * SHORTEST_STEP else 0)


class Padded(Op):
    """Pad arrays of data, each along its axis. The first output tells which rows are real."""

    __props__ = ("axes", "length")

    def __init__(self, axes: tuple[int, ...], length: int | None) -> None:
        self.axes, self.length = axes, length

    def make_node(self, *arrays: Variable) -> Apply:
        """Declare the padded length, if that is known before the data is."""
        padded = [
            array.type.clone(shape=_with(array.type.shape, axis, self.length))()
            for array, axis in zip(arrays, self.axes, strict=True)
        ]
        return Apply(self, list(arrays), [pt.tensor(dtype="bool", shape=[self.length]), *padded])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Say that data has no gradient."""
        return [[False] * len(node.outputs) for _ in node.inputs]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: Any) -> None:
        """Repeat the last row, or raise if the arrays do not have the same rows."""
        rows, *others = {array.shape[axis] for array, axis in zip(inputs, self.axes, strict=True)}
        if others:
            raise DataError("The data of one likelihood differ in length.")
        places = np.arange(self.length or padded_length(rows, sum(x.size for x in inputs)))
        outputs[0][0] = places < rows
        for cell, array, axis in zip(outputs[1:], inputs, self.axes, strict=True):
            cell[0] = array.take(places, axis, mode="clip")


class _Rows(NamedTuple):
    """This is a variable, and the axis along which its rows lie."""

    variable: Variable
    axis: int


type _Found = dict[_Rows, Operands | None]
"""Everything that is padded, with the operands that it is made from, or None for data."""


def padded(terms: Sequence[Variable], unknowns: Collection[Variable]) -> list[Variable]:
    """Pad those terms that work row by row. Each keeps its sum, and the gradient of that."""
    terms = list(terms)
    for place in range(len(terms)):
        if terms[place].ndim and not _is_padded(terms[place]):
            terms = _with_group(terms, _Rows(terms[place], 0), unknowns)
    return terms


def _is_padded(term: Variable) -> bool:
    return any(isinstance(node.op, Padded) for node in toposort([term]))


def _with_group(
    terms: list[Variable], first: _Rows, unknowns: Collection[Variable]
) -> list[Variable]:
    """Pad one term together with the other terms and the checks that share its rows."""
    nodes, varying = list(toposort(terms)), varying_in(terms, unknowns)
    if first.variable not in varying or not (found := _traced(first, varying)):
        return terms
    checks = [n.inputs[0] for n in nodes if isinstance(n.op, All) and not n.outputs[0].ndim]
    roots = [_Rows(term, 0) for term in terms if term.ndim]
    roots += [_Rows(check, axis) for check in checks for axis in range(check.ndim)]
    for root in roots:
        if root not in found and not found.keys().isdisjoint(more := _traced(root, varying)):
            found |= more
    copy = _Copy(found)
    if copy.mask is None:
        return terms
    for node in nodes:
        copy.take(node)
    results = [*map(copy.term, terms)]
    # Work on rows that something else needs at its own length would be done twice.
    twice = {copy.own.get(v, v) for v, _ in found if v in varying}.intersection(ancestors(results))
    return terms if twice else results


def _traced(root: _Rows, varying: Collection[Variable]) -> _Found:
    """Follow the rows back to the data, or give nothing if they come from an unknown."""
    found: _Found = {}
    pending = [root] if has_rows(*root) else []
    while pending:
        if (rows := pending.pop()) not in found:
            operands = found[rows] = row_operands(*rows)
            # A value that is only repeated has no data whose length could be checked against it.
            if operands == {} and not is_data(rows.variable.owner.inputs[1 + rows.axis]):
                return {}
            if operands is None and rows.variable in varying:
                return {}
            inputs = rows.variable.owner.inputs if operands else ()
            pending += [_Rows(inputs[place], axis) for place, axis in (operands or {}).items()]
    return found


class _Copy:
    """Build the padded form of all that has the rows, and the new form of all else."""

    def __init__(self, found: _Found) -> None:
        self._found = found
        self._axes = dict(found.keys())
        self.own: dict[Variable, Variable] = {}
        self.mask: Variable | None = None
        leaves = [rows for rows, operands in found.items() if operands is None]
        lengths = {variable.type.shape[axis] for variable, axis in found} - {None}
        if not leaves or len(lengths) > 1 or 0 in lengths:
            return
        # The lengths that the graph asks for are checked against those of the data.
        asked = [pt.constant(np.ones(n, bool)) for n in lengths]
        asked += [pt.zeros([n], "bool") for n in self._asked()]
        arrays, length = [*leaves, *(_Rows(each, 0) for each in asked)], None
        if lengths and all(None not in variable.type.shape for variable, _ in arrays):
            length = padded_length(max(lengths), sum(math.prod(v.type.shape) for v, _ in arrays))
        op = Padded(tuple(axis for _, axis in arrays), length)
        self.mask, *results = op(*(_of_any_length(*array) for array in arrays))
        self._length = self.mask.shape[0] if length is None else pt.constant(length, dtype="int64")
        self._padded = dict(zip(leaves, results, strict=False))

    def _asked(self) -> Iterator[Variable]:
        for (variable, axis), operands in self._found.items():
            if operands is not None and isinstance(variable.owner.op, Alloc | SpecifyShape):
                length = variable.owner.inputs[1 + axis]
                is_open = variable.type.shape[axis] is None and hasattr(length.type, "dtype")
                if is_open and is_data(length):
                    yield length

    def take(self, node: Apply) -> None:
        """Copy a node whose inputs have been copied."""
        result = node.outputs[0]
        for axis in range(getattr(result, "ndim", 0)):
            if (operands := self._found.get(_Rows(result, axis))) is not None:
                self._padded[_Rows(result, axis)] = self._applied(node, axis, operands)
        source = node.inputs[0] if node.inputs else None
        if source in self._axes and not is_data(source):
            rows = _Rows(source, self._axes[source])
            if isinstance(node.op, All) and not result.ndim:
                self.own[result] = pt.all(self._padded[rows])
            elif isinstance(node.op, Shape | Shape_i):
                assert self.mask is not None
                lengths = _with(tuple(self._padded[rows].shape), rows.axis, self.mask.sum())
                is_whole = isinstance(node.op, Shape)
                self.own[result] = pt.stack(lengths) if is_whole else lengths[node.op.i]
        if result not in self.own:
            rebuild(node, self.own, strict=True)

    def _applied(self, node: Apply, axis: int, operands: Operands) -> Variable:
        inputs = [
            self._padded[_Rows(x, operands[place])] if place in operands else self.own.get(x, x)
            for place, x in enumerate(node.inputs)
        ]
        if isinstance(node.op, Alloc | SpecifyShape):
            inputs[1 + axis] = self._length
        elif counts_in_index(node, operands):
            inputs[1] = pt.shape_padright(pt.arange(self._length), inputs[1].ndim - 1)
        return node.op(*inputs)

    def term(self, term: Variable) -> Variable:
        """Give a term's new form. If it has a mask of its own, the two become one."""
        if (new := self._padded.get(_Rows(term, 0))) is None:
            return self.own.get(term, term)
        mask = pt.shape_padright(self.mask, term.ndim - 1)
        if is_elementwise(new, ps.Switch):
            kept, inner, otherwise = new.owner.inputs
            if is_data(kept) and kept.dtype == "bool" and number(otherwise) == 0:
                mask, new = mask & kept, inner
        return _masked(new, mask)


def _masked(term: Variable, mask: Variable) -> Variable:
    """Put the mask inside the checks of parameters, where a fused loop needs no second pass."""
    if isinstance(operation(term), Alloc | CheckAndRaise | SpecifyShape):
        inner, *others = term.owner.inputs
        if inner.type.broadcastable == term.type.broadcastable:
            return term.owner.op(_masked(inner, mask), *others)
    return pt.switch(mask, term, 0)


def _of_any_length(array: Variable, axis: int) -> Variable:
    """Make a constant into data, whose type does not tell its number of rows."""
    if not isinstance(array, pt.TensorConstant):
        return array
    return as_data(array.data, _with(array.type.shape, axis, None), array.name)


def _with[T](entries: Sequence[T], place: int, entry: T) -> tuple[T, ...]:
    return (*entries[:place], entry, *entries[place + 1 :])

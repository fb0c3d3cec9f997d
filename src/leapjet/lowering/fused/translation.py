"""Divide a function's equations between XLA and loops over rows.

Whatever is taken as the rows, the result is the same function: an array that a loop cannot compute
is handed to it as a table, and one that XLA needs is written out by the loop. The choice of the
rows changes only the cost.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from leapjet.lowering.fused.arrays import (
    DataColumn,
    Present,
    Ramp,
    Rows,
    Shape,
    Unsupported,
    View,
    of_one_row,
    offsets,
    strides_of,
)
from leapjet.lowering.fused.equations import evaluate
from leapjet.lowering.fused.nodes import Graph, Node, where
from leapjet.options.fused_loop import FUSED_LOOP

# An index in a loop has 32 bits.
MOST_ENTRIES = 2**31


class Term(NamedTuple):
    """What each row adds to a total, at `offset` plus an index `shift` that all or none have."""

    value: Node
    offset: int
    shift: Node | None

    @property
    def roots(self) -> list[Node]:
        """List the nodes that a loop needs for this term."""
        return [self.value, self.shift] if self.shift else [self.value]


@dataclass(eq=False)
class Total:
    """A flat array that a loop over the rows of `space` adds up. Loops give nothing else."""

    space: Shape
    size: int
    terms: list[Term]

    @property
    def roots(self) -> list[Node]:
        """List the nodes that a loop needs for this total."""
        return [node for term in self.terms for node in term.roots]

    @property
    def tables(self) -> frozenset[Any]:
        """Give the variables that must be computed before that loop."""
        return frozenset().union(*(node.tables for node in self.roots))


class Step(NamedTuple):
    """Work for XLA. Its inputs are variables, literals or totals."""

    function: Callable[..., Sequence[Any]]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


class Facts(NamedTuple):
    """All that a translation relies on in the values of the data's arrays."""

    counting: tuple[int, ...]
    """The arrays that hold 0, 1, 2, ..."""
    twins: tuple[int, ...]
    """For each array, the first that has the same entries. Only integers are compared."""

    @classmethod
    def of(cls, data: Sequence[np.ndarray]) -> Self:
        """Look at the data."""
        whole = {i: array.ravel() for i, array in enumerate(data) if array.dtype.kind in "iu"}
        counting = [i for i, x in whole.items() if np.array_equal(x, np.arange(x.size))]
        first: dict[Hashable, int] = {}
        twins = [
            first.setdefault((x.dtype, x.tobytes()) if i in whole else i, i)
            for i, x in enumerate(data)
        ]
        return cls(tuple(counting), tuple(twins))


class Translation:
    """The state of a pass over the equations. The rules in `rules.py` work on it."""

    def __init__(self, closed: Any, facts: Facts, spaces: Sequence[Shape]) -> None:
        """Begin on a function whose first inputs are the data, with these shapes for the rows."""
        self.spaces = spaces
        self.graph = Graph()
        self.steps: list[Step | Total] = []
        self.spared: dict[Hashable, tuple[str, int]] = {}
        """The primitive and the count of entries of each piece of work that XLA is rid of."""
        self.pinned: set[Node] = set()
        """These lay behind a barrier: they are compared for equality, and must be computed once."""
        self._data = dict(zip(closed.jaxpr.invars, facts.twins, strict=False))
        self._counting = facts.counting
        self._constants = {
            variable: np.asarray(value).ravel()
            for variable, value in zip(closed.jaxpr.constvars, closed.consts, strict=True)
            if np.size(value) <= FUSED_LOOP.most_columns
        }
        self._views: dict[Any, View] = {}
        self._inside: dict[Any, Rows] = {}
        self._outside = {*closed.jaxpr.constvars, *closed.jaxpr.invars}

    def is_inside(self, atom: Any) -> bool:
        """Tell whether a loop computes this array."""
        return not isinstance(atom, Literal) and atom in self._inside

    def is_outside(self, atom: Any) -> bool:
        """Tell whether XLA has this array."""
        return isinstance(atom, Literal) or atom in self._outside

    def form(self, atom: Any) -> Rows | View:
        """Give an array as a loop has it, or else as XLA does."""
        return self._inside[atom] if self.is_inside(atom) else self.view(atom)

    def view(self, atom: Any) -> View:
        """Give an array as XLA has it, after a loop has written it out if need be."""
        self.bring_out(atom)
        if isinstance(atom, Literal):
            base = Var(atom.aval)
            self._constants[base] = np.asarray(atom.val, atom.aval.dtype).ravel()  # type: ignore[attr-defined]
            self.step(lambda x: [x], [atom], [base])
        elif atom in self._views:
            return self._views[atom]
        else:
            base = atom
        shape = atom.aval.shape
        pairs = zip(shape, strides_of(shape), strict=True)
        return View(base, tuple(0 if length == 1 else stride for length, stride in pairs))

    def define(self, variable: Any, form: Rows | View) -> None:
        """Record the result of an equation."""
        if isinstance(form, View):
            self._views[variable] = form
        else:
            shape = of_one_row(variable.aval.shape, form.axes)
            self._inside[variable] = form._replace(nodes=np.broadcast_to(form.nodes, shape))

    def leave_to_xla(self, equation: JaxprEqn) -> None:
        """Have XLA evaluate an equation, if its results turn out to be needed there."""
        for atom in equation.invars:
            self.bring_out(atom)
        self.step(partial(evaluate, equation), equation.invars, equation.outvars)

    def step(
        self, function: Callable[..., Sequence[Any]], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        """Add work for XLA."""
        self.steps.append(Step(function, inputs, outputs))
        self._outside.update(outputs)

    def bring_out(self, atom: Any) -> None:
        """See to it that XLA has this array."""
        if not self.is_outside(atom):
            total = self.summed(self._inside[atom], strides_of(atom.aval.shape), atom.aval.size)
            self.step(lambda flat: [shaped_as(atom, flat)], [total], [atom])

    def find_rows(self, shape: Shape, forms: Sequence[Rows | View] = ()) -> tuple[Shape, Shape]:
        """Give the axes and lengths of the rows in `shape`: those of `forms`, if these have any."""
        if not 0 < math.prod(shape) < MOST_ENTRIES:
            raise Unsupported
        for form in forms:
            if isinstance(form, Rows):
                return form.axes, form.space
        for space in self.spaces:
            remaining = iter(enumerate(shape))
            axes = tuple(next((a for a, n in remaining if n == length), -1) for length in space)
            if -1 not in axes:
                return axes, space
        raise Unsupported

    def nodes(self, atom: Any, axes: Shape, space: Shape) -> np.ndarray:
        """Give the nodes of an array whose rows lie along `axes`."""
        return self.nodes_of(self.form(atom), atom.aval.shape, atom.aval.dtype, axes, space)

    def nodes_of(
        self, form: Rows | View, shape: Shape, dtype: np.dtype, axes: Shape, space: Shape
    ) -> np.ndarray:
        """Give the nodes of an array in either form, broadcast to `shape`."""
        kept = of_one_row(shape, axes)
        if isinstance(form, Rows):
            if (form.axes, form.space) != (axes, space):
                raise Unsupported
            return np.broadcast_to(form.nodes, kept)
        along = tuple(form.strides[axis] for axis in axes)

        def node(offset: int) -> Node:
            if form.base in self._data and any(along):
                source = DataColumn(self._data[form.base], offset, along)
                return self.graph.column(source, dtype == np.bool_)
            return self.entry(form.base, dtype, offset, self.ramp(along))

        return each(node, offsets(kept, form.strides))

    def entry(self, base: Any, dtype: np.dtype, offset: int, index: Node | None) -> Node:
        """Read a variable that XLA has, at `offset` plus each row's `index`."""
        if index is None and base in self._constants:
            return self.graph.constant(self._constants[base][offset])
        number = self.graph.entry(base, offset, index)
        return number.then("ne", 0.0) if dtype == np.bool_ else number

    def ramp(self, strides: Shape) -> Node | None:
        """Give each row's place in an array of these strides, or None if that is always 0."""
        return self.graph.column(Ramp(strides)) if any(strides) else None

    def counts_rows(self, node: Node) -> bool:
        """Tell whether this is the number of the row, where the rows lie along one axis."""
        return any(node.detail == DataColumn(number, 0, (1,)) for number in self._counting)

    def summed(self, rows: Rows, strides: Sequence[int], size: int) -> Total:
        """Add each entry of an array into a flat one, at the place that `strides` give it."""
        index = self.ramp(tuple(strides[axis] for axis in rows.axes))
        places = offsets(rows.nodes.shape, strides).ravel().tolist()
        pairs = zip(rows.nodes.flat, places, strict=True)
        return self.total(rows.space, size, [Term(node, place, index) for node, place in pairs])

    def total(self, space: Shape, size: int, terms: Sequence[Term]) -> Total:
        """Add up terms over the rows. A boolean counts as 0 or 1."""
        total = Total(space, size, [])
        for value, offset, index in terms:
            number = where(value, 1.0, 0.0) if value.is_boolean else value
            total.terms.append(Term(self._masked(number), offset, index and index.then("index")))
        self.steps.append(total)
        return total

    def _masked(self, value: Node) -> Node:
        """Make a value zero in the rows that only fill up the last block, as data is there."""
        if value.is_data:
            return value
        if value.op == "mul" and any(x.is_data for x in value.operands):
            return self.graph.apply("mul", *map(self._masked, value.operands))
        return where(self.graph.column(Present(), True), value, 0.0)


def each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """Apply a function of nodes entry by entry."""
    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def shaped_as(variable: Any, flat: Any) -> Any:
    """Give a total the shape and dtype of a variable."""
    return flat.reshape(variable.aval.shape).astype(variable.aval.dtype)

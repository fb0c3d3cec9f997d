"""Find the sites on which each entry of each array in a graph may depend.

Each rule may name too many sites, never too few, whatever the values of the unknowns. An Op that
has no rule ends the analysis.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar.basic as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort, variable_depends_on
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split, TensorFromScalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.sort import ArgSortOp, SortOp

from leapjet.backend.upstream.pytensor import LINALG_PACKAGE
from leapjet.lowering import host
from leapjet.model.conditions import VIEWS
from leapjet.model.discrete.facts import READS, SHAPES, WRITES, Facts, Unproven, indices_by_axis
from leapjet.model.discrete.sets import Sets, Tags
from leapjet.model.discrete.terms import is_soft_check
from leapjet.model.patterns import operation


class Dependence:
    """This carries sets of sites through a graph, from the variables that have `tags`."""

    def __init__(
        self, facts: Facts, sets: Sets, tags: dict[Variable, Tags], inner: bool = False
    ) -> None:
        """Checks that raise have their own penalties (`terms.pieces`), unless `inner` is set."""
        self.sets = sets
        self._facts = facts
        self._tags = tags
        self._inner = inner
        self._sources = set(tags)

    @classmethod
    def on(cls, moving: Sequence[Variable], facts: Facts) -> "Dependence":
        """Start an analysis whose sites are the entries of `moving`, numbered in order."""
        tags, count = {}, 0
        for variable in moving:
            value = facts[variable].value
            tags[variable] = 1 + count + np.arange(value.size).reshape(value.shape)
            count += value.size
        return cls(facts, Sets(count), tags)

    def of(self, outputs: Sequence[Variable]) -> list[Tags]:
        """Tag each entry of the outputs with its set of sites, or raise `Unproven`."""
        for node in toposort(outputs, self._tags):
            # A branch that is not taken does not raise, so penalties cannot stand for its checks.
            if isinstance(node.op, IfElse) and variable_depends_on(node.outputs[0], self._sources):
                raise Unproven
            if isinstance(node.op, SHAPES) or not any(v in self._tags for v in node.inputs):
                continue
            if self._facts[node.outputs[0]].ragged:
                raise Unproven
            for output, tags in zip(node.outputs, self._follow(node), strict=True):
                if tags.any():
                    self._tags[output] = np.broadcast_to(tags, self._shape(output))
        return [*map(self._tags_of, outputs)]

    def _shape(self, variable: Variable) -> tuple[int, ...]:
        return np.shape(self._facts[variable].value)

    def _tags_of(self, variable: Variable) -> Tags:
        if variable in self._tags:
            return self._tags[variable]
        return np.broadcast_to(np.int64(0), self._shape(variable))

    def _follow(self, node: Apply) -> list[Tags]:
        """Find for each output tags that broadcast to its shape."""
        op = node.op
        sets = self.sets
        shape = self._shape(node.outputs[0])
        tags = [*map(self._tags_of, node.inputs)]
        x = tags[0]
        if isinstance(op, OpFromGraph):
            return self._inside(node)
        if isinstance(op, Blockwise):
            return self._blockwise(node, tags)
        if isinstance(op, Split):
            return np.split(x, np.cumsum(self._facts[node.inputs[1]].value)[:-1], op.axis)
        if isinstance(operation(node.outputs[0]), ps.Second):
            result = tags[1]
        elif isinstance(op, Elemwise | ps.ScalarOp):
            result = sets.union(*tags)
        elif isinstance(op, CheckAndRaise) and not self._inner:
            result = sets.union(*tags) if is_soft_check(op) else x
        elif isinstance(op, DimShuffle | ExtractDiag | Repeat):
            others = (self._facts[variable].value for variable in node.inputs[1:])
            (result,) = host.perform(node, x, *others)
        elif isinstance(op, (*VIEWS, TensorFromScalar)):
            result = x.reshape(shape)
        elif isinstance(op, Alloc):
            result = x
        elif isinstance(op, Join):
            result = np.concatenate(tags, op.axis)
        elif isinstance(op, MakeVector):
            result = np.stack(tags)
        elif isinstance(op, CAReduce | Argmax):
            result = sets.along(x, op.axis).reshape(shape)
        elif isinstance(op, CumOp | SortOp | ArgSortOp):
            result = sets.along(x, op.axis)
        elif isinstance(op, Dot):
            result = self._product(*tags)
        elif isinstance(op, READS):
            index, loose, chosen = self._indexing(node)
            result = sets.union(np.broadcast_to(sets.along(x, loose), x.shape)[index], *chosen)
        elif isinstance(op, WRITES):
            result = self._write(node, x, tags[1])
        else:
            raise Unproven
        return [result] * len(node.outputs)

    def _inside(self, node: Apply) -> list[Tags]:
        graph = node.op.fgraph
        pairs = list(zip(graph.inputs, node.inputs, strict=True))
        facts = Facts({inner: self._facts[outer] for inner, outer in pairs}, self._facts.data)
        tags = {inner: self._tags[outer] for inner, outer in pairs if outer in self._tags}
        return Dependence(facts, self.sets, tags, inner=True).of(graph.outputs)

    def _product(self, a: Tags, b: Tags) -> Tags:
        return self.sets.union(self.sets.along(a, -1), self.sets.along(b, -2))

    def _blockwise(self, node: Apply, tags: Sequence[Tags]) -> list[Tags]:
        core, rank = node.op.core_op, node.op.batch_ndim(node)
        if isinstance(core, Dot):
            return [self._product(*tags)]
        # Linear algebra fails by giving NaN, and so only in the block at fault.
        if not type(core).__module__.startswith(LINALG_PACKAGE):
            raise Unproven
        blocks = self.sets.union(
            *(self.sets.along(x, range(rank, x.ndim)).reshape(x.shape[:rank]) for x in tags)
        )
        return [blocks.reshape(blocks.shape + (1,) * (v.type.ndim - rank)) for v in node.outputs]

    def _indexing(self, node: Apply) -> tuple[tuple[Any, ...], list[int], list[Tags]]:
        """Find the present index, the axes on which it varies, and the tags of the varying parts.

        The last are laid out like the indexed part, by having them index an array of their own.
        """
        values = [self._facts[variable].value for variable in node.inputs]
        index = tuple(part for _, part in indices_by_axis(node, values))
        shape, loose, chosen = np.shape(values[0]), [], []
        for place, (axis, variable) in enumerate(indices_by_axis(node, node.inputs)):
            if isinstance(variable, slice) or not self._facts[variable].varies:
                continue
            loose.append(axis)
            if variable in self._tags:
                if self._inner:
                    raise Unproven
                tags = self._tags[variable]
                column = np.arange(tags.max() + 1).reshape(-1, *[1] * (len(shape) - axis - 1))
                table = np.broadcast_to(column, (*shape[:axis], len(column), *shape[axis + 1 :]))
                chosen.append(table[*index[:place], tags, *index[place + 1 :]])
        return index, loose, chosen

    def _write(self, node: Apply, x: Tags, y: Tags) -> Tags:
        index, loose, chosen = self._indexing(node)
        places = np.asarray(np.arange(x.size).reshape(x.shape)[index])
        sent = np.broadcast_to(self.sets.union(y, *chosen), places.shape)
        written = self.sets.gather(sent, places, x.size).reshape(x.shape)
        if node.op.set_instead_of_inc and not loose:
            x = x.copy()
            x[index] = 0
        return self.sets.union(x, self.sets.along(written, loose))

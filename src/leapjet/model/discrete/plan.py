"""A model's discrete unknowns are grouped here into the blocks in which they are updated."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import variable_depends_on

from leapjet.backend.precision import Precision
from leapjet.lowering.program import BoundFunction
from leapjet.model.data import ModelData
from leapjet.model.discrete import terms
from leapjet.model.discrete.colouring import Independence, independence
from leapjet.model.discrete.dependence import Dependence
from leapjet.model.discrete.facts import Fact, Facts, Unproven
from leapjet.model.discrete.support import Interval, support
from leapjet.model.discrete.ties import Ties, find_ties, has_fixed_sum
from leapjet.model.graphs import ModelGraphs
from leapjet.model.starts import Point


@dataclass(frozen=True)
class Block:
    """These discrete unknowns are updated together, while all others stay as they are."""

    parts: tuple[int, ...]
    """These are positions among the discrete unknowns, whose entries in order are the sites."""
    bounds: tuple[Interval, ...]
    """Each part lies within its own bounds."""
    ties: Ties | None
    """Without them, each site moves alone."""
    independence: Independence | None
    """It is None if the units must be updated one at a time."""
    density: BoundFunction
    """It maps all unknowns to the pieces that `independence` refers to, or else to their sum."""


def plan(
    graphs: ModelGraphs, data: ModelData, point: Point, forms: Sequence[Any], precision: Precision
) -> list[Block]:
    """Group the discrete variables into blocks. Of the point, only the shapes matter."""
    return _Planner(graphs, data, point, forms, precision).blocks()


class _Planner:
    def __init__(
        self,
        graphs: ModelGraphs,
        data: ModelData,
        point: Point,
        forms: Sequence[Any],
        precision: Precision,
    ) -> None:
        self._graphs, self._data = graphs, data
        self._forms, self._precision = forms, precision
        # One entry of the model's cache, which many unknowns would otherwise overflow.
        self._kept: dict[Hashable, Any] = graphs.cached("discrete", dict)
        self._totals = self._once("totals", lambda: terms.totals(graphs))
        self._facts = Facts({v: Fact(point[v.name], varies=True) for v in graphs.value_vars}, data)
        self._sizes = {value: point[value.name].size for value in graphs.discrete}
        self._bounds: dict[Variable, Interval] = {}
        for value in graphs.discrete:
            self._bounds[value] = support(value, self._own(value), self._facts, self._bounds)

    def _once[T](self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = build()
        return self._kept[key]

    def _own(self, value: Variable) -> Variable:
        return self._totals.get(self._graphs.model.values_to_rvs[value], pt.constant(0.0))

    def blocks(self) -> list[Block]:
        """Give a block for each unknown that can move alone, and one for all that are tied."""
        values = [value for value, size in self._sizes.items() if size]
        alone = {v: self._block([v], None) for v in values if not has_fixed_sum(v, self._own(v))}
        opaque = [value for value, block in alone.items() if block.independence is None]
        group, side = find_ties(values, list(self._totals.values()), self._facts, opaque)
        if (group < 0).all():
            return list(alone.values())
        source = np.repeat(np.arange(len(values)), [self._sizes[value] for value in values])
        tied = np.unique(source[group >= 0])
        kept = np.isin(source, tied)
        together = self._block([values[i] for i in tied], Ties(group[kept], side[kept]))
        return [*alone.values(), together]

    def _block(self, moving: list[Variable], ties: Ties | None) -> Block:
        graphs = self._graphs
        parts = tuple(map(graphs.discrete.index, moving))
        bounds = tuple(self._bounds[value] for value in moving)
        sums = [total for total in self._totals.values() if variable_depends_on(total, moving)]
        unit = ties.group if ties else np.arange(self._sizes[moving[0]])
        if unit.max() > 0:
            with contextlib.suppress(Unproven):
                pieces = self._once(
                    ("pieces", parts),
                    lambda: terms.pieces(sums, set(moving), graphs.model.check_bounds),
                )
                dependence = Dependence.on(moving, self._facts)
                found = independence(dependence.sets, dependence.of(pieces), unit)
                density = self._bind(("apart", parts), pieces)
                # Python code fails as a whole, not at one entry.
                if not density.trace.callbacks:
                    return Block(parts, bounds, ties, found, density)
        whole = pt.add(pt.constant(0.0, dtype="float64"), *sums)
        return Block(parts, bounds, ties, None, self._bind(("whole", parts), [whole]))

    def _bind(self, key: Hashable, outputs: Sequence[Variable]) -> BoundFunction:
        graphs = self._graphs
        inputs = graphs.value_vars
        graph = self._once(key, lambda: graphs.prepare(inputs, outputs))
        return self._data.bind(graphs.program(graph, self._precision), self._forms)

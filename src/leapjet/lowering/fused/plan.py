"""Choose the rows that loops run over, and evaluate a function with those loops."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal

from leapjet.lowering.fused import costs, equations, native, rules
from leapjet.lowering.fused.arrays import Shape
from leapjet.lowering.fused.loop import Loop
from leapjet.lowering.fused.nodes import Node
from leapjet.lowering.fused.packing import Layout
from leapjet.lowering.fused.translation import Step, Total, Translation

FEWEST_ROWS = 128
# So many shapes, those with the most work, are tried as that of the rows.
SHAPES_TRIED = 4
# A block has this many vectors, so that the processor always has one to work on.
VECTORS = 4


class _Round(NamedTuple):
    """Loops that do not need one another, and then XLA's work with their totals."""

    loops: dict[Shape, list[Total]]
    steps: list[Step]


class Plan:
    """A function whose work on rows is done by loops. It serves all data of the same `facts`."""

    def __init__(self, closed: Any, structure: Any, steps: Sequence[Step | Total]) -> None:
        self._closed, self._structure, self._steps = closed, structure, steps
        self._lanes = native.lanes()
        roots = defaultdict[Shape, list[Node]](list)
        for loops, _ in _rounds(steps, closed.jaxpr.outvars):
            for space, totals in loops.items():
                roots[space] += [root for total in totals for root in total.roots]
        dtypes = [variable.aval.dtype for variable in closed.jaxpr.invars]
        self.layouts = [
            Layout(space, own, dtypes, VECTORS * self._lanes) for space, own in roots.items()
        ]

    def pack(self, data: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Copy what the loops read of the data into the form in which they read it."""
        return [layout.pack(data) for layout in self.layouts]

    def __call__(self, packed: Sequence[Array], *arguments: Any) -> Any:
        """Evaluate the function inside a program."""
        results = self._evaluate(packed, arguments, self._closed.jaxpr.outvars)
        return jax.tree.unflatten(self._structure, results)

    def first_result(self, packed: Sequence[Array], *arguments: Any) -> Array:
        """Evaluate the first array of the result, with loops that compute nothing else."""
        return self._evaluate(packed, arguments, self._closed.jaxpr.outvars[:1])[0]

    def _evaluate(self, packed: Sequence[Array], arguments: Any, wanted: Sequence[Any]) -> Any:
        closed = self._closed
        given = (*closed.consts, *jax.tree.leaves(arguments))
        values = dict(zip((*closed.jaxpr.constvars, *closed.jaxpr.invars), given, strict=True))
        for loops, steps in _rounds(self._steps, wanted):
            for layout, blocks in zip(self.layouts, packed, strict=True):
                if totals := loops.get(layout.space):
                    loop = Loop(layout, totals, self._lanes)
                    sums = loop(blocks, equations.read(values, loop.tables))
                    values.update(zip(totals, sums, strict=True))
            for function, inputs, outputs in steps:
                results = function(*equations.read(values, inputs))
                values.update(zip(outputs, results, strict=True))
        return equations.read(values, wanted)


def facts(data: Sequence[np.ndarray]) -> tuple[int, ...]:
    """List the arrays that hold 0, 1, 2, ... A plan relies on nothing else in the data's values."""
    return tuple(
        number
        for number, array in enumerate(data)
        if array.dtype.kind in "iu" and np.array_equal(array.ravel(), np.arange(array.size))
    )


def planned(function: Callable[..., Any], data: Sequence[np.ndarray], *others: Any) -> Plan | None:
    """Plan loops for `function(data, *others)`, or give None if they would not pay."""
    closed, structure = equations.flattened(function, data, *others)
    counting, spaces, best, most = facts(data), list[Shape](), None, 0.0
    if closed.jaxpr.effects:
        return None
    for space in _spaces(closed.jaxpr.eqns):
        # It may replace the last choice, or serve another likelihood beside it.
        for tried in [[*spaces, space], [*spaces[:-1], space]][: 1 + bool(spaces)]:
            state = Translation(closed, len(data), counting, tried)
            rules.translate(state, closed.jaxpr.eqns)
            for variable in closed.jaxpr.outvars:
                state.bring_out(variable)
            rounds = _rounds(state.steps, closed.jaxpr.outvars)
            loops = [totals for own, _ in rounds for totals in own.values()]
            gain = costs.in_xla(state.spared.values()) - sum(map(costs.of_loop, loops))
            if loops and gain > most:
                spaces, best, most = tried, state, gain
    return Plan(closed, structure, best.steps) if best else None


def _spaces(eqns: Sequence[Any]) -> list[Shape]:
    """List what may be the rows: the longest axis of a large array, or its first or last axes."""
    work = Counter[Shape]()
    for equation in eqns:
        for variable in equation.outvars:
            shape = tuple(n for n in getattr(variable.aval, "shape", ()) if n != 1)
            parts = [shape[:end] for end in range(1, len(shape) + 1)]
            for space in dict.fromkeys([(max(shape, default=1),), *parts]):
                if math.prod(space) >= FEWEST_ROWS:
                    work[space] += math.prod(shape)
    ranked = work.most_common(SHAPES_TRIED)
    return [space for space, entries in ranked if entries >= ranked[0][1] / 16]


def _rounds(steps: Sequence[Step | Total], wanted: Sequence[Any]) -> list[_Round]:
    """Order the work that `wanted` needs. Each total comes as late as it can, to share a loop."""
    rounds = defaultdict[int, _Round](lambda: _Round({}, []))
    # For each value, the number of rounds that must follow the one that computes it.
    lead = {atom: 0 for atom in wanted if not isinstance(atom, Literal)}
    for step in reversed(steps):
        outputs = [step] if isinstance(step, Total) else step.outputs
        own = max((lead[output] for output in outputs if output in lead), default=None)
        if own is None:
            continue
        if isinstance(step, Total):
            rounds[own].loops.setdefault(step.space, []).insert(0, step)
            inputs, own = list(step.tables), own + 1
        else:
            rounds[own].steps.insert(0, step)
            inputs = [atom for atom in step.inputs if not isinstance(atom, Literal)]
        for atom in inputs:
            lead[atom] = max(own, lead.get(atom, 0))
    return [rounds[number] for number in sorted(rounds, reverse=True)]

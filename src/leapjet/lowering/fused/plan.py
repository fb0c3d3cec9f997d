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
from leapjet.lowering.fused.nodes import Node, needed
from leapjet.lowering.fused.packing import Layout
from leapjet.lowering.fused.translation import Facts, Step, Total, Translation
from leapjet.options.fused_loop import FUSED_LOOP


class _Round(NamedTuple):
    """Loops that do not need one another, and then XLA's work with their totals."""

    loops: dict[Shape, list[Total]]
    steps: list[Step]


class Plan:
    """A function whose work on rows is done by loops. It serves all data of the same `Facts`."""

    def __init__(self, closed: Any, structure: Any, steps: Sequence[Step | Total]) -> None:
        self._closed, self._structure, self._steps = closed, structure, steps
        self._lanes = native.lanes()
        roots = defaultdict[Shape, list[Node]](list)
        for loops, _ in _rounds(steps, closed.jaxpr.outvars):
            for space, totals in loops.items():
                roots[space] += [root for total in totals for root in total.roots]
        dtypes = [variable.aval.dtype for variable in closed.jaxpr.invars]
        self.layouts = [
            Layout(space, own, dtypes, FUSED_LOOP.vectors * self._lanes)
            for space, own in roots.items()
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


def planned(function: Callable[..., Any], data: Sequence[np.ndarray], *others: Any) -> Plan | None:
    """Plan loops for `function(data, *others)`, or give None if they would not pay."""
    closed, structure = equations.flattened(function, data, *others)
    if closed.jaxpr.effects:
        return None
    facts, spaces, best, most = Facts.of(data), list[Shape](), None, 0.0
    for space in _spaces(closed.jaxpr.eqns):
        # Another likelihood has other lengths. Rows that share one are another view of the same.
        tried = [*(other for other in spaces if set(other).isdisjoint(space)), space]
        state, loops = _translated(closed, facts, tried)
        gain = costs.in_xla(state.spared.values()) - sum(map(costs.of_loop, loops))
        if loops and gain > most:
            spaces, best, most = tried, state, gain
    return Plan(closed, structure, best.steps) if best else None


def _translated(
    closed: Any, facts: Facts, spaces: Sequence[Shape]
) -> tuple[Translation, list[list[Total]]]:
    """Translate a function, and list the totals of each loop.

    Two loops may round a value differently. If each would compute one that is compared with its own
    maximum, XLA keeps the barriers, so that the first loop writes the value out for the second.
    """
    for for_xla in ((), [rules.BARRIER]):
        state = Translation(closed, facts, spaces)
        rules.translate(state, closed.jaxpr, for_xla)
        rounds = _rounds(state.steps, closed.jaxpr.outvars)
        loops = [totals for own, _ in rounds for totals in own.values()]
        computed = (needed(root for total in totals for root in total.roots) for totals in loops)
        counts = Counter(x for nodes in computed for x in nodes if x in state.pinned)
        if max(counts.values(), default=0) <= 1:
            break
    return state, loops


def _spaces(eqns: Sequence[Any]) -> list[Shape]:
    """List what may be the rows, with the most work first: an array's longest or leading axes."""
    work = defaultdict[Shape, float](float)
    for equation in eqns:
        if equation.primitive.name in rules.RULES and not rules.only_moves(equation):
            atoms = (*equation.invars[-1:], *equation.outvars)
            if equation.primitive.name == "dot_general":
                atoms = equation.invars
            largest = max((atom.aval.shape for atom in atoms), key=math.prod)
            shape = tuple(length for length in largest if length != 1)
            leading = [shape[:end] for end in range(1, len(shape) + 1)]
            for space in dict.fromkeys([(max(shape, default=1),), *leading]):
                if (
                    FUSED_LOOP.fewest_rows
                    <= math.prod(space)
                    >= math.prod(shape) / FUSED_LOOP.most_columns
                ):
                    work[space] += costs.in_xla([(equation.primitive.name, math.prod(shape))])
    ranked = sorted(work, key=lambda space: -work[space])[: FUSED_LOOP.shapes_tried]
    return [space for space in ranked if work[space] > costs.least_of_loop()]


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

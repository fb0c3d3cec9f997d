"""NaN and infinity in the data. Either is a fault only where the density makes use of it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.math import Dot

from leapjet.errors import DataError, LeapjetError
from leapjet.model.graphs import Graphs, shared_value
from leapjet.model.starts import draw_start, run_on_host, start_graph

type Overrides = Mapping[Variable, Any]

WAY_OUT = "Drop or fill those entries, or give them a distribution so that PyMC imputes them."


def first_bad(values: np.ndarray) -> str:
    bad = ~np.isfinite(values)
    first = tuple(np.argwhere(bad)[0].tolist())
    if not first:
        return str(values)
    more = f" and {bad.sum() - 1} more" if bad.sum() > 1 else ""
    return f"{values[first]} at entry {list(first)}{more}"


def arrays_with_gaps(
    outputs: Iterable[Variable], overrides: Overrides
) -> Iterator[tuple[Variable, np.ndarray]]:
    for variable in ancestors(outputs):
        if isinstance(variable, SharedVariable):
            value = shared_value(variable, overrides)
        elif isinstance(variable, Constant) and (variable.name or np.size(variable.data) > 1):
            value = variable.data
        else:
            continue
        if (
            isinstance(value, np.ndarray)
            and value.dtype.kind == "f"
            and not np.isfinite(value).all()
        ):
            yield variable, value


def described(variable: Variable, value: np.ndarray) -> str:
    name = f"'{variable.name}'" if variable.name else f"An array of shape {value.shape}"
    return f"{name} holds {first_bad(value)}."


def refuse_nan(graphs: Graphs, overrides: Overrides) -> None:
    """Run once for each data set, since a comparison turns NaN into a finite, wrong density.

    NaN passes if the model tests for it, or if no number in its place changes the density.
    """
    terms = list(graphs.terms().values())
    for variable, value in arrays_with_gaps(terms, overrides):
        missing = np.isnan(value)
        if not missing.any() or _is_tested_for_nan(variable, terms):
            continue
        stand_in = variable.type()
        totals = [term.sum() for term in graph_replace(terms, {variable: stand_in})]
        graph = graphs.rewrite([*graphs.unknowns, stand_in], graphs.fixed(totals), thorough=False)
        # Jittered, because a coefficient that starts at 0 would hide its predictor.
        starts = start_graph(graphs, jitter=True)
        point = draw_start(graphs, starts, np.random.default_rng(0), overrides).values()
        as_given, *filled = (
            _on_host(graph, [*point, np.where(missing, filling, value)], overrides)
            for filling in (np.nan, -1e9, 0, 1, 1e9)
        )
        if not all(np.array_equal(as_given, other, equal_nan=True) for other in filled):
            raise DataError(f"{described(variable, np.where(missing, np.nan, 0))} {WAY_OUT}")


def _on_host(graph: FunctionGraph, values: list[Any], overrides: Overrides) -> list[Any]:
    try:
        return run_on_host(graph, values, overrides, np.random.default_rng(0))
    except LeapjetError:
        return []


def _scalar_op(node: Apply) -> Any:
    return getattr(node.op, "scalar_op", None) or getattr(node.op, "core_op", node.op)


def _is_tested_for_nan(variable: Variable, outputs: list[Variable]) -> bool:
    def tests(node: Apply) -> bool:
        op = _scalar_op(node)
        with_itself = isinstance(op, ps.EQ | ps.NEQ) and node.inputs[0] is node.inputs[1]
        inner = toposort(node.op.fgraph.outputs) if hasattr(node.op, "fgraph") else ()
        return with_itself or isinstance(op, ps.IsNan) or any(map(tests, inner))

    return any(tests(node) and variable in ancestors(node.inputs) for node in toposort(outputs))


def infinite_predictors(graphs: Graphs, overrides: Overrides) -> list[str]:
    """A sentence on each array whose infinity multiplies a parameter, or is added to one.

    Other infinities have their uses: as a bound, or as the log of a zero exposure.
    """
    model = graphs.model
    owners, found = [*model.basic_RVs, *model.potentials], []
    for variable, value in arrays_with_gaps(owners, overrides):
        kinds = (ps.Mul, Dot, ps.Add) if np.isposinf(value).any() else (ps.Mul, Dot)
        random, derived = set(model.free_RVs), {variable}
        for node in toposort(owners) if np.isinf(value).any() else ():
            is_random, is_derived = (
                not group.isdisjoint(node.inputs) for group in (random, derived)
            )
            if is_random and is_derived and isinstance(_scalar_op(node), kinds):
                found.append(described(variable, value))
                break
            if is_random:
                random.update(node.outputs)
            elif is_derived and not isinstance(_scalar_op(node), _BOUNDING):
                derived.update(node.outputs)
    return found


_BOUNDING = (ps.Switch, ps.Clip, ps.Minimum, ps.Maximum, ps.LogicalComparison, ps.IsInf)


def refuse_infinity(graphs: Graphs, overrides: Overrides) -> None:
    """For a density or a gradient that has turned out not to be finite."""
    if found := infinite_predictors(graphs, overrides):
        raise DataError(f"{' '.join(found)} {WAY_OUT}")

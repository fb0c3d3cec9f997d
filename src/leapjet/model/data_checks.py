"""Faults in the data that would give a finite, wrong density. Every way in checks for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort

from leapjet.errors import DataError, DataStartError, LeapjetError, quoted
from leapjet.lowering.host import source_names
from leapjet.lowering.masks import with_fixed_shapes
from leapjet.model import missing_data
from leapjet.model.data import ModelData, shared_inputs
from leapjet.model.discrete.facts import READS
from leapjet.model.graphs import ModelGraphs, rewrite_with_checks
from leapjet.model.patterns import is_elementwise, is_real
from leapjet.model.starts import start_graph

# Counts that were computed in floating point may be this far from whole, relative to their size.
ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class DataChecks:
    """The checks of one model. They hold no reference to it, so an Op can carry them."""

    terms: list[Variable]
    value_vars: list[Variable]
    check_bounds: bool
    start: FunctionGraph
    counts: dict[Variable, str]
    """The floats that PyMC casts to integers, each with the name of the variable that takes it."""

    @classmethod
    def of(cls, graphs: ModelGraphs) -> Self:
        """Return the checks of a model."""
        # Jittered, because a coefficient that starts at 0 would hide its predictor.
        start = start_graph(graphs, jitter=True)
        terms = list(graphs.terms().values())
        return graphs.cached(
            ("data checks", start),
            lambda: cls(
                terms, graphs.value_vars, graphs.model.check_bounds, start, count_sources(graphs)
            ),
        )

    def refuse_faults(self, data: ModelData) -> None:
        """Raise a `DataError` for fractions in counts, and for NaN that changes the density."""
        refuse_fractions(self.counts, data)
        for variable, value in missing_data.arrays_with_gaps(self.terms, data):
            if np.isnan(value).any() and self._is_nan_used(variable, value, data):
                gaps = np.where(np.isnan(value), np.nan, 0)
                raise DataStartError(
                    f"{missing_data.described(variable, gaps)} {missing_data.WAY_OUT}"
                )

    @cached_property
    def compared(self) -> list[Variable]:
        """The data whose NaN would reach a comparison or an integer, and so vanish.

        Traced data cannot be tried out on the host, so it is held to this simpler rule.
        """
        return [
            variable
            for variable in shared_inputs(self.terms)
            if is_real(variable)
            and _is_compared(variable, self.terms)
            and not missing_data.is_tested_for_nan(variable, self.terms)
        ]

    def _is_nan_used(self, variable: Variable, value: np.ndarray, data: ModelData) -> bool:
        """NaN passes if the model tests for it, or if no number in its place changes a term."""
        if missing_data.is_tested_for_nan(variable, self.terms):
            return False
        stand_in = variable.type()
        totals = [term.sum() for term in graph_replace(self.terms, {variable: stand_in})]
        totals = with_fixed_shapes(totals, self.value_vars)
        inputs = [*self.value_vars, stand_in]
        graph = rewrite_with_checks(inputs, totals, self.check_bounds, thorough=False)
        point = data.evaluate(self.start)

        def with_filling(filling: float) -> list[np.ndarray]:
            try:
                return data.evaluate(graph, [*point, np.where(np.isnan(value), filling, value)])
            except LeapjetError:
                return []

        as_given = with_filling(np.nan)
        return not all(
            np.array_equal(as_given, with_filling(filling), equal_nan=True)
            for filling in (-1e9, 0, 1, 1e9)
        )


def count_sources(graphs: ModelGraphs) -> dict[Variable, str]:
    """Find the floats that PyMC casts to the observed values of a discrete variable."""
    found = {}
    for rv in graphs.model.observed_RVs:
        observed = graphs.model.rvs_to_values[rv]
        is_cast = observed.owner and isinstance(missing_data.scalar_op(observed.owner), ps.Cast)
        if is_cast and not is_real(observed) and is_real(observed.owner.inputs[0]):
            found[observed.owner.inputs[0]] = rv.name
    return found


def refuse_fractions(counts: dict[Variable, str], data: ModelData) -> None:
    """Raise a `DataError` if any of `count_sources` is not whole."""
    for variable, owner in counts.items():
        (value,) = data.evaluate(rewrite_with_checks([], [variable], True, thorough=False))
        # The cast rounds towards zero, so 2.9999999999 is no more harmless than 2.5.
        with np.errstate(invalid="ignore"):
            lost = np.abs(value - np.trunc(value)) > ROUNDING * np.maximum(np.abs(value), 1)
        if lost.any():
            names = source_names([variable])
            raise DataError(
                f"'{owner}' takes whole numbers, but {quoted(names) if names else 'its data'} "
                f"gives it {value[lost].flat[0].item()!r}, which would be rounded down.\nRound the "
                "data, with np.round or pt.floor, or choose a continuous distribution."
            )


def _is_compared(variable: Variable, terms: Sequence[Variable]) -> bool:
    """Indexing, and the branches of a switch, may drop the NaN, so they end the search."""
    tainted = {variable}
    for node in toposort(terms):
        output = node.outputs[0]
        is_switch = is_elementwise(output, ps.Switch)
        if tainted.isdisjoint(node.inputs[:1] if is_switch else node.inputs):
            continue
        is_cast = is_elementwise(output, ps.Cast) and not is_real(output)
        if is_switch or is_cast or is_elementwise(output, ps.LogicalComparison):
            return True
        if not isinstance(node.op, READS) and is_real(output):
            tainted.update(node.outputs)
    return False

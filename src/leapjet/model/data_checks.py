"""Faults in the data that would give a finite, wrong density. Every way in checks for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.multivariate import DirichletMultinomialRV
from pymc.distributions.truncated import TruncatedRV
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.basic import BetaBinomialRV, BinomialRV, HyperGeometricRV, MultinomialRV

from leapjet.errors import DataError, DataStartError, LeapjetError, quoted
from leapjet.lowering.host import source_names
from leapjet.model import missing_data, pipeline
from leapjet.model.data import ModelData, shared_inputs
from leapjet.model.discrete.facts import READS
from leapjet.model.graphs import ModelGraphs
from leapjet.model.patterns import is_data, is_elementwise, is_real, operation
from leapjet.model.starts import start_graph

# Counts that were computed in floating point may be this far from whole, relative to their size.
ROUNDING = 1e-9

_LEADING_COUNTS = {
    **dict.fromkeys([BinomialRV, BetaBinomialRV, MultinomialRV, DirichletMultinomialRV], 1),
    HyperGeometricRV: 3,
}
"""The first so many parameters of each of these are counts."""
_QUICK = pipeline.Purpose(thorough=False)


@dataclass(frozen=True, eq=False)
class DataChecks:
    """The checks of one model. They hold no reference to it, so an Op can carry them."""

    terms: list[Variable]
    value_vars: list[Variable]
    purpose: pipeline.Purpose
    start: FunctionGraph
    counts: dict[Variable, str]
    """The floats that serve as counts, each with the name of the variable that takes it."""

    @classmethod
    def of(cls, graphs: ModelGraphs) -> "DataChecks":
        """Return the checks of a model."""
        # Jittered, because a coefficient that starts at 0 would hide its predictor.
        start = start_graph(graphs, jitter=True)
        terms = list(graphs.general.terms().values())
        model, purpose = graphs.model, graphs.purpose(thorough=False)

        def build() -> DataChecks:
            counts = count_sources(model, [*model.basic_RVs, *model.potentials], observed=True)
            return cls(terms, graphs.value_vars, purpose, start, counts)

        return graphs.cached(("data checks", start), build)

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

    @cached_property
    def count_graph(self) -> FunctionGraph:
        """The graph from data to each of `counts`, for data that only the device sees."""
        return pipeline.prepare([], list(self.counts), _QUICK)

    def _is_nan_used(self, variable: Variable, value: np.ndarray, data: ModelData) -> bool:
        """NaN passes if the model tests for it, or if no number in its place changes a term."""
        if missing_data.is_tested_for_nan(variable, self.terms):
            return False
        stand_in = variable.type()
        totals = [term.sum() for term in graph_replace(self.terms, {variable: stand_in})]
        graph = pipeline.prepare([*self.value_vars, stand_in], totals, self.purpose)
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


def count_sources(model: BaseModel, rvs: Sequence[Variable], observed: bool) -> dict[Variable, str]:
    """Find the data in floats that these variables' distributions take as counts.

    Those are parameters, such as a Binomial's `n`, and if asked the `observed` values.
    """
    found = {}
    for rv in rvs:
        is_seen = observed and rv in model.observed_RVs and not is_real(rv)
        counts = [model.rvs_to_values[rv]] if is_seen else []
        for node in toposort([rv], [other for other in model.basic_RVs if other is not rv]):
            op = node.op.base_rv_op if isinstance(node.op, TruncatedRV) else node.op
            # The parameters follow the RNG and the size.
            counts += node.inputs[2 : 2 + _LEADING_COUNTS.get(type(op), 0)]
        for count in counts:
            while isinstance(operation(count), DimShuffle | ps.Cast):
                count = count.owner.inputs[0]
            if is_real(count) and is_data(count):
                found[count] = rv.name
    return found


def has_fractions(xp: ModuleType, value: Any) -> Any:
    """Tell which entries a cast to integers would change, in NumPy or in JAX."""
    # The cast rounds towards zero, so 2.9999999999 is no more harmless than 2.5.
    return xp.abs(value - xp.trunc(value)) > ROUNDING * xp.maximum(xp.abs(value), 1)


def refuse_fractions(counts: dict[Variable, str], data: ModelData) -> None:
    """Raise a `DataError` if any of `count_sources` is not whole."""
    for variable, owner in counts.items():
        (value,) = data.evaluate(pipeline.prepare([], [variable], _QUICK))
        with np.errstate(invalid="ignore"):
            lost = has_fractions(np, value)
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

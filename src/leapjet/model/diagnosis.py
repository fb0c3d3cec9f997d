"""Why a density or its gradient is not finite at any start, in the user's own names."""

import contextlib
import itertools

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors

from leapjet.errors import DataError, DataStartError, LeapjetError, ModelError, StartError, quoted
from leapjet.model import missing_data, pipeline
from leapjet.model.conditions import necessary
from leapjet.model.data import ModelData
from leapjet.model.density import gradients
from leapjet.model.discrete.facts import Fact, Facts, Unproven
from leapjet.model.graphs import ModelGraphs
from leapjet.model.patterns import operation
from leapjet.model.starts import Point, Starts

# Of the starts that were tried, every one in so many is examined.
EXAMINED_ONE_IN = 24


def diagnose(starts: Starts, otherwise: LeapjetError | None = None) -> LeapjetError:
    """Return the error for a chain without a start, or `otherwise` if no term is at fault."""
    graphs, data = starts.graphs, starts.data
    generator = np.random.default_rng(0)
    centre = starts.centre(generator)
    for rv in graphs.model.free_RVs:
        if not np.isfinite(centre[graphs.model.rvs_to_values[rv].name]).all():
            return StartError(
                f"The start of '{rv.name}' is not finite, or lies outside its support. Give it "
                "initvals strictly inside the support, and check the parameters of its prior."
            )
    others = list(itertools.islice(starts.candidates(generator), 0, None, EXAMINED_ONE_IN))
    findings, persistent = [], []
    for term in (_TermOnHost(graphs, data, owner) for owner in graphs.terms()):
        if finding := term.examine(centre):
            findings.append(finding)
            if all(map(term.examine, others)):
                persistent.append(finding)
    # A term that fails everywhere is the cause, and one that fails only at the centre is not.
    findings = persistent or findings
    if not findings:
        return otherwise or StartError(
            "The density overflows at every start tried. Rescale the data, or give initvals."
        )
    kind = DataStartError if any(isinstance(found, DataError) for found in findings) else StartError
    return kind("There is no point to start from.\n" + "\n".join(map(str, findings)))


class _TermOnHost:
    """One variable's or potential's part of the log density, evaluated on the host."""

    def __init__(self, graphs: ModelGraphs, data: ModelData, owner: Variable) -> None:
        self._graphs, self._data, self._owner = graphs, data, owner
        self._term = graphs.terms()[owner]
        self._plain = pipeline.plain_density(graphs.value_vars, self._term)
        self._entries = graphs.prepare(graphs.value_vars, [self._plain], kinds=())
        self._gradients: FunctionGraph | None = None

    def examine(self, point: Point) -> LeapjetError | None:
        """Explain why the term or its gradient is not finite at the point, if that is so."""
        name = self._owner.name
        (values,) = self._data.evaluate(self._entries, point.values())
        if not np.isfinite(values).all():
            fact = f"The log density of '{name}' is {missing_data.first_bad(values)}."
            advice = self._failed_check(point) or self._support_advice(point, values)
        elif steep := self._steep_variables(point):
            fact = f"The gradient of the density of '{name}' in {quoted(steep)} is not finite."
            advice = "Look for a sqrt, log, power or division at zero, or give other initvals."
        else:
            return None
        found = dict(missing_data.arrays_with_gaps([self._term], self._data))
        sentences = [missing_data.described(variable, value) for variable, value in found.items()]
        infinite = missing_data.infinite_predictors(self._graphs.model, self._data)
        if any(np.isnan(value).any() for value in found.values()) or {*sentences} & {*infinite}:
            return DataError(" ".join([fact, *sentences, missing_data.WAY_OUT]))
        # An infinity elsewhere may be a bound, and no fault.
        return ModelError(" ".join([fact, advice, *sentences]))

    def _steep_variables(self, point: Point) -> list[str]:
        graphs = self._graphs
        if self._gradients is None:
            outputs = gradients(graphs, self._plain.sum())
            self._gradients = graphs.prepare(graphs.value_vars, outputs, kinds=())
        found = self._data.evaluate(self._gradients, point.values())
        return [
            graphs.model.values_to_rvs[value].name
            for value, gradient in zip(graphs.continuous, found, strict=True)
            if not np.isfinite(gradient).all()
        ]

    def _failed_check(self, point: Point) -> str | None:
        """Evaluate the term again, with the checks of its parameters left to raise."""
        inputs = self._graphs.value_vars
        graph = self._graphs.prepare(inputs, [self._term], checks="raise", thorough=False)
        try:
            self._data.evaluate(graph, point.values())
        except LeapjetError as error:
            requirement = str(error).partition("\n")[0]
            data = self._data_behind(self._term)
            return (
                f"Its parameters must satisfy: {requirement}. Constrain them with a prior or a "
                f"link function, {f'check {quoted(data)}, ' if data else ''}or give initvals."
            )
        return None

    def _support_advice(self, point: Point, values: np.ndarray) -> str:
        model = self._graphs.model
        if self._owner not in model.observed_RVs:
            return "Give initvals at which it is finite."
        data = self._data_behind(model.rvs_to_values[self._owner])
        observed = f"The observed value there{f' in {quoted(data)}' if data else ''}"
        if self._is_data_at_fault(point, ~np.isfinite(values)):
            return (
                f"{observed} is outside the distribution's support, or on its edge. Correct it, "
                "or choose a distribution that allows it."
            )
        return (
            f"{observed} has no density under the parameters that were tried. Give initvals under "
            "which it is plausible, or choose priors on its scale."
        )

    def _is_data_at_fault(self, point: Point, failed: np.ndarray) -> bool:
        """Tell whether the data alone breaks a condition of the support, or only just meets it."""
        inputs = {v: Fact(point[v.name], varies=True) for v in self._graphs.value_vars}
        facts = Facts(inputs, self._data)
        for test, truth in necessary(self._term):
            with contextlib.suppress(Unproven, ValueError):
                if facts[test].varies:
                    continue
                broken = facts[test].value != truth
                if isinstance(operation(test), ps.LT | ps.LE | ps.GT | ps.GE):
                    broken = broken | np.equal(*(facts[side].value for side in test.owner.inputs))
                if (broken & failed).any():
                    return True
        return False

    def _data_behind(self, variable: Variable) -> list[str]:
        used = set(ancestors([variable]))
        return [data.name for data in self._graphs.model.data_vars if data in used]

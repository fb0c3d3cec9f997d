"""Why a density or its gradient is not finite at a point, in the user's own names."""

import numpy as np
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from leapjet.errors import DataError, LeapjetError, ModelError, quoted
from leapjet.lowering.rewriting import rewritten
from leapjet.model import missing_data
from leapjet.model.graphs import Graphs
from leapjet.model.starts import Point, evaluate


def diagnose(graphs: Graphs, point: Point) -> LeapjetError:
    """The error to raise for a start that cannot be used."""
    model = graphs.model
    for rv in model.free_RVs:
        if not np.isfinite(point[model.rvs_to_values[rv].name]).all():
            return ModelError(
                f"The start of '{rv.name}' is not finite, or lies outside its support. Give it "
                "initvals strictly inside the support, and check the parameters of its prior."
            )
    findings = [found for owner in graphs.terms() if (found := _examine(graphs, owner, point))]
    if not findings:
        return ModelError(
            "The density overflows at every start tried. Rescale the data, or give initvals."
        )
    kind = DataError if any(isinstance(found, DataError) for found in findings) else ModelError
    return kind("There is no point to start from.\n" + "\n".join(map(str, findings)))


def _examine(graphs: Graphs, owner: Variable, point: Point) -> LeapjetError | None:
    term = graphs.terms()[owner]
    (values,) = evaluate(graphs.rewrite(graphs.unknowns, [term]), point)
    if np.isfinite(values).all():
        slopes = graphs.gradients(rewrite_pregrad(term.sum()))
        gradients = evaluate(graphs.rewrite(graphs.unknowns, slopes), point)
        steep = [
            graphs.model.values_to_rvs[unknown].name
            for unknown, gradient in zip(graphs.continuous, gradients, strict=True)
            if not np.isfinite(gradient).all()
        ]
        if not steep:
            return None
        fact = f"The gradient of the density of '{owner.name}' in {quoted(steep)} is not finite."
        advice = "Look for a sqrt, log, power or division at zero, or give other initvals."
    else:
        fact = f"The log density of '{owner.name}' is {missing_data.first_bad(values)}."
        advice = _failed_check(graphs, term, point) or _support_advice(graphs, owner, values)
    found = dict(missing_data.arrays_with_gaps([term], {}))
    sentences = [missing_data.described(variable, value) for variable, value in found.items()]
    if any(np.isnan(value).any() for value in found.values()) or not set(sentences).isdisjoint(
        missing_data.infinite_predictors(graphs, {})
    ):
        return DataError(" ".join([fact, *sentences, missing_data.WAY_OUT]))
    # An infinity elsewhere may be a bound, and no fault.
    return ModelError(" ".join([fact, advice, *sentences]))


def _failed_check(graphs: Graphs, term: Variable, point: Point) -> str | None:
    """Evaluate the term again with its parameter checks left to raise."""
    try:
        evaluate(rewritten(graphs.unknowns, [term], thorough=False), point)
    except LeapjetError as error:
        requirement = str(error).partition("\n")[0]
        data = _data_behind(graphs, term)
        return (
            f"Its parameters must satisfy: {requirement}. Constrain them with a prior or a link "
            f"function, {f'check {quoted(data)}, ' if data else ''}or give initvals."
        )
    return None


def _data_behind(graphs: Graphs, term: Variable) -> list[str]:
    used = set(ancestors([term]))
    return [variable.name for variable in graphs.model.data_vars if variable in used]


def _support_advice(graphs: Graphs, owner: Variable, values: np.ndarray) -> str:
    if owner not in graphs.model.observed_RVs:
        return "Give initvals at which it is finite."
    data = _data_behind(graphs, graphs.model.rvs_to_values[owner])
    source = f" in {quoted(data)}" if data else ""
    return (
        f"The observed value there{source} may be outside the distribution's support. Correct it, "
        "choose a distribution that allows it, or give initvals under which it is possible."
    )

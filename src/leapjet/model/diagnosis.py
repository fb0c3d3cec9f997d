"""Why a density or its gradient is not finite at a point, in the user's own names."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from leapjet.errors import DataError, LeapjetError, ModelError, quoted
from leapjet.lowering.rewriting import rewritten
from leapjet.model.graphs import Graphs, shared_value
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
        fact = f"The log density of '{owner.name}' is {_first_bad(values)}."
        advice = _failed_check(graphs, term, point) or _support_advice(graphs, owner, values)
    if gaps := list(_gaps([term], {})):
        return DataError(f"{fact} {' '.join(gaps)} {WAY_OUT_OF_GAPS}")
    return ModelError(f"{fact} {advice}")


WAY_OUT_OF_GAPS = (
    "Drop or fill those entries, or give them a distribution so that PyMC imputes them."
)


def _first_bad(values: np.ndarray) -> str:
    bad = ~np.isfinite(values)
    first = tuple(np.argwhere(bad)[0].tolist())
    if not first:
        return str(values)
    return f"{values[first]} at entry {list(first)}" + (
        f" and {bad.sum() - 1} more" if bad.sum() > 1 else ""
    )


def _gaps(
    outputs: Iterable[Variable], overrides: Mapping[Variable, Any], only_nan: bool = False
) -> Iterator[str]:
    """A sentence on each array of data behind the outputs that holds NaN or infinity."""
    for variable in ancestors(outputs):
        if isinstance(variable, SharedVariable):
            value = shared_value(variable, overrides)
        elif isinstance(variable, Constant) and (variable.name or np.size(variable.data) > 1):
            value = variable.data
        else:
            continue
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            value = np.where(np.isinf(value), 0, value) if only_nan else value
            if not np.isfinite(value).all():
                name = f"'{variable.name}'" if variable.name else f"An array of shape {value.shape}"
                yield f"{name} holds {_first_bad(value)}."


def refuse_gaps(graphs: Graphs, overrides: Mapping[Variable, Any], only_nan: bool) -> None:
    """For a density that is not finite. An infinity alone may be a bound, and no fault."""
    if gaps := list(_gaps(graphs.terms().values(), overrides, only_nan)):
        raise DataError(f"{' '.join(gaps)} {WAY_OUT_OF_GAPS}")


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

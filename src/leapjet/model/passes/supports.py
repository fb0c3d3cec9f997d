"""Where PyMC's formula gives NaN outside a support, the log density becomes -inf here."""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from leapjet.model.passes.sweeps import Outputs, replaced
from leapjet.model.patterns import is_elementwise


def with_closed_supports(outputs: Outputs) -> Outputs:
    """Leave no density at an end of a transformed variable's range, as a LogitNormal's at 0."""
    return replaced(outputs, _end_of_range)


def _end_of_range(node: Apply) -> Variable | None:
    if (jacobian := _jacobian(node)) is None:
        return None
    beyond, impossible, density = node.inputs
    return pt.switch(beyond | (pt.isinf(jacobian) & pt.isnan(density)), impossible, density)


def _jacobian(node: Apply) -> Variable | None:
    """Find it in `switch(isnan(jacobian), -inf, density + jacobian)`, a change of variables."""
    if node.op != pt.switch:
        return None
    beyond, _, density = node.inputs
    if not (is_elementwise(beyond, ps.IsNan) and is_elementwise(density, ps.Add)):
        return None
    (jacobian,) = beyond.owner.inputs
    return jacobian if jacobian in density.owner.inputs else None

"""The right-hand side of a differential equation, as a graph that passes can change."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import pytensor.tensor as pt
from pymc.ode import DifferentialEquation
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace


@dataclass(frozen=True, eq=False)
class Rates:
    """This holds the graph of an equation's `func`, and can take that function's place."""

    written: Callable[..., Any]
    """This is the function that the user wrote."""
    inputs: list[Variable]
    """These are the states, the time and the parameters."""
    output: Variable

    @classmethod
    def of(cls, op: DifferentialEquation) -> Self | None:
        """Build the graph, unless `func` no longer runs. PyMC has a compiled copy of its own."""
        if isinstance(op.func, cls):
            return op.func
        inputs = [pt.dvector("y"), pt.dscalar("t"), pt.dvector("theta")]
        try:
            rates = op.func(pt.specify_shape(inputs[0], op.n_states), *inputs[1:])
            is_whole = isinstance(rates, pt.TensorVariable)
            return cls(op.func, inputs, pt.atleast_1d(rates) if is_whole else pt.stack(rates))
        except Exception:
            return None

    def giving(self, output: Variable) -> Self:
        """Give the same equation with another graph of the same inputs."""
        return replace(self, output=output)

    def __call__(self, *arguments: Variable) -> Variable:
        """Apply the graph to other states, another time and other parameters."""
        return clone_replace(self.output, dict(zip(self.inputs, arguments, strict=True)))

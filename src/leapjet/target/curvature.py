"""The Hessian of a target's log density. Like its gradient, it is PyTensor's."""

from collections.abc import Sequence

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.fg import FunctionGraph

from leapjet.backend.devices import with_float64
from leapjet.errors import UnsupportedError
from leapjet.lowering import function as calling
from leapjet.model.density import gradients, plain_logp
from leapjet.model.graphs import ModelGraphs
from leapjet.model.pipeline import as_tensor
from leapjet.target.target import Target


class Curvature:
    """An instance multiplies directions by the Hessian of the joint log density, in float64.

    `jacobian` must be what the target was built with.
    """

    def __init__(self, target: Target, jacobian: bool) -> None:
        graphs, self._coordinates = target.graphs, target.coordinates
        self._device, precision = with_float64(target.device, target.precision)
        graph = graphs.cached(("curvature", jacobian), lambda: _graph(graphs, jacobian))
        self._forms = [
            jax.ShapeDtypeStruct(form.shape, precision.dtype(value.type.dtype))
            for form, value in zip(self._coordinates.forms, graphs.value_vars, strict=True)
        ]
        self._forms += self._forms[: len(graphs.continuous)]
        self._bound = target.data.bind(graphs.program(graph, precision), self._forms)

    def __call__(
        self, position: np.ndarray, discrete: Sequence[np.ndarray], direction: np.ndarray
    ) -> np.ndarray:
        to_model = self._coordinates.to_model
        values = [*to_model(position, discrete), *to_model(direction, ())]
        operands = [np.asarray(v, form.dtype) for v, form in zip(values, self._forms, strict=True)]
        parts, _ = calling.call(self._bound, operands, self._device)
        return np.concatenate([np.asarray(part).ravel() for part in parts])


def _graph(graphs: ModelGraphs, jacobian: bool) -> FunctionGraph:
    slopes = [*map(as_tensor, gradients(graphs, plain_logp(graphs, "joint", jacobian)))]
    directions = [as_tensor(value).type() for value in graphs.continuous]
    along = pt.add(*((s * d).sum() for s, d in zip(slopes, directions, strict=True)), 0.0)
    try:
        products = pytensor.grad(along, graphs.continuous, disconnected_inputs="ignore")
    except (NullTypeGradError, NotImplementedError) as error:
        raise UnsupportedError(
            f"The density has no second derivative: {str(error).strip()}\n"
            "Leave out compute_hessian, and use a method that needs none, such as 'L-BFGS-B'."
        ) from error
    return graphs.prepare([*graphs.value_vars, *directions], products, kinds=())

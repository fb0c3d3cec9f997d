"""The functions of a `CompiledModel` that need no sampler."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.random.type import RandomType

from leapjet.backend.precision import Precision
from leapjet.errors import ArgumentError, DataError, UnsupportedError, brief, quoted
from leapjet.lowering import function as calling
from leapjet.lowering.inputs import as_key, checked, is_tracer
from leapjet.lowering.program import Bound
from leapjet.model.data import read_overrides
from leapjet.model.graphs import Graphs, shared_value
from leapjet.model.missing_data import refuse_infinity, refuse_nan
from leapjet.model.starts import draw_start, start_graph
from leapjet.target.flat import rejecting

type Arrays = Mapping[str, Any]


class ModelFunctions:
    def __init__(self, model: BaseModel, device: jax.Device, precision: Precision) -> None:
        self._graphs = Graphs(model)
        self._device = device
        self._precision = precision

    @brief
    def logp(self, point: Arrays, data: Arrays | None = None) -> jax.Array:
        """The log density, Jacobian included. `jax.grad` of it gives PyTensor's gradient."""
        values, overrides = self._values(point), read_overrides(self._graphs.model, data)
        moving = {variable: value for variable, value in overrides.items() if is_tracer(value)}

        def density(values: list[Any], data: list[Any], gradient: bool) -> tuple[Any, list[Any]]:
            return self._density(values, overrides | dict(zip(moving, data, strict=True)), gradient)

        def derivative(primals: Any, tangents: Any) -> tuple[Any, Any]:
            if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[1]):
                raise UnsupportedError("logp has a gradient in the point, but not in the data.")
            logp, gradients = density(primals[0], primals[1], gradient=True)
            with self._precision.scope():
                pairs = zip(gradients, tangents[0], strict=False)
                changes = [jnp.sum(g * t) for g, t in pairs if not isinstance(t, SymbolicZero)]
                return logp, sum(changes, jnp.zeros_like(logp))

        if not any(map(is_tracer, values)):
            return self._density(values, overrides, gradient=False)[0]
        logp = jax.custom_jvp(lambda values, data: density(values, data, gradient=False)[0])
        logp.defjvp(derivative, symbolic_zeros=True)
        with self._precision.scope():
            return logp(values, list(moving.values()))

    @brief
    def logp_and_grad(
        self, point: Arrays, data: Arrays | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The log density, and its gradient for each continuous entry of the point."""
        overrides = read_overrides(self._graphs.model, data)
        logp, gradients = self._density(self._values(point), overrides, gradient=True)
        return logp, _named(self._graphs.continuous, gradients)

    @brief
    def initial_point(self, key: Any) -> dict[str, jax.Array]:
        """PyMC's initial point, without jitter. The key serves variables that start from a draw."""
        graph = start_graph(self._graphs, jitter=False)
        point = _named(self._graphs.unknowns, self._evaluate(graph, [], key))
        return {value.name: point[value.name] for value in self._graphs.model.value_vars}

    @brief
    def constrain(self, point: Arrays) -> dict[str, jax.Array]:
        """The free variables on their own scale, and the Deterministics."""
        variables = self._graphs.model.unobserved_RVs
        graph = self._graphs.constrained(tuple(variable.name for variable in variables))
        return _named(variables, self._evaluate(graph, self._values(point), 0))

    def _values(self, point: Arrays) -> list[Any]:
        unknowns = self._graphs.unknowns
        if missing := [unknown.name for unknown in unknowns if unknown.name not in point]:
            raise ArgumentError(
                f"The point lacks {quoted(missing)}. Key it like model.initial_point()."
            )
        return [checked(unknown, point[unknown.name]) for unknown in unknowns]

    def _bind(
        self, graph: FunctionGraph, values: Sequence[Any], overrides: dict[Variable, Any], key: Any
    ) -> tuple[Bound, list[Any]]:
        shared = graph.inputs[len(values) :]
        random = [isinstance(variable.type, RandomType) for variable in shared]
        data = [
            jax.random.fold_in(as_key(key), i) if random[i] else shared_value(variable, overrides)
            for i, variable in enumerate(shared)
        ]
        traced = [True] * len(values) + [
            r or is_tracer(v) for r, v in zip(random, data, strict=True)
        ]
        program = self._graphs.program(graph, self._precision)
        if values and not any(map(is_tracer, overrides.values())):
            shapes = tuple(np.shape(value) for value in (*values, *data))
            self._graphs.cached(
                ("shapes", graph, shapes), lambda: self._check_shapes(values, overrides)
            )
        return calling.bind(program, [*values, *data], traced)

    def _check_shapes(self, values: Sequence[Any], overrides: dict[Variable, Any]) -> None:
        graph = start_graph(self._graphs, jitter=False)
        start = draw_start(self._graphs, graph, np.random.default_rng(0), overrides)
        for (name, expected), value in zip(start.items(), values, strict=True):
            if value.shape != expected.shape:
                raise DataError(
                    f"'{name}' has shape {expected.shape} in the model, but {value.shape} in the "
                    "point. To evaluate many points at once, use jax.vmap."
                )

    def _evaluate(self, graph: FunctionGraph, values: Sequence[Any], key: Any) -> list[jax.Array]:
        bound, operands = self._bind(graph, values, {}, key)
        return calling.checked_outputs(bound, *calling.call(bound, operands, self._device))

    def _density(
        self, values: Sequence[Any], overrides: dict[Variable, Any], gradient: bool
    ) -> tuple[jax.Array, list[jax.Array]]:
        bound, operands = self._bind(self._graphs.density(gradient), values, overrides, None)
        if "gaps" not in bound.passed and not any(map(is_tracer, overrides.values())):
            refuse_nan(self._graphs, overrides)
            bound.passed.add("gaps")
        (logp, *gradients), fault = calling.call(bound, operands, self._device)
        if not is_tracer(logp) and not all(np.isfinite(part).all() for part in (logp, *gradients)):
            refuse_infinity(self._graphs, overrides)
        if not is_tracer(fault):
            bound.trace.raise_for(fault)
            return logp, gradients
        with self._precision.scope():
            return rejecting(logp, fault), gradients


def _named(variables: Sequence[Variable], values: Sequence[Any]) -> dict[str, Any]:
    return {variable.name: value for variable, value in zip(variables, values, strict=True)}

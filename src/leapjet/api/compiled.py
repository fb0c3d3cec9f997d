"""`CompiledModel`: a model's density, and the traced sampler, as pure JAX functions."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.random.type import random_generator_type

from leapjet.backend.precision import Precision
from leapjet.config import SampleConfig
from leapjet.errors import ArgumentError, DataError, UnsupportedError, brief, quoted
from leapjet.inference.draws import SampleStats
from leapjet.lowering import function as calling
from leapjet.lowering.boundary import is_rng
from leapjet.lowering.inputs import as_key, checked, form_of, is_tracer
from leapjet.model.data import ModelData
from leapjet.model.data_checks import DataChecks
from leapjet.model.diagnosis import diagnose
from leapjet.model.graphs import ModelGraphs
from leapjet.model.missing_data import refuse_infinity
from leapjet.model.single_precision import warn_of_lost_digits
from leapjet.model.starts import Starts, default_point, start_graph
from leapjet.model.step_methods import refuse_unsuitable
from leapjet.runners import op
from leapjet.target.density import build_density, rejecting
from leapjet.target.outputs import chosen_names

type Arrays = Mapping[str, Any]


class CompiledModel:
    """A PyMC model as pure JAX functions. `leapjet.compile` makes one.

    A point is a dict keyed like `model.initial_point()`, so on the unconstrained scale. `data`
    overrides `pm.Data` values by name; the others are read at the time of the call.
    """

    def __init__(self, model: BaseModel, device: jax.Device, precision: Precision) -> None:
        self._graphs = ModelGraphs(model)
        self._device = device
        self._precision = precision

    @brief
    def logp(self, point: Arrays, data: Arrays | None = None) -> jax.Array:
        """The log density, Jacobian included. `jax.grad` of it gives PyTensor's gradient."""
        values = self._values(point)
        given = ModelData.read(self._graphs.model, data)
        if not any(map(is_tracer, values)):
            return self._density(values, given, gradient=False)[0]
        moving = {variable: v for variable, v in given.overrides.items() if is_tracer(v)}

        def density(values: list[Any], traced: list[Any], gradient: bool) -> tuple[Any, list[Any]]:
            overrides = {**given.overrides, **dict(zip(moving, traced, strict=True))}
            return self._density(values, ModelData(overrides), gradient)

        def derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[1]):
                raise UnsupportedError("logp has a gradient in the point, but not in the data.")
            logp, gradients = density(primals[0], primals[1], gradient=True)
            with self._precision.scope():
                pairs = zip(gradients, tangents[0], strict=False)
                changes = [jnp.sum(g * t) for g, t in pairs if not isinstance(t, SymbolicZero)]
                return logp, sum(changes, jnp.zeros_like(logp))

        logp = jax.custom_jvp(lambda values, traced: density(values, traced, gradient=False)[0])
        logp.defjvp(derivative, symbolic_zeros=True)
        with self._precision.scope():
            return logp(values, list(moving.values()))

    @brief
    def logp_and_grad(
        self, point: Arrays, data: Arrays | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The log density, and its gradient for each continuous entry of the point."""
        given = ModelData.read(self._graphs.model, data)
        logp, gradients = self._density(self._values(point), given, gradient=True)
        return logp, _named(self._graphs.continuous, gradients)

    @brief
    def initial_point(self, key: Any) -> dict[str, jax.Array]:
        """PyMC's initial point, without jitter. The key serves variables that start from a draw."""
        graph = start_graph(self._graphs, jitter=False)
        point = _named(self._graphs.value_vars, self._evaluate(graph, [], ModelData(), key))
        return {value.name: point[value.name] for value in self._graphs.model.value_vars}

    @brief
    def constrain(self, point: Arrays) -> dict[str, jax.Array]:
        """The free variables on their own scale, and the Deterministics."""
        variables = self._graphs.model.unobserved_RVs
        graph = self._graphs.constrained(tuple(variable.name for variable in variables))
        values = self._values(point)
        self._check_shapes(values, ModelData())
        return _named(variables, self._evaluate(graph, values, ModelData(), 0))

    @brief
    def sample(
        self,
        key: Any,
        data: Arrays | None = None,
        *,
        draws: int = 1000,
        tune: int | None = None,
        chains: int = 4,
        var_names: list[str] | None = None,
        target_accept: float = 0.8,
        max_treedepth: int = 10,
        metric: str = "auto",
        chain_method: str | None = None,
    ) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """Warm up and sample in one JAX program, which `jit` and `vmap` can take.

        Gives the constrained draws with the Deterministics, and the statistics, each by name and
        as (chain, draw, ...). If a chain finds no start, this raises; or, under `jit` and `vmap`,
        every float of that fit is NaN.

        Parameters
        ----------
        tune
            Warm-up draws for each chain, 500 by default.
        metric
            "diag"; or "auto", which also corrects correlations among up to 64 coordinates.
        chain_method
            "sequential" (the default on a CPU) runs the chains, and the members of a `vmap`, one
            after another. "vectorized" (the default elsewhere) runs all of them at once.
        """
        graphs = self._graphs
        names = tuple(chosen_names(graphs, var_names))
        config = SampleConfig.traced(
            self._precision,
            draws=draws,
            tune=tune,
            chains=chains,
            target_accept=target_accept,
            max_treedepth=max_treedepth,
            metric=metric,
            chain_method=chain_method,
        )
        refuse_unsuitable(graphs)

        def build() -> FunctionGraph:
            whole = op.Sample(graphs, names, config).graph(random_generator_type())
            return FunctionGraph(whole.inputs, whole.outputs[1:], copy_inputs=False)

        graph = graphs.cached(("sample", names, config, start_graph(graphs, jitter=True)), build)
        given = ModelData.read(graphs.model, data)
        try:
            results = self._evaluate(graph, [], given, key)
        except op.NoUsableStart:
            raise diagnose(Starts(graphs, given)) from None
        values = dict(zip(names, results[: len(names)], strict=True))
        if self._precision.name == "float32" and not any(map(is_tracer, results)):
            warn_of_lost_digits(values, leading_axes=2)
        return values, SampleStats(*results[len(names) :])._asdict()

    def _values(self, point: Arrays) -> list[Any]:
        variables = self._graphs.value_vars
        if missing := [variable.name for variable in variables if variable.name not in point]:
            raise ArgumentError(
                f"The point lacks {quoted(missing)}. Key it like model.initial_point()."
            )
        return [checked(variable, point[variable.name]) for variable in variables]

    def _check_shapes(self, values: Sequence[Any], data: ModelData) -> None:
        """Refuse a point that does not have the shapes which the data gives the model."""
        if data.is_traced:
            return

        def check() -> None:
            expected = default_point(self._graphs, data)
            for (name, start), value in zip(expected.items(), values, strict=True):
                if value.shape != start.shape:
                    raise DataError(
                        f"'{name}' has shape {start.shape} in the model, but {value.shape} in the "
                        "point. To evaluate many points at once, use jax.vmap."
                    )

        held = [data[v] for v in start_graph(self._graphs, jitter=False).inputs if not is_rng(v)]
        self._graphs.cached(("shapes", *map(np.shape, (*values, *held))), check)

    def _evaluate(
        self, graph: FunctionGraph, values: Sequence[Any], data: ModelData, key: Any
    ) -> list[jax.Array]:
        inputs, traced = list(values), [True] * len(values)
        for number, variable in enumerate(graph.inputs[len(values) :]):
            value = jax.random.fold_in(as_key(key), number) if is_rng(variable) else data[variable]
            inputs.append(value)
            traced.append(is_rng(variable) or is_tracer(value))
        bound, operands = calling.bind(self._graphs.program(graph, self._precision), inputs, traced)
        return calling.checked_outputs(bound, *calling.call(bound, operands, self._device))

    def _density(
        self, values: Sequence[Any], data: ModelData, gradient: bool
    ) -> tuple[jax.Array, list[jax.Array]]:
        graphs, precision = self._graphs, self._precision
        self._check_shapes(values, data)
        forms = [form_of(*pair, precision) for pair in zip(graphs.value_vars, values, strict=True)]
        graph, bound = build_density(graphs, data, forms, precision, gradient=gradient)
        given = {**dict(zip(graphs.value_vars, values, strict=True)), **data.overrides}
        with precision.scope():
            operands = {
                variable: given[variable].astype(form.dtype)
                for variable, form in zip(graph.inputs, bound.trace.signature, strict=True)
                if form is not None
            }
        (logp, *rest), fault = calling.call(bound, [*operands.values()], self._device)
        gradients = rest[: len(graphs.continuous) * gradient]
        if not is_tracer(logp) and not all(np.isfinite(part).all() for part in (logp, *gradients)):
            refuse_infinity(graphs.model, data)
        with precision.scope():
            compared = DataChecks.of(graphs).compared if data.is_traced else []
            for variable in operands.keys() & compared:
                logp = jnp.where(jnp.isnan(operands[variable]).any(), np.nan, logp)
            if is_tracer(fault):
                return rejecting(logp, fault), gradients
        bound.trace.raise_for(fault)
        return logp, gradients


def _named(variables: Sequence[Variable], values: Sequence[Any]) -> dict[str, Any]:
    return {variable.name: value for variable, value in zip(variables, values, strict=True)}

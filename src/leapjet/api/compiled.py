"""`CompiledModel`: a model's density, and the traced sampler, as pure JAX functions."""

from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.random.type import random_generator_type

from leapjet.backend.calls import public
from leapjet.backend.devices import resolve_device
from leapjet.backend.precision import Precision
from leapjet.config import SampleConfig
from leapjet.errors import ArgumentError, DataError, UnsupportedError, quoted
from leapjet.inference.draws import SampleStats
from leapjet.lowering import function as calling
from leapjet.lowering.boundary import is_rng
from leapjet.lowering.inputs import as_key, checked, form_of, is_tracer
from leapjet.model.data import ModelData
from leapjet.model.data_checks import DataChecks, has_fractions
from leapjet.model.diagnosis import diagnose
from leapjet.model.graphs import ModelGraphs
from leapjet.model.missing_data import refuse_infinity
from leapjet.model.rounded_data import without_lost_digits
from leapjet.model.single_precision import warn_of_lost_digits
from leapjet.model.starts import Starts, default_point, start_graph
from leapjet.model.step_methods import refuse_unsuitable
from leapjet.runners import op
from leapjet.target import rounding
from leapjet.target.build import build_target
from leapjet.target.density import build_density, rejecting
from leapjet.target.outputs import chosen_names

type Arrays = Mapping[str, Any]


class CompiledModel:
    """A PyMC model as pure JAX functions. Make one with `leapjet.compile`.

    Every method works under `jax.jit` and `jax.vmap`. A *point* is a dict keyed like
    `model.initial_point()`, so its values are on the unconstrained scale: a positive variable
    "scale" appears as its logarithm, "scale_log__". Any `pm.Data` that a call does not override
    is read at the time of the call.

    The methods compute in their own precision. Your JAX code around them needs
    `jax.enable_x64(True)`, or JAX rounds their inputs and results to float32.

    An instance can be pickled. The copy has its own model, with the data of that moment.

    Examples
    --------
    >>> import jax, numpy as np, pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     scale = pm.Exponential("scale", 1)
    >>> compiled = lj.compile(model)
    >>> with jax.enable_x64(True):
    ...     logps = jax.vmap(compiled.logp)({"scale_log__": np.linspace(-1, 1, 5)})
    >>> logps.shape
    (5,)
    """

    def __init__(self, model: BaseModel, device: jax.Device, precision: Precision) -> None:
        self._graphs = ModelGraphs(model)
        self._device = device
        self._precision = precision

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle cannot take a PyMC model, and neither can take a device or an executable.
        device = self._device.platform, self._device.id
        return _unpickled, (cloudpickle.dumps(self._graphs.model), *device, self._precision)

    @public
    def logp(self, point: Arrays, data: Arrays | None = None) -> jax.Array:
        """Compute the log density at a point, with the Jacobian of the transforms.

        `jax.grad` of this method gives PyTensor's gradient in the point.

        Parameters
        ----------
        point
            A dict with the keys and shapes of `model.initial_point()`.
        data
            Values to use in place of the model's `pm.Data`, by name.

        Returns
        -------
        jax.Array
            A scalar, which is minus infinity if a parameter is outside its domain.

        Raises
        ------
        LeapjetError
            If the point lacks a variable or has a wrong shape, or if the data is at fault.
            Asking for a gradient in the data is an error too.

        Examples
        --------
        >>> import pymc as pm, leapjet as lj
        >>> with pm.Model() as model:
        ...     scale = pm.Exponential("scale", 1)
        >>> float(lj.compile(model).logp({"scale_log__": 0.0}))
        -1.0
        """
        values = self._values(point)
        given = self._read(data)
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

    @public
    def logp_and_grad(
        self, point: Arrays, data: Arrays | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Compute the log density and its gradient at a point, in one pass.

        Parameters
        ----------
        point
            A dict with the keys and shapes of `model.initial_point()`.
        data
            Values to use in place of the model's `pm.Data`, by name.

        Returns
        -------
        logp : jax.Array
            The log density, with the Jacobian of the transforms.
        gradient : dict
            The gradient for each continuous entry of the point, under the same key.

        Raises
        ------
        LeapjetError
            If the point lacks a variable or has a wrong shape, or if the data is at fault.
            A density that has no gradient is an error too.

        Examples
        --------
        >>> import pymc as pm, leapjet as lj
        >>> with pm.Model() as model:
        ...     scale = pm.Exponential("scale", 1)
        >>> logp, gradient = lj.compile(model).logp_and_grad({"scale_log__": 1.0})
        >>> round(float(gradient["scale_log__"]), 3)
        -1.718
        """
        given = self._read(data)
        logp, gradients = self._density(self._values(point), given, gradient=True)
        return logp, _named(self._graphs.continuous, gradients)

    @public
    def initial_point(self, key: Any) -> dict[str, jax.Array]:
        """Compute PyMC's initial point, without jitter.

        Parameters
        ----------
        key
            A JAX random key, or an integer seed. It matters only to variables that start from a
            draw, as with `initval="prior"`.

        Returns
        -------
        dict
            A point, on the unconstrained scale. Its density need not be finite.

        Raises
        ------
        LeapjetError
            If the data does not fit the model.

        Examples
        --------
        >>> import jax, pymc as pm, leapjet as lj
        >>> with pm.Model() as model:
        ...     scale = pm.Exponential("scale", 1)
        >>> list(lj.compile(model).initial_point(jax.random.key(0)))
        ['scale_log__']
        """
        data = self._read(None)
        graph = start_graph(self._graphs, jitter=False)
        point = _named(self._graphs.value_vars, self._evaluate(graph, [], data, key))
        return {value.name: point[value.name] for value in self._graphs.model.value_vars}

    @public
    def constrain(self, point: Arrays) -> dict[str, jax.Array]:
        """Map a point to the free variables on their own scale, and compute the Deterministics.

        Parameters
        ----------
        point
            A dict with the keys and shapes of `model.initial_point()`.

        Returns
        -------
        dict
            The value of each free variable and Deterministic, by name.

        Raises
        ------
        LeapjetError
            If the point lacks a variable or has a wrong shape, or if the data is at fault.

        Examples
        --------
        >>> import pymc as pm, leapjet as lj
        >>> with pm.Model() as model:
        ...     scale = pm.Exponential("scale", 1)
        >>> float(lj.compile(model).constrain({"scale_log__": 0.0})["scale"])
        1.0
        """
        data = self._read(None)
        variables = self._graphs.model.unobserved_RVs
        graph = self._graphs.constrained(tuple(variable.name for variable in variables))
        values = self._values(point)
        self._check_shapes(values, data)
        return _named(variables, self._evaluate(graph, values, data, 0))

    @public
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
        reparameterize: bool = True,
        chain_method: str | None = None,
    ) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """Warm up and sample in one JAX program, which `jax.jit` and `jax.vmap` accept.

        Unlike `leapjet.sample`, this has a warm-up of fixed length, shows no progress, makes no
        convergence checks, and never tries draws from the prior as starts.

        Parameters
        ----------
        key
            A JAX random key, or an integer seed.
        data
            Values to use in place of the model's `pm.Data`, by name.
        draws
            The number of draws to keep from each chain.
        tune
            The number of warm-up draws of each chain, 500 by default.
        chains
            The number of chains.
        var_names
            The free variables and Deterministics to return. By default all are returned.
        target_accept, max_treedepth
            The settings of NUTS, as in `leapjet.sample`.
        metric
            "diag" learns a scale for each coordinate. "auto" also corrects correlations, if there
            are at most 64 coordinates.
        reparameterize
            Whether the warm-up learns the coordinates, as in `leapjet.sample`.
        chain_method
            "sequential" runs the chains, and the members of a `vmap`, one after another, and is
            the default on a CPU. "vectorized" runs all at once, and is the default elsewhere.

        Returns
        -------
        draws : dict
            An array of shape (chain, draw, ...) for each variable, on the variable's own scale.
        stats : dict
            An array of shape (chain, draw) for each statistic, such as "diverging" and "lp".

        Raises
        ------
        LeapjetError
            If an argument or the data cannot be used, if a variable is discrete or needs another
            sampler, or if a chain finds no start. Under `jit` and `vmap`, a fit that finds no
            start or whose traced data is at fault cannot raise, so all its floats are NaN.

        Examples
        --------
        >>> import jax, pymc as pm, leapjet as lj
        >>> with pm.Model() as model:
        ...     mean = pm.Normal("mean", 0, 10)
        ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
        >>> draws, stats = lj.compile(model).sample(jax.random.key(0), {"seen": [1.9, 2.0, 2.1]})
        >>> draws["mean"].shape
        (4, 1000)
        """
        given = self._read(data)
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
            reparameterize=reparameterize,
            chain_method=chain_method,
        )
        refuse_unsuitable(graphs)
        if not (self._precision.is_full or given.is_traced):
            with jax.core.eval_context():
                fit = SampleConfig.from_arguments(
                    device=self._device, precision=self._precision, chains=1, reparameterize=False
                )
                rounding.check_before_run(build_target(graphs, given, fit))

        def build() -> FunctionGraph:
            whole = op.Sample(graphs, names, config).graph(random_generator_type())
            return FunctionGraph(whole.inputs, whole.outputs[1:], copy_inputs=False)

        graph = graphs.cached(("sample", names, config, start_graph(graphs, jitter=True)), build)
        try:
            results = self._evaluate(graph, [], given, key)
        except op.NoUsableStart as failure:
            raise diagnose(Starts(graphs, given), otherwise=failure) from None
        values = dict(zip(names, results[: len(names)], strict=True))
        if self._precision.is_single and not any(map(is_tracer, results)):
            warn_of_lost_digits(values, leading_axes=2)
        return values, SampleStats(*results[len(names) :])._asdict()

    def _read(self, data: Arrays | None) -> ModelData:
        """Begin a call: take note of arrays that have changed in place, and check its data."""
        self._graphs = self._graphs.refreshed()
        given = ModelData.read(self._graphs.model, data)
        if not self._precision.is_full or jax.config.jax_enable_x64:
            return given
        return ModelData({v: without_lost_digits(v, x) for v, x in given.overrides.items()})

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
        graph, bound, *_ = build_density(graphs, data, forms, precision, gradient=gradient)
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
            if data.is_traced:
                is_spoilt = self._is_spoilt(data)
                logp, *gradients = (jnp.where(is_spoilt, np.nan, x) for x in (logp, *gradients))
            if is_tracer(fault):
                return rejecting(logp, fault), gradients
        bound.trace.raise_for(fault)
        return logp, gradients

    def _is_spoilt(self, data: ModelData) -> jax.Array:
        """Tell whether traced data has a fault for which other data would raise an error."""
        checks = DataChecks.of(self._graphs)
        faults = [jnp.isnan(data[v]) for v in checks.compared if is_tracer(data[v])]
        if checks.counts:
            counts = self._evaluate(checks.count_graph, [], data, 0)
            faults += [has_fractions(jnp, values) for values in counts]
        return jnp.any(jnp.array([False, *map(jnp.any, faults)]))


def _unpickled(model: bytes, platform: str, number: int, precision: Precision) -> CompiledModel:
    """Load a model onto the device with this number, or else onto the first of its platform."""
    first = resolve_device(platform)
    same = [device for device in first.client.local_devices() if device.id == number]
    return CompiledModel(cloudpickle.loads(model), same[0] if same else first, precision)


def _named(variables: Sequence[Variable], values: Sequence[Any]) -> dict[str, Any]:
    return {variable.name: value for variable, value in zip(variables, values, strict=True)}

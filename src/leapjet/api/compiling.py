"""`compile` and `function`: models and graphs as JAX functions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random.type import RandomType

from leapjet.api.compiled import CompiledModel
from leapjet.backend.calls import public
from leapjet.backend.devices import DeviceLike, resolve_device
from leapjet.backend.precision import resolve_precision
from leapjet.errors import CallError, quoted
from leapjet.lowering import function as calling
from leapjet.lowering.boundary import as_threefry
from leapjet.lowering.inputs import as_key, checked, is_tracer
from leapjet.lowering.program import Program
from leapjet.lowering.rules.draws import key_data
from leapjet.lowering.values import NeedsValue
from leapjet.model.graphs import resolve_model
from leapjet.model.pipeline import Purpose, prepare


@public
def compile(
    model: Any = None, *, device: DeviceLike = None, precision: str = "auto"
) -> CompiledModel:
    """Turn a PyMC model into pure functions that `jax.jit`, `jax.vmap` and `jax.grad` accept.

    Each function is compiled when it is first called.

    Parameters
    ----------
    model
        The PyMC model. By default it is that of the enclosing `with` block.
    device, precision
        Where to compute, and in which precision, as in `sample`.

    Returns
    -------
    CompiledModel
        An object whose methods give the log density, its gradient and posterior draws.

    Raises
    ------
    LeapjetError
        If there is no model, this machine lacks the device, or the precision cannot be used.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
    >>> compiled = lj.compile(model)
    >>> round(float(compiled.logp({"mean": 5.0})), 2)
    -6.17
    """
    model, chosen = resolve_model(model), resolve_device(device)
    return CompiledModel(model, chosen, resolve_precision(precision, chosen.platform))


@public
def function(
    inputs: Sequence[Variable], outputs: Variable | Sequence[Variable], *, precision: str = "auto"
) -> Callable[..., Any]:
    """Turn a PyTensor graph into a JAX function.

    Shared variables are read at each call. A shared random generator is read, and not advanced.

    Parameters
    ----------
    inputs
        The variables that the function takes, in order. A random generator among them takes a
        JAX key.
    outputs
        The variable to compute, or a list of them.
    precision
        The precision to compute in, as in `sample`.

    Returns
    -------
    callable
        A function that returns one array or a list of them, as `outputs` is one or a list.

    Raises
    ------
    LeapjetError
        If `inputs` is no list of PyTensor variables, or `outputs` holds anything else. The
        function itself raises one if its arguments do not match `inputs` in number or type.

    Examples
    --------
    >>> import jax, numpy as np, pytensor.tensor as pt, leapjet as lj
    >>> x = pt.vector("x")
    >>> running_total = lj.function([x], x.cumsum())
    >>> jax.jit(running_total)(np.array([1.0, 2.0, 3.0])).tolist()
    [1.0, 3.0, 6.0]
    """
    if isinstance(inputs, Variable):
        raise CallError(f"inputs takes a list. Write [{inputs}].")
    single = isinstance(outputs, Variable)
    listed = [*outputs] if isinstance(outputs, Iterable) and not single else [outputs]
    if others := [part for part in (*inputs, *listed) if not isinstance(part, Variable)]:
        raise CallError(f"inputs and outputs take PyTensor variables, not {others[0]!r}.")
    graph = prepare(inputs, listed, Purpose())
    program = Program(graph, resolve_precision(precision, resolve_device(None).platform))
    count = len(inputs)

    @public
    def lowered(*arguments: Any) -> Any:
        if len(arguments) != count:
            raise CallError(
                f"This function takes {quoted(inputs)}, but is given {len(arguments)} values."
            )
        shared = [variable.get_value(borrow=True) for variable in graph.inputs[count:]]
        values = [*map(_value, graph.inputs, [*arguments, *shared])]
        forced = [
            is_tracer(value) or isinstance(variable.type, RandomType)
            for variable, value in zip(graph.inputs, values, strict=True)
        ]
        # Integers serve as indices and shapes, so like shared variables they count as data.
        reals = [i < count and _is_real(value) for i, value in enumerate(values)]
        try:
            bound, operands = calling.bind(program, values, np.logical_or(forced, reals).tolist())
        except NeedsValue:
            bound, operands = calling.bind(program, values, forced)
        results = calling.checked_outputs(bound, *calling.call(bound, operands, None))
        return results[0] if single else results

    return lowered


def _value(variable: Variable, value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return as_threefry(key_data(value))
    if isinstance(variable.type, RandomType):
        return as_key(value)
    return checked(variable, value) if hasattr(variable.type, "dtype") else value


def _is_real(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fc"

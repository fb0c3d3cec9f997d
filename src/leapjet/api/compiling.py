"""`compile` and `function`: models and graphs as JAX functions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random.type import RandomType

from leapjet.api.compiled import CompiledModel
from leapjet.backend.devices import DeviceLike, resolve_device
from leapjet.backend.precision import resolve_precision
from leapjet.errors import CallError, brief, quoted
from leapjet.lowering import function as calling
from leapjet.lowering.boundary import as_threefry
from leapjet.lowering.inputs import as_key, checked, is_tracer
from leapjet.lowering.masks import with_fixed_shapes
from leapjet.lowering.program import Program
from leapjet.lowering.rewriting import rewritten
from leapjet.lowering.rules.draws import key_data
from leapjet.lowering.values import NeedsValue
from leapjet.model.graphs import resolve_model


@brief
def compile(
    model: Any = None, *, device: DeviceLike = None, precision: str = "auto"
) -> CompiledModel:
    """The model as pure JAX functions, for use under your own `jit`, `vmap` and `grad`."""
    model, chosen = resolve_model(model), resolve_device(device)
    return CompiledModel(model, chosen, resolve_precision(precision, chosen.platform))


@brief
def function(
    inputs: Sequence[Variable], outputs: Variable | Sequence[Variable], *, precision: str = "auto"
) -> Callable[..., Any]:
    """A PyTensor graph as a JAX function of `inputs`.

    It returns one array or a list, as `outputs` is. Shared variables are read at each call. An RNG
    among the inputs takes a JAX key; a shared one is read, and not advanced.
    """
    if isinstance(inputs, Variable):
        raise CallError(f"inputs takes a list. Write [{inputs}].")
    single = isinstance(outputs, Variable)
    listed = [*outputs] if isinstance(outputs, Iterable) and not single else [outputs]
    if others := [part for part in (*inputs, *listed) if not isinstance(part, Variable)]:
        raise CallError(f"inputs and outputs take PyTensor variables, not {others[0]!r}.")
    fixed = with_fixed_shapes(listed, inputs, differentiated=False)
    graph = rewritten(inputs, fixed, including=["local_check_parameter_to_ninf_switch"])
    program = Program(graph, resolve_precision(precision, resolve_device(None).platform))
    count = len(inputs)

    @brief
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

"""Call a program as a function, from plain Python or under JAX's transformations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.graph.basic import Variable

from leapjet.backend.interrupts import Interruptible
from leapjet.lowering.inputs import form_of, is_tracer
from leapjet.lowering.program import BoundFunction, Program
from leapjet.lowering.scoped import scoped


def bind(
    program: Program, values: Sequence[Any], traced: Sequence[bool]
) -> tuple[BoundFunction, list[Any]]:
    """Bind the program to the values that are data, and return the others as its operands."""
    inputs: list[Variable] = program.graph.inputs
    given = [
        form_of(variable, value, program.precision) if is_traced else value
        for variable, value, is_traced in zip(inputs, values, traced, strict=True)
    ]
    with program.precision.scope():
        operands = [
            value if value.dtype == form.dtype else value.astype(form.dtype)
            for value, form, is_traced in zip(values, given, traced, strict=True)
            if is_traced
        ]
    return program.bind(given), operands


def call(
    bound: BoundFunction, operands: Sequence[Any], device: jax.Device | None
) -> tuple[list[jax.Array], jax.Array | None]:
    """Run a bound program under its `jit`, and return the outputs and the fault."""
    trace, arguments = bound.trace, bound.on(device)
    run = Interruptible(scoped) if trace.callbacks else scoped
    with jax.default_device(device or jax.config.jax_default_device):
        results = run(trace.jitted, bound.precision, *arguments, *operands)
    count = len(trace.outputs)
    return list(results[:count]), results[count] if len(results) > count else None


def checked_outputs(bound: BoundFunction, outputs: list[Any], fault: jax.Array | None) -> list[Any]:
    """Raise for a fault. Under a user's `jit` nothing can be raised, so floats become NaN."""
    if not is_tracer(fault):
        bound.trace.raise_for(fault)
        return outputs
    with bound.precision.scope():
        return [
            jnp.where(fault == 0, output, jnp.nan)
            if jnp.issubdtype(output.dtype, jnp.inexact)
            else output
            for output in outputs
        ]

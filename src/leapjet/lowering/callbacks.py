"""Run the Ops that have no rule by calling back to Python from inside a program."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax import lax
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.exceptions import ShapeError

from leapjet.errors import UnsupportedError
from leapjet.lowering import host
from leapjet.lowering.registry import OpWithoutRule, raw_rule
from leapjet.lowering.turns import DEPTH, user_code
from leapjet.lowering.values import Value, is_traced, shape_of
from leapjet.lowering.walk import Walk


class NoCallbacks(UnsupportedError):
    """The platform cannot run Python code from inside a program."""


@raw_rule(OpWithoutRule)
def call_back(walk: Walk, node: Apply, *values: Value) -> list[jax.Array]:
    """Run the Op's `perform` on the host, from inside the program."""
    return through_python(
        walk,
        getattr(node.op, "scalar_op", node.op),
        lambda *inputs: host.evaluate(node, *inputs),
        values,
        [
            jax.ShapeDtypeStruct(shape, walk.precision.dtype(output.type.dtype))
            for output, shape in zip(node.outputs, _output_shapes(walk, node, values), strict=True)
        ],
    )


def warn_of(callbacks: Sequence[str], warned: set[str]) -> None:
    """Warn once of all the Ops that are not yet in `warned`, such as an Op and its gradient."""
    if names := [name for name in callbacks if name not in warned]:
        warned.update(names)
        warnings.warn(
            f"{' and '.join(names)} {'have' if names[1:] else 'has'} only a Python implementation, "
            "so every evaluation calls back to the host, which is slow. Write it with PyTensor "
            "operations, or register it with pytensor.link.jax.dispatch.jax_funcify.",
            stacklevel=2,
        )


def through_python(
    walk: Walk,
    op: object,
    function: Callable[..., Sequence[Value]],
    values: Sequence[Value],
    results: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Call `function` on the host from inside the program, for outputs of the forms `results`.

    `op` names it in messages. If the function raises, the program gives zeros and reports a fault.
    """
    name = str(op).partition("\n")[0]
    if walk.platform == "mps":
        raise NoCallbacks(
            f"{name} has only a Python implementation, and Apple's GPUs cannot call back to the "
            "host.\nWrite it with PyTensor operations, or use device='cpu'."
        )
    if name not in walk.callbacks:
        walk.callbacks.append(name)
    arrays = [walk.array(value) for value in values]
    sent = {i: array for i, array in enumerate(arrays) if isinstance(array, jax.Array)}
    kept = [None if i in sent else array for i, array in enumerate(arrays)]
    forms = {i: (array.shape, array.dtype) for i, array in sent.items()}
    depth = DEPTH.get()

    def on_host(*raw: Any) -> tuple[list[np.ndarray], np.ndarray]:
        inputs = list(kept)
        for (i, (shape, dtype)), entries in zip(forms.items(), raw, strict=True):
            inputs[i] = np.array(entries).view(dtype).reshape(shape)
        try:
            with user_code(depth):
                outputs = [
                    np.array(output, result.dtype).reshape(result.shape)
                    for output, result in zip(function(*inputs), results, strict=True)
                ]
        except Exception as error:
            failure.args = (f"{name} raised {type(error).__name__}: {error}",)
            outputs = [np.zeros(result.shape, result.dtype) for result in results]
            return [output.ravel().view(np.uint8) for output in outputs], np.asarray(False)
        return [output.ravel().view(np.uint8) for output in outputs], np.asarray(True)

    # Values cross as bytes: XLA calls back on a thread of its own, where JAX's 64-bit switch is
    # off and would round them to float32.
    failure = UnsupportedError(f"{name} raised an error.")
    received, worked = jax.pure_callback(
        on_host,
        (
            [jax.ShapeDtypeStruct((r.size * r.dtype.itemsize,), np.uint8) for r in results],
            jax.ShapeDtypeStruct((), bool),
        ),
        *(array.ravel().view(np.uint8) for array in sent.values()),
        vmap_method="sequential",
    )
    walk.require(worked, failure)
    return [
        lax.reshape(jnp.asarray(raw).view(result.dtype), result.shape)
        for raw, result in zip(received, results, strict=True)
    ]


def _output_shapes(walk: Walk, node: Apply, values: Sequence[Value]) -> list[tuple[int, ...]]:
    """Find the outputs' shapes from their types, from the Op, or else by running it once."""
    if not all(hasattr(output.type, "shape") for output in node.outputs):
        raise UnsupportedError(f"{node.op} returns something other than arrays, which JAX lacks.")
    if all(None not in output.type.shape for output in node.outputs):
        return [output.type.shape for output in node.outputs]
    try:
        return inferred_shapes(walk, node, values)
    except (AttributeError, NotImplementedError, ShapeError):
        pass
    # The Op does not say, so run it once on stand-ins.
    noise = np.random.default_rng(0)
    trial = [
        noise.uniform(0.25, 0.75, shape_of(value)).astype(variable.type.dtype)
        if is_traced(value)
        else value
        for variable, value in zip(node.inputs, values, strict=True)
    ]
    return [shape_of(output) for output in walk.on_host(node, trial)]


def inferred_shapes(walk: Walk, node: Apply, values: Sequence[Value]) -> list[tuple[int, ...]]:
    """Evaluate the shapes that the Op's `infer_shape` gives for the node's outputs."""
    inputs = [variable.type() for variable in node.inputs]
    twin = node.clone_with_new_inputs(inputs)
    given = [tuple(v.shape) if isinstance(v.type, pt.TensorType) else None for v in inputs]
    shapes = node.op.infer_shape(twin, given)
    vectors = [pt.as_tensor(list(shape), dtype="int64") for shape in shapes if shape is not None]
    lengths = walk.run(FunctionGraph(inputs, vectors), values)
    return [tuple(walk.known(length).tolist()) for length in lengths]

"""These rules lower `Elemwise`, and the scalar Ops inside it."""

import sys
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.scalar.basic as ps
import scipy.special
from jax import lax
from pytensor.graph.basic import Apply
from pytensor.scalar.loop import ScalarLoop
from pytensor.scalar.math import Log1mexp, Softplus, TriGamma
from pytensor.tensor.elemwise import Elemwise

from leapjet.backend.precision import widened
from leapjet.errors import DataError, quoted
from leapjet.lowering import callbacks, host
from leapjet.lowering.registry import foreign_rule, host_rule, inherited, raw_rule
from leapjet.lowering.rules.scalars import FUNCTIONS
from leapjet.lowering.values import Datum, Stepwise, Value, is_traced, shape_of
from leapjet.lowering.walk import Walk

# These compute in their operands' common dtype; all others in that of their result.
_ON_OPERANDS = (
    ps.LogicalComparison,
    ps.FixedLogicalComparison,
    ps.Abs,
    ps.Real,
    ps.Imag,
    ps.Complex,
)

# These name no NumPy function, and data can be too long for a Python loop.
_ON_HOST: dict[type, Callable[..., Any]] = {
    ps.Clip: lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    Softplus: lambda x: np.logaddexp(0, x),
    Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    TriGamma: lambda x: scipy.special.polygamma(1, x),
}


def broadcast_shape(node: Apply, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Find the common shape of a node's leading axes. Only those declared of length 1 broadcast."""
    common = []
    for axis, lengths in enumerate(zip(*shapes, strict=True)):
        sized = {
            length: variable
            for variable, length in zip(node.inputs, lengths, strict=True)
            if variable.type.shape[axis] != 1
        }
        if len(sized) > 1:
            sides = " beside ".join(
                f"{length} (from {quoted(host.source_names([variable]) or ['a constant'])})"
                for length, variable in sized.items()
            )
            raise DataError(
                f"Lengths do not match on axis {axis}: {sides}.\nGive pm.set_data all the data of "
                "one dimension together; to repeat a single value, make it a scalar."
            )
        common.append(next(iter(sized), 1))
    return tuple(common)


@raw_rule(Elemwise, ps.ScalarOp)
def elementwise(walk: Walk, node: Apply, *values: Value) -> list[Value]:
    """Apply a scalar Op to every entry, on the host where it needs nothing that is traced."""
    op = _scalar_op(node)
    shapes = [shape_of(value) for value in values]
    is_tensor = isinstance(node.op, Elemwise)
    shape = broadcast_shape(node, shapes) if is_tensor else np.broadcast_shapes(*shapes)
    if isinstance(op, ps.Second) and not is_traced(values[1]):
        return [walk.derive(np.broadcast_to, values[1], shape)]
    if not any(map(is_traced, values)):
        return walk.on_host(node, values)
    if steps := _follow_steps(walk, node, values):
        return steps
    results = _traced(walk, node, op, values, shape)
    return [r if r.shape == shape else jnp.broadcast_to(r, shape) for r in results]


def _scalar_op(node: Apply) -> ps.ScalarOp:
    return node.op.scalar_op if isinstance(node.op, Elemwise) else node.op


def _traced(
    walk: Walk, node: Apply, op: ps.ScalarOp, values: Sequence[Value], shape: tuple[int, ...]
) -> list[Any]:
    if isinstance(op, ps.Composite):
        return [walk.array(output) for output in walk.run(op.fgraph, values)]
    if isinstance(op, ScalarLoop):
        return _scalar_loop(walk, op, values, shape)
    if function := inherited(FUNCTIONS, op) or getattr(op, "on_device", None):
        dtypes = [walk.precision.dtype(dtype) for dtype in _operand_dtypes(node, op)]
        operands = [_cast(walk, value, dtype) for value, dtype in zip(values, dtypes, strict=True)]
        return [function(*operands)]
    if registered := foreign_rule(op):
        return host.as_list(node, registered.function(node, *map(walk.array, values)))
    forms = [jax.ShapeDtypeStruct(shape, walk.precision.dtype(o.type.dtype)) for o in node.outputs]
    return callbacks.through_python(walk, op, lambda *xs: host.evaluate(node, *xs), values, forms)


def _operand_dtypes(node: Apply, op: ps.ScalarOp) -> list[np.dtype]:
    given = [widened(variable.type.dtype) for variable in node.inputs]
    common = np.result_type(*given) if isinstance(op, _ON_OPERANDS) else node.outputs[0].type.dtype
    dtypes = [widened(common)] * len(given)
    return [np.dtype(bool), *dtypes[1:]] if isinstance(op, ps.Switch) else dtypes


def _cast(walk: Walk, value: Value, dtype: np.dtype) -> Any:
    held = value.value if isinstance(value, Datum) else value
    if dtype == np.float32 and isinstance(held, np.ndarray) and held.dtype.itemsize >= 4:
        # An integer that serves as a real is rounded on the host, and need not fit in 32 bits.
        value = value if held.dtype.kind == "f" else walk.derive(np.asarray, value, float)
    array = walk.array(value)
    return array if array.dtype == dtype else array.astype(dtype)


def _follow_steps(walk: Walk, node: Apply, values: Sequence[Value]) -> list[Value] | None:
    """Keep integer arithmetic on a scan's sequences on the host, for the slices it may bound."""
    steps = {id(value.step): value.step for value in values if isinstance(value, Stepwise)}
    if (
        len(steps) != 1
        or any(isinstance(value, jax.Array) or shape_of(value) for value in values)
        or any(np.dtype(output.type.dtype).kind not in "biu" for output in node.outputs)
    ):
        return None
    (step,) = steps.values()
    series = [value.series if isinstance(value, Stepwise) else value for value in values]
    return [Stepwise(result, step) for result in walk.on_host(node, series)]


def _scalar_loop(
    walk: Walk, op: ScalarLoop, values: Sequence[Value], shape: tuple[int, ...]
) -> list[Any]:
    """Iterate all entries together. Each keeps its state once it has finished."""
    n_states = len(op.fgraph.outputs) - op.is_while
    limit = walk.array(values[0])
    constants = [jnp.broadcast_to(walk.array(value), shape) for value in values[1 + n_states :]]
    dtypes = [walk.precision.dtype(variable.type.dtype) for variable in op.fgraph.inputs]
    start = [
        jnp.broadcast_to(_cast(walk, value, dtype), shape)
        for value, dtype in zip(values[1 : 1 + n_states], dtypes, strict=False)
    ]

    def running(carry: tuple[Any, ...]) -> jax.Array:
        count, done, _ = carry
        return ~done & (count < limit)

    def iterate(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, done, states = carry
        active = running(carry)
        outputs = [walk.array(output) for output in walk.run(op.fgraph, [*states, *constants])]
        if op.is_while:
            done = done | (active & outputs.pop().astype(bool))
        pairs = zip(outputs, states, strict=True)
        states = [jnp.where(active, new, old).astype(old.dtype) for new, old in pairs]
        return count + 1, done, states

    _, done, states = lax.while_loop(
        lambda carry: running(carry).any(), iterate, (np.int32(0), jnp.zeros(shape, bool), start)
    )
    return [*states, done] if op.is_while else states


@host_rule(Elemwise, ps.ScalarOp)
def on_host(node: Apply, *values: np.ndarray) -> list[np.ndarray]:
    """Apply a scalar Op in NumPy. Unlike `perform`, this avoids float32 and needless loops."""
    op = _scalar_op(node)
    if inherited(FUNCTIONS, op):
        operands = [
            x.astype(dtype, copy=False)
            for x, dtype in zip(values, _operand_dtypes(node, op), strict=True)
        ]
        if isinstance(op, ps.Cast | ps.Identity | ps.Second):
            return [np.broadcast_arrays(*operands)[-1]]
        if own := inherited(_ON_HOST, op):
            return [own(*operands)]
        if getattr(op, "nfunc_spec", None):
            path, n_inputs, _ = op.nfunc_spec
            module, _, name = path.rpartition(".")
            function = getattr(sys.modules[module or "numpy"], name)
            takes_all = n_inputs == len(operands)
            return [function(*operands) if takes_all else reduce(function, operands)]
    scalar_node = op.make_node(*(ps.get_scalar_type(v.type.dtype)() for v in node.inputs))
    each = getattr(op, "on_host", None) or np.vectorize(
        lambda *xs: _on_scalars(scalar_node, xs), [widened(v.type.dtype) for v in node.outputs]
    )
    return host.as_list(node, each(*values))


def _on_scalars(node: Apply, entries: Sequence[Any]) -> Any:
    results = host.perform(node, *map(np.asarray, entries))
    return tuple(results) if len(results) > 1 else results[0]

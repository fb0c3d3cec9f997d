"""These rules lower checks, branches, and inner graphs other than scans."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse, LazyIfElse
from pytensor.graph.basic import Apply
from pytensor.link.jax.ops import JAXOp
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise

from leapjet.backend.precision import FLOAT64
from leapjet.backend.upstream.pytensor import core_node
from leapjet.errors import LeapjetError, also, quoted
from leapjet.lowering import host
from leapjet.lowering.registry import host_rule, raw_rule, rule
from leapjet.lowering.rules.elementwise import broadcast_shape
from leapjet.lowering.values import NeedsValue, Value, is_traced, shape_of
from leapjet.lowering.walk import Walk


@raw_rule(OpFromGraph)
def inline(walk: Walk, node: Apply, *values: Value) -> list[Value]:
    return walk.run(node.op.fgraph, values)


@rule(JAXOp)
def jax_function(node: Apply, *arrays: jax.Array) -> Any:
    return node.op.perform_jax(*arrays)


@host_rule(JAXOp)
def jax_function_on_host(node: Apply, *values: np.ndarray) -> list[Any]:
    """Evaluate a JAX function at once, even during a trace, in float64 like all host work."""
    with FLOAT64.scope(), jax.ensure_compile_time_eval(), jax.default_device("cpu"):
        return host.perform(node, *values)


@raw_rule(IfElse)
def choose(walk: Walk, node: Apply, condition: Value, *values: Value) -> list[Value]:
    """Choose between two lists of values, both of which have been computed already."""
    yes, no = values[: node.op.n_outs], values[node.op.n_outs :]
    return _branch(walk, condition, lambda: yes, lambda: no)


@raw_rule(LazyIfElse)
def branch(walk: Walk, node: Apply, condition: Value, *values: Value) -> list[Value]:
    """Evaluate only the inner graph that the condition chooses."""
    return _branch(
        walk,
        condition,
        lambda: walk.run(node.op.true_branch.fgraph, values),
        lambda: walk.run(node.op.false_branch.fgraph, values),
    )


def _branch(walk: Walk, condition: Value, yes: Any, no: Any) -> list[Value]:
    if not is_traced(condition):
        # The branch not taken may be invalid for this data, so it is not even traced.
        return list(yes() if walk.known(walk.derive(np.any, condition)) else no())
    shapes = []

    def side(function: Any) -> tuple[list[Any], Any]:
        results, fault = walk.nested(lambda: [walk.array(value) for value in function()])()
        shapes.append([np.shape(result) for result in results])
        if shapes[-1] != shapes[0]:
            raise NeedsValue
        return results, np.int32(0) if fault is None else fault

    n_checks, outer = len(walk.errors), walk.conditional
    walk.conditional = True
    try:
        taken = walk.array(condition).astype(bool)
        results, fault = lax.cond(taken, lambda: side(yes), lambda: side(no))
    finally:
        walk.conditional = outer
    walk.absorb(fault if len(walk.errors) > n_checks else None)
    return results


def _failure(node: Apply) -> LeapjetError:
    names = host.source_names(node.inputs[1:])
    place = f"\nThis check on {quoted(names)} failed." if names else ""
    return also(node.op.exc_type)(f"{node.op.msg}{place}")


def _insist(node: Apply, condition: np.ndarray) -> None:
    if not np.all(condition):
        raise _failure(node)


@raw_rule(CheckAndRaise)
def check(walk: Walk, node: Apply, x: Value, *conditions: Value) -> list[Value]:
    """Check conditions on data when the program is bound, and traced ones when it runs."""
    for condition in conditions:
        if is_traced(condition):
            walk.require(walk.array(condition), _failure(node))
        else:
            walk.derive(_insist, node, condition)
    return [x]


@raw_rule(Blockwise)
def blockwise(walk: Walk, node: Apply, *values: Value) -> list[Value]:
    """Apply the core Op to each block along the leading axes, with `vmap`."""
    rank = node.op.batch_ndim(node)
    shapes = [shape_of(value) for value in values]
    batch = broadcast_shape(node, [shape[:rank] for shape in shapes])
    if not any(map(is_traced, values)):
        return walk.on_host(node, values)
    count = math.prod(batch)
    # An input that is the same for the whole batch stays as it is: it may determine a shape.
    shared, mapped = {}, {}
    for i, (value, shape) in enumerate(zip(values, shapes, strict=True)):
        if math.prod(shape[:rank]) != 1:
            whole = jnp.broadcast_to(walk.array(value), batch + shape[rank:])
            mapped[i] = whole.reshape(count, *shape[rank:])
        elif is_traced(value):
            shared[i] = walk.array(value).reshape(shape[rank:])
        else:
            shared[i] = walk.derive(np.reshape, value, shape[rank:])

    def one(entries: dict[int, jax.Array]) -> list[Any]:
        inputs = [(shared | entries)[i] for i in range(len(values))]
        return [walk.array(result) for result in walk.apply(core_node(node), inputs)]

    if mapped:
        results, faults = jax.vmap(walk.nested(one, count))(mapped)
        walk.absorb(faults)
        return [result.reshape(batch + result.shape[1:]) for result in results]
    return [result.reshape(batch + result.shape) for result in one({})]


@host_rule(Blockwise)
def blockwise_on_host(node: Apply, *values: np.ndarray) -> list[np.ndarray]:
    """Apply the core Op to one block after another, in NumPy."""
    rank = node.op.batch_ndim(node)
    core = core_node(node)
    walk = Walk()
    batch = np.broadcast_shapes(*(value.shape[:rank] for value in values))
    if 0 in batch:
        return host.perform(node, *values)
    whole = [np.broadcast_to(value, batch + value.shape[rank:]) for value in values]
    blocks = [walk.apply(core, [value[*at, ...] for value in whole]) for at in np.ndindex(batch)]
    return [np.stack(parts).reshape(batch + parts[0].shape) for parts in zip(*blocks, strict=True)]

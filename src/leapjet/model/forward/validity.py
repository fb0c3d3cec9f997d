"""Follow a failed check through a graph, to the entries of the outputs that it spoils.

Beside each value goes a mask of its spoilt entries, which broadcasts to the value's shape, or None
if nothing can spoil it. Draws, arithmetic and indexing keep the entries apart. The whole result of
any other Op is spoilt if one entry of an input is.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax import Array, lax
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from leapjet.lowering import random
from leapjet.lowering.boundary import is_rng
from leapjet.lowering.registry import raw_rule
from leapjet.lowering.rules.indexing import READS, WRITES
from leapjet.lowering.ties import compared_at_ties
from leapjet.lowering.values import Value, shape_of
from leapjet.lowering.walk import Walk

type Mask = Array | None

# These Ops only move the entries of their first so many inputs, or of all for None.
_MOVING: dict[type, int | None] = {
    **dict.fromkeys((*READS, Alloc, DimShuffle, JoinDims, Reshape, SpecifyShape, SplitDims), 1),
    **dict.fromkeys(WRITES, 2),
    **dict.fromkeys((Join, MakeVector)),
}


class _WithMasks(Op):
    """This Op gives a graph's outputs and then their masks, from its inputs and its constants."""

    def __init__(self, graph: FunctionGraph) -> None:
        constants = [v for v in graph_inputs(graph.outputs) if isinstance(v, Constant)]
        self.sources, self.results = [*graph.inputs, *constants], graph.outputs

    def make_node(self, *sources: Variable) -> Apply:
        masks = [pt.tensor(dtype="bool", shape=result.type.shape) for result in self.results]
        return Apply(self, sources, [*(result.type() for result in self.results), *masks])

    def perform(self, node: Apply, inputs: list[Value], outputs: list[list[Value]]) -> None:
        raise NotImplementedError("Masks are computed only on the device.")


def with_masks(graph: FunctionGraph) -> FunctionGraph:
    """Return a graph whose outputs are those of `graph`, and then which entries are spoilt."""
    op = _WithMasks(graph)
    return FunctionGraph(graph.inputs, op.make_node(*op.sources).outputs, clone=False)


@raw_rule(_WithMasks)
def _follow(walk: Walk, whole: Apply, *sources: Value) -> list[Value]:
    op = whole.op
    found = dict(zip(op.sources, sources, strict=True))
    masks: dict[Variable, Mask] = {}
    nodes = list(toposort(op.results, op.sources))
    pinned = compared_at_ties(nodes)
    for node in nodes:
        values = [found[variable] for variable in node.inputs]
        results, fault = walk.nested(walk.apply)(node, values)
        walk.absorb(fault)
        failed = None if fault is None else fault > 0
        mask = _mask(walk, node, values, [masks.get(variable) for variable in node.inputs], failed)
        for output, result in zip(node.outputs, results, strict=True):
            once = output in pinned and isinstance(result, Array)
            found[output] = lax.optimization_barrier(result) if once else result
            masks[output] = None if is_rng(output) else mask
    outputs = [found[result] for result in op.results]
    return outputs + [
        _spread(masks.get(result), output)
        for result, output in zip(op.results, outputs, strict=True)
    ]


def _mask(
    walk: Walk, node: Apply, values: Sequence[Value], masks: Sequence[Mask], failed: Mask
) -> Mask:
    """Find the mask of a node's results. `failed` says whether a check of its own has failed."""
    op = node.op
    if isinstance(op, Shape | Shape_i) or all(mask is None for mask in (*masks, failed)):
        return None
    if isinstance(op, RandomVariable):
        return _of_draw(walk, op, values[2:], masks[2:], failed)
    if isinstance(op, Elemwise):
        return _either([*masks, failed])
    if isinstance(op, CheckAndRaise):
        return _either([masks[0], _anywhere([*masks[1:], failed])])
    if type(op) not in _MOVING:
        return _anywhere([*masks, failed])
    count = _MOVING[type(op)] or len(values)
    moved = [
        _spread(masks[i], values[i]).astype(walk.precision.dtype(node.inputs[i].type.dtype))
        for i in range(count)
    ]
    (result,), _ = walk.nested(walk.apply)(node, [*moved, *values[count:]])
    return _either([walk.array(result) != 0, _anywhere([*masks[count:], failed])])


def _of_draw(
    walk: Walk, op: RandomVariable, params: Sequence[Value], masks: Sequence[Mask], failed: Mask
) -> Mask:
    """Spoil each draw of a batch whose own parameters are invalid or spoilt."""
    parts = [
        _spread(mask, param).any(axis=tuple(range(-core, 0)))
        for param, mask, core in zip(params, masks, op.ndims_params, strict=True)
        if mask is not None
    ]
    if failed is not None and random.has_sampler(op):
        invalid = _invalid(op, [walk.array(param) for param in params])
        parts.append(invalid)
        failed = failed & ~invalid.any()
    mask = _either([*parts, failed])
    return None if mask is None else jnp.expand_dims(mask, range(-op.ndim_supp, 0))


def _invalid(op: RandomVariable, params: Sequence[Array]) -> Array:
    """Tell for each draw of a batch whether its parameters are invalid."""
    cuts = [np.ndim(param) - core for param, core in zip(params, op.ndims_params, strict=True)]
    shapes = [np.shape(param) for param in params]
    batch = np.broadcast_shapes(*(shape[:cut] for shape, cut in zip(shapes, cuts, strict=True)))
    count = math.prod(batch)
    rows = [
        jnp.broadcast_to(param, batch + shape[cut:]).reshape(count, *shape[cut:])
        for param, shape, cut in zip(params, shapes, cuts, strict=True)
    ]
    return jax.vmap(partial(random.invalid, op), axis_size=count)(rows).reshape(batch)


def _spread(mask: Mask, value: Value) -> Array:
    return jnp.broadcast_to(False if mask is None else mask, shape_of(value))


def _either(masks: Iterable[Mask]) -> Mask:
    present = [mask for mask in masks if mask is not None]
    return reduce(operator.or_, present) if present else None


def _anywhere(masks: Iterable[Mask]) -> Mask:
    return _either(mask.any() for mask in masks if mask is not None)

"""The log of a probability from a probit or a logit is taken without forming the probability.

A probit rounds to 1 beyond 8.3 and to 0 below -38, where the logs of both sides are still finite.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.math import variadic_add, variadic_mul
from pytensor.tensor.subtensor import Subtensor, unflatten_index_variables

from leapjet.lowering.boundary import is_rng
from leapjet.lowering.opaque import Opaque
from leapjet.lowering.rules.normal_tail import log_half_erfc
from leapjet.model.passes.scalar_ops import log_of_both
from leapjet.model.passes.sweeps import Outputs, replaced, swept, with_body, with_op
from leapjet.model.patterns import REARRANGING, is_elementwise, is_real, number, operation

# The search for a link gives up this many steps below the log.
DEEPEST = 12
# Beyond this logit, the log of a probability is 0 to the rounding of float64.
CERTAIN_LOGIT = 40
# What each link tends to, far to the left and far to the right.
ENDS = {ps.Sigmoid: (0, 1), ps.Erf: (-1, 1), ps.Erfc: (2, 0)}


class Affine(NamedTuple):
    """This stands for the value `offset + scale * core`."""

    core: Variable
    offset: float = 0
    scale: float = 1

    def built(self) -> Variable:
        """Give the value as a graph, in float64."""
        core = self.core.astype("float64")
        return core if self[1:] == (0, 1) else self.offset + self.scale * core


class Product(NamedTuple):
    """This stands for `rest * exp(log)`, where `log` has the whole shape. No `rest` means 1."""

    log: Variable
    rest: Variable | None = None


def with_stable_logs(outputs: Outputs) -> Outputs:
    """Rewrite every such log in a graph that is in PyTensor's canonical form."""
    return swept(outputs, log_of_link)


def out_of_inner_graphs(outputs: Outputs) -> Outputs:
    """Where a scan or an `OpFromGraph` ends in a link, apply that outside, in sight of its log."""
    return replaced(outputs, _with_links_outside)


def _with_links_outside(node: Apply) -> Outputs | None:
    op = node.op
    if isinstance(op, Scan) and not any(map(is_rng, node.inputs)):
        inner = op.inner_nitsot_outs(list(range(len(op.fgraph.outputs))))
        outer = op.outer_nitsot_outs(list(range(len(node.outputs))))
    elif type(op) is OpFromGraph and op.pullback_overrides is None:
        inner = outer = list(range(len(node.outputs)))
    else:
        return None
    body = op.fgraph.unfreeze()
    results, moved = list(body.outputs), {}
    for place, position in zip(inner, outer, strict=True):
        link = peeled(Affine(results[place]))
        if limits(link) and link.core.owner.inputs[0].type == results[place].type:
            results[place], moved[position] = link.core.owner.inputs[0], link
    if not moved:
        return None
    found = with_op(node, with_body(op, body, results))
    for position, link in moved.items():
        outside = link._replace(core=link.core.owner.op(found[position]))
        found[position] = outside.built().astype(found[position].dtype)
    return found


@node_rewriter([pt.log, pt.log1p])
def log_of_link(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Write the log of a product with a link among its factors as a sum of stable logs."""
    value = Affine(node.inputs[0], offset=int(node.op == pt.log1p))
    if product := _factored(value, DEEPEST):
        result = product.log if product.rest is None else product.log + pt.log(product.rest)
        return [result.astype(node.outputs[0].type.dtype)]
    return None


def peeled(value: Affine) -> Affine:
    """Move into the offset and the scale all the constants that the core ends in."""
    while True:
        core, offset, scale = value
        inputs = core.owner.inputs if core.owner else []
        numbers = [n for n in map(number, inputs) if n is not None]
        others = [x for x in inputs if number(x) is None]
        if len(others) != 1 or not is_real(core):
            return value
        if (entry := _stacked_entry(core)) is not None:
            value = Affine(entry, offset, scale)
        elif is_elementwise(core, ps.Add):
            value = Affine(others[0], offset + scale * sum(numbers), scale)
        elif is_elementwise(core, ps.Sub):
            sign = 1 if others[0] is inputs[0] else -1
            value = Affine(others[0], offset - sign * scale * numbers[0], sign * scale)
        elif is_elementwise(core, ps.Mul):
            value = Affine(others[0], offset, scale * math.prod(numbers))
        elif is_elementwise(core, ps.Neg):
            value = Affine(others[0], offset, -scale)
        else:
            return value


def limits(value: Affine) -> tuple[float, float] | None:
    """Return what a value whose core is a link tends to, far to the left and far to the right."""
    for kind, ends in ENDS.items():
        if is_elementwise(value.core, kind):
            return value.offset + value.scale * ends[0], value.offset + value.scale * ends[1]
    return None


def _stacked_entry(variable: Variable) -> Variable | None:
    """Return `b` for `stack([a, b], axis=-1)[..., 1]`, which is how a hurdle reads its weight."""
    if not isinstance(variable.owner.op, Subtensor):
        return None
    stack, *flat = variable.owner.inputs
    *leading, last = unflatten_index_variables(flat, variable.owner.op.idx_list)
    if not (
        isinstance(operation(stack), Join)
        and leading == [slice(None)] * stack.owner.op.axis
        and isinstance(last, Variable)
        and all(part.type.shape[len(leading)] == 1 for part in stack.owner.inputs)
    ):
        return None
    return stack.owner.inputs[last.data].squeeze(len(leading))


def _factored(value: Affine, depth: int) -> Product | None:
    """Write a value as a product, if a link that falls to zero is among its factors."""
    value = peeled(value)
    node = value.core.owner
    if node is None or depth == 0:
        return None
    if ends := limits(value):
        return _link(value.core, *ends)
    if isinstance(node.op, REARRANGING):
        inner = _factored(value._replace(core=node.inputs[0]), depth - 1)
        return inner and _moved(inner, lambda x: node.op(x, *node.inputs[1:]))
    if isinstance(node.op, Join | MakeVector):
        join = node.op if isinstance(node.op, Join) else lambda *entries: pt.stack(entries)
        return _joined([value._replace(core=x) for x in node.inputs], join, depth - 1)
    if is_elementwise(value.core, ps.Switch):
        condition, *sides = node.inputs
        choose = partial(pt.switch, condition)
        return _joined([value._replace(core=x) for x in sides], choose, depth - 1)
    if is_elementwise(value.core, ps.Mul):
        return _multiplied(value, depth - 1) if value.offset == 0 else _complement(value)
    return None


def _complement(value: Affine) -> Product | None:
    """Take the log of `1 - w * p`, for a link `p`, as that of `(1 - w) + w * (1 - p)`."""
    factors = [x for x in value.core.owner.inputs if number(x) is None]
    numbers = [n for n in map(number, value.core.owner.inputs) if n is not None]
    value = value._replace(scale=value.scale * math.prod(numbers))
    found = [(factor, link) for factor in factors if (link := _probability(Affine(factor)))]
    if not found or not value.offset > 0 > value.scale:
        return None
    factor, (core, ends) = found[-1]
    others = list(factors)
    others.remove(factor)
    height = max(ends)
    weight = Affine(variadic_mul(*others), 0, -value.scale * height / value.offset)
    w, rest = weight.built(), 1 - weight.built()
    if (inner := _probability(weight)) and max(inner[1]) == 1:
        rest = _opposite(*inner)
    whole = Opaque()(rest) + w * _opposite(core, ends)
    taken = -w * factor.astype("float64") / height
    log = log_of_both(taken, whole)
    if not is_elementwise(core, ps.Sigmoid):
        # A probit underflows from 38 on.
        exact = log_half_erfc(core.owner.inputs[0].astype("float64"), -1 if ends[0] else 1)
        log = pt.switch(pt.eq(rest, 0), exact, log)
    return Product(log if value.offset == 1 else log + math.log(value.offset))


def _probability(value: Affine) -> tuple[Variable, tuple[float, float]] | None:
    """Give the link and the limits of a value that goes between 0 and a positive number."""
    link = peeled(value)
    ends = limits(link)
    return (link.core, ends) if ends and min(ends) == 0 < max(ends) else None


def _opposite(core: Variable, ends: tuple[float, float]) -> Variable:
    """Give one minus the probability that is 0 at the same end as these limits are."""
    x = core.owner.inputs[0].astype("float64")
    if is_elementwise(core, ps.Sigmoid):
        return pt.sigmoid(x if ends[0] else -x)
    return pt.erfc(-x if ends[0] else x) / 2


def _link(core: Variable, left: float, right: float) -> Product | None:
    if min(left, right) != 0 or left == right:
        return None
    (x,) = core.owner.inputs
    x = x.astype("float64")
    if not is_elementwise(core, ps.Sigmoid):
        log = log_half_erfc(x, 1 if left else -1)
    elif left:
        log = -pt.softplus(x)
    else:
        # Both sides have one softplus, since a mixture needs both.
        log = pt.switch(x > CERTAIN_LOGIT, 0, x - pt.softplus(x))
    height = left + right
    return Product(log if height == 1 else log + math.log(height))


def _moved(product: Product, move: Callable[[Variable], Variable]) -> Product:
    if product.rest is None:
        return Product(move(product.log))
    return Product(move(product.log), move(pt.second(product.log, product.rest)))


def _joined(parts: list[Affine], join: Callable[..., Variable], depth: int) -> Product | None:
    """Factor a value each of whose entries comes from one of the parts."""
    found = [_factored(part, depth) for part in parts]
    if not any(found):
        return None
    products = [
        product or Product(pt.zeros_like(part.core, "float64"), part.built())
        for product, part in zip(found, parts, strict=True)
    ]
    log = join(*(product.log for product in products))
    if all(product.rest is None for product in products):
        return Product(log)
    rests = [pt.second(p.log, 1 if p.rest is None else p.rest) for p in products]
    return Product(log, join(*rests))


def _multiplied(value: Affine, depth: int) -> Product | None:
    logs, rests = [], [] if value.scale == 1 else [np.float64(value.scale)]
    for factor in value.core.owner.inputs:
        product = _factored(Affine(factor), depth)
        logs += [product.log] if product else []
        rest = product.rest if product else factor.astype("float64")
        rests += [] if rest is None else [rest]
    if not logs:
        return None
    log = variadic_add(*logs)
    if not rests:
        return Product(log)
    rest = pt.as_tensor(variadic_mul(*rests))
    return Product(pt.second(rest, log), rest)

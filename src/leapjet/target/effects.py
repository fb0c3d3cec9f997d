"""A model's Gaussian effects, bound to one data set, for the block update."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pytensor.graph.fg import FunctionGraph

from leapjet.backend import executables
from leapjet.backend.cache import ExecutableKey
from leapjet.inference.effects.assembly import Layout, Pattern, assembled
from leapjet.inference.effects.conditional import Effects
from leapjet.inference.effects.factors import Precisions
from leapjet.inference.effects.parameters import Anchors
from leapjet.lowering.program import BoundFunction, Program
from leapjet.lowering.turns import GRAPH_WORK
from leapjet.model.effects.form import form_of
from leapjet.target.target import Target


def bind_effects(target: Target, position: np.ndarray) -> tuple[Effects, int]:
    """Give the effects, and the cost of their programs in one factorisation. Nothing compiles yet.

    Raises
    ------
    UnsupportedError
        If the block update does not suit the model. The message gives the reason.
    """
    graphs, coordinates = target.graphs, target.coordinates
    point = dict(zip(coordinates.names, coordinates.to_model(position, ()), strict=True))
    with GRAPH_WORK:
        form = form_of(graphs, target.data, point)
    is_effect = np.zeros(coordinates.size, bool)
    for effect in form.effects:
        is_effect[coordinates.entries(graphs.continuous.index(effect))] = True
    entries, others = np.flatnonzero(is_effect), np.flatnonzero(~is_effect)
    rows, in_model = (
        Pattern(each.rows, each.columns, (each.size, len(entries)))
        for each in (form.rows, form.in_model)
    )
    precisions = Precisions(rows, form.partners)
    layout = Layout(rows.places, rows.rows, rows.ones.indices, form.partners, precisions.pairs)

    def bound(graph: FunctionGraph, *sizes: int) -> BoundFunction:
        return target.data.bind(Program(graph, target.precision), _vectors(*sizes))

    values = bound(form.values, len(others))
    density = bound(form.density, len(others), form.rows.size)
    levels = form.coordinates and bound(form.coordinates, coordinates.size)

    def approximation(data: Any, theta: Array, anchors: Anchors) -> Any:
        listed, *rest = _results(values, data[0], theta)

        def slopes(rows: Array) -> Array:
            return _results(density, data[1], theta, rows)[1]

        return assembled(data[2], len(entries), precisions.count, listed, slopes, anchors), *rest

    def packed_density(data: Any, theta: Array, rows: Array) -> Array:
        logp, slopes = _results(density, data, theta, rows)
        return jnp.append(slopes, logp)

    theta, row = _vectors(len(others), form.rows.size)
    indices = jax.tree.map(lambda array: array.astype(np.int32), layout)
    data = values.arguments, density.arguments, indices
    key = density.trace.content, len(entries), precisions.count
    approximate = _OnHost(target, values, key, approximation, data, theta, Anchors(row, row))
    evaluate = _OnHost(target, density, (), packed_density, density.arguments, theta, row)

    def unpacked_density(theta: np.ndarray, rows: np.ndarray) -> tuple[float, np.ndarray]:
        packed = evaluate(theta, rows)
        return float(packed[-1]), packed[:-1]

    in_block: Callable[[np.ndarray], np.ndarray] = itemgetter(entries)
    if levels:
        in_levels, forms = partial(_only_result, levels), _vectors(coordinates.size)
        in_block = _OnHost(target, levels, (), in_levels, levels.arguments, *forms)
    functions = approximate, unpacked_density, in_block
    effects = Effects(entries, others, rows, form.partners, in_model, precisions, *functions)
    return effects, values.trace.cost + 3 * density.trace.cost


def _vectors(*sizes: int) -> list[Any]:
    return [jax.ShapeDtypeStruct((size,), np.float64) for size in sizes]


def _results(bound: BoundFunction, data: Sequence[Array], *operands: Array) -> list[Array]:
    """Compute a graph's outputs inside a program. They are NaN where a check fails."""
    results, fault = bound.trace.call(data, *operands)
    return results if fault is None else [jnp.where(fault == 0, x, np.nan) for x in results]


def _only_result(bound: BoundFunction, data: Sequence[Array], operand: Array) -> Array:
    return _results(bound, data, operand)[0]


class _OnHost:
    """An instance calls `function(data, *operands)` on NumPy's arrays, and compiles at first use.

    The program is kept with the trace of `owner`, and `key` tells it from others there.
    """

    def __init__(
        self,
        target: Target,
        owner: BoundFunction,
        key: Hashable,
        function: Callable[..., Any],
        data: Any,
        *forms: Any,
    ) -> None:
        self._target, self._cache, self._data = target, owner.trace.executables, data
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(data))
        self._key = ExecutableKey("effects", (target.device,), (key, shapes))
        self._lower = partial(executables.lower, function, (data, *forms), target.device)

    def __call__(self, *operands: Any) -> Any:
        program = self._program
        # A compiled program needs no more of the precision's scope, which takes as long as a call.
        with jax.enable_x64(True), jax.disable_jit(False):
            return jax.tree.map(np.asarray, program(*operands))

    @cached_property
    def _program(self) -> Callable[..., Any]:
        with self._target.precision.scope():
            placed = jax.device_put(self._data, self._target.device)
            return partial(self._cache.get(self._key, self._lower), placed)

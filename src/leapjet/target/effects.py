"""A model's Gaussian effects, bound to one data set, for the block update."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from pytensor.graph.fg import FunctionGraph

from leapjet.backend import executables
from leapjet.backend.cache import ExecutableKey
from leapjet.inference.effects.conditional import Effects, Pattern
from leapjet.inference.effects.factors import Precisions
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
    precisions = Precisions(rows.ones)

    def bound(graph: FunctionGraph, *sizes: int) -> BoundFunction:
        forms = [jax.ShapeDtypeStruct((size,), np.float64) for size in sizes]
        return target.data.bind(Program(graph, target.precision), forms)

    values = bound(form.values, len(others))
    density = bound(form.density, len(others), form.rows.size)
    levels = form.coordinates and _OnHost(bound(form.coordinates, coordinates.size), target.device)

    def in_block(position: np.ndarray) -> np.ndarray:
        return levels(position)[0] if levels else position[entries]

    functions = _OnHost(values, target.device), _OnHost(density, target.device), in_block
    effects = Effects(entries, others, rows, in_model, precisions, *functions)
    return effects, values.trace.cost + 3 * density.trace.cost


class _OnHost:
    """An instance is a function of NumPy's vectors. Its results are NaN where a check fails."""

    def __init__(self, bound: BoundFunction, device: jax.Device) -> None:
        self._bound, self._device = bound, device

    def __call__(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        program = self._program
        # A compiled program needs no more of the precision's scope, which takes as long as a call.
        with jax.enable_x64(True), jax.disable_jit(False):
            results, fault = program(*operands)
        arrays = map(np.asarray, results)
        return tuple(x * np.nan for x in arrays) if fault is not None and fault else tuple(arrays)

    @cached_property
    def _program(self) -> Callable[..., Any]:
        bound, device, trace = self._bound, self._device, self._bound.trace
        forms = [form for form in trace.signature if form is not None]
        lower = partial(executables.lower, trace.call, (bound.arguments, *forms), device)
        with bound.precision.scope():
            program = trace.executables.get(ExecutableKey("effects", (device,)), lower)
        return partial(program, bound.on(device))

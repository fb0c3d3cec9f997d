"""Offer the lowering to PyTensor as a linker."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.sparse.type import SparseTensorType

from leapjet.backend.calls import public
from leapjet.backend.devices import resolve_device
from leapjet.backend.precision import resolve_precision
from leapjet.lowering.boundary import OnDevice, is_rng, on_host
from leapjet.lowering.minibatches import InBatches, random_batches
from leapjet.lowering.rewriting import Backend, rewrites
from leapjet.lowering.values import NeedsValue


def traced_inputs(graph: FunctionGraph) -> list[bool]:
    """Mark the inputs that are expected to change at each call: RNGs, and reals that are not data.

    Integers serve as indices and shapes, so they count as data, like shared variables that the
    function does not update.
    """
    updated = set((graph.update_mapping or {}).values())
    return [
        is_rng(variable)
        or (_is_real(variable) and (i in updated or not hasattr(variable, "get_value")))
        for i, variable in enumerate(graph.inputs)
    ]


def _is_real(variable: Variable) -> bool:
    dense = hasattr(variable.type, "dtype") and not isinstance(variable.type, SparseTensorType)
    return dense and np.dtype(variable.type.dtype).kind in "fc"


class _Thunk:
    """A PyTensor `Function` calls this and takes what it returns; a scan reads the cells."""

    def __init__(
        self, graph: FunctionGraph, inputs: Sequence[list[Any]], outputs: Sequence[list[Any]]
    ) -> None:
        self._graph = graph
        self._inputs = inputs
        self._outputs = outputs
        self._precision = resolve_precision("auto", resolve_device(None).platform)
        traced = traced_inputs(graph)
        arrays = all(hasattr(v.type, "dtype") or is_rng(v) for v in graph.outputs)
        self._on_device: OnDevice | InBatches | None = None
        place = self._precision, resolve_device(None)
        if arrays and (batches := random_batches(graph, traced)):
            self._on_device = InBatches(graph, traced, batches, *place)
        elif arrays and any(traced):
            self._on_device = OnDevice(graph, traced, *place)

    @public
    def __call__(self) -> list[Any]:
        results = self._evaluate([cell[0] for cell in self._inputs])
        for cell, result in zip(self._outputs, results, strict=True):
            cell[0] = result
        return results

    def _evaluate(self, values: list[Any]) -> list[Any]:
        if self._on_device:
            try:
                return self._on_device(values)
            except NeedsValue as error:
                warnings.warn(f"This function runs in NumPy, on the host. {error}", stacklevel=5)
                self._on_device = None
        return on_host(self._graph, values)


class Linker(Backend):
    """This linker runs graphs through the lowering.

    Its storage holds NumPy values and generators throughout, so other back ends can share it.
    """

    def create_jitable_thunk(
        self, compute_map: Any, order: Any, input_storage: Any, output_storage: Any, *_: Any
    ) -> tuple[list[_Thunk], list[Any], None]:
        """Give PyTensor one callable that evaluates the whole graph."""
        return [_Thunk(self.fgraph, input_storage, output_storage)], [], None


QUERY = rewrites()
"""These are the rewrites of a mode with this linker."""

"""An Op that hides an array from PyTensor's rewrites."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op

from leapjet.lowering.registry import rule


class Opaque(Op):
    """Give an array as it is. PyTensor neither folds this nor regroups a sum across it."""

    __props__ = ()

    def make_node(self, array: Variable) -> Apply:
        """Declare an array of the same type."""
        return Apply(self, [array], [array.type()])

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        """Refuse to become a constant."""
        return False

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        """Keep the shape."""
        return shapes

    def pullback(self, inputs: Any, outputs: Any, changes: list[Variable]) -> list[Variable]:
        """Pass the gradient on."""
        return changes

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list[list]) -> None:
        """Copy the array."""
        outputs[0][0] = inputs[0].copy()


@rule(Opaque)
def opaque(node: Apply, array: Array) -> Array:
    """Pass the array on, since XLA never regroups a sum of floats."""
    return array

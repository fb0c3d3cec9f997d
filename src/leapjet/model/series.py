"""The observations of a scan are given types from which PyMC can derive their density.

PyMC feeds the observations into the scan. PyTensor refuses them if one of their axes is declared
to have length 1 and the scan's is not, as with a panel of one column whose length is a dim's.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array
from pymc.model.core import BaseModel
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.scan.op import Scan
from pytensor.tensor.shape import specify_shape
from pytensor.tensor.type import TensorType

from leapjet.lowering.registry import rule
from leapjet.lowering.user_ops import ops_within


class Undeclared(Op):
    """Give the same array a type that declares none of its lengths."""

    __props__ = ()

    def make_node(self, array: Variable) -> Apply:
        """Declare an array of the same dtype and rank, with unknown lengths."""
        return Apply(self, [array], [TensorType(array.type.dtype, [None] * array.type.ndim)()])

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        """Refuse to be folded, since a constant would declare its lengths again."""
        return False

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list[list]) -> None:
        """Copy the array."""
        outputs[0][0] = inputs[0].copy()


@rule(Undeclared)
def undeclared(node: Apply, array: Array) -> Array:
    """Pass the array on, since only its declared type changes."""
    return array


def declared_values(model: BaseModel) -> dict[Variable, Variable]:
    """Give the value of each random variable, with each scan observed in a type that suits it."""
    values = dict(model.rvs_to_values)
    for rv in model.observed_RVs:
        is_scan = any(isinstance(op, Scan) for op in ops_within(rv.owner.op))
        if is_scan and values[rv].type.broadcastable != rv.type.broadcastable:
            values[rv] = specify_shape(Undeclared()(values[rv]), rv.type.shape)
    return values

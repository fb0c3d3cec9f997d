"""Sums over the differences between two sets of points, taken one input at a time.

An array of all differences would take as much memory as one kernel matrix for each input.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax import Array, lax
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from leapjet.lowering.registry import rule


class GapSums(Op):
    """Sum `(left[i, k] - right[j, k]) ** power`, times some factors, over all axes but `kept`.

    `labels` names the axes of each factor. Like `kept`, each is "ij", "ik", "jk" or "k".
    """

    __props__ = ("power", "labels", "kept")

    def __init__(self, power: int, labels: tuple[str, ...], kept: str) -> None:
        self.power, self.labels, self.kept = power, labels, kept

    def make_node(self, left: Variable, right: Variable, *factors: Variable) -> Apply:
        """Declare an array with the axes that are kept."""
        result = pt.tensor(dtype="float64", shape=self._shape(left.type.shape, right.type.shape))
        return Apply(self, [left, right, *factors], [result])

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        """Give the lengths of the axes that are kept."""
        return [self._shape(*shapes[:2])]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list[list]) -> None:
        """Loop over the inputs in NumPy."""
        total = np.zeros(self._shape(inputs[0].shape, inputs[1].shape))
        for k in range(inputs[0].shape[1]):
            total[(...,) if self.kept == "ij" else (..., k)] += self.of_input(k, *inputs)
        outputs[0][0] = total

    def pullback(self, inputs: list[Variable], outputs: Any, changes: list[Variable]) -> Any:
        """Every derivative is such a sum again, with the gradient as one more factor."""
        left, right, *factors = inputs
        labels, every = (*self.labels, self.kept), [*factors, changes[0]]
        found = [
            sign * self.power * GapSums(max(self.power - 1, 0), labels, kept)(left, right, *every)
            for sign, kept in ((1, "ik"), (-1, "jk"))
        ]
        for i, kept in enumerate(self.labels):
            op = GapSums(self.power, labels[:i] + labels[i + 1 :], kept)
            found.append(op(left, right, *every[:i], *every[i + 1 :]))
        return found

    def of_input(self, k: Any, left: Any, right: Any, *factors: Any) -> Any:
        """Give the part of the result that one input makes."""
        product = (left[:, k][:, None] - right[:, k]) ** self.power
        for label, factor in zip(self.labels, factors, strict=True):
            own = factor if label == "ij" else factor[..., k]
            product = product * (own[:, None] if label == "ik" else own)
        return product.sum(tuple(n for n, axis in enumerate("ij") if axis not in self.kept))

    def _shape(self, left: Sequence[Any], right: Sequence[Any]) -> tuple[Any, ...]:
        lengths = {"i": left[0], "j": right[0], "k": left[1]}
        return tuple(lengths[axis] for axis in self.kept)


@rule(GapSums)
def gap_sums(node: Apply, *values: Array) -> Array:
    """Loop over the inputs on the device."""
    op, arrays = node.op, [*map(jnp.asarray, values)]
    left, right = arrays[:2]
    if op.kept != "ij":
        return lax.map(lambda k: op.of_input(k, *arrays), np.arange(left.shape[1], dtype="i4")).T
    zeros = jnp.zeros((len(left), len(right)), left.dtype)
    count = np.int32(left.shape[1])
    return lax.fori_loop(np.int32(0), count, lambda k, x: x + op.of_input(k, *arrays), zeros)

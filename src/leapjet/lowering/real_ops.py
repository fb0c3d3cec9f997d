"""The base of leapjet's own scalar Ops, which compute a real number from numbers of any type."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
from jax import Array


class RealOp(ps.ScalarOp):
    """A subclass computes on whole arrays, in `on_device` and in `on_host`."""

    # The rewrites of PyTensor 3.3 read this of every scalar Op, and stop where one lacks it.
    output_types_preference = None

    def on_device(self, *arguments: Any, **_: Any) -> Array:
        """Compute on JAX arrays, in their precision."""
        raise NotImplementedError

    def on_host(self, *arguments: Any, **_: Any) -> np.ndarray:
        """Compute on NumPy arrays, in float64."""
        raise NotImplementedError

    def impl(self, *arguments: float) -> float:
        """Compute one entry, for PyTensor's own evaluation."""
        with np.errstate(all="ignore"):
            return float(self.on_host(*map(np.asarray, arguments)))

    def resolve_dtypes(self, dtypes: Sequence[Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Give the dtypes of the arguments and of the result, as PyTensor 3.4 asks for them."""
        given = tuple(np.dtype(dtype).name for dtype in dtypes)
        reals = [dtype for dtype in given if dtype.startswith("float")]
        return given, (np.result_type(pytensor.config.floatX, *reals).name,)

    def output_types(self, types: Sequence[ps.ScalarType]) -> list[ps.ScalarType]:
        """Give the type of the result, as PyTensor 3.3 asks for it."""
        _, dtypes = self.resolve_dtypes([each.dtype for each in types])
        return [*map(ps.get_scalar_type, dtypes)]

"""Which dtype each value has on the device, whatever the graph declares."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax
import numpy as np
from numpy.typing import DTypeLike

from leapjet.errors import ArgumentError


@dataclass(frozen=True)
class Precision:
    name: str

    @property
    def real(self) -> np.dtype:
        return np.dtype(np.float64)

    def dtype(self, declared: DTypeLike) -> np.dtype:
        return widened(declared)

    def scope(self) -> AbstractContextManager[None]:
        """JAX's 64-bit switch is per thread, so each thread that touches JAX enters this."""
        return jax.enable_x64(True)


FLOAT64 = Precision("float64")


def widened(declared: DTypeLike) -> np.dtype:
    """The dtype on the host, where all floating-point work is in double precision."""
    dtype = np.dtype(declared)
    return {"f": np.dtype(np.float64), "c": np.dtype(np.complex128)}.get(dtype.kind, dtype)


def resolve_precision(precision: str) -> Precision:
    if precision not in ("auto", "float64"):
        raise ArgumentError(f"precision={precision!r} is not available. Use 'auto' or 'float64'.")
    return FLOAT64

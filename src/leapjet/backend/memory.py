"""Allocate room for a result, or refuse before any work is done."""

import math
from collections.abc import Mapping

import numpy as np
import psutil

from leapjet.errors import also


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def allocate(
    forms: Mapping[str, tuple[tuple[int, ...], np.dtype]], working: int, way_out: str
) -> dict[str, np.ndarray]:
    """Make an empty array of each shape and dtype, if all fit with `working` bytes to spare.

    Otherwise raise a `MemoryError` that names the largest array and ends with `way_out`.
    """
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in forms.items()}
    total = sum(sizes.values())
    # A small result needs no more room to work in than it takes itself.
    free = max(psutil.virtual_memory().available - min(working, total), 0)
    if total > free:
        largest = max(sizes, key=sizes.__getitem__)
        raise also(MemoryError)(
            f"The result needs {_size(total)} of memory, but only {_size(free)} are free. The "
            f"largest part is '{largest}', of shape {forms[largest][0]}.\n{way_out}"
        )
    return {name: np.empty(shape, dtype) for name, (shape, dtype) in forms.items()}

"""Data and results that are too large for float32 to hold their last digits."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from pymc.model.core import BaseModel
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

from leapjet.errors import PrecisionError, quoted
from leapjet.lowering.program import BoundFunction
from leapjet.model.data import ModelData

# Beyond this, float32 skips whole numbers.
LARGEST_WHOLE = 2**24
# Draws whose standard deviation spans fewer steps of float32 than this have lost their shape.
FEWEST_STEPS = 8
OTHERWISE = "Or use precision='float64', which on a Mac needs device='cpu'."


def _largest(array: Any) -> float:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        return 0
    sizes = np.abs(array.astype(float))
    return sizes.max(initial=0, where=np.isfinite(sizes))


def large_data(model: BaseModel, data: ModelData, bound: BoundFunction) -> PrecisionError | None:
    """Return the error for data that reaches the device as float32 without its last digits."""
    slots = [
        slot
        for slot, argument in zip(bound.trace.slots, bound.arguments, strict=True)
        if slot.dtype == np.float32 and (_largest(argument) > LARGEST_WHOLE)
    ]
    if not slots:
        return None
    names = frozenset[str]().union(*(slot.names for slot in slots))
    for owner in (*model.basic_RVs, *model.potentials, *model.deterministics):
        roots = [owner, model.rvs_to_values.get(owner, owner)]
        for variable in ancestors(roots, set(model.basic_RVs) - {owner}):
            if variable.owner or (variable.name and variable.name not in names):
                continue
            value: Any = data[variable] if isinstance(variable, Constant | SharedVariable) else None
            if (size := _largest(value)) > LARGEST_WHOLE and (variable.name or value.size > 1):
                name = f"'{variable.name}'" if variable.name else f"The data of '{owner.name}'"
                return PrecisionError(
                    f"{name} holds values up to {size:.4g}, and beyond 2**24 float32 skips whole "
                    "numbers.\nSubtract an origin or count in larger units, such as days since "
                    f"the first timestamp. {OTHERWISE}"
                )
    return None


def warn_of_lost_digits(draws: Mapping[str, Any], leading_axes: int) -> None:
    """Name the variables whose draws overflow float32, or fall on a few of its steps."""
    lost = []
    for name, values in draws.items():
        values = np.asarray(values)
        rows = values.reshape(np.prod(values.shape[:leading_axes]), -1) if values.size else values
        if rows.dtype.kind != "f" or len(rows) < 2:
            continue
        with np.errstate(all="ignore"):
            size = np.maximum(rows.max(axis=0), -rows.min(axis=0))
            large = rows[:, size > LARGEST_WHOLE / 1024]
            steps = large.std(axis=0, dtype=float) / np.spacing(np.float32(abs(large[0])))
        # A value that never varies may be a constant, unless float32 cannot even count there.
        coarse = (steps < FEWEST_STEPS) & ((steps > 0) | (abs(large[0]) > LARGEST_WHOLE))
        if coarse.any() or np.isposinf(large).any():
            lost.append(name)
    if lost:
        warnings.warn(
            f"The draws of {quoted(lost)} overflow float32, or vary by less than it can resolve. "
            f"Subtract an origin, or rescale. {OTHERWISE}",
            stacklevel=2,
        )

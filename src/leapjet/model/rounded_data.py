"""Data that a caller's `jit` or `vmap` has rounded to 32 bits, because 64-bit types were off."""

import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.compile.sharedvalue import SharedVariable

from leapjet.errors import PrecisionError
from leapjet.lowering.inputs import is_tracer
from leapjet.model.single_precision import LARGEST_WHOLE

# Data has lost digits that matter if float32's steps are above this share of its spread.
COARSEST = 1e-4


def without_lost_digits(variable: SharedVariable, value: Any) -> Any:
    """Refuse traced data if 32 bits cannot hold the model's own. If it is coarse, make it NaN."""
    if not is_tracer(value) or value.dtype.itemsize > 4 or not value.size:
        return value
    own = np.asarray(variable.get_value(borrow=True))
    is_real = value.dtype.kind == "f"
    if own.size and own.dtype.itemsize > 4:
        with np.errstate(all="ignore"):
            is_lost = _is_coarse(np, own) if is_real else np.abs(own).max() >= 2**31
        if is_lost:
            raise PrecisionError(_message(variable.name))
    if not is_real or variable.type.dtype != "float64":
        return value
    is_coarse = _is_coarse(jnp, jax.lax.stop_gradient(value))
    told = partial(_told, variable.name)
    form = jax.ShapeDtypeStruct((), bool)
    is_coarse = jax.pure_callback(told, form, is_coarse, vmap_method="expand_dims")
    return jnp.where(is_coarse, np.nan, value)


def _is_coarse(xp: Any, value: Any) -> Any:
    """Judge each column alone. Whole numbers that float32 holds exactly have lost nothing."""
    value = xp.atleast_1d(value)
    size, spread = xp.abs(value).max(axis=0), value.max(axis=0) - value.min(axis=0)
    is_exact = (size <= LARGEST_WHOLE) & ((value == xp.round(value)).all(axis=0) | (spread == 0))
    return (~is_exact & (size / LARGEST_WHOLE > COARSEST * spread)).any()


def _told(name: str, is_coarse: np.ndarray) -> np.ndarray:
    if np.any(is_coarse):
        warnings.warn(f"{_message(name)} The result is NaN.", stacklevel=1)
    return is_coarse


def _message(name: str) -> str:
    return (
        f"Your jit or vmap has rounded '{name}' to float32 or int32, which cannot hold its last "
        "digits. Call it inside `with jax.enable_x64(True):`."
    )

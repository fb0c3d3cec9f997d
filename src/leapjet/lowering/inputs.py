"""Turn arrays as users hold them into values for a graph's inputs."""

import datetime
from typing import Any

import jax
import numpy as np
import scipy.sparse
from pytensor.graph.basic import Variable

from leapjet.backend.precision import Precision, widened
from leapjet.errors import DataError
from leapjet.lowering.values import fits

HOLDS_TIMES = (
    "holds dates or durations, which have no value as numbers until you choose a unit. Convert "
    "them first, as in (dates - origin) / np.timedelta64(1, 'D')."
)
_TIMES = (np.datetime64, np.timedelta64, datetime.date, datetime.time, datetime.timedelta)


def holds_times(array: np.ndarray) -> bool:
    """Tell whether an array holds dates or durations, which NumPy would read as raw ticks."""
    if array.dtype.kind == "O":
        return any(isinstance(entry, _TIMES) for entry in array.flat)
    return array.dtype.kind in "mM"


def is_tracer(value: Any) -> bool:
    """Tell whether a value is being traced by one of JAX's transformations."""
    return isinstance(value, jax.core.Tracer)


def checked(variable: Variable, value: Any) -> Any:
    """Convert a value to an array of the variable's type and shape, or raise a `DataError`.

    Tracers and sparse matrices are checked, but stay what they are.
    """
    name = variable.name or str(variable.type)
    if not (is_tracer(value) or scipy.sparse.issparse(value)):
        value = _numbers(name, value, widened(variable.type.dtype))
    elif value.dtype.kind == "f" and np.dtype(variable.type.dtype).kind in "biu":
        raise DataError(f"'{name}' holds integers, but is given floats. Cast them first.")
    declared = getattr(variable.type, "shape", ())
    if not fits(value.shape, declared):
        wanted = str(declared).replace("None", "any")
        raise DataError(f"'{name}' takes an array of shape {wanted}, but is given {value.shape}.")
    return value


def _numbers(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    if np.ma.is_masked(value):
        raise DataError(
            f"'{name}' has masked entries. Drop or fill them, or model them as unknowns."
        )
    try:
        array = np.asarray(value)
        has_times = holds_times(array)
        array = array if has_times or array.dtype.kind in "biufc" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise DataError(f"'{name}' is not an array of numbers without gaps: {error}.") from None
    if has_times:
        raise DataError(f"'{name}' {HOLDS_TIMES}")
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype, copy=False)
    if dtype.kind in "biu" and (changed := converted != array).any():
        raise DataError(
            f"'{name}' holds values of type {dtype}, which {array[changed].flat[0]} is not. "
            "Round the values, or build the model with floats."
        )
    return converted


def form_of(variable: Variable, value: Any, precision: Precision) -> jax.ShapeDtypeStruct:
    """Return the shape and the dtype that a traced value has in the program."""
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.ShapeDtypeStruct(value.shape, value.dtype)
    return jax.ShapeDtypeStruct(value.shape, precision.dtype(variable.type.dtype))


def as_key(key: Any) -> jax.Array:
    """Make a typed JAX key from either kind of key, or from a seed."""
    if isinstance(key, int | np.integer):
        return jax.random.key(key)
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if typed else jax.random.wrap_key_data(key)

"""Find the sampler for an Op, and handle what all samplers share: shapes, types and validity."""

from collections.abc import Callable, Sequence
from inspect import getattr_static
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.multivariate import ICARRV
from pytensor.tensor.random.op import RandomVariable

from leapjet.lowering.random.stream import Shape, Stream, integer, real
from leapjet.lowering.registry import registering

IMPROPER = (FlatRV, HalfFlatRV, ICARRV)


class Sampler(NamedTuple):
    """A sampler is a drawing function with the settings that `sampler` has registered for it."""

    draw: Callable[..., Array]
    valid: Callable[..., Any]
    requirement: str
    counts: tuple[int, ...]
    raw: bool


_SAMPLERS: dict[type, Sampler] = {}


def sampler[F: Callable[..., Array]](
    op_type: type,
    requirement: str = "any parameters will do",
    valid: Callable[..., Any] = lambda *_: True,
    *,
    counts: tuple[int, ...] = (),
    raw: bool = False,
) -> Callable[[F], F]:
    """Register `function(stream, batch_shape, *params)` as the sampler of `op_type`.

    `valid(*params)` is false, elementwise, where the Op's own sampler raises. NumPy lets a NaN
    through more often than SciPy does, hence `~(x < 0)` in some places and `x >= 0` in others.

    Parameters arrive as floats, but for integers at the positions in `counts`. With `raw` they
    arrive as they are, after the Op itself.
    """

    return registering(_SAMPLERS, [op_type], lambda f: Sampler(f, valid, requirement, counts, raw))


def has_sampler(op: RandomVariable) -> bool:
    """Tell whether `draw` knows `op`. It does not know a subclass that draws in its own way."""
    return _find(op) is not None


def draw(
    op: RandomVariable,
    key: Array,
    size: Shape | None,
    params: Sequence[Any],
    dtype: DTypeLike,
    counted: bool = False,
) -> Array:
    """Draw from `op`, using up `key`. Invalid parameters give arbitrary values: see `invalid`."""
    found = _require(op)
    shape = _batch_shape(op, size, params)
    value = found.draw(Stream.from_key(key, counted), shape, *_arguments(found, op, params))
    return value.astype(jax.dtypes.canonicalize_dtype(dtype))


def invalid(op: RandomVariable, params: Sequence[Any]) -> Array:
    """Tell whether a parameter breaks `requirement(op)`, or is a count too large to hold."""
    found = _require(op)
    valid = jnp.all(found.valid(*_arguments(found, op, params)))
    for position in found.counts:
        valid &= jnp.all(_fits_integer(params[position]))
    return ~valid


def requirement(op: RandomVariable) -> str:
    """Say what `invalid` checks, as a phrase for an error message."""
    found = _require(op)
    if found.counts and integer() == np.int32:
        return f"{found.requirement} (and integers must be below 2**31 in float32 precision)"
    return found.requirement


def as_real(x: Any) -> Array:
    """Convert a value to a JAX array of the floating-point type that samplers work in."""
    if isinstance(x, Array):
        return x.astype(real())
    with np.errstate(over="ignore"):
        return jnp.asarray(np.asarray(x, real()))


def _as_integer(x: Any) -> Array:
    if isinstance(x, Array):
        return x.astype(integer())
    with np.errstate(invalid="ignore"):
        return jnp.asarray(np.asarray(x).astype(integer()))


def _fits_integer(x: Any) -> Any:
    x = x if isinstance(x, Array) else np.asarray(x)
    if np.can_cast(x.dtype, integer()):
        return True
    limits = np.iinfo(integer())
    if x.dtype.kind == "f":
        return abs(as_real(x)) < -float(limits.min)
    return (x <= limits.max) & (x.dtype.kind == "u" or x >= limits.min)


def _arguments(found: Sampler, op: RandomVariable, params: Sequence[Any]) -> list[Any]:
    if found.raw:
        return [op, *params]
    return [_as_integer(x) if i in found.counts else as_real(x) for i, x in enumerate(params)]


def _batch_shape(op: RandomVariable, size: Shape | None, params: Sequence[Any]) -> Shape:
    batches = [
        np.shape(x)[: np.ndim(x) - core] for x, core in zip(params, op.ndims_params, strict=True)
    ]
    shape = np.broadcast_shapes(*batches)
    if size is None:
        return shape
    if np.broadcast_shapes(shape, size) != tuple(size):
        raise ValueError(f"{op.name}: parameters of batch shape {shape} do not fit size {size}.")
    return tuple(size)


def _find(op: RandomVariable) -> Sampler | None:
    known = next((cls for cls in type(op).__mro__ if cls in _SAMPLERS), None)
    if known is None:
        return None
    for method in ("perform", "rng_fn", "rng_fn_scipy"):
        if getattr_static(op, method, None) is not getattr_static(known, method, None):
            return None
    # The default `rng_fn` calls the method of NumPy's generator that has the Op's name.
    by_name = getattr_static(op, "rng_fn") is RandomVariable.rng_fn
    if by_name and op.name != getattr_static(known, "name"):
        return None
    return _SAMPLERS[known]


def _require(op: RandomVariable) -> Sampler:
    found = _find(op)
    if found is None:
        raise NotImplementedError(f"{type(op).__name__} has no JAX sampler.")
    return found

"""List the JAX function of each scalar Op. Operands arrive in one dtype, of equal rank or 0-d."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
import pytensor.scalar.basic as ps
from jax import Array, lax
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.math import MulWithoutZeros

from leapjet.lowering import special_functions


def _variadic(
    binary: Callable[..., Array], on_booleans: Callable[..., Array]
) -> Callable[..., Array]:
    return lambda *xs: reduce(on_booleans if xs[0].dtype == bool else binary, xs)


def select(condition: Any, yes: Any, no: Any) -> Array:
    """Take `yes` where the condition holds and `no` elsewhere, with broadcasting."""
    shape = jnp.broadcast_shapes(condition.shape, yes.shape, no.shape)
    return lax.select(*(jnp.broadcast_to(x, shape) for x in (condition, yes, no)))


# Both are in terms of exp(-|x|), so that XLA computes it once for a density and its gradient.
def _sigmoid(x: Array) -> Array:
    small = lax.exp(-lax.abs(x))
    return jnp.where(x >= 0, 1, small) / (1 + small)


def _softplus(x: Array) -> Array:
    return jnp.where(x >= 0, x, 0) + lax.log1p(lax.exp(-lax.abs(x)))


def _integral(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


FUNCTIONS: dict[type, Callable[..., Any]] = {
    ps.Add: _variadic(lax.add, lax.bitwise_or),
    ps.Mul: _variadic(lax.mul, lax.bitwise_and),
    ps.Maximum: _variadic(lax.max, lax.bitwise_or),
    ps.Minimum: _variadic(lax.min, lax.bitwise_and),
    ps.AND: _variadic(lax.bitwise_and, lax.bitwise_and),
    ps.OR: _variadic(lax.bitwise_or, lax.bitwise_or),
    ps.XOR: _variadic(lax.bitwise_xor, lax.bitwise_xor),
    ps.Invert: lax.bitwise_not,
    MulWithoutZeros: lambda x, y: select(x == 0, y, select(y == 0, x, lax.mul(x, y))),
    ps.Sub: lax.sub,
    ps.TrueDiv: lax.div,
    ps.IntDiv: jnp.floor_divide,
    ps.Mod: jnp.mod,
    ps.Pow: jnp.power,
    ps.Neg: lax.neg,
    ps.Abs: jnp.abs,
    ps.Sign: jnp.sign,
    ps.Sqr: jnp.square,
    ps.Sqrt: lax.sqrt,
    ps.Reciprocal: lax.reciprocal,
    ps.Exp: lax.exp,
    ps.Exp2: lax.exp2,
    ps.Expm1: lax.expm1,
    ps.Log: lax.log,
    ps.Log2: jnp.log2,
    ps.Log10: jnp.log10,
    ps.Log1p: lax.log1p,
    ps.Sin: lax.sin,
    ps.Cos: lax.cos,
    ps.Tan: lax.tan,
    ps.ArcSin: lax.asin,
    ps.ArcCos: lax.acos,
    ps.ArcTan: lax.atan,
    ps.ArcTan2: lax.atan2,
    ps.Sinh: lax.sinh,
    ps.Cosh: lax.cosh,
    ps.Tanh: lax.tanh,
    ps.ArcSinh: lax.asinh,
    ps.ArcCosh: lax.acosh,
    ps.ArcTanh: lax.atanh,
    ps.Ceil: _integral(lax.ceil),
    ps.Floor: _integral(lax.floor),
    ps.Trunc: _integral(jnp.trunc),
    ps.RoundHalfToEven: _integral(jnp.round),
    ps.RoundHalfAwayFromZero: _integral(lax.round),
    ps.LT: lax.lt,
    ps.LE: lax.le,
    ps.GT: lax.gt,
    ps.GE: lax.ge,
    ps.EQ: lax.eq,
    ps.NEQ: lax.ne,
    ps.IsNan: jnp.isnan,
    ps.IsInf: jnp.isinf,
    ps.Switch: select,
    # Not jnp.clip: where the bounds cross, PyTensor's lower bound wins.
    ps.Clip: lambda x, low, high: select(lax.lt(x, low), low, select(lax.gt(x, high), high, x)),
    ps.Second: lambda _, y: y,
    ps.Identity: lambda x: x,
    ps.Cast: lambda x: x,
    ps.Real: jnp.real,
    ps.Imag: jnp.imag,
    ps.Conj: jnp.conj,
    ps.Complex: lax.complex,
    Sigmoid: _sigmoid,
    Softplus: _softplus,
    **special_functions.FUNCTIONS,
}

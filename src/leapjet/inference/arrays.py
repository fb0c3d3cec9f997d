"""Helpers for code that runs both on the host, in NumPy, and inside a JAX program."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

type AnyArray = Any
"""A NumPy array or scalar on the host, or a JAX array or tracer inside a program."""

type Namespace = ModuleType
"""`numpy` or `jax.numpy`. Functions take it as `xp`."""

_once = Primitive("once")
_once.def_impl(lambda value: value)
_once.def_abstract_eval(lambda form: form)
batching.defvectorized(_once)
ad.deflinear2(_once, lambda cotangent, _: [cotangent])
mlir.register_lowering(_once, lambda _, value: [value])
mlir.register_lowering(_once, mlir.lower_fun(jax.lax.optimization_barrier, False), platform="cpu")


def once(value: jax.Array) -> jax.Array:
    """Make XLA compute a value once on a CPU, and not compile a copy of that work into each use.

    On a GPU that would cost a kernel, where the copies cost next to nothing.
    """
    return _once.bind(value)


def _mapped(operands: Sequence[Any], axes: Sequence[Any], **forms: Any) -> tuple[jax.Array, int]:
    mapped = {name: jax.vmap(form, tuple(axes)) for name, form in forms.items()}
    return _either.bind(*operands, **mapped), 0


_either = Primitive("either")
_either.def_impl(lambda *operands, cpu, other: cpu(*operands))
_either.def_abstract_eval(lambda *forms, cpu, other: jax.make_jaxpr(cpu)(*forms).out_avals[0])
batching.primitive_batchers[_either] = _mapped
mlir.register_lowering(_either, mlir.lower_fun(lambda *x, cpu, other: other(*x), False))
mlir.register_lowering(
    _either, mlir.lower_fun(lambda *x, cpu, other: cpu(*x), False), platform="cpu"
)


def by_platform(
    *operands: jax.Array, cpu: Callable[..., Any], other: Callable[..., Any]
) -> jax.Array:
    """Compute an array in one of two forms. JAX 0.11's own way leaves a conditional behind."""
    return _either.bind(*operands, cpu=cpu, other=other)


def kept_apart(count: jax.Array) -> jax.Array:
    """Pass a count on, in a way that makes XLA compile the loops of this body side by side.

    On a CPU it would make one function of a loop and all within it, and compile that on one core.
    It cannot do so with a loop that sorts.
    """
    return jax.lax.sort(jnp.stack([count, count]))[0]


def select[T](condition: jax.Array, yes: T, no: T) -> T:
    """Choose between two trees of arrays, leaf by leaf."""
    condition = once(condition)
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), yes, no)


def median(values: AnyArray, among: AnyArray, xp: Namespace) -> AnyArray:
    """Compute the median along the first axis where `among` is true, or infinity among none."""
    among = xp.broadcast_to(among, values.shape)
    ordered = xp.sort(xp.where(among, values, xp.inf), axis=0)
    count = among.sum(axis=0)
    rank = xp.arange(len(values)).reshape((-1,) + (1,) * count.ndim)
    lower = xp.where(rank == xp.maximum(count - 1, 0) // 2, ordered, 0).sum(axis=0)
    upper = xp.where(rank == count // 2, ordered, 0).sum(axis=0)
    return (lower + upper) / 2

"""Call a function so that it keeps its precision under a user's transformations.

JAX batches and lowers a function long after it was traced, under whatever 64-bit setting the user
has by then, and several of its own rules fail or round if that has changed. This primitive's rules
enter our scope again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from leapjet.backend.precision import Precision

type Flat = Callable[..., Sequence[Any]]

_SCOPED = Primitive("leapjet_call")
_SCOPED.multiple_results = True


def scoped(function: Flat, precision: Precision, *operands: Any) -> list[Any]:
    """Call `function(*operands)` in a precision that holds under `jit`, `vmap` and `grad` too."""
    with precision.scope():
        return _SCOPED.bind(*operands, function=function, precision=precision)


@_SCOPED.def_impl
def _call(*operands: Any, function: Flat, precision: Precision) -> Sequence[Any]:
    with precision.scope():
        return function(*operands)


@_SCOPED.def_abstract_eval
def _forms(*operands: Any, function: Flat, precision: Precision) -> list[Any]:
    with precision.scope():
        return jax.make_jaxpr(function)(*operands).out_avals


def _lower(context: Any, *operands: Any, function: Flat, precision: Precision) -> Any:
    with precision.scope():
        return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _batch(
    axis: Any, operands: Sequence[Any], axes: Sequence[Any], *, function: Flat, precision: Precision
) -> tuple[list[Any], list[Any]]:
    batched = any(each is not None for each in axes)
    results = scoped(jax.vmap(function, tuple(axes)) if batched else function, precision, *operands)
    return results, [0 if batched else None] * len(results)


def _derivative(primals: Any, tangents: Any, *, function: Flat, precision: Precision) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Any) -> Sequence[Any]:
        given = dict(zip(moving, values, strict=True))
        return function(*(given.get(i, primal) for i, primal in enumerate(primals)))

    with precision.scope():
        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


mlir.register_lowering(_SCOPED, _lower)
batching.fancy_primitive_batchers[_SCOPED] = _batch
ad.primitive_jvps[_SCOPED] = _derivative

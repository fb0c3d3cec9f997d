"""Digest what a trace computes, so that equal traces of different models share their programs."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from enum import Enum
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

# These say how to differentiate. Gradients are taken before tracing, so no program needs them.
_DERIVATIVE_RULES = frozenset(["jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"])


_PLAIN = (int, float, complex, str, np.dtype, Enum, jax.sharding.Mesh, jax.sharding.AbstractMesh)


class _Opaque(Exception):
    """The trace holds something, such as a Python function, that no text describes."""


def content_of(jaxpr: Any, *others: Any) -> Hashable:
    """Give a key that is equal only for traces that compute the same. It holds none of them.

    The values of the outermost constants are left to the caller, since some stand for data.
    """
    try:
        return hashlib.sha256("\0".join([*_equations(jaxpr), *_words(others)]).encode()).hexdigest()
    except _Opaque:
        return object()


def _words(value: Any) -> Iterator[str]:
    if hasattr(value, "eqns"):
        yield from _words(list(getattr(value, "consts", ())))
        yield from _equations(getattr(value, "jaxpr", value))
    elif isinstance(value, jax.core.Tracer):
        raise _Opaque
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
            raise _Opaque
        yield f"{value.dtype}{value.shape}{np.asarray(value).tobytes().hex()}"
    elif isinstance(value, tuple | list | Mapping):
        yield f"{type(value).__name__} of {len(value)}"
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from _words(part)
    elif value is None or isinstance(value, _PLAIN):
        yield repr(value)
    elif type(value).__module__.startswith("jax") and not callable(value):
        if " at 0x" in (text := repr(value)):
            raise _Opaque
        yield text
    elif value == frozenset():
        yield "no entries"
    else:
        raise _Opaque


def _equations(jaxpr: Any) -> Iterator[str]:
    numbers: dict[Any, int] = {}

    def atoms(listed: Any) -> Iterator[str]:
        yield str(len(listed))
        for atom in listed:
            yield repr(atom.aval)
            if isinstance(atom, Literal):
                yield from _words(np.asarray(atom.val))
            else:
                yield str(numbers.setdefault(atom, len(numbers)))

    yield from atoms(jaxpr.constvars)
    yield from atoms(jaxpr.invars)
    yield str(len(jaxpr.eqns))
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from _words({k: v for k, v in equation.params.items() if k not in _DERIVATIVE_RULES})
        yield from atoms(equation.invars)
        yield from atoms(equation.outvars)
    yield from atoms(jaxpr.outvars)

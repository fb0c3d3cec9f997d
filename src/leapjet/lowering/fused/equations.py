"""A function as a flat list of JAX's equations, and their evaluation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal


def flattened(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Trace a function with its inner functions written out, and give its result's structure."""
    nested, forms = jax.make_jaxpr(function, return_shape=True)(*arguments)
    flat = jax.make_jaxpr(lambda *inputs: _inlined(nested, inputs))(*jax.tree.leaves(arguments))
    return flat, jax.tree.structure(forms)


def read(values: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    """Look up variables. A literal stands for itself."""
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def evaluate(equation: JaxprEqn, *operands: Any) -> list[Any]:
    """Apply an equation's primitive, and list its results."""
    primitive = equation.primitive
    if primitive.name in ("jit", "custom_jvp_call"):
        return _inlined(equation.params.get("call_jaxpr") or equation.params["jaxpr"], operands)
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _inlined(closed: Any, inputs: Sequence[Any]) -> list[Any]:
    variables = (*closed.jaxpr.constvars, *closed.jaxpr.invars)
    values = dict(zip(variables, (*closed.consts, *inputs), strict=True))
    for equation in closed.jaxpr.eqns:
        results = evaluate(equation, *read(values, equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(values, closed.jaxpr.outvars)

"""Register and find the rules, which are the functions that turn Ops into JAX."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from leapjet.backend.upstream.pytensor import JAX_DISPATCH_MODULE
from leapjet.lowering.user_ops import is_shipped


@dataclass(frozen=True)
class Rule:
    """A rule is a function that lowers an Op, with the way in which the walk must call it.

    The decorators `rule`, `raw_rule` and `traced_rule` each set up and explain one such way.
    """

    function: Callable[..., Any]
    known: Collection[int] | slice = ()
    raw: bool = False
    traced_only: bool = False


class OpWithoutRule:
    """This is the key in `RULES` of the rule for every Op that has none of its own."""


RULES: dict[type, Rule] = {}
HOST_RULES: dict[type, Callable[..., Any]] = {}


def registering[F: Callable[..., Any]](
    table: dict[type, Any], ops: Collection[type], entry: Callable[..., Any] = lambda f: f
) -> Callable[[F], F]:
    """Make a decorator that puts `entry(function)` into `table`, under each of the `ops`."""

    def register(function: F) -> F:
        table.update(dict.fromkeys(ops, entry(function)))
        return function

    return register


def rule[F: Callable[..., Any]](
    *ops: type, known: Collection[int] | slice = ()
) -> Callable[[F], F]:
    """Register `f(node, *arrays)` for nodes with a traced input; the host evaluates the others.

    The inputs at the positions `known` arrive as NumPy values, because they determine a shape.
    `f` returns an array, or a sequence of them if the node has several outputs.
    """

    return registering(RULES, ops, lambda function: Rule(function, known))


def raw_rule[F: Callable[..., Any]](*ops: type) -> Callable[[F], F]:
    """Register `f(walk, node, *values)` for every node, whatever kinds of value it is given."""

    return registering(RULES, ops, lambda function: Rule(function, raw=True))


def traced_rule[F: Callable[..., Any]](*ops: type) -> Callable[[F], F]:
    """Register `f(walk, node, *values)` for nodes with a traced input; the host does the others."""
    return registering(RULES, ops, lambda function: Rule(function, raw=True, traced_only=True))


def host_rule[F: Callable[..., Any]](*ops: type) -> Callable[[F], F]:
    """Register `f(node, *numpy_values)` to stand in for the Op's `perform`."""

    return registering(HOST_RULES, ops)


def inherited[T](table: dict[type, T], op: object) -> T | None:
    """Find the table's entry for the Op's class, or for its nearest base.

    A user's subclass with its own `perform` or `impl` computes something else than its base, so
    it inherits nothing.
    """
    for cls in type(op).__mro__:
        if cls in table:
            return table[cls]
        if not is_shipped(cls) and {"perform", "impl"} & vars(cls).keys():
            return None
    return None


def foreign_rule(op: object) -> Rule | None:
    """Find the Op's entry in PyTensor's JAX registry, unless a rule of ours fits it as closely.

    The registry is read only if someone has imported it, as anyone who registers an Op must.
    Importing it here would switch the process to 64 bits; and undoing that would leave PyMC's own
    JAX samplers, which rely on that import, in 32.
    """
    module = sys.modules.get(JAX_DISPATCH_MODULE)
    if module is None:
        return None
    for cls in type(op).__mro__[:-1]:
        if cls in RULES:
            return None
        if cls in module.jax_funcify.registry:
            shipped = module.jax_funcify.registry[cls].__module__.startswith("pytensor.")
            if not (shipped and inherited(RULES, op)):
                return Rule(lambda node, *args: module.jax_funcify(op, node=node)(*args))
    return None

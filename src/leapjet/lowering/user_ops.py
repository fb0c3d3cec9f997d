"""Recognise the Ops that run a user's Python code, which may keep state or read it from outside."""

from collections.abc import Iterator
from functools import cache

from pymc.distributions.custom import CustomDistRV
from pymc.distributions.simulator import SimulatorRV
from pymc.ode import DifferentialEquation
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.op import HasInnerGraph, Op

WRAPPERS = (DifferentialEquation, FromFunctionOp)
"""These Ops of PyTensor and PyMC call a user's function, as some random variables also do."""
_IMPLEMENTATIONS = {"perform", "impl", "rng_fn", "rng_fn_scipy"}


def is_shipped(kind: type, *others: str) -> bool:
    """Tell whether a class comes with PyTensor, PyMC or one of the packages `others`."""
    return kind.__module__.partition(".")[0] in ("pytensor", "pymc", *others)


def ops_within(op: Op) -> Iterator[Op]:
    """Yield the Op itself, and all that it maps over arrays or holds in an inner graph."""
    yield op
    if core := getattr(op, "scalar_op", None) or getattr(op, "core_op", None):
        yield from ops_within(core)
    if isinstance(op, HasInnerGraph):
        for node in op.fgraph.apply_nodes:
            yield from ops_within(node.op)


def runs_user_code(op: Op) -> bool:
    """Tell whether the Op, or one within it, calls code that a user has written."""
    return any(map(_is_users, map(type, ops_within(op))))


@cache
def _is_users(kind: type) -> bool:
    return issubclass(kind, (*WRAPPERS, CustomDistRV, SimulatorRV)) or any(
        not is_shipped(base, "leapjet") and not _IMPLEMENTATIONS.isdisjoint(vars(base))
        for base in kind.__mro__
    )

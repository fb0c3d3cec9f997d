"""Evaluate one node of a graph in NumPy."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar import ScalarType

from leapjet.backend.precision import widened
from leapjet.errors import DataError, LeapjetError, quoted
from leapjet.lowering.registry import HOST_RULES, inherited
from leapjet.lowering.turns import DEPTH, user_code
from leapjet.lowering.user_ops import runs_user_code


def as_host(variable: Variable, value: Any) -> Any:
    """Convert a variable's value to the host's form: an array of the widened dtype, even if 0-d."""
    if isinstance(value, np.ndarray | np.generic | int | float) and hasattr(variable.type, "dtype"):
        return np.asarray(value, widened(variable.type.dtype))
    return value


def perform(node: Apply, *values: Any) -> list[Any]:
    """Run the Op's own Python implementation, taking turns if it is a user's code."""
    if not runs_user_code(node.op):
        return _perform(node, values)
    # The Op may use JAX, which would otherwise join the trace that is under way.
    with user_code(DEPTH.get()), jax.core.eval_context():
        # The Op may return an array that its next call overwrites.
        return [x.copy() if isinstance(x, np.ndarray) else x for x in _perform(node, values)]


def _perform(node: Apply, values: Sequence[Any]) -> list[Any]:
    inputs = [
        value[()] if isinstance(variable.type, ScalarType) else value
        for variable, value in zip(node.inputs, values, strict=True)
    ]
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.prepare_node(node, None, None, "py")
    node.op.perform(node, inputs, storage)
    return [cell[0] for cell in storage]


def evaluate(node: Apply, *values: Any) -> tuple[Any, ...]:
    """Evaluate a node by its host rule, or else by `perform`. Misfitting data is a `DataError`."""
    own = inherited(HOST_RULES, node.op)
    try:
        with np.errstate(all="ignore"):
            results = as_list(node, own(node, *values)) if own else perform(node, *values)
    except LeapjetError:
        raise
    except (ValueError, IndexError, AssertionError) as error:
        raise misfit(node, error) from error
    return tuple(map(as_host, node.outputs, results))


def as_list(node: Apply, results: Any) -> list[Any]:
    """Turn what a rule returns into a list with one value for each output."""
    several = len(node.outputs) > 1 or isinstance(results, list)
    return list(results) if several else [results]


def source_names(variables: Sequence[Variable]) -> list[str]:
    """List the named inputs of the graph that these variables are computed from."""
    named = [variable for variable in ancestors(variables) if variable.name and not variable.owner]
    return sorted({v.name for v in named if not (isinstance(v, Constant) and np.ndim(v.data) == 0)})


def misfit(node: Apply, error: Exception) -> DataError:
    """Make the error that tells the user which data a node has failed on."""
    names = source_names(node.inputs)
    place = f" on values from {quoted(names)}" if names else ""
    return DataError(
        f"{node.op} failed{place}: {str(error).rstrip('.')}.\n"
        "Check their shapes and values; pm.set_data must resize all data of one dimension together."
    )

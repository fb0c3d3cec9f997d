"""Partial evaluation of a graph: what is known is computed on the host, and the rest is traced."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import toposort

from leapjet.backend.precision import FLOAT64, Precision, narrowed
from leapjet.errors import LeapjetError, quoted
from leapjet.lowering import host, rows
from leapjet.lowering.registry import RULES, OpWithoutRule, Rule, foreign_rule, inherited
from leapjet.lowering.tape import Tape
from leapjet.lowering.ties import compared_at_ties
from leapjet.lowering.user_ops import runs_user_code
from leapjet.lowering.values import Datum, NeedsValue, Packed, Stepwise, Value, compact, is_traced

# A constant with more entries is an argument, so that compile time does not grow with the data.
LARGEST_LITERAL = 32


class Walk:
    """A walk holds the state of one trace. Without a tape, all that is not traced is known.

    `argument(datum, dtype)` gives the traced array by which the program receives a datum.
    """

    def __init__(
        self,
        precision: Precision = FLOAT64,
        tape: Tape | None = None,
        argument: Callable[[Datum, np.dtype], jax.Array] | None = None,
    ) -> None:
        self.precision = precision
        self.platform = precision.platform
        self.errors: list[LeapjetError] = []
        self.fault: jax.Array | None = None
        """This is 0 on the device while all is well, or else 1 plus a position in `errors`."""
        self.callbacks: list[str] = []
        self.cost = 0
        """The cost counts the array entries computed on the device, so no clock enters it."""
        self.conditional = False
        """This is set while the walk is inside a branch that the device may not take."""
        self._tape = tape
        self._argument = argument
        self._derived: dict[Hashable, tuple[Value, Sequence[Value]]] = {}
        self._constants: dict[Constant, Value] = {}
        self._orders: dict[int, tuple[FunctionGraph, list[Apply], set[Any], set[Apply]]] = {}
        self._mixing = precision.is_mixed

    def run(self, graph: FunctionGraph, values: Sequence[Value]) -> list[Value]:
        """Compute the graph's outputs from the `values` of its inputs, node by node."""
        if id(graph) not in self._orders:
            nodes = list(toposort(graph.outputs, graph.inputs))
            delicate = rows.before_factorisation(nodes) if self._mixing else set()
            self._orders[id(graph)] = graph, nodes, compared_at_ties(nodes), delicate
        _, nodes, pinned, delicate = self._orders[id(graph)]
        found = dict(zip(graph.inputs, values, strict=True))

        def value(variable: Variable) -> Value:
            return found[variable] if variable in found else self._constant(variable)

        for node in nodes:
            if self._mixing:
                results = self._apply_mixed(node, [*map(value, node.inputs)], node in delicate)
            else:
                results = self.visit(node, value)
            for output, result in zip(node.outputs, results, strict=True):
                once = output in pinned and isinstance(result, jax.Array)
                found[output] = lax.optimization_barrier(result) if once else result
        return [*map(value, graph.outputs)]

    def visit(self, node: Apply, value: Callable[[Variable], Value]) -> list[Value]:
        """Compute one node of a graph, where `value` gives that of any variable before it."""
        return self.apply(node, [*map(value, node.inputs)])

    def _apply_mixed(self, node: Apply, values: Sequence[Value], delicate: bool) -> list[Value]:
        """Apply a node in float32 if it works on rows. A loop's body stays in float64."""
        outer = self.precision
        self._mixing = isinstance(node.op, OpFromGraph) and not delicate
        if not delicate and rows.works_on_rows(node, values):
            self.precision = outer.on_rows()
        try:
            return self.apply(node, values)
        finally:
            self.precision, self._mixing = outer, True

    def apply(self, node: Apply, values: Sequence[Value]) -> list[Value]:
        """Compute one node's outputs, by its rule or on the host, in the precision's dtypes."""
        rule = foreign_rule(node.op) or inherited(RULES, node.op)
        if not (rule and rule.raw) and not any(map(is_traced, values)):
            return self.on_host(node, values)
        try:
            results = host.as_list(node, self._follow(rule or RULES[OpWithoutRule], node, values))
        except NeedsValue as error:
            if error.args:
                raise
            raise _needs_value(node, values) from None
        except LeapjetError:
            raise
        except (ValueError, TypeError, IndexError) as error:
            raise host.misfit(node, error) from None
        self.cost += sum(result.size for result in results if isinstance(result, jax.Array))
        return [*map(self._conform, node.outputs, results)]

    def _follow(self, rule: Rule, node: Apply, values: Sequence[Value]) -> Any:
        if rule.traced_only and not any(map(is_traced, values)):
            return self.on_host(node, values)
        if rule.raw:
            return rule.function(self, node, *values)
        known = range(len(values))[rule.known] if isinstance(rule.known, slice) else rule.known
        return rule.function(
            node, *(self.known(v) if i in known else self.array(v) for i, v in enumerate(values))
        )

    def _conform(self, variable: Variable, result: Value) -> Value:
        if not isinstance(getattr(variable.type, "dtype", None), str):
            return result
        if not isinstance(result, jax.Array):
            return host.as_host(variable, result)
        dtype = self.precision.dtype(variable.type.dtype)
        return result if result.dtype == dtype and not result.weak_type else result.astype(dtype)

    def on_host(self, node: Apply, values: Sequence[Value]) -> list[Value]:
        """Evaluate a node in NumPy, as a step that is repeated for new data."""
        volatile = self._tape is not None and runs_user_code(node.op)
        results = self.derive(host.evaluate, node, *values, volatile=volatile)
        return [self.derive(operator.getitem, results, i) for i in range(len(node.outputs))]

    def derive(self, function: Callable[..., Any], *values: Value, volatile: bool = False) -> Value:
        """Run `function` of known values and data on the host, once for each data set.

        It receives and returns NumPy values, and may raise to refuse the data. A `volatile`
        function runs again whenever the program is bound, whether or not the data has changed.
        """
        if self._tape is None:
            return function(*values)
        if not volatile and not any(isinstance(value, Datum) for value in values):
            return self._hold(function(*values), frozenset())
        key = (function, *map(_identity, values))
        if key not in self._derived:
            result = function(*(v.value if isinstance(v, Datum) else v for v in values))
            # Holding `values` keeps the identities in the key from being reused.
            self._derived[key] = self._tape.result(function, values, result, volatile), values
        return self._derived[key][0]

    def _constant(self, variable: Constant) -> Value:
        if variable not in self._constants:
            value = self.precision.constant(host.as_host(variable, variable.data))
            names = frozenset([variable.name] if variable.name else [])
            self._constants[variable] = self._hold(value, names)
        return self._constants[variable]

    def _hold(self, value: Any, names: frozenset[str]) -> Value:
        large = isinstance(value, np.ndarray) and compact(value).size > LARGEST_LITERAL
        if self._tape is not None and (large or scipy.sparse.issparse(value)):
            return self._tape.constant(value, names)
        return value

    def known(self, value: Value) -> Any:
        """Return the value itself, for use in a shape. Data that changes it gets a new trace.

        A value that exists only on the device raises `NeedsValue`.
        """
        if isinstance(value, Stepwise):
            distinct = self.known(self.derive(_distinct_rows, value.series))
            if len(distinct) == 1:
                return distinct[0, ...]
        if is_traced(value):
            raise NeedsValue
        return self._tape.read(value) if self._tape and isinstance(value, Datum) else value

    def array(self, value: Value) -> Any:
        """Return the value as JAX functions take it. A sparse matrix becomes a dense one."""
        if isinstance(value, Packed):
            return value.unpacked()
        if isinstance(value, Stepwise):
            series = self.array(value.series)
            return lax.dynamic_index_in_dim(
                series, value.step, 0, False, allow_negative_indices=False
            )
        if isinstance(value, jax.Array):
            real = jnp.issubdtype(value.dtype, jnp.inexact)
            dtype = self.precision.dtype(value.dtype) if real else value.dtype
            return value if value.dtype == dtype else value.astype(dtype)
        held = value.value if isinstance(value, Datum) else value
        if scipy.sparse.issparse(held):
            return self.array(self.derive(_dense, value))
        if not isinstance(held, np.ndarray):
            return self.known(value) if isinstance(value, Datum) else value
        dtype = self.precision.dtype(held.dtype)
        if isinstance(value, Datum) and self._argument:
            entries: Any = self._argument(value, dtype)
        else:
            entries = _literal(compact(held), dtype)
        if entries.shape == held.shape:
            return entries
        small = isinstance(entries, np.ndarray) and math.prod(held.shape) <= LARGEST_LITERAL
        return (np if small else jnp).broadcast_to(entries, held.shape)

    def require(self, holds: jax.Array, error: LeapjetError) -> None:
        """Add a check on traced values. The program's caller raises `error` if it fails."""
        self.errors.append(error)
        self.absorb(jnp.where(jnp.all(holds), np.int32(0), np.int32(len(self.errors))))

    def absorb(self, faults: jax.Array | None) -> None:
        """Take in the faults of a `nested` function. The earliest check to fail is kept."""
        if faults is not None:
            fault = jnp.max(faults, initial=0) if jnp.ndim(faults) else faults
            self.fault = fault if self.fault is None else jnp.where(self.fault, self.fault, fault)

    def nested[T](
        self, function: Callable[..., T], times: int = 1
    ) -> Callable[..., tuple[T, jax.Array | None]]:
        """Wrap `function` as the body of a JAX loop, branch or map, which also returns its fault.

        Its cost counts `times` times. The caller passes the fault to `absorb`.
        """

        def body(*arguments: Any) -> tuple[T, jax.Array | None]:
            fault, cost = self.fault, self.cost
            self.fault, self.cost = None, 0
            try:
                return function(*arguments), self.fault
            finally:
                self.fault, self.cost = fault, cost + times * self.cost

        return body


def _identity(value: Value) -> object:
    if isinstance(value, np.ndarray) and value.size <= LARGEST_LITERAL:
        return value.dtype, value.shape, value.tobytes()
    return (type(value), value) if isinstance(value, int | str) else id(value)


def _literal(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert a constant to the device's dtype, without rounding a guard such as 1e-300 to zero."""
    result = narrowed(value, dtype)
    if dtype != np.float32:
        return result
    lost = (np.abs(result) < np.finfo(dtype).tiny) & (value != 0)
    return np.where(lost, np.copysign(np.finfo(dtype).tiny, result), result)


def _distinct_rows(series: np.ndarray) -> np.ndarray:
    return np.unique(series, axis=0)


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray()


def _needs_value(node: Apply, values: Sequence[Value]) -> NeedsValue:
    traced = [v for v, value in zip(node.inputs, values, strict=True) if is_traced(value)]
    counts = [v for v in traced if np.dtype(getattr(v.type, "dtype", float)).kind in "biu"]
    names = host.source_names(counts or traced)
    source = f"the value of {quoted(names)}" if names else "a value"
    return NeedsValue(
        f"The shape of {node.op} depends on {source}"
        " that varies on the device, and JAX programs have fixed shapes.\n"
        "Compute all entries and choose among them with pt.where, or take the size from data."
    )

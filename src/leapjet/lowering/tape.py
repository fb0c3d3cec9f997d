"""Record the host work behind one trace, so that it can be repeated on new data.

A trace is valid for any data on which every step gives the same shape, and every step whose value
the trace has read gives the same value. `Tape.replay` finds out, and gives the new arguments.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from leapjet.lowering.values import Datum, Value, compact


class _Reference(NamedTuple):
    number: int


@dataclass
class _Step:
    function: Callable[..., Any] | None
    arguments: tuple[Any, ...]
    form: object
    constant: Any = None
    read: Any = None


def _form(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, compact(value).shape
    if scipy.sparse.issparse(value):
        return value.shape, value.dtype, value.format
    return type(value)


def same(a: Any, b: Any) -> bool:
    """Tell whether two host values are equal. Floats must have the same bits, so -0.0 is not 0."""
    if _form(a) != _form(b):
        return False
    if scipy.sparse.issparse(a):
        return all(
            same(getattr(a, part), getattr(b, part)) for part in ("data", "indices", "indptr")
        )
    if isinstance(a, np.ndarray):
        if a.dtype.kind == "c":
            return same(a.real, b.real) and same(a.imag, b.imag)
        bits = f"u{a.itemsize}" if a.dtype.kind == "f" else a.dtype
        return np.array_equal(a.view(bits), b.view(bits))
    return bool(a == b)


class Tape:
    """A tape lists the steps by which the host turns data into the arguments of a trace."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self.volatile = False
        """This is set if a step runs a user's code, which may answer differently each time."""

    def _append(self, step: _Step, value: Any, names: frozenset[str], fixed: bool) -> Datum:
        self._steps.append(step)
        return Datum(value, len(self._steps) - 1, names, fixed)

    def source(self, value: Any, name: str | None) -> Datum:
        """Record a data input. All of them come first, in the order that `replay` takes them."""
        names = frozenset([name] if name else [])
        return self._append(_Step(None, (), _form(value)), value, names, fixed=False)

    def constant(self, value: Any, names: frozenset[str]) -> Datum:
        """Record a value that no data can change."""
        return self._append(_Step(None, (), _form(value), value), value, names, fixed=True)

    def result(
        self, function: Callable[..., Any], arguments: Sequence[Value], value: Any, volatile: bool
    ) -> Datum:
        """Record that `function(*arguments)` gave `value`. A `volatile` step is always repeated."""
        self.volatile |= volatile
        data = [argument for argument in arguments if isinstance(argument, Datum)]
        names = frozenset[str]().union(*(datum.names for datum in data))
        if not volatile and all(datum.fixed for datum in data):
            return self.constant(value, names)
        slots = tuple(_Reference(a.slot) if isinstance(a, Datum) else a for a in arguments)
        return self._append(_Step(function, slots, _form(value)), value, names, fixed=False)

    def read(self, datum: Datum) -> Any:
        """Return the datum's value. From here on the trace holds only for data that gives it."""
        if not datum.fixed:
            self._steps[datum.slot].read = datum.value
        return datum.value

    def replay(self, sources: Sequence[Any]) -> list[Any] | None:
        """Compute every slot's value for these inputs, or give None if the trace does not hold."""
        values: list[Any] = []
        for number, step in enumerate(self._steps):
            if step.function is not None:
                value = step.function(
                    *(values[a.number] if isinstance(a, _Reference) else a for a in step.arguments)
                )
            else:
                value = sources[number] if number < len(sources) else step.constant
            if _form(value) != step.form or not (step.read is None or same(value, step.read)):
                return None
            values.append(value)
        return values

"""Trace a graph for given shapes, and bind the trace to given data."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import set_current_trace, take_current_trace
from pytensor.graph.fg import FunctionGraph

from leapjet.backend.cache import ExecutableCache
from leapjet.backend.precision import Precision, narrowed
from leapjet.errors import LeapjetError
from leapjet.lowering import callbacks, host
from leapjet.lowering.content import content_of
from leapjet.lowering.recurrences import count_turns
from leapjet.lowering.slices import SlicingWalk
from leapjet.lowering.tape import Tape, same
from leapjet.lowering.turns import DEPTH, GRAPH_WORK
from leapjet.lowering.values import Datum, compact
from leapjet.lowering.walk import Walk

# Traces kept for one graph. Each holds its executables, so this bounds memory over many refits.
KEPT_TRACES = 8


class Slot(NamedTuple):
    """A slot says where on the tape an argument comes from, and the dtype that it is passed in."""

    number: int
    dtype: np.dtype
    names: frozenset[str]


@dataclass(eq=False)
class TracedFunction:
    """This is a graph as a pure JAX function, valid for all data that its tape accepts."""

    call: Callable[..., tuple[list[jax.Array], jax.Array | None]]
    """`call(arguments, *traced_inputs)` gives the outputs, and the fault if anything is checked."""
    outputs: list[jax.ShapeDtypeStruct]
    errors: list[LeapjetError]
    callbacks: list[str]
    cost: int
    turns: int
    """The turns that its loops take one after another."""
    tape: Tape
    slots: list[Slot]
    signature: tuple[jax.ShapeDtypeStruct | None, ...]
    """It holds the form of each input of the graph, or None for one that is data."""
    depth: int
    """Its callbacks take their turns at this depth: see `turns.user_code`."""
    content: Hashable
    """This is equal for traces whose `call` computes the same, whatever model they come from."""

    def __post_init__(self) -> None:
        # Callers keep here what they have compiled from this trace.
        self.executables = ExecutableCache(self.content)

    @cached_property
    def jitted(self) -> Callable[..., list[jax.Array]]:
        """Return `call` under `jit`, with flat arguments and a flat list of results."""
        count, call = len(self.slots), self.call
        return jax.jit(lambda *flat: jax.tree.leaves(call(flat[:count], *flat[count:])))

    def serves(self, signature: Hashable) -> bool:
        """Tell whether the trace was made for these forms, and at the present depth."""
        return self.signature == signature and self.depth == DEPTH.get()

    def raise_for(self, faults: jax.Array | np.ndarray | None) -> None:
        """Raise the error that the largest of the fault codes stands for, unless all are 0."""
        if faults is not None and (code := int(np.asarray(faults).max(initial=0))):
            error = self.errors[code - 1]
            raise type(error)(*error.args)


@dataclass(eq=False)
class BoundFunction:
    """This is a trace together with the arguments that it needs for one data set."""

    trace: TracedFunction
    arguments: list[np.ndarray]
    data: list[Any]
    precision: Precision
    verdicts: dict[str, bool | None] = field(default_factory=dict)
    """Callers keep here the outcomes of the checks that they have made on this data."""
    _placed: dict[jax.Device | None, list[jax.Array]] = field(default_factory=dict)

    def on(self, device: jax.Device | None) -> list[jax.Array]:
        """Return the arguments on the device. They are copied there only once."""
        if device not in self._placed:
            with self.precision.scope(), jax.ensure_compile_time_eval():
                placed = jax.device_put({id(array): array for array in self.arguments}, device)
            self._placed[device] = [placed[id(array)] for array in self.arguments]
        return self._placed[device]


class Program:
    """A program holds a rewritten graph, and the traces made of it so far."""

    def __init__(
        self,
        graph: FunctionGraph,
        precision: Precision,
        warned: set[str] | None = None,
        slices: bool = False,
    ) -> None:
        self._walk = SlicingWalk if slices else Walk
        self.graph = graph
        self.precision = precision
        self._warned = set() if warned is None else warned
        """The user has been told of these Python Ops. The programs of one model share the set."""
        self._traces: list[TracedFunction] = []
        self._latest: BoundFunction | None = None

    def bind(self, inputs: Sequence[Any]) -> BoundFunction:
        """Find or make a trace for these inputs, and compute its arguments from the data.

        Each input is a `ShapeDtypeStruct`, to be traced, or a host value, which is data.
        """
        signature = tuple(value if _is_abstract(value) else None for value in inputs)
        data = [
            host.as_host(variable, value)
            for variable, value in zip(self.graph.inputs, inputs, strict=True)
            if not _is_abstract(value)
        ]
        with GRAPH_WORK:
            latest = self._latest
            serves = latest and latest.trace.serves(signature)
            if latest and not (serves and all(map(same, data, latest.data))):
                latest = None
            if latest and not latest.trace.tape.volatile:
                return latest
            # A copy, since the user may change an array in place.
            data = [value.copy() if hasattr(value, "copy") else value for value in data]
            trace, values = self._find(signature, data) or self._trace(signature, data)
            self._traces = [trace, *(t for t in self._traces if t is not trace)][:KEPT_TRACES]
            arguments = _arguments(values, trace.slots)
            if latest and latest.trace is trace and all(map(same, arguments, latest.arguments)):
                return latest
            self._latest = BoundFunction(trace, arguments, data, self.precision)
            return self._latest

    def _find(
        self, signature: Hashable, data: list[Any]
    ) -> tuple[TracedFunction, list[Any]] | None:
        for trace in self._traces:
            if trace.serves(signature) and (values := trace.tape.replay(data)) is not None:
                return trace, [values[slot.number] for slot in trace.slots]
        return None

    def _trace(
        self, signature: tuple[jax.ShapeDtypeStruct | None, ...], data: list[Any]
    ) -> tuple[TracedFunction, list[Any]]:
        tape = Tape()
        remaining = iter(data)
        sources = [
            tape.source(next(remaining), variable.name) if form is None else None
            for variable, form in zip(self.graph.inputs, signature, strict=True)
        ]
        stand_ins: dict[tuple[Datum, np.dtype], jax.Array] = {}
        made: list[Any] = []

        # Which data the program needs shows only as the walk goes. So each datum is given a
        # stand-in from an enclosing trace, and those that the walk uses come out as the constants
        # of its jaxpr, where real arguments can be put in their place.
        def enclosing(seed: jax.Array) -> None:
            with take_current_trace() as outer:
                pass

            def stand_in(datum: Datum, dtype: np.dtype) -> jax.Array:
                if (datum, dtype) not in stand_ins:
                    with set_current_trace(outer):
                        entry = lax.convert_element_type(seed, dtype)[None]
                        whole = lax.broadcast(entry, compact(datum.value).shape)
                        stand_ins[datum, dtype] = whole[..., 0]
                return stand_ins[datum, dtype]

            walk = self._walk(self.precision, tape, stand_in)

            def body(*traced: jax.Array) -> Any:
                given = iter(traced)
                values = [source or next(given) for source in sources]
                return [walk.array(output) for output in walk.run(self.graph, values)], walk.fault

            forms = [form for form in signature if form is not None]
            made.extend([walk, *jax.make_jaxpr(body, return_shape=True)(*forms)])

        with self.precision.scope():
            jax.make_jaxpr(enclosing)(np.int8(0))
        walk, closed, shapes = made
        callbacks.warn_of(walk.callbacks, self._warned)
        by_identity = {id(array): use for use, array in stand_ins.items()}
        used = [by_identity.get(id(constant)) for constant in closed.consts]
        literals = [None if use else c for use, c in zip(used, closed.consts, strict=True)]
        jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)

        def call(arguments: Sequence[jax.Array], *traced: jax.Array) -> Any:
            given = iter(arguments)
            constants = [next(given) if literal is None else literal for literal in literals]
            return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, constants, *traced))

        needed = [use for use in used if use]
        slots = [Slot(datum.slot, dtype, datum.names) for datum, dtype in needed]
        trace = TracedFunction(
            call,
            shapes[0],
            walk.errors,
            walk.callbacks,
            walk.cost,
            count_turns(jaxpr),
            tape,
            slots,
            signature,
            DEPTH.get(),
            content_of(jaxpr, literals, str(structure), self.precision.name),
        )
        return trace, [datum.value for datum, _ in needed]


def _arguments(values: Sequence[np.ndarray], slots: Sequence[Slot]) -> list[np.ndarray]:
    """Convert the values to their slots' dtypes. Equal views of one memory become one array."""
    made: dict[Hashable, np.ndarray] = {}
    arguments = []
    for value, slot in zip(map(compact, values), slots, strict=True):
        view = (value.ctypes.data, value.shape, value.strides, value.dtype, slot.dtype)
        if view not in made:
            made[view] = narrowed(value, slot.dtype, slot.names)
        arguments.append(made[view])
    return arguments


def _is_abstract(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)

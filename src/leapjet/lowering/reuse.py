"""Memoise the rewriting of graphs, to spare an equal graph of another model that work.

A graph is written down as a listing: its leaves, with the bytes of each constant, and then its
nodes in order. Listings are compared whole and not by a digest. They hold no variable of a model
and no value of a `pm.Data`, so a graph that is built from one reads the new model's own.

A graph with anything that a listing cannot hold exactly, such as a user's Op, is not remembered.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import pytensor
from cachetools import LRUCache
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.graph.type import Type
from pytensor.scalar.basic import Composite
from pytensor.scalar.loop import ScalarLoop
from pytensor.scan.op import Scan, ScanInfo
from pytensor.tensor.random.type import RandomType

from leapjet.backend.upstream.pytensor import DERIVED_IN_OPS, FACTS_OF_CONSTANTS
from leapjet.lowering.turns import GRAPH_WORK
from leapjet.lowering.user_ops import is_shipped, runs_user_code
from leapjet.lowering.values import compact

# A fit takes three listings, and three more for each latent variable.
KEPT_LISTINGS = 128
# All listings together hold no more than this of constants, and one alone an eighth of it.
KEPT_BYTES = 32 * 2**20

_NUMBERS_AND_TEXT = (type(None), int, str, float, complex, np.dtype)

type _Tags = tuple[tuple[str, Any], ...]


class _NotListable(Exception):
    """The graph holds something that cannot be compared exactly, or too much data."""


class _Form(NamedTuple):
    """All of a variable but its value. Its tags may tell a rewrite that a matrix is triangular."""

    kind: type
    type: Type
    name: str | None
    tags: _Tags


class _Array(NamedTuple):
    """A copy of a constant's value, in which entries that are broadcast appear once."""

    content: bytes
    dtype: np.dtype
    order: Any
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]


class _Leaf(NamedTuple):
    form: _Form
    value: _Array | Constant | None


class _Node(NamedTuple):
    op: Op
    state: Hashable
    tags: _Tags
    inputs: tuple[int, ...]
    outputs: tuple[_Form, ...]


class _Listing(NamedTuple):
    """Variables are numbered in the order in which the entries bring them in."""

    entries: tuple[_Leaf | _Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    size: int


def _new_cache() -> LRUCache[tuple[Hashable, _Listing], tuple[_Listing, int]]:
    """Each entry has its bytes beside it, and counts as a share of the room at least."""
    return LRUCache(KEPT_BYTES, lambda entry: max(entry[1], KEPT_BYTES // KEPT_LISTINGS))


_remembered = _new_cache()


def remembered(
    purpose: Hashable,
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    build: Callable[[], FunctionGraph],
) -> FunctionGraph:
    """Return the graph that `build` makes, or an equal one without calling it.

    What `build` makes must depend on nothing but `purpose` and the graph from `inputs` to
    `outputs`, and in particular not on the value of a shared variable.
    """
    with GRAPH_WORK:
        reader = _Reader()
        source = reader.attempt(inputs, outputs)
        if source is None:
            return build()
        key = (purpose, pytensor.config.floatX, pytensor.config.cast_policy), source
        listing, _ = _remembered.pop(key, (None, 0))
        graph = _rebuilt(listing, reader.leaves) if listing else None
        # An inner graph's constants may be a user's own arrays, which can change in place.
        if graph is None or _result(graph, reader.leaves) != listing:
            graph = build()
            listing = _result(graph, reader.leaves)
        if listing:
            _remembered[key] = listing, source.size + listing.size
        return graph


def _result(graph: FunctionGraph, leaves: Sequence[Variable]) -> _Listing | None:
    """List a graph that was made from these leaves, and has no others but new constants."""
    reader = _Reader(leaves)
    listing = reader.attempt(graph.inputs, graph.outputs)
    return listing if all(isinstance(leaf, Constant) for leaf in reader.leaves) else None


def _rebuilt(listing: _Listing, leaves: Sequence[Variable]) -> FunctionGraph:
    variables = list(leaves)
    for entry in listing.entries:
        if isinstance(entry, _Node):
            outputs = [_tagged(form.type(name=form.name), form.tags) for form in entry.outputs]
            _tagged(Apply(entry.op, [variables[i] for i in entry.inputs], outputs), entry.tags)
            variables += outputs
        elif isinstance(held := entry.value, _Array):
            form, flat = entry.form, np.frombuffer(held.content, held.dtype).copy()
            value = flat.reshape(held.stored_shape, order=held.order)
            value = value if value.shape == held.shape else np.broadcast_to(value, held.shape)
            variables.append(_tagged(form.kind(form.type, value, name=form.name), form.tags))
        else:
            variables.append(entry.value)
    inputs, outputs = ([variables[i] for i in part] for part in (listing.inputs, listing.outputs))
    return FunctionGraph(inputs, outputs, clone=False)


def _tagged(owner: Any, tags: _Tags) -> Any:
    vars(owner.tag).update(tags)
    return owner


class _Reader:
    """Writes the listing of one graph, in which the variables `known` are numbered beforehand."""

    def __init__(self, known: Sequence[Variable] = ()) -> None:
        self.leaves: list[Variable] = []
        self._numbers = {variable: number for number, variable in enumerate(known)}
        self._entries: list[_Leaf | _Node] = []
        self._states: dict[int, Hashable] = {}
        self._size = 0

    def attempt(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> _Listing | None:
        try:
            return self._listing(inputs, outputs)
        except _NotListable:
            return None

    def _listing(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> _Listing:
        first = tuple(map(self._number, inputs))
        for node in toposort(outputs, inputs):
            operands = tuple(map(self._number, node.inputs))
            forms = tuple(map(_form, node.outputs))
            state = self._exact(node.op)
            self._entries.append(_Node(node.op, state, _flags(node), operands, forms))
            for output in node.outputs:
                self._add(output)
        last = tuple(map(self._number, outputs))
        return _Listing(tuple(self._entries), first, last, self._size)

    def _add(self, variable: Variable) -> None:
        if variable in self._numbers:
            raise _NotListable
        self._numbers[variable] = len(self._numbers)

    def _number(self, variable: Variable) -> int:
        if variable not in self._numbers:
            if variable.owner or isinstance(variable.type, RandomType):
                raise _NotListable
            value = None
            if isinstance(variable, Constant):
                value = variable if variable.data is None else self._array(variable.data)
            self._entries.append(_Leaf(_form(variable), value))
            self.leaves.append(variable)
            self._add(variable)
        return self._numbers[variable]

    def _array(self, value: Any) -> _Array:
        if not (type(value) is np.ndarray or isinstance(value, np.generic)):
            raise _NotListable
        stored = compact(np.asarray(value))
        self._grow(stored.nbytes)
        if stored.dtype.kind not in "biufc":
            raise _NotListable
        order: Any = "F" if np.isfortran(stored) else "C"
        return _Array(stored.tobytes(order), stored.dtype, order, stored.shape, value.shape)

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > KEPT_BYTES // 8:
            raise _NotListable

    def _state(self, op: Op) -> tuple[Any, ...]:
        """List an Op's attributes, since its `==` may leave out some, as for a scaled gradient."""
        if not is_shipped(type(op), "leapjet") or runs_user_code(op):
            raise _NotListable
        names = [name for name in vars(op) if name[0] != "_"]
        names += getattr(op, "__props__", ())
        state = {name: getattr(op, name) for name in names if name not in DERIVED_IN_OPS}
        inner = None
        if isinstance(op, HasInnerGraph):
            if not isinstance(op, Scan | OpFromGraph | Composite | ScalarLoop):
                raise _NotListable
            if isinstance(op, OpFromGraph):
                state["connections"] = OpFromGraph.connection_pattern(op, None)
            inner = _Reader()._listing(op.fgraph.inputs, op.fgraph.outputs)
            self._grow(inner.size)
        return type(op), tuple(state), self._exact([*state.values()]), inner

    def _exact(self, value: Any) -> Hashable:
        # Asking whether a value is an Op or a type is slow where it is not, so those come last.
        if isinstance(value, _NUMBERS_AND_TEXT):
            return repr(value)
        match value:
            case tuple() | list():
                return tuple(map(self._exact, value))
            case Mapping():
                return Mapping, self._exact([*value.items()])
            case slice():
                return slice, self._exact([value.start, value.stop, value.step])
            case np.generic():
                return self._array(value)
            case FunctionType() if value.__module__.startswith("leapjet."):
                return value
            case type() if is_shipped(value, "leapjet", "builtins"):
                return value
            case Op():
                if id(value) not in self._states:
                    self._states[id(value)] = value, self._state(value)
                return self._states[id(value)]
            case ScanInfo() | Type():
                return value
        raise _NotListable


def _form(variable: Variable) -> _Form:
    tags = _flags(variable)
    if isinstance(variable, Constant):
        tags = tuple(tag for tag in tags if not tag[0].startswith(FACTS_OF_CONSTANTS))
    return _Form(type(variable), variable.type, variable.name, tags)


def _flags(owner: Variable | Apply) -> _Tags:
    """List the tags that are flags. The others record where it came from, or hold a kernel."""
    return tuple(tag for tag in vars(owner.tag).items() if isinstance(tag[1], int | np.bool_))

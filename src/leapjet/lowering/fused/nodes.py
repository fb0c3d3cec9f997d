"""The loop's intermediate representation: a row's arithmetic, without common subexpressions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


def _on_bits(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: operation(*(np.asarray(x, float).view(np.uint64) for x in xs)).view(float)


ON_HOST: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "copysign": np.copysign,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "select": np.where,
    "add_bits": _on_bits(np.add),
    "and_bits": _on_bits(np.bitwise_and),
    "or_bits": _on_bits(np.bitwise_or),
    "sub_bits": _on_bits(np.subtract),
    # These move the lowest 12 bits into the places of the sign and exponent, and back.
    "to_exponent": _on_bits(lambda x: x << np.uint64(52)),
    "from_exponent": _on_bits(lambda x: x >> np.uint64(52)),
    "index": lambda x: np.asarray(x).astype(np.int32),
}
"""What each operation means. One whose operands are all data or constants is done on the host."""
_BOOLEAN = frozenset({"lt", "le", "eq", "ne", "and", "or", "xor"})
_COMMUTATIVE = frozenset({"add", "mul", "eq", "ne", "and", "or", "xor"})

type Operand = Node | float | bool


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One value of a row.

    Besides the operations in `ON_HOST`, there are these, with what `detail` holds for each.

    - "constant": the value.
    - "entry": a table, which is an array computed outside the loop, and an offset in it. An operand
      is an index that is added to the offset.
    - "column": a function from the data and the shape of the rows to a value for each row.
    - "library": the name of a function of C's mathematical library.
    """

    graph: Graph
    number: int
    op: str
    operands: tuple[Node, ...]
    detail: Any
    is_boolean: bool
    columns: frozenset[Node]
    """The columns that it depends on. Two stand for any larger number."""
    tables: frozenset[Any]
    is_known: bool
    """Whether the host computes it, from data and constants alone."""

    @property
    def is_data(self) -> bool:
        """Tell whether the loop reads this value from the packed data."""
        return self.is_known and bool(self.columns)

    @property
    def is_switch(self) -> bool:
        """Tell whether this is a boolean from outside the loop, and the same for all rows."""
        if self.op != "ne" or self.columns:
            return False
        return self.operands[0].op == "entry" and self.operands[1].equals(0)

    def equals(self, value: float) -> bool:
        """Tell whether this is a constant of that value."""
        return self.op == "constant" and self.detail == value

    def then(self, op: str, *others: Operand) -> Node:
        """Apply an operation whose first operand is this node."""
        return self.graph.apply(op, self, *others)

    def __add__(self, other: Operand) -> Node:
        return self.then("add", other)

    def __sub__(self, other: Operand) -> Node:
        return self.then("sub", other)

    def __mul__(self, other: Operand) -> Node:
        return self.then("mul", other)

    def __truediv__(self, other: Operand) -> Node:
        return self.then("div", other)

    def __rsub__(self, other: Operand) -> Node:
        return self.graph.apply("sub", other, self)

    def __rtruediv__(self, other: Operand) -> Node:
        return self.graph.apply("div", other, self)

    def __neg__(self) -> Node:
        return self.then("neg")

    def __abs__(self) -> Node:
        return self.then("abs")

    def __lt__(self, other: Operand) -> Node:
        return self.then("lt", other)

    def __le__(self, other: Operand) -> Node:
        return self.then("le", other)

    def __gt__(self, other: Operand) -> Node:
        return self.graph.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return self.graph.apply("le", other, self)

    def __and__(self, other: Operand) -> Node:
        return self.then("and", other)

    def __or__(self, other: Operand) -> Node:
        return self.then("or", other)

    def __invert__(self) -> Node:
        return self.then("xor", True)


class Graph:
    """This makes nodes, and gives the same node for the same operation on the same operands."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self.fractions: set[Node] = set()
        """These nodes are known to lie between 0 and 1, unless they are NaN."""

    def __len__(self) -> int:
        return len(self._nodes)

    def constant(self, value: Any) -> Node:
        """Make a number or a boolean."""
        is_boolean = np.asarray(value).dtype == bool
        value = bool(value) if is_boolean else float(value)
        # Equality would confuse 0 with -0, and tell NaN from itself.
        key = (is_boolean, struct.pack("d", value))
        return self._made(key, "constant", (), value, is_boolean)

    def column(self, source: Hashable, is_boolean: bool = False) -> Node:
        """Make a value that differs between rows, and is known on the host."""
        return self._made(source, "column", (), source, is_boolean)

    def entry(self, table: Hashable, offset: int, index: Node | None = None) -> Node:
        """Read a table at `offset`, plus the whole number `index` if there is one."""
        if index is not None and index.op == "constant":
            offset, index = offset + int(index.detail), None
        operands = () if index is None else (index.then("index"),)
        return self._made((table, offset), "entry", operands, (table, offset), False)

    def library(self, name: str, *operands: Node) -> Node:
        """Call a function of C's library, for one row at a time."""
        return self._made(name, "library", operands, name, False)

    def apply(self, op: str, *given: Operand) -> Node:
        """Apply an operation. A simplification changes at most the sign of a zero."""
        operands = tuple(x if isinstance(x, Node) else self.constant(x) for x in given)
        if all(x.op == "constant" for x in operands):
            with np.errstate(all="ignore"):
                return self.constant(ON_HOST[op](*(np.asarray(x.detail) for x in operands)))
        if op in _COMMUTATIVE:
            operands = tuple(sorted(operands, key=lambda x: (x.op == "constant", x.number)))
        is_boolean = op in _BOOLEAN or (op == "select" and operands[1].is_boolean)
        return _simpler(op, *operands) or self._made(None, op, operands, None, is_boolean)

    def _made(
        self, name: Hashable, op: str, operands: tuple[Node, ...], detail: Any, is_boolean: bool
    ) -> Node:
        key = (op, name, operands)
        if key not in self._nodes:
            columns = frozenset[Node]().union(*(x.columns for x in operands))
            if len(columns) > 2:
                columns = frozenset(list(columns)[:2])
            own = detail[:1] if op == "entry" else ()
            tables = frozenset(own).union(*(x.tables for x in operands))
            is_known = op not in ("entry", "library") and all(x.is_known for x in operands)
            node = Node(
                self, len(self._nodes), op, operands, detail, is_boolean, columns, tables, is_known
            )
            if op == "column":
                node.columns = frozenset([node])
            self._nodes[key] = node
        return self._nodes[key]


def _simpler(op: str, first: Node, *others: Node) -> Node | None:
    match op, others:
        case "mul" | "div", [factor] if factor.equals(1):
            return first
        case "mul" | "div", [factor] if factor.equals(-1):
            return -first
        case "neg", [] if first.op == "neg":
            return first.operands[0]
        case "abs", [] if first.op in ("neg", "abs"):
            return abs(first.operands[0])
        case "and" | "or", [other] if other.op == "constant":
            return first if other.detail == (op == "and") else other
        case "xor", [other] if first.op == "xor" and first.operands[1] is other:
            return first.operands[0]
        case "select", [yes, no] if first.op == "constant" or yes is no:
            return yes if first.detail else no
        case "select", [yes, no] if _is_negative(first, no) and yes.op == "neg":
            return abs(no) if yes.operands[0] is no else None
    return None


def _is_negative(condition: Node, x: Node) -> bool:
    return condition.op == "lt" and condition.operands[0] is x and condition.operands[1].equals(0)


def where(condition: Node, yes: Operand, no: Operand) -> Node:
    """Take `yes` where the condition holds, and `no` elsewhere."""
    return condition.then("select", yes, no)


def needed(roots: Iterable[Node], done: set[Node] | None = None) -> list[Node]:
    """List what a loop must compute or read for `roots`, operands first, and add it to `done`."""
    done = set() if done is None else done
    order = []
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            order.append(node)
        elif node not in done:
            done.add(node)
            pending.append((node, True))
            if not node.is_known:
                pending += [(operand, False) for operand in reversed(node.operands)]
    return order

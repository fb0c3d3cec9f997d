"""Write a loop over blocks of rows in LLVM's assembly language, with explicit vectors."""

import itertools
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from leapjet.lowering.fused.nodes import Node, needed
from leapjet.lowering.fused.packing import LINE_BYTES, Layout
from leapjet.lowering.fused.translation import Term

PREFETCH_BYTES = 2**11

_INSTRUCTIONS = {
    **{name: f"f{name}" for name in ("add", "sub", "mul", "div", "neg")},
    **{name: name for name in ("and", "or", "xor")},
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
_INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "rint", "copysign")},
    "abs": "fabs",
    "fma": "fmuladd",
}
_ON_BITS = {
    **{f"{name}_bits": name for name in ("add", "sub", "and", "or")},
    "to_exponent": "shl",
    "from_exponent": "lshr",
}


class Sum(NamedTuple):
    """A term, and where its total starts in the loop's result.

    Without an index, each entry of the total is a whole vector. With one, each lane adds to a copy
    of the total that lies `step` entries further on.
    """

    term: Term
    start: int
    step: int


def rows_text(
    layout: Layout,
    lanes: int,
    tables: Mapping[Any, int],
    n_inputs: int,
    sums: Sequence[Sum],
    stride: int,
) -> str:
    """Write `@rows(data, first, end, inputs, positions, outputs)`, which adds up some blocks.

    For each position there are `n_inputs` numbers, among which `tables` start at the given places.
    Its totals lie `stride` entries after the last one's.
    """
    writer = _Writer(layout, lanes, tables, sums)
    function = writer.function()
    return f"""
{_joined([*sorted(writer.declarations), function])}
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
define internal void
@rows(ptr %data, i64 %first, i64 %end, ptr %inputs, i64 %positions, ptr %outputs) nounwind {{
start:
  br label %position
position:
  %which = phi i64 [0, %start], [%following, %position]
  %in = getelementptr [{n_inputs} x double], ptr %inputs, i64 %which
  %out = getelementptr [{stride} x double], ptr %outputs, i64 %which
  call void @at_position(ptr %data, i64 %first, i64 %end, ptr %in, ptr %out)
  %following = add i64 %which, 1
  %has_positions = icmp ult i64 %following, %positions
  br i1 %has_positions, label %position, label %done
done:
  ret void
}}
"""


def _joined(lines: Sequence[str]) -> str:
    return "\n  ".join(lines)


class _Writer:
    """This writes each operation for all the vectors of a block in turn.

    One vector's operations wait for one another, and meanwhile the processor works on the others.
    """

    def __init__(
        self, layout: Layout, lanes: int, tables: Mapping[Any, int], sums: Sequence[Sum]
    ) -> None:
        self._layout, self._lanes, self._tables, self._sums = layout, lanes, tables, sums
        self._parts = range(layout.width // lanes)
        self._reals, self._booleans = f"<{lanes} x double>", f"<{lanes} x i1>"
        self._names = itertools.count()
        self._lines: list[str] = []
        self._values: dict[Node, list[str]] = {}
        self._kept: dict[Node, list[str]] = {}
        self.declarations: set[str] = set()
        self._slots: list[str] = []
        roots = [x for term, *_ in sums for x in term.roots]
        self._nodes = needed(roots)
        computed = [node for node in self._nodes if not node.is_known]
        self._uses = Counter([*roots, *(x for node in computed for x in node.operands)])
        self._later_uses = set(roots).union(
            *(node.operands for node in computed if not self._is_reused(node))
        )
        # A product whose only use is in a sum is rounded once with it.
        self._products = {
            node: x
            for node in computed
            for x in node.operands
            if node.op in ("add", "sub") and self._is_lone_product(x) and self._is_beside(x, node)
        }
        self._merged = {*self._products.values()} | {
            term.value
            for term, *_ in sums
            if not term.shift and self._is_lone_product(term.value)
            if term.value.columns and not self._is_reused(term.value)
        }

    def function(self) -> str:
        """Write `@at_position(data, first, end, in, out)`, which adds up some blocks."""
        done = {node for node in self._nodes if not node.columns or self._is_reused(node)}
        self._compute([node for node in self._nodes if not node.columns])
        before = self._taken()
        if reused := [node for node in self._nodes if self._is_reused(node)]:
            self._reuse(reused)
        fresh = self._taken()
        for term, start, step in self._sums:
            self._compute(needed(term.roots, done))
            if term.shift:
                self._scatter(term, start + term.offset, step)
            else:
                self._accumulate(term, start + term.offset * self._lanes)
        self._prefetch()
        return f"""
define internal void @at_position(ptr %data, i64 %first, i64 %end, ptr %in, ptr %out)
nounwind "min-legal-vector-width"="{64 * self._lanes}" {{
start:
  {_joined(self._slots)}
  {before}
  br label %rows
rows:
  %number = phi i64 [%first, %start], [%next, %body]
  %block = getelementptr [{self._layout.block_bytes} x i8], ptr %data, i64 %number
  {fresh}
  br label %body
body:
  {self._taken()}
  %next = add i64 %number, 1
  %has_rows = icmp ult i64 %next, %end
  br i1 %has_rows, label %rows, label %done
done:
  ret void
}}"""

    def _prefetch(self) -> None:
        """Ask for later data all through the body, so that memory works while the processor does.

        To ask for an address beyond the data's end does nothing.
        """
        size = self._layout.block_bytes
        ahead = size + PREFETCH_BYTES
        places = [len(self._lines) * offset // size for offset in range(0, size, LINE_BYTES)]
        for line, place in reversed(list(enumerate(places))):
            self._lines[place:place] = [
                f"%ahead{line} = getelementptr i8, ptr %block, i64 {ahead + LINE_BYTES * line}",
                f"call void @llvm.prefetch.p0(ptr %ahead{line}, i32 0, i32 3, i32 1)",
            ]

    def _is_reused(self, node: Node) -> bool:
        return not node.is_known and node.columns == {self._layout.key}

    def _is_lone_product(self, node: Node) -> bool:
        return node.op == "mul" and not node.is_known and self._uses[node] == 1

    def _is_beside(self, a: Node, b: Node) -> bool:
        return bool(a.columns) == bool(b.columns) and self._is_reused(a) == self._is_reused(b)

    def _taken(self) -> str:
        lines, self._lines = self._lines, []
        return _joined(lines)

    def _let(self, instruction: str) -> str:
        name = f"%v{next(self._names)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _type(self, node: Node) -> str:
        if node.op == "index":
            return f"<{self._lanes} x i32>"
        return self._booleans if node.is_boolean else self._reals

    def _reuse(self, nodes: Sequence[Node]) -> None:
        flag = self._let(f"load i8, ptr {self._in_block(self._layout.flag)}")
        is_new = self._let(f"icmp ne i8 {flag}, 0")
        is_first = self._let("icmp eq i64 %number, %first")
        either = self._let(f"or i1 {is_new}, {is_first}")
        self._lines += [f"br i1 {either}, label %fresh, label %body", "fresh:"]
        self._compute(nodes)
        for node in nodes:
            if node in self._later_uses:
                self._kept[node] = [f"%kept{node.number}.{part}" for part in self._parts]
                for slot, value in zip(self._kept[node], self._values[node], strict=True):
                    self._slots.append(f"{slot} = alloca {self._type(node)}")
                    self._lines.append(f"store {self._type(node)} {value}, ptr {slot}")

    def _compute(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.is_known or node in self._merged:
                continue
            if node.columns:
                self._values[node] = [self._operation(node, part) for part in self._parts]
            else:
                self._values[node] = [self._operation(node, 0)] * len(self._parts)

    def _value(self, node: Node, part: int) -> str:
        """Name a node's vector. Data is read again at each use, which spares a register."""
        if node.op == "constant":
            bits = struct.pack(">d", node.detail).hex()
            entry = f"i1 {int(node.detail)}" if node.is_boolean else f"double 0x{bits}"
            return f"<{', '.join([entry] * self._lanes)}>"
        if node in self._kept:
            return self._let(f"load {self._type(node)}, ptr {self._kept[node][part]}")
        if not node.is_data:
            return self._values[node][part]
        dtype, lanes = self._layout.dtypes[node], self._lanes
        place = self._in_block(self._layout.offsets[node] + part * lanes * dtype.itemsize)
        if node.is_boolean:
            loaded = self._let(f"load <{lanes} x i8>, ptr {place}, align 1")
            wide = self._let(f"sext <{lanes} x i8> {loaded} to <{lanes} x i64>")
            return self._let(f"icmp slt <{lanes} x i64> {wide}, zeroinitializer")
        if dtype == np.float32:
            loaded = self._let(f"load <{lanes} x float>, ptr {place}, align 1")
            return self._let(f"fpext <{lanes} x float> {loaded} to {self._reals}")
        return self._let(f"load {self._reals}, ptr {place}, align 1")

    def _in_block(self, offset: int) -> str:
        return self._let(f"getelementptr i8, ptr %block, i64 {offset}")

    def _operation(self, node: Node, part: int) -> str:
        if node.op == "entry":
            return self._entry(node, part)
        if product := self._products.get(node):
            return self._with_product(node, product, part)
        values = [self._value(x, part) for x in node.operands]
        kinds = [self._type(x) for x in node.operands]
        if node.op in _INSTRUCTIONS:
            return self._let(f"{_INSTRUCTIONS[node.op]} {kinds[0]} {', '.join(values)}")
        if node.op in _INTRINSICS:
            return self._intrinsic(_INTRINSICS[node.op], *values)
        if node.op in _ON_BITS:
            words = f"<{self._lanes} x i64>"
            bits = [self._let(f"bitcast {self._reals} {value} to {words}") for value in values]
            second = bits[1] if bits[1:] else f"<{', '.join(['i64 52'] * self._lanes)}>"
            result = self._let(f"{_ON_BITS[node.op]} {words} {bits[0]}, {second}")
            return self._let(f"bitcast {words} {result} to {self._reals}")
        if node.op == "select":
            return self._let(f"select {', '.join(map(' '.join, zip(kinds, values, strict=True)))}")
        if node.op == "index":
            return self._let(f"fptosi {self._reals} {values[0]} to {self._type(node)}")
        entries = [
            self._call("double", node.detail, [self._lane(value, lane) for value in values])
            for lane in range(self._lanes)
        ]
        return self._vector(entries)

    def _with_product(self, node: Node, product: Node, part: int) -> str:
        a, b = (self._value(x, part) for x in product.operands)
        comes_first = product is node.operands[0]
        c = self._value(node.operands[comes_first], part)
        if node.op == "sub" and comes_first:
            c = self._let(f"fneg {self._reals} {c}")
        elif node.op == "sub":
            a = self._let(f"fneg {self._reals} {a}")
        return self._intrinsic("fmuladd", a, b, c)

    def _call(self, kind: str, name: str, values: Sequence[str]) -> str:
        self.declarations.add(f"declare {kind} @{name}({', '.join([kind] * len(values))})")
        return self._let(f"call {kind} @{name}({', '.join(f'{kind} {x}' for x in values)})")

    def _intrinsic(self, name: str, *values: str) -> str:
        return self._call(self._reals, f"llvm.{name}.v{self._lanes}f64", values)

    def _lane(self, vector: str, lane: int) -> str:
        return self._let(f"extractelement {self._reals} {vector}, i32 {lane}")

    def _vector(self, entries: Sequence[str]) -> str:
        vector = "poison"
        for lane, entry in enumerate(entries):
            vector = self._let(f"insertelement {self._reals} {vector}, double {entry}, i32 {lane}")
        return vector

    def _place(self, array: str, offset: int, index: Node | None, part: int, lane: int) -> str:
        if index is not None:
            if index.is_data:
                at = self._layout.offsets[index] + 4 * (part * self._lanes + lane)
                short = self._let(f"load i32, ptr {self._in_block(at)}, align 1")
            else:
                vector = self._value(index, part)
                short = self._let(f"extractelement {self._type(index)} {vector}, i32 {lane}")
            long = self._let(f"zext i32 {short} to i64")
            array = self._let(f"getelementptr double, ptr {array}, i64 {long}")
        return self._let(f"getelementptr double, ptr {array}, i64 {offset}")

    def _entry(self, node: Node, part: int) -> str:
        table, offset = node.detail
        index = node.operands[0] if node.operands else None
        places = [
            self._place("%in", self._tables[table] + offset, index, part, lane)
            for lane in range(self._lanes if index else 1)
        ]
        entries = [self._let(f"load double, ptr {place}") for place in places]
        return self._vector(entries if index else entries * self._lanes)

    def _accumulate(self, term: Term, start: int) -> None:
        place = self._place("%out", start, None, 0, 0)
        total = self._let(f"load {self._reals}, ptr {place}, align 8")
        for part in self._parts:
            if term.value in self._merged:
                a, b = (self._value(x, part) for x in term.value.operands)
                total = self._intrinsic("fmuladd", a, b, total)
            else:
                total = self._let(f"fadd {self._reals} {total}, {self._value(term.value, part)}")
        self._lines.append(f"store {self._reals} {total}, ptr {place}, align 8")

    def _scatter(self, term: Term, start: int, step: int) -> None:
        for part in self._parts:
            vector = self._value(term.value, part)
            for lane in range(self._lanes):
                place = self._place("%out", start + lane * step, term.shift, part, lane)
                old = self._let(f"load double, ptr {place}")
                new = self._let(f"fadd double {old}, {self._lane(vector, lane)}")
                self._lines.append(f"store double {new}, ptr {place}")

"""Rewrite a graph so that its arrays of varying length are padded.

A mask, a slice with a varying bound and a scan that stops early each give a `Ragged` array. It is
carried through the Ops that follow until a sum, an index or an operand of fixed length ends it.
Where an Op has no such form the graph keeps its meaning, and the walk reports the shape.
"""

from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from typing import Any

import pytensor.scalar.basic as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import MakeVector, Nonzero, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import Subtensor

from leapjet.lowering.copying import rebuild
from leapjet.lowering.masks import indexing, scans
from leapjet.lowering.masks.operations import PADDED
from leapjet.lowering.masks.ragged import Bounded, Form, NoFixedForm, Ragged, padded
from leapjet.lowering.registry import inherited
from leapjet.lowering.rules.indexing import READS, WRITES, indices_of

_ARITHMETIC = (
    *(Elemwise, ps.ScalarOp, CAReduce, Subtensor, DimShuffle),
    *(MakeVector, ScalarFromTensor, TensorFromScalar),
)


class _Change(IntEnum):
    """A value changes only with the data, with a scan's step, or freely on the device."""

    WITH_DATA = 0
    WITH_STEP = 1
    ON_DEVICE = 2


def with_fixed_shapes(
    outputs: list[Variable], varying: Collection[Variable], *, differentiated: bool = True
) -> list[Variable]:
    """Rebuild the outputs without arrays whose length depends on `varying` or on a draw.

    Unless the result is to be `differentiated`, a scan of which only the last value is used
    stays a loop that stops early.
    """
    if not _may_vary(outputs):
        return outputs
    rewrite = _Padding(dict.fromkeys(varying, _Change.ON_DEVICE), differentiated)
    return rewrite.run(outputs, varying)


def _may_vary(outputs: Sequence[Variable]) -> bool:
    for node in {variable.owner for variable in ancestors(outputs)} - {None}:
        op = node.op
        if isinstance(op, Nonzero) or (isinstance(op, Scan) and op.info.as_while):
            return True
        if isinstance(op, Scan | OpFromGraph) and _may_vary(op.fgraph.outputs):
            return True
        if isinstance(op, READS + WRITES):
            for index in indices_of(node, node.inputs):
                if isinstance(index, slice):
                    if not all(isinstance(b, Constant | None) for b in (index.start, index.stop)):
                        return True
                elif index.type.dtype == "bool" and not isinstance(index, Constant):
                    return True
    return False


class _Padding:
    """This visits the nodes of one graph in order, and records the padded form of each result."""

    def __init__(self, changes: Mapping[Variable, _Change], differentiated: bool) -> None:
        self.changes = dict(changes)
        self.differentiated = differentiated
        self.plain: dict[Variable, Variable] = {}
        """Each variable that has changed has here a replacement of the same shape."""
        self.forms: dict[Variable, Ragged | Bounded] = {}
        self.clients: dict[Variable, list[Apply | None]] = {}
        self.acted = False

    def change(self, variable: Variable | None) -> _Change:
        if variable is not None and isinstance(variable.type, RandomType):
            return _Change.ON_DEVICE
        return self.changes.get(variable, _Change.WITH_DATA)

    def form(self, variable: Variable) -> Form:
        return self.forms.get(variable) or self.plain.get(variable, variable)

    def run(self, outputs: Sequence[Variable], inputs: Collection[Variable]) -> list[Variable]:
        """Visit the nodes between `inputs` and `outputs`, and return the outputs' replacements."""
        nodes = list(toposort(outputs, inputs))
        self.clients = {output: [None] for output in outputs}
        for node in nodes:
            for variable in node.inputs:
                self.clients.setdefault(variable, []).append(node)
        for node in nodes:
            self._visit(node)
        return [self.plain.get(output, output) for output in outputs]

    def _visit(self, node: Apply) -> None:
        change = max(map(self.change, self._values_read(node)), default=_Change.WITH_DATA)
        self.changes.update(dict.fromkeys(node.outputs, change))
        rebuild(node, self.plain)
        if not change:
            return
        inputs = [self.plain.get(variable, variable) for variable in node.inputs]
        try:
            results = self._padded(node, [*map(self.form, node.inputs)], inputs)
        except NoFixedForm:
            return
        if results is None:
            return
        self.acted = self.acted or not isinstance(results, Bounded)
        several = results if isinstance(results, list) else [results]
        for output, result in zip(node.outputs, several, strict=True):
            if isinstance(result, Ragged | Bounded):
                self.forms[output] = result
            if not isinstance(result, Ragged) and padded(result) is not output:
                self.plain[output] = output.type.filter_variable(padded(result))

    def _values_read(self, node: Apply) -> Sequence[Variable]:
        """List the inputs of which more than a fixed shape matters."""
        fills = isinstance(getattr(node.op, "scalar_op", None), ps.Second)
        shape_only = fills or isinstance(node.op, Shape | Shape_i)
        ragged = shape_only and isinstance(self.forms.get(node.inputs[0]), Ragged)
        return node.inputs[1:] if shape_only and not ragged else node.inputs

    def _padded(self, node: Apply, forms: list[Form], inputs: list[Variable]) -> Any:
        op = node.op
        ragged = any(isinstance(form, Ragged) for form in forms)
        if isinstance(op, Scan):
            return self._scan(node, forms, inputs)
        if isinstance(op, OpFromGraph):
            return self._inlined(node, forms) if ragged or _may_vary(op.fgraph.outputs) else None
        if isinstance(op, Nonzero):
            return indexing.nonzero(forms[0])
        if isinstance(op, READS + WRITES):
            moving = [*map(self._moves, indices_of(node, node.inputs))]
            if ragged or any(moving):
                arrays = [f if isinstance(f, Ragged) else padded(f) for f in forms]
                indices = indices_of(node, arrays)
                if isinstance(op, WRITES):
                    return indexing.write(op, arrays[0], arrays[1], indices, moving)
                return indexing.read(arrays[0], indices, moving)
        if not ragged and isinstance(op, _ARITHMETIC):
            return self._bounded(node, forms)
        function = inherited(PADDED, op)
        loose = ragged or any(isinstance(form, Bounded) for form in forms)
        return function(node, *forms) if function and loose else None

    def _moves(self, index: Any) -> bool:
        if not isinstance(index, slice):
            return index.type.dtype == "bool" and bool(self.change(index))
        # A window whose ends both follow a scan's step is left to the walk, which reads only it.
        changes = self.change(index.start), self.change(index.stop)
        return any(changes) and changes != (_Change.WITH_STEP, _Change.WITH_STEP)

    def _bounded(self, node: Apply, forms: list[Form]) -> Form | None:
        """Arithmetic on lengths is repeated on capacities, to size the arrays made from them."""
        output, *others = node.outputs
        if others or not output.type.dtype.startswith(("int", "uint")):
            return None
        value = self.plain.get(output, output)
        source = node.inputs[0].owner if node.inputs else None
        if isinstance(node.op, Subtensor) and source and isinstance(source.op, Shape):
            array = self.form(source.inputs[0])
            (axis,) = indices_of(node, node.inputs)
            if (
                isinstance(array, Ragged)
                and isinstance(axis, Constant)
                and int(axis.data) % array.padded.ndim != array.axis
            ):
                self.changes[output] = _Change.WITH_DATA
                return array.padded.shape[int(axis.data)]
        bounds: list[Any] = [
            form.bound if isinstance(form, Bounded) else None if self.change(variable) else form
            for variable, form in zip(node.inputs, forms, strict=True)
        ]
        subtracts = isinstance(getattr(node.op, "scalar_op", None), ps.Sub)
        if subtracts and not isinstance(forms[0], Bounded) and None not in bounds:
            # What a varying length leaves over is largest when that length is zero.
            return Bounded(value, node.op(bounds[0], 0 * bounds[1]))
        if all(bound is not None for bound in bounds):
            return Bounded(value, node.op(*bounds))
        limits = [bound for bound in bounds if bound is not None]
        if limits and isinstance(getattr(node.op, "scalar_op", None), ps.Minimum):
            return Bounded(value, limits[0].astype(output.type.dtype))
        return None

    def _inlined(self, node: Apply, forms: list[Form]) -> list[Form] | None:
        body = node.op.fgraph.unfreeze()
        inner = _Padding({}, self.differentiated)
        for variable, outer, form in zip(body.inputs, node.inputs, forms, strict=True):
            inner.changes[variable] = self.change(outer)
            inner.plain[variable] = self.plain.get(outer, outer)
            if isinstance(form, Ragged | Bounded):
                inner.forms[variable] = form
        inner.run(body.outputs, body.inputs)
        return [*map(inner.form, body.outputs)] if inner.acted else None

    def _scan(self, node: Apply, forms: list[Form], inputs: list[Variable]) -> list[Form] | None:
        op = self._with_fixed_body(node)
        traces = node.outputs[: op.n_tap_outs + op.info.n_nit_sot]
        differentiated = self.differentiated and not op.info.n_untraced_sit_sot
        only_last = map(self._only_last_is_used, traces)
        stops = op.info.as_while and (differentiated or not all(only_last))
        if (stops or isinstance(forms[0], Bounded)) and (full := scans.full_length(op, forms)):
            return full
        return None if op is node.op else op.make_node(*inputs).outputs

    def _with_fixed_body(self, node: Apply) -> Scan:
        op = node.op
        if not _may_vary(op.fgraph.outputs):
            return op
        body = op.fgraph.unfreeze()
        changes = dict.fromkeys(body.inputs, _Change.ON_DEVICE)
        sequences = zip(op.inner_seqs(body.inputs), op.outer_seqs(node.inputs), strict=True)
        for inner, outer in sequences:
            changes[inner] = max(self.change(outer), _Change.WITH_STEP)
        constants = zip(op.inner_non_seqs(body.inputs), op.outer_non_seqs(node.inputs), strict=True)
        changes.update((inner, self.change(outer)) for inner, outer in constants)
        rewrite = _Padding(changes, self.differentiated)
        outputs = rewrite.run(body.outputs, body.inputs)
        return scans.like(op, body.inputs, outputs, op.info) if rewrite.acted else op

    def _only_last_is_used(self, trace: Variable) -> bool:
        for client in self.clients.get(trace, []):
            if client is None or not isinstance(client.op, Subtensor):
                return False
            index = indices_of(client, client.inputs)[0]
            if isinstance(index, slice):
                tail = index.stop is None and index.step is None
                if not (tail and self._only_last_is_used(client.outputs[0])):
                    return False
            elif not (isinstance(index, Constant) and index.data == -1):
                return False
        return True

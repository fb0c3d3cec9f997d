"""Digest a model and its data, in a way that is the same in every process.

Stores hold these digests, so what each function gives for a given model must never change. Those
of older stores are what they give under `rounding_integers`.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import scipy.sparse
from pymc.backends.arviz import find_observations
from pymc.model.core import BaseModel
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

_ROUNDS_INTEGERS = ContextVar("rounds_integers", default=False)


@contextmanager
def rounding_integers() -> Iterator[None]:
    """Digest integers as the nearest floats, as stores without `exact_integers` have them."""
    outer = _ROUNDS_INTEGERS.set(True)
    try:
        yield
    finally:
        _ROUNDS_INTEGERS.reset(outer)


def digest(*parts: object) -> str:
    """Digest arrays by their numbers, and all else by its `repr`, less what looks like an address.

    Text that may hold a hexadecimal number must be encoded first, or a change to it is missed.
    """
    total = hashlib.sha256()
    for part in parts:
        if scipy.sparse.issparse(part):
            matrix = part.tocsr()  # type: ignore[attr-defined]
            part = digest(matrix.shape, matrix.data, matrix.indices, matrix.indptr)
        if isinstance(part, np.ndarray | np.generic) and part.dtype.kind in "biufc":
            # The same numbers as integers or as floats are the same data.
            kind = "<c16" if part.dtype.kind == "c" else "<f8"
            total.update(repr(part.shape).encode())
            total.update(np.ascontiguousarray(part, kind).ravel().view(np.uint8).data)
            if part.dtype.kind in "iu" and not _ROUNDS_INTEGERS.get():
                total.update(_lost_bits(np.ravel(part)))
        else:
            total.update(re.sub(r"0x[0-9a-f]{6,}", "", repr(part)).encode())
        total.update(b"\0")
    return total.hexdigest()[:32]


def _lost_bits(integers: np.ndarray) -> bytes:
    """Give what floats cannot hold of these integers, which is nothing for most arrays."""
    wide = integers[np.abs(integers.astype(float)) >= 2**53]
    is_lossy = any(int(float(entry)) != entry for entry in map(int, wide))
    return wide.astype(wide.dtype.newbyteorder("<")).tobytes() if is_lossy else b""


def data_digests(model: BaseModel) -> dict[str, str]:
    """Digest the values of each observed variable and each `pm.Data`, by name."""
    shared = {v.name: v.get_value(borrow=True) for v in model.data_vars if hasattr(v, "get_value")}
    return {name: digest(value) for name, value in (find_observations(model) | shared).items()}


def coords_digests(model: BaseModel) -> dict[str, str]:
    """Digest the labels of each dimension, as text."""
    return {dim: digest([*map(str, labels or ())]) for dim, labels in model.coords.items()}


def structure_digest(model: BaseModel) -> str:
    """Digest the graph as the user wrote it. Another version of PyMC may build it differently."""
    variables = [*model.basic_RVs, *model.potentials, *model.deterministics]
    transforms = [type(model.rvs_to_transforms.get(rv)).__name__ for rv in model.free_RVs]
    names = [variable.name for variable in variables]
    return digest(graph_digest(variables), names, transforms, bool(model.check_bounds))


def graph_digest(outputs: Sequence[Variable], inputs: Sequence[Variable] = ()) -> str:
    """Digest a graph's Ops, by their names, and its constants and shared values."""
    found = {variable: f"input {i}" for i, variable in enumerate(inputs)}

    def of(variable: Variable) -> str:
        if variable not in found:
            if isinstance(variable, Constant):
                found[variable] = digest(variable.data)
            elif isinstance(variable, SharedVariable) and not isinstance(variable.type, RandomType):
                found[variable] = digest(variable.get_value(borrow=True))
            else:
                found[variable] = type(variable.type).__name__
        return found[variable]

    for node in toposort(outputs, inputs):
        op = node.op
        inner = isinstance(op, HasInnerGraph) and graph_digest(op.fgraph.outputs, op.fgraph.inputs)
        own = digest(type(op).__name__, inner or str(op), *map(of, node.inputs))
        found.update({output: f"{own} {i}" for i, output in enumerate(node.outputs)})
    return digest(*map(of, outputs))

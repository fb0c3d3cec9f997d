"""These rules keep a sparse matrix's pattern on the host, and send its entries to the device.

A traced one is `Sparse`, or a dense array if its pattern depends on traced values.
"""

import operator
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array
from pytensor.graph.basic import Apply, Variable
from pytensor.sparse import basic, math
from pytensor.sparse.linalg import SparseBlockDiagonal
from pytensor.sparse.type import SparseTensorType

from leapjet.errors import UnsupportedError
from leapjet.lowering import sparsity
from leapjet.lowering.registry import traced_rule
from leapjet.lowering.values import Packed, Value, is_traced, shape_of
from leapjet.lowering.walk import Walk
from leapjet.numerics.factors import matmul


class Sparse(Packed):
    """This is a sparse matrix with traced entries, at positions that the host knows."""

    def __init__(self, walk: Walk, pattern: Value, entries: Array) -> None:
        self.walk, self.pattern, self.entries = walk, pattern, entries

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the numbers of rows and columns."""
        return shape_of(self.pattern)

    def coordinates(self) -> tuple[Array, Array]:
        """Return the row and the column of each entry."""
        rows, columns = (self.walk.derive(sparsity.coordinates, self.pattern, i) for i in (0, 1))
        return self.walk.array(rows), self.walk.array(columns)

    def holding(self, entries: Array) -> "Sparse":
        """Make a matrix of the same pattern with other entries."""
        return Sparse(self.walk, self.pattern, entries)

    def unpacked(self) -> Array:
        """Build the dense matrix."""
        return jnp.zeros(self.shape, self.entries.dtype).at[self.coordinates()].add(self.entries)

    def of(self, other: "Sparse | Array") -> Array:
        """Read the entries that another matrix has at this one's positions."""
        if not isinstance(other, Sparse):
            if other.shape != self.shape:
                raise ValueError(f"the shapes {self.shape} and {other.shape} differ")
            return other[self.coordinates()]
        if other.pattern is self.pattern:
            return other.entries
        found = self.walk.derive(sparsity.located, other.pattern, self.pattern)
        return jnp.pad(other.entries, (1, 0))[self.walk.array(found)]


class _Uncounted(Packed):
    """This stands for the nonzero entries of a dense traced matrix, whose number is not fixed."""

    def __init__(self, all_entries: Array) -> None:
        self.all_entries = all_entries

    @property
    def shape(self) -> tuple[int, ...]:
        return self.unpacked().shape

    def unpacked(self) -> Array:
        raise UnsupportedError(
            "Which entries of a sparse matrix are nonzero depends on a parameter. Build it with "
            "pytensor.sparse.CSR from fixed indices, or keep it dense."
        )


def _operand(walk: Walk, variable: Variable, value: Value) -> Any:
    if isinstance(value, Sparse):
        return value
    if is_traced(value) or not isinstance(variable.type, SparseTensorType):
        return jnp.asarray(walk.array(value))
    pattern = walk.derive(sparsity.without_duplicates, value)
    return Sparse(walk, pattern, jnp.asarray(walk.array(walk.derive(sparsity.entries, pattern))))


def _rule(*ops: type, operands: slice = slice(None)) -> Any:
    """Register `f(walk, node, *values)`, whose `operands` arrive as `Sparse` or as arrays."""

    def register(function: Any) -> Any:
        @traced_rule(*ops)
        def lowered(walk: Walk, node: Apply, *values: Value) -> Any:
            given = list(values)
            for i in range(len(values))[operands]:
                given[i] = _operand(walk, node.inputs[i], values[i])
            return function(walk, node, *given)

        return function

    return register


def _patterned(walk: Walk, x: Sparse | Array, form: str) -> Sparse:
    if isinstance(x, Sparse):
        return x
    full = SparseTensorType.format_cls[form](np.ones(x.shape))
    return Sparse(walk, full, (x if form == "csr" else x.T).ravel())


@_rule(basic.DenseFromSparse, basic.SparseFromDense, basic.Remove0)
def densify(walk: Walk, node: Apply, x: Any) -> Array:
    return walk.array(x)


@_rule(basic.Cast)
def cast(walk: Walk, node: Apply, x: Any) -> Any:
    """Cast the entries. A dense matrix is left to the walk, which casts every array result."""
    dtype = walk.precision.dtype(node.op.out_type)
    return x.holding(x.entries.astype(dtype)) if isinstance(x, Sparse) else x


@_rule(basic.CSM, operands=slice(1))
def assemble(walk: Walk, node: Apply, entries: Array, *layout: Value) -> Sparse:
    """Build a matrix from traced entries, and from indices that the host must know."""
    fixed = [walk.known(part) if is_traced(part) else part for part in layout]
    if entries.shape != shape_of(fixed[0]):
        raise ValueError(f"there are {len(entries)} entries for {shape_of(fixed[0])[0]} indices")
    return Sparse(walk, walk.derive(sparsity.assembled, node, *fixed), entries)


@_rule(basic.CSMProperties)
def properties(walk: Walk, node: Apply, x: Any) -> list[Value]:
    """Take a matrix apart into its entries, indices, index pointers and shape."""
    whole = _patterned(walk, x, node.inputs[0].type.format)
    return [
        x.entries if isinstance(x, Sparse) else _Uncounted(whole.entries),
        *walk.on_host(node, [whole.pattern])[1:],
    ]


@_rule(basic.CSMGrad, operands=slice(0))
def entries_gradient(walk: Walk, node: Apply, *parts: Value) -> Array:
    """Read the gradient of a matrix at the positions of that matrix's entries."""
    # Both matrices have one format, so reading both as CSR pairs up the same entries.
    x, gradient = (
        walk.derive(_as_rows, parts[first + 1], parts[first + 2], parts[3]) for first in (0, 4)
    )
    entries = parts[4].all_entries if isinstance(parts[4], _Uncounted) else walk.array(parts[4])
    return Sparse(walk, x, jnp.zeros(0)).of(Sparse(walk, gradient, entries))


def _as_rows(indices: np.ndarray, indptr: np.ndarray, shape: np.ndarray) -> Any:
    size = (len(indptr) - 1, int(shape.max()))
    return SparseTensorType.format_cls["csr"]((np.ones(len(indices)), indices, indptr), size)


@_rule(
    *(basic.Transpose, basic.EnsureSortedIndices, basic.Diag, basic.GetItem2d),
    *(basic.GetItemList, basic.GetItem2Lists, basic.GetItemScalar),
    operands=slice(1),
)
def select(walk: Walk, node: Apply, x: Any, *indices: Value) -> Any:
    """Lower an Op that only picks or reorders the entries of one matrix."""
    return _rearranged(walk, node, [x], [walk.known(i) if is_traced(i) else i for i in indices])


@_rule(basic.HStack, basic.VStack)
def stack(walk: Walk, node: Apply, *blocks: Any) -> Any:
    return _rearranged(walk, node, list(blocks), [])


def _rearranged(walk: Walk, node: Apply, matrices: list[Any], indices: list[Value]) -> Any:
    """Let the Op move the entries' numbers on the host, and gather the entries by them."""
    sources, entries = [], [jnp.zeros(1, bool)]
    for variable, matrix in zip(node.inputs, matrices, strict=False):
        sparse = _patterned(walk, matrix, variable.type.format)
        sources.append(walk.derive(sparsity.numbered, sparse.pattern, sum(map(len, entries))))
        entries.append(sparse.entries)
    (result,) = walk.on_host(node, [*sources, *indices])
    gathered = jnp.concatenate(entries)[walk.array(walk.derive(sparsity.numbers, result))]
    if not isinstance(node.outputs[0].type, SparseTensorType):
        return gathered
    moved = Sparse(walk, result, gathered)
    return moved if all(isinstance(matrix, Sparse) for matrix in matrices) else moved.unpacked()


@_rule(SparseBlockDiagonal)
def block_diagonal(walk: Walk, node: Apply, *blocks: Any) -> Array:
    return jsl.block_diag(*map(walk.array, blocks))


@_rule(basic.GetItemListGrad, basic.GetItem2ListsGrad)
def scatter_gradient(walk: Walk, node: Apply, x: Any, *rest: Any) -> Array:
    """Put the gradient of picked entries back at their places, in a dense matrix."""
    *indices, gradient = map(walk.array, rest)
    return jnp.zeros(x.shape, gradient.dtype).at[*indices].set(gradient, mode="clip")


@_rule(basic.ConstructSparseFromList, operands=slice(1, None))
def from_rows(walk: Walk, node: Apply, shape: Value, rows: Array, positions: Array) -> Array:
    """Add the given rows into a dense matrix of zeros, at their positions."""
    return jnp.zeros(walk.known(shape).tolist(), rows.dtype).at[positions].add(rows, mode="clip")


@_rule(math.AddSparseSparse, math.AddSparseSparseData, math.AddSparseDense)
def add(walk: Walk, node: Apply, x: Any, y: Any) -> Any:
    """Add two matrices. The sum stays sparse if both are."""
    if not (isinstance(x, Sparse) and isinstance(y, Sparse)):
        return walk.array(x) + walk.array(y)
    both = x
    if x.pattern is not y.pattern and isinstance(node.op, math.AddSparseSparse):
        both = Sparse(walk, walk.derive(sparsity.union, x.pattern, y.pattern), x.entries)
    return both.holding(both.of(x) + both.of(y))


@_rule(math.MultiplySparseSparse)
def multiply(walk: Walk, node: Apply, x: Any, y: Any) -> Any:
    """Multiply two matrices entry by entry. The product stays sparse if both are."""
    if not (isinstance(x, Sparse) and isinstance(y, Sparse)):
        return walk.array(x) * walk.array(y)
    both = Sparse(walk, walk.derive(sparsity.intersection, x.pattern, y.pattern), x.entries)
    return both.holding(both.of(x) * both.of(y))


@_rule(
    *(math.MultiplySparseDense, math.MultiplySparseDenseVector, basic.ColScaleCSC),
    *(basic.RowScaleCSC, math.StructuredAddSparseDenseVector),
)
def scale(walk: Walk, node: Apply, x: Any, y: Array) -> Any:
    """Multiply the entries by a dense scalar, vector or matrix, or add a vector to them."""
    axis = 0 if isinstance(node.op, basic.RowScaleCSC) else 1
    if y.ndim == 1 and len(y) != x.shape[axis]:
        raise ValueError(f"the shapes {x.shape} and {y.shape} do not fit")
    if isinstance(x, Sparse):
        entries = x.entries
        y = y if y.ndim == 0 else y[x.coordinates()[axis]] if y.ndim == 1 else x.of(y)
    else:
        entries = x
        y = y[:, None] if axis == 0 else y
    adds = isinstance(node.op, math.StructuredAddSparseDenseVector)
    entries = jnp.where(entries != 0, entries + y, 0) if adds else entries * y
    return x.holding(entries) if isinstance(x, Sparse) else entries


@_rule(math.SpSum)
def total(walk: Walk, node: Apply, x: Any) -> Array:
    """Sum the entries, over one axis or over both."""
    axis = node.op.axis
    if not isinstance(x, Sparse) or axis is None:
        return (x.entries if isinstance(x, Sparse) else x).sum(axis)
    return (
        jnp.zeros(x.shape[1 - axis], x.entries.dtype).at[x.coordinates()[1 - axis]].add(x.entries)
    )


@_rule(math.Dot, math.StructuredDot, math.TrueDot)
def product(walk: Walk, node: Apply, a: Any, b: Any) -> Array:
    """Compute the dense matrix product of two factors, either of which may be sparse."""
    if a.shape[-1] != b.shape[0]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} do not fit")
    if isinstance(a, Sparse):
        return _applied(a, walk.array(b), axis=0)
    if isinstance(b, Sparse):
        return _applied(b, a.T, axis=1).T
    return matmul(a, b)


def _applied(a: Sparse, b: Array, axis: int) -> Array:
    """Compute `a @ b`, or `a.T @ b` for axis 1."""
    coordinates = a.coordinates()
    terms = (a.entries * b[coordinates[1 - axis]].T).T
    return jnp.zeros((a.shape[axis], *b.shape[1:]), terms.dtype).at[coordinates[axis]].add(terms)


@_rule(math.StructuredDotGradCSC, math.StructuredDotGradCSR, operands=slice(2, None))
def product_gradient(
    walk: Walk, node: Apply, indices: Value, indptr: Value, b: Any, g: Any
) -> Array:
    """Compute `g @ b.T` only at the sparse factor's positions, which is that factor's gradient."""
    inner, outer = walk.array(indices), walk.array(walk.derive(sparsity.outer_coordinates, indptr))
    by_rows = isinstance(node.op, math.StructuredDotGradCSR)
    rows, columns = (outer, inner) if by_rows else (inner, outer)
    return (walk.array(g)[rows] * walk.array(b)[columns]).sum(1)


@_rule(math.SamplingDot)
def sampled_product(walk: Walk, node: Apply, x: Array, y: Array, weights: Any) -> Any:
    """Compute `weights * (x @ y.T)`, only where the weights have entries."""
    if not isinstance(weights, Sparse):
        return weights * matmul(x, y.T)
    rows, columns = weights.coordinates()
    return weights.holding(weights.entries * (x[rows] * y[columns]).sum(1))


_COMPARISONS = {
    getattr(math, f"{name}Sparse{kind}"): comparison
    for kind in ("Sparse", "Dense")
    for name, comparison in {
        "Equal": operator.eq,
        "NotEqual": operator.ne,
        "LessThan": operator.lt,
        "LessEqual": operator.le,
        "GreaterThan": operator.gt,
        "GreaterEqual": operator.ge,
    }.items()
}


@_rule(*_COMPARISONS)
def compare(walk: Walk, node: Apply, x: Any, y: Any) -> Array:
    return _COMPARISONS[type(node.op)](walk.array(x), walk.array(y))

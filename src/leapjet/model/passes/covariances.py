"""Differentiate a multivariate normal in its covariance, and not through the Cholesky factor.

For a covariance of n rows, PyTensor's gradient of the factor takes a product and two triangular
solves of that size, 4 n^3 operations. If the factor only serves a log determinant and quadratic
forms, as in a marginal Gaussian process, the gradient needs just the inverse, which takes 2 n^3.
"""

from collections.abc import Sequence

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import AllocDiag, ExtractDiag
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Sum

from leapjet.model.passes.least_squares import Shapes
from leapjet.model.passes.sweeps import Outputs
from leapjet.model.patterns import addends, is_elementwise, operation

# A smaller covariance saves less in a fit than the guard takes.
LEAST_ROWS = 50


def direct(outputs: Outputs, varying: Sequence[Variable], shapes: Shapes | None) -> Outputs:
    """Apply `with_direct_gradients` to each log density."""
    return [with_direct_gradients(logp, varying, shapes) for logp in outputs]


def with_direct_gradients(
    logp: Variable, value_vars: Sequence[Variable], shapes: Shapes | None
) -> Variable:
    """Replace all uses of each factor that allows it. If none does, the result is `logp` itself."""
    if not any(map(_is_factor, ancestors([logp]))):
        return logp
    graph, changed = FunctionGraph(outputs=[logp], copy_inputs=False), False
    for factor in [node.outputs[0] for node in graph.toposort() if _is_factor(node.outputs[0])]:
        covariance = factor.owner.inputs[0]
        if not (_has_noise(covariance, value_vars) and (pairs := _replacements(graph, factor))):
            continue
        rows = factor.type.shape[0] or (shapes([covariance])[0][0] if shapes else 0)
        if rows >= LEAST_ROWS:
            graph.replace_all(pairs, import_missing=True)
            changed = True
    return graph.outputs[0] if changed else logp


def _has_noise(covariance: Variable, value_vars: Sequence[Variable]) -> bool:
    """Tell whether an unknown diagonal is added to the covariance.

    With a jitter alone it can be so near to singular that rounding sets the two forms of the
    gradient further apart than the guard allows.
    """
    diagonals = [v for v in addends(covariance) if isinstance(operation(v), AllocDiag)]
    return not set(value_vars).isdisjoint(ancestors(diagonals))


def _core(variable: Variable) -> object:
    return getattr(operation(variable), "core_op", operation(variable))


def _is_factor(variable: Variable) -> bool:
    op = _core(variable)
    return isinstance(op, Cholesky) and op.lower and variable.ndim == 2


def _replacements(graph: FunctionGraph, factor: Variable) -> list[tuple[Variable, Variable]] | None:
    """Pair each log determinant and quadratic form with its twin, unless there is another use."""

    def uses(*variables: Variable) -> list[Variable]:
        return [node.outputs[0] for v in variables for node, _ in graph.clients[v]]

    covariance, pairs = factor.owner.inputs[0], []
    stacked = [
        v for v in uses(factor) if operation(v) == DimShuffle(input_ndim=2, new_order=("x", 0, 1))
    ]
    for use in uses(factor, *stacked):
        op = _core(use)
        if use in stacked:
            continue
        if isinstance(op, ExtractDiag) and op.offset == 0 and use.ndim == 1:
            # A comparison, such as the check that the diagonal is positive, has no gradient.
            terms = [v for v in uses(use) if v.dtype != "bool"]
            if not all(is_elementwise(v, ps.Log) for v in terms):
                return None
            twin = _half_log_determinant(covariance)
        elif isinstance(op, SolveTriangular) and op.lower and op.b_ndim == 1 and use.ndim == 2:
            terms, residuals = uses(use), use.owner.inputs[1]
            if op.unit_diagonal or residuals in stacked or not all(map(_is_square, terms)):
                return None
            twin = _quadratic_forms(covariance, residuals)
        else:
            return None
        for total in uses(*terms):
            if not isinstance(operation(total), Sum):
                return None
            if total.ndim == 0:
                pairs.append((total, twin.sum().astype(total.dtype)))
            elif total.owner.op.axis == (1,):
                pairs.append((total, twin.astype(total.dtype)))
            else:
                return None
    return pairs


def _is_square(variable: Variable) -> bool:
    if not is_elementwise(variable, ps.Pow):
        return is_elementwise(variable, ps.Sqr)
    power = variable.owner.inputs[1]
    return isinstance(power, Constant) and power.data.size == 1 and power.data.item() == 2


def in_lower_triangle(gradient: Variable) -> Variable:
    """Move a symmetric gradient into the lower triangle, which is all that the factor reads."""
    index = pt.arange(gradient.shape[0])
    return gradient * (1 + pt.sign(index[:, None] - index)).astype("int8")


def _solved(covariance: Variable, columns: Variable) -> Variable:
    # PyTensor merges this factor with the density's own.
    return pt.linalg.cho_solve((pt.linalg.cholesky(covariance), True), columns, b_ndim=2)


def _half_log_determinant(covariance: Variable) -> Variable:
    def pullback(inputs: list[Variable], _: object, weights: list[Variable]) -> list[Variable]:
        (matrix,) = inputs
        inverse = _solved(matrix, pt.eye(matrix.shape[0], dtype=matrix.dtype))
        return [in_lower_triangle(weights[0] / 2 * inverse)]

    matrix = covariance.type()
    total = pt.log(pt.diagonal(pt.linalg.cholesky(matrix))).sum()
    return OpFromGraph([matrix], [total], inline=True, pullback=pullback)(covariance)


def _quadratic_forms(covariance: Variable, residuals: Variable) -> Variable:
    def pullback(inputs: list[Variable], _: object, weights: list[Variable]) -> list[Variable]:
        solved = _solved(inputs[0], inputs[1].T)
        weighted = solved * weights[0]
        return [in_lower_triangle(-pt.dot(weighted, solved.T)), 2 * weighted.T]

    matrix, rows = covariance.type(), residuals.type()
    white = pt.linalg.solve_triangular(pt.linalg.cholesky(matrix), rows.T, lower=True, b_ndim=2)
    op = OpFromGraph([matrix, rows], [pt.sqr(white).sum(0)], inline=True, pullback=pullback)
    return op(covariance, residuals)

"""Cut a model's density at its rows: the linear functions of the effects that the rest reads."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import ZeroSumTransform
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from leapjet.errors import UnsupportedError
from leapjet.lowering.copying import substituted
from leapjet.model.data import ModelData, shared_inputs
from leapjet.model.density import plain_logp
from leapjet.model.effects.affine import Affine, choose_effects
from leapjet.model.effects.reading import read
from leapjet.model.effects.sparse import Matrix, flat
from leapjet.model.graphs import ModelGraphs
from leapjet.model.starts import Point

# Up to here, draws of a Student t cover the space of the hyperparameters.
MOST_HYPERPARAMETERS = 8


class Form(NamedTuple):
    """The graphs take the hyperparameters as one vector, and hold for one data set."""

    effects: list[Variable]
    """These value variables are moved together. All others are hyperparameters."""
    rows: Matrix
    partners: np.ndarray
    """For each row, the other that it is multiplied by, or else itself."""
    in_model: Matrix
    """This gives the effects, one after the other."""
    values: FunctionGraph
    """This gives the values of both matrices, and the log Jacobian of the second."""
    density: FunctionGraph
    """This takes the rows too, and gives the log density and its gradient in them."""
    coordinates: FunctionGraph | None
    """This gives what the matrices multiply, at a position, unless that is the effects."""


def form_of(graphs: ModelGraphs, data: ModelData, point: Point) -> Form:
    """Read a model at the shapes of a point, or raise an `UnsupportedError` with the reason."""
    model, unknowns, logp = graphs.model, graphs.value_vars, plain_logp(graphs)
    nodes = list(toposort([logp]))
    transforms = {v: model.rvs_to_transforms[model.values_to_rvs[v]] for v in unknowns}
    linear = [v for v in unknowns if isinstance(transforms[v], ZeroSumTransform | None)]
    chosen = choose_effects(logp, {v: point[v.name].size for v in linear})
    effects, others = ([v for v in unknowns if (v in chosen) == side] for side in (True, False))
    count = sum(point[v.name].size for v in others)
    if not effects or not 0 < count <= MOST_HYPERPARAMETERS:
        raise UnsupportedError(f"the model has {count} hyperparameters")
    affine = Affine(nodes, effects)
    own = [node for node in nodes if node.outputs[0] in affine.linear]
    shapes = [n.outputs[0] for n in nodes if isinstance(n.op, Shape | Shape_i)]
    wanted = [*effects, *shapes, *(v for node in own for v in (*node.inputs, *node.outputs))]
    values = _evaluated(graphs, data, point, wanted)
    reading = read(own, effects, values)
    alone = affine.rows
    pairs = [_factors(node, reading.matrices) for node in affine.products]
    parts = [*(reading.matrices[v] for v in alone), *(part for pair in pairs for part in pair)]
    rows, in_model = Matrix.stacked(parts), Matrix.stacked([reading.matrices[v] for v in effects])

    hyperparameters, given = pt.dvector("hyperparameters"), pt.dvector("rows")
    known = {v: pt.constant(values[v], dtype=v.dtype) for v in shapes}
    known |= _in_vector(hyperparameters, {v: point[v.name].shape for v in others})
    matrices = substituted([rows.values, in_model.values, reading.log_jacobian], known)
    cut = iter(_cut(given, [part.shape for part in parts]))
    known |= {v: _as(v, next(cut)) for v in alone}
    for node in affine.products:
        inputs = [next(cut) if x in affine.linear else x for x in node.inputs]
        known[node.outputs[0]] = _as(node.outputs[0], *substituted([node.op(*inputs)], known))
    (total,) = substituted([logp], known)
    coordinates = pt.concatenate([flat(v, values[v].size) for v in reading.coordinates])
    position = pt.dvector("position")
    in_position = _in_vector(position, {v: point[v.name].shape for v in unknowns})
    levels = substituted([coordinates], in_position)
    has_levels = reading.coordinates != effects
    return Form(
        effects,
        rows,
        _partners(rows.size, [first.size for first, _ in pairs]),
        in_model,
        graphs.prepare([hyperparameters], matrices, kinds=(), thorough=False),
        graphs.prepare([hyperparameters, given], [total, pytensor.grad(total, given)], kinds=()),
        graphs.prepare([position], levels, kinds=(), thorough=False) if has_levels else None,
    )


def _evaluated(
    graphs: ModelGraphs, data: ModelData, point: Point, wanted: Sequence[Variable]
) -> dict[Variable, np.ndarray]:
    computed = [v for v in dict.fromkeys(wanted) if not isinstance(v, Constant)]
    inputs = [*graphs.value_vars, *shared_inputs(computed)]
    results = data.evaluate(FunctionGraph(inputs, computed, copy_inputs=False), point.values())
    constants = {v: v.data for v in wanted if isinstance(v, Constant)}
    return constants | dict(zip(computed, results, strict=True))


def _factors(product: Apply, matrices: Mapping[Variable, Matrix]) -> list[Matrix]:
    """Give the two factors of a product as many rows each as there are pairs of entries."""
    first, second = (matrices[x] for x in product.inputs if x in matrices)
    core = 0 if isinstance(product.op, Elemwise) else 2
    lead = len(first.shape) - core
    shape = np.broadcast_shapes(first.shape[:lead], second.shape[:lead])
    return [each.broadcast(shape + each.shape[lead:]) for each in (first, second)]


def _partners(rows: int, sizes: Sequence[int]) -> np.ndarray:
    """Pair up the last rows, which are the two factors of a product of each of these sizes."""
    partners, start = np.arange(rows), rows - 2 * sum(sizes)
    for size in sizes:
        partners[start : start + 2 * size] = np.roll(partners[start : start + 2 * size], size)
        start += 2 * size
    return partners


def _cut(vector: Variable, shapes: Sequence[tuple[int, ...]]) -> list[Variable]:
    """Cut a vector into arrays of these shapes."""
    stops = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    spans = zip(stops, stops[1:], shapes, strict=False)
    return [vector[start:stop].reshape(shape, ndim=len(shape)) for start, stop, shape in spans]


def _in_vector(
    vector: Variable, shapes: Mapping[Variable, tuple[int, ...]]
) -> dict[Variable, Variable]:
    """Give each variable its part of a vector."""
    parts = _cut(vector, list(shapes.values()))
    return {variable: _as(variable, part) for variable, part in zip(shapes, parts, strict=True)}


def _as(variable: Variable, part: Variable) -> Variable:
    return variable.type.filter_variable(part.astype(variable.dtype))

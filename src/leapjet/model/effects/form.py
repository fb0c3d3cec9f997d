"""Cut a model's density at its rows: the linear functions of the effects that the rest reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import ZeroSumTransform
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import toposort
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
    read_rows = affine.rows
    rows, in_model = (
        Matrix.stacked([reading.matrices[v] for v in vs]) for vs in (read_rows, effects)
    )

    hyperparameters, given = pt.dvector("hyperparameters"), pt.dvector("rows")
    known = {v: pt.constant(values[v], dtype=v.dtype) for v in shapes}
    known |= _cut(hyperparameters, others, [point[v.name].shape for v in others])
    matrices = substituted([rows.values, in_model.values, reading.log_jacobian], known)
    (total,) = substituted(
        [logp], known | _cut(given, read_rows, [values[v].shape for v in read_rows])
    )
    coordinates = pt.concatenate([flat(v, values[v].size) for v in reading.coordinates])
    position = pt.dvector("position")
    levels = substituted([coordinates], _cut(position, unknowns, [x.shape for x in point.values()]))
    has_levels = reading.coordinates != effects
    return Form(
        effects,
        rows,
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


def _cut(
    vector: Variable, variables: Sequence[Variable], shapes: Sequence[tuple[int, ...]]
) -> dict[Variable, Variable]:
    """Give each variable its part of a vector."""
    found, start = {}, 0
    for variable, shape in zip(variables, shapes, strict=True):
        stop = start + int(np.prod(shape))
        part = vector[start:stop].reshape(shape, ndim=len(shape)).astype(variable.dtype)
        found[variable], start = variable.type.filter_variable(part), stop
    return found

"""Take down all that a model's graphs are made from, to tell whether they still hold.

PyMC derives a density anew in every call. So it sees an array that was changed in place, and
whatever the user's own functions read by then. A fingerprint differs after any such change.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
import scipy.sparse
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import support_point
from pymc.logprob.abstract import MeasurableOp
from pymc.logprob.transforms import Transform
from pymc.model.core import BaseModel
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.link.jax.ops import JAXOp
from pytensor.xtensor.basic import XOp

from leapjet.backend.upstream.pytensor import forget_facts
from leapjet.lowering.registry import foreign_rule
from leapjet.lowering.user_ops import is_shipped, ops_within
from leapjet.lowering.values import compact
from leapjet.model.patterns import is_real
from leapjet.model.python_values import is_library
from leapjet.model.terms import model_terms


class Fingerprint(NamedTuple):
    """Two are compared with `==`. One holds variables and Ops of its model, but not the model."""

    variables: list[object]
    constants: list[object]
    code: list[object]


def fingerprint(model: BaseModel) -> Fingerprint:
    """List the model's variables, the numbers in their graphs, and what its user's code gives."""
    variables = [*model.basic_RVs, None, *model.potentials, None, *model.deterministics]
    for mapping in (model.rvs_to_values, model.rvs_to_transforms):
        variables += [mapping.get(rv) for rv in model.basic_RVs]
    same = [*map(_Same, variables), bool(model.check_bounds)]
    return Fingerprint(same, constant_values(model), _code(model))


def constant_values(model: BaseModel) -> list[object]:
    """Digest the arrays in a model's graphs, which may be the very ones that its user holds."""
    return [_content(constant.data) for constant in _constants(_roots(model))]


def forget_constant_facts(model: BaseModel) -> None:
    """Make PyTensor forget what it has noted of the constants, such as that one is all ones."""
    for constant in _constants(_roots(model)):
        forget_facts(constant)


class _Same:
    """This equals another only if both hold the very same object."""

    def __init__(self, held: object) -> None:
        self._held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._held is self._held


def _roots(model: BaseModel) -> list[Variable]:
    starts = [v for v in model.rvs_to_initial_values.values() if isinstance(v, Variable)]
    values = model.rvs_to_values.values()
    return [*model.basic_RVs, *model.potentials, *model.deterministics, *values, *starts]


def _constants(outputs: Sequence[Variable]) -> Iterator[Constant]:
    yield from (v for v in graph_inputs(outputs) if isinstance(v, Constant))
    for node in toposort(outputs):
        if isinstance(op := getattr(node.op, "core_op", node.op), HasInnerGraph):
            yield from _constants(op.fgraph.outputs)


def _code(model: BaseModel) -> list[object]:
    """Build anew, and list, the graphs that come from functions and are not held by the model."""
    found: list[object] = []
    built = _roots(model)

    def take_down(build: Callable[[], Sequence[Variable]], known: Sequence[Variable]) -> None:
        try:
            outputs = build()
        except Exception as error:
            # A call that needs this graph reports the error, and no other call depends on it.
            found.append(type(error))
        else:
            found.append(_listing(outputs, known))
            built.extend(outputs)

    for rv in model.basic_RVs:
        for build in _functions(model, rv):
            take_down(build, model.value_vars)
    for node in _users_nodes(built):
        # A function in JAX is run once, when it is traced, and may read anything.
        if isinstance(node.op, JAXOp) or foreign_rule(getattr(node.op, "scalar_op", node.op)):
            found.append(object())
        # An Op's `perform` is run afresh anyway.
        inputs = [variable.type() for variable in node.inputs]
        cotangents = [variable.type() for variable in node.outputs]
        take_down(partial(_gradients, node.op, inputs, cotangents), [*inputs, *cotangents])
        take_down(partial(_shapes, node.op, inputs), inputs)
    return found


def _content(value: Any) -> object:
    if scipy.sparse.issparse(value):
        return value.shape, *map(_content, (value.data, value.indices, value.indptr))
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        return repr(value)
    stored = np.ravel(compact(np.asarray(value)), "K")
    return value.dtype, value.shape, value.strides, hashlib.sha256(stored.data).digest()


def _functions(model: BaseModel, rv: Variable) -> Iterator[Callable[[], Sequence[Variable]]]:
    """Give the calls by which PyMC derives those graphs of a variable that may change."""
    if transform := model.rvs_to_transforms.get(rv):
        yield lambda: [transform.backward(model.rvs_to_values[rv], *rv.owner.inputs)]
    parents = [other for other in model.basic_RVs if other is not rv]
    ops = (op for node in toposort([rv], parents) for op in ops_within(node.op))
    if any(map(_has_own_density, ops)) or (transform and _is_own(transform)):
        yield lambda: [*model_terms(model, owners=[rv]).values()]
        yield lambda: [support_point(rv)]


def _users_nodes(outputs: Sequence[Variable]) -> Iterator[Apply]:
    for node in list(toposort(outputs)):
        op = getattr(node.op, "core_op", node.op)
        if isinstance(op, HasInnerGraph):
            yield from _users_nodes(op.fgraph.outputs)
        elif isinstance(op, JAXOp) or not is_shipped(type(getattr(op, "scalar_op", op))):
            yield node


def _gradients(op: Op, inputs: list[Variable], cotangents: list[Variable]) -> list[Variable]:
    pairs = zip(op.make_node(*inputs).outputs, cotangents, strict=True)
    known = {output: cotangent for output, cotangent in pairs if is_real(output)}
    options = {"disconnected_inputs": "ignore", "null_gradients": "return"}
    return pytensor.grad(None, [*filter(is_real, inputs)], known_grads=known, **options)


def _shapes(op: Op, inputs: list[Variable]) -> list[Variable]:
    shapes = op.infer_shape(op.make_node(*inputs), [tuple(v.shape) for v in inputs])
    return [pt.as_tensor(list(shape), dtype="int64") for shape in shapes]


def _has_own_density(op: Op) -> bool:
    is_custom = isinstance(op, CustomDistRV | CustomSymbolicDistRV)
    return is_custom or (isinstance(op, MeasurableOp) and not is_library(type(op).__module__))


def _is_own(transform: Transform) -> bool:
    parts = getattr(transform, "transform_list", ())
    return not is_library(type(transform).__module__) or any(map(_is_own, parts))


def _listing(outputs: Sequence[Variable], inputs: Sequence[Variable] = ()) -> list[object]:
    """List a graph so that one which is built again in the same way has the same list."""
    places: dict[Variable, object] = {variable: i for i, variable in enumerate(inputs)}

    def place(variable: Variable) -> object:
        if variable in places:
            return places[variable]
        if isinstance(variable, Constant):
            return _content(variable.data)
        # Of any other leaf, only a shared variable has a value.
        return _Same(variable) if isinstance(variable, SharedVariable) else type(variable.type)

    entries: list[object] = []
    for node in toposort(outputs, inputs):
        places |= {output: (len(entries), i) for i, output in enumerate(node.outputs)}
        entries.append((_operation(node.op), *map(place, node.inputs)))
    return [*entries, *map(place, outputs)]


def _operation(op: Op) -> object:
    if isinstance(op, HasInnerGraph):
        inner = _listing(op.fgraph.outputs, op.fgraph.inputs)
        return type(op), getattr(op, "info", None), inner
    own = getattr(op, "scalar_op", None) or getattr(op, "core_op", op)
    if not is_shipped(type(own), "leapjet"):
        return _UsersOp(own)
    # An Op on named dimensions may equal only itself.
    if isinstance(op, XOp):
        return type(op), repr(op.__getstate__())
    # Another's `==` may leave out a number, such as the factor of a scaled gradient.
    return op, [repr(value) for value in vars(own).values() if isinstance(value, float)]


class _UsersOp:
    """An Op equals itself, whatever it has noted meanwhile, and one with the same attributes."""

    def __init__(self, op: Op) -> None:
        self._op = op

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, _UsersOp) and type(other._op) is type(self._op)):
            return False
        ours, theirs = vars(self._op), vars(other._op)
        return ours.keys() == theirs.keys() and all(
            value is theirs[name] or (np.isscalar(value) and repr(value) == repr(theirs[name]))
            for name, value in ours.items()
        )

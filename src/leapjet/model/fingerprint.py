"""Take down all that a model's graphs are made from, to tell whether they still hold.

PyMC derives a density anew in every call. So it sees an array that was changed in place, and
whatever the user's own functions read by then. A fingerprint differs after any such change.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import support_point
from pymc.logprob.abstract import MeasurableOp
from pymc.logprob.transforms import Transform
from pymc.model.core import BaseModel
from pytensor.graph.basic import Constant, NominalVariable, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.link.jax.ops import JAXOp

from leapjet.backend.upstream.pytensor import forget_facts
from leapjet.lowering.registry import foreign_rule
from leapjet.lowering.user_ops import is_shipped, ops_within
from leapjet.lowering.values import compact
from leapjet.model.code_digests import op_digest, python_ops
from leapjet.model.passes.series import with_series_as_declared
from leapjet.model.python_values import is_library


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
    """List what the user's functions give by now, and what their Ops hold and read."""
    roots = _roots(model)
    try:
        derived = [*_derived(model, roots)]
    except Exception:
        # The call that needs this graph reports the error. No earlier graph may hide it.
        return [object()]
    found = _listing(derived, roots)
    for op in python_ops([*roots, *derived]):
        # A function in JAX is run once, when it is traced, and may read anything.
        is_traced = isinstance(op, JAXOp) or foreign_rule(op)
        found.append(object() if is_traced else (_Same(op), op_digest(op)))
    return found


def _content(value: Any) -> object:
    if scipy.sparse.issparse(value):
        return value.shape, *map(_content, (value.data, value.indices, value.indptr))
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        return repr(value)
    stored = np.ravel(compact(np.asarray(value)), "K")
    return value.dtype, value.shape, value.strides, hashlib.sha256(stored.data).digest()


def _derived(model: BaseModel, roots: Sequence[Variable]) -> Iterator[Variable]:
    """Build anew the graphs that come from functions, and are not held by the model."""
    transforms = {rv: t for rv in model.free_RVs if (t := model.rvs_to_transforms.get(rv))}
    for rv, transform in transforms.items():
        yield transform.backward(model.rvs_to_values[rv], *rv.owner.inputs)
    ops = (op for node in toposort(roots) for op in ops_within(node.op))
    if any(map(_has_own_density, ops)) or any(map(_is_own, transforms.values())):
        yield from with_series_as_declared(model).logp(sum=False)
        for rv in model.free_RVs:
            if model.rvs_to_initial_values.get(rv) is None:
                yield support_point(rv)


def _has_own_density(op: Op) -> bool:
    is_custom = isinstance(op, CustomDistRV | CustomSymbolicDistRV)
    return is_custom or (isinstance(op, MeasurableOp) and not is_library(type(op).__module__))


def _is_own(transform: Transform) -> bool:
    parts = getattr(transform, "transform_list", ())
    return not is_library(type(transform).__module__) or any(map(_is_own, parts))


def _listing(outputs: Sequence[Variable], known: Sequence[Variable] = ()) -> list[object]:
    """List a graph so that one which is built again in the same way has the same list."""
    places: dict[Variable, object] = {variable: _Same(variable) for variable in known}

    def place(variable: Variable) -> object:
        if variable in places:
            return places[variable]
        if isinstance(variable, Constant):
            return _content(variable.data)
        return variable.id if isinstance(variable, NominalVariable) else _Same(variable)

    entries: list[object] = []
    for node in toposort(outputs, known):
        places |= {output: (len(entries), i) for i, output in enumerate(node.outputs)}
        entries.append((_operation(node.op), *map(place, node.inputs)))
    return [*entries, *map(place, outputs)]


def _operation(op: Op) -> object:
    if not is_shipped(type(op), "leapjet"):
        return _Same(op)
    # An Op's `==` may leave out a number, such as the factor of a scaled gradient.
    inner = getattr(op, "scalar_op", op)
    numbers = [repr(value) for value in vars(inner).values() if isinstance(value, float)]
    if isinstance(op, HasInnerGraph):
        return type(op), getattr(op, "info", None), _listing(op.fgraph.outputs)
    return op, numbers

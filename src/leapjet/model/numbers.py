"""The numbers that a user has typed, and their arrays, are turned into data.

Two models that differ only in those then have equal graphs, and share their programs. A number
becomes a shared variable that nobody can set, since an edit of the model gives a new one.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pytensor
import pytensor.scalar as ps
from pymc.distributions.continuous import InterpolatedRV
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.transforms import IntervalTransform
from pymc.model.core import BaseModel
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.tensor import TensorConstant
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.basic import HalfNormalRV
from pytensor.tensor.random.op import RandomVariable

from leapjet.lowering.copying import rebuild, substituted
from leapjet.lowering.user_ops import is_shipped
from leapjet.lowering.walk import Walk
from leapjet.model.patterns import is_elementwise, is_real
from leapjet.model.twins import outputs_of

# Data is copied when it is bound. Beyond this many entries that costs memory, and a fit takes so
# long that its graphs hardly count.
LARGEST_ARRAY = 2**22
# Passes that spare small numbers a costly formula are told which are below this.
MODERATE = 10_000


def as_data(
    value: np.ndarray, shape: Sequence[int | None] | None = None, name: str | None = None
) -> Variable:
    """Make a variable that holds a value, which no rewrite can read."""
    shape = value.shape if shape is None else shape
    variable = pytensor.shared(value, name, shape=shape, borrow=True)
    variable.tag.is_literal = True
    return variable


def is_array(variable: Variable) -> bool:
    """Tell whether a variable is a constant that is dense, and not too large to become data."""
    return type(variable) is TensorConstant and variable.data.size <= LARGEST_ARRAY


def is_literal(variable: Variable) -> bool:
    """Tell whether `as_data` has made the variable."""
    return hasattr(variable.tag, "is_literal")


def parameters_as_data(model: BaseModel) -> dict[Variable, Variable]:
    """Give the new form of each distribution with constant parameters, and of all that follows."""
    done: dict[Variable, Variable] = {}
    for node in toposort(outputs_of(model)):
        if literals := dict(_literals(model, node)):
            inputs = [literals.get(i, done.get(v, v)) for i, v in enumerate(node.inputs)]
            done.update(zip(node.outputs, _with_inputs(node, inputs), strict=True))
        else:
            rebuild(node, done, strict=True)
    return done


def arrays_as_data(outputs: Sequence[Variable], names: Collection[str] = ()) -> list[Variable]:
    """Replace the constant arrays of reals in a graph, and the constants of these names."""
    found = {
        leaf: as_data(leaf.data, leaf.type.shape, leaf.name)
        for leaf in graph_inputs(outputs)
        if is_array(leaf)
        and (leaf.name in names or _holds_measurements(leaf.data))
        and np.isfinite(leaf.data).all()
    }
    return substituted(outputs, found)


def with_standard_constants(outputs: Sequence[Variable]) -> list[Variable]:
    """Put back each parameter that is 0 or 1, as those of a standard normal offset are."""
    literals = [leaf for leaf in graph_inputs(outputs) if is_literal(leaf)]
    values = {literal: literal.get_value(borrow=True) for literal in literals}
    found = {leaf: leaf.type.make_constant(x) for leaf, x in values.items() if _is_standard(x)}
    return substituted(outputs, found)


def _is_standard(value: np.ndarray) -> bool:
    return bool((value == 0).all() or (value == 1).all())


def _holds_measurements(array: np.ndarray) -> bool:
    """Rewrites gain from an array of equal entries, and from a matrix such as the identity."""
    if array.dtype.kind != "f" or array.size < 2 or (array == array.flat[0]).all():
        return False
    return array.ndim < 2 or not ((array == 0) | (np.abs(array) == 1)).all()


def _literals(model: BaseModel, node: Apply) -> Iterator[tuple[int, Variable]]:
    """Yield the place and the new form of each constant parameter of a distribution."""
    for place in _places(node):
        parameter = node.inputs[place]
        if (value := _value(parameter)) is None:
            continue
        if _is_standard(value) and _is_bound(model, node, place):
            continue
        dtype = "float64" if _takes_reals(node) else parameter.type.dtype
        literal = as_data(value.astype(dtype), parameter.type.shape)
        if (np.abs(value) < MODERATE).all():
            literal.tag.below = MODERATE
        yield place, literal


def _places(node: Apply) -> Sequence[int]:
    """List the inputs of a distribution that are parameters, and that no shape depends on."""
    op = node.op
    if not is_shipped(type(op)) or isinstance(op, CustomDistRV | InterpolatedRV):
        return ()
    if isinstance(op, TruncatedRV):
        return range(2, len(node.inputs))
    if isinstance(op, RandomVariable):
        places, ranks = range(2, len(node.inputs)), op.ndims_params
    elif isinstance(op, SymbolicRandomVariable) and op.extended_signature:
        (_, _, places), _ = op.get_input_output_type_idxs(op.extended_signature)
        ranks = op.ndims_params
    else:
        return ()
    return [
        place
        for place, rank in zip(places, ranks, strict=True)
        if rank < 2 and (op.ndim_supp == 0 or is_real(node.inputs[place]))
    ]


def _takes_reals(node: Apply) -> bool:
    """Tell whether a distribution is the same with the parameter 2.0 as with 2."""
    op = node.op
    is_family = isinstance(op, RandomVariable) or _is_scalar_family(node)
    return is_family and is_real(node.outputs[-1])


def _is_scalar_family(node: Apply) -> bool:
    signature = getattr(node.op, "extended_signature", None) or ""
    return signature.startswith("[rng],[size],") and signature.endswith("->[rng],()")


def _value(parameter: Variable) -> np.ndarray | None:
    """Compute a parameter that is made of finite numbers alone.

    A cast to integers is left in sight of the check for fractions.
    """
    for each in ancestors([parameter]):
        if each.owner is None:
            is_number = is_array(each)
        else:
            rounds = is_elementwise(each, ps.Cast) and not is_real(each)
            is_number = isinstance(each.owner.op, DimShuffle | Elemwise) and not rounds
            is_number &= is_shipped(type(getattr(each.owner.op, "scalar_op", each.owner.op)))
        if not is_number:
            return None
    (value,) = Walk().run(FunctionGraph([], [parameter]), [])
    return value if value.dtype.kind in "iuf" and np.isfinite(value).all() else None


def _is_bound(model: BaseModel, node: Apply, place: int) -> bool:
    """A bound of 0 or 1 lets a logarithm cancel a transform, which keeps the far tail exact."""
    transform = model.rvs_to_transforms.get(node.outputs[-1])
    if isinstance(transform, IntervalTransform):
        return any(bound is node.inputs[place] for bound in transform.args_fn(*node.inputs))
    return isinstance(node.op, HalfNormalRV) and place == 2


def _with_inputs(node: Apply, inputs: list[Variable]) -> list[Variable]:
    op, outputs = node.op, [output.clone() for output in node.outputs]
    if _is_scalar_family(node) and [v.type for v in inputs] != [v.type for v in node.inputs]:
        # Its inner graph holds the types of its inputs.
        new = op.rebuild_rv(*inputs[2:], size=inputs[1]).owner
        op, inputs = new.op, new.inputs
    return list(Apply(op, inputs, outputs).outputs)

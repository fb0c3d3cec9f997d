"""A model with `pm.Minibatch` is read as the same model on its whole data."""

from pymc.data import MinibatchOp
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.truncated import TruncatedRV
from pymc.model.core import BaseModel
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.shape import SpecifyShape

from leapjet.errors import ModelError
from leapjet.model.patterns import operation
from leapjet.model.twins import outputs_of, twin_of


def on_whole_data(model: BaseModel) -> BaseModel:
    """Return the model if it has no minibatch, or else a copy of it that shares its data."""
    return twin_of(model, _replacements)


def _replacements(model: BaseModel) -> dict[Variable, Variable]:
    whole: dict[Variable, Variable] = {}
    for node in toposort(outputs_of(model)):
        try:
            _rebuild(node, whole)
        except (TypeError, ValueError, AssertionError) as error:
            fault = f"has the size of a batch written in it ({error})"
            raise _refusal(model, node, fault) from None
    for potential in whole.keys() & model.potentials:
        raise _refusal(model, potential.owner, "may be scaled from a batch to the whole by hand")
    for rv in filter(whole.__contains__, model.free_RVs):
        is_scaled = isinstance(rv.owner.op, MinibatchRandomVariable)
        if is_scaled or any(whole.get(v, v).type != v.type for v in (rv, *rv.owner.inputs)):
            raise _refusal(model, rv.owner, "has an unknown for each row of a batch")
    return whole


def _rebuild(node: Apply, whole: dict[Variable, Variable]) -> None:
    inputs = [whole.get(variable, variable) for variable in node.inputs]
    if isinstance(node.op, MinibatchOp):
        # Its last input and output are the random state.
        whole.update(zip(node.outputs[:-1], inputs[:-1], strict=True))
    elif inputs != node.inputs:
        for old, new in zip(node.outputs, _applied(node, inputs), strict=True):
            whole[old], new.name = new, old.name


def _applied(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Make a node anew, since its types, and an inner graph's, may hold the size of a batch."""
    op = node.op
    if isinstance(op, MinibatchRandomVariable):
        # Nothing is left to scale up, whatever `total_size` says.
        return [inputs[0].owner.clone().outputs[inputs[0].index]]
    if isinstance(op, SpecifyShape):
        return [inputs[0].copy()]
    if isinstance(op, TruncatedRV):
        base = _applied(op.base_rv_op.make_node(*node.inputs[:-2]), inputs[:-2])[-1]
        return op.rv_op(base, *inputs[-2:], op.max_n_steps).owner.outputs
    if isinstance(op, SymbolicRandomVariable) and hasattr(op, "rv_op") and op.extended_signature:
        moved = Apply(op, inputs, [output.type() for output in node.outputs])
        return op.rebuild_rv(*op.dist_params(moved), size=op.size_param(moved)).owner.outputs
    if isinstance(op, OpFromGraph):
        body, fresh = op.fgraph.unfreeze(), [variable.type() for variable in inputs]
        inner = dict(zip(body.inputs, fresh, strict=True))
        for each in body.toposort():
            _rebuild(each, inner)
        op = op.clone_with_inner_graph(
            FunctionGraph(fresh, [inner.get(v, v) for v in body.outputs])
        )
    new = op.make_node(*inputs)
    if any(v not in inputs and isinstance(operation(v), SpecifyShape) for v in new.inputs):
        raise ValueError(f"{op} takes only that size")
    return new.outputs


def _refusal(model: BaseModel, node: Apply, fault: str) -> ModelError:
    owners = (*model.potentials, *model.basic_RVs, *model.deterministics)
    own = [owner for owner in owners if owner.owner is node]
    name = (own or [owner for owner in owners if node in toposort([owner])])[0].name
    return ModelError(
        f"leapjet fits a model with pm.Minibatch on its whole data, but '{name}' {fault}. "
        "Write the model on the whole data, or use pm.fit."
    )

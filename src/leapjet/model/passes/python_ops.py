"""Keep PyMC and PyTensor from folding a user's Op into a constant.

Graphs are kept from call to call, so a folded Op would never be asked again.
"""

from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type import DenseTensorType

from leapjet.lowering.opaque import Opaque
from leapjet.lowering.user_ops import runs_user_code
from leapjet.model.passes.sweeps import Outputs, replaced, with_op
from leapjet.model.patterns import is_data, operation


class Unfolded(Op):
    """Run a user's Op that takes no array, and so has no input which could be hidden."""

    __props__ = ("core_op",)

    def __init__(self, core_op: Op) -> None:
        self.core_op = core_op

    def make_node(self, *inputs: Any) -> Apply:
        """Declare the outputs of the user's Op."""
        node = self.core_op.make_node(*inputs)
        return Apply(self, node.inputs, [variable.type() for variable in node.outputs])

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        """Refuse to become a constant."""
        return False

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        """Ask the user's Op."""
        self.core_op.perform(node, inputs, outputs)


def unfolded(outputs: Outputs) -> Outputs:
    """Hide one input of each user's Op, since only a node with constant inputs is folded."""
    return replaced(outputs, _hidden)


def _hidden(node: Apply) -> Outputs | None:
    op = node.op
    if isinstance(op, RandomVariable | Unfolded) or not runs_user_code(op):
        return None
    if isinstance(op, HasInnerGraph) and not is_data(node.outputs[0]):
        return None
    arrays = [i for i, v in enumerate(node.inputs) if isinstance(v.type, DenseTensorType)]
    if not arrays:
        return with_op(node, Unfolded(op)) if is_data(node.outputs[0]) else None
    inputs = list(node.inputs)
    if isinstance(operation(inputs[arrays[-1]]), Opaque):
        return None
    inputs[arrays[-1]] = Opaque()(inputs[arrays[-1]])
    return node.clone_with_new_inputs(inputs).outputs

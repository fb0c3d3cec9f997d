"""Copy a graph a node at a time, with some of its variables replaced."""

from collections.abc import Mapping, Sequence

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort


def rebuild(node: Apply, replaced: dict[Variable, Variable], strict: bool = False) -> None:
    """If an input of the node has been `replaced`, replace its outputs by those of a copy."""
    if any(variable in replaced for variable in node.inputs):
        copy = node.clone_with_new_inputs([replaced.get(v, v) for v in node.inputs], strict=strict)
        replaced.update(zip(node.outputs, copy.outputs, strict=True))


def substituted(outputs: Sequence[Variable], leaves: Mapping[Variable, Variable]) -> list[Variable]:
    """Copy a graph with some of its variables replaced by others of the same types."""
    replaced = dict(leaves)
    for node in toposort(outputs, leaves) if leaves else ():
        rebuild(node, replaced, strict=True)
        # A node may have a second output, which is not replaced.
        replaced.update((v, leaves[v]) for v in node.outputs if v in leaves)
    return [replaced.get(output, output) for output in outputs]

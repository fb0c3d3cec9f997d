"""Copy a graph a node at a time, with some of its variables replaced."""

from pytensor.graph.basic import Apply, Variable


def rebuild(node: Apply, replaced: dict[Variable, Variable], strict: bool = False) -> None:
    """If an input of the node has been `replaced`, replace its outputs by those of a copy."""
    if any(variable in replaced for variable in node.inputs):
        copy = node.clone_with_new_inputs([replaced.get(v, v) for v in node.inputs], strict=strict)
        replaced.update(zip(node.outputs, copy.outputs, strict=True))

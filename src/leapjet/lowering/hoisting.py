"""Hoisting: take the work on data alone out of a graph that is evaluated at many points."""

from pytensor.graph.fg import FunctionGraph


def split_by_inputs(graph: FunctionGraph, count: int) -> tuple[FunctionGraph, FunctionGraph]:
    """Split a graph into the part that depends on none of its first `count` inputs, and the rest.

    The first part takes the other inputs. The second takes those `count`, then the first's outputs.
    """
    varying = set(graph.inputs[:count])
    needed = graph.inputs[count:]
    for node in graph.toposort():
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
            needed += [v for v in node.inputs if v.owner and v not in varying]
    needed = list(dict.fromkeys(needed))
    return (
        FunctionGraph(graph.inputs[count:], needed, clone=True),
        FunctionGraph([*graph.inputs[:count], *needed], graph.outputs, clone=True),
    )

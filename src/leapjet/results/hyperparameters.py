"""Tell when a variable mixes slowly because it scales the many entries of another."""

import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i

from leapjet.model.patterns import is_elementwise
from leapjet.results.unknowns import Unknowns

FEWEST_SCALED = 16


def explain_slow(unknowns: Unknowns, name: str) -> str:
    """Give the reason for a variable's slow mixing, if the model shows one, and a way out."""
    if scaled := _scaled_by(unknowns, name):
        return (
            f"It sets the scale of the {unknowns.size(scaled)} entries of '{scaled}', and can move "
            f"only as far as they follow: take more draws, or give '{name}' a more informative "
            "prior."
        )
    # The prior of any other variable, such as the N(0, 1) of an offset, is the model itself.
    for scale in unknowns.continuous:
        if unknowns.may_be_scale(scale) and _scaled_by(unknowns, scale) == name:
            return (
                f"The chains mix slowly there: take more draws, or give its scale '{scale}' a more "
                "informative prior."
            )
    return "The chains mix slowly there: take more draws."


def _scaled_by(unknowns: Unknowns, name: str) -> str | None:
    """Name the largest variable whose prior a small, bounded one sets, or that it multiplies."""
    if unknowns.size(name) >= FEWEST_SCALED or unknowns.bounds(name)[0] == float("-inf"):
        return None
    model = unknowns.model
    sources: dict[Variable, set[str]] = {}
    found = set(unknowns.children(name))
    for node in toposort([*model.basic_RVs, *model.potentials]):
        sides = [sources.get(each, set()) for each in node.inputs]
        op, result = getattr(node.op, "core_op", node.op), node.outputs[0]
        is_product = isinstance(op, Dot) or is_elementwise(result, (ps.Mul, ps.TrueDiv))
        if is_product and any(name in side for side in sides):
            found.update(*(side for side in sides if name not in side))
        for output in () if isinstance(op, Shape | Shape_i) else node.outputs:
            is_free = output in model.free_RVs
            sources[output] = {output.name} if is_free else set().union(*sides)
    large = [each for each in unknowns.continuous if each in found]
    largest = max(large, key=unknowns.size, default=None)
    return largest if largest and unknowns.size(largest) >= FEWEST_SCALED else None

"""Let one effect's site follow the other effects of the same groups.

A group's data confound its intercept with its slopes. If each were mapped alone, a change of one
scale would move one of them without the others, which the data resist.
"""

from collections.abc import Sequence
from dataclasses import replace

from pytensor.graph.basic import Variable

from leapjet.model.graphs import ModelGraphs
from leapjet.model.reparameterization.candidates import Candidate


def with_siblings(graphs: ModelGraphs, effect: Candidate, others: Sequence[Candidate]) -> Candidate:
    """Give an effect a part for each of the others, which must be mapped before it."""

    def build() -> Candidate:
        parts = {f"sibling_{number}": _as_used(each) for number, each in enumerate(others)}
        parents = [v for each in others for v in (each.value, *each.parents)]
        return replace(
            effect,
            parts=effect.parts | parts,
            parents=tuple(dict.fromkeys([*effect.parents, *parents])),
            # Its map also takes the resistance of the data off their scales.
            scales=tuple(v for each in (effect, *others) for v in each.scales),
            siblings=tuple(each.value for each in others),
        )

    return graphs.cached(("siblings", effect, *others), build) if others else effect


def _as_used(effect: Candidate) -> Variable:
    """Give the effect as it enters the model, whether that is written centred or not."""
    parts = effect.parts
    if parts["scale"] is parts["own_scale"] and parts["location"] is parts["own_location"]:
        return parts["offset"] + effect.value
    noise = (effect.value - parts["own_location"]) / parts["own_scale"]
    return parts["offset"] + parts["location"] + parts["scale"] * noise

"""Draws that PyMC makes from a rounded number, or by a rejection that may never end."""

from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Apply
from pytensor.tensor.random.basic import NegBinomialRV

from leapjet.lowering.random.counts import NegBinomialByLogitRV
from leapjet.model.passes.families import logit_of
from leapjet.model.passes.matrices import correlation_draws
from leapjet.model.passes.sweeps import Outputs, replaced
from leapjet.model.passes.truncation import truncated_draws


def with_exact_draws(outputs: Outputs) -> Outputs:
    """Replace each such draw by one that is right for all valid parameters."""
    return replaced(outputs, _draws)


def _draws(node: Apply) -> Outputs | None:
    if isinstance(node.op, TruncatedRV):
        return truncated_draws(node)
    if type(node.op) is NegBinomialRV and (logit := logit_of(node.inputs[3])) is not None:
        # Near the Poisson limit the probability rounds to 1, and only its logit holds the mean.
        op = NegBinomialByLogitRV(dtype=node.op.dtype)
        return op.make_node(*node.inputs[:3], logit).outputs
    return correlation_draws(node)

"""Draw a truncated variable exactly, however little probability its interval has.

A first attempt is quick: the family's quantile function, or else a few rounds of rejection. Each
entry that it leaves open is found by bisection on the log CDF or the log survival, whichever is
smaller, so nothing rounds to 0 or 1.
"""

from collections.abc import Callable, Sequence
from typing import Any

import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import collect_default_updates
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan import until
from pytensor.tensor.basic import ARange
from pytensor.tensor.random.basic import NegBinomialRV

from leapjet.lowering.boundary import is_rng
from leapjet.lowering.rules.draws import DrawCheck
from leapjet.model.passes.families import logit_of
from leapjet.model.passes.scalar_ops import halfway
from leapjet.model.passes.sweeps import Outputs
from leapjet.model.patterns import is_real

ROUNDS = 32
# A bisection over all floats takes 64 steps.
MOST_STEPS = 80
# A quantile is taken if its CDF is right to this share of the interval's probability.
TOLERANCE = 1e-9
# If the log CDFs at its ends differ by less, the density is flat over the interval.
FLAT = 1e-11
LARGEST_COUNT = 2.0**62

type Family = Callable[[Sequence[Variable]], Variable]
"""Gives the variable without its truncation, from the inputs of its Op."""


def truncated_draws(node: Apply) -> Outputs | None:
    """Give the draw and the next RNGs of a `TruncatedRV`.

    Without a CDF, PyMC's own rejection stays, and raises an error if it does not end.
    """
    *inputs, lower, upper = node.inputs
    family, inputs = _family(node.op.base_rv_op, inputs)
    base = family(inputs)
    is_count = not is_real(base)
    lower, upper = lower.astype("float64"), upper.astype("float64")
    if is_count:
        lower, upper = pt.ceil(lower), pt.floor(upper)
    low, high = (lower - 1, pt.minimum(upper, LARGEST_COUNT)) if is_count else (lower, upper)
    if (conditions := _conditions(base, inputs)) is None:
        return None

    (low_cdf, low_sf), (high_cdf, high_sf) = (_tails(base, end) for end in (low, high))
    has_mass = (lower <= upper) & ~pt.isinf(high_cdf) & ~pt.isinf(low_sf)
    conditions.append(("bounds between which it has some probability", has_mass.all()))
    first = next(i for i, each in enumerate(inputs) if is_rng(each))
    inputs[first], u = pt.random.uniform(size=base.shape, rng=inputs[first], return_next_rng=True)
    cdf = pt.logaddexp(low_cdf + pt.log1p(-u), high_cdf + pt.log(u))
    sf = pt.logaddexp(low_sf + pt.log1p(-u), high_sf + pt.log(u))
    on_left = cdf < sf
    span = pt.switch(on_left, high_cdf - low_cdf, low_sf - high_sf)
    low, high = (pt.broadcast_to(end, u.shape) for end in (low, high))

    rngs = [each for each in inputs if is_rng(each)]
    if not is_count and (quantile := _quantile(base, pt.exp(cdf))) is not None:
        guess, is_done = pt.switch(pt.isnan(quantile), low, quantile), pt.zeros_like(u, bool)
    else:
        guess, is_done, *rngs = _rejection(family, inputs, lower, upper, pt.zeros_like(u))
    if not is_count:
        guess = pt.switch(span < FLAT, low + u * (high - low), guess)
        is_done |= span < FLAT
    # An invalid parameter must not keep the search going.
    is_done |= pt.isnan(span)
    probe = pt.clip(guess, low, high)
    state = [pt.switch(is_done, probe, low), pt.switch(is_done, probe, high), probe]
    slack = -pt.ones_like(u) if is_count else TOLERANCE * pt.minimum(span, 1)
    draws = _bisection(family, inputs, state, [on_left, pt.switch(on_left, cdf, sf), slack])
    for phrase, condition in conditions:
        draws = DrawCheck(ValueError, f"it needs {phrase}")(draws, condition)
    return [draws.astype(node.outputs[0].dtype), *rngs[: len(node.outputs) - 1]]


def _family(op: Any, inputs: list[Variable]) -> tuple[Family, list[Variable]]:
    """A negative binomial goes into the loops with its logit, as its probability may be rounded."""
    if type(op) is NegBinomialRV and (logit := logit_of(inputs[3])) is not None:
        return lambda own: op.make_node(*own[:3], pt.sigmoid(own[3])).out, [*inputs[:3], logit]
    return lambda own: op.make_node(*own).default_output(), inputs


def _conditions(base: Variable, inputs: list[Variable]) -> list[tuple[str, Variable]] | None:
    """List what the CDF asks of the parameters. Give None if there is no CDF for whole arrays."""
    try:
        logcdf = pm.logcdf(base, pt.dvector(), warn_rvs=False)
    except (NotImplementedError, TypeError):
        return None
    nodes = list(toposort([logcdf], inputs))
    if any(isinstance(node.op, ARange) for node in nodes):
        return None
    checks = [node for node in nodes if isinstance(node.op, CheckParameterValue)]
    return [(node.op.msg, pt.all(node.inputs[1:])) for node in checks]


def _tails(base: Variable, x: Variable) -> tuple[Variable, Variable]:
    logcdf = pm.logcdf(base, x, warn_rvs=False)
    return logcdf, pt.log1mexp(logcdf)


def _quantile(base: Variable, p: Variable) -> Variable | None:
    try:
        return pm.icdf(base, p, warn_rvs=False).astype("float64")
    except NotImplementedError:
        return None


def _rejection(
    family: Family, inputs: list[Variable], lower: Variable, upper: Variable, blank: Variable
) -> Outputs:
    """Give each entry's first draw between the bounds, whether it has one, and the next RNGs."""
    rngs = [each for each in inputs if is_rng(each)]

    def attempt(draws: Variable, is_done: Variable, *rest: Variable) -> Any:
        own, (lower, upper, *parameters) = rest[: len(rngs)], rest[len(rngs) :]
        sources = {True: iter(own), False: iter(parameters)}
        new = family([next(sources[is_rng(each)]) for each in inputs])
        updates = collect_default_updates(new, must_be_shared=False)
        draws = pt.specify_shape(pt.switch(is_done, draws, new.astype("float64")), blank.type.shape)
        is_done = pt.specify_shape((draws >= lower) & (draws <= upper), blank.type.shape)
        return [draws, is_done, *(updates[rng] for rng in own)], until(is_done.all())

    draws, is_done, *following = pytensor.scan(
        attempt,
        outputs_info=[blank.astype("float64"), blank.astype("bool"), *rngs],
        non_sequences=[lower, upper, *(each for each in inputs if not is_rng(each))],
        n_steps=ROUNDS,
        return_updates=False,
    )
    return [draws[-1], is_done[-1], *following]


def _bisection(family: Family, inputs: list[Variable], state: Outputs, goal: Outputs) -> Variable:
    """Find the least x whose CDF reaches the goal, above a low end and up to a high one."""
    is_count, shape = not is_real(family(inputs)), state[0].type.shape

    def step(low: Variable, high: Variable, probe: Variable, *rest: Variable) -> Any:
        on_left, wanted, slack, *parameters = rest
        given = iter(parameters)
        cdf, sf = _tails(family([v.type() if is_rng(v) else next(given) for v in inputs]), probe)
        excess = pt.switch(on_left, cdf - wanted, wanted - sf)
        is_open, is_hit = low < high, abs(excess) <= slack
        low = pt.switch(is_open & (is_hit | (excess < 0)), probe, low)
        high = pt.switch(is_open & (is_hit | ~(excess < 0)), probe, high)
        probe = halfway(low, high)
        if is_count:
            probe = pt.maximum(pt.floor(probe), low + 1)
        is_open = (low < probe) & (probe < high)
        results = [pt.switch(is_open, low, high), high, probe]
        return [pt.specify_shape(x, shape) for x in results], until(~is_open.any())

    _, high, _ = pytensor.scan(
        step,
        outputs_info=[pt.specify_shape(x.astype("float64"), shape) for x in state],
        non_sequences=[*goal, *(each for each in inputs if not is_rng(each))],
        n_steps=MOST_STEPS,
        return_updates=False,
    )
    return high[-1]

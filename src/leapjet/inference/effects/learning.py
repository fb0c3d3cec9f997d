"""Fit the anchors and the proposals of the block update, and look for reasons not to use it.

Such a reason is an `UnsupportedError`, or a `LinAlgError` if an approximation does not exist.
"""

import itertools
from collections.abc import Callable

import numpy as np

from leapjet.errors import UnsupportedError
from leapjet.inference.effects.conditional import Effects
from leapjet.inference.effects.marginal import Marginal
from leapjet.inference.effects.mixture import Mixture
from leapjet.inference.effects.parameters import Anchors, BlockParameters
from leapjet.inference.normal import Normal
from leapjet.options.block_update import BLOCK_LEARNING

# A row's curvature is measured between these multiples of its width, in units of its own precision.
REACHES = np.array([-12, -9, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 9, 12])

type Pilot = Callable[[BlockParameters, np.ndarray, int], tuple[np.ndarray, np.ndarray, float]]
"""Runs all chains from their positions for some draws. It gives where they end, and the acceptance
rates of each chain's hyperparameters and of all the Hamiltonian moves."""


@np.errstate(all="ignore")
def learn(
    effects: Effects, positions: np.ndarray, pilot: Pilot, generator: np.random.Generator
) -> tuple[BlockParameters, np.ndarray]:
    """Learn from where NUTS has brought the chains, and give where they stand afterwards."""
    marginal, starts = Marginal(effects, positions[0]), positions[:, effects.hyperparameters]
    marginal.move_anchors(starts[0], generator)
    mode = marginal.mode(starts[0])
    marginal.move_anchors(mode, generator)
    _refuse_heavy_tails(effects, marginal.anchors, mode)
    proposal = _covering(marginal, _at_modes(marginal, mode, starts), generator)
    noise = generator.standard_normal((len(starts), len(effects.entries)))
    pairs = zip(map(marginal.given, starts), noise, strict=True)
    positions = np.array([there.position(there.at(u)) for there, u in pairs])
    parameters = BlockParameters(marginal.anchors, proposal, 1)
    while parameters.steps < BLOCK_LEARNING.most_steps:
        positions, _, refreshed = pilot(parameters, positions, BLOCK_LEARNING.short_pilot)
        if refreshed >= BLOCK_LEARNING.wanted_refresh:
            break
        parameters = parameters._replace(steps=2 * parameters.steps)
    positions, accepted, refreshed = pilot(parameters, positions, BLOCK_LEARNING.long_pilot)
    if refreshed < BLOCK_LEARNING.least_refresh or accepted.min() < BLOCK_LEARNING.least_acceptance:
        raise UnsupportedError("the effects or their hyperparameters are far from normal")
    return parameters, positions


def _refuse_heavy_tails(effects: Effects, anchors: Anchors, theta: np.ndarray) -> None:
    """Ask that each row's posterior be log-concave, so that the effects have no hidden tail."""
    slopes = [effects.density(theta, anchors.centres + at * anchors.widths)[1] for at in REACHES]
    curvatures = -np.diff(slopes, axis=0) * anchors.widths / np.diff(REACHES)[:, None]
    least, most = curvatures.min(axis=0), curvatures.max(axis=0)
    is_concave = least > -np.where(
        most < BLOCK_LEARNING.largest_leverage,
        BLOCK_LEARNING.largest_convexity,
        BLOCK_LEARNING.rounding,
    )
    is_quadratic = most - least < BLOCK_LEARNING.rounding
    if not np.where(effects.partners == np.arange(len(least)), is_concave, is_quadratic).all():
        raise UnsupportedError("the density of the effects has a heavy tail, or an edge")


def _at_modes(marginal: Marginal, first: np.ndarray, starts: np.ndarray) -> Mixture:
    """Put a component at each mode that a chain leads to."""
    proposal = Mixture.of(marginal.normal(marginal.mode(first)))

    def distance(theta: np.ndarray) -> float:
        return float(np.linalg.norm(proposal.whitened(theta[None]), axis=-1).min())

    for start in starts:
        if (
            distance(start) > BLOCK_LEARNING.far
            and distance(mode := marginal.mode(start)) > BLOCK_LEARNING.same_mode
        ):
            proposal = proposal.beside(marginal.normal(mode))
    return proposal


def _covering(marginal: Marginal, proposal: Mixture, generator: np.random.Generator) -> Mixture:
    """Fit the proposal by importance sampling, and add a component wherever it is still thin."""
    modes = [*map(Normal, proposal.means, proposal.factors)]
    probed = [_probed(marginal, mode) for mode in modes]
    probes, heights = map(np.concatenate, zip(*probed, strict=True))
    used, points, values = list[Mixture](), np.empty((0, probes.shape[1])), np.empty(0)
    while len(proposal.shares) <= BLOCK_LEARNING.most_components:
        new = [proposal.draw(generator) for _ in range(BLOCK_LEARNING.importance_draws)]
        used, points = [*used, proposal], np.concatenate([points, new])
        values = np.append(
            values, np.nan_to_num([*map(marginal, new)], nan=-np.inf, neginf=-np.inf)
        )
        densities = np.logaddexp.reduce([each.log_density(points) for each in used])
        weights = values - densities + np.log(len(used))
        mass = np.logaddexp.reduce(weights) - np.log(len(weights))
        for _ in range(BLOCK_LEARNING.em_steps):
            proposal = proposal.refitted(points, np.exp(weights - mass))
        seen, levels = np.concatenate([probes, points]), np.concatenate([heights, values])
        excess = levels - mass - proposal.log_density(seen)
        excess[levels < levels.max() - BLOCK_LEARNING.negligible] = -np.inf
        if excess.max() < BLOCK_LEARNING.highest_weight:
            return proposal
        thin = seen[excess.argmax()]
        nearest = min(modes, key=lambda mode: np.linalg.norm(mode.whitened(thin)))
        reach = (thin - nearest.mean) / 3
        covariance = nearest.factor @ nearest.factor.T + np.outer(reach, reach)
        proposal = proposal.beside(Normal(thin - reach, np.linalg.cholesky(covariance)))
    raise UnsupportedError("no proposal covers the tails of the hyperparameters")


def _probed(marginal: Marginal, mode: Normal) -> tuple[np.ndarray, np.ndarray]:
    """Go out from a mode along each hyperparameter, with the others following, fixed, and climbing.

    A tail often bends, as when other scales take over from one that vanishes.
    """
    covariance, top = mode.factor @ mode.factor.T, marginal(mode.mean)
    alone = np.diag(np.diag(np.linalg.inv(covariance)) ** -0.5)
    following = covariance / mode.deviations[:, None]
    paths = [(direction, np.empty((0, len(alone)))) for direction in (*following, *alone)]
    for direction in following if len(alone) > 1 else ():
        # These are the principal axes of the others, given this one.
        variances, axes = np.linalg.eigh(covariance - np.outer(direction, direction))
        paths.append((direction, (axes * np.sqrt(np.abs(variances))).T[1:]))
    points, values = [mode.mean], [top]
    for (direction, across), sign in itertools.product(paths, (1, -1)):
        last, theta, reached, heading = top, mode.mean, 0.0, sign * direction
        for distance in BLOCK_LEARNING.probes:
            ahead, value = _climbed(marginal, theta + (distance - reached) * heading, across)
            if np.isnan(value) and last > top - BLOCK_LEARNING.negligible:
                raise np.linalg.LinAlgError
            if not value > top - 2 * BLOCK_LEARNING.negligible:
                break
            theta, reached, heading = ahead, distance, (ahead - theta) / (distance - reached)
            points.append(theta)
            values.append(last := value)
    return np.array(points), np.array(values)


def _climbed(marginal: Marginal, theta: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, float]:
    """Take a Newton step along each axis, which is about a standard deviation long."""
    value = marginal(theta)
    if not (len(axes) and np.isfinite(value)):
        return theta, value
    up, down = (np.array([marginal(theta + sign * axis) for axis in axes]) for sign in (1, -1))
    lengths = (up - down) / 2 / np.maximum(2 * value - up - down, 0.25)
    ahead = theta + np.nan_to_num(lengths, posinf=0, neginf=0) @ axes
    return (ahead, higher) if (higher := marginal(ahead)) > value else (theta, value)

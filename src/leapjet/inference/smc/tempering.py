"""One run of SMC: raise the likelihood's power `beta` from 0 to 1, and add up the evidence.

A stage goes about as far as one reweighting could go with `threshold` of the sample left effective.
It gets there in several small reweightings, with a move after each. All moves then serve the
estimates, whose variance falls with their number.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from leapjet.errors import ModelError
from leapjet.inference.smc.moves import Integrator, Tuning, metrics, move
from leapjet.inference.smc.trajectory import Particles
from leapjet.options.smc import TEMPERING

"""The particles are resampled when a smaller share of them is effective."""


class Settings(NamedTuple):
    """The settings that `leapjet.sample_smc` documents."""

    threshold: float = 0.5
    correlation_threshold: float = 0.01


class Stage(NamedTuple):
    """Where a run stands after a stage."""

    beta: float
    log_evidence: float
    """The log of the prior's mean of the likelihood to the power `beta`."""
    accept_rate: float
    moves: int
    gradients: int
    """The gradients that each particle has taken in the stage."""


class Population:
    """Weighted particles, which stand for the prior times the likelihood to the power `beta`."""

    def __init__(
        self,
        integrate: Integrator,
        particles: Particles,
        log_share: float,
        generator: np.random.Generator,
    ) -> None:
        """Begin with draws from that share of the prior in which the likelihood is not 0."""
        self.particles, self.beta, self.log_evidence = particles, 0.0, log_share
        self._integrate, self._generator = integrate, generator
        self._log_weights = np.full(len(particles.prior), -math.log(len(particles.prior)))
        self._tuning, self._factors = Tuning(), list[np.ndarray]()
        self._moves = 0
        self._luck = np.zeros_like(self._log_weights)
        """For each particle, the sum of the relative gains of its weight in this stage."""
        self._record: list[tuple[float, int]] = []
        """The acceptance rate and the leapfrog steps of each move of this stage."""

    def run(self, settings: Settings) -> Iterator[Stage | None]:
        """Yield None after each move, and a `Stage` after each stage. The weights end equal."""
        moves, stalls = TEMPERING.fewest_moves, 0
        while self.beta < 1:
            least = self.beta * (
                1 + TEMPERING.least_rise * math.sqrt(-math.log(settings.threshold))
            )
            self._record, self._luck, variances = [], np.zeros_like(self._luck), 0.0
            while len(self._record) < moves and self.beta < 1:
                variances += self._reweight(-math.log(settings.threshold) / moves**2)
                self._move()
                yield None
            # If each move forgot the likelihood before it, the variances would just add up.
            weights = np.exp(self._log_weights)
            memory = weights @ (self._luck - weights @ self._luck) ** 2 / (variances or 1)
            moves = min(
                max(round(TEMPERING.moves_per_memory * memory), TEMPERING.fewest_moves),
                TEMPERING.most_moves,
            )
            stalls = stalls + 1 if self.beta <= least and self.beta < 1 else 0
            if stalls == TEMPERING.most_stalls:
                raise ModelError(
                    f"SMC cannot raise the likelihood's power beyond {self.beta:.3g}, where the "
                    "particles run off to ever higher likelihoods. The posterior is probably "
                    "improper: bound the Potentials, and keep scales away from 0 by their priors."
                )
            if self.beta == 1:
                yield from self._separate(settings.correlation_threshold)
            rates, steps = zip(*self._record, strict=True)
            yield Stage(self.beta, self.log_evidence, np.mean(rates), len(steps), sum(steps))

    def _reweight(self, divergence: float) -> float:
        """Raise `beta` as far as `divergence` allows, and give the variance of the new factors."""
        likelihood, weights = self.particles.likelihood, np.exp(self._log_weights)
        peak = likelihood[weights > 0].max()
        below = np.minimum(likelihood - peak, 0)
        rise = next_rise(below, weights, divergence, 1 - self.beta)
        beta = 1.0 if rise == 1 - self.beta else min(self.beta + rise, 1.0)
        rise, self.beta = beta - self.beta, beta
        log_mean = math.log(weights @ np.exp(rise * below))
        self.log_evidence += rise * peak + log_mean
        self._log_weights += rise * below - log_mean
        gains = np.expm1(rise * below - log_mean)
        self._luck += gains
        if (
            np.exp(2 * self._log_weights).sum() * TEMPERING.resampling_ess * len(weights) > 1
            or beta == 1
        ):
            self._resample()
        return float(weights @ gains**2)

    def _resample(self) -> None:
        chosen = systematic(np.exp(self._log_weights), self._generator.random())
        self.particles, self._luck = self.particles.rows(chosen), self._luck[chosen]
        self._log_weights = np.full(len(chosen), -math.log(len(chosen)))

    def _move(self) -> None:
        if self._moves % TEMPERING.moves_between_metrics == 0:
            self._factors = metrics(self.particles, self._log_weights, self.beta)
        self._moves += 1
        self.particles, self._tuning, rate, steps = move(
            self._integrate,
            self.particles,
            np.exp(self._log_weights),
            self.beta,
            self._factors,
            self._tuning,
            self._generator,
        )
        self._record.append((rate, steps))

    def _separate(self, least_fall: float) -> Iterator[None]:
        """Move the copies that resampling has made apart, for as long as that gains anything."""
        first = self.particles.position
        correlations = np.ones(first.shape[1])
        for _ in range(TEMPERING.most_moves):
            self._move()
            yield None
            earlier = correlations
            correlations = np.abs(_correlations(first, self.particles.position))
            if np.mean(earlier - correlations) < least_fall:
                return


def next_rise(below: np.ndarray, weights: np.ndarray, divergence: float, most: float) -> float:
    """Find the rise of `beta`, up to `most`, whose conditional ESS is `exp(-divergence)`.

    That is the share of the sample that the reweighting alone leaves effective (Zhou, Johansen and
    Aston, 2016). `below` holds the log likelihoods less the largest. A vague prior can spread those
    over hundreds of orders of magnitude, so the search is on the log scale.
    """

    def is_too_far(rise: float) -> bool:
        factors = np.exp(rise * below)
        return bool(weights @ factors**2 > math.exp(divergence) * (weights @ factors) ** 2)

    if not is_too_far(most):
        return most
    # No factor is further from 1 than the divergence allows at the lower end.
    high = math.log(most)
    low = min(math.log(divergence) - math.log(-below.min()), high)
    while high - low > 0.02:
        middle = (low + high) / 2
        low, high = (low, middle) if is_too_far(math.exp(middle)) else (middle, high)
    return math.exp(low)


def systematic(weights: np.ndarray, uniform: float) -> np.ndarray:
    """Choose as many particles as there are, in order, each as often as its weight says, ±1."""
    edges = np.cumsum(weights)
    marks = (np.arange(len(weights)) + uniform) / len(weights) * edges[-1]
    return np.searchsorted(edges, marks, "right").clip(max=np.flatnonzero(weights)[-1])


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Correlate two arrays column by column. A column that does not vary gives 0."""
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    spreads = first.std(axis=0) * second.std(axis=0)
    return np.nan_to_num((first * second).mean(axis=0) / spreads, posinf=0, neginf=0)

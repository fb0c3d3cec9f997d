"""Starts from the optimiser, which `init="map"`, `"advi"` and their kin ask for.

The mode itself can be the worst of starts: in a centred hierarchy the density grows without bound
as the scale goes to 0. So each chain fits a normal with a diagonal covariance, by maximising the
mean density at a few fixed draws plus the entropy, as in deterministic ADVI (Giordano, Ingram and
Broderick). A narrow peak loses in entropy what it gains in density, and where the posterior is
normal the fit's mean is the mode. The chain starts at a new draw from its own fit, so chains start
apart, and may still find separate modes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from leapjet.config import SampleConfig
from leapjet.inference.optimizer import Limits, maximize_directly
from leapjet.model.starts import Point, Starts
from leapjet.runners.modes import Loss, usable_start
from leapjet.target.target import Target

PAIRS_OF_DRAWS = 3
FIRST_SCALE = 0.01
# A start need not be exact, and must cost less than the warm-up that follows it.
LIMITS = Limits(steps=150, rise=0.01)
# A draw from the fit may have no density. It is then brought nearer to the mean.
WIDTHS = (1, 0.3, 0.1, 0)


def with_good_starts(target: Target, config: SampleConfig) -> Target:
    """Put starts from the optimiser before each chain's others, if `init` asks for them."""
    if not (config.optimizes_starts and target.graphs.continuous):
        return target
    starts = [
        _GoodStarts(**vars(usual), target=target, chain=chain)
        for chain, usual in enumerate(target.starts)
    ]
    return replace(target, starts=starts)


@dataclass(frozen=True, eq=False)
class _GoodStarts(Starts):
    """The optimiser runs only when a start is asked for, which a resumed run never does."""

    target: Target = field(kw_only=True)
    chain: int = field(kw_only=True)

    def candidates(self, generator: np.random.Generator) -> Iterator[Point]:
        """Yield draws from the fitted normal, and then the usual starts."""
        usual = super().candidates(generator)
        first = usable_start(self.target, usual, self.chain)
        loss = Loss(self.target, first)
        mean, scales = _fitted_normal(loss, generator)
        noise = scales * generator.standard_normal(mean.shape)
        for width in WIDTHS:
            yield loss.point(mean + width * noise)
        yield first
        yield from usual


def _fitted_normal(loss: Loss, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Maximise the evidence lower bound, in the means and the logarithms of the scales."""
    draws = generator.standard_normal((PAIRS_OF_DRAWS, len(loss.first)))
    draws /= np.sqrt((draws**2).mean(axis=0))
    draws = np.concatenate([draws, -draws])

    @np.errstate(all="ignore")
    def bound(x: np.ndarray) -> tuple[float, np.ndarray]:
        mean, logarithms = np.split(x, 2)
        offsets = np.exp(logarithms) * draws
        values, gradients = zip(*map(loss.log_density, mean + offsets), strict=True)
        in_scales = (np.array(gradients) * offsets).mean(axis=0) + 1
        gradient = np.concatenate([np.mean(gradients, axis=0), in_scales])
        return float(np.mean(values) + logarithms.sum()), gradient

    x = np.concatenate([loss.first, np.full_like(loss.first, np.log(FIRST_SCALE))])
    if np.isfinite(np.append(*bound(x))).all():
        x = maximize_directly(bound, x, LIMITS, loss.is_precise).point.position
    mean, logarithms = np.split(x, 2)
    return mean, np.exp(logarithms)

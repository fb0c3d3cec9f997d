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
from leapjet.model.starts import Point, Starts
from leapjet.runners import optimizer
from leapjet.target.target import Target

PAIRS_OF_DRAWS = 3
FIRST_SCALE = 0.01
# A start need not be exact, and must cost less than the warm-up that follows it.
METHOD = optimizer.Method(options={"maxiter": 150, "maxfun": 200})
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
        first = optimizer.usable_start(self.target, usual, self.chain)
        loss = _NormalLoss(self.target, first, generator)
        mean, scales = loss.normal(optimizer.minimize(loss, METHOD).result.x)
        noise = scales * generator.standard_normal(mean.shape)
        for width in WIDTHS:
            yield loss.point(mean + width * noise)
        yield first
        yield from usual


class _NormalLoss(optimizer.Loss):
    """The negative evidence lower bound of a normal, up to a constant, from fixed draws.

    Its vector holds the means, and then the logarithms of the scales over `FIRST_SCALE`.
    """

    def __init__(self, target: Target, start: Point, generator: np.random.Generator) -> None:
        super().__init__(target, start)
        mean = self.first.data
        self.first = self.first._replace(data=np.concatenate([mean, np.zeros_like(mean)]))
        draws = generator.standard_normal((PAIRS_OF_DRAWS, len(mean)))
        draws /= np.sqrt((draws**2).mean(axis=0))
        self._draws = np.concatenate([draws, -draws])

    def normal(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and the scales that a vector stands for."""
        mean, logarithms = np.split(x, 2)
        with np.errstate(over="ignore"):
            return mean, FIRST_SCALE * np.exp(logarithms)

    def value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Evaluate the loss, which is on its plateau if any of the draws is."""
        mean, scales = self.normal(x)
        offsets = scales * self._draws
        with np.errstate(all="ignore"):
            values, gradients = zip(*map(super().value_and_gradient, mean + offsets), strict=True)
            in_scales = (np.array(gradients) * offsets).mean(axis=0) - 1
        gradient = np.concatenate([np.mean(gradients, axis=0), in_scales])
        if self._wall in values or not np.isfinite(gradient).all():
            return self._wall, np.zeros_like(x)
        return float(np.mean(values) - x[len(mean) :].sum()), gradient

"""Independence Metropolis-Hastings, whose proposals are known in advance and evaluated together.

A round is one draw of NUTS and 19 of these. A *jump* proposes a draw from a fixed distribution,
whatever the chain's position (Tierney 1994). Every third draw is a *reflection*, which proposes the
mirror image of the position in that distribution's centre. That makes draws antithetic, as those of
NUTS are: better than independent ones for a mean, and worse for a variance.

Both are accepted with the probability `min(1, w(new) / w(old))`, for the weight
`w = target / proposal`, and so leave the posterior exactly as it is. Each candidate is evaluated
with its image, so the chain's own image is always at hand.
"""

from typing import NamedTuple, Self

import numpy as np

from leapjet.inference.draws import SampleStats
from leapjet.inference.normal import Normal, draw_proposals

ROUND = 20
# The places of a round at which a chain jumps. NUTS has place 0, and the others are reflections.
JUMPS = tuple(place for place in range(1, ROUND) if place % 3 != 1)
CANDIDATES = 2 * (1 + len(JUMPS))


class Round(NamedTuple):
    """All that one chain needs for a round. Row `i` is the mirror image of row `i ^ 1`."""

    candidates: np.ndarray
    """Row 0 is the chain's position, and each other even row is the proposal of a jump."""
    uniforms: np.ndarray
    kinetic_energies: np.ndarray
    """Those of fresh momenta, so that a draw's energy means what it does under NUTS."""

    @classmethod
    def drawn(cls, normal: Normal, position: np.ndarray, key: np.ndarray, number: int) -> Self:
        """Draw the round with this number, for the chain with this key."""
        generator, size = np.random.default_rng([*key.tolist(), number]), len(position)
        jumps = normal.positions(draw_proposals(generator, len(JUMPS), size))
        # On a grid as fine as the floats, an image's image is the position to the last bit. So a
        # run that is resumed within a round goes on as it would have.
        grid = np.spacing(4 * (np.abs(normal.mean) + 64 * normal.deviations))
        centre, originals = (np.round(x / grid) * grid for x in (normal.mean, [position, *jumps]))
        candidates = np.stack([originals, 2 * centre - originals], axis=1).reshape(-1, size)
        return cls(candidates, generator.random(ROUND), generator.gamma(size / 2, size=ROUND))

    def walk(
        self, normal: Normal, logp: np.ndarray, places: range, step_size: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Make the draws at these places of the round, given the candidates' log densities.

        The result is their positions and their packed statistics.
        """
        weights = normal.log_weights(self.candidates, logp)
        row, rows, chances = 0, [], []
        for place in places:
            proposed = 2 * (1 + JUMPS.index(place)) if place in JUMPS else row ^ 1
            chances.append(np.exp(min(weights[proposed] - weights[row], 0)))
            row = proposed if self.uniforms[place] < chances[-1] else row
            rows.append(row)
        stats = SampleStats(*np.zeros((len(SampleStats._fields), len(rows))))._replace(
            lp=logp[rows],
            energy=self.kinetic_energies[places] - logp[rows],
            step_size=np.full(len(rows), step_size),
            acceptance_rate=np.array(chances),
        )
        return self.candidates[rows], np.column_stack(stats)

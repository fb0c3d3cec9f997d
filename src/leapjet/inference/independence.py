"""Independence Metropolis-Hastings, whose proposals are known in advance and evaluated together.

A round is one draw of NUTS and 19 of these. Each proposes a draw from a fixed distribution,
whatever the chain's position (Tierney 1994). It is accepted with the probability
`min(1, w(new) / w(old))`, for the weight `w = target / proposal`, and so leaves the posterior
exactly as it is.
"""

from typing import NamedTuple, Self

import numpy as np

from leapjet.inference.draws import SampleStats
from leapjet.inference.normal import Normal, draw_proposals

ROUND = 20


class Round(NamedTuple):
    """A round holds all the random numbers that one chain needs for its 20 draws."""

    candidates: np.ndarray
    """Row 0 is the chain's position, and each other row is proposed at its place in the round."""
    uniforms: np.ndarray
    kinetic_energies: np.ndarray
    """Those of fresh momenta, so that a draw's energy means what it does under NUTS."""

    @classmethod
    def drawn(cls, normal: Normal, position: np.ndarray, key: np.ndarray, number: int) -> Self:
        """Draw the round with this number, for the chain with this key."""
        generator, size = np.random.default_rng([*key.tolist(), number]), len(position)
        proposals = normal.positions(draw_proposals(generator, ROUND - 1, size))
        candidates = np.vstack([position, proposals])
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
            chances.append(np.exp(min(weights[place] - weights[row], 0)))
            row = place if self.uniforms[place] < chances[-1] else row
            rows.append(row)
        stats = SampleStats(*np.zeros((len(SampleStats._fields), len(rows))))._replace(
            lp=logp[rows],
            energy=self.kinetic_energies[places] - logp[rows],
            step_size=np.full(len(rows), step_size),
            acceptance_rate=np.array(chances),
        )
        return self.candidates[rows], np.column_stack(stats)

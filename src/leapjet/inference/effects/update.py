"""One chain of the block update (Knorr-Held and Rue 2002), whitened as by Murray and Adams (2010).

A draw has two Metropolis moves, both on the model's own density, so a poor approximation costs
acceptances and nothing else. The hyperparameters move with `u` fixed, which carries the effects
along. Then `u` moves by Hamiltonian steps in which its standard normal part is integrated exactly.
"""

import numpy as np

from leapjet.inference.draws import SampleStats
from leapjet.inference.effects.conditional import Conditional, Effects, Point
from leapjet.inference.effects.parameters import BlockParameters
from leapjet.options.block_update import BLOCK_UPDATE


class Walker:
    """A draw depends on the position before it, the chain's key and its number alone."""

    def __init__(self, effects: Effects, key: np.ndarray) -> None:
        self._effects, self._key = effects, key.tolist()
        self._factorisers = effects.precisions.factoriser(), effects.precisions.factoriser()
        self._latest: tuple[BlockParameters, Conditional] | None = None
        self.chances: list[float] = []
        """These are the acceptance probabilities of the Hamiltonian moves of the latest walk."""

    @np.errstate(all="ignore")
    def walk(
        self, parameters: BlockParameters, position: np.ndarray, numbers: range
    ) -> tuple[np.ndarray, np.ndarray]:
        """Make the draws with these numbers, and give their positions and packed statistics."""
        theta = position[self._effects.hyperparameters]
        used, here = self._latest or (None, None)
        if here is None or used is not parameters or not np.array_equal(here.theta, theta):
            here = Conditional(self._effects, parameters.anchors, theta, self._factorisers[0])
        self._latest, self.chances = None, []
        positions, rows = [], []
        for number in numbers:
            generator = np.random.default_rng([*self._key, number])
            point = here.of(position)
            here, point, chance, failed = self._moved(parameters, here, point, generator, False)
            if number % BLOCK_UPDATE.local_every == 0:
                here, point, _, also = self._moved(parameters, here, point, generator, True)
                failed |= also
            point = self._refreshed(here, point, parameters.steps, generator)
            position = here.position(point)
            positions.append(position)
            stats = SampleStats(*[0.0] * len(SampleStats._fields))._replace(
                lp=point.logp,
                # With a fresh momentum, the energy means what it does under NUTS.
                energy=generator.gamma(len(position) / 2) - point.logp,
                step_size=np.pi / 2 / parameters.steps,
                acceptance_rate=chance,
                n_steps=parameters.steps,
                diverging=failed,
            )
            rows.append(stats)
        self._latest = parameters, here
        return np.array(positions), np.array(rows, float)

    def _moved(
        self,
        parameters: BlockParameters,
        here: Conditional,
        point: Point,
        generator: np.random.Generator,
        is_local: bool,
    ) -> tuple[Conditional, Point, float, bool]:
        """Move the hyperparameters. Also give the chance of that, and whether it has diverged."""
        proposal, size = parameters.proposal, len(here.theta)
        if is_local:
            step = proposal.factors[0] @ generator.standard_normal(size)
            theta, correction = here.theta + 2 / np.sqrt(size) * step, 0.0
        else:
            theta = proposal.draw(generator)
            correction = float(np.subtract(*proposal.log_density(np.array([here.theta, theta]))))
        uniform = generator.random()
        spare = self._factorisers[here.factorise is self._factorisers[0]]
        try:
            there = Conditional(self._effects, parameters.anchors, theta, spare)
        except np.linalg.LinAlgError:
            is_possible = np.isfinite(self._effects.density(theta, here.rows(point.x))[0])
            distance = np.linalg.norm(proposal.whitened(theta[None]), axis=-1).min()
            return here, point, 0.0, bool(is_possible and distance < BLOCK_UPDATE.near)
        moved = there.at(point.u)
        gain = moved.logp + there.log_jacobian - point.logp - here.log_jacobian
        chance = _chance(gain + correction)
        return (there, moved, chance, False) if uniform < chance else (here, point, chance, False)

    def _refreshed(
        self, here: Conditional, start: Point, steps: int, generator: np.random.Generator
    ) -> Point:
        """Turn through about a quarter of a period, after which a normal's draw is independent."""
        angle = np.pi / 2 / steps * generator.uniform(0.8, 1.2)
        first = generator.standard_normal(len(start.u))
        point, momentum, force = start, first, here.gradient(start) + start.u
        for _ in range(steps):
            u, momentum = point.u, momentum + angle / 2 * force
            point = here.at(np.cos(angle) * u + np.sin(angle) * momentum)
            force = here.gradient(point) + point.u
            momentum = np.cos(angle) * momentum - np.sin(angle) * u + angle / 2 * force
        released = float(first @ first - momentum @ momentum) / 2
        self.chances.append(_chance(point.logp - start.logp + released))
        return point if generator.random() < self.chances[-1] else start


def _chance(log_ratio: float) -> float:
    return float(np.exp(min(log_ratio, 0))) if np.isfinite(log_ratio) else 0.0

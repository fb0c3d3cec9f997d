"""The part of the host's warm-up that learns the coordinates."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from leapjet.inference.reparameterization.hierarchy import Transported
from leapjet.inference.reparameterization.latent import StandIn
from leapjet.inference.warmup import mass_matrix
from leapjet.inference.warmup.mass_matrix import WindowDraws
from leapjet.inference.warmup.stand_ins import Evidence, Learner, StandIns

type ByName = Mapping[str, StandIn]


class CoordinateAdaptation(NamedTuple):
    """Learns stand-ins from a window's draws. Without a learner it changes nothing."""

    learner: Learner | None = None
    transport: Callable[[np.ndarray, np.ndarray, StandIns], Transported] | None = None

    def init(self, earlier: ByName) -> ByName:
        """Begin with those of an earlier fit's stand-ins that fit this model."""
        return self.learner.named(self.learner.listed(earlier)) if self.learner else {}

    def learnt(self, draws: WindowDraws, stand_ins: ByName) -> ByName:
        """Learn from draws in the model's own coordinates. A run without stand-ins gets none."""
        if not (stand_ins and self.learner and self.transport):
            return stand_ins
        chains, length, _ = draws.position.shape
        alike = mass_matrix.alike(draws, length, np.ones((chains, 1)), np)
        evidence = Evidence(partial(self.transport, *draws[:2]), np.int64(length), alike)
        return self.learner.named(self.learner.learn(self.learner.listed(stand_ins), evidence, np))

    def transported(self, draws: WindowDraws, stand_ins: ByName) -> WindowDraws:
        """Express draws of the model in the coordinates that the stand-ins give."""
        if not (self.learner and self.transport and any(s.used for s in stand_ins.values())):
            return draws
        found = self.transport(*draws[:2], self.learner.listed(stand_ins))
        return WindowDraws(found.position, found.gradient, draws.lp + found.log_jacobian)

"""Adaptation of the reparameterization: the part of the host's warm-up that learns its maps."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from leapjet.inference.reparameterization.composition import Transported
from leapjet.inference.reparameterization.latent import GaussianSite
from leapjet.inference.warmup import mass_matrix
from leapjet.inference.warmup.mass_matrix import WindowDraws
from leapjet.inference.warmup.sites import Evidence, Learner, Sites

type ByName = Mapping[str, GaussianSite]


class CoordinateAdaptation(NamedTuple):
    """Learns sites from a window's draws. Without a learner it changes nothing."""

    learner: Learner | None = None
    transport: Callable[[np.ndarray, np.ndarray, Sites], Transported] | None = None

    def init(self, earlier: ByName) -> ByName:
        """Begin with those of an earlier fit's sites that fit this model."""
        return self.learner.named(self.learner.listed(earlier)) if self.learner else {}

    def learnt(self, draws: WindowDraws, sites: ByName) -> ByName:
        """Learn from draws in the model's own coordinates. A run without sites gets none."""
        if not (sites and self.learner and self.transport):
            return sites
        chains, length, _ = draws.position.shape
        alike = mass_matrix.alike(draws, length, np.ones((chains, 1)), np)
        evidence = Evidence(partial(self.transport, *draws[:2]), np.int64(length), alike)
        return self.learner.named(self.learner.learn(self.learner.listed(sites), evidence, np))

    def transported(self, draws: WindowDraws, sites: ByName) -> WindowDraws:
        """Express draws of the model in the coordinates that the sites give."""
        if not (self.learner and self.transport and any(s.used for s in sites.values())):
            return draws
        found = self.transport(*draws[:2], self.learner.listed(sites))
        return WindowDraws(found.position, found.gradient, draws.lp + found.log_jacobian)

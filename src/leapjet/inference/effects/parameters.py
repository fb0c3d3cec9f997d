"""What the warm-up learns for the block update."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from leapjet.inference.effects.mixture import Mixture

_NAMES = [f"block_{name}" for name in ("centres", "widths", *Mixture._fields, "steps")]


class Anchors(NamedTuple):
    """Each row is approximated from its centre less its width to its centre plus that."""

    centres: np.ndarray
    widths: np.ndarray


class BlockParameters(NamedTuple):
    """These are the anchors of the rows, and how both moves propose."""

    anchors: Anchors
    proposal: Mixture
    """This is near the posterior of the hyperparameters."""
    steps: int
    """A Hamiltonian move of the effects takes this many gradients."""

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the parameters under the names that they have on disk."""
        parts = *self.anchors, *self.proposal, np.array(self.steps)
        return dict(zip(_NAMES, parts, strict=True))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "BlockParameters | None":
        """Read what `arrays` gave, if it is there."""
        if _NAMES[0] not in arrays:
            return None
        centres, widths, *proposal, steps = (arrays[name] for name in _NAMES)
        return cls(Anchors(centres, widths), Mixture(*proposal), int(steps))

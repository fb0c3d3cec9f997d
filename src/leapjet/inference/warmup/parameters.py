"""The adapted parameters, such as the mass matrix and step sizes, and their form for the kernel."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from leapjet.inference.effects.parameters import BlockParameters
from leapjet.inference.metrics import InverseMassMatrix
from leapjet.inference.normal import Normal
from leapjet.inference.reparameterization.latent import GaussianSite
from leapjet.inference.warmup import step_size
from leapjet.inference.warmup.mass_matrix import LowRankUpdate

# With branches, the kernel applies this many directions at a time, and stops after the last in use.
BLOCK_WIDTH = 8
_NORMAL = ("normal_mean", "normal_factor")


class AdaptedParameters(NamedTuple):
    """An inverse mass matrix and a step size for each chain, and the coordinates of all."""

    scales: np.ndarray
    low_rank: LowRankUpdate
    pooled: np.ndarray
    """The chains that share a mass matrix. Any other has a diagonal one of its own."""
    step_sizes: np.ndarray
    halvings: int = 0
    """How often a step may be halved where it is too long."""
    sites: Mapping[str, GaussianSite] = {}
    """By name, those of the latent variables whose coordinates are being learnt."""
    normal: Normal | None = None
    """Where independence proposals come from, if they are mixed with NUTS."""
    short_depth: int = 0
    """The depth limit of every other draw that is kept, or 0 if they have none of their own."""
    block: BlockParameters | None = None
    """This is set if the block update makes the draws, in place of NUTS."""
    alternates: bool = False
    """Whether some of the draws that are kept are made with half the step size."""

    @classmethod
    def unit(cls, chains: int, size: int) -> Self:
        """Return the parameters that suit a standard normal."""
        steps = np.full(chains, step_size.initial(size))
        return cls(np.ones((chains, size)), LowRankUpdate.none(size), np.ones(chains, bool), steps)

    @property
    def reparameterized(self) -> list[str]:
        """The names of the variables that are sampled in learnt coordinates."""
        return [name for name, site in self.sites.items() if site.used]

    @property
    def kernel(self) -> str:
        """The name of the transitions that make the draws."""
        return "block" if self.block else "nuts+independence" if self.normal else "nuts"

    def of_chains(self, rows: np.ndarray) -> Self:
        """Return the parameters of the chains with these numbers."""
        return self._replace(
            scales=self.scales[rows], pooled=self.pooled[rows], step_sizes=self.step_sizes[rows]
        )

    def covariance(self) -> np.ndarray:
        """Write out the inverse mass matrix that the pooled chains share."""
        directions, variances = self.low_rank
        scale = self.scales[self.pooled.argmax()]
        correlated = np.eye(len(scale)) + directions.T * (variances - 1) @ directions
        return correlated * np.outer(scale, scale)

    def matrices(self, largest_rank: int, masked: bool, dtype: np.dtype) -> list[InverseMassMatrix]:
        """Give each chain's matrix, padded to `largest_rank`. They share their directions."""
        size = self.scales.shape[1]
        rank = len(self.low_rank.variances)
        in_one_block = masked or largest_rank <= 4 * BLOCK_WIDTH
        width = max(largest_rank, 1) if in_one_block else BLOCK_WIDTH
        blocks = math.ceil(largest_rank / width)
        directions = np.zeros((blocks, width, size), dtype)
        directions.reshape(blocks * width, size)[:rank] = self.low_rank.directions
        stretch = np.zeros((blocks, width), dtype)
        stretch.reshape(blocks * width)[:rank] = np.sqrt(self.low_rank.variances) - 1
        used = np.int32(math.ceil(rank / width))
        return [
            InverseMassMatrix(scale.astype(dtype), directions, stretch * bool(member), used)
            for scale, member in zip(self.scales, self.pooled, strict=True)
        ]

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the parameters under the names that they have on disk."""
        return {
            "scales": self.scales,
            "pooled": self.pooled,
            "step_sizes": self.step_sizes,
            "directions": self.low_rank.directions,
            "variances": self.low_rank.variances,
            "halvings": np.array(self.halvings),
            "alternates": np.array(self.alternates),
            "short_depth": np.array(self.short_depth),
            "latents": np.array(list(self.sites), str),
            **(dict(zip(_NORMAL, self.normal, strict=True)) if self.normal else {}),
            **(self.block.arrays() if self.block else {}),
            **{
                f"latent_{number}_{field}": np.asarray(part)
                for number, site in enumerate(self.sites.values())
                for field, part in site._asdict().items()
            },
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Read what `arrays` gave."""
        low_rank = LowRankUpdate(arrays["directions"], arrays["variances"])
        sites = {
            str(name): GaussianSite(
                *(arrays[f"latent_{number}_{field}"] for field in GaussianSite._fields)
            )
            for number, name in enumerate(arrays.get("latents", ()))
        }
        own = arrays["scales"], low_rank, arrays["pooled"], arrays["step_sizes"]
        normal = Normal(*(arrays[name] for name in _NORMAL)) if _NORMAL[0] in arrays else None
        halvings, short_depth = (int(arrays.get(name, 0)) for name in ("halvings", "short_depth"))
        block, alternates = BlockParameters.from_arrays(arrays), bool(arrays.get("alternates", 0))
        return cls(*own, halvings, sites, normal, short_depth, block, alternates)


class WarmStart(NamedTuple):
    """Where a fit's chains stand and what they have learnt. Chains run along the first axis."""

    positions: np.ndarray
    discrete: tuple[np.ndarray, ...]
    parameters: AdaptedParameters

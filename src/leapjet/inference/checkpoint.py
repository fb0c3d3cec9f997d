"""The state of a run between two draws, from which it can go on as if it had never stopped."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from leapjet.inference.arrays import AnyArray
from leapjet.inference.chain import BEGIN, UPDATE, ChainState, NutsKernel
from leapjet.inference.draws import Draws
from leapjet.inference.kernel import DiscreteState
from leapjet.inference.warmup.adaptation import WarmupState
from leapjet.inference.warmup.step_size import StepSize


class Checkpoint(NamedTuple):
    """All chains at rest, along the first axis, and the state of their warm-up.

    The gradient is left out, since a restored chain evaluates it again.
    """

    key: np.ndarray
    draws: int
    """The number of draws of each chain, warm-up included."""
    position: np.ndarray
    lp: np.ndarray
    step_size: StepSize
    discrete: DiscreteState
    updated: bool
    """Whether the discrete variables have had the update that follows the latest draw."""
    warmup: WarmupState

    @classmethod
    def of(cls, chains: Sequence[ChainState], warmup: WarmupState) -> Self:
        """Record chains that rest after the same number of draws."""
        return cls(
            key=np.array([chain.key for chain in chains]),
            draws=int(chains[0].draws),
            position=np.array([chain.point.position for chain in chains]),
            lp=np.array([chain.point.logp for chain in chains]),
            step_size=StepSize(*_stacked([chain.step_size for chain in chains])),
            discrete=DiscreteState(
                _stacked([chain.discrete.values for chain in chains]),
                _stacked([chain.discrete.tuning for chain in chains]),
            ),
            updated=True,
            warmup=warmup,
        )

    def after(self, draws: Draws, count: int) -> Self:
        """Move on to the last of `draws`, the `count`-th since warm-up. Nothing else changes then.

        A draw is recorded before the update of the discrete variables that follows it.
        """
        return self._replace(
            draws=self.warmup.progress.draws + count,
            position=draws.position[:, -1].copy(),
            lp=draws.stats.lp[:, -1].copy(),
            discrete=self.discrete._replace(values=tuple(v[:, -1].copy() for v in draws.discrete)),
            updated=not draws.discrete,
        )

    def chains(self, kernel: NutsKernel) -> list[ChainState]:
        """Restore the chains, which must evaluate the density before they take up `phase`."""

        def restored(number: int) -> ChainState:
            def own(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
                return tuple(array[number, ...] for array in arrays)

            discrete = DiscreteState(*map(own, self.discrete))
            chain = kernel.new_chain(self.key[number], self.position[number], discrete)
            step_size = StepSize(*own(self.step_size))
            return chain._replace(draws=np.int32(self.draws), step_size=step_size)

        return [*map(restored, range(len(self.key)))]

    @property
    def phase(self) -> np.int32:
        """What the chains do next."""
        return BEGIN if self.updated else UPDATE

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the state under the names that it has on disk."""
        chains = len(self.key)
        return {
            "key": self.key,
            "draws": np.full(chains, self.draws, np.int32),
            "position": self.position,
            "lp": self.lp,
            "step_size": self.step_size.value,
            "crossings": self.step_size.crossings,
            "was_high": self.step_size.was_high,
            "updated": np.full(chains, self.updated),
            **{f"discrete_{i}": value for i, value in enumerate(self.discrete.values)},
            **{f"discrete_tuning_{i}": value for i, value in enumerate(self.discrete.tuning)},
            **{f"warmup/{name}": value for name, value in self.warmup.arrays().items()},
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Read what `arrays` gave."""

        def numbered(prefix: str) -> tuple[np.ndarray, ...]:
            names = (f"{prefix}_{i}" for i in range(len(arrays)))
            return tuple(arrays[name] for name in names if name in arrays)

        warmup = {name.removeprefix("warmup/"): v for name, v in arrays.items() if "/" in name}
        return cls(
            key=arrays["key"],
            draws=int(arrays["draws"][0]),
            position=arrays["position"],
            lp=arrays["lp"],
            step_size=StepSize(arrays["step_size"], arrays["crossings"], arrays["was_high"]),
            discrete=DiscreteState(numbered("discrete"), numbered("discrete_tuning")),
            updated=bool(arrays["updated"][0]),
            warmup=WarmupState.from_arrays(warmup),
        )


def _stacked(rows: Sequence[Sequence[AnyArray]]) -> tuple[np.ndarray, ...]:
    return tuple(np.array(column) for column in zip(*rows, strict=True))

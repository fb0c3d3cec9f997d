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
    """In the model's own coordinates."""
    lp: np.ndarray
    step_size: StepSize
    discrete: DiscreteState
    updated: bool
    """Whether the discrete variables have had the update that follows the latest draw."""
    warmup: WarmupState
    learnt_position: np.ndarray | None = None
    """The sampler's position, if the model has latent variables."""

    @classmethod
    def of(cls, chains: Sequence[ChainState], warmup: WarmupState) -> Self:
        """Record chains that rest after the same number of draws."""
        points = [chain.point for chain in chains]
        return cls(
            key=np.array([chain.key for chain in chains]),
            draws=int(chains[0].draws),
            position=np.array([point.in_model.position for point in points]),
            lp=np.array([point.logp for point in points]),
            step_size=StepSize(*_stacked([chain.step_size for chain in chains])),
            discrete=DiscreteState(
                _stacked([chain.discrete.values for chain in chains]),
                _stacked([chain.discrete.tuning for chain in chains]),
            ),
            updated=True,
            warmup=warmup,
            learnt_position=np.array([p.position for p in points]) if points[0].model else None,
        )

    def after(self, draws: Draws, count: int) -> Self:
        """Move on to the last of `draws`, the `count`-th since warm-up. Nothing else changes then.

        A draw is recorded before the update of the discrete variables that follows it.
        """
        learnt = draws.learnt_position
        return self._replace(
            learnt_position=None if learnt is None else learnt[:, -1].copy(),
            draws=self.warmup.progress.draws + count,
            position=draws.position[:, -1].copy(),
            lp=draws.stats.lp[:, -1].copy(),
            discrete=self.discrete._replace(values=tuple(v[:, -1].copy() for v in draws.discrete)),
            updated=not draws.discrete,
        )

    def chains(self, kernel: NutsKernel) -> list[ChainState]:
        """Restore the chains, which must evaluate the density before they take up `phase`."""
        positions = self.position if self.learnt_position is None else self.learnt_position

        def restored(number: int) -> ChainState:
            def own(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
                return tuple(array[number, ...] for array in arrays)

            discrete = DiscreteState(*map(own, self.discrete))
            chain = kernel.new_chain(self.key[number], positions[number], discrete)
            step_size = StepSize(*own(self.step_size))
            return chain._replace(draws=np.int32(self.draws), step_size=step_size)

        return [*map(restored, range(len(self.key)))]

    @property
    def phase(self) -> np.int32:
        """What the chains do next."""
        return BEGIN if self.updated else UPDATE

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the state under the names that it has on disk."""
        chains, learnt = len(self.key), self.learnt_position
        return {
            **({} if learnt is None else {"learnt_position": learnt}),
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
            learnt_position=arrays.get("learnt_position"),
        )


def _stacked(rows: Sequence[Sequence[AnyArray]]) -> tuple[np.ndarray, ...]:
    return tuple(np.array(column) for column in zip(*rows, strict=True))

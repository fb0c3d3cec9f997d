"""What goes into a run and what comes out of it, whichever engine makes the draws."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax
import numpy as np

from leapjet.errors import LeapjetError, also
from leapjet.inference.chain import Latent, Record
from leapjet.inference.warmup import Estimate

type State = dict[str, np.ndarray]
"""All that a run needs to go on from where it was."""


@dataclass(frozen=True)
class Options:
    draws: int
    tune: int | None
    """None ends the warm-up when the metric has settled."""
    chains: int
    target_accept: float = 0.8
    max_treedepth: int = 10
    metric: str = "auto"
    vectorised: bool = False
    threads: int = 4
    start_attempts: int = 11
    keep_warmup: bool = False


class Start(NamedTuple):
    position: np.ndarray
    latent: Latent = Latent((), ())


class NoStart(Exception):
    """Every attempt gave a density or gradient that is not finite. The argument is the last one."""


class Tuned(NamedTuple):
    """Where the chains stand and what they have learnt. Chains run along the first axis."""

    positions: np.ndarray
    discrete: tuple[np.ndarray, ...]
    estimate: Estimate


@dataclass
class Status:
    """What a progress display shows. Arrays have an entry for each chain."""

    phase: str
    total: int
    draws: np.ndarray
    divergences: np.ndarray
    step_sizes: np.ndarray

    @classmethod
    def at_start(cls, total: int, chains: int) -> "Status":
        none = np.zeros(chains, int)
        return cls("compiling", total, none, none.copy(), np.full(chains, np.nan))


@dataclass
class Outcome:
    """Records are (chain, draw, ...), without gradients, and None if a `Keeper` has had them."""

    draws: Record | None
    warmup: Record | None
    tuning_steps: int
    tuning_gradients: int
    rank: int
    seconds: dict[str, float] = field(default_factory=dict)
    tuned: Tuned | None = None
    interrupted: bool = False


class Keeper(Protocol):
    """Takes the draws as they are made."""

    rows: int
    """How many draws of each chain `keep` takes in a moment."""
    draws: int
    """How many it holds, warm-up aside."""
    saved: State | None
    """Where an earlier run stopped."""

    def keep(
        self, record: Record | None, tuning: bool, state: Callable[[], State] | None = None
    ) -> None:
        """Take the next draws of all chains. With `state`, the run can resume after them."""


@contextmanager
def timed(
    status: Status, report: Callable[[Status], None], seconds: dict[str, float], phase: str
) -> Iterator[None]:
    status.phase, started = phase, time.perf_counter()
    report(status)
    try:
        yield
    finally:
        seconds[phase] = time.perf_counter() - started


def in_warm_up() -> LeapjetError:
    return also(KeyboardInterrupt)(
        "Sampling was interrupted during warm-up, so there are no draws to return."
    )


def between(record: Record, start: int, stop: int) -> Record:
    return jax.tree.map(lambda rows: rows[:, start:stop], record)

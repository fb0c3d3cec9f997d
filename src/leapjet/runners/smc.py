"""Independent runs of SMC: each finds its first particles, and is tempered on a thread."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

from leapjet.config import SampleConfig
from leapjet.errors import LeapjetError, UnsupportedError, quoted
from leapjet.inference.smc.moves import evaluated
from leapjet.inference.smc.tempering import Population, Settings, Stage
from leapjet.inference.smc.trajectory import Particles
from leapjet.model.diagnosis import diagnose
from leapjet.model.forward.population import PriorDraws
from leapjet.options.smc import TEMPERING
from leapjet.runners.blas import blas_threads
from leapjet.target.target import Target
from leapjet.target.tempered import Tempered

REPORT_SECONDS = 0.2


@dataclass
class Run:
    """What one run has found so far."""

    stages: list[Stage] = field(default_factory=list)
    positions: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The particles at the end, in random order."""
    densities: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The log prior of each, and below that its log likelihood."""
    outside: dict[str, float] = field(default_factory=dict)
    """For each value variable, the share of the prior's draws in which it was not finite."""


def run_smc(
    tempered: Tempered,
    given: Sequence[list[np.ndarray]] | None,
    config: SampleConfig,
    settings: Settings,
    report: Callable[[list[list[Stage]]], None],
) -> list[Run]:
    """Make a run for each chain, from its `given` values or from the prior.

    `report` is called with the stages of each run, several times a second.
    """
    target = tempered.prior
    prior = (
        None if given else PriorDraws(target.graphs, target.data, target.device, target.precision)
    )
    runs, stopping = [Run() for _ in range(config.chains)], threading.Event()
    seeds = config.run_seed.spawn(config.chains)

    def work(number: int) -> None:
        run, (own, forward) = runs[number], seeds[number].spawn(2)
        generator = np.random.default_rng(own)
        rounds = [given[number]] if given else _rounds(prior, config.draws, forward, stopping)
        with np.errstate(all="ignore"):
            particles, share, run.outside = _first_particles(tempered, rounds, config.draws)
            population = Population(tempered, particles, math.log(share), generator)
            for stage in population.run(settings):
                if stopping.is_set():
                    return
                if stage:
                    run.stages.append(stage)
        # Relatives are neighbours, which a diagnostic would take for the course of a chain.
        last = population.particles.rows(generator.permutation(len(population.particles.prior)))
        run.positions, run.densities = last.position, np.array([last.prior, last.likelihood])

    # A user's Python function need not be safe to call from two threads.
    calls_back = tempered.calls_back or (prior and prior.batches.bound.trace.callbacks)
    pool = ThreadPoolExecutor(1 if calls_back else config.threads, "leapjet")
    with blas_threads(config.blas_threads):
        try:
            pending = {pool.submit(work, number) for number in range(config.chains)}
            while pending:
                done, pending = wait(pending, REPORT_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                report([run.stages for run in runs])
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)
    return runs


def _rounds(
    prior: PriorDraws | None, count: int, seed: np.random.SeedSequence, stopping: threading.Event
) -> Iterator[list[np.ndarray]]:
    assert prior is not None
    for number in range(TEMPERING.most_prior_rounds):
        if stopping.is_set():
            raise CancelledError
        values, error = prior(count, seed.generate_state(4), number * count)
        if error and not number:
            raise UnsupportedError(
                f"{error}\nsample_smc begins from draws of the prior. Or pass such draws as start."
            )
        yield values


def _first_particles(
    tempered: Tempered, rounds: Iterable[list[np.ndarray]], count: int
) -> tuple[Particles, float, dict[str, float]]:
    """Gather `count` draws that have a density and a likelihood.

    Also give the share of all draws that had them, and `Run.outside`.
    """
    names = tempered.prior.coordinates.names
    found, drawn, usable, outside = [], 0, 0, np.zeros(len(names))
    for values in rounds:
        rows = [value.reshape(count, -1) for value in values]
        finite = np.array([np.isfinite(own).all(axis=1) for own in rows])
        drawn, outside = drawn + count, outside + (~finite).sum(axis=1)
        if len(positions := np.concatenate(rows, axis=1)[finite.all(axis=0)]):
            particles = evaluated(tempered, positions, count)
            found.append(particles.rows(np.isfinite(particles.prior + particles.likelihood)))
            usable += len(found[-1].prior)
        if usable >= count:
            break
    shares = dict(zip(names, (outside / drawn).tolist(), strict=True))
    if usable < max(TEMPERING.least_prior_share * count, 2):
        raise _too_few(tempered.prior, usable, drawn, shares)
    particles = Particles(*map(np.concatenate, zip(*found, strict=True)))
    # Repeats lie side by side, as they do after resampling.
    return particles.rows(np.arange(count) * min(usable, count) // count), usable / drawn, shares


def _too_few(target: Target, usable: int, drawn: int, outside: dict[str, float]) -> LeapjetError:
    fact = (
        f"Only {usable} of {drawn} first particles have a finite density and likelihood, which is "
        "too few for sample_smc."
    )
    if names := [name for name, share in outside.items() if share > 0.5]:
        return UnsupportedError(
            f"{fact} In most, {quoted(names)} is not finite. Make its prior less vague or, if its "
            "transform is `ordered`, build it as a cumulative sum of positive steps."
        )
    error = UnsupportedError(
        f"{fact} Choose priors under which the data is possible, or use leapjet.sample."
    )
    return error if usable else diagnose(target.starts[0], error)

"""A peer's short run, and the seconds that its whole fit would take.

A short run has the peer's whole warm-up, but only two chains and a quarter of their draws.
"""

import time
from typing import Any, NamedTuple
from unittest import mock

import pymc as pm
from threadpoolctl import threadpool_limits

from benchmarks.compiling import COMPILING, LOWERING, durations

CHAINS, DRAWS = 2, 250
WHOLE_CHAINS, WHOLE_DRAWS = 4, 1000
PIECES = WHOLE_CHAINS * WHOLE_DRAWS // (CHAINS * DRAWS)


class Seconds(NamedTuple):
    """These are the parts of a short run."""

    fixed: float
    warm_up: float
    draws: float

    def scaled(self, cores: int) -> float:
        """Estimate the whole fit, whose chains take turns if there are too few cores."""
        turns = max(WHOLE_CHAINS / cores, 1) / max(CHAINS / cores, 1)
        return self.fixed + turns * (self.warm_up + self.draws * WHOLE_DRAWS / DRAWS)


def pieces(draws: Any) -> list[Any]:
    """Cut the draws of a whole fit into pieces with the size of a short run."""
    return [
        draws.isel(chain=slice(chain, chain + CHAINS), draw=slice(draw, draw + DRAWS))
        for chain in range(0, draws.sizes["chain"] - CHAINS + 1, CHAINS)
        for draw in range(0, draws.sizes["draw"] - DRAWS + 1, DRAWS)
    ]


def nutpie(model: pm.Model, seed: int, adaptation: str = "diag") -> tuple[Any, Seconds]:
    """Run nutpie, and time its warm-up by its own reports of progress."""
    import nutpie

    warmed: dict[int, float] = {}

    def watch(chains: list[Any]) -> None:
        for number, chain in enumerate(chains):
            if chain.finished_draws >= chain.total_draws - DRAWS:
                warmed.setdefault(number, time.perf_counter())

    start = time.perf_counter()
    compiled = nutpie.compile_pymc_model(model)
    compiled_at = time.perf_counter()
    with threadpool_limits(1):
        fit = nutpie.sample(
            compiled,
            draws=DRAWS,
            chains=CHAINS,
            seed=seed,
            adaptation=adaptation,
            progress_bar=False,
            progress_callback=watch,
        )
    end = time.perf_counter()
    warm = max(warmed.values()) if len(warmed) == CHAINS else end
    return fit, Seconds(compiled_at - start, warm - compiled_at, end - warm)


def nutpie_low_rank(model: pm.Model, seed: int) -> tuple[Any, Seconds]:
    """Run nutpie with its low-rank mass matrix."""
    return nutpie(model, seed, "low_rank")


def numpyro(model: pm.Model, seed: int) -> tuple[Any, Seconds]:
    """Run NumPyro through PyMC in two phases. The second one's compilation is not counted."""
    import jax
    import numpyro.infer
    import pymc.sampling.jax  # noqa: F401  Imports are outside the clock for every sampler.

    phases: list[tuple[float, float]] = []

    class InPhases(numpyro.infer.MCMC):
        def run(self, key: Any, **options: Any) -> None:
            self.run = super().run
            for phase in (self.warmup, self.run):
                with durations() as seconds:
                    start = time.perf_counter()
                    phase(key, **options)
                    key = jax.block_until_ready(self.last_state).rng_key
                compiling = sum(seconds[LOWERING] + seconds[COMPILING])
                phases.append((time.perf_counter() - start - compiling, compiling))

    start = time.perf_counter()
    with mock.patch("numpyro.infer.MCMC", InPhases):
        fit = pm.sample(
            DRAWS,
            model=model,
            chains=CHAINS,
            random_seed=seed,
            nuts_sampler="numpyro",
            nuts={"chain_method": "parallel"},
            progressbar=False,
            compute_convergence_checks=False,
        )
    (warm_up, _), (draws, again) = phases
    return fit, Seconds(time.perf_counter() - start - warm_up - draws - again, warm_up, draws)


SAMPLERS = {f.__name__: f for f in (nutpie, nutpie_low_rank, numpyro)}

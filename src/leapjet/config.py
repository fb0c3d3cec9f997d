"""The arguments of a fit, checked, with their defaults filled in."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from leapjet import arguments
from leapjet.backend.devices import DeviceLike, resolve_devices, spare_cores, usable_cores
from leapjet.backend.precision import FLOAT64, Precision, resolve_precision
from leapjet.errors import ArgumentError, CallError, quoted
from leapjet.synonyms import EXTERNAL_ENGINES, in_own_names

TARGET_ACCEPT = 0.8
MAX_TREEDEPTH = 10
KEPT_DRAWS = 4000
# Chains on a GPU cost little, but much under 250 draws each they no longer show convergence.
CPU_CHAINS, GPU_CHAINS = 4, 16
# A gradient has serial parts, so a chain gains little from more cores.
MOST_CORES_OF_A_CHAIN = 8
# The length of a traced warm-up cannot follow from its draws.
TRACED_TUNE = 500
# A trajectory's points are numbered in 32 bits, and so are a chain's draws.
LARGEST_TREEDEPTH = 30
MOST_DRAWS = 2**30
# Unless `draws` is given, a run to a target ESS ends at the larger of these numbers of draws: one
# for each chain, and one for each effective draw that was asked for.
LEAST_CAP = 10_000
CAP_FOR_EACH_EFFECTIVE_DRAW = 25
_OPTIMIZING_INITS = ("map", "jitter+map", "advi", "advi+adapt_diag", "advi_map")
# PyMC's ways to start. A diagonal is its default, so naming one forbids no low-rank update here.
_INITS = (
    "auto",
    "jitter+adapt_diag",
    "jitter+adapt_diag_grad",
    "adapt_diag",
    "jitter+adapt_full",
    "adapt_full",
    *_OPTIMIZING_INITS,
)
_IDATA_KEYS = (
    "coords",
    "dims",
    "include_transformed",
    "log_likelihood",
    "log_prior",
    "save_warmup",
)


@dataclass(frozen=True)
class SampleConfig:
    """How a model is to be sampled. `leapjet.sample` documents the fields that it shares."""

    draws: int
    """The draws to keep from each chain. With a `target_ess`, it is the most that may be made."""
    tune: int | None
    """The length of the warm-up, or None if it is to end when the mass matrix has settled."""
    chains: int
    target_ess: float | None = None
    target_accept: float = TARGET_ACCEPT
    max_treedepth: int = MAX_TREEDEPTH
    metric: str = "auto"
    reparameterize: bool = True
    kernel: str = "auto"
    optimize: bool = True
    given_up: bool = False
    """Whether the optimisations have failed their guard in this fit, which then does without."""
    vectorised: bool = False
    """Whether all chains run in one program under masks, or each on its own with real branches."""
    threads: int = 1
    helpers: int = 0
    """The further threads that share the chains' passes over the data."""
    blas_threads: int | None = 1
    """The threads that BLAS may use in each call, or None if it is left as it is."""
    engine: str = "leapjet"
    devices: tuple[jax.Device, ...] = ()
    device_reason: str | None = None
    """Why the device was taken, if leapjet had the choice."""
    precision: Precision = FLOAT64
    seed: np.random.SeedSequence | None = None
    seeded: bool = False
    """Whether the user chose the seed."""
    init: str = "auto"
    jitter: bool = True
    start_attempts: int = 11
    initvals: Any = None
    warm_start: Any = None
    var_names: Any = None
    idata_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    keep_warmup: bool = False
    store: Path | None = None
    progress: bool = False
    checks: bool = False

    @classmethod
    def from_arguments(cls, **given: Any) -> Self:
        """Check the arguments of `leapjet.sample`, other than the model."""
        return cls._from_own_names(**in_own_names(given))

    @classmethod
    def _from_own_names(
        cls,
        *,
        draws: Any = None,
        tune: Any = None,
        chains: Any = None,
        target_ess: Any = None,
        random_seed: Any = None,
        target_accept: Any = None,
        max_treedepth: Any = None,
        var_names: Any = None,
        initvals: Any = None,
        progressbar: Any = True,
        compute_convergence_checks: bool = True,
        discard_tuned_samples: bool = True,
        idata_kwargs: Mapping[str, Any] | None = None,
        device: DeviceLike = None,
        precision: str | Precision = "auto",
        metric: str = "auto",
        reparameterize: Any = True,
        kernel: str = "auto",
        optimize: Any = True,
        engine: str = "leapjet",
        chain_method: str | None = None,
        store: Any = None,
        warm_start: Any = None,
        cores: Any = None,
        blas_cores: Any = "auto",
        init: Any = "auto",
        jitter_max_retries: Any = 10,
        quiet: Any = False,
        **unknown: Any,
    ) -> Self:
        if unknown:
            raise CallError(f"sample() has no argument {quoted(unknown)}.")
        idata_kwargs = arguments.idata_kwargs(idata_kwargs, _IDATA_KEYS)
        devices = tuple(resolve_devices(device))
        policy = resolve_precision(precision, devices[0].platform)
        usual = "parallel" if policy.on_cpu else "vectorized"
        method = usual if chain_method is None else chain_method
        arguments.choice("chain_method", method, ["parallel", "vectorized", "sequential"])
        arguments.choice("metric", metric, ["auto", "diag", "low_rank"])
        init = arguments.choice("init", init.lower() if isinstance(init, str) else init, _INITS)
        if target_ess is not None:
            target_ess = arguments.positive("target_ess", target_ess)
        if chains is None and isinstance(initvals, list | tuple) and initvals:
            chains = len(initvals)
        draws, chains = _sizes(draws, chains, target_ess, policy.on_cpu)
        # More threads than cores let the system share them out, so that all chains end together.
        most = 4 * usable_cores() if cores is None else arguments.count("cores", cores, 1)
        most = 1 if method == "sequential" else min(MOST_CORES_OF_A_CHAIN * chains, most)
        threads = min(chains, most)
        config = cls(
            draws=draws,
            tune=None if tune is None else arguments.count("tune", tune, 0, MOST_DRAWS - 1),
            chains=chains,
            target_ess=target_ess,
            **_checked_nuts(
                TARGET_ACCEPT if target_accept is None else target_accept,
                MAX_TREEDEPTH if max_treedepth is None else max_treedepth,
            ),
            metric="low_rank" if init.endswith("adapt_full") and metric == "auto" else metric,
            reparameterize=arguments.flag("reparameterize", reparameterize),
            kernel=arguments.choice("kernel", kernel, ["auto", "nuts"]),
            optimize=arguments.flag("optimize", optimize),
            vectorised=method == "vectorized" or len(devices) > 1,
            threads=threads,
            helpers=min(spare_cores(threads), most - threads),
            blas_threads=arguments.blas_threads(blas_cores, min(threads, usable_cores())),
            engine=arguments.choice("engine", engine, ["leapjet", *EXTERNAL_ENGINES]),
            devices=devices,
            precision=policy,
            seed=arguments.seed_sequence(random_seed),
            seeded=random_seed is not None,
            init=init,
            jitter=not init.startswith("adapt"),
            start_attempts=1 + arguments.count("jitter_max_retries", jitter_max_retries, 0),
            initvals=initvals,
            warm_start=warm_start,
            var_names=var_names,
            idata_kwargs=idata_kwargs,
            keep_warmup=bool(idata_kwargs.get("save_warmup", not discard_tuned_samples)),
            store=None if store is None else _folder(store),
            progress=bool(progressbar) and not quiet,
            checks=compute_convergence_checks and not quiet,
        )
        config._refuse_conflicts()
        return config

    @classmethod
    def traced(
        cls,
        precision: Precision,
        *,
        draws: Any,
        tune: Any,
        chains: Any,
        target_accept: Any,
        max_treedepth: Any,
        metric: Any = "auto",
        reparameterize: Any = True,
        chain_method: Any = None,
    ) -> Self:
        """Check the arguments of the traced sampler, whose whole run is one JAX program."""
        method = chain_method or ("sequential" if precision.on_cpu else "vectorized")
        arguments.choice("chain_method", method, ["sequential", "vectorized"])
        return cls(
            draws=arguments.count("draws", draws, 1, MOST_DRAWS),
            tune=arguments.count("tune", TRACED_TUNE if tune is None else tune, 0, MOST_DRAWS - 1),
            chains=arguments.count("chains", chains, 1),
            **_checked_nuts(target_accept, max_treedepth),
            metric=arguments.choice("metric", metric, ["auto", "diag"]),
            reparameterize=arguments.flag("reparameterize", reparameterize),
            vectorised=method == "vectorized",
            precision=precision,
        )

    @property
    def device(self) -> jax.Device:
        """The device for all work that is not spread over several."""
        return self.devices[0]

    @property
    def optimizes_starts(self) -> bool:
        """Whether an optimiser chooses the starts. A warm start takes its place."""
        return self.init in _OPTIMIZING_INITS and self.warm_start is None

    @property
    def superchains(self) -> int:
        """The number of starts. Chain `i` takes the start `i % superchains`.

        Many chains in one program share their starts, since they tend to be short, and nested
        R-hat can then judge them. Chains whose starts come from elsewhere keep their own.
        """
        is_placed = self.warm_start is not None or isinstance(self.initvals, list | tuple)
        if not self.vectorised or self.chains < GPU_CHAINS or is_placed or self.optimizes_starts:
            return self.chains
        return math.isqrt(self.chains)

    @property
    def resumable(self) -> bool:
        """Whether a later call may take the run up, so that checkpoints in warm-up are of use."""
        return self.store is not None

    @property
    def run_seed(self) -> np.random.SeedSequence:
        """The seed of the starts and the chains."""
        return self._child_seed(0)

    @property
    def output_seed(self) -> np.random.SeedSequence:
        """The seed of the Deterministics that are random."""
        return self._child_seed(1)

    def _child_seed(self, number: int) -> np.random.SeedSequence:
        """Unlike `SeedSequence.spawn`, which counts its calls, this always gives the same child."""
        assert self.seed is not None
        return np.random.SeedSequence(self.seed.entropy, spawn_key=(*self.seed.spawn_key, number))

    def _refuse_conflicts(self) -> None:
        if self.warm_start is not None and self.initvals is not None:
            raise ArgumentError("warm_start and initvals both say where to start. Give one.")
        if self.engine == "leapjet":
            return
        if self.metric == "low_rank":
            raise ArgumentError(
                f"engine={self.engine!r} adapts a diagonal metric only. Use metric='diag', or "
                "engine='leapjet'."
            )
        wishes = {
            "spread chains over several devices": len(self.devices) > 1,
            "use warm_start": self.warm_start is not None,
            "write to a store": self.store is not None,
        }
        for wish, is_wanted in wishes.items():
            if is_wanted:
                raise ArgumentError(f"engine={self.engine!r} cannot {wish}. Use engine='leapjet'.")


def _sizes(draws: Any, chains: Any, target_ess: float | None, on_cpu: bool) -> tuple[int, int]:
    """Check the numbers of draws and of chains, and choose those that are not given."""
    has_many_chains = draws is None and chains is None and not on_cpu
    usual_chains = GPU_CHAINS if has_many_chains else CPU_CHAINS
    chains = arguments.count("chains", usual_chains if chains is None else chains, 1)
    if draws is not None:
        return arguments.count("draws", draws, 0, MOST_DRAWS), chains
    if target_ess is None:
        return KEPT_DRAWS // usual_chains, chains
    cap = max(CAP_FOR_EACH_EFFECTIVE_DRAW * target_ess / chains, LEAST_CAP)
    return math.ceil(min(cap, MOST_DRAWS)), chains


def _checked_nuts(target_accept: Any, max_treedepth: Any) -> dict[str, Any]:
    return {
        "target_accept": arguments.probability("target_accept", target_accept),
        "max_treedepth": arguments.count("max_treedepth", max_treedepth, 1, LARGEST_TREEDEPTH),
    }


def _folder(store: Any) -> Path:
    if not isinstance(store, str | os.PathLike) or "://" in str(store) or not str(store):
        raise CallError(f"store takes the path of a folder on this machine, not {store!r}.")
    return Path(store).expanduser().absolute()

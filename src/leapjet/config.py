"""The arguments of a fit, checked, with their defaults filled in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from leapjet import arguments
from leapjet.backend.devices import DeviceLike, resolve_devices, usable_cores
from leapjet.backend.precision import Precision, resolve_precision
from leapjet.errors import ArgumentError
from leapjet.runners import external
from leapjet.runners.interface import Options

KEPT_DRAWS = 4000
# Chains on a GPU cost little, but much under 250 draws each they no longer show convergence.
GPU_CHAINS = 16
# A trajectory's points are numbered in 32 bits.
LARGEST_TREEDEPTH = 30
_IDATA_KEYS = (
    "coords",
    "dims",
    "include_transformed",
    "log_likelihood",
    "log_prior",
    "save_warmup",
)


@dataclass(frozen=True)
class Request:
    options: Options
    devices: list[jax.Device]
    precision: Precision
    engine: str
    var_names: Any
    initvals: Any
    jitter: bool
    warm_start: Any
    extras: dict[str, Any]
    """`idata_kwargs`"""
    progress: bool
    checks: bool


def read(
    *,
    draws: Any = None,
    tune: Any = None,
    chains: Any = None,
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
    engine: str = "leapjet",
    chain_method: str | None = None,
    warm_start: Any = None,
    **others: Any,
) -> Request:
    borrowed = arguments.read_borrowed(others)
    arguments.choice("engine", engine, ["leapjet", *external.ENGINES])
    extras = arguments.known_keys("idata_kwargs", idata_kwargs, _IDATA_KEYS)
    devices = resolve_devices(device)
    if len(devices) > 1:
        refuse_on_other_engines(engine, "spread chains over several devices")
    if warm_start is not None:
        refuse_on_other_engines(engine, "use warm_start")
        if initvals is not None:
            raise ArgumentError("warm_start and initvals both say where to start. Give one.")

    own = {"target_accept": target_accept, "max_treedepth": max_treedepth}
    nuts = {k: v for k, v in (own | {"chain_method": chain_method}).items() if v is not None}
    if twice := sorted(nuts.keys() & borrowed.nuts.keys()):
        raise ArgumentError(f"{twice[0]} is given twice, once inside nuts=. Give it once.")
    nuts |= borrowed.nuts
    policy = resolve_precision(precision, devices[0].platform)
    on_cpu = policy.platform == "cpu"
    method = nuts.get("chain_method", "parallel" if on_cpu else "vectorized")
    arguments.choice("chain_method", method, ["parallel", "vectorized", "sequential"])
    if draws is None and chains is None and not on_cpu:
        draws, chains = KEPT_DRAWS // GPU_CHAINS, GPU_CHAINS
    chains = arguments.count("chains", 4 if chains is None else chains, 1)
    metric = arguments.choice("metric", metric, ["auto", "diag", "low_rank"])
    options = Options(
        draws=arguments.count("draws", KEPT_DRAWS // 4 if draws is None else draws, 0, 2**30),
        tune=tune if tune is None else arguments.count("tune", tune, 0, 2**30 - 1),
        chains=chains,
        target_accept=arguments.probability(
            "target_accept", nuts.get("target_accept", Options.target_accept)
        ),
        max_treedepth=arguments.count(
            "max_treedepth", nuts.get("max_treedepth", Options.max_treedepth), 1, LARGEST_TREEDEPTH
        ),
        metric=borrowed.metric or metric if metric == "auto" else metric,
        vectorised=method == "vectorized" or len(devices) > 1,
        # More threads than cores let the system share them out, so that all chains end together.
        threads=1 if method == "sequential" else min(chains, borrowed.cores or 4 * usable_cores()),
        start_attempts=borrowed.start_attempts,
        keep_warmup=bool(extras.get("save_warmup", not discard_tuned_samples)),
    )
    return Request(
        options=options,
        devices=devices,
        precision=policy,
        engine=engine,
        var_names=var_names,
        initvals=initvals,
        jitter=borrowed.jitter,
        warm_start=warm_start,
        extras=extras,
        progress=bool(progressbar) and not borrowed.quiet,
        checks=compute_convergence_checks and not borrowed.quiet,
    )


def refuse_on_other_engines(engine: str, wish: str) -> None:
    if engine != "leapjet":
        raise ArgumentError(f"engine={engine!r} cannot {wish}. Use engine='leapjet'.")

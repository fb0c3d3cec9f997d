"""The core models on an Apple GPU, beside float64 on the CPU: `make apple`."""

import argparse
import platform
import time
import warnings
from importlib.metadata import version
from typing import Any

import arviz as az
import numpy as np

import leapjet as lj
from leapjet.backend.devices import resolve_device
from leapjet.backend.precision import Precision
from tests.models import core

# Their other variables are not identified, so chains need not agree on them.
IDENTIFIED = {"factor_analysis": ["noise"], "shared_splines": ["noise"]}


def largest_z(one: Any, other: Any, name: str) -> float:
    """The largest difference between two fits' means, in Monte Carlo standard errors."""
    names = IDENTIFIED.get(name, list(one.posterior.data_vars))
    a, b = (fit.posterior.to_dataset()[names] for fit in (one, other))
    gap = a.mean(("chain", "draw")) - b.mean(("chain", "draw"))
    z = abs(gap) / np.hypot(az.mcse(a), az.mcse(b))
    return max(float(z[name].max()) for name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="mps", help="'cpu' runs Apple's programs on the CPU")
    device = resolve_device(parser.parse_args().device)
    warnings.simplefilter("ignore")
    print(f"{platform.platform()}, {device.device_kind}, jax {version('jax')}\n")
    print("| Model | Verdict | Largest z | Seconds | Seconds on the CPU |\n|---|---|--:|--:|--:|")
    apple: dict[str, Any] = {"device": device, "precision": Precision("float32", "mps")}
    for name, build in core.CASES.items():
        model, fits, seconds = build(), [], []
        try:
            for seed, options in enumerate([apple, {"device": "cpu"}]):
                started = time.perf_counter()
                fits.append(lj.sample(model=model, random_seed=seed, quiet=True, **options))
                seconds.append(f"{time.perf_counter() - started:.1f}")
        except Exception as error:
            print(f"| {name} | {type(error).__name__}: {str(error).splitlines()[0]} | | | |")
            continue
        z = largest_z(*fits, name)
        verdict = "agrees" if z < 5 else "DIFFERS"
        print(f"| {name} | {verdict} | {z:.1f} | {' | '.join(seconds)} |", flush=True)


if __name__ == "__main__":
    main()

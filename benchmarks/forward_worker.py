"""One library's forward calls on one model, in this process: each cold, then each on new data.

Prints a line of JSON when the model is built and after each call.
"""

import argparse
import json
import logging
import time
import warnings
from typing import Any

import arviz  # noqa: F401  Imports are outside the clock for both libraries.
import numpy as np
import pymc as pm
import xarray as xr

import leapjet as lj
from benchmarks import models

DRAWS = 4000
LIBRARIES = {"pymc": pm, "leapjet": lj}
TASKS = ("prior", "posterior", "likelihood")
ROUNDS = ("cold", "repeated")


def call(library: Any, task: str, model: pm.Model, fit: Any, seed: int) -> Any:
    if task == "prior":
        return library.sample_prior_predictive(DRAWS, model=model, random_seed=seed)
    if task == "posterior":
        return library.sample_posterior_predictive(fit, model, random_seed=seed, progressbar=False)
    return library.compute_log_likelihood(
        fit, model=model, extend_inferencedata=False, progressbar=False
    )


def as_fit(prior: xr.DataTree) -> xr.DataTree:
    """The prior's draws stand in for a posterior's, so that no sampler warms a cache."""
    data = {name: prior[name].dataset for name in prior.children if name.endswith("_data")}
    return xr.DataTree.from_dict({"posterior": prior["prior"].dataset, **data})


def shuffle_rows(model: pm.Model) -> None:
    for data in model.data_vars:
        model.set_data(data.name, np.random.default_rng(0).permutation(data.get_value()))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=models.CASES)
    parser.add_argument("library", choices=LIBRARIES)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)

    model, fit = models.CASES[args.model](), None
    print(json.dumps({"call": "ready"}), flush=True)
    for seed, label in enumerate(ROUNDS):
        for task in TASKS:
            seconds = None
            if task == "prior" or model.observed_RVs:
                start = time.perf_counter()
                result = call(LIBRARIES[args.library], task, model, fit, seed)
                seconds = time.perf_counter() - start
                fit = as_fit(result) if fit is None else fit
                del result
            print(json.dumps({"call": f"{task} {label}", "seconds": seconds}), flush=True)
        shuffle_rows(model)


if __name__ == "__main__":
    main()

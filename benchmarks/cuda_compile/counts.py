"""What one model's programs launch on a GPU, with the default of 16 chains in float64."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pymc as pm

from benchmarks.cuda_compile import h100
from leapjet.audit import programs
from leapjet.backend import executables
from leapjet.backend.precision import Precision
from leapjet.config import SampleConfig
from leapjet.inference.chain import STEPS_PER_ROUND
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.target.build import build_target
from leapjet.target.target import Target, TargetArguments

CUDA = Precision("float64", "gpu")


class Step(NamedTuple):
    """The launches and the waits are those of one leapfrog step of all chains."""

    launches: float
    of_density: int
    """Those of the density and its gradient, in the coordinates that are sampled."""
    waits: float
    seconds: float


def _prepared(model: pm.Model, **arguments: Any) -> tuple[Target, SampleConfig]:
    config = SampleConfig.from_arguments(device="cpu", precision=CUDA, **arguments)
    return build_target(ModelGraphs(model), ModelData(), config), config


def _density(target: Target, chains: int, platform: str) -> jax.stages.Lowered:
    code = target.code
    sites = code.latents.latents.learner.listed({}, np.float64) if code.latents else ()

    def evaluate(arguments: TargetArguments, sites: Any, *point: Any) -> Any:
        return jax.vmap(partial(code.functions(arguments).evaluate, sites))(*point)

    discrete = [np.zeros((chains, *x.shape), x.dtype) for x in target.coordinates.discrete_forms]
    point = tuple(discrete), np.zeros((chains, target.coordinates.size))
    return executables.lower(evaluate, (target.arguments, sites, *point), target.device, platform)


def has_maps(model: pm.Model) -> bool:
    """Tell whether the warm-up may learn coordinates for this model."""
    return _prepared(model)[0].code.latents is not None


def step(model: pm.Model, **arguments: Any) -> Step:
    """Compile the sampler. `engine="numpyro"` gives NumPyro's NUTS on the same density."""
    target, config = _prepared(model, **arguments)
    program, seconds = h100.compiled(programs.of_fit(target, config)["sampler"])
    density = h100.compiled(partial(_density, target, config.chains)).program.launches
    loop, steps = program.largest_loop, STEPS_PER_ROUND
    if config.engine == "numpyro":
        # Its loops are over draws, over doublings and over steps.
        loop, steps = loop.largest_loop.largest_loop, 1
    return Step(loop.launches / steps, density, (1 + loop.waits) / steps, seconds)


def other_programs(model: pm.Model) -> dict[str, float]:
    """Compile the outputs and the forward programs, and give the seconds of each."""
    target, config = _prepared(model)
    point = next(target.starts[0].candidates(np.random.default_rng(0)))
    found = programs.of_fit(target, config)
    found |= programs.forward(target.graphs, point, target.device, CUDA)
    del found["sampler"], found["density"]
    return {name: h100.compiled(lower).seconds for name, lower in found.items()}

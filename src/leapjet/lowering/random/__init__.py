"""This package has a JAX sampler for each `RandomVariable` of PyTensor and PyMC.

Each draws from the distribution of its Op's `rng_fn`, from other random numbers; CAR alone follows
its density instead. The work is in 64 bits where `jax_enable_x64` is on, and in 32 bits otherwise.
"""

# Importing a family registers its samplers.
from leapjet.lowering.random import (  # noqa: F401
    continuous,
    counts,
    discrete,
    gamma,
    multivariate,
    polya_gamma,
    shuffles,
)
from leapjet.lowering.random.registry import IMPROPER, draw, has_sampler, invalid, requirement

__all__ = ["IMPROPER", "draw", "has_sampler", "invalid", "requirement"]

"""The warm-up's estimate in the kernel's form, padded so that a new rank compiles nothing."""

import math

import numpy as np

from leapjet.inference.metric import Metric
from leapjet.inference.warmup import Estimate
from leapjet.runners.drivers import Problem
from leapjet.runners.interface import Options

# The sampler's own work on one coordinate in one step, in the units of `Problem.work`.
KERNEL_WORK = 25
LARGEST_RANK = 128
LARGEST_METRIC_ENTRIES = 2**22
BLOCK_WIDTH = 8


def largest_rank(options: Options, size: int) -> int:
    if options.metric == "diag" or size < 2:
        return 0
    return min(size, LARGEST_RANK, max(LARGEST_METRIC_ENTRIES // size, BLOCK_WIDTH))


def step_cost(problem: Problem, options: Options, size: int) -> float | None:
    """The work of a step, against which that of a direction is weighed. None takes them all."""
    # Under masks every direction is paid for, used or not.
    if options.metric == "low_rank" or options.vectorised:
        return None
    return problem.work + KERNEL_WORK * size + 1000


def padded(estimate: Estimate, options: Options, dtype: np.dtype) -> list[Metric]:
    """Each chain's metric. They share one array of directions."""
    size, correction = estimate.scales.shape[1], estimate.correction
    room, rank = largest_rank(options, size), len(correction.variances)
    width = max(room, 1) if options.vectorised or room <= 4 * BLOCK_WIDTH else BLOCK_WIDTH
    blocks = math.ceil(room / width)
    directions = np.zeros((blocks, width, size), dtype)
    stretch = np.zeros((blocks, width), dtype)
    directions.reshape(blocks * width, size)[:rank] = correction.directions
    stretch.reshape(blocks * width)[:rank] = np.sqrt(correction.variances) - 1
    used = np.int32(math.ceil(rank / width))
    return [
        Metric(scale.astype(dtype), directions, stretch * bool(member), used)
        for scale, member in zip(estimate.scales, estimate.pooled, strict=True)
    ]

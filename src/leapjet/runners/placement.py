"""Choose between the CPU and JAX's default device for a fit. Counts decide, and never a clock.

A step on a GPU takes about as long as its kernels take to launch, and on a CPU as long as its
arithmetic takes. docs/gpu.md derives the numbers, which no GPU has yet borne out.
"""

import math
from dataclasses import replace

from leapjet.config import CPU_CHAINS, SampleConfig
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.options.block_update import BLOCK_UPDATE
from leapjet.options.running import PLACEMENT
from leapjet.runners.effects import BlockUpdate
from leapjet.target import fusion
from leapjet.target.build import build_target


def faster(graphs: ModelGraphs, on_cpu: SampleConfig, on_gpu: SampleConfig) -> SampleConfig:
    """Give the settings under which the fit should be faster, with the reason in them."""
    probe = replace(on_cpu, vectorised=True, reparameterize=False)
    target = build_target(graphs, ModelData(), probe)
    trace = target.bound.trace
    if trace.callbacks:
        return replace(on_cpu, device_reason="the density calls Python, which runs on the CPU")
    # The CPU is taken to run four chains at once, so that no choice depends on its cores.
    work = target.cost * math.ceil(on_cpu.chains / CPU_CHAINS)
    least = PLACEMENT.least_cost + PLACEMENT.cost_for_a_turn * trace.turns
    may_fuse = on_cpu.optimize and not on_cpu.vectorised
    if (
        may_fuse
        and least <= work < least / (1 - BLOCK_UPDATE.fused_saving)
        and fusion.loops_for(target)
    ):
        return replace(on_cpu, device_reason="a fused loop runs only on the CPU")
    counts = f"a step computes {work:,} entries, and a GPU pays from {least:,}"
    if work < least:
        return replace(on_cpu, device_reason=counts)
    if on_cpu.engine == "leapjet" and BlockUpdate(target, on_cpu, 0).has_effects():
        return replace(on_cpu, device_reason="the block update runs only on the CPU")
    return replace(on_gpu, device_reason=counts)

"""The StableHLO of a model's programs, without the comparisons that `check` also makes."""

import contextlib

import jax
import numpy as np

import leapjet as lj
from leapjet import config
from leapjet.audit import programs
from leapjet.backend.precision import Precision
from leapjet.model.graphs import Graphs
from leapjet.model.starts import draw_start, start_graph
from leapjet.pipeline.job import Job


def texts(model, precision, platform):
    graphs, device, policy = Graphs(model), jax.devices("cpu")[0], Precision(precision, platform)
    target = {"gpu": "cuda"}.get(platform, platform)
    job = Job(model, config.read(device=device, precision=policy), np.random.SeedSequence(0))
    found = {
        name: lower(target).as_text()
        for name, lower in programs.of_fit(graphs, job, device, policy).items()
    }
    point = draw_start(graphs, start_graph(graphs, jitter=False), np.random.default_rng(0))
    for name, lower in programs.forward(graphs, point, device, policy).items():
        # An improper prior has no draws.
        with contextlib.suppress(lj.LeapjetError):
            found[name] = lower(target).as_text()
    return found

"""The StableHLO of a model's programs, without the comparisons that `check` also makes."""

from leapjet.audit import programs
from leapjet.backend.precision import Precision
from leapjet.config import SampleConfig
from leapjet.lowering.random import IMPROPER
from leapjet.model.starts import default_point
from tests.oracle import target_of


def texts(model, precision, platform):
    arguments = {"device": "cpu", "precision": Precision(precision, platform)}
    target, config = target_of(model, **arguments), SampleConfig.from_arguments(**arguments)
    point = default_point(target.graphs, target.data)
    found = programs.of_fit(target, config)
    found |= programs.forward(target.graphs, point, config.device, config.precision)
    if any(isinstance(rv.owner.op, IMPROPER) for rv in model.free_RVs):
        del found["prior_predictive"]
    name_in_jax = {"gpu": "cuda"}.get(platform, platform)
    return {name: lower(name_in_jax).as_text() for name, lower in found.items()}

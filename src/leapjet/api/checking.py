"""`check`: a report on a model, made without sampling it."""

import warnings

from pymc.model.core import BaseModel

from leapjet import arguments
from leapjet.audit.inspection import PLATFORMS, Inspection
from leapjet.audit.report import Report
from leapjet.backend.devices import resolve_device
from leapjet.backend.precision import resolve_precision
from leapjet.errors import brief
from leapjet.model.graphs import ModelGraphs, resolve_model


@brief
def check(
    model: BaseModel | None = None, *, platform: str | None = None, precision: str = "auto"
) -> Report:
    """Without sampling: will the model run there, at that precision, and agree with PyMC?

    `platform` is "cpu", "gpu" or "mps", by default that of JAX's default device. This machine need
    not have it: its programs are then lowered and read, and their arithmetic is run on the CPU.
    """
    graphs = ModelGraphs(resolve_model(model))
    if platform is None:
        platform = resolve_device(None).platform
    else:
        arguments.choice("platform", platform, PLATFORMS)
    policy = resolve_precision(precision, "gpu" if platform == "cuda" else platform)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*calls back to the host")
        return Inspection(graphs, policy).finish()

"""`check`: a report on a model, made without sampling it."""

import warnings

from pymc.model.core import BaseModel

from leapjet import arguments
from leapjet.audit.inspection import PLATFORMS, Inspection
from leapjet.audit.report import Report
from leapjet.backend.calls import public
from leapjet.backend.devices import resolve_device
from leapjet.backend.precision import resolve_precision
from leapjet.model.graphs import ModelGraphs, resolve_model


@public
def check(
    model: BaseModel | None = None, *, platform: str | None = None, precision: str = "auto"
) -> Report:
    """Find out, without sampling, whether a model will run on a platform and agree with PyMC.

    This checks the data, prepares every program for the platform, and compares the density that
    `sample` would use, and its gradient, with those of PyMC's default back end.

    Parameters
    ----------
    model
        The PyMC model. By default it is that of the enclosing `with` block.
    platform
        "cpu", "gpu" or "mps". By default it is that of JAX's default device. This machine need
        not have it: the programs are then inspected, and their arithmetic is run on the CPU.
    precision
        The precision to check, as in `sample`.

    Returns
    -------
    Report
        The verdict and its reasons. Print it to read them.

    Raises
    ------
    LeapjetError
        If there is no model, or the platform or precision cannot be used. A fault of the model or
        its data is listed in the report, and not raised.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
    >>> lj.check(model, platform="cpu").ok
    True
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

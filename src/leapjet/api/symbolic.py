"""`posterior`: sampling as a step in a PyTensor graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from leapjet import arguments
from leapjet.backend.calls import public
from leapjet.backend.devices import resolve_device
from leapjet.backend.precision import resolve_precision
from leapjet.config import SampleConfig
from leapjet.errors import CallError
from leapjet.lowering.boundary import is_rng
from leapjet.model.graphs import ModelGraphs, resolve_model
from leapjet.runners import op
from leapjet.target.outputs import chosen_names


@public
def posterior(
    model: BaseModel | None = None,
    *,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    rng: Any = None,
    var_names: Sequence[str] | None = None,
    target_accept: float = 0.8,
    max_treedepth: int = 10,
    reparameterize: bool = True,
) -> dict[str, TensorVariable]:
    """Represent posterior draws as PyTensor tensors, so that sampling is a step in a graph.

    Nothing is sampled until the tensors are evaluated, and each evaluation uses the model's data
    as it is then. Under `leapjet.MODE` the sampler and what follows it are one JAX program. The
    sampler is that of `CompiledModel.sample`.

    Parameters
    ----------
    model
        The PyMC model. By default it is that of the enclosing `with` block.
    draws
        The number of draws to keep from each chain.
    tune
        The number of warm-up draws of each chain, 500 by default.
    chains
        The number of chains.
    rng
        A PyTensor random generator variable, or a seed or NumPy generator for a new shared one.
        As with any random variable, `pytensor.function` repeats the draws unless it updates the
        generator, which `pm.draw` and `pm.compile` do.
    var_names
        The free variables and Deterministics to return. By default all are returned.
    target_accept, max_treedepth
        The settings of NUTS, as in `leapjet.sample`.
    reparameterize
        Whether the warm-up learns the coordinates, as in `leapjet.sample`.

    Returns
    -------
    dict
        A tensor of shape (chain, draw, ...) for each variable, on the variable's own scale.

    Raises
    ------
    LeapjetError
        If an argument cannot be used, or a variable is discrete or needs another sampler. Faults
        in the data, and a failure to find a start, are raised when the tensors are evaluated.

    Examples
    --------
    >>> import pytensor, pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
    >>> draws = lj.posterior(model, rng=1)
    >>> estimate = pytensor.function([], draws["mean"].mean(), mode=lj.MODE)
    >>> round(float(estimate()))
    5
    """
    graphs = ModelGraphs(resolve_model(model))
    if not isinstance(rng, Variable):
        rng = pytensor.shared(np.random.default_rng(arguments.seed_sequence(rng)), name="rng")
    elif not is_rng(rng):
        raise CallError(f"rng takes a seed, a NumPy generator or an RNG variable, not {rng.type}.")
    config = SampleConfig.traced(
        resolve_precision("auto", resolve_device(None).platform),
        draws=draws,
        tune=tune,
        chains=chains,
        target_accept=target_accept,
        max_treedepth=max_treedepth,
        reparameterize=reparameterize,
    )
    sampler = op.Sample(graphs, chosen_names(graphs, var_names), config)
    results = dict(zip(sampler.names, sampler(rng, *sampler.data)[1:], strict=False))
    for name, variable in results.items():
        variable.name = name
    return results
